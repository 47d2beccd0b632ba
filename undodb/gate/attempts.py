"""One try at a call's body, as a read, a write or a dry run. Each keeps all of it or nothing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import psycopg
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from undodb.errors import ApprovalRequired, Error
from undodb.gate import schema, verdicts, wire
from undodb.gate.assessments import Assessment
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, T
from undodb.gate.idempotency import Receipt
from undodb.gate.scopes import SAVEPOINT, TRANSACTION, discard, is_idle, recover
from undodb.gate.verdicts import Verdict
from undodb.gate.wire import Command

_IF_FRESH = b" WHERE undodb._is_fresh($1, $2, $3, $4)"
_CHECK_PLAN = (
    b"SELECT pg_catalog.to_jsonb(coalesce(undodb._stamp($1, $2, $3) OPERATOR(pg_catalog.=) $4, true))"
)
_READ_ONLY = b"SELECT pg_catalog.set_config('transaction_read_only', 'on', true)"
_BEGIN_READ = _READ_ONLY + _IF_FRESH
_BEGIN_LOCKING_READ = b"SELECT" + _IF_FRESH
_BEGIN_READ_OF_CODE = _READ_ONLY + b", undodb._begin_read()" + _IF_FRESH
_BEGIN_PLAIN_WRITE = b"SELECT undodb._begin_plain_write($5, $6)" + _IF_FRESH
_BEGIN_WRITE = b"SELECT undodb._begin_write($5, $6, $7)" + _IF_FRESH
_FINISH_LONE_WRITE = Command(b"SELECT undodb._finish_plain_write(false)", is_own=True)
_FINISH_PLAIN_WRITE = Command(b"SELECT undodb._finish_plain_write(true)", is_own=True)
_PREVIEW_WRITE = b"SELECT undodb._preview_write($1, $2)"
_FINISH_WRITE = b"SELECT undodb._finish_write($1)"
_FINISH_READ = Command(b"SELECT undodb._finish_read()", is_own=True)
_FIRE_TRIGGERS = Command(b"SELECT undodb._fire_deferred('{t}')", is_own=True)
_FIRE_ALL = Command(b"SELECT undodb._fire_deferred('{t,f,p,u,x}')", is_own=True)
_TRY_TRIGGERS = Command(b"SELECT undodb._rehearse_deferred(true)", is_own=True)
_PROBE_TRIGGERS = Command(b"SELECT undodb._rehearse_deferred(false)", is_own=True)


class Stale(Error, code="UDX03", name="UNDODB_STALE_PLAN"):
    """The catalog has changed since the plan was made."""


class Unsure(Error, code="UDX04", name="UNDODB_NEEDS_DIGEST"):
    """The call wrote to the catalog, and only a digest can tell whether that lasts."""


class Spent(Error, code="UDX05", name="UNDODB_APPROVAL_SPENT"):
    """The approval can no longer be used."""


class NotPlain(Error, code="UDX06", name="UNDODB_NOT_PLAIN"):
    """The write needs the checks that the short way leaves out."""


class Repeated(Error, code="UDX07", name="UNDODB_KEY_USED"):
    """Another call has just used the idempotency key."""


_NOT_A_READ = (psycopg.errors.ReadOnlySqlTransaction,)
_NOT_PLAIN = (NotPlain, ApprovalRequired, *_NOT_A_READ)


class Held(Exception):
    """A person must approve."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Outcome(NamedTuple):
    results: list[PGresult]
    verdict: Verdict | None = None


def identity(conn: AnyConnection, call: Call, plan: Assessment) -> dict[str, Any]:
    """What an approval is bound to."""
    return call.identity(conn) | {"context": plan.context, "escapes": list(plan.irreversible)}


def is_fresh(conn: AnyConnection, plan: Assessment) -> PQGen[bool]:
    return bool((yield from wire.ask(conn, _CHECK_PLAN, *plan.watch, plan.stamp)))


def _briefly(
    conn: AnyConnection,
    call: Call,
    first: Command,
    last: Command | None,
    objections: tuple[type[Exception], ...],
) -> PQGen[list[PGresult] | None]:
    """The results of the body and of `last`, or None if the server objected and nothing has changed."""
    scope = TRANSACTION if is_idle(conn) else SAVEPOINT
    commands = [first, *call.body, last] if last else [first, *call.body]
    try:
        if scope is TRANSACTION and not call.is_script:  # the round trip is a transaction by itself
            return (yield from wire.exchange(conn, commands))[1:]
        commands = [scope.opening, *commands, scope.keeping]
        return (yield from wire.exchange(conn, commands, prepare=not call.is_script))[2:-1]
    except objections:
        yield from discard(conn, scope)
        return None
    except psycopg.Error as error:
        yield from recover(conn, scope, error)
        raise


