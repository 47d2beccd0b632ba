"""What the gate remembers about one connection."""

from collections.abc import Callable
from dataclasses import dataclass

from undodb.errors import Refused
from undodb.gate import attempts
from undodb.gate.assessments import Assessment, Assessments
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Callback, Flow
from undodb.gate.journal import Journal, entered
from undodb.models import Action, Request


@dataclass
class State:
    """Flows take the connection as an argument, so that neither keeps the other alive."""

    actor: str | None = None
    on_action: Callable[[Action], object] | None = None
    on_approval: Callable[[Request], object] | None = None

    def __post_init__(self) -> None:
        self.assessments = Assessments()
        self.task: Journal | None = None
        self._deferring: Assessment | None = None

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

    def in_transaction(self, conn: AnyConnection, assessment: Assessment) -> Assessment:
        """What a deferred trigger will do depends on all later writes, so each of those tries it again."""
        if conn._is_idle:
            self._deferring = None
        elif not assessment.footprint.undoes:
            assessment = assessment.beside(self._deferring) if self._deferring else assessment
            footprint = assessment.footprint
            if footprint.has_deferred and (
                footprint.unrecorded or footprint.is_open_ended or self._deferring
            ):
                self._deferring = assessment
        return assessment

    def assess(self, conn: AnyConnection, call: Call) -> Flow[Assessment]:
        """An assessment that holds now, for a call whose own round trip cannot check that."""
        kept = self.assessments.kept(call.shape)
        if kept and (yield attempts.is_fresh(conn, kept)):
            return kept
        made: Assessment = yield self.assessments.make(conn, call.shape)
        return made

    def announce(self, action: Action | None) -> Flow[None]:
        if action and self.on_action:
            yield Callback(self.on_action, action)
