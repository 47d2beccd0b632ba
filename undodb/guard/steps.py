"""The guard does no I/O. Its flows yield steps, and a sync or an async connection carries them out.

A step is one of psycopg's own generators, or one of the classes here. Each leaves the connection in a
settled state, so a flow that is interrupted between two steps needs no cleaning up.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from psycopg import BaseConnection
from psycopg.abc import PQGen

T = TypeVar("T")
AnyConnection: TypeAlias = BaseConnection[Any]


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


Step: TypeAlias = PQGen[Any] | Aside | Callback | Sleep
Flow: TypeAlias = Generator[Step, Any, T]


def resume(flow: Flow[Any], reply: object, error: Exception | None) -> Step:
    """Give a flow the outcome of its last step. Raises StopIteration when it has finished."""
    return flow.send(reply) if error is None else flow.throw(error)
