"""Asking the person through the client's own form. The answer reaches the server without the model."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPError
from mcp.types import (
    CallToolResult,
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitResult,
    InputRequiredResult,
)
from mcp.types.version import is_version_at_least

from undodb._shared import database
from undodb._shared.problems import Problem
from undodb._shared.text import counted, visible, who
from undodb.errors import ApprovalRequired
from undodb.mcp import replies, writing
from undodb.mcp.settings import Settings
from undodb.models import Request, Tier

MAX_QUESTION_LENGTH = 8000

_KEY = "approval"
_FORM = {
    "type": "object",
    "properties": {
        "approve": {"type": "boolean", "title": "Let it run, once", "default": False},
        "reason": {"type": "string", "title": "If not, a reason for the agent"},
    },
    "required": ["approve"],
}
# From here on a server sends no requests: it answers with its question, and the client calls again.
_ASKS_BY_ANSWERING = "2026-07-28"

_log = logging.getLogger(__name__)


def check_approver(settings: Settings) -> None:
    with database.connect(settings.approver_dsn or settings.dsn) as conn:
        if "operators" not in database.value(conn, "SELECT undodb.status()"):
            raise Problem(
                f"--elicit records the person's answer as an operator, and {conn.info.user} is not one. "
                "Set UNDODB_APPROVER_DSN to an operator's login."
            )


async def with_approval(
    context: Context[Any, Any] | None, settings: Settings, attempt: Callable[[], Awaitable[CallToolResult]]
) -> CallToolResult | InputRequiredResult:
    """Make a call. If it is held, ask the person where that is allowed, and then try it once more."""
    asker = context if settings.elicits else None
    if asker and (brought := _brought_answer(asker)):
        await _record(settings, *brought)
    outcome = await _held_or_done(attempt)
    if asker and isinstance(outcome, Request) and not asker.request_state:
        answer = await _ask(asker, outcome)
        if isinstance(answer, InputRequiredResult):
            return answer
        if isinstance(answer, ElicitResult):
            await _record(settings, outcome.id, answer)
            outcome = await _held_or_done(attempt)
    return replies.result(writing.held(outcome), is_error=True) if isinstance(outcome, Request) else outcome


async def _held_or_done(attempt: Callable[[], Awaitable[CallToolResult]]) -> CallToolResult | Request:
    try:
        return await attempt()
    except ApprovalRequired as error:
        if not hasattr(error, "request"):
            raise
        return error.request


async def _ask(context: Context, request: Request) -> ElicitResult | InputRequiredResult | None:
    """The answer, or the result that makes the client fetch one. None if the person cannot be asked."""
    able = context.client_capabilities and context.client_capabilities.elicitation
    question = _question(request)
    # Nobody should approve what they were shown only in part.
    if not able or (able.url and not able.form) or len(question) > MAX_QUESTION_LENGTH:
        return None
    if is_version_at_least(context.protocol_version or "", _ASKS_BY_ANSWERING):
        form = ElicitRequest(params=ElicitRequestFormParams(message=question, requested_schema=_FORM))
        return InputRequiredResult(input_requests={_KEY: form}, request_state=request.id)
    try:
        session = context.request_context.session
        return await session.elicit_form(question, _FORM, related_request_id=context.request_id)
    except (MCPError, ValueError) as error:
        _log.warning("The client could not ask the person: %s", error)
        return None


def _brought_answer(context: Context) -> tuple[str, ElicitResult] | None:
    """The SDK seals the state, and binds it to the call's arguments, so it names a request that was shown."""
    answer = (context.input_responses or {}).get(_KEY)
    if context.request_state and isinstance(answer, ElicitResult):
        return context.request_state, answer
    return None


async def _record(settings: Settings, request_id: str, answer: ElicitResult) -> None:
    """A form that was dismissed, or sent back without a yes or no, decides nothing."""
    content = answer.content or {}
    approves = {"accept": content.get("approve"), "decline": False}.get(answer.action)
    if isinstance(approves, bool):
        reason = str(content.get("reason") or "").replace("\0", "") or None
        await anyio.to_thread.run_sync(_decide, settings, request_id, approves, reason)


def _decide(settings: Settings, request_id: str, approves: bool, reason: str | None) -> None:
    # Someone may have answered elsewhere meanwhile, and that answer stands.
    decision = "undodb.approve(id)" if approves else "undodb.deny(id, %(reason)s)"
    with database.connect(settings.approver_dsn or settings.dsn) as conn:
        conn.execute(
            f"SELECT {decision} FROM undodb.requests WHERE id = %(id)s AND status = 'pending'",
            {"id": request_id, "reason": reason},
        )


def _question(request: Request) -> str:
    """The agent wrote the statement and may have chosen the names, so neither can start a line."""
    preview = request.preview
    outlook = "It CANNOT be undone." if preview.tier is Tier.IRREVERSIBLE else "It can be undone."
    changes = [
        f"{effect.table}: {counted(effect.rows, 'row')} "
        f"({effect.inserted:,} inserted, {effect.updated:,} updated, {effect.deleted:,} deleted)"
        for effect in preview.tables
    ]
    lines = [
        f"{who(request.actor, request.db_user)} asks to run a statement. {outlook}",
        *(f"- {line}" for line in (*request.reasons, *changes, *preview.schema_changes)),
        "",
        *(f"    | {line}" for line in request.statement.expandtabs(4).splitlines()),
    ]
    return "\n".join(map(visible, lines))
