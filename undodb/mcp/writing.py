"""The execute and preview tools."""

from typing import Any, cast

import undodb
from undodb._shared.problems import BadInput, Problem
from undodb._shared.text import extent, shortened, visible
from undodb.classify import Kind, Script
from undodb.drivers.psycopg import cursors
from undodb.mcp import reading
from undodb.mcp.links import Connection
from undodb.mcp.pages import DEFAULT_ROWS, Page, make_page, text_rows
from undodb.mcp.replies import NO_DDL, Written, listed, reversibility, trimmed
from undodb.mcp.settings import Settings
from undodb.models import Action, Preview, Request, Tier

_LASTS_ONE_SESSION = frozenset(
    {"SET", "RESET", "RESET ALL", "SET CONSTRAINTS", "LISTEN", "PREPARE", "LOCK", "DECLARE"}
)
_IS_UNDONE = "SELECT 1 FROM undodb.history WHERE handle = %s AND state <> 'in_effect'"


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


def _refuse_ddl(conn: Connection, script: Script) -> None:
    """By the text, and by a trial where a function could hold DDL or build it."""
    kinds = (Kind.SCHEMA, Kind.SERVER)
    if commands := [
        each.command for each in script.statements if each.kind in kinds or each.facts.schema_changes
    ]:
        raise Problem(f"This {commands[0]} is DDL, or holds some. {NO_DDL}")
    footprint = reading.assessed(conn, script.text).footprint
    if footprint.undoes:
        raise Problem("An undo may be DDL, which this server refuses. Nothing was run. Use the undo tool.")
    if footprint.is_open_ended:
        tried = conn.preview(script.text)
        if tried.schema_changes or tried.tier is Tier.IRREVERSIBLE:
            why = [*tried.schema_changes, *tried.reasons][0]
            raise Problem(f"This runs code that may change the schema: {why}. {NO_DDL}")


def _admitted(conn: Connection, sql: str, settings: Settings) -> Script:
    script = _checked(sql)
    if not settings.allows_ddl:
        _refuse_ddl(conn, script)
    return script


def preview(conn: Connection, sql: str, settings: Settings) -> Preview:
    _admitted(conn, sql, settings)
    return trimmed(conn.preview(sql))


def execute(conn: Connection, sql: str, key: str | None, settings: Settings) -> Written:
    if reading.is_mere_select(conn, _admitted(conn, sql, settings)):
        page = reading.query(conn, sql, DEFAULT_ROWS, 0, settings.query_timeout)
        return Written(status="unchanged", message="Nothing changed.", returned=page, **reversibility(None))
    cursor = cast("undodb.Cursor[Any]", conn.cursor())
    conn._run(cursors.execute_for_first_rows(cursor, sql, key, DEFAULT_ROWS + 1))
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
    said = "It had already run under this key, so nothing ran now. This is the first result."
    if action and conn.execute(_IS_UNDONE, [action.handle]).fetchone():
        return (
            f"{said} That change has since been undone, at least in part. To make it again, give a new key."
        )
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
        "request_status says approved, make the call again with exactly the same arguments. "
        "Do not look for a way round the approval.",
        handle=None,
        tier=request.preview.tier,
        undo_until=None,
        effects=trimmed(request.preview),
        request_id=request.id,
        tell_the_person=visible(
            f"A call of mine needs your approval: {reasons}. To read it, run `undodb pending`. Then run "
            f"`undodb approve {request.id}` or `undodb deny {request.id}`, or answer in the undodb console, "
            f"before {request.expires_at:%Y-%m-%d %H:%M %Z}."
        ),
    )
