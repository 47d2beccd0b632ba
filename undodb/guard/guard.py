"""The guard of one connection: decides how each call runs, and whether a person is asked."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import psycopg
from psycopg import BaseConnection
from psycopg.abc import PQGen
from psycopg.pq.abc import PGresult

from undodb.errors import Error
from undodb.guard import approvals, attempts, verdicts, wire
from undodb.guard.attempts import Held, Outcome, Spent, Stale, Unsure, Write
from undodb.guard.calls import Call
from undodb.guard.plans import Plan, Plans
from undodb.guard.steps import AnyConnection, Aside, Callback, Flow
from undodb.models import Action, Preview, Request, RequestStatus, Tier

T = TypeVar("T")

_USABLE_APPROVAL = b"SELECT pg_catalog.to_jsonb(undodb._usable_approval($1, $2))"


class Done(NamedTuple):
    results: list[PGresult]
    make_action: Callable[[], Action] | None = None
    """Building the models is a good part of a small write's cost, so it waits until someone asks."""


@dataclass
class Guard:
    """Its flows take the connection as an argument, so that neither keeps the other alive."""

    actor: str | None = None
    on_action: Callable[[Action], object] | None = None
    on_approval: Callable[[Request], object] | None = None

    def __post_init__(self) -> None:
        self._plans = Plans()
        self._deferring: Plan | None = None

    def note_new_transaction(self) -> None:
        self._deferring = None

    def _in_transaction(self, conn: AnyConnection, plan: Plan) -> Plan:
        """What a deferred trigger will do depends on all later writes, so each of those tries it again."""
        if attempts.is_idle(conn):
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
        yield from start(conn)
        if not shape.body:
            return Done((yield wire.exchange(conn, call.commands)))
        if len(shape.body) == len(shape.script.statements):
            return (yield from self._settle(conn, call, self._attempt, approval))

        was_idle = attempts.is_idle(conn)
        leading = yield wire.exchange(conn, call.leading)
        # Postgres would run the body and what ends it in one transaction.
        is_implicit = bool(call.trailing) and attempts.is_idle(conn)
        if is_implicit:
            yield wire.exchange(conn, [attempts.TRANSACTION.opening])
        try:
            results, make_action = yield from self._settle(conn, call, self._attempt, approval)
        except psycopg.Error as error:
            if is_implicit or (was_idle and isinstance(error, Error)):
                yield attempts.discard(conn, attempts.TRANSACTION)
            raise
        trailing = yield wire.exchange(conn, call.trailing)
        return Done([*leading, *results, *trailing], None if shape.rolls_back else make_action)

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
        verdict, _ = yield Write(conn, call, replace(plan.with_digest(), stamp=None), self.actor).dry_run(
            only=True
        )
        return verdicts.preview(call.shape, plan, verdict)

    def current_plan(self, conn: AnyConnection, call: Call) -> Flow[Plan]:
        """A plan that holds now, for a call whose own round trip cannot check that."""
        plan = self._plans.kept(call.shape)
        if plan and (yield attempts.is_fresh(conn, plan)):
            return plan
        made: Plan = yield self._plans.make(conn, call.shape)
        return made

    def begin_copy(self, conn: AnyConnection, call: Call) -> Flow[Write | None]:
        """Open the action that a COPY's data will go to. None if it only reads."""
        yield from start(conn)
        plan = yield from self.current_plan(conn, call)
        if plan.is_plain_read:
            return None

        def attempt(
            conn: AnyConnection, call: Call, plan: Plan, approval: dict[str, Any] | None
        ) -> Flow[Write]:
            if approval is None:
                # Its data cannot be sent twice, so an approval from an earlier try is looked for first.
                identity = _identity(conn, call, plan)
                if request_id := (yield wire.ask(conn, _USABLE_APPROVAL, self.actor, identity)):
                    approval = {"approval": request_id, "call": identity}
            write = Write(conn, call, self._in_transaction(conn, plan).with_digest(), self.actor, approval)
            yield write.send(write.opening())
            return write

        return (yield from self._settle(conn, call, attempt, None))

    def finish_copy(self, write: Write) -> Flow[Action | None]:
        conn, call, plan = write.conn, write.call, write.plan
        try:
            verdict = write.verdict_in((yield write.send(write.closing())))
        except Held as held:
            used = write.approval["approval"] if write.approval else None
            request = yield from self._request(
                conn, call, plan, verdicts.preview(call.shape, plan, held.verdict), used
            )
            if self.on_approval and request.status is RequestStatus.PENDING:
                yield from self._consult(request)
            raise approvals.why_not_approved(
                request.model_copy(update={"status": RequestStatus.PENDING})
                if request.status is RequestStatus.APPROVED
                else request
            ) from None
        return verdicts.action(call.shape, plan, verdict) if verdict else None

    def run_approved(self, conn: AnyConnection, request_id: str) -> Flow[tuple[Call, Done]]:
        identity = yield Aside(lambda side: approvals.approved_call(side, request_id, self.actor))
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
        attempt: Callable[[AnyConnection, Call, Plan, dict[str, Any] | None], Flow[T]],
        approval: str | None,
    ) -> Flow[T]:
        """Try the call until it has run, or waits for a person."""
        shape, demanded = call.shape, approval
        plan, preview = self._plans.kept(shape), None
        while True:
            plan = plan or (yield self._plans.make(conn, shape))
            try:
                if approval:
                    return (
                        yield from attempt(
                            conn, call, plan.with_digest(), (yield from self._use(conn, call, plan, approval))
                        )
                    )
                if not plan.irreversible:
                    return (yield from attempt(conn, call, plan, None))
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
                    used = yield Aside(partial(approvals.fetch, request_id=demanded))
                    raise approvals.why_not_approved(used) from None
                if preview is None:
                    continue
            request = yield from self._request(conn, call, plan, preview, approval)
            if self.on_approval and request.status is RequestStatus.PENDING:
                request = yield from self._consult(request)
            # Someone else has just used it, so this call needs one of its own.
            if request.status not in (RequestStatus.APPROVED, RequestStatus.USED):
                raise approvals.why_not_approved(request)
            approval, demanded, plan = request.id, None, None

    def _request(
        self, conn: AnyConnection, call: Call, plan: Plan, preview: Preview, outgrown: str | None
    ) -> Flow[Request]:
        identity, redacted = _identity(conn, call, plan), call.shape.script.redacted
        tables = sorted(plan.reach.tables)
        request: Request = yield Aside(
            lambda side: approvals.request(side, self.actor, identity, redacted, tables, preview, outgrown)
        )
        return request

    def _consult(self, request: Request) -> Flow[Request]:
        assert self.on_approval
        answer = yield Callback(self.on_approval, request)
        answered: Request = yield Aside(lambda side: approvals.take_answer(side, request.id, answer))
        return answered

    def _use(self, conn: AnyConnection, call: Call, plan: Plan, request_id: str) -> Flow[dict[str, Any]]:
        identity = _identity(conn, call, plan)
        if _runs_alone(call, plan) and not attempts.is_idle(conn):
            raise psycopg.errors.ActiveSqlTransaction(
                "This call cannot run in a transaction. Its approval is unused: send it with autocommit on."
            )
        # A rollback would give the approval back, but not what such a call has done.
        if (plan.reach.escapes or _runs_alone(call, plan)) and not (
            yield Aside(lambda side: approvals.spend(side, request_id, self.actor, identity))
        ):
            raise Spent
        return {"approval": request_id, "call": identity}

    def _attempt(
        self, conn: AnyConnection, call: Call, plan: Plan, approval: dict[str, Any] | None
    ) -> Flow[Done]:
        if approval is None and plan.is_read and (results := (yield attempts.read(conn, call, plan))):
            return Done(results)
        plan = self._in_transaction(conn, plan)
        is_plain = approval is None and plan.is_plain_write and call.shape.is_repeatable
        if is_plain and (results := (yield attempts.write_plainly(conn, call, plan, self.actor))):
            report = results.pop().get_value(0, 0)
            return Done(results, report and partial(verdicts.plain_action, call.shape, plan, report))
        write = Write(conn, call, plan, self.actor, approval)
        outcome, sample = None, []
        if approval and _runs_alone(call, plan):
            outcome = yield _run_alone(write)
        elif _is_concurrent(call) and attempts.is_idle(conn):
            outcome = yield write.run_concurrently()
        elif write.wants_dry_run:
            verdict, outcome = yield write.dry_run(only=False)
            if verdict["is_held"]:
                raise Held(verdict)
            sample = verdict["sample"]
        results, verdict = outcome or (yield write.run())
        if not verdict:
            return Done(results)
        return Done(results, partial(verdicts.action, call.shape, plan, {"sample": sample} | verdict))


def start(conn: AnyConnection) -> Flow[None]:
    """Begin a transaction where psycopg would."""
    if conn._pipeline is not None:
        yield wire.settle(conn)
    if not conn._autocommit and attempts.is_idle(conn):
        yield BaseConnection._start_query(conn)


def _identity(conn: AnyConnection, call: Call, plan: Plan) -> dict[str, Any]:
    return call.identity(conn) | {"context": plan.context, "escapes": list(plan.irreversible)}


def _is_concurrent(call: Call) -> bool:
    [first, *others] = call.shape.body
    return first.is_restorable and first.outside_transaction and not others


def _runs_alone(call: Call, plan: Plan) -> bool:
    return plan.reach.commits or any(statement.outside_transaction for statement in call.shape.body)


def _run_alone(write: Write) -> PQGen[Outcome]:
    """Run a call that no transaction can hold, and then enter it in the history."""
    results = []
    for command in write.call.body:
        results += yield from wire.exchange(write.conn, [command])
    return Outcome(results, write.verdict_in((yield from write.send([*write.opening(), *write.closing()]))))
