"""The one task that a client may have open. Every method runs in the writer's turn, on its connection."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psycopg

from undodb._shared.problems import Problem
from undodb.errors import TaskRejected
from undodb.mcp.links import Connection
from undodb.mcp.replies import TaskReply, listed
from undodb.mcp.settings import Settings
from undodb.models import TaskState, Tier
from undodb.tasks.task import Task

T = TypeVar("T")

_STANDING = """
    SELECT t.state, t.reasons, t.remaining, steps.*
    FROM undodb.tasks t, LATERAL (
      SELECT count(*), count(undo_until), to_jsonb(min(undo_until)) FROM undodb.history
      WHERE handle = ANY (t.actions)) steps
    WHERE t.handle = %s
"""
_ENDINGS = {
    TaskState.OPEN: "The task is not kept, and its rollback is left to undodb worker. Tell the person.",
    TaskState.KEPT: "The task is kept.",
    TaskState.ROLLED_BACK: "The task is rolled back: none of its changes remain. `reasons` says why.",
    TaskState.NEEDS_ATTENTION: "The task is only partly rolled back. Tell the person what is `remaining`.",
}


class Tasks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._task: Task | None = None
        self._conn: Connection | None = None

    @property
    def handle(self) -> str | None:
        return self._task.handle if self._task else None

    def begin(self, conn: Connection, goal: str) -> TaskReply:
        if self._task:
            raise Problem(f"The task {self.handle} has not been finished. Call finish_task first.")
        task = conn.task(goal, rules=self._settings.rules, judge=self._settings.judge)
        task.begin()
        self._task, self._conn = task, conn
        message = "The task is open. Its changes are kept only if you end it with finish_task."
        return TaskReply(message=message, handle=task.handle, state=task.state, reasons=[], remaining=[])

    def step(self, conn: Connection, write: Callable[[Connection], T]) -> T:
        if self._task is None:
            # Rules that a model could avoid by opening no task would be no rules.
            if self._settings.rules or self._settings.judge:
                raise Problem("Here every change is part of a task. Nothing was run. Call begin_task first.")
        elif self._was_cut_off(conn, self._task):
            raise Problem(
                "The connection was lost, and the task ended with it. Nothing was run. "
                "Call finish_task to see how it stands, then begin a new task."
            )
        return write(conn)

    def finish(self, conn: Connection, keep: bool, reason: str | None) -> TaskReply:
        if (task := self._task) is None:
            raise Problem("No task is open. Changes made outside one stand; the undo tool takes them back.")
        try:
            if self._was_cut_off(conn, task):
                pass
            elif keep:
                with suppress(TaskRejected):
                    task.finish()
            else:
                task.roll_back(reason or "the agent gave it up")
        finally:
            self._task = self._conn = None
        return _standing(conn, task.handle)

    def _was_cut_off(self, conn: Connection, task: Task) -> bool:
        """A task lives on one connection. Steps on the next one would escape its verdict."""
        if self._conn is not None and self._conn is not conn:
            self._conn = None
            with suppress(psycopg.OperationalError):  # Its lease then lapses, and a worker takes over.
                task.roll_back("its connection to the database was lost")
        return self._conn is None


def _standing(conn: Connection, handle: str) -> TaskReply:
    [(state, reasons, remaining, steps, undoable, until)] = conn.execute(_STANDING, [handle]).fetchall()
    tier = None
    if state == TaskState.KEPT:
        tier = Tier.IRREVERSIBLE if undoable < steps else Tier.REVERSIBLE if steps else Tier.SAFE
    return TaskReply(
        message=_ENDINGS[state],
        handle=handle,
        state=state,
        reasons=listed(reasons or []),
        remaining=listed(remaining or []),
        tier=tier,
        undo_until=until if tier is Tier.REVERSIBLE else None,
    )
