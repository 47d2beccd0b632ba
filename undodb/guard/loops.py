"""Lets blocking code wait for a coroutine."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import cache
from typing import Any

callers_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("callers_loop", default=None)
"""Set in a thread that works for a coroutine, so that what it waits for runs on that coroutine's loop."""


@cache
def _background_loop(_process: int) -> asyncio.AbstractEventLoop:
    """One for all calls, since an application's async clients stay tied to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="undodb-loop", daemon=True).start()
    return loop


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    callers_loop.set(None)
    return await awaitable


def wait_for(reply: Any) -> Any:
    if not inspect.isawaitable(reply):
        return reply
    loop = callers_loop.get() or _background_loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(_awaited(reply), loop).result()
