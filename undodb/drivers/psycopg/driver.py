"""The I/O under a guarded connection: carries out the steps of flows, blocking or with asyncio."""

import asyncio
import inspect
import time
from functools import cached_property
from typing import Any, cast

import psycopg
from psycopg import BaseConnection
from psycopg.abc import PQGen
from psycopg.conninfo import make_conninfo
from psycopg.rows import Row

from undodb.admin.install import check_format
from undodb.drivers.psycopg.loops import wait_for
from undodb.errors import Refused
from undodb.gate import scopes, wire
from undodb.gate.flows import Aside, Callback, Flow, Sleep, Step, T, Work, Worked, resume, single
from undodb.gate.guard import Guard

_FORMAT = b"SELECT undodb._format_version()"
_UNLOCKED_STEPS = (Callback, Sleep, Work)


class Guarded(BaseConnection[Row]):
    """What the sync and the async driver share."""

    _guard: Guard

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
        return scopes.is_idle(self) and self._pipeline is None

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
            except BaseException as error:
                failure = error

    async def _run_awaiting(self, flow: Flow[T]) -> T:
        """For a coroutine on a blocking connection: only the application's async code is awaited."""
        reply, failure = None, None
        while True:
            try:
                step = resume(flow, reply, failure)
            except StopIteration as finished:
                return cast(T, finished.value)
            try:
                if isinstance(step, Work) and step.is_async:
                    reply, failure = await _await(step), None
                else:
                    reply, failure = self._run(single(step)), None
            except BaseException as error:
                failure = error

    def _carry_out(self, step: Step, on: psycopg.Connection[Any]) -> Any:
        if isinstance(step, Aside):
            if self._has_no_transaction():
                return self._drive(step.flow(self))
            with psycopg.connect(self._side_conninfo, autocommit=True, prepare_threshold=None) as side:
                return self._drive(step.flow(side), side)
        if not isinstance(step, _UNLOCKED_STEPS):
            return psycopg.Connection.wait(on, step)
        self.lock.release()
        try:
            return _block_on(step)
        finally:
            self.lock.acquire()


def _block_on(step: Callback | Sleep | Work) -> Any:
    if isinstance(step, Sleep):
        return time.sleep(step.seconds)
    if isinstance(step, Callback):
        return wait_for(step.function(step.argument))
    try:
        return Worked(wait_for(step.function()))
    except BaseException as error:
        return Worked(None, error)


class AsyncDriver(Guarded[Row], psycopg.AsyncConnection[Row]):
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
            except BaseException as error:
                failure = error

    async def _carry_out(self, step: Step, on: psycopg.AsyncConnection[Any]) -> Any:
        if isinstance(step, Aside):
            if self._has_no_transaction():
                return await self._drive(step.flow(self))
            connecting = psycopg.AsyncConnection.connect(
                self._side_conninfo, autocommit=True, prepare_threshold=None
            )
            async with await connecting as side:
                return await self._drive(step.flow(side), side)
        if not isinstance(step, _UNLOCKED_STEPS):
            return await psycopg.AsyncConnection.wait(on, step)
        self.lock.release()
        try:
            return await _await(step)
        finally:
            await self._take_lock_back()

    async def _take_lock_back(self) -> None:
        """Even when cancelled: the caller releases the lock, and must not release another coroutine's."""
        try:
            await self.lock.acquire()
        except asyncio.CancelledError:
            await self._take_lock_back()
            raise


async def _await(step: Callback | Sleep | Work) -> Any:
    if isinstance(step, Sleep):
        return await asyncio.sleep(step.seconds)
    if isinstance(step, Callback):
        return await _resolved(step.function(step.argument))
    try:
        reply = step.function() if step.is_async else await asyncio.to_thread(step.function)
        return Worked(await _resolved(reply))
    except BaseException as error:
        return Worked(None, error)


async def _resolved(reply: Any) -> Any:
    return await reply if inspect.isawaitable(reply) else reply
