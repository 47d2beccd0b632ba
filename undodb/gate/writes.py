"""A write that SQL judges, in earnest or as a dry run: see sql/gate/writes.sql."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from undodb._postgres import AnyError
from undodb.errors import ApprovalRequired
from undodb.gate import schema, verdicts, wire
from undodb.gate.assessments import Assessment
from undodb.gate.attempts import IF_FRESH, Held, identity
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection
from undodb.gate.idempotency import IdempotencyRecord
from undodb.gate.scopes import SAVEPOINT, TRANSACTION, discard, recover
from undodb.gate.verdicts import Verdict
from undodb.gate.wire import Command, Dialogue, Exchange, Result

_BEGIN_WRITE = b"SELECT undodb._begin_write($5, $6, $7)" + IF_FRESH
_PREVIEW_WRITE = b"SELECT undodb._preview_write($1, $2)"
_FINISH_WRITE = b"SELECT undodb._finish_write($1)"
_FIRE_TRIGGERS = Command(b"SELECT undodb._fire_deferred('{t}')", is_own=True)
_FIRE_ALL = Command(b"SELECT undodb._fire_deferred('{t,f,p,u,x}')", is_own=True)
_TRY_TRIGGERS = Command(b"SELECT undodb._rehearse_deferred(true)", is_own=True)
_PROBE_TRIGGERS = Command(b"SELECT undodb._rehearse_deferred(false)", is_own=True)


Approval = dict[str, Any]
"""The `approval` and `call` options of `undodb._begin_write`."""


class Outcome(NamedTuple):
    results: list[Result]
    verdict: Verdict | None = None


@dataclass
class Write:
    conn: AnyConnection
    call: Call
    assessment: Assessment
    actor: str | None
    approval: Approval | None = None
    record: IdempotencyRecord | None = None

    def __post_init__(self) -> None:
        self.scope = TRANSACTION if self.conn._is_idle else SAVEPOINT
        footprint = self.assessment.footprint
        self._options: dict[str, Any] = {"is_undo": True} if footprint.undoes else {}
        if self.assessment.probe:
            self._options |= {
                "probe": self.assessment.probe,
                "named": wire.array(sorted(footprint.unrecorded)),
            }
        self.changes_schema = self.call.shape.changes_schema
        if self.changes_schema:
            self._options["ddl_on"] = sorted({name.name for name in self.call.shape.facts.named})
        if self.record:
            self._options |= self.record.options | {
                "targets": verdicts.targets(self.call.shape, self.assessment)
            }
        self._may_defer = footprint.has_deferred or (
            footprint.is_open_ended and not self.assessment.irreversible
        )

    def opening(self) -> list[Command]:
        options = self._options | (self.approval or {})
        redacted = self.call.shape.script.redacted
        begin = wire.own(
            self.conn,
            _BEGIN_WRITE,
            *self.assessment.watch,
            self.assessment.fingerprint,
            self.actor,
            redacted,
            options or None,
        )
        return [self.scope.opening, begin]

    def _attempt(
        self, before_judging: list[Command], judging: Callable[[Sequence[Result]], list[Command]]
    ) -> Dialogue[tuple[list[Result], list[Result]]]:
        """Open the action, run the body and judge it. Returns the body's results, and the last exchange's."""
        body = schema.recorded(self.conn, self.call) if self.changes_schema else self.call.body
        rehearsal = [schema.REHEARSE] if self.changes_schema else []
        needs_results = self.assessment.doubted or (self.record and self.record.can_be_replayed)
        commands = [*self.opening(), *body, *before_judging, *rehearsal]
        every = yield from self.send(commands if needs_results else [*commands, *judging(())])
        results = every[2 : 2 + len(body)]
        if self.changes_schema:
            results = schema.callers_results(body, results)
        return results, (yield from self.send(judging(results))) if needs_results else every

    def options_given(self, results: Sequence[Result]) -> dict[str, Any]:
        options = self._options
        if results and self.record and self.record.can_be_replayed:
            options = options | self.record.noting(self.conn, self.call, results)
        if doubted := self.assessment.doubted:
            claimed = {
                doubted[statement.target]
                for statement, result in zip(cycle(self.call.shape.body), results, strict=False)
                if statement.target and statement.target in doubted and result.command_tuples
            }
            options = options | {"claimed": wire.array(sorted(claimed))}
        return options

    def closing(self, results: Sequence[Result] = ()) -> list[Command]:
        return [*self._deferred_triggers(), *self._finishing(results)]

    def _finishing(self, results: Sequence[Result]) -> list[Command]:
        return [wire.own(self.conn, _FINISH_WRITE, self.options_given(results) or None), self.scope.keeping]

    def _deferred_triggers(self) -> list[Command]:
        # What a deferred trigger writes belongs to the action, so it is fired in time to be judged.
        if self.scope is TRANSACTION:
            return [_FIRE_TRIGGERS] if self._may_defer else []
        has_no_dry_run = self.call.shape.copies_with_client or not self.wants_dry_run
        is_unseen = self.assessment.footprint.has_deferred and self.assessment.probe and has_no_dry_run
        return [_PROBE_TRIGGERS] if is_unseen else []

    def send(self, commands: Sequence[Command]) -> Dialogue[list[Result]]:
        try:
            return (yield from wire.exchange(self.conn, commands, prepare=not self.call.is_script))
        except AnyError as error:
            yield from recover(self.conn, self.scope, error)
            if isinstance(error, ApprovalRequired) and (detail := error.diag.message_detail):
                raise Held(json.loads(detail)) from None
            raise

    def verdict_in(self, results: list[Result]) -> Verdict | None:
        verdict: Verdict | None = wire.answer(self.conn, results[-2])
        return verdict

    @property
    def wants_dry_run(self) -> bool:
        """Inside a transaction, a dry run is the only way to see what deferred triggers will do."""
        is_risky = self.assessment.is_destructive or (
            self.assessment.footprint.has_deferred and self.scope is SAVEPOINT
        )
        return (
            is_risky
            and self.call.shape.is_repeatable
            and self.approval is None
            and not (self.assessment.footprint.undoes or (self.changes_schema and self.scope is TRANSACTION))
        )

    def run(self) -> Dialogue[Outcome]:
        results, every = yield from self._attempt(self._deferred_triggers(), self._finishing)
        return Outcome(results, self.verdict_in(every))

    def run_alone(self) -> Dialogue[Outcome]:
        """Run a call that no transaction can hold, and then enter it in the history."""
        results = []
        for command in self.call.body:
            results += yield Exchange([command])
        entered = yield from self.send([*self.opening(), *self.closing(results)])
        return Outcome(results, self.verdict_in(entered))

    def run_concurrently(self) -> Dialogue[Outcome]:
        """An index statement that no transaction can hold, so its action is committed first."""
        step = schema.open_step(self.conn, self.call.shape.body[0].text)
        *judging, commit = self.closing()
        opened = yield from self.send([*self.opening(), step, *judging, schema.SUSPEND, commit])
        verdict = self.verdict_in(opened[:-1])
        if verdict is None:
            return Outcome((yield from wire.exchange(self.conn, self.call.body)))
        results, closed = yield from schema.run_concurrently(self.conn, self.call, verdict["handle"])
        return Outcome(results, closed and verdict | closed)

    def dry_run(self, *, only: bool) -> Dialogue[tuple[Verdict, Outcome | None]]:
        """The verdict, and the outcome too if the policy lets this run be the real one."""
        self._options["is_dry_run"] = True
        if self.scope is TRANSACTION:
            deferred = [_FIRE_ALL] if only or self._may_defer else []
        else:
            deferred = [_TRY_TRIGGERS] if self.assessment.footprint.has_deferred else []
        results, every = yield from self._attempt(
            deferred,
            lambda results: [wire.own(self.conn, _PREVIEW_WRITE, self.options_given(results), only)],
        )
        verdict = wire.answer(self.conn, every[-1])
        if verdict.get("may_be_approved"):
            self._options["retires"] = identity(self.conn, self.call, self.assessment)
        outcome = None
        if verdict.get("may_keep") and _TRY_TRIGGERS not in deferred:
            outcome = Outcome(results, self.verdict_in((yield from self.send(self.closing(results)))))
        else:
            yield from discard(self.conn, self.scope)
        del self._options["is_dry_run"]
        return verdict, outcome
