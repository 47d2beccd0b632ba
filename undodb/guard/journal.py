"""What a connection knows of the task that it is in."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from undodb.errors import Mismatch, Refused


class Entry(NamedTuple):
    """A call that the task made earlier."""

    id: int | None
    tool: str | None
    """None for SQL."""
    digest: str
    action: str | None
    has_failed: bool
    """It ended with an error, so the task may go another way."""


@dataclass
class Journal:
    handle: str
    lease: str
    has_key: bool
    is_staged: bool
    is_kept: bool
    """It has run to its end before, so all that is left is to replay it."""
    earlier: list[Entry]
    """Those that have not been made again."""
    is_ending: bool = False
    cache: dict[Hashable, Any] = field(default_factory=dict)
    """The results of safe tools, since the last change."""
    tools: dict[str, Any] = field(default_factory=dict)
    """Those that it has called, by name."""

    @property
    def options(self) -> dict[str, str]:
        """What makes an action a step of the task, in SQL."""
        return {"task": self.handle, "task_lease": self.lease}

    def take(self, tool: str | None, digest: str) -> Entry | None:
        """The oldest such call. Any order will do, since calls made side by side have none."""
        for position, entry in enumerate(self.earlier):
            if (entry.tool, entry.digest) == (tool, digest):
                self.cache = {}
                return self.earlier.pop(position)
        return None

    def admit(self, tool: str | None, *, is_new: bool) -> None:
        """Raise unless the task may now change something."""
        what = f"call of {tool}" if tool else "statement"
        if self.is_ending:
            raise Refused(
                f"The task is being verified, so it takes no further {what}. Make it before the end."
            )
        if self.is_kept:
            raise Mismatch(
                f"The task under this key has been kept, and this {what} was not part of it. "
                "Nothing was changed. Give new work a new key."
            )
        if is_new and any(entry.tool == tool and not entry.has_failed for entry in self.earlier):
            raise Mismatch(
                f"This {what} differs from one that the task made before it was resumed, so it was neither "
                "run nor replayed. Send the earlier one unchanged, or roll the task back and start again."
            )
        self.cache = {}
