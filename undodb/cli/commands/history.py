"""history, show, forget and purge."""

from dataclasses import replace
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
from undodb._shared.timeline import Search, row_versions, single_changes, table_id
from undodb.cli import render
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import KEY, Dsn, Json, Limit
from undodb.cli.terminal import progress, say
from undodb.models import RowChange

_DROPS_OF_TABLE = """
    SELECT array_agg(DISTINCT handle)
    FROM unnest(undodb._handles_reshaping()) handle, undodb.schema_changes(handle) change,
         parse_ident(%s) name
    WHERE change IN (SELECT format('drops table %%I.%%I', schema, name[cardinality(name)])
                     FROM unnest(CASE cardinality(name) WHEN 1 THEN current_schemas(false)::text[]
                                 ELSE name[:1] END) schema)
"""
_ACTIONS = """
    SELECT * FROM undodb._history_of(
        %(handle)s::text || ARRAY(SELECT unnest(actions) FROM undodb.tasks WHERE handle = %(handle)s))
    ORDER BY created_at
"""
_EFFECTS = "SELECT * FROM undodb.effects WHERE handle = ANY (%s) ORDER BY created_at"
_LONGEST_INVERSE = 1000

_DROPPED_TABLE = "SELECT CASE WHEN to_regclass(%s) IS NULL THEN undodb.dropped_table(%s)::text END"


_Time = Annotated[str | None, typer.Option(metavar="TIME", help="2h, 14:00, yesterday or ISO 8601.")]


def history(
    actor: Annotated[str | None, typer.Option(metavar="NAME", help="Only this actor's actions.")] = None,
    not_actor: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out this actor's. Repeatable.")
    ] = None,
    table: Annotated[
        str | None, typer.Option("--table", metavar="TABLE", help="Only actions that changed this table.")
    ] = None,
    key: Annotated[str | None, KEY] = None,
    column: Annotated[
        str | None, typer.Option("--column", metavar="COLUMN", help="Only updates that changed this column.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only rows with this in a key or value, in any case.")
    ] = None,
    min_rows: Annotated[
        int | None, typer.Option(min=0, max=2**62, metavar="N", help="Only actions of at least N rows.")
    ] = None,
    since: _Time = None,
    until: _Time = None,
    limit: Limit = 50,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """List actions, or with --key one row's versions, newest first."""
    if key is not None and table is None:
        raise Failure("--key needs --table. Name the row's table.", Status.USAGE)
    start = None if since is None else times.parse(since, or_yesterday=True)
    end = None if until is None else times.parse(until, or_yesterday=True, is_end=True)
    wanted = Search(
        actor=actor,
        not_actors=not_actor or None,
        column=_unless_blank(column, "--column"),
        text=_unless_blank(search, "--search"),
        min_rows=min_rows,
    )
    with connect(dsn) as conn, progress("Reading the history"):
        wanted = replace(
            wanted,
            since=None if start is None else times.resolve(conn, start),
            until=None if end is None else times.resolve(conn, end),
        )
        found = _newest(conn, wanted, table, key, limit + 1 if limit else None)
        shown = found[: limit or None]
        changes = {} if as_json or key is not None else schema_changes_of(conn, shown)
        if key is None:
            singles = single_changes(conn, shown)
            shown = [{**entry, "change": singles.get(entry["handle"])} for entry in shown]
    if as_json:
        emit(shown)
    elif not shown:
        say("No actions match." if table or wanted != Search() else "No actions yet.")
    elif key is None:
        render.history(shown, changes)
    else:
        _versions(shown)
    if len(found) > len(shown):
        say((f"These are the newest {limit:,}. Raise --limit for more; 0 shows all.", "dim"), err=True)


def _unless_blank(text: str | None, option: str) -> str | None:
    if text is not None and not text.strip():
        raise Failure(f"{option} is empty. Give it a value, or leave it out.", Status.USAGE)
    return text and text.strip()


def _newest(
    conn: Connection, wanted: Search, table: str | None, key: str | None, limit: int | None
) -> list[Row]:
    if table is None:
        return wanted.newest(conn, limit)
    if key is not None:
        versions = row_versions(conn, table, key)
        among = replace(wanted, table=table_id(conn, table), handles=[row["handle"] for row in versions])
        matching = {entry["handle"] for entry in among.newest(conn, None)}
        return [row for row in versions if row["handle"] in matching][:limit]
    # Whoever misses a table asks for it by name, and needs the handle that dropped it.
    is_gone = value(conn, "SELECT to_regclass(%s) IS NULL", [table])
    if is_gone and wanted.text is wanted.column is None and (drops := value(conn, _DROPS_OF_TABLE, [table])):
        return replace(wanted, handles=drops).newest(conn, limit)
    return replace(wanted, table=table_id(conn, table)).newest(conn, limit)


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
        definitions = rows(conn, "SELECT * FROM undodb.schema_diff(%(handle)s::text)", wanted)
    total = sum(action["rows"] for action in actions)
    if as_json:
        emit(
            {
                "handle": wanted["handle"],
                "rows": total,
                "actions": actions,
                "schema_changes": reshaped,
                "schema_diff": definitions,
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
        render.schema_diff(definitions[: limit or None])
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
