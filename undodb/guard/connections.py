"""psycopg's connections with the guard in them. They add only I/O: they carry out the steps of its flows."""

# ruff: noqa: ASYNC109  # The timeout argument is psycopg's.

import asyncio
import inspect
import time
from collections.abc import Callable, Generator
from typing import Any, Self, TypeVar, cast, overload
from uuid import UUID

import psycopg
from psycopg import BaseConnection
from psycopg._cursor_base import BaseCursor
from psycopg.abc import Params, PQGen, Query
from psycopg.conninfo import make_conninfo
from psycopg.rows import Row, TupleRow

from undodb.admin.install import check_format
from undodb.errors import Refused
from undodb.guard import approvals, attempts, cursors, wire
from undodb.guard.calls import Call
from undodb.guard.cursors import AsyncCursor, AsyncServerCursor, Cursor, ServerCursor
from undodb.guard.guard import Guard
from undodb.guard.steps import Aside, Callback, Flow, Sleep, Step, resume
from undodb.models import Action, OnConflict, Preview, Request, UndoResult

T = TypeVar("T")

_MAX_ACTOR_LENGTH = 200
_FORMAT = b"SELECT undodb._format_version()"
_UNDO = b"SELECT undodb.undo($1::pg_catalog.text, $2, $3)"
_UNLOCKED_STEPS = (Callback, Sleep)
_BARE_EXECUTE = BaseCursor._execute_gen.__code__


class _Guarded(BaseConnection[Row]):
    """What the sync and the async connection share."""

    _guard: Guard
    _cursor_bases: tuple[Any, Any]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("cursor_factory", "server_cursor_factory"):
            value = cursors.guarded(value, self._cursor_bases[name == "server_cursor_factory"])
        super().__setattr__(name, value)

    @property
    def actor(self) -> str | None:
        """The name under which this connection's actions are recorded. None stands for the login role's."""
        return self._guard.actor

    def _start_query(self) -> PQGen[None]:
        raise Refused(
            "This cursor was not made by its connection, so undodb cannot judge the call. Use conn.cursor()."
        )

    def _get_tx_start_command(self) -> bytes:
        self._guard.note_new_transaction()
        return super()._get_tx_start_command()

    def _check_install(self) -> Flow[None]:
        check_format((yield wire.ask(self, _FORMAT)))

    def _preview(self, cursor: cursors.AnyCursor, query: Query, params: Params | None) -> Flow[Preview]:
        return (yield from self._guard.preview(self, cursors.make_call(cursor, query, params)))

    def _undo(self, handle: str | UUID, on_conflict: str, dry_run: bool) -> Flow[UndoResult]:
        self._check_connection_ok()
        command = wire.own(self, _UNDO, _identifier(handle), on_conflict, bool(dry_run))
        [result], make_action = yield from self._guard.execute(self, Call.of(self, [command]))
        yield from self._guard.announce(make_action() if make_action else None)
        return UndoResult(**wire.answer(self, result))

    def _flow_for(self, awaited: object, timeout: float | None) -> Flow[Any] | None:
        """The flow that stands in for an argument of `wait`, or None if psycopg can take it as it is."""
        if not isinstance(awaited, Generator):
            request_id = _identifier(awaited.id if isinstance(awaited, Request) else awaited)
            return _single(Aside(lambda side: approvals.wait(side, request_id, timeout)))
        if getattr(awaited, "gi_code", None) is _BARE_EXECUTE:
            # psycopg itself makes cursors this way, to look up types.
            given = inspect.getgeneratorlocals(awaited)
            return cursors.execute(
                *(given[name] for name in ("self", "query", "params", "prepare", "binary"))
            )
        return None

    def _has_no_transaction(self) -> bool:
        return attempts.is_idle(self) and self._pipeline is None

    def _side_conninfo(self) -> str:
        """The same login on the same server, wherever the DSN's list of hosts led."""
        options = {
            each.keyword.decode(): each.val.decode() for each in self.pgconn.info if each.val is not None
        }
        return make_conninfo("", **options)


