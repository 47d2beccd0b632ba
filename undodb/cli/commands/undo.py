"""undo, by handle or by actor and time."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

from undodb._shared import times
from undodb._shared.database import Connection, connect, full_handle, rows, schema_changes, value
from undodb._shared.text import sentence
from undodb.cli import render
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import emit
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import progress, say
from undodb.errors import Conflict
from undodb.models import OnConflict, UndoResult


def undo(
    handle: Annotated[
        str | None,
        typer.Argument(metavar="HANDLE", help="An action's, a transaction's or a task's, or its start."),
    ] = None,
    actor: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="With --since, whose actions to undo. With a handle, who is undoing."
        ),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="2h, 14:00 or ISO 8601.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Default: now.")] = None,
    on_conflict: Annotated[
        OnConflict, typer.Option(help="What to do about a row that was changed later.")
    ] = OnConflict.FAIL,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would happen; change nothing.")
    ] = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Undo one handle, or all that an actor did since a time."""
    period = _period(since, until)
    if (handle is None) == (period is None) or (period and actor is None):
        raise Failure("Give either a handle, or --actor and --since. See: undodb undo --help", Status.USAGE)
    how = [on_conflict.value, dry_run]
    with connect(dsn) as conn:
        target = None if handle is None else full_handle(conn, handle)
        try:
            if period:
                start, end = (moment if moment is None else times.resolve(conn, moment) for moment in period)
                if start and not as_json:
                    say(f"{actor}, from {times.shown(start)} to {times.shown(end) if end else 'now'}:")
                result = _run(conn, "SELECT undodb.undo_since(%s, %s, %s, %s, %s)", [actor, start, end, *how])
            else:
                result = _run(conn, "SELECT undodb.undo(%s::text, %s, %s)", [target, *how], actor)
        except Conflict as conflict:
            raise _refused(conflict, on_conflict, as_json) from None
        if as_json:
            emit(result)
            return
        described = target if dry_run else result.handle
        changes = schema_changes(conn, described) if described else []
        calls = rows(conn, "SELECT * FROM undodb.effects WHERE undone_by = %s", [result.handle])
    render.undone(result, changes, calls, dry_run=dry_run)


def _period(since: str | None, until: str | None) -> tuple[times.Moment, times.Moment | None] | None:
    if since is None:
        if until is not None:
            raise Failure("--until needs --actor and --since. See: undodb undo --help", Status.USAGE)
        return None
    start = times.parse(since)
    # Taking it for yesterday's would undo a day's work when the time zone is not the one in mind.
    if isinstance(start, datetime) and start > datetime.now(UTC):
        raise Failure(
            f"--since is in the future: {start:%Y-%m-%d %H:%M %Z}. For an earlier day, give the date too.",
            Status.USAGE,
        )
    return start, None if until is None else times.parse(until)


def _run(conn: Connection, call: str, params: Sequence[object], actor: str | None = None) -> UndoResult:
    with progress("Undoing") as report, conn.transaction():
        conn.add_notice_handler(lambda notice: report(notice.message_primary or ""))
        conn.execute("SET LOCAL undodb.progress = on")
        if actor is not None:
            conn.execute("SELECT undodb.begin_action(%s)", [actor])
        return UndoResult(**value(conn, call, params))


def _refused(conflict: Conflict, on_conflict: OnConflict, as_json: bool) -> Failure:
    """The server's message gives the next step in SQL, and this one on the command line."""
    found = conflict.conflicts
    if as_json:
        emit({"conflicts": found})
    elif len(found) > 1:
        render.conflicts(found)
    if not found:
        return Failure(str(conflict), Status.CONFLICT)
    first, others = found[0], " Other rows conflict too." if len(found) > 1 else ""
    choices = {
        OnConflict.FAIL: ", or pass --on-conflict skip or merge",
        OnConflict.MERGE: ", or pass --on-conflict skip",
    }
    # No mode gets round a conflict in the schema, and there the server offers none.
    choice = choices.get(on_conflict, "") if "'skip'" in str(conflict) else ""
    return Failure(
        f"Conflict in {render.located(first.table_name, first.key)}: {sentence(first.reason)}{others} "
        f"Nothing was changed. Undo the later change first{choice}.",
        Status.CONFLICT,
    )
