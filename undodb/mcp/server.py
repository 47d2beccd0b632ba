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
from mcp.types import CallToolResult, InputRequiredResult, Tool, ToolAnnotations

from undodb._shared.problems import Problem
from undodb.admin.scripts import VERSION
from undodb.mcp import replies
from undodb.mcp.settings import Settings
from undodb.mcp.tools import Tools

_INSTRUCTIONS = (
    "A Postgres database in which your changes can be undone. Look at it with schema and query, and change "
    "it with execute. Check the row counts in each result, and if they are not what you meant, undo the "
    "handle. Use preview first where you are unsure. A call that cannot be undone is held: tell the person, "
    "who alone can approve it. For work of several steps, begin_task and finish_task keep all of it or none."
)

_STATE_REVERSIBILITY = ("execute", "undo", "finish_task")
# A form may stay open for long. The request's own expiry is what counts.
_FORM_SECONDS = 7 * 24 * 3600


class _Server(MCPServer[None]):
    tools: Tools

    async def list_tools(self) -> list[Tool]:
        return [*await super().list_tools(), *(offer.listing for offer in self.tools.offers.values())]

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[None, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        self.tools.callers.tasks_of(context)
        try:
            if offer := self.tools.offers.get(name):
                return await self.tools.call_outside(offer, arguments, context)
            await self._check_names(name, arguments)
            return await super().call_tool(name, arguments, context)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, UnexpectedToolError) else error
            if isinstance(cause, psycopg.Error | Problem | OSError):
                return replies.failure(cause)
            raise

    async def _check_names(self, name: str, arguments: dict[str, Any]) -> None:
        """The SDK ignores an unknown argument, so execute(dry_run=true) would really run."""
        for tool in await super().list_tools():
            known = list(tool.input_schema["properties"])
            if tool.name == name and (unknown := [each for each in arguments if each not in known]):
                raise replies.unknown_arguments(name, unknown, known)


@asynccontextmanager
async def _prints_to_stderr(_: object) -> AsyncIterator[None]:
    """The SDK diverts the descriptor, but what a rule printed could wait in Python's buffer until after."""
    with redirect_stdout(sys.stderr):
        yield


def build(tools: Tools) -> MCPServer[None]:
    server = _Server(
        "undodb",
        instructions=_INSTRUCTIONS + ("" if tools.settings.allows_ddl else " DDL is refused here."),
        version=VERSION,
        lifespan=_prints_to_stderr,
        log_level=None,
        subscriptions=False,
        request_state_security=RequestStateSecurity.ephemeral(ttl=_FORM_SECONDS),
    )
    server.tools = tools
    for name, (title, hints) in tools.built_in.items():
        function = getattr(tools, name)
        server.add_tool(
            function,
            title=title,
            description=inspect.getdoc(function),
            annotations=ToolAnnotations(title=title, open_world_hint=False, **hints),
            meta=replies.TAKES_PART if name in _STATE_REVERSIBILITY else None,
        )
    return server


def serve(settings: Settings) -> None:
    asyncio.run(_serve(Tools(settings)))


async def _serve(tools: Tools) -> None:
    async with tools.opened(), anyio.create_task_group() as group:
        group.start_soon(_stop_on_signal, tools)
        try:
            await build(tools).run_stdio_async()
        except* BrokenPipeError:
            pass  # The client died.
        finally:
            with anyio.CancelScope(shield=True):  # while signals still wait for it
                await tools.close()
        group.cancel_scope.cancel()


async def _stop_on_signal(tools: Tools) -> None:
    # Windows has no such handlers.
    with suppress(NotImplementedError), anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        number = await anext(signals)
        await tools.close()
        # The SDK's thread cannot be stopped while it waits on stdin, and a plain exit would wait for it.
        os._exit(128 + number)
