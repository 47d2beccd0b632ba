"""A try at a call's body in one round trip, as a read or a plain write. Each keeps all of it or nothing."""

from typing import Any

from undodb._postgres import AnyError, ReadOnlySqlTransaction
from undodb.errors import ApprovalRequired, Error
from undodb.gate import wire
from undodb.gate.assessments import Assessment
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection
from undodb.gate.scopes import SAVEPOINT, TRANSACTION, discard, recover
from undodb.gate.verdicts import Verdict
from undodb.gate.wire import Command, Dialogue, Exchange, Result

IF_FRESH = b" WHERE undodb._is_fresh($1, $2, $3, $4)"
_CHECK_FRESH = (
    b"SELECT pg_catalog.to_jsonb(coalesce(undodb._fingerprint($1, $2, $3) OPERATOR(pg_catalog.=) $4, true))"
)
READ_ONLY = b"SELECT pg_catalog.set_config('transaction_read_only', 'on', true)"
_BEGIN_READ = READ_ONLY + IF_FRESH
# Until some transaction commits, or the path or the role changes, names mean what they did at the last check.
# So this checks only at another moment than $5, and then returns that moment. A replica's snapshot does not
# list the transactions in progress, so there it always checks.
_MOMENT = b"""pg_catalog.concat(pg_catalog.set_config('transaction_read_only', 'on', true),
    pg_catalog.pg_current_snapshot(), pg_catalog.current_schemas(true), current_user)"""
_BEGIN_LONE_READ = b"""SELECT %b WHERE CASE
    WHEN %b OPERATOR(pg_catalog.=) $5 AND NOT pg_catalog.pg_is_in_recovery() THEN false
    ELSE undodb._is_fresh($1, $2, $3, $4) END""" % (_MOMENT, _MOMENT)
_BEGIN_LOCKING_READ = b"SELECT" + IF_FRESH
_BEGIN_READ_OF_CODE = READ_ONLY + b", undodb._begin_read()" + IF_FRESH
_BEGIN_PLAIN_WRITE = b"SELECT undodb._begin_plain_write($5, $6)" + IF_FRESH
_FINISH_LONE_WRITE = Command(b"SELECT undodb._finish_plain_write(false)", is_own=True)
_FINISH_PLAIN_WRITE = Command(b"SELECT undodb._finish_plain_write(true)", is_own=True)
_FINISH_READ = Command(b"SELECT undodb._finish_read()", is_own=True)


class Stale(Error, code="UDX03", name="UNDODB_STALE_PLAN"):
    """The catalog has changed since the assessment was made."""


class Unsure(Error, code="UDX04", name="UNDODB_NEEDS_DIGEST"):
    """The call wrote to the catalog, and only a digest can tell whether that lasts."""


class Spent(Error, code="UDX05", name="UNDODB_APPROVAL_SPENT"):
    """The approval can no longer be used."""


class NotPlain(Error, code="UDX06", name="UNDODB_NOT_PLAIN"):
    """The write needs the checks that the short way leaves out."""


class Repeated(Error, code="UDX07", name="UNDODB_KEY_USED"):
    """Another call has just used the idempotency key."""


_NOT_A_READ = (ReadOnlySqlTransaction,)
_NOT_PLAIN = (NotPlain, ApprovalRequired, *_NOT_A_READ)


class Held(Exception):
    """A person must approve."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def identity(conn: AnyConnection, call: Call, assessment: Assessment) -> dict[str, Any]:
    """What an approval is bound to."""
    return call.identity(conn) | {"context": assessment.context, "escapes": list(assessment.irreversible)}


def is_fresh(conn: AnyConnection, assessment: Assessment) -> Dialogue[bool]:
    return bool((yield from wire.ask(conn, _CHECK_FRESH, *assessment.watch, assessment.fingerprint)))


def _briefly(
    conn: AnyConnection,
    call: Call,
    first: Command,
    last: Command | None,
    objections: tuple[type[Exception], ...],
    only_reads: bool = False,
) -> Dialogue[list[Result] | None]:
    """The results of the body and of `last`, or None if the server objected and nothing has changed."""
    scope = TRANSACTION if conn._is_idle else SAVEPOINT
    commands = [first, *call.body, last] if last else [first, *call.body]
    try:
        if scope is TRANSACTION and not call.is_script:  # the round trip is a transaction by itself
            return (yield Exchange(commands, True, only_reads))[1:]
        commands = [scope.opening, *commands, scope.keeping]
        return (yield Exchange(commands, not call.is_script, only_reads))[2:-1]
    except objections:
        yield from discard(conn, scope)
        return None
    except AnyError as error:
        yield from recover(conn, scope, error)
        raise


def read(conn: AnyConnection, call: Call, assessment: Assessment) -> Dialogue[list[Result] | None]:
    """The body's results, or None if it turned out to write."""
    if assessment.footprint.calls_code:
        return _read_with_code(conn, call, assessment)
    if assessment.footprint.exports_snapshot and assessment.is_plain_read and not conn._is_idle:
        return _read_without_savepoint(conn, call, assessment)
    if conn._is_idle and assessment.is_plain_read and not (assessment.footprint.locks or call.is_script):
        return _read_alone(call, assessment)
    query = _BEGIN_LOCKING_READ if assessment.footprint.locks else _BEGIN_READ
    first = Command(query, assessment.check, is_own=True)
    return _briefly(conn, call, first, None, _NOT_A_READ, assessment.is_plain_read)


def _read_alone(call: Call, assessment: Assessment) -> Dialogue[list[Result] | None]:
    """The round trip is a transaction by itself, so it has changed nothing that its snapshot leaves out."""
    first = Command(_BEGIN_LONE_READ, (*assessment.check, *assessment.checked_at), is_own=True)
    try:
        checked, *results = yield Exchange([first, *call.commands], True, True)
    except _NOT_A_READ:
        return None
    if checked.ntuples:
        assessment.checked_at[0] = checked.get_value(0, 0)
    return results


def _read_without_savepoint(
    conn: AnyConnection, call: Call, assessment: Assessment
) -> Dialogue[list[Result] | None]:
    """Postgres exports no snapshot from inside one."""
    if not (yield from is_fresh(conn, assessment)):
        raise Stale
    return (yield Exchange(call.body, only_reads=True))


def _read_with_code(conn: AnyConnection, call: Call, assessment: Assessment) -> Dialogue[list[Result] | None]:
    first = Command(_BEGIN_READ_OF_CODE, assessment.check, is_own=True)
    results = yield from _briefly(conn, call, first, _FINISH_READ, _NOT_A_READ)
    return None if results is None else results[:-1]


def write_plainly(
    conn: AnyConnection, call: Call, assessment: Assessment, actor: str | None
) -> Dialogue[list[Result] | None]:
    """The body's results and then the report, or None to go the long way: see sql/gate/plain_writes.sql."""
    encoding = assessment.encoding
    params = (
        *assessment.check,
        actor.encode(encoding) if actor else None,
        call.shape.script.redacted.encode(encoding),
    )
    last = _FINISH_LONE_WRITE if conn._is_idle else _FINISH_PLAIN_WRITE
    return _briefly(conn, call, Command(_BEGIN_PLAIN_WRITE, params, is_own=True), last, _NOT_PLAIN)