def _single(step: Step) -> Flow[Any]:
    return (yield step)


def _identifier(given: object) -> str:
    return str(given).replace("\0", "").strip().lower()


def _new_guard(actor: str | None, on_action: Any, on_approval: Any) -> Guard:
    if actor is not None and not (
        isinstance(actor, str) and 0 < len(actor) <= _MAX_ACTOR_LENGTH and "\0" not in actor
    ):
        raise psycopg.ProgrammingError(
            f"An actor's name has 1 to {_MAX_ACTOR_LENGTH} characters. Choose one such as support-bot."
        )
    return Guard(actor, on_action, on_approval)


class Connection(_Guarded[Row], psycopg.Connection[Row]):
    """A psycopg connection on which every change gets an undo handle, or waits for a person."""

    _cursor_bases = (Cursor, ServerCursor)

    @classmethod
    def connect(  # type: ignore[override]
        cls,
        conninfo: str = "",
        *,
        actor: str | None = None,
        on_action: Callable[[Action], object] | None = None,
        on_approval: Callable[[Request], object] | None = None,
        **kwargs: Any,
    ) -> Self:
        """Connect as psycopg does.

        `on_action` is told of each action. `on_approval` is given each new request before the call is held:
        the call runs if the request has been approved when it returns, or if it returns True.
        """
        guard = _new_guard(actor, on_action, on_approval)
        conn = super().connect(conninfo, **kwargs)
        conn._guard = guard
        try:
            conn._run(conn._check_install())
        except BaseException:
            conn.close()
            raise
        return conn

    def execute(
        self, query: Query, params: Params | None = None, *, prepare: bool | None = None, binary: bool = False
    ) -> Cursor[Row]:
        return cast("Cursor[Row]", self.cursor(binary=binary)).execute(query, params, prepare=prepare)

    def preview(self, query: Query, params: Params | None = None) -> Preview:
        """What the call would do. Changes nothing."""
        return self._run(self._preview(self.cursor(), query, params))

    def undo(
        self, handle: str | UUID, on_conflict: OnConflict | str = OnConflict.FAIL, *, dry_run: bool = False
    ) -> UndoResult:
        """Take back an action or a transaction of this actor, as part of the present transaction."""
        return self._run(self._undo(handle, on_conflict, dry_run))

    def run_approved(self, request_id: str | UUID) -> Cursor[Row]:
        """Run the call that a person has approved."""
        cursor = cast("Cursor[Row]", self.cursor())
        self._run(cursors.run_approved(cursor, _identifier(request_id)))
        return cursor

    @overload  # type: ignore[override]
    def wait(self, request_id: str | UUID | Request, /, timeout: float | None = None) -> Request: ...
    @overload
    def wait(self, gen: PQGen[T], /, timeout: float | None = None, *, interval: float = ...) -> T: ...
    def wait(self, awaited: Any, /, timeout: float | None = None, **kwargs: Any) -> Any:
        """Return a request once it is answered or has expired, or as it stands after `timeout` seconds."""
        if (flow := self._flow_for(awaited, timeout)) is None:
            return super().wait(awaited, timeout=timeout, **kwargs)
        return self._drive(flow) if isinstance(awaited, Generator) else self._run(flow)

    def _run(self, flow: Flow[T]) -> T:
        with self.lock:
            return self._drive(flow)

    def _drive(self, flow: Flow[T], on: psycopg.Connection[Any] | None = None) -> T:
        """Carry out a flow, with the lock held."""
        reply, failure = None, None
        while True:
            try:
                step = resume(flow, reply, failure)
            except StopIteration as finished:
                return cast(T, finished.value)
            try:
                reply, failure = self._carry_out(step, on or self), None
            except Exception as error:
                failure = error

    def _carry_out(self, step: Step, on: psycopg.Connection[Any]) -> Any:
        if isinstance(step, Aside):
            if self._has_no_transaction():
                return self._drive(step.flow(self))
            with psycopg.connect(self._side_conninfo(), autocommit=True, prepare_threshold=None) as side:
                return self._drive(step.flow(side), side)
        if not isinstance(step, _UNLOCKED_STEPS):
            return psycopg.Connection.wait(on, step)
        self.lock.release()
        try:
            return time.sleep(step.seconds) if isinstance(step, Sleep) else step.function(step.argument)
        finally:
            self.lock.acquire()


