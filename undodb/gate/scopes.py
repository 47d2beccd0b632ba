"""What makes some commands atomic: a transaction of their own, or a savepoint in the caller's."""

from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.abc import PQGen

from undodb.errors import Error
from undodb.gate import wire
from undodb.gate.flows import AnyConnection, Aside, single
from undodb.gate.wire import Command


class Scope(NamedTuple):
    opening: Command
    keeping: Command
    discarding: tuple[Command, ...]


_BEGIN_READ_COMMITTED = Command(b"BEGIN ISOLATION LEVEL READ COMMITTED")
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
    return conn.pgconn.transaction_status == pq.TransactionStatus.IDLE


def discard(conn: AnyConnection, scope: Scope) -> PQGen[None]:
    if not (conn.closed or is_idle(conn)):
        yield from wire.exchange(conn, scope.discarding, prepare=False)


def recover(conn: AnyConnection, scope: Scope, error: BaseException) -> PQGen[None]:
    """After undodb's own errors the caller's transaction goes on. Any other aborts it, as in psycopg."""
    is_aborted = conn.pgconn.transaction_status == pq.TransactionStatus.INERROR
    if scope is TRANSACTION or isinstance(error, Error) or not is_aborted:
        yield from discard(conn, scope)


def ask(conn: AnyConnection, query: bytes, *values: object) -> PQGen[Any]:
    """As `wire.ask`, but an error leaves the caller's transaction usable."""
    yield from wire.settle(conn)
    # Waiting for a lock and then looking again needs READ COMMITTED, whatever the session's default is.
    scope, opening = (TRANSACTION, _BEGIN_READ_COMMITTED) if is_idle(conn) else (SAVEPOINT, SAVEPOINT.opening)
    try:
        _, result, _ = yield from wire.exchange(
            conn, [opening, wire.own(conn, query, *values), scope.keeping]
        )
    except psycopg.Error as error:
        yield from recover(conn, scope, error)
        raise
    return wire.answer(conn, result)


def aside(query: bytes, *values: object) -> Aside:
    """`ask`, committed whatever becomes of the caller's transaction."""
    return Aside(lambda side: single(ask(side, query, *values)))