def read_only(conn: AnyConnection, work: PQGen[T]) -> PQGen[T]:
    """Run one of psycopg's own generators so that the server rejects any write."""
    scope = TRANSACTION if is_idle(conn) else SAVEPOINT
    yield from wire.exchange(conn, [scope.opening, Command(_READ_ONLY)])
    try:
        result = yield from work
    except Exception as error:
        yield from recover(conn, scope, error)
        raise
    yield from wire.exchange(conn, [scope.keeping])
    return result


def read(conn: AnyConnection, call: Call, plan: Assessment) -> PQGen[list[PGresult] | None]:
    """The body's results, or None if it turned out to write."""
    if plan.reach.calls_code:
        return _read_with_code(conn, call, plan)
    if plan.reach.exports_snapshot and plan.is_plain_read and not is_idle(conn):
        return _read_without_savepoint(conn, call, plan)
    query = _BEGIN_LOCKING_READ if plan.reach.locks else _BEGIN_READ
    return _briefly(conn, call, Command(query, plan.check, is_own=True), None, _NOT_A_READ)


def _read_without_savepoint(
    conn: AnyConnection, call: Call, plan: Assessment
) -> PQGen[list[PGresult] | None]:
    """Postgres exports no snapshot from inside one."""
    if not (yield from is_fresh(conn, plan)):
        raise Stale
    return (yield from wire.exchange(conn, call.body))


def _read_with_code(conn: AnyConnection, call: Call, plan: Assessment) -> PQGen[list[PGresult] | None]:
    first = Command(_BEGIN_READ_OF_CODE, plan.check, is_own=True)
    results = yield from _briefly(conn, call, first, _FINISH_READ, _NOT_A_READ)
    return None if results is None else results[:-1]


def write_plainly(
    conn: AnyConnection, call: Call, plan: Assessment, actor: str | None
) -> PQGen[list[PGresult] | None]:
    """The body's results and then the report, or None to go the long way: see sql/gate/plain_writes.sql."""
    encoding = plan.encoding
    params = (
        *plan.check,
        actor.encode(encoding) if actor else None,
        call.shape.script.redacted.encode(encoding),
    )
    last = _FINISH_LONE_WRITE if is_idle(conn) else _FINISH_PLAIN_WRITE
    return _briefly(conn, call, Command(_BEGIN_PLAIN_WRITE, params, is_own=True), last, _NOT_PLAIN)


