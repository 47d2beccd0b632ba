"""The guard of one connection: decides how each call runs, and whether a person is asked."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import psycopg
from psycopg import BaseConnection
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from undodb.errors import Error, Refused
from undodb.gate import approvals, attempts, idempotency, scopes, verdicts, wire
from undodb.gate.assessments import Assessment, Plans
from undodb.gate.attempts import Held, Outcome, Repeated, Spent, Stale, Unsure, Write
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Aside, Callback, Flow
from undodb.gate.idempotency import Receipt
from undodb.gate.journal import Journal, entered
from undodb.models import Action, Preview, Request, RequestStatus, Tier

T = TypeVar("T")
_Approval = dict[str, Any] | None

_USABLE_APPROVAL = b"SELECT pg_catalog.to_jsonb(undodb._usable_approval($1, $2))"
_KEEPS_ONE_SNAPSHOT = b"""SELECT pg_catalog.to_jsonb(pg_catalog.current_setting('transaction_isolation')
    OPERATOR(pg_catalog.=) ANY ('{repeatable read,serializable}'))"""
_ENDS_TRANSACTION = frozenset({"COMMIT", "ROLLBACK", "PREPARE TRANSACTION"})


class Done(NamedTuple):
    results: list[PGresult]
    make_action: Callable[[], Action] | None = None
    """Building the models is a good part of a small write's cost, so it waits until someone asks."""
    replayed_rows: int | None = None
    """The first call's row count, if this one ran nothing."""


