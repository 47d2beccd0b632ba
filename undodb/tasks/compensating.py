"""Running compensations in this process: a task's rollback, and the undo of a tool that asks for that."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from undodb.drivers.psycopg.driver import Guarded
from undodb.errors import Conflict
from undodb.gate import scopes, wire
from undodb.gate.flows import Aside, Flow, Sleep
from undodb.gate.journal import Journal
from undodb.models import RowConflict, UndoResult, UndoStatus
from undodb.tasks import running, tools
from undodb.tasks.leases import Lease
from undodb.tasks.running import Attempt, Journaled, Made
from undodb.tasks.tools import Tool

_CLAIM = b"SELECT undodb._claim_effect($1, $2, $3)"
_ROLL_BACK_NEXT = b"SELECT undodb._roll_back_next($1, $2, $3)"
# A compensation that a worker has tried meanwhile, and that met a conflict, no longer names the undo.
_COUNT_EFFECTS = b"""SELECT pg_catalog.to_jsonb(pg_catalog.count(*)) FROM undodb.effects
    WHERE (undone_by OPERATOR(pg_catalog.=) $1 OR task OPERATOR(pg_catalog.=) (
        SELECT undoes FROM undodb._history_of(ARRAY[$1::pg_catalog.text])))
      AND state OPERATOR(pg_catalog.=) ANY ('{running,unknown,compensating,done}')"""
_SECONDS_BETWEEN_CLAIMS = 0.25


class Toolbox(NamedTuple):
    """What this process can carry out."""

    by_name: Mapping[str, Tool]
    by_handle: Mapping[str, Made] = {}

    @classmethod
    def of(cls, task: Journal) -> Self:
        """A tool that the task itself has called stands for its name, whatever namesakes it has."""
        used = {each.tool.name: each.tool for each in task.made.values()}
        return cls(tools.defined() | used, task.made)

    @property
    def names(self) -> str:
        return wire.array(list(self.by_name))

    def attempt(self, lease: Lease, effect: Journaled, *, waits: bool = True) -> Flow[Attempt]:
        made = self.by_handle.get(effect["handle"]) or Made(self.by_name[effect["tool"]])
        return running.later_attempt(lease, made, effect, waits=waits)


def _claim(claiming: Aside) -> Flow[Any]:
    """Waits until it is known whether the process that had the call is still making it."""
    while (answer := (yield claiming)) in ("wait", {"effect": "wait"}):
        yield Sleep(_SECONDS_BETWEEN_CLAIMS)
    return answer


def attempt_next(
    lease: Lease, known: Toolbox, within: str | None = None, *, waits: bool = True
) -> Flow[Attempt | None]:
    """Claim one call that is due, and try it. `within` keeps to the compensations of one task or undo."""
    effect = yield from _claim(scopes.aside(_CLAIM, lease.id, known.names, within))
    return (yield from known.attempt(lease, effect, waits=waits)) if effect else None


def compensate_all(lease: Lease, known: Toolbox, within: str) -> Flow[list[Attempt]]:
    attempts = []
    while attempt := (yield from attempt_next(lease, known, within)):
        attempts.append(attempt)
    return attempts


def roll_back(task: str, lease: Lease, known: Toolbox) -> Flow[list[Attempt]]:
    """Take back a rejected task, newest step first. Compensations of other tools are left to a worker."""
    attempts = []
    while step := (yield from _claim(scopes.aside(_ROLL_BACK_NEXT, task, lease.id, known.names))):
        if effect := step["effect"]:
            attempts.append((yield from known.attempt(lease, effect)))
    return attempts


def finish_undo(conn: Guarded[Any], result: UndoResult) -> Flow[UndoResult]:
    """Compensate at once what may be, if the undo has committed."""
    if result.status is UndoStatus.UNDONE or result.handle is None or not conn._has_no_transaction():
        return result
    if not (known := {name: tool for name, tool in tools.defined().items() if tool.compensates_at_once}):
        return result
    lease = Lease(conn)
    attempts = yield from lease.held_for(partial(compensate_all, lease, Toolbox(known), result.handle))
    conflicts = [attempt for attempt in attempts if isinstance(attempt.error, Conflict)]
    if conflicts and len(attempts) == 1 and not result.rows:
        raise conflicts[0].error  # type: ignore[misc]
    skipped = [
        *result.skipped,
        *(RowConflict(handle=each.handle, reason=str(each.error)) for each in conflicts),
    ]
    if skipped:
        return result.model_copy(update={"status": UndoStatus.PARTIAL, "skipped": skipped})
    if attempts and not (yield scopes.ask(conn, _COUNT_EFFECTS, result.handle)):
        return result.model_copy(update={"status": UndoStatus.UNDONE})
    return result
