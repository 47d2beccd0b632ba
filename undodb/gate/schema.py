"""Schema changes: the commands that have SQL note what each one does, and rehearse its undo."""

from collections.abc import Sequence
from typing import Any

from undodb._postgres import (
    AnyError,
)
from undodb.gate import wire
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection
from undodb.gate.wire import Command, Dialogue, Result

_OPEN = b"SELECT undodb._open_schema_change($1, pg_catalog.current_schemas(false))"
_CLOSE = Command(b"SELECT undodb._close_schema_change()", is_own=True)
_CLOSE_LATER = b"SELECT undodb._close_concurrent_change($1)"
SUSPEND = Command(b"SELECT undodb._suspend_concurrent_change()", is_own=True)
REHEARSE = Command(b"SELECT undodb._rehearse_undo()", is_own=True)


def open_step(conn: AnyConnection, *texts: str) -> Command:
    return wire.own(conn, _OPEN, wire.array(texts))


def recorded(conn: AnyConnection, call: Call) -> list[Command]:
    """The call's body, with each schema change between its opening and its closing."""
    commands = []
    for position, command in enumerate(call.body):
        statement = call.shape.body[position % len(call.shape.body)]
        commands += [open_step(conn, *statement.ddl), command, _CLOSE] if statement.ddl else [command]
    return commands


def callers_results(commands: Sequence[Command], results: Sequence[Result]) -> list[Result]:
    return [result for command, result in zip(commands, results, strict=False) if not command.is_own]


def run_concurrently(conn: AnyConnection, call: Call, handle: str) -> Dialogue[tuple[list[Result], Any]]:
    """Run a CONCURRENTLY form whose opening is committed. Returns its results and its final verdict."""
    try:
        results = yield from wire.exchange(conn, call.body)
    except AnyError:
        # It may have left an invalid index, which the action then removes.
        if not conn.closed:
            yield from wire.ask(conn, _CLOSE_LATER, handle)
        raise
    return results, (yield from wire.ask(conn, _CLOSE_LATER, handle))