@dataclass
class Guard:
    """Its flows take the connection as an argument, so that neither keeps the other alive."""

    actor: str | None = None
    on_action: Callable[[Action], object] | None = None
    on_approval: Callable[[Request], object] | None = None

    def __post_init__(self) -> None:
        self._plans = Plans()
        self._deferring: Assessment | None = None
        self.task: Journal | None = None

    def journal(self) -> Journal | None:
        """The task that the calling code works for, even if that has ended."""
        found = entered.get()
        return found if found and found.guard is self else self.task

    def check_may_end_transaction(self) -> None:
        if self.task and self.task.is_staged:
            raise Refused(
                "A staged task is one transaction, which its verdict ends. Leave out COMMIT and ROLLBACK, "
                "or use conn.transaction() for a savepoint."
            )

    def note_new_transaction(self) -> None:
        self._deferring = None

    def _in_transaction(self, conn: AnyConnection, plan: Assessment) -> Assessment:
        """What a deferred trigger will do depends on all later writes, so each of those tries it again."""
        if scopes.is_idle(conn):
            self._deferring = None
        elif not plan.reach.undoes:
            plan = plan.beside(self._deferring) if self._deferring else plan
            if plan.reach.has_deferred and (
                plan.reach.unrecorded or plan.reach.is_open_ended or self._deferring
            ):
                self._deferring = plan
        return plan

    def execute(self, conn: AnyConnection, call: Call, approval: str | None = None) -> Flow[Done]:
        """Run a call. With `approval`, run it under that one or not at all."""
        shape = call.shape
        if shape.copies_with_client:
            raise psycopg.ProgrammingError("COPY cannot be used with this method; use copy() instead")
        if self.task and any(each.command in _ENDS_TRANSACTION for each in shape.script.statements):
            self.check_may_end_transaction()
        yield from start(conn)
        if not shape.body:
            return Done((yield wire.exchange(conn, call.commands)))
        if len(shape.body) == len(shape.script.statements):
            return (yield from self._run_body(conn, call, approval))

        was_idle = scopes.is_idle(conn)
        leading = yield wire.exchange(conn, call.leading)
        # Postgres would run the body and what ends it in one transaction.
        is_implicit = bool(call.trailing) and scopes.is_idle(conn)
        if is_implicit:
            yield wire.exchange(conn, [scopes.TRANSACTION.opening])
        try:
            done = yield from self._run_body(conn, call, approval)
        except psycopg.Error as error:
            if is_implicit or (was_idle and isinstance(error, Error)):
                yield scopes.discard(conn, scopes.TRANSACTION)
            raise
        trailing = yield wire.exchange(conn, call.trailing)
        make_action = None if shape.rolls_back else done.make_action
        return done._replace(results=[*leading, *done.results, *trailing], make_action=make_action)

    def _run_body(self, conn: AnyConnection, call: Call, approval: str | None) -> Flow[Done]:
        task = self.journal()
        if not (call.key or task):
            return (yield from self._settle(conn, call, self._attempt, approval, None))
        if call.key and _is_concurrent(call):
            raise Refused(
                "No transaction can hold this statement and its key. Send it with no idempotency_key."
            )
        # A CONCURRENTLY form's receipt commits before it runs, so no later call may pass for the same one.
        digest = uuid4().hex if _is_concurrent(call) else idempotency.digest(call)
        receipt = Receipt(digest, call.key, task)
        while (outcome := (yield from idempotency.recall(conn, receipt))) is None:
            try:
                return (yield from self._settle(conn, call, self._attempt, approval, receipt))
            except Repeated:
                continue
            except psycopg.Error:
                if receipt.was_admitted and receipt.task and receipt.task.has_key:
                    with suppress(psycopg.Error):
                        yield Aside(partial(idempotency.note_failure, receipt=receipt))
                raise
        make_action = None
        if verdict := outcome.get("verdict"):
            make_action = partial(verdicts.action, call.shape, outcome.get("targets"), verdict)
        row_count = outcome.get("row_count")
        results = yield idempotency.replayed_results(conn, outcome)
        return Done(results, make_action, -1 if row_count is None else row_count)

    def announce(self, action: Action | None) -> Flow[None]:
        if action and self.on_action:
            yield Callback(self.on_action, action)

    def preview(self, conn: AnyConnection, call: Call) -> Flow[Preview]:
        call = call.without_control()
        if not call.shape.body:
            return Preview(tier=Tier.SAFE, rows=0)
        yield wire.settle(conn)
        plan = yield from self.current_plan(conn, call)
        if plan.irreversible:
            return verdicts.unrehearsed(call.shape, plan)
        if plan.is_plain_read:
            return Preview(tier=Tier.SAFE, rows=0)
        if call.shape.copies_with_client or not call.shape.is_repeatable or _is_concurrent(call):
            reason = "it cannot be tried without its effects, so it is judged when it runs"
            return Preview(tier=Tier.REVERSIBLE, reasons=[reason])
        # In a task, its earlier steps count toward max_rows.
        receipt = Receipt("", None, self.task) if self.task and not self.task.is_kept else None
        write = Write(conn, call, replace(plan.with_digest(), stamp=None), self.actor, None, receipt)
        verdict, _ = yield write.dry_run(only=True)
        return verdicts.preview(call.shape, plan, verdict)

    def current_plan(self, conn: AnyConnection, call: Call) -> Flow[Assessment]:
        """A plan that holds now, for a call whose own round trip cannot check that."""
        plan = self._plans.kept(call.shape)
        if plan and (yield attempts.is_fresh(conn, plan)):
            return plan
        made: Assessment = yield self._plans.make(conn, call.shape)
        return made

    def begin_copy(self, conn: AnyConnection, call: Call) -> Flow[Write | None]:
        """Open the action that a COPY's data will go to. None if it only reads."""
        yield from start(conn)
        plan = yield from self.current_plan(conn, call)
        if plan.is_plain_read:
            return None

        def attempt(
            conn: AnyConnection, call: Call, plan: Assessment, approval: _Approval, receipt: Receipt | None
        ) -> Flow[Write]:
            if approval is None:
                # Its data cannot be sent twice, so an approval from an earlier try is looked for first.
                identity = attempts.identity(conn, call, plan)
                if request_id := (yield wire.ask(conn, _USABLE_APPROVAL, self.actor, identity)):
                    approval = {"approval": request_id, "call": identity}
            plan = self._in_transaction(conn, plan).with_digest()
            write = Write(conn, call, plan, self.actor, approval, receipt)
            yield write.send(write.opening())
            return write

        # Its data is no part of its text, so no later call may pass for the same one.
        receipt = Receipt("", None, task) if (task := self.journal()) else None
        if receipt:
            receipt.admit()
        return (yield from self._settle(conn, call, attempt, None, receipt))

    def finish_copy(self, write: Write) -> Flow[Action | None]:
        conn, call, plan = write.conn, write.call, write.plan
        try:
            verdict = write.verdict_in((yield write.send(write.closing())))
        except Held as held:
            used = write.approval["approval"] if write.approval else None
            request = yield from self._request(
                conn, call, plan, verdicts.preview(call.shape, plan, held.verdict), used
            )
            yield from self._consult(request)
            raise approvals.why_not_approved(
                request.model_copy(update={"status": RequestStatus.PENDING})
                if request.status is RequestStatus.APPROVED
                else request
            ) from None
        return verdicts.action(call.shape, verdicts.targets(call.shape, plan), verdict) if verdict else None

    def run_approved(
        self, conn: AnyConnection, request_id: str, identity: dict[str, Any]
    ) -> Flow[tuple[Call, Done]]:
        call = Call.from_identity(conn, identity)
        if call.shape.copies_with_client:
            raise psycopg.ProgrammingError(
                "A request does not keep a COPY's data. Send the same copy() again."
            )
        return call, (yield from self.execute(conn, call, request_id))

    def _settle(
        self,
        conn: AnyConnection,
        call: Call,
        attempt: Callable[[AnyConnection, Call, Assessment, _Approval, Receipt | None], Flow[T]],
        approval: str | None,
        receipt: Receipt | None,
    ) -> Flow[T]:
        """Try the call until it has run, or waits for a person."""
        shape, demanded = call.shape, approval
        plan, preview = self._plans.kept(shape), None
        while True:
            plan = plan or (yield self._plans.make(conn, shape))
            if receipt and (approval or plan.irreversible):
                receipt.admit()
            try:
                if approval:
                    used = yield from self._use(conn, call, plan, approval)
                    return (yield from attempt(conn, call, plan.with_digest(), used, receipt))
                if not plan.irreversible:
                    return (yield from attempt(conn, call, plan, None, receipt))
                preview = verdicts.unrehearsed(shape, plan)
            except Stale:
                plan = None
                continue
            except Unsure:
                self._plans.needs_digest(shape)
                plan = replace(plan, probe="catalog")
                continue
            except Held as held:
                preview = verdicts.preview(shape, plan, held.verdict)
            except Spent:
                if demanded:
                    spent = yield Aside(partial(approvals.fetch, request_id=demanded))
                    raise approvals.why_not_approved(spent) from None
                if preview is None:
                    continue
            request = yield from self._request(conn, call, plan, preview, approval)
            approval, demanded, plan = (yield from self.require_approval(request)), None, None

    def _request(
        self, conn: AnyConnection, call: Call, plan: Assessment, preview: Preview, outgrown: str | None
    ) -> Flow[Request]:
        identity, redacted = attempts.identity(conn, call, plan), call.shape.script.redacted
        tables = sorted(plan.reach.tables)
        request: Request = yield Aside(
            lambda side: approvals.request(side, self.actor, identity, redacted, tables, preview, outgrown)
        )
        return request

    def require_approval(self, request: Request) -> Flow[str]:
        """The approval to try the call under. Raises if the call must wait, or was denied."""
        request = yield from self._consult(request)
        # If someone else has just used it, the try fails, and this call asks for one of its own.
        if request.status not in (RequestStatus.APPROVED, RequestStatus.USED):
            raise approvals.why_not_approved(request)
        return request.id

    def _consult(self, request: Request) -> Flow[Request]:
        if not self.on_approval or request.status is not RequestStatus.PENDING:
            return request
        answer = yield Callback(self.on_approval, request)
        answered: Request = yield Aside(lambda side: approvals.take_answer(side, request.id, answer))
        return answered

    def _use(
        self, conn: AnyConnection, call: Call, plan: Assessment, request_id: str
    ) -> Flow[dict[str, Any]]:
        identity = attempts.identity(conn, call, plan)
        if _runs_alone(call, plan) and not scopes.is_idle(conn):
            raise psycopg.errors.ActiveSqlTransaction(
                "This call cannot run in a transaction. Its approval is unused: send it with autocommit on."
            )
        if plan.reach.escapes and not scopes.is_idle(conn) and (yield wire.ask(conn, _KEEPS_ONE_SNAPSHOT)):
            raise psycopg.errors.ActiveSqlTransaction(
                "This call cannot run in a transaction above READ COMMITTED, which would not see its "
                "approval spent. The approval is unused: send the call at READ COMMITTED."
            )
        # A rollback would give the approval back, but not what such a call has done.
        if (plan.reach.escapes or _runs_alone(call, plan)) and not (
            yield Aside(lambda side: approvals.spend(side, request_id, self.actor, identity, self.task))
        ):
            raise Spent
        return {"approval": request_id, "call": identity}

    def _attempt(
        self, conn: AnyConnection, call: Call, plan: Assessment, approval: _Approval, receipt: Receipt | None
    ) -> Flow[Done]:
        # A read stores no key, so under one only what may as well run twice is tried as a read.
        is_read = plan.is_read and not (call.key and (plan.reach.leaves_mark or plan.reach.is_open_ended))
        if approval is None and is_read and (results := (yield attempts.read(conn, call, plan))):
            return Done(results)
        if receipt:
            receipt.admit()
        plan = self._in_transaction(conn, plan)
        is_plain = approval is None and receipt is None and plan.is_plain_write and call.shape.is_repeatable
        if is_plain and (results := (yield attempts.write_plainly(conn, call, plan, self.actor))):
            report = results.pop().get_value(0, 0)
            return Done(results, report and partial(verdicts.plain_action, call.shape, plan, report))
        write = Write(conn, call, plan, self.actor, approval, receipt)
        outcome, sample = None, []
        if approval and _runs_alone(call, plan):
            outcome = yield _run_alone(write)
        elif _is_concurrent(call) and scopes.is_idle(conn):
            outcome = yield write.run_concurrently()
        elif write.wants_dry_run:
            verdict, outcome = yield write.dry_run(only=False)
            if verdict["is_held"]:
                raise Held(verdict)
            sample = verdict["sample"]
        results, verdict = outcome or (yield write.run())
        if not verdict:
            return Done(results)
        return Done(
            results,
            partial(
                verdicts.action, call.shape, verdicts.targets(call.shape, plan), {"sample": sample} | verdict
            ),
        )


def start(conn: AnyConnection) -> Flow[None]:
    """Begin a transaction where psycopg would."""
    if conn._pipeline is not None:
        yield wire.settle(conn)
    if not conn._autocommit and scopes.is_idle(conn):
        yield BaseConnection._start_query(conn)


def _is_concurrent(call: Call) -> bool:
    [first, *others] = call.shape.body
    return first.is_restorable and first.outside_transaction and not others


def _runs_alone(call: Call, plan: Assessment) -> bool:
    return plan.reach.commits or any(statement.outside_transaction for statement in call.shape.body)


def _run_alone(write: Write) -> PQGen[Outcome]:
    """Run a call that no transaction can hold, and then enter it in the history."""
    results = []
    for command in write.call.body:
        results += yield from wire.exchange(write.conn, [command])
    entered = yield from write.send([*write.opening(), *write.closing(results)])
    return Outcome(results, write.verdict_in(entered))
