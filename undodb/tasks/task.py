"""Tasks as a program sees them, sync and async, and what it can do about one that is in review."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from types import TracebackType
from typing import Any, Self

from psycopg import pq

from undodb.drivers.psycopg.driver import AsyncDriver, Driver
from undodb.errors import Refused
from undodb.gate import scopes
from undodb.gate.flows import Flow, Sleep
from undodb.gate.journal import entered
from undodb.models import TaskState
from undodb.tasks import compensating
from undodb.tasks.compensating import Toolbox
from undodb.tasks.leases import Lease
from undodb.tasks.lifecycle import DriverT, Lifecycle, sendable
from undodb.tasks.tools import Tool

_KEEP_REVIEWED = b"SELECT NULL FROM undodb.keep_task($1::pg_catalog.text)"
_REJECT_REVIEWED = b"SELECT pg_catalog.to_jsonb(undodb._reject_reviewed_task($1, $2, $3))"
_SECONDS_BETWEEN_LOOKS = 0.5


class _Task(Lifecycle[DriverT]):
    def _keep(self) -> Flow[None]:
        if self.state is not TaskState.IN_REVIEW:
            raise Refused(
                f"The task is {self.state}, and waits for no answer. End an open one with finish()."
            )
        yield scopes.aside(_KEEP_REVIEWED, self.handle)
        yield from self._learn_state()

    def _wait(self, timeout: float | None) -> Flow[TaskState]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.state is TaskState.IN_REVIEW:
            yield from self._end_review(None)
            if self.state is not TaskState.IN_REVIEW or time.monotonic() >= deadline:
                break
            yield Sleep(min(_SECONDS_BETWEEN_LOOKS, max(deadline - time.monotonic(), 0)))
        return self.state

    def _end_review(self, reason: str | None) -> Flow[None]:
        """Roll back for this reason, or if its time is up, and run the compensations that are due."""
        assert self._journal
        lease, known = Lease(self._conn), Toolbox.of(self._journal)

        def work() -> Flow[None]:
            if (yield scopes.aside(_REJECT_REVIEWED, self.handle, lease.id, reason)):
                yield from compensating.roll_back(self.handle, lease, known)
            yield from compensating.compensate_all(lease, known, self.handle)

        yield from lease.held_for(work)
        yield from self._learn_state()

    def _roll_back(self, reason: str) -> Flow[None]:
        if self.state is TaskState.IN_REVIEW:
            return self._end_review(sendable(reason, self._conn._encoding))
        return super()._roll_back(reason)


class Task(_Task[Driver[Any]]):
    """Made by `conn.task`. Use it in a `with` block, or call `begin` and then `finish` or `roll_back`."""

    def begin(self) -> None:
        self._conn._run(self._begin())

    def finish(self) -> None:
        """Verify the task. It is kept, or is `in_review`, or is rolled back and raises `TaskRejected`."""
        self._conn._run(self._finish())

    def roll_back(self, reason: str = "it was given up") -> None:
        self._conn._run(self._roll_back(reason))

    def wait(self, timeout: float | None = None) -> TaskState:
        """The task's state once its review has ended, or as it stands after `timeout` seconds."""
        return self._conn._run(self._wait(timeout))

    def keep(self) -> None:
        """Pass on a person's word to keep a task that is in review. Only an operator's connection may."""
        self._conn._run(self._keep())

    def __enter__(self) -> Self:
        self.begin()
        self._outer = entered.get()
        entered.set(self._journal)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        entered.set(self._outer)
        self._conn._run(self._exit(error))

    def _call(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._conn._run(self._calling(self._conn, tool, args, kwargs)).value

    async def _call_async(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return (await self._conn._run_awaiting(self._calling(self._conn, tool, args, kwargs))).value


class AsyncTask(_Task[AsyncDriver[Any]]):
    """The same as `Task`, for `async with`."""

    async def begin(self) -> None:
        await self._conn._run(self._begin())

    async def finish(self) -> None:
        await self._conn._run(self._finish())

    async def roll_back(self, reason: str = "it was given up") -> None:
        await self._conn._run(self._roll_back(reason))

    async def wait(self, timeout: float | None = None) -> TaskState:  # noqa: ASYNC109
        return await self._conn._run(self._wait(timeout))

    async def keep(self) -> None:
        await self._conn._run(self._keep())

    async def __aenter__(self) -> Self:
        await self.begin()
        self._outer = entered.get()
        entered.set(self._journal)
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        entered.set(self._outer)
        await self._conn._run(self._exit(error))

    def _call(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A plain function cannot wait for the async connection, so it journals on a blocking one."""
        is_in_transaction = self._conn.pgconn.transaction_status == pq.TransactionStatus.INTRANS
        if tool.hold is not None and (
            self._conn._num_transactions or (is_in_transaction and not self._is_staged)
        ):
            raise Refused(
                f"A plain call of {tool.name} could not roll back with this transaction, so it was not made. "
                f"Use: await conn.call({tool.name}, ...)"
            )
        with closing(Driver._open(self._conn._side_conninfo, self._conn._guard)) as side:
            return side._run(self._calling(side, tool, args, kwargs)).value

    async def _call_async(self, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return (await self._conn._run(self._calling(self._conn, tool, args, kwargs))).value
