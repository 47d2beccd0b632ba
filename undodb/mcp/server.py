"""Puts the tools on the SDK's server, and runs it over stdio until the client leaves."""

import asyncio
import inspect
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, redirect_stdout, suppress
from typing import Any

import anyio
import psycopg
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import UnexpectedToolError
from mcp.server.request_state import RequestStateSecurity
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations

from undodb._shared.problems import Problem
from undodb.admin.scripts import VERSION
from undodb.mcp import asking, replies
from undodb.mcp.settings import Settings
from undodb.mcp.tools import Tools

_INSTRUCTIONS = (
    "A Postgres database in which your changes can be undone. Look at it with schema and query, and change "
    "it with execute. Check the row counts in each result, and if they are not what you meant, undo the "
    "handle. Use preview first where you are unsure. A call that cannot be undone is held: tell the person, "
    "who alone can approve it. For work of several steps, begin_task and finish_task keep all of it or none."
)

_READS = {"read_only_hint": True, "destructive_hint": False, "idempotent_hint": True}
_WRITES = {"read_only_hint": False, "destructive_hint": True, "idempotent_hint": False}
_TOOLS: dict[str, tuple[str, dict[str, Any]]] = {
    "query": ("Read rows", _READS),
    "schema": ("List tables", _READS),
    "preview": ("Preview a change", _READS),
    "execute": ("Make a change", _WRITES),
    "undo": ("Undo a change", _WRITES | {"idempotent_hint": True}),
    "history": ("List changes", _READS),
    "request_status": ("Check a held call", _READS),
    "begin_task": ("Begin a task", _WRITES | {"destructive_hint": False}),
    "finish_task": ("Keep or roll back the task", _WRITES),
}
_STATE_REVERSIBILITY = ("execute", "undo", "finish_task")
# A form may stay open for long. The request's own expiry is what counts.
_FORM_SECONDS = 7 * 24 * 3600


class _Server(MCPServer[None]):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[None, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        # The SDK ignores an unknown argument, so execute(dry_run=true) would really run.
        for tool in await self.list_tools():
            known = list(tool.input_schema["properties"])
            if tool.name == name and (unknown := [each for each in arguments if each not in known]):
                return replies.failure(replies.unknown_arguments(name, unknown, known))
        try:
            return await super().call_tool(name, arguments, context)
        except UnexpectedToolError as error:
            if isinstance(error.__cause__, psycopg.Error | Problem):
                return replies.failure(error.__cause__)
            raise


@asynccontextmanager
async def _prints_to_stderr(_: object) -> AsyncIterator[None]:
    """The SDK diverts the descriptor, but what a rule printed could wait in Python's buffer until after."""
    with redirect_stdout(sys.stderr):
        yield


def build(tools: Tools) -> MCPServer[None]:
    server = _Server(
        "undodb",
        instructions=_INSTRUCTIONS,
        version=VERSION,
        lifespan=_prints_to_stderr,
        log_level=None,
        subscriptions=False,
        request_state_security=RequestStateSecurity.ephemeral(ttl=_FORM_SECONDS),
    )
    stated = {replies.REVERSIBILITY: {"version": replies.FORMAT_VERSION, "undo_tool": "undo"}}
    for name, (title, hints) in _TOOLS.items():
        function = getattr(tools, name)
        server.add_tool(
            function,
            title=title,
            description=inspect.getdoc(function),
            annotations=ToolAnnotations(title=title, open_world_hint=False, **hints),
            meta=stated if name in _STATE_REVERSIBILITY else None,
        )
    return server


def serve(settings: Settings) -> None:
    """What is wrong with the settings shows at once, and not at the model's first call."""
    if settings.elicits:
        asking.check_approver(settings)
    asyncio.run(_serve(Tools(settings)))


async def _serve(tools: Tools) -> None:
    await tools.open()
    async with anyio.create_task_group() as group:
        group.start_soon(_stop_on_signal, tools)
        try:
            await build(tools).run_stdio_async()
        except* BrokenPipeError:
            pass  # The client died.
        finally:
            with anyio.CancelScope(shield=True):
                await tools.close()
        group.cancel_scope.cancel()


async def _stop_on_signal(tools: Tools) -> None:
    # Windows has no such handlers.
    with suppress(NotImplementedError), anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        number = await anext(signals)
        await tools.close()
        # The SDK's thread cannot be stopped while it waits on stdin, and a plain exit would wait for it.
        os._exit(128 + number)
