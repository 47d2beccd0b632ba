"""Guarded connections that serve one tool call at a time, in a thread, and keep nothing between calls."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
import psycopg
from psycopg.pq import TransactionStatus

import undodb
from undodb._shared.dsn import conninfo, unreachable
from undodb._shared.problems import Problem
from undodb.gate import wire
from undodb.gate.flows import single
from undodb.mcp.settings import Settings

T = TypeVar("T")
Connection = undodb.Connection[Any]

# DISCARD ALL, less its dropping of the recorder's plans, which cost more to make than a write does.
_RESET = [
    wire.Command(statement)
    for statement in (
        b"RESET ROLE",
        b"RESET ALL",
        b"CLOSE ALL",
        b"DEALLOCATE ALL",
        b"UNLISTEN *",
        b"SELECT pg_catalog.pg_advisory_unlock_all()",
        b"DISCARD TEMP",
        b"DISCARD SEQUENCES",
    )
]
_PING = [wire.Command(b"SELECT")]
_CANCEL_EVERY_SECONDS = 0.2


class Link:
    """Calls run in the order in which they came. A connection that was lost is replaced before the next."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._conn: Connection | None = None
        self._turn = anyio.Lock()
        self._is_cancellable = self._is_stopping = False

    async def run(self, work: Callable[[Connection], T], *, cancellable: bool = True) -> T:
        async with self._turn:
            if self._is_stopping and cancellable:
                raise Problem("The server is stopping. Nothing was run.")
            self._is_cancellable = cancellable
            running = asyncio.get_running_loop().run_in_executor(None, self._work_on, work)
            try:
                return await asyncio.shield(running)
            except asyncio.CancelledError:
                with anyio.CancelScope(shield=True):
                    while not running.done():
                        await self._interrupt()
                        await asyncio.wait([running], timeout=_CANCEL_EVERY_SECONDS)
                running.exception()
                raise
            finally:
                self._is_cancellable = False

    async def stop(self) -> None:
        """Cancel the running call, and take no more that could be cancelled. Waits for the others."""
        self._is_stopping = True
        while self._is_cancellable:
            await self._interrupt()
            await asyncio.sleep(_CANCEL_EVERY_SECONDS)
        async with self._turn:
            pass

    async def _interrupt(self) -> None:
        """It takes repeating, since a cancel that lands between two statements is lost."""
        if self._conn and self._is_cancellable:
            with suppress(psycopg.Error):
                await asyncio.to_thread(self._conn.cancel_safe)

    async def close(self) -> None:
        async with self._turn:
            self.disconnect()

    @property
    def is_connected(self) -> bool:
        return self._conn is not None

    def disconnect(self) -> None:
        """For when no call is running. The next one connects again."""
        if self._conn:
            self._conn.close()
        self._conn = None

    def _work_on(self, work: Callable[[Connection], T]) -> T:
        if self._conn is None or not _send(self._conn, _PING):
            self._conn = self._connect()
        try:
            return work(self._conn)
        finally:
            _send(self._conn, _RESET)

    def _connect(self) -> Connection:
        dsn = self._settings.dsn
        try:
            return undodb.connect(
                conninfo(dsn), actor=self._settings.actor, autocommit=True, prepare_threshold=None
            )
        except psycopg.OperationalError as error:
            raise unreachable(dsn, error) from None


def _send(conn: Connection, commands: list[wire.Command]) -> bool:
    """Whether the connection is fit for another call. One that is not gets closed."""
    try:
        if conn.info.transaction_status != TransactionStatus.IDLE:
            conn.rollback()
        conn._run(single(wire.exchange(conn, commands, prepare=False)))
    except psycopg.Error:
        conn.close()
    return not conn.closed


class Readers:
    """A few links, so that a slow query holds up neither the other queries nor the writes."""

    def __init__(self, settings: Settings, count: int) -> None:
        self.links = [Link(settings) for _ in range(count)]
        self._free: asyncio.LifoQueue[Link] = asyncio.LifoQueue()
        for link in self.links:
            self._free.put_nowait(link)

    async def run(self, work: Callable[[Connection], T]) -> T:
        link = await self._free.get()
        try:
            return await link.run(work)
        finally:
            self._free.put_nowait(link)
