"""What makes some commands atomic: a transaction of their own, or a savepoint in the caller's."""

from contextlib import suppress
from typing import Any, NamedTuple

from undodb._postgres import (
    AnyError,
)
from undodb.errors import Error
from undodb.gate import wire
from undodb.gate.flows import AnyConnection, Aside, Flow, single
from undodb.gate.wire import Command, Dialogue, Exchange


class Scope(NamedTuple):
    opening: Command
    keeping: Command
    discarding: tuple[Command, ...]


_BEGIN_READ_COMMITTED = Command(b"BEGIN ISOLATION LEVEL READ COMMITTED")
_ABORT = Command(b"undodb aborts this transaction, since its client was sent an error", prepare=False)
_RELEASE = Command(b"RELEASE undodb_call")
TRANSACTION = Scope(
    Command(b"BEGIN"), Command(b"COMMIT"), (Command(b"ROLLBACK", prepare=False, is_own=True),)
)
SAVEPOINT = Scope(
    Command(b"SAVEPOINT undodb_call"),
    _RELEASE,
    (Command(b"ROLLBACK TO undodb_call", prepare=False, is_own=True), _RELEASE),
)


def is_idle(conn: AnyConnection) -> bool:
    return conn._is_idle


def discard(conn: AnyConnection, scope: Scope) -> Dialogue[None]:
    if not (conn.closed or conn._is_idle):
        yield from wire.exchange(conn, scope.discarding, prepare=False)


def recover(conn: AnyConnection, scope: Scope, error: BaseException) -> Dialogue[None]:
    """After undodb's own errors the caller's transaction goes on. Any other aborts it, as in Postgres."""
    if scope is TRANSACTION or isinstance(error, Error) or not conn._is_aborted:
        yield from discard(conn, scope)


def abort(conn: AnyConnection) -> Dialogue[None]:
    """Leave the open transaction, if any, as an error does: able only to roll back."""
    if not (conn.closed or conn._is_idle or conn._is_aborted):
        with suppress(AnyError):
            yield Exchange([_ABORT])


def fail_as_postgres(conn: AnyConnection, error: AnyError) -> Flow[None]:
    """An error that the gate raises in the server's place, such as for bad syntax, has the same effect."""
    if error.sqlstate and not error.sqlstate.startswith("UD"):
        yield abort(conn)


def ask(conn: AnyConnection, query: bytes, *values: object) -> Dialogue[Any]:
    """As `wire.ask`, but an error leaves the caller's transaction usable."""
    yield from wire.settle(conn)
    # Waiting for a lock and then looking again needs READ COMMITTED, whatever the session's default is.
    scope, opening = (TRANSACTION, _BEGIN_READ_COMMITTED) if conn._is_idle else (SAVEPOINT, SAVEPOINT.opening)
    try:
        _, result, _ = yield from wire.exchange(
            conn, [opening, wire.own(conn, query, *values), scope.keeping]
        )
    except AnyError as error:
        yield from recover(conn, scope, error)
        raise
    return wire.answer(conn, result)


def aside(query: bytes, *values: object) -> Aside:
    """`ask`, committed whatever becomes of the caller's transaction."""
    return Aside(lambda side: single(ask(side, query, *values)))
