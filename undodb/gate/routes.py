"""Picks the cheapest safe way to run a call's body: as a read, a plain write, or a write that is judged."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from undodb.gate import attempts, batches, verdicts
from undodb.gate.assessments import Assessment
from undodb.gate.attempts import Held
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.idempotency import IdempotencyRecord
from undodb.gate.state import State
from undodb.gate.wire import Result
from undodb.gate.writes import Approval, Write
from undodb.models import Action


class Done(NamedTuple):
    results: list[Result]
    make_action: Callable[[], Action] | None = None
    """Building the models is a good part of a small write's cost, so it waits until someone asks."""
    replayed_rows: int | None = None
    """The first call's row count, if this one ran nothing."""
    earlier_actions: tuple[Callable[[], Action], ...] = ()
    """Those before the last, in a script of several."""
    plain_report: bytes | None = None
    """A plain write's, from which `verdicts.plain_outline` reads the main facts with no models."""


def attempt(
    state: State,
    conn: AnyConnection,
    call: Call,
    assessment: Assessment,
    approval: Approval | None,
    record: IdempotencyRecord | None,
) -> Flow[Done]:
    footprint = assessment.footprint
    # A read stores no key, so under one only what may as well run twice is tried as a read.
    is_read = assessment.is_read and not (call.key and (footprint.leaves_mark or footprint.is_open_ended))
    if approval is None and is_read and (results := (yield attempts.read(conn, call, assessment))):
        return Done(results)
    if record:
        record.admit()
    assessment = state.in_transaction(conn, assessment)
    is_plain = approval is None and record is None and assessment.is_plain_write and call.shape.is_repeatable
    if is_plain and (results := (yield attempts.write_plainly(conn, call, assessment, state.actor))):
        report = results.pop().get_value(0, 0)
        make_action = report and partial(verdicts.plain_action, call.shape, assessment, report)
        return Done(results, make_action, plain_report=report)
    return (yield from _judged(Write(conn, call, assessment, state.actor, approval, record)))


def _judged(write: Write) -> Flow[Done]:
    call, assessment = write.call, write.assessment
    outcome, sample = None, []
    if assessment.runs_in_batches and write.conn._is_idle and len(call.commands) == 1:
        outcome = yield batches.run(write)
    elif write.approval and runs_alone(call, assessment):
        outcome = yield write.run_alone()
    elif is_concurrent(call) and write.conn._is_idle:
        outcome = yield write.run_concurrently()
    elif write.wants_dry_run:
        verdict, outcome = yield write.dry_run(only=False)
        if verdict["is_held"]:
            raise Held(verdict)
        sample = verdict["sample"]
    results, verdict = outcome or (yield write.run())
    if not verdict:
        return Done(results)
    targets = verdicts.targets(call.shape, assessment)
    return Done(results, partial(verdicts.action, call.shape, targets, {"sample": sample} | verdict))


def is_concurrent(call: Call) -> bool:
    [first, *others] = call.shape.body
    return bool(first.ddl) and first.outside_transaction and not others


def runs_alone(call: Call, assessment: Assessment) -> bool:
    return assessment.footprint.commits or any(each.outside_transaction for each in call.shape.body)
