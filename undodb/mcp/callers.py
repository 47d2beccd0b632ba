"""Each client's own connection for writing, and its open task. Over stdio there is one client."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
import psycopg
from mcp.server.mcpserver import Context
from starlette.requests import HTTPConnection

from undodb._shared.problems import Problem
from undodb.mcp.links import Connection, Link
from undodb.mcp.settings import Settings
from undodb.mcp.tasks import Tasks
from undodb.models import TaskState

T = TypeVar("T")

MAX_WRITERS = 20
SESSION = "session "
"""Starts the name of a client that lasts only as long as its session."""

_SECONDS_TO_REMEMBER = 24 * 3600

_log = logging.getLogger(__name__)


def name_of(request: HTTPConnection | None) -> str:
    """Protocol 2026-07-28 has no sessions, so a client can also name itself in the URL."""
    if request is None:
        return ""
    session, named = request.headers.get("mcp-session-id"), request.query_params.get("client")
    return f"client {named}" if named else SESSION + session if session else ""


@dataclass
class _Caller:
    link: Link
    tasks: Tasks
    calls: int = 0
    seen: float = field(default_factory=anyio.current_time)

    @property
    def is_at_work(self) -> bool:
        return self.calls > 0 or self.tasks.is_open


class Callers:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: dict[str, _Caller] = {}

    def tasks_of(self, context: Context[Any, Any] | None) -> Tasks:
        """Also notes that the client is still there."""
        return self._caller(_name(context)).tasks

    def _caller(self, name: str) -> _Caller:
        if name not in self._known:
            self._known[name] = _Caller(Link(self._settings), Tasks(self._settings))
        self._known[name].seen = anyio.current_time()
        return self._known[name]

    async def run(
        self,
        context: Context[Any, Any] | None,
        work: Callable[[Connection, Tasks], T],
        *,
        cancellable: bool = True,
    ) -> T:
        """In the client's turn, on its connection."""
        caller = self._admit(_name(context))
        caller.calls += 1
        try:
            return await caller.link.run(lambda conn: work(conn, caller.tasks), cancellable=cancellable)
        finally:
            caller.calls -= 1
            caller.seen = anyio.current_time()

    def _admit(self, name: str) -> _Caller:
        others = [each for known, each in self._known.items() if known != name]
        if sum(each.is_at_work for each in others) >= MAX_WRITERS:
            raise Problem(
                f"{MAX_WRITERS} other clients are at work here. Nothing was run. Try again shortly."
            )
        connected = sorted(
            (each for each in others if each.link.is_connected), key=lambda each: (each.is_at_work, each.seen)
        )
        if len(connected) >= MAX_WRITERS:
            connected[0].link.disconnect()
        return self._caller(name)

    async def dismiss_idle(self, seconds: float) -> None:
        """A client is remembered while it has yet to learn that its task has ended."""
        for name, caller in list(self._known.items()):
            idle = anyio.current_time() - caller.seen
            if idle > seconds and not caller.calls:
                await self.dismiss(name, f"its client sent nothing for {seconds:g} seconds")
                if not caller.is_at_work and (caller.tasks.handle is None or idle > _SECONDS_TO_REMEMBER):
                    self._known.pop(name, None)

    async def dismiss(self, name: str, why: str = "its client went away") -> None:
        """Roll back its open task, and give up its connection."""
        if (caller := self._known.get(name)) is None:
            return
        if handle := caller.tasks.is_open and caller.tasks.handle:
            try:
                state = await caller.link.run(lambda _: caller.tasks.abandon(why), cancellable=False)
                if state is TaskState.NEEDS_ATTENTION:
                    _log.warning("The task %s needs attention. See: undodb task show %s", handle, handle)
            except (psycopg.Error, Problem) as error:
                _log.warning("The task %s is left for undodb worker to roll back: %s", handle, error)
        if not caller.is_at_work:
            caller.link.disconnect()

    async def close(self) -> None:
        for name, caller in list(self._known.items()):
            await caller.link.stop()
            await self.dismiss(name)
            await caller.link.close()


def _name(context: Context[Any, Any] | None) -> str:
    with suppress(ValueError):  # It has no request.
        return name_of(context.request_context.request if context else None)
    return ""
