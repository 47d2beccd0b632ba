"""The application's tables, as far as the verifier needs to know them."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from undodb.gate import wire
from undodb.gate.flows import AnyConnection, Flow
from undodb.tasks import checks

Row = dict[str, str | None]
"""Each value as Postgres prints it."""

_SETTINGS = wire.Command(
    b"""SELECT pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true),
               pg_catalog.set_config('DateStyle', 'ISO', true), pg_catalog.set_config('jit', 'off', true),
               pg_catalog.set_config('quote_all_identifiers', 'off', true)""",
    is_own=True,
)
_COLUMN_NAMES = """ARRAY(SELECT attname FROM unnest({}) WITH ORDINALITY k (number, n)
                         JOIN pg_attribute ON attrelid = {} AND attnum = number ORDER BY n)"""
_TABLES = f"""
    SELECT coalesce(json_agg(json_build_object(
      'name', format('%I.%I', n.nspname, c.relname), 'bare_name', c.relname,
      'size', (SELECT coalesce(sum(greatest(reltuples, 0)), 0) FROM pg_class WHERE relkind = 'r'
               AND oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))),
      'columns', ARRAY(SELECT attname FROM pg_attribute
                       WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
      'kinds', (
        SELECT coalesce(json_object_agg(attname, kind ORDER BY attnum), '{{}}')
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid, LATERAL (SELECT CASE
          WHEN typcategory = 'N' THEN 'number' WHEN typcategory IN ('S', 'E') OR typname = 'uuid' THEN 'text'
          WHEN typcategory = 'D' THEN 'time' WHEN typcategory = 'B' THEN 'boolean' END) found (kind)
        WHERE attrelid = c.oid AND attnum > 0 AND kind IS NOT NULL AND has_schema_privilege(n.oid, 'USAGE')
          AND has_column_privilege(c.oid, attnum, 'SELECT')),
      'key', coalesce((SELECT {_COLUMN_NAMES.format("conkey", "conrelid")} FROM pg_constraint
                       WHERE conrelid = c.oid AND contype = 'p'), '{{}}'),
      'indexed', ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                       WHERE indrelid = c.oid AND attnum = indkey[0]),
      'references', ARRAY(
        SELECT json_build_array({_COLUMN_NAMES.format("conkey", "conrelid")}, confrelid::regclass,
                                {_COLUMN_NAMES.format("confkey", "confrelid")})
        FROM pg_constraint WHERE conrelid = c.oid AND contype = 'f' AND conparentid = 0))), '[]')
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
      AND n.nspname !~ '^(pg_|information_schema$|undodb$)'
      AND ($1::text[] IS NULL OR format('%I.%I', n.nspname, c.relname) = ANY ($1))"""
_FIELD = re.compile(r'((?:"[^"]*+")++|[^,]*+),')


class ForeignKey(NamedTuple):
    columns: list[str]
    parent: str
    parent_columns: list[str]


@dataclass(frozen=True)
class Table:
    name: str
    """With its schema, quoted as SQL needs it."""
    bare_name: str
    size: float
    """The planner's estimate of its rows."""
    columns: list[str]
    kinds: dict[str, str]
    """Each column that the task's role may select, and that is a number, text, time or boolean."""
    key: list[str]
    indexed: list[str]
    references: list[ForeignKey]

    @property
    def linking(self) -> set[str]:
        return {column for each in self.references for column in each.columns}

    def holding(self, kind: str) -> list[str]:
        """The columns of that kind that are data, and identify no row."""
        identifying = self.linking.union(self.key)
        return [name for name, its in self.kinds.items() if its == kind and name not in identifying]


def look(conn: AnyConnection, query: str, *values: object) -> Flow[Any]:
    """One JSON value, read with the rights of the task's own role."""
    result = yield from checks.read_only(
        conn, _SETTINGS, wire.own(conn, query.encode(conn._encoding), *values)
    )
    return wire.answer(conn, result)


def tables(conn: AnyConnection, names: list[str] | None = None) -> Flow[dict[str, Table]]:
    found = yield from look(conn, _TABLES, None if names is None else wire.array(names))
    return {
        each["name"]: Table(**each | {"references": [ForeignKey(*key) for key in each["references"]]})
        for each in found
    }


def fields(image: str) -> list[str | None]:
    """The values in a record's text form."""
    return [
        field[1:-1].replace('""', '"').replace("\\\\", "\\") if field[:1] == '"' else field or None
        for field in _FIELD.findall(image[1:-1] + ",")
    ]
