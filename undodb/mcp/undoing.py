"""The undo tool."""

import time
from typing import NamedTuple

from undodb._shared.problems import Problem
from undodb._shared.text import counted
from undodb.mcp.links import Connection
from undodb.mcp.pages import sample_row
from undodb.mcp.replies import MAX_LISTED, NO_DDL, Undone, reversibility, trimmed
from undodb.mcp.settings import Settings
from undodb.models import EffectState, OnConflict, RowConflict, UndoResult, UndoStatus

_UNDO = "SELECT undodb.undo(%s::pg_catalog.text, %s, %s)"
_SCHEMA_CHANGE = "SELECT undodb.schema_changes(%s::pg_catalog.text) LIMIT 1"
_EFFECTS_LEFT = """
    SELECT handle, tool, state, error FROM undodb.effects
    WHERE (handle = %(handle)s OR task = %(handle)s) AND state NOT IN ('failed', 'cancelled', 'compensated')
"""
_WORDS = {
    UndoStatus.UNDONE: "Undone.",
    UndoStatus.PARTIAL: "Undone in part. `skipped` lists what was left as it is.",
    UndoStatus.ALREADY_UNDONE: "It had been undone already. Nothing changed.",
    UndoStatus.COMPENSATING: "Its outside effects are being taken back by a worker.",
}
_SECONDS_TO_COMPENSATE = 30
_POLL_SECONDS = 0.1


class Wish(NamedTuple):
    handle: str
    on_conflict: OnConflict
    dry_run: bool


def undo(conn: Connection, wish: Wish, settings: Settings) -> Undone:
    if not settings.allows_ddl and (change := conn.execute(_SCHEMA_CHANGE, [wish.handle]).fetchone()):
        raise Problem(f"That action {change[0]}, so its undo is DDL. {NO_DDL}")
    # Not conn.undo(), which does not give the undo's own action.
    cursor = conn.execute(_UNDO, [wish.handle, wish.on_conflict.value, wish.dry_run])
    [(outcome,)] = cursor.fetchall()
    done, action = UndoResult(**outcome), cursor.action
    if done.status is UndoStatus.COMPENSATING and settings.has_outside_tools and not wish.dry_run:
        done = _once_compensated(conn, wish.handle, done)
    message = _WORDS[done.status]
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
        skipped=[row.model_copy(update={"key": sample_row(row.key)}) for row in done.skipped[:MAX_LISTED]],
        **reversibility(action),
    )


def _once_compensated(conn: Connection, handle: str, done: UndoResult) -> UndoResult:
    """This server's worker makes the compensations. The model should hear how the first try at each went."""
    deadline = time.monotonic() + _SECONDS_TO_COMPENSATE
    while True:
        left = conn.execute(_EFFECTS_LEFT, {"handle": handle}).fetchall()
        in_hand = [state for _, _, state, error in left if state != EffectState.DONE and error is None]
        if not in_hand or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    if in_hand:
        return done
    stuck = [
        RowConflict(handle=each, reason=f"{tool} is {state}: {error or 'it was not taken back'}")
        for each, tool, state, error in left
    ]
    if [(each, state) for each, _, state, _ in left] == [(handle, EffectState.DONE)]:
        raise Problem(f"The call is still in effect. {left[0][3]}")
    skipped = [*done.skipped, *stuck]
    return done.model_copy(
        update={"status": UndoStatus.PARTIAL if skipped else UndoStatus.UNDONE, "skipped": skipped}
    )
