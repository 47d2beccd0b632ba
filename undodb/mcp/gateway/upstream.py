"""The connection to one other MCP server. Its methods block, and any thread may call them."""

import logging
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, StdioServerParameters, types
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from undodb._shared.text import sentence
from undodb.mcp.gateway.config import ServerEntry
from undodb.mcp.offers import ToolFailedError
from undodb.tasks.running import described

T = TypeVar("T")

_SECONDS_TO_START = 120  # npx may first have to download the server.
_TURNED_DOWN = (types.INVALID_PARAMS, types.INVALID_REQUEST, types.METHOD_NOT_FOUND)

_log = logging.getLogger(__name__)


# The journal reads an error's class: see `undodb.tasks.doubts`.
class UnreachableError(ConnectionRefusedError):
    """The call was not sent."""


class UnansweredError(TimeoutError):
    """The call was sent, and may have gone through."""


class Upstream:
    """A server that has died, or has dropped its session, is started or joined again for the next call."""

    def __init__(self, portal: BlockingPortal, name: str, entry: ServerEntry, folder: Path) -> None:
        self.name, self.entry = name, entry
        self._portal, self._folder = portal, folder
        self._client: Client | None = None
        self._closing, self._connecting = ExitStack(), threading.Lock()

    def tools(self) -> list[types.Tool]:
        return self._reached()[1]

    def call(self, tool: str, arguments: dict[str, Any]) -> types.CallToolResult:
        # Finding a dead server now spares the call the doubt of having been sent to it.
        client, _ = self._reached()
        try:
            result = self._in_time(partial(client.call_tool, tool, arguments))
        except Exception as error:
            if not (isinstance(error, MCPError) and error.code in _TURNED_DOWN):
                raise UnansweredError(f"The server {self.name} gave no answer: {_cause(error)}") from None
            result = types.CallToolResult(content=[types.TextContent(text=error.message)], is_error=True)
        if result.is_error:
            raise ToolFailedError(result)
        return result

    def close(self) -> None:
        self._client = None
        try:
            self._closing.close()
        except Exception as error:
            _log.debug("%s did not close cleanly: %s", self.name, described(error))

    def _reached(self) -> tuple[Client, list[types.Tool]]:
        with self._connecting:
            for is_new in (True,) if self._client is None else (False, True):
                try:
                    if is_new:
                        self._client = self._closing.enter_context(
                            self._portal.wrap_async_context_manager(self._opened())
                        )
                    assert self._client
                    return self._client, self._in_time(partial(_all_tools, self._client))
                except Exception as error:
                    cause = _cause(error)
                    self.close()
        # Outside the handler, so that a time-out in connecting is not taken for the call's own.
        raise UnreachableError(f"The server {self.name} cannot be reached: {cause}")

    def _in_time(self, work: Callable[[], Awaitable[T]]) -> T:
        async def limited() -> T:
            with anyio.fail_after(self.entry.timeout.total_seconds()):
                return await work()

        return self._portal.call(limited)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[Client]:
        with anyio.fail_after(_SECONDS_TO_START) as starting:
            async with AsyncExitStack() as stack:
                # A result that fails the server's own schema is still the result of a call that was made.
                client = Client(await self._transport(stack), validate_tool_results=False, cache=None)
                await stack.enter_async_context(client)
                starting.deadline = math.inf
                yield client

    async def _transport(self, stack: AsyncExitStack) -> Transport | StdioServerParameters:
        entry = self.entry
        if entry.command:
            folder = self._folder / entry.cwd
            return StdioServerParameters(command=entry.command, args=entry.args, env=entry.env, cwd=folder)
        timeout = httpx2.Timeout(None, connect=entry.timeout.total_seconds())
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=entry.headers, timeout=timeout))
        return streamable_http_client(
            str(entry.url).strip(), http_client=http, keep_open_on_network_error=True
        )


async def _all_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it took too long." if isinstance(error, TimeoutError) else sentence(described(error))
