"""undo, by handle or by actor and time, and rewind."""

import shlex
from datetime import UTC, datetime
from typing import Annotated

import typer

from undodb._shared import times
from undodb._shared.database import Connection, connect, full_handle
from undodb.cli.confirming import Yes
from undodb.cli.failures import Failure, Status
from undodb.cli.options import KEY, Dsn, Json
from undodb.cli.terminal import say
from undodb.cli.undoing import Undoing
from undodb.models import OnConflict

_DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen; change nothing.")]
_Table = Annotated[str | None, typer.Option("--table", metavar="TABLE", help="Only this table.")]
_Key = Annotated[str | None, KEY]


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
    table: _Table = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this column of --table. Repeatable.")
    ] = None,
    key: _Key = None,
    on_conflict: Annotated[
        OnConflict, typer.Option(help="What to do about a row that was changed later.")
    ] = OnConflict.FAIL,
    dry_run: _DryRun = False,
    yes: Yes = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Undo one handle or a part of it, or all that an actor did since a time."""
    if since is None and until is not None:
        raise _misused("--until needs --actor and --since")
    if (handle is None) == (since is None) or (since is not None and actor is None):
        raise _misused("Give either a handle, or --actor and --since")
    if (table is None and (column or key)) or (table is not None and handle is None):
        raise _misused("--column and --key need --table, and --table needs a handle")
    start = None if since is None else _past(since, "--since")
    end = None if until is None else times.parse(until, is_end=True)
    asks = on_conflict is OnConflict.CASCADE and not yes
    with connect(dsn) as conn:
        if start is not None:
            undoing = _of_period(conn, str(actor), start, end, on_conflict, asks, as_json)
        else:
            target = full_handle(conn, str(handle))
            call, chosen = "undodb.undo(%s::text, %s, %s)", []
            if table is not None:
                call = "undodb.undo_only(%s::text, %s::text, %s::text[], %s::jsonb, %s, %s)"
                chosen = [table, column or None, key]
            options = [("--table", table), *(("--column", name) for name in column or []), ("--key", key)]
            again = _command(target, *(word for pair in options if pair[1] for word in pair))
            undoing = Undoing(
                f"SELECT {call}", [target, *chosen, on_conflict.value], again, target, actor, asks
            )
        undoing.carry_out(conn, dry_run=dry_run, as_json=as_json)


def rewind(
    moment: Annotated[str, typer.Argument(metavar="TIME", help="2h, 14:00 or ISO 8601.")],
    table: _Table = None,
    key: _Key = None,
    dry_run: _DryRun = False,
    yes: Yes = False,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Return a row, a table or the database to a moment, undoing everyone's work since. For operators."""
    if key is not None and table is None:
        raise Failure("--key needs --table. See: undodb rewind --help", Status.USAGE)
    wanted = _past(moment, "That time")
    with connect(dsn) as conn:
        resolved = times.resolve(conn, wanted)
        if not as_json:
            say(f"{' '.join(filter(None, [table, key])) or 'The database'}, back to {times.shown(resolved)}:")
        call = "SELECT undodb.rewind(%s, %s::regclass, %s::jsonb, %s)"
        Undoing(call, [resolved, table, key], asks=not yes).carry_out(conn, dry_run=dry_run, as_json=as_json)


def _misused(rule: str) -> Failure:
    return Failure(f"{rule}. See: undodb undo --help", Status.USAGE)


def _command(*words: object) -> str:
    return shlex.join(["undodb", "undo", *map(str, words)])


def _past(text: str, name: str) -> times.Moment:
    moment = times.parse(text)
    # Taking it for yesterday's would undo a day's work when the time zone is not the one in mind.
    if isinstance(moment, datetime) and moment > datetime.now(UTC):
        raise Failure(
            f"{name} is in the future: {moment:%Y-%m-%d %H:%M %Z}. For an earlier day, give the date too.",
            Status.USAGE,
        )
    return moment


def _of_period(
    conn: Connection,
    actor: str,
    start: times.Moment,
    end: times.Moment | None,
    on_conflict: OnConflict,
    asks: bool,
    as_json: bool,
) -> Undoing:
    since, until = times.resolve(conn, start), None if end is None else times.resolve(conn, end)
    if not as_json:
        say(f"{actor}, from {times.shown(since)} to {times.shown(until) if until else 'now'}:")
    ending = ["--until", until.isoformat()] if until else []
    again = _command("--actor", actor, "--since", since.isoformat(), *ending)
    call = "SELECT undodb.undo_since(%s, %s, %s, %s, %s)"
    return Undoing(call, [actor, since, until, on_conflict.value], again, asks=asks)
