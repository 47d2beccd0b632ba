"""A COPY whose data passes only once. The driver runs it between its action's opening and verdict."""

from itertools import dropwhile, takewhile

from undodb.classify.lexer import tokens
from undodb.gate import approvals, attempts, holds, verdicts, wire
from undodb.gate.assessments import Assessment
from undodb.gate.attempts import Held
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.idempotency import IdempotencyRecord
from undodb.gate.state import State
from undodb.gate.wire import Command
from undodb.gate.writes import Approval, Write
from undodb.models import Action, RequestStatus

_USABLE_APPROVAL = b"SELECT pg_catalog.to_jsonb(undodb._usable_approval($1, $2))"


def begin(state: State, conn: AnyConnection, call: Call) -> Flow[Write | None]:
    """Open the action that the data will go to. None if the COPY only reads."""
    yield from conn._start_call()
    if (yield from state.assess(conn, call)).is_plain_read:
        return None
    # Its data is no part of its text, so no later call may pass for the same one.
    record = IdempotencyRecord("", None, task) if (task := state.journal()) else None
    if record:
        record.admit()
    return (yield from holds.run_or_hold(state, conn, call, _open, None, record))


def _open(
    state: State,
    conn: AnyConnection,
    call: Call,
    assessment: Assessment,
    approval: Approval | None,
    record: IdempotencyRecord | None,
) -> Flow[Write]:
    if approval is None:
        # Its data cannot be sent twice, so an approval from an earlier try is looked for first.
        identity = attempts.identity(conn, call, assessment)
        if request_id := (yield wire.ask(conn, _USABLE_APPROVAL, state.actor, identity)):
            approval = {"approval": request_id, "call": identity}
    assessment = state.in_transaction(conn, assessment).with_digest()
    write = Write(conn, call, assessment, state.actor, approval, record)
    yield write.send(write.opening())
    return write


def command(conn: AnyConnection, call: Call) -> Command:
    """The COPY to send. FREEZE is switched off: it only saves time, and fails inside the gate's savepoint."""
    sent = call.sent[0]
    text = sent.query.decode(conn._encoding)
    tail = dropwhile(lambda token: token.text != "stdin", tokens(text))
    options = list(takewhile(lambda token: token.text != "where", tail))
    for at, token in enumerate(options):
        if token.text == "freeze":
            is_listed = options[at - 1].text in ("(", ",")
            has_value = is_listed and options[at + 1].text not in (",", ")")
            text = text[: token.start] + "FREEZE false" * is_listed + text[options[at + has_value].end :]
            return sent._replace(query=text.encode(conn._encoding))
    return sent


def finish(state: State, write: Write) -> Flow[Action | None]:
    shape, assessment = write.call.shape, write.assessment
    try:
        verdict = write.verdict_in((yield write.send(write.closing())))
    except Held as held:
        used = write.approval["approval"] if write.approval else None
        preview = verdicts.preview(shape, assessment, held.verdict)
        request = yield from holds.file_request(state, write.conn, write.call, assessment, preview, used)
        yield from holds.consult(state, request)
        raise approvals.why_not_approved(
            request.model_copy(update={"status": RequestStatus.PENDING})
            if request.status is RequestStatus.APPROVED
            else request
        ) from None
    return verdicts.action(shape, verdicts.targets(shape, assessment), verdict) if verdict else None
