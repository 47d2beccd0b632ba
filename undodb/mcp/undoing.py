"""The undo tool."""

import json
import time
from typing import Any, NamedTuple

from undodb._shared.problems import BadInput, Problem
from undodb._shared.text import counted
from undodb.mcp.links import Connection
from undodb.mcp.replies import MAX_LISTED, NO_DDL, Undone, glanced_conflict, reversibility, trimmed
from undodb.mcp.settings import Settings
from undodb.models import EffectState, OnConflict, RowConflict, UndoResult, UndoStatus

_UNDO = "SELECT undodb.undo(%s::pg_catalog.text, %s, %s)"
_UNDO_ONLY = """SELECT undodb.undo_only(
    %s::pg_catalog.text, %s::pg_catalog.text, %s::pg_catalog.text[], %s::pg_catalog.jsonb, %s, %s)"""
_SCHEMA_CHANGE = "SELECT undodb.schema_changes(%s::pg_catalog.text) LIMIT 1"
_EFFECTS = "SELECT handle, tool, state, error FROM undodb.effects WHERE handle = %(id)s OR task = %(id)s"
_GONE = (EffectState.FAILED, EffectState.CANCELLED, EffectState.COMPENSATED)
_WORDS = {
    UndoStatus.UNDONE: "Undone.",
    UndoStatus.PARTIAL: "Undone in part. `skipped` lists what was left as it is, and can still be undone.",
    UndoStatus.ALREADY_UNDONE: "It had been undone already. Nothing changed.",
    UndoStatus.COMPENSATING: "Its outside effects are being taken back by a worker.",
}
_SECONDS_TO_COMPENSATE = 30
_POLL_SECONDS = 0.1


class Wish(NamedTuple):
    handle: str
    on_conflict: OnConflict
    dry_run: bool
    table: str | None
    columns: list[str] | None
    key: dict[str, Any] | None

    def query(self) -> tuple[str, list[object]]:
        how = [self.on_conflict.value, self.dry_run]
        if self.table is not None:
            key = None if self.key is None else json.dumps(self.key)
            return _UNDO_ONLY, [self.handle, self.table, self.columns, key, *how]
        if self.columns is not None or self.key is not None:
            raise BadInput(
                "columns and key choose from one table. Nothing was run. Give the argument table too."
            )
        return _UNDO, [self.handle, *how]


class _Effect(NamedTuple):
    handle: str
    tool: str
    state: str
    error: str | None


def undo(conn: Connection, wish: Wish, settings: Settings) -> Undone:
    if not settings.allows_ddl and (change := conn.execute(_SCHEMA_CHANGE, [wish.handle]).fetchone()):
        raise Problem(f"That action {change[0]}, so its undo is DDL. {NO_DDL}")
    # Not conn.undo(), which does not give the undo's own action.
    cursor = conn.execute(*wish.query())
    [(outcome,)] = cursor.fetchall()
    done, action = UndoResult(**outcome), cursor.action
    if done.status is UndoStatus.COMPENSATING and settings.has_outside_tools and not wish.dry_run:
        done = _once_compensated(conn, wish.handle, done)
    message = _WORDS[done.status]
    if done.status is UndoStatus.PARTIAL and not done.skipped:
        message = "That part is undone. The rest stays in effect, and can still be undone."
    if wish.dry_run:
        message = f"Nothing changed. A real undo would end as '{done.status}'."
    elif action and action.undo_until:
        message += " Undoing this new handle redoes the change."
    if len(done.skipped) > MAX_LISTED:
        message += f" It skips {counted(len(done.skipped), 'row')}; the first {MAX_LISTED} are listed."
    return Undone(
        status=done.status,
        message=message,
        dry_run=wish.dry_run,
        rows=done.rows,
        effects=trimmed(action.preview) if action else None,
        skipped=list(map(glanced_conflict, done.skipped[:MAX_LISTED])),
        **reversibility(action),
    )


def _once_compensated(conn: Connection, handle: str, done: UndoResult) -> UndoResult:
    """This server's worker makes the compensations. The model should hear how the first try at each went."""
    deadline = time.monotonic() + _SECONDS_TO_COMPENSATE
    while True:
        effects = [_Effect(*row) for row in conn.execute(_EFFECTS, {"id": handle})]
        left = [each for each in effects if each.state not in _GONE]
        if effects and all(each.error or each.state == EffectState.DONE for each in left):
            break
        if not effects or time.monotonic() > deadline:
            return done
        time.sleep(_POLL_SECONDS)
    if [(each.handle, each.state) for each in left] == [(handle, EffectState.DONE)]:
        raise Problem(f"The call is still in effect. {left[0].error}")
    stuck = [
        RowConflict(
            handle=each.handle, reason=f"{each.tool} is {each.state}: {each.error or 'it has no undo'}"
        )
        for each in left
    ]
    skipped = [
        *done.skipped,
        *(each for each in stuck if each.handle not in {s.handle for s in done.skipped}),
    ]
    return done.model_copy(
        update={"status": UndoStatus.PARTIAL if skipped else UndoStatus.UNDONE, "skipped": skipped}
    )