class AsyncConnection(_Guarded[Row], psycopg.AsyncConnection[Row]):
    """The same as `Connection`, for asyncio. Its callbacks may be coroutine functions."""

    _cursor_bases = (AsyncCursor, AsyncServerCursor)

    @classmethod
    async def connect(  # type: ignore[override]
        cls,
        conninfo: str = "",
        *,
        actor: str | None = None,
        on_action: Callable[[Action], object] | None = None,
        on_approval: Callable[[Request], object] | None = None,
        **kwargs: Any,
    ) -> Self:
        guard = _new_guard(actor, on_action, on_approval)
        conn = await super().connect(conninfo, **kwargs)
        conn._guard = guard
        try:
            await conn._run(conn._check_install())
        except BaseException:
            await conn.close()
            raise
        return conn

    async def execute(
        self, query: Query, params: Params | None = None, *, prepare: bool | None = None, binary: bool = False
    ) -> AsyncCursor[Row]:
        cursor = cast("AsyncCursor[Row]", self.cursor(binary=binary))
        return await cursor.execute(query, params, prepare=prepare)

    async def preview(self, query: Query, params: Params | None = None) -> Preview:
        return await self._run(self._preview(self.cursor(), query, params))

    async def undo(
        self, handle: str | UUID, on_conflict: OnConflict | str = OnConflict.FAIL, *, dry_run: bool = False
    ) -> UndoResult:
        return await self._run(self._undo(handle, on_conflict, dry_run))

    async def run_approved(self, request_id: str | UUID) -> AsyncCursor[Row]:
        cursor = cast("AsyncCursor[Row]", self.cursor())
        await self._run(cursors.run_approved(cursor, _identifier(request_id)))
        return cursor

    @overload  # type: ignore[override]
    async def wait(self, request_id: str | UUID | Request, /, timeout: float | None = None) -> Request: ...
    @overload
    async def wait(self, gen: PQGen[T], /, timeout: float | None = None, *, interval: float = ...) -> T: ...
    async def wait(self, awaited: Any, /, timeout: float | None = None, **kwargs: Any) -> Any:
        if (flow := self._flow_for(awaited, timeout)) is None:
            return await super().wait(awaited, timeout=timeout, **kwargs)
        return await (self._drive(flow) if isinstance(awaited, Generator) else self._run(flow))

    async def _run(self, flow: Flow[T]) -> T:
        async with self.lock:
            return await self._drive(flow)

    async def _drive(self, flow: Flow[T], on: psycopg.AsyncConnection[Any] | None = None) -> T:
        reply, failure = None, None
        while True:
            try:
                step = resume(flow, reply, failure)
            except StopIteration as finished:
                return cast(T, finished.value)
            try:
                reply, failure = await self._carry_out(step, on or self), None
            except Exception as error:
                failure = error

    async def _carry_out(self, step: Step, on: psycopg.AsyncConnection[Any]) -> Any:
        if isinstance(step, Aside):
            if self._has_no_transaction():
                return await self._drive(step.flow(self))
            connecting = psycopg.AsyncConnection.connect(
                self._side_conninfo(), autocommit=True, prepare_threshold=None
            )
            async with await connecting as side:
                return await self._drive(step.flow(side), side)
        if not isinstance(step, _UNLOCKED_STEPS):
            return await psycopg.AsyncConnection.wait(on, step)
        self.lock.release()
        try:
            reply = asyncio.sleep(step.seconds) if isinstance(step, Sleep) else step.function(step.argument)
            return await reply if inspect.isawaitable(reply) else reply
        finally:
            await self.lock.acquire()


connect = Connection[TupleRow].connect