@dataclass
class Write:
    conn: AnyConnection
    call: Call
    plan: Assessment
    actor: str | None
    approval: dict[str, Any] | None = None
    """The `approval` and `call` options of `undodb._begin_write`."""
    receipt: Receipt | None = None

    def __post_init__(self) -> None:
        self.scope = TRANSACTION if is_idle(self.conn) else SAVEPOINT
        reach = self.plan.reach
        self._options: dict[str, Any] = {"is_undo": True} if reach.undoes else {}
        if self.plan.probe:
            self._options |= {"probe": self.plan.probe, "named": wire.array(sorted(reach.unrecorded))}
        # What is held for another reason is irreversible anyway, so nothing is saved for it.
        self.has_steps = self.call.shape.changes_schema and not self.plan.irreversible
        if self.has_steps:
            self._options["has_steps"] = True
        if self.receipt:
            self._options |= self.receipt.options | {"targets": verdicts.targets(self.call.shape, self.plan)}
        self._may_defer = reach.has_deferred or (reach.is_open_ended and not self.plan.irreversible)

    def opening(self) -> list[Command]:
        options = self._options | (self.approval or {})
        redacted = self.call.shape.script.redacted
        begin = wire.own(
            self.conn, _BEGIN_WRITE, *self.plan.watch, self.plan.stamp, self.actor, redacted, options or None
        )
        return [self.scope.opening, begin]

    def _attempt(
        self, before_judging: list[Command], last: list[Command]
    ) -> PQGen[tuple[list[PGresult], list[PGresult]]]:
        """Open the action and run the body. Returns the body's results, and all of them."""
        body = schema.in_steps(self.conn, self.call) if self.has_steps else self.call.body
        rehearsal = [schema.REHEARSE] if self.has_steps else []
        results = yield from self.send([*self.opening(), *body, *before_judging, *rehearsal, *last])
        own = results[2 : 2 + len(body)]
        return schema.callers_results(body, own) if self.has_steps else own, results

    def closing(self, results: Sequence[PGresult] = ()) -> list[Command]:
        options = self._options
        if results and self.receipt and self.receipt.can_be_replayed:
            options = options | self.receipt.noting(self.conn, self.call, results)
        finish = [wire.own(self.conn, _FINISH_WRITE, options or None), self.scope.keeping]
        # What a deferred trigger writes belongs to the action, so it is fired in time to be judged.
        if self.scope is TRANSACTION:
            return [_FIRE_TRIGGERS, *finish] if self._may_defer else finish
        has_no_dry_run = self.call.shape.copies_with_client or not self.wants_dry_run
        is_unseen = self.plan.reach.has_deferred and self.plan.probe and has_no_dry_run
        return [_PROBE_TRIGGERS, *finish] if is_unseen else finish

    def send(self, commands: Sequence[Command]) -> PQGen[list[PGresult]]:
        try:
            return (yield from wire.exchange(self.conn, commands, prepare=not self.call.is_script))
        except psycopg.Error as error:
            yield from recover(self.conn, self.scope, error)
            if isinstance(error, ApprovalRequired) and (detail := error.diag.message_detail):
                raise Held(json.loads(detail)) from None
            raise

    def verdict_in(self, results: list[PGresult]) -> Verdict | None:
        verdict: Verdict | None = wire.answer(self.conn, results[-2])
        return verdict

    @property
    def wants_dry_run(self) -> bool:
        """Inside a transaction, a dry run is the only way to see what deferred triggers will do."""
        is_risky = self.plan.is_destructive or (self.plan.reach.has_deferred and self.scope is SAVEPOINT)
        return (
            is_risky
            and self.call.shape.is_repeatable
            and self.approval is None
            and not (self.plan.reach.undoes or (self.has_steps and self.scope is TRANSACTION))
        )

    def run(self) -> PQGen[Outcome]:
        closing = self.closing()
        if self.receipt and self.receipt.can_be_replayed:  # its results must commit with it
            results, _ = yield from self._attempt(closing[:-2], [])
            every = yield from self.send(self.closing(results)[-2:])
        else:
            results, every = yield from self._attempt(closing[:-2], closing[-2:])
        return Outcome(results, self.verdict_in(every))

    def run_concurrently(self) -> PQGen[Outcome]:
        """An index statement that no transaction can hold, so its action is committed first."""
        step = schema.open_step(self.conn, self.call.shape.body[0].text)
        *judging, commit = self.closing()
        opened = yield from self.send([*self.opening(), step, *judging, schema.SUSPEND, commit])
        verdict = self.verdict_in(opened[:-1])
        if verdict is None:
            return Outcome((yield from wire.exchange(self.conn, self.call.body)))
        results, closed = yield from schema.run_concurrently(self.conn, self.call, verdict["handle"])
        return Outcome(results, closed and verdict | closed)

    def dry_run(self, *, only: bool) -> PQGen[tuple[Verdict, Outcome | None]]:
        """The verdict, and the outcome too if the policy lets this run be the real one."""
        self._options["is_dry_run"] = True
        if self.scope is TRANSACTION:
            deferred = [_FIRE_ALL] if only or self._may_defer else []
        else:
            deferred = [_TRY_TRIGGERS] if self.plan.reach.has_deferred else []
        judging = wire.own(self.conn, _PREVIEW_WRITE, self._options, only)
        results, every = yield from self._attempt(deferred, [judging])
        verdict = wire.answer(self.conn, every[-1])
        if verdict.get("may_be_approved"):
            self._options["retires"] = identity(self.conn, self.call, self.plan)
        outcome = None
        if verdict.get("may_keep") and _TRY_TRIGGERS not in deferred:
            outcome = Outcome(results, self.verdict_in((yield from self.send(self.closing(results)))))
        else:
            yield from discard(self.conn, self.scope)
        del self._options["is_dry_run"]
        return verdict, outcome
