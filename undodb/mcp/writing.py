"""The execute, preview and undo tools."""

from typing import Any, cast

import undodb
from undodb._shared.problems import BadInput
from undodb._shared.text import counted, extent, shortened, visible
from undodb.classify import Kind, Script
from undodb.drivers.psycopg import cursors
from undodb.mcp import reading
from undodb.mcp.links import Connection
from undodb.mcp.pages import DEFAULT_ROWS, Page, make_page, sample_row, text_rows
from undodb.mcp.replies import MAX_LISTED, Undone, Written, listed, reversibility, trimmed
from undodb.models import Action, OnConflict, Preview, Request, UndoResult, UndoStatus

_LASTS_ONE_SESSION = frozenset(
    {"SET", "RESET", "RESET ALL", "SET CONSTRAINTS", "LISTEN", "PREPARE", "LOCK", "DECLARE"}
)
_UNDO = "SELECT undodb.undo(%s::pg_catalog.text, %s, %s)"
_IS_UNDONE = "SELECT 1 FROM undodb.history WHERE handle = %s AND undone_by IS NOT NULL"
_UNDO_WORDS = {
    UndoStatus.UNDONE: "Undone.",
    UndoStatus.PARTIAL: "Undone in part. `skipped` lists what was left as it is.",
    UndoStatus.ALREADY_UNDONE: "It had been undone already. Nothing changed.",
    UndoStatus.COMPENSATING: "Its outside effects are being taken back by a worker.",
}


def _checked(sql: str) -> Script:
    """Refuse what would seem to work, and then mean nothing to the next call."""
    script = reading.script_of(sql)
    statements = list(script.statements)
    if len(statements) > 1 and statements[-1].command == "COMMIT":
        statements = statements[statements[0].command == "BEGIN" : -1]
    if not statements or any(each.kind is Kind.CONTROL for each in statements):
        raise BadInput(
            "Each call is one transaction, and commits by itself. Nothing was run. Leave out BEGIN, COMMIT, "
            "ROLLBACK and savepoints. Send statements that belong together in one call, try them with "
            "preview, or group several calls with begin_task."
        )
    if all(each.command in _LASTS_ONE_SESSION for each in statements):
        raise BadInput(
            f"Each call has a session of its own, so {statements[0].command} alone would do nothing. "
            "Send it in one call with the statements that need it."
        )
    if any(each.command.startswith("COPY") and not each.facts.escapes for each in statements):
        raise BadInput("COPY FROM STDIN and TO STDOUT do not work here. Use INSERT, or the query tool.")
    return script


def preview(conn: Connection, sql: str) -> Preview:
    _checked(sql)
    return trimmed(conn.preview(sql))


def execute(conn: Connection, sql: str, key: str | None, timeout: float) -> Written | Request:
    """What was done, or the request if it waits for a person."""
    if reading.is_mere_select(conn, _checked(sql)):
        page = reading.query(conn, sql, DEFAULT_ROWS, 0, timeout)
        return Written(status="unchanged", message="Nothing changed.", returned=page, **reversibility(None))
    cursor = cast("undodb.Cursor[Any]", conn.cursor())
    try:
        conn._run(cursors.execute_for_first_rows(cursor, sql, key, DEFAULT_ROWS + 1))
    except undodb.ApprovalRequired as error:
        if not hasattr(error, "request"):
            raise
        return error.request
    action = cursor.action
    return Written(
        status="replayed" if cursor.replayed else "done" if action else "unchanged",
        message=_replay(conn, action) if cursor.replayed else _outcome(action),
        rows=action.rows if action else 0,
        effects=trimmed(action.preview) if action else None,
        returned=_last_rows(cursor),
        **reversibility(action),
    )


def _outcome(action: Action | None) -> str:
    if action is None:
        return "It ran, and changed no rows and no schema."
    if action.undo_until is None:
        return "It ran, with a person's approval, and cannot be undone."
    changed = extent(action.rows, action.preview.schema_changes)
    return f"It changed {changed}. If that is not what was meant, give the handle to the undo tool."


def _replay(conn: Connection, action: Action | None) -> str:
    said = "It had already run under this idempotency_key, so nothing ran now. This is the first result."
    if action and conn.execute(_IS_UNDONE, [action.handle]).fetchone():
        return f"{said} That change has since been undone. To make it again, give a new key."
    return said


def _last_rows(cursor: undodb.Cursor[Any]) -> Page | None:
    last = None
    while True:
        if cursor.pgresult and cursor.description:
            last = cursor.description, cursor.pgresult
        if not cursor.nextset():
            return last and make_page(last[0], text_rows(last[1]), DEFAULT_ROWS, None)


def held(request: Request) -> Written:
    reasons = shortened("; ".join(listed(request.reasons)), 2000)
    return Written(
        status="held",
        message="Not run: a person must approve it first, and you cannot. Pass on tell_the_person. When "
        "request_status says approved, call execute again with exactly the same sql. Do not look for a way "
        "round the approval.",
        handle=None,
        tier=request.preview.tier,
        undo_until=None,
        effects=trimmed(request.preview),
        request_id=request.id,
        tell_the_person=visible(
            f"A statement of mine needs your approval: {reasons}. To read it, run `undodb pending`. Then run "
            f"`undodb approve {request.id}` or `undodb deny {request.id}`, or answer in the undodb console, "
            f"before {request.expires_at:%Y-%m-%d %H:%M %Z}."
        ),
    )


def undo(conn: Connection, handle: str, on_conflict: OnConflict, dry_run: bool) -> Undone:
    # Not conn.undo(), which does not give the undo's own action.
    cursor = conn.execute(_UNDO, [handle.strip().lower(), on_conflict.value, dry_run])
    [(outcome,)] = cursor.fetchall()
    done, action = UndoResult(**outcome), cursor.action
    message = _UNDO_WORDS[done.status]
    if dry_run:
        message = f"Nothing changed. A real undo would end as '{done.status}'."
    elif action and action.undo_until:
        message += " Undoing this new handle redoes the change."
    if len(done.skipped) > MAX_LISTED:
        message += f" It skips {counted(len(done.skipped), 'row')}; the first {MAX_LISTED} are listed."
    return Undone(
        status=done.status,
        message=message,
        dry_run=dry_run,
        rows=done.rows,
        effects=trimmed(action.preview) if action else None,
        skipped=[row.model_copy(update={"key": sample_row(row.key)}) for row in done.skipped[:MAX_LISTED]],
        **reversibility(action),
    )
