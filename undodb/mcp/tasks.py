"""The one task that a client may have open. It is changed only in that client's turn, on its connection."""

from collections import deque
from contextlib import suppress

import psycopg

from undodb._shared.problems import Problem
from undodb.errors import TaskRejected
from undodb.mcp.links import Connection
from undodb.mcp.replies import TaskReply, listed
from undodb.mcp.settings import Settings
from undodb.models import TaskState, Tier
from undodb.tasks.task import Task

_STANDING = """
    SELECT t.state, t.reasons, t.remaining, steps.*
    FROM undodb.tasks t, LATERAL (
      SELECT count(*), count(undo_until), bool_or(tier = 'compensable'), to_jsonb(min(undo_until))
      FROM undodb.history WHERE handle = ANY (t.actions)) steps
    WHERE t.handle = %s
"""
_ENDINGS = {
    TaskState.OPEN: "The task is not kept, and its rollback is left to undodb worker. Tell the person.",
    TaskState.IN_REVIEW: "A person must keep the task or roll it back, and `reasons` says why. Its changes "
    "stand meanwhile, and its held calls are not sent. Tell the person, and do not do the work again. "
    "Its state is in undodb.tasks.",
    TaskState.KEPT: "The task is kept.",
    TaskState.ROLLED_BACK: "The task is rolled back: none of its changes remain. `reasons` says why.",
    TaskState.NEEDS_ATTENTION: "The task is only partly rolled back. Tell the person what is `remaining`.",
}
_READS_BEFORE_A_TASK = 50
_LOST = "its connection to the database was lost"


class Tasks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._task: Task | None = None
        self._conn: Connection | None = None
        self._why_ended: str | None = None
        """Of a task that has ended without the client's finish_task."""
        self._read: deque[object] = deque()

    def note_read(self, value: object) -> None:
        """For the rules that ask where an address or a sum came from. Any thread may call this.

        A model often reads first, and begins its task afterwards.
        """
        if self._settings.rules:
            self._read.append(value)
            if not self.is_open and len(self._read) > _READS_BEFORE_A_TASK:
                self._read.popleft()

    def _pass_on_reads(self) -> None:
        while self._task and self._read:
            self._task.note_read(self._read.popleft())

    @property
    def handle(self) -> str | None:
        return self._task.handle if self._task else None

    @property
    def is_open(self) -> bool:
        return self._task is not None and self._why_ended is None

    def begin(self, conn: Connection, goal: str, key: str | None) -> TaskReply:
        if self._task:
            raise Problem(f"The task {self.handle} has not been finished. Call finish_task first.")
        task = conn.task(goal, key=key, rules=self._settings.rules, judge=self._settings.judge)
        task.begin()
        self._task, self._conn, self._why_ended = task, conn, None
        message = "The task is open. Its changes are kept only if you end it with finish_task."
        if task.state is not TaskState.OPEN:
            message = "The task under this key is done: its calls only repeat their results. Finish it."
        return TaskReply(message=message, handle=task.handle, state=task.state, reasons=[], remaining=[])

    def admit(self, conn: Connection) -> None:
        """Raises unless the client may now change something."""
        self._notice_lost(conn)
        self._pass_on_reads()
        # Rules that a model could avoid by opening no task would be no rules.
        if self._task is None and (self._settings.rules or self._settings.judge):
            raise Problem("Here every change is part of a task. Nothing was run. Call begin_task first.")
        if self._task and self._why_ended:
            raise Problem(
                f"Nothing was run: {self._why_ended}, and the task ended with it. "
                "Call finish_task to see how it stands, then begin a new task."
            )

    def finish(self, conn: Connection, keep: bool, reason: str | None) -> TaskReply:
        if (task := self._task) is None:
            raise Problem("No task is open. Changes made outside one stand; the undo tool takes them back.")
        try:
            self._notice_lost(conn)
            self._pass_on_reads()
            if self.is_open and keep:
                with suppress(TaskRejected):
                    task.finish()
            elif self.is_open:
                task.roll_back(reason or "the agent gave it up")
        finally:
            self._task = self._conn = None
        return _standing(conn, task.handle)

    def abandon(self, why: str) -> TaskState | None:
        """Roll it back for a client that is not there. If that comes back, its next step is refused."""
        if not (self._task and self.is_open):
            return None
        self._why_ended = why
        self._task.roll_back(why)
        return self._task.state

    def _notice_lost(self, conn: Connection) -> None:
        """A task lives on one connection. Steps on the next one would escape its verdict."""
        if self._conn is not conn:
            with suppress(psycopg.OperationalError):  # Its lease then lapses, and a worker takes over.
                self.abandon(_LOST)


def _standing(conn: Connection, handle: str) -> TaskReply:
    [(state, reasons, remaining, steps, undoable, compensates, until)] = conn.execute(_STANDING, [handle])
    tier = None
    if state == TaskState.KEPT:
        tier = Tier.COMPENSABLE if compensates else Tier.REVERSIBLE if steps else Tier.SAFE
        tier = Tier.IRREVERSIBLE if undoable < steps else tier
    return TaskReply(
        message=_ENDINGS[state],
        handle=handle,
        state=state,
        reasons=listed(reasons or []),
        remaining=listed(remaining or []),
        tier=tier,
        undo_until=until if tier in (Tier.REVERSIBLE, Tier.COMPENSABLE) else None,
    )
