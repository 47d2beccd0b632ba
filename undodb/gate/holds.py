"""Tries a call until it has run, or holds it for a person."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from undodb._postgres import ActiveSqlTransaction
from undodb.gate import approvals, attempts, routes, verdicts, wire
from undodb.gate.assessments import Assessment
from undodb.gate.attempts import Held, Spent, Stale, Unsure
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Aside, Callback, Flow, T
from undodb.gate.idempotency import IdempotencyRecord
from undodb.gate.state import State
from undodb.gate.writes import Approval
from undodb.models import Preview, Request, RequestStatus

Attempt: TypeAlias = Callable[
    [State, AnyConnection, Call, Assessment, Approval | None, IdempotencyRecord | None], Flow[T]
]

_KEEPS_ONE_SNAPSHOT = b"""SELECT pg_catalog.to_jsonb(pg_catalog.current_setting('transaction_isolation')
    OPERATOR(pg_catalog.=) ANY ('{repeatable read,serializable}'))"""


def run_or_hold(
    state: State,
    conn: AnyConnection,
    call: Call,
    attempt: Attempt[T],
    approval: str | None,
    record: IdempotencyRecord | None,
) -> Flow[T]:
    shape, demanded = call.shape, approval
    assessment, preview = state.assessments.kept(shape), None
    while True:
        assessment = assessment or (yield state.assessments.make(conn, shape))
        if record and (approval or assessment.is_held):
            record.admit()
        try:
            if approval:
                used = yield from _use(state, conn, call, assessment, approval)
                return (yield from attempt(state, conn, call, assessment.with_digest(), used, record))
            if not assessment.is_held:
                return (yield from attempt(state, conn, call, assessment, None, record))
            preview = verdicts.unrehearsed(shape, assessment)
        except Stale:
            assessment = None
            continue
        except Unsure:
            state.assessments.needs_digest(shape)
            assessment = replace(assessment, probe="catalog")
            continue
        except Held as held:
            preview = verdicts.preview(shape, assessment, held.verdict)
        except Spent:
            if demanded:
                spent = yield Aside(partial(approvals.fetch, request_id=demanded))
                raise approvals.why_not_approved(spent) from None
            if preview is None:
                continue
        request = yield from file_request(state, conn, call, assessment, preview, approval)
        approval, demanded, assessment = (yield from require_approval(state, request)), None, None


def file_request(
    state: State,
    conn: AnyConnection,
    call: Call,
    assessment: Assessment,
    preview: Preview,
    outgrown: str | None,
) -> Flow[Request]:
    identity, redacted = attempts.identity(conn, call, assessment), call.shape.script.redacted
    tables = sorted(assessment.footprint.tables)
    request: Request = yield Aside(
        lambda side: approvals.request(side, state.actor, identity, redacted, tables, preview, outgrown)
    )
    return request


def require_approval(state: State, request: Request) -> Flow[str]:
    """The approval to try the call under. Raises if the call must wait, or was denied."""
    request = yield from consult(state, request)
    # If someone else has just used it, the try fails, and this call asks for one of its own.
    if request.status not in (RequestStatus.APPROVED, RequestStatus.USED):
        raise approvals.why_not_approved(request)
    return request.id


def consult(state: State, request: Request) -> Flow[Request]:
    if not state.on_approval or request.status is not RequestStatus.PENDING:
        return request
    answer = yield Callback(state.on_approval, request)
    answered: Request = yield Aside(lambda side: approvals.take_answer(side, request.id, answer))
    return answered


def _use(
    state: State, conn: AnyConnection, call: Call, assessment: Assessment, request_id: str
) -> Flow[Approval]:
    identity = attempts.identity(conn, call, assessment)
    runs_alone, escapes = routes.runs_alone(call, assessment), assessment.footprint.escapes
    if runs_alone and not conn._is_idle:
        raise ActiveSqlTransaction(
            "This call cannot run in a transaction. Its approval is unused: send it with autocommit on."
        )
    if escapes and not conn._is_idle and (yield wire.ask(conn, _KEEPS_ONE_SNAPSHOT)):
        raise ActiveSqlTransaction(
            "This call cannot run in a transaction above READ COMMITTED, which would not see its "
            "approval spent. The approval is unused: send the call at READ COMMITTED."
        )
    # A rollback would give the approval back, but not what such a call has done.
    if (escapes or runs_alone) and not (
        yield Aside(lambda side: approvals.spend(side, request_id, state.actor, identity, state.task))
    ):
        raise Spent
    return {"approval": request_id, "call": identity}
