"""The gate does no I/O. Its flows yield I/O requests, and a driver carries them out.

An I/O request is a dialogue with the server, or one of the classes here. Each leaves the connection in a
settled state, so a flow that is interrupted between two of them needs no cleaning up.
"""

import asyncio
import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from undodb.gate.wire import AnyConnection as AnyConnection
from undodb.gate.wire import Dialogue

T = TypeVar("T")
FAILURES = (Exception, KeyboardInterrupt, SystemExit, asyncio.CancelledError)
"""All that a flow may clean up after, which leaves out its own closing."""


@dataclass(frozen=True)
class Aside:
    """Run a flow outside the caller's transaction, so that what it writes outlives a rollback."""

    flow: Callable[[AnyConnection], "Flow[Any]"]


@dataclass(frozen=True)
class Callback:
    """Call the application, which may use the connection meanwhile."""

    function: Callable[[Any], Any]
    argument: object


@dataclass(frozen=True)
class Sleep:
    seconds: float


@dataclass(frozen=True)
class Work:
    """Run a tool, a rule or the like. Under asyncio, one that blocks gets a thread. The reply is `Worked`."""

    function: Callable[[], Any]
    is_async: bool


class Worked(NamedTuple):
    value: Any
    error: BaseException | None = None
    """Also an interruption, which the flow raises once it has recorded it."""


class Native(NamedTuple):
    """A driver's own I/O, which only that driver's flows ask for."""

    work: Any


IORequest: TypeAlias = Dialogue[Any] | Native | Aside | Callback | Sleep | Work
Flow: TypeAlias = Generator[IORequest, Any, T]


def single(request: IORequest) -> Flow[Any]:
    return (yield request)


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def resume(flow: Flow[Any], reply: object, error: BaseException | None) -> IORequest:
    """Give a flow the outcome of its last request. Raises StopIteration when it has finished."""
    return flow.send(reply) if error is None else flow.throw(error)
