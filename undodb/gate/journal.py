"""What a connection knows of the task that it is in."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from undodb.errors import Mismatch, Refused
from undodb.gate.wire import Result
from undodb.models import ToolCall

entered: ContextVar["Journal | None"] = ContextVar("entered_task", default=None)
"""The task whose `with` block this code is in. A coroutine that outlives the block still has it."""
current_call: ContextVar[ToolCall | None] = ContextVar("current_call", default=None)

_START_AGAIN = "Nothing was run or replayed. Roll the task back, and start it again."


class Entry(NamedTuple):
    """A call that the task made earlier."""

    id: int | None
    tool: str | None
    """None for SQL."""
    digest: str
    action: str | None
    has_failed: bool
    """It ended with an error, so the task may go another way."""
    parent: str | None = None
    """The tool call that made it."""
    was_undone: bool = False
    """By someone outside the task."""
    was_retried: bool = False
    """It failed, and a later try at it has been replayed."""


@dataclass(eq=False)
class Journal:
    guard: object
    task: Any
    handle: str
    lease: str
    has_key: bool
    is_staged: bool
    is_kept: bool
    """It has run to its end before, so all that is left is to replay it."""
    earlier: list[Entry]
    """Those that have not been made again, oldest first."""
    on_results: Callable[[Sequence[Result]], None]
    """Is shown what each of its statements gave."""
    is_ending: bool = False
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """The results of safe tools, since the last change."""
    made: dict[str, Any] = field(default_factory=dict)
    """For its compensations, the very tool and result of each call, by handle."""

    @property
    def options(self) -> dict[str, str | None]:
        """What makes an action a step of the task, in SQL."""
        parent = current_call.get()
        return {"task": self.handle, "task_lease": self.lease, "parent": parent.handle if parent else None}

    def take(self, tool: str | None, digest: str) -> Entry | None:
        """The earlier call that this one repeats. Tools run side by side, so theirs is any order."""
        same = [each for each in self.earlier if (each.tool, each.digest) == (tool, digest)]
        if self.is_ending or not same:
            return None
        entry, what = next((each for each in same if not each.has_failed), same[0]), _what(tool)
        before = self.earlier[: self.earlier.index(entry)]
        if entry.was_undone:
            raise Mismatch(f"Someone has undone this {what} since the task first made it. {_START_AGAIN}")
        if entry.was_retried:
            raise Mismatch(
                f"This {what} may be a new one, or the retry that has been replayed. {_START_AGAIN}"
            )
        if entry.has_failed and self.is_kept:
            raise Mismatch(
                f"This {what} failed when the task first ran, and a failure is not replayed. The task has "
                "been kept, so skip its work when task.state is already 'kept'."
            )
        if tool is None and not entry.has_failed and _has_finished(before, None):
            raise Mismatch(f"The task first made its statements in another order. {_START_AGAIN}")
        marked = [each._replace(was_retried=True) if each in same else each for each in before]
        self.earlier, self.cache = marked + self.earlier[len(before) + 1 :], {}
        return entry

    def skip_calls_within(self, handle: str) -> None:
        """A tool that is replayed does not make its own calls again."""
        within = [each.action for each in self.earlier if each.parent == handle]
        self.earlier = [each for each in self.earlier if each.parent != handle]
        for action in filter(None, within):
            self.skip_calls_within(action)

    def admit(self, tool: str | None, *, is_new: bool) -> None:
        """Raise unless the task may now change something."""
        what = _what(tool)
        if self.is_ending:
            raise Refused(
                f"The task is being verified or has ended, so this {what} was not run. "
                "Wait for all of a task's work before its block ends."
            )
        if self.is_kept:
            raise Mismatch(
                f"The task under this key has been kept, and this {what} was not part of it. "
                "Nothing was changed. Give new work a new key."
            )
        if is_new and _has_finished(self.earlier, tool):
            raise Mismatch(
                f"This {what} differs from one that the task made before it was resumed, so it was neither "
                "run nor replayed. Send the earlier one unchanged, or roll the task back and start again."
            )
        self.cache = {}


def _what(tool: str | None) -> str:
    return f"call of {tool}" if tool else "statement"


def _has_finished(entries: list[Entry], tool: str | None) -> bool:
    return any(each.tool == tool and not each.has_failed for each in entries)
