"""history, show, forget and purge."""

from typing import Annotated

import typer
from psycopg.errors import Diagnostic

from undodb._shared import times
from undodb._shared.database import (
    Connection,
    Row,
    connect,
    full_handle,
    rows,
    schema_changes,
    schema_changes_of,
    value,
)
from undodb._shared.text import counted, shortened, who
from undodb._shared.timeline import Search, table_id
from undodb.cli import render
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import KEY, Dsn, Json, Limit
from undodb.cli.terminal import progress, say
from undodb.models import RowChange

_FILTERS = {"actor": "actor = %(actor)s", "since": "created_at >= %(since)s"}
_DROPS_TABLE = """handle = ANY ((SELECT undodb._handles_reshaping())::text[]) AND EXISTS (
    SELECT FROM undodb.schema_changes(handle) change, parse_ident(%(table)s) name
    WHERE change IN (SELECT format('drops table %%I.%%I', schema, name[cardinality(name)])
                     FROM unnest(CASE cardinality(name) WHEN 1 THEN current_schemas(false)::text[]
                                 ELSE name[:1] END) schema))"""
_HISTORY = "SELECT * FROM undodb.history WHERE {} ORDER BY created_at DESC LIMIT %(limit)s"
_VERSIONS = """
    SELECT * FROM undodb.row_versions(%(table)s::regclass, %(key)s::jsonb) WITH ORDINALITY
    WHERE {} ORDER BY ordinality DESC LIMIT %(limit)s
"""
_ACTIONS = """
    SELECT * FROM undodb.history WHERE %(handle)s IN (handle, transaction)
       OR handle = ANY (ARRAY(SELECT unnest(actions) FROM undodb.tasks WHERE handle = %(handle)s))
    ORDER BY created_at
"""
_EFFECTS = "SELECT * FROM undodb.effects WHERE handle = ANY (%s) ORDER BY created_at"
_LONGEST_INVERSE = 1000

_DROPPED_TABLE = "SELECT CASE WHEN to_regclass(%s) IS NULL THEN undodb.dropped_table(%s)::text END"


def history(
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Only this actor's actions.")] = None,
    table: Annotated[
        str | None, typer.Option("--table", metavar="TABLE", help="Only actions that changed this table.")
    ] = None,
    key: Annotated[str | None, KEY] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="2h, 14:00 or ISO 8601.")] = None,
    limit: Limit = 50,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """List actions, or with --key one row's versions, newest first."""
    if key is not None and table is None:
        raise Failure("--key needs --table. Name the row's table.", Status.USAGE)
    start = None if since is None else times.parse(since, or_yesterday=True)
    with connect(dsn) as conn, progress("Reading the history"):
        filters = {"actor": actor, "since": None if start is None else times.resolve(conn, start)}
        found = _newest(conn, filters, table, key, limit + 1 if limit else None)
        shown = found[: limit or None]
        changes = {} if as_json or key is not None else schema_changes_of(conn, shown)
    if as_json:
        emit(shown)
    elif not shown:
        say("No actions match." if actor or table or since else "No actions yet.")
    elif key is None:
        render.history(shown, changes)
    else:
        _versions(shown)
    if len(found) > len(shown):
        say((f"These are the newest {limit:,}. Raise --limit for more; 0 shows all.", "dim"), err=True)


def _newest(
    conn: Connection, filters: Row, table: str | None, key: str | None, limit: int | None
) -> list[Row]:
    params = {**filters, "table": table, "key": key, "limit": limit}
    where = " AND ".join(_FILTERS[name] for name, wanted in filters.items() if wanted is not None) or "true"
    if key is not None:
        versions = rows(conn, _VERSIONS.format(where), params)
        return [{name: item for name, item in row.items() if name != "ordinality"} for row in versions]
    if table is not None:
        # Whoever misses a table asks for it by name, and needs the handle that dropped it.
        is_gone = value(conn, "SELECT to_regclass(%s) IS NULL", [table])
        if is_gone and (drops := rows(conn, _HISTORY.format(f"{where} AND {_DROPS_TABLE}"), params)):
            return drops
    search = Search(table=None if table is None else table_id(conn, table), **filters)
    return search.newest(conn, limit)


def _versions(versions: list[Row]) -> None:
    for version in versions:
        author = who(version["actor"], version["db_user"])
        say((version["handle"], "cyan"), f"  {times.shown(version['created_at'])}  {author}")
        render.diff([RowChange(**version)])


def show(
    handle: Annotated[
        str, typer.Argument(metavar="HANDLE", help="An action's, a transaction's or a task's, or its start.")
    ],
    limit: Limit = 100,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Show an action, its schema changes, its diff and the statements that would reverse it."""
    with connect(dsn) as conn:
        wanted = {"handle": full_handle(conn, handle), "limit": limit or None}
        changes = rows(conn, "SELECT * FROM undodb.diff(%(handle)s::text, %(limit)s)", wanted)
        inverse = [line for (line,) in conn.execute("SELECT undodb.inverse(%(handle)s, %(limit)s)", wanted)]
        actions = rows(conn, _ACTIONS, wanted)
        effects = rows(conn, _EFFECTS, [[action["handle"] for action in actions]])
        reshaped = schema_changes(conn, str(wanted["handle"]))
    total = sum(action["rows"] for action in actions)
    if as_json:
        emit(
            {
                "handle": wanted["handle"],
                "rows": total,
                "actions": actions,
                "schema_changes": reshaped,
                "diff": changes,
                "inverse": inverse,
                "effects": effects,
            }
        )
        return

    for action in actions[: limit or None]:
        render.details(action)
    if effects:
        say()
        say(("Effects", "bold"))
        render.tool_calls(effects)
    if not (changes or reshaped or effects):
        say("No rows are recorded under this handle.")
        return
    is_capped = total > len(changes)
    if reshaped:
        say()
        say(("Schema", "bold"))
        render.schema_changes(reshaped)
    if changes:
        say()
        say(
            ("Diff", "bold"),
            f" (the first {len(changes):,} of {total:,} rows; --limit 0 shows all)" if is_capped else "",
        )
        render.diff(RowChange(**change) for change in changes)
    if inverse:
        say()
        say(("Inverse", "bold"), f" (the first {len(inverse):,})" if is_capped and not reshaped else "")
        for statement in inverse:
            say("  ", shortened(statement, _LONGEST_INVERSE) if limit else statement)


def forget(
    table: Annotated[str, typer.Argument(metavar="TABLE")],
    key: Annotated[str, KEY],
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Erase a row from the history. Actions that touched it can no longer be undone."""
    warnings = []

    def note(notice: Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            warnings.append(notice.message_primary or "")

    with connect(dsn) as conn, progress("Searching the history"):
        conn.add_notice_handler(note)
        conn.execute("SET client_min_messages = warning")  # The role's own setting may hide them.
        dropped = value(conn, _DROPPED_TABLE, [table, table])
        erased = value(conn, "SELECT undodb.forget(%s::regclass, %s::jsonb)", [dropped or table, key])
    for warning in warnings:
        say(("Warning: ", "yellow"), warning, err=True)
    answer(
        as_json,
        {"erased": erased},
        f"Erased {counted(erased, 'version')} of the row from the history. The table itself is unchanged.",
    )


def purge(dsn: Dsn = None, as_json: Json = False) -> None:
    """Drop history that is past its retention."""
    total = 0
    with connect(dsn) as conn, progress("Purging") as report:
        while purged := value(conn, "SELECT undodb.purge()"):
            total += purged
            report(f"Purged {counted(total, 'action')}")
    answer(as_json, {"purged": total}, f"Purged {counted(total, 'action')}.")
