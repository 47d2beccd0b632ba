"""The I/O under a guarded connection: carries out the I/O requests of flows, blocking or with asyncio."""

import asyncio
import inspect
import time
from contextlib import closing
from functools import cached_property
from typing import Any, cast

import psycopg
from psycopg import BaseConnection, pq
from psycopg._encodings import pg2pyenc
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo
from psycopg.rows import Row

from undodb.admin.install import check_format
from undodb.drivers.psycopg.exchanges import converse
from undodb.drivers.psycopg.loops import wait_for
from undodb.errors import Refused
from undodb.gate import wire
from undodb.gate.flows import Aside, Callback, Flow, IORequest, Native, Sleep, T, Work, Worked, resume, single
from undodb.gate.guard import Guard

_FORMAT = b"SELECT undodb._format_version()"
_IDLE = pq.TransactionStatus.IDLE
_UNLOCKED = (Callback, Sleep, Work)


def python_encoding(name: bytes) -> str:
    """Python's name for one of Postgres's encodings. Raises `NotSupportedError` if it has none."""
    return pg2pyenc(name)


class Guarded(BaseConnection[Row]):
    """What the sync and the async driver share."""

    _guard: Guard

    @property
    def _encoding(self) -> str:
        return self.pgconn._encoding

    @property
    def _is_idle(self) -> bool:
        return self.pgconn.transaction_status == _IDLE

    @property
    def _is_aborted(self) -> bool:
        return self.pgconn.transaction_status == pq.TransactionStatus.INERROR

    @property
    def _server_version(self) -> int:
        return self.pgconn.server_version

    def _reported(self, setting: bytes) -> bytes | None:
        return self.pgconn.parameter_status(setting)

    def _start_call(self) -> Flow[None]:
        """Begin a transaction where psycopg would."""
        if self._pipeline is not None:
            yield wire.settle(self)
        if not self._autocommit and self._is_idle:
            yield Native(super()._start_query())

    def _generator_for(self, request: Native | wire.Dialogue[Any]) -> PQGen[Any]:
        return cast("PQGen[Any]", request.work) if isinstance(request, Native) else converse(self, request)

    def _start_query(self) -> PQGen[None]:
        raise Refused(
            "This cursor was not made by its connection, so undodb cannot judge the call. Use conn.cursor()."
        )

    def _get_tx_start_command(self) -> bytes:
        self._guard.note_new_transaction()
        return super()._get_tx_start_command()

    def _commit_gen(self) -> PQGen[None]:
        self._guard.check_may_end_transaction()
        return super()._commit_gen()

    def _rollback_gen(self) -> PQGen[None]:
        self._guard.check_may_end_transaction()
        return super()._rollback_gen()

    def _check_install(self) -> Flow[None]:
        check_format((yield wire.ask(self, _FORMAT)))

    def _has_no_transaction(self) -> bool:
        return self._is_idle and self._pipeline is None

    @cached_property
    def _side_conninfo(self) -> str:
        """The same login on the same server, wherever the DSN's list of hosts led."""
        options = {
            each.keyword.decode(): each.val.decode() for each in self.pgconn.info if each.val is not None
        }
        return make_conninfo("", **options)


class Driver(Guarded[Row], psycopg.Connection[Row]):
    @staticmethod
    def _open(conninfo: str, guard: Guard) -> "Driver[Any]":
        """A connection for undodb's own flows."""
        conn = Driver.connect(conninfo, autocommit=True, prepare_threshold=None)
        conn._guard = guard
        return conn

    def _run(self, flow: Flow[T]) -> T:
        with self.lock:
            return self._drive(flow)

    def _drive(self, flow: Flow[T], on: "Driver[Any] | None" = None) -> T:
        """Carry out a flow, with the lock held."""
        reply, failure = None, None
        while True:
            try:
                request = resume(flow, reply, failure)
            except StopIteration as finished:
                return cast(T, finished.value)
            try:
                reply, failure = self._carry_out(request, on or self), None
            except BaseException as error:
                failure = error

    async def _run_awaiting(self, flow: Flow[T]) -> T:
        """For a coroutine on a blocking connection: only the application's async code is awaited."""
        reply, failure = None, None
        while True:
            try:
                request = resume(flow, reply, failure)
            except StopIteration as finished:
                return cast(T, finished.value)
            try:
                if isinstance(request, Work) and request.is_async:
                    reply, failure = await _await(request), None
                else:
                    reply, failure = self._run(single(request)), None
            except BaseException as error:
                failure = error

    def _carry_out(self, request: IORequest, on: "Driver[Any]") -> Any:
        if isinstance(request, Aside):
            if self._has_no_transaction():
                return self._drive(request.flow(self))
            with closing(Driver._open(self._side_conninfo, self._guard)) as side:
                return self._drive(request.flow(side), side)
        if not isinstance(request, _UNLOCKED):
            return psycopg.Connection.wait(on, on._generator_for(request))
        self.lock.release()
        try:
            return _block_on(request)
        finally:
            self.lock.acquire()


def _block_on(request: Callback | Sleep | Work) -> Any:
    if isinstance(request, Sleep):
        return time.sleep(request.seconds)
    if isinstance(request, Callback):
        return wait_for(request.function(request.argument))
    try:
        return Worked(wait_for(request.function()))
    except BaseException as error:
        return Worked(None, error)


class AsyncDriver(Guarded[Row], psycopg.AsyncConnection[Row]):
    async def _run(self, flow: Flow[T]) -> T:
        async with self.lock:
            return await self._drive(flow)

    async def _drive(self, flow: Flow[T], on: "AsyncDriver[Any] | None" = None) -> T:
        reply, failure = None, None
        while True:
            try:
                request = resume(flow, reply, failure)
            except StopIteration as finished:
                return cast(T, finished.value)
            try:
                reply, failure = await self._carry_out(request, on or self), None
            except BaseException as error:
                failure = error

    async def _carry_out(self, request: IORequest, on: "AsyncDriver[Any]") -> Any:
        if isinstance(request, Aside):
            if self._has_no_transaction():
                return await self._drive(request.flow(self))
            side = await AsyncDriver.connect(self._side_conninfo, autocommit=True, prepare_threshold=None)
            try:
                return await self._drive(request.flow(side), side)
            finally:
                await side.close()
        if not isinstance(request, _UNLOCKED):
            return await psycopg.AsyncConnection.wait(on, on._generator_for(request))
        self.lock.release()
        try:
            return await _await(request)
        finally:
            await self._take_lock_back()

    async def _take_lock_back(self) -> None:
        """Even when cancelled: the caller releases the lock, and must not release another coroutine's."""
        try:
            await self.lock.acquire()
        except asyncio.CancelledError:
            await self._take_lock_back()
            raise


async def _await(request: Callback | Sleep | Work) -> Any:
    if isinstance(request, Sleep):
        return await asyncio.sleep(request.seconds)
    if isinstance(request, Callback):
        return await _resolved(request.function(request.argument))
    try:
        reply = request.function() if request.is_async else await asyncio.to_thread(request.function)
        return Worked(await _resolved(reply))
    except BaseException as error:
        return Worked(None, error)


async def _resolved(reply: Any) -> Any:
    return await reply if inspect.isawaitable(reply) else reply
