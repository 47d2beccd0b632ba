"""What a call would do, found by a dry run wherever one is safe."""

from dataclasses import replace

from undodb.errors import Refused
from undodb.gate import routes, verdicts, wire
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.idempotency import IdempotencyRecord
from undodb.gate.state import State
from undodb.gate.writes import Write
from undodb.models import Preview, Tier


def preview(state: State, conn: AnyConnection, call: Call) -> Flow[Preview]:
    if call.shape.has_more:
        if not (order := call.shape.order_as_one_transaction()):
            raise Refused("This script cannot be tried as one transaction. Preview its parts one by one.")
        call = call.reordered(order)
    call = call.without_control()
    if not call.shape.body:
        return Preview(tier=Tier.SAFE, rows=0)
    yield wire.settle(conn)
    assessment = yield from state.assess(conn, call)
    if assessment.is_held:
        return verdicts.unrehearsed(call.shape, assessment)
    if assessment.is_plain_read:
        return Preview(tier=Tier.SAFE, rows=0)
    runs_once = call.shape.copies_with_client or not call.shape.is_repeatable
    if runs_once or routes.is_concurrent(call) or assessment.runs_in_batches:
        reason = "it cannot be tried without its effects, so it is judged when it runs"
        return Preview(tier=Tier.REVERSIBLE, reasons=[reason])
    # In a task, its earlier steps count toward max_rows.
    record = IdempotencyRecord("", None, state.task) if state.task and not state.task.is_kept else None
    write = Write(conn, call, replace(assessment.with_digest(), fingerprint=None), state.actor, None, record)
    verdict, _ = yield write.dry_run(only=True)
    return verdicts.preview(call.shape, assessment, verdict)
