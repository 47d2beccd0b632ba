"""The way into the gate: takes one connection's calls, and runs each body once under its key or task."""

from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

from undodb._postgres import AnyError, ProgrammingError
from undodb.errors import Refused
from undodb.gate import holds, idempotency, previews, routes, scopes, scripts, verdicts, wire
from undodb.gate.attempts import Repeated
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Aside, Flow
from undodb.gate.idempotency import IdempotencyRecord
from undodb.gate.routes import Done
from undodb.gate.shapes import ENDS_TRANSACTION
from undodb.gate.state import State
from undodb.models import Preview, Request


class Guard(State):
    """The gate of one connection."""

    def execute(self, conn: AnyConnection, call: Call, approval: str | None = None) -> Flow[Done]:
        """Run a call. With `approval`, run it under that one or not at all."""
        shape = call.shape
        if self.task and any(each.command in ENDS_TRANSACTION for each in shape.script.statements):
            self.check_may_end_transaction()
        yield from conn._start_call()
        try:
            if not shape.body:
                return Done((yield wire.exchange(conn, call.commands, only_reads=True)))
            if len(shape.body) == len(shape.script.statements):
                return (yield from self._run_body(conn, call, approval))
            return (yield from scripts.run(self, conn, call, self._run_body, approval))
        except AnyError as error:
            yield from scopes.fail_as_postgres(conn, error)
            raise

    def _run_body(self, conn: AnyConnection, call: Call, approval: str | None) -> Flow[Done]:
        task = self.journal()
        if call.key or task:
            return self._run_once(conn, call, approval)
        return holds.run_or_hold(self, conn, call, routes.attempt, approval, None)

    def _run_once(self, conn: AnyConnection, call: Call, approval: str | None) -> Flow[Done]:
        is_concurrent = routes.is_concurrent(call)
        if call.key and is_concurrent:
            raise Refused(
                "No transaction can hold this statement and its key. Send it with no idempotency_key."
            )
        # A CONCURRENTLY form's record commits before it runs, so no later call may pass for the same one.
        digest = uuid4().hex if is_concurrent else idempotency.digest(call)
        record = IdempotencyRecord(digest, call.key, self.journal())
        while (outcome := (yield from idempotency.recall(conn, record))) is None:
            try:
                done = yield from holds.run_or_hold(self, conn, call, routes.attempt, approval, record)
                if record.task:
                    record.task.on_results(done.results)
                return done
            except Repeated:
                continue
            except AnyError:
                if record.was_admitted and record.task and record.task.has_key:
                    with suppress(AnyError):
                        yield Aside(partial(idempotency.note_failure, record=record))
                raise
        make_action = None
        if verdict := outcome.get("verdict"):
            make_action = partial(verdicts.action, call.shape, outcome.get("targets"), verdict)
        row_count = outcome.get("row_count")
        results = yield idempotency.replayed_results(conn, outcome)
        return Done(results, make_action, -1 if row_count is None else row_count)

    def run_approved(
        self, conn: AnyConnection, request_id: str, identity: dict[str, Any]
    ) -> Flow[tuple[Call, Done]]:
        call = Call.from_identity(conn, identity)
        if call.shape.copies_with_client:
            raise ProgrammingError("A request does not keep a COPY's data. Send the same copy() again.")
        return call, (yield from self.execute(conn, call, request_id))

    def preview(self, conn: AnyConnection, call: Call) -> Flow[Preview]:
        return previews.preview(self, conn, call)

    def require_approval(self, request: Request) -> Flow[str]:
        return holds.require_approval(self, request)
