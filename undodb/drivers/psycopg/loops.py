"""Lets blocking code wait for a coroutine."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from contextvars import ContextVar
from functools import cache
from typing import Any

_depth: ContextVar[int] = ContextVar("loop_depth", default=0)


@cache
def _background_loop(_process: int, _depth: int) -> asyncio.AbstractEventLoop:
    """It lasts, since an application's async clients stay tied to the loop that first used them.

    A coroutine that blocks on another gets the next loop down, since its own is then stopped.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="undodb-loop", daemon=True).start()
    return loop


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    _depth.set(_depth.get() + 1)
    return await awaitable


def wait_for(reply: Any) -> Any:
    if not inspect.isawaitable(reply):
        return reply
    return asyncio.run_coroutine_threadsafe(
        _awaited(reply), _background_loop(os.getpid(), _depth.get())
    ).result()
