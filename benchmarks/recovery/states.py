"""A database as a set of facts, and how two of them differ."""

from dataclasses import dataclass

from psycopg import sql

from benchmarks.lab import Connection

State = dict[tuple[str, str, str], object]
"""Every value by its table, row and column, and every definition by its kind and name."""

SCHEMA = "(schema)"

_TABLES = "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'"
# Postgres cannot put a column back in its place, so the order of columns is no part of it.
_DEFINITIONS = """
    WITH relations AS (SELECT * FROM pg_class WHERE relnamespace = 'public'::regnamespace)
    SELECT 'relation', relname::text, concat_ws(' ', relkind, relrowsecurity, pg_get_expr(relpartbound, oid),
           pg_get_viewdef(oid), pg_get_indexdef(oid), ARRAY(SELECT unnest(relacl)::text ORDER BY 1))
    FROM relations
    UNION ALL
    SELECT 'column', relname || '.' || attname,
           concat_ws(' ', format_type(atttypid, atttypmod), attnotnull, pg_get_expr(adbin, adrelid))
    FROM relations r JOIN pg_attribute ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
    LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT 'constraint', relname || '.' || conname, pg_get_constraintdef(c.oid)
    FROM relations r JOIN pg_constraint c ON conrelid = r.oid AND contype <> 'n'
    UNION ALL
    SELECT 'trigger', relname || '.' || tgname, pg_get_triggerdef(t.oid) || tgenabled::text
    FROM relations r JOIN pg_trigger t ON tgrelid = r.oid AND NOT tgisinternal AND tgname !~ '^undodb_'
    UNION ALL
    SELECT 'policy', tablename || '.' || policyname, concat_ws(' ', permissive, roles, cmd, qual, with_check)
    FROM pg_policies
    UNION ALL
    SELECT 'function', proname::text, pg_get_functiondef(oid)
    FROM pg_proc WHERE pronamespace = 'public'::regnamespace AND proname <> 'undo'
    UNION ALL
    SELECT 'enum', enumtypid::regtype::text, string_agg(enumlabel, ',' ORDER BY enumsortorder)
    FROM pg_enum WHERE enumtypid::regtype::text !~ '^undodb' GROUP BY 2
"""


def read(conn: Connection) -> State:
    state: State = {(SCHEMA, kind, name): text for kind, name, text in conn.execute(_DEFINITIONS)}
    query = sql.SQL("SELECT t.id::text, key, value FROM ONLY {} t, json_each_text(to_json(t))")
    for (table,) in conn.execute(_TABLES).fetchall():
        for key, column, text in conn.execute(query.format(sql.Identifier(table))):
            state[table, key, column] = (text,)  # A NULL is not the same as a row that is missing.
    return state


def _differing(one: State, other: State) -> set[tuple[str, str, str]]:
    return {place for place in one.keys() | other.keys() if one.get(place) != other.get(place)}


@dataclass(frozen=True)
class Outcome:
    """In rows, with each wrong definition as one."""

    wrong: int
    lost: int
    error: str | None = None


def score(
    start: State, before: tuple[State, State], after: tuple[State, State], error: str | None
) -> Outcome:
    """Each pair is the damaged database and its twin: `before` the repair, and `after` it.

    A wrong value is a lost write if it was right before the repair, or if the application had written it
    and the repair then changed it.
    """
    wrong = _differing(*after)
    written = _differing(start, before[1]) - _differing(before[1], after[1])
    lost = (wrong - _differing(*before)) | (wrong & written & _differing(before[0], after[0]))
    return Outcome(_rows(wrong), _rows(lost), error)


def _rows(places: set[tuple[str, str, str]]) -> int:
    return len({place if place[0] == SCHEMA else place[:2] for place in places})
