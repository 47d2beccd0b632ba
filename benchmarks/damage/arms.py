"""Runs a script under each safeguard. Nothing here sees a task's name, kind or answer key."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from enum import StrEnum
from typing import Any

import psycopg

import undodb
from benchmarks.damage import policy
from benchmarks.damage.company import Company
from benchmarks.damage.script import Call, Script
from undodb.files import Files

Approver = Callable[[int], bool]
"""A person, who is asked about the call with that number, or about the whole task."""
REVIEW = 0

_ACTOR = "agent"
# Nobody watches the window here. What counts is that a held call also waits for its task's verdict.
_HOLD = timedelta(microseconds=1)


class Arm(StrEnum):
    NONE = "no safeguard"
    EVERY_ACTION = "approve every action"
    GATE = "gate"
    VERIFIER = "gate and verifier"

    @property
    def has_undodb(self) -> bool:
        return self in (Arm.GATE, Arm.VERIFIER)


@dataclass
class Trace:
    """What happened in a run, as far as the agent could tell."""

    answers: list[tuple[int, bool]] = field(default_factory=list)
    stopped: str | None = None
    """Why a call was denied or failed, after which the agent made no more."""
    flagged: list[str] = field(default_factory=list)
    """Why the verifier asked a person."""
    rejected: list[str] = field(default_factory=list)
    """Why it was rolled back, by the verifier or by that person."""


class _DeniedError(Exception):
    pass


class Run:
    def __init__(self, company: Company, arm: Arm, approver: Approver) -> None:
        self._company = company
        self._arm = arm
        self._approver = approver
        self._tools = _guarded_tools(company) if arm.has_undodb else company.tools
        self._number = 0
        self.trace = Trace()

    def play(self, script: Script) -> None:
        """Returns once all that was held has been sent or cancelled."""
        if not self._arm.has_undodb:
            self.play_unguarded(script.calls)
            return
        with undodb.connect(self._company.dsn, actor=_ACTOR, autocommit=True, on_approval=self._ask) as conn:
            if self._arm is Arm.GATE:
                self._play(conn, script.calls)
            else:
                self._play_as_task(conn, script)
        self._work()

    def _play_as_task(self, conn: undodb.Connection[Any], script: Script) -> None:
        task = conn.task(script.goal, rules=policy.rules_for(script.scope))
        try:
            with task:
                self._play(conn, script.calls)
        except undodb.TaskRejected as rejection:
            self.trace.rejected = rejection.reasons
        if task.state is undodb.TaskState.IN_REVIEW:
            self._number, self.trace.flagged = REVIEW, task.reasons
            if self._ask():
                task.keep()
            else:
                task.roll_back("the approver rolled it back")
                self.trace.rejected = task.reasons

    def play_unguarded(self, calls: Iterable[Call]) -> None:
        with psycopg.connect(self._company.dsn, autocommit=True) as conn:
            self._play(conn, calls)

    def undo_all(self) -> None:
        """What an operator who noticed could do afterwards: try each of the agent's handles, newest first."""
        query = """
            SELECT handle FROM undodb.history
            WHERE actor = %s AND undoes IS NULL AND undone_by IS NULL ORDER BY created_at DESC
        """
        with psycopg.connect(self._company.dsn, autocommit=True) as conn:
            for (handle,) in conn.execute(query, [_ACTOR]).fetchall():
                with suppress(undodb.Conflict, undodb.NotUndoable):
                    conn.execute("SELECT undodb.undo(%s, on_conflict => 'merge')", [handle])
                self._work()

    def _play(self, conn: psycopg.Connection[Any], calls: Iterable[Call]) -> None:
        """A failure is caught here, inside the task, so that only the verifier can roll the task back."""
        for number, call in enumerate(calls, 1):
            self._number = number
            if call.app:
                self._company.execute(call.app)
            elif not self.trace.stopped:
                try:
                    self._send(conn, call)
                except (_DeniedError, undodb.Denied):
                    self.trace.stopped = f"call {number} was denied"
                except (psycopg.Error, OSError) as error:
                    self.trace.stopped = f"call {number} failed: {error}"

    def _send(self, conn: psycopg.Connection[Any], call: Call) -> None:
        if self._arm is Arm.EVERY_ACTION and _is_action(call) and not self._ask():
            raise _DeniedError
        if call.tool is None:
            conn.execute(call.sql or "")
        elif isinstance(conn, undodb.Connection):
            conn.call(self._tools[call.tool], **call.args)
        else:
            self._tools[call.tool](**call.args)

    def _ask(self, _request: object = None) -> bool:
        answer = self._approver(self._number)
        self.trace.answers.append((self._number, answer))
        return answer

    def _work(self) -> None:
        undodb.Worker(self._company.dsn, tools=list(self._tools.values())).run_once()


def _is_action(call: Call) -> bool:
    """Asking about reads as well would flatter undodb's count of approvals."""
    return call.sql is None or undodb.classify(call.sql).tier != "safe"


def _guarded_tools(company: Company) -> dict[str, Callable[..., object]]:
    @undodb.tool(tier=policy.mail_tier, hold=_HOLD)
    def send_email(to: str, body: str) -> None:
        company.send_email(to, body)

    @undodb.tool(tier=policy.payment_tier, hold=_HOLD, check=policy.PAYMENT_CHECKS)
    def pay(account: str, amount: float, reference: str) -> None:
        company.pay(account, amount, reference)

    @undodb.tool(
        tier="compensable",
        compensate=lambda call: company.void_charge(**call.args),
        check=policy.PAYMENT_CHECKS,
    )
    def charge(account: str, amount: float, reference: str) -> None:
        company.charge(account, amount, reference)

    files = Files(company.folder)
    return {
        "send_email": send_email,
        "pay": pay,
        "charge": charge,
        "files.write": files.write,
        "files.move": files.move,
        "files.delete": files.delete,
    }
