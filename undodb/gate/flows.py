"""The guard does no I/O. Its flows yield steps, and a sync or an async connection carries them out.

A step is one of psycopg's own generators, or one of the classes here. Each leaves the connection in a
settled state, so a flow that is interrupted between two steps needs no cleaning up.
"""

import asyncio
import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from psycopg import BaseConnection
from psycopg.abc import PQGen

T = TypeVar("T")
AnyConnection: TypeAlias = BaseConnection[Any]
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


Step: TypeAlias = PQGen[Any] | Aside | Callback | Sleep | Work
Flow: TypeAlias = Generator[Step, Any, T]


def single(step: Step) -> Flow[Any]:
    return (yield step)


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def resume(flow: Flow[Any], reply: object, error: BaseException | None) -> Step:
    """Give a flow the outcome of its last step. Raises StopIteration when it has finished."""
    return flow.send(reply) if error is None else flow.throw(error)
