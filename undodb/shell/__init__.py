"""A tool that runs shell commands in one folder, and whose changes to files are undone exactly."""

import os
from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel, ConfigDict

from undodb.errors import Refused
from undodb.files import _trees
from undodb.files._nodes import is_folder
from undodb.files._root import Root
from undodb.files._tree_changes import Entry, TreeChange
from undodb.files._versions import Journaled
from undodb.models import FileChange, Tier, ToolCall
from undodb.shell._arguments import CheckedCommand, places
from undodb.shell._process import Ended
from undodb.shell._sandbox import Sandbox
from undodb.tasks.decorator import tool
from undodb.tasks.running import current_call
from undodb.tasks.tools import tool_of

__all__ = ["Outcome", "Shell"]

_MAX_LISTED = 100
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ")


class Outcome(BaseModel):
    """How a command ended."""

    model_config = ConfigDict(frozen=True)

    exit_status: int
    output: str
    """Standard output and standard error, in the order written."""
    timed_out: bool = False
    changes: list[str] = []
    """Such as "deleted build/main.o". Empty for an approved command, whose changes are not watched."""


class _Trial(Journaled):
    outcome: Outcome
    change: TreeChange | None


class Shell:
    """The tool `run` for one folder, journaled as `NAME.run`. Give each root a name of its own.

    A command is killed after `timeout` seconds. Of this process's environment it gets only the path, the user
    and the locale; `env` adds to that.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        name: str = "shell",
        *,
        timeout: float = 120,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if not timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, not {timeout!r}.")
        self._root = Root(root)
        self.name = name
        self.root = self._root.path
        inherited = {each: os.environ[each] for each in _INHERITED if each in os.environ}
        self._sandbox = Sandbox(self._root, inherited | dict(env or {}), timeout)

        def run(command: str, network: bool = False, paths: Sequence[str] = ()) -> Outcome:
            """Run a shell command in the root folder. What it changes there can be undone.

            It has no network, and can write only under the root and in $TMPDIR. If it needs more, set
            `network`, or list the other files and folders that it writes in `paths`. It then waits for a
            person's approval, and cannot be undone.
            """
            if (call := current_call()) is None:
                raise TypeError("A shell command runs only through conn.call, or inside a task.")
            if call.saved is not None:
                trial = _Trial.model_validate_json(call.saved)
                if trial.change:
                    _trees.make(self._root, trial.change)
                return trial.outcome
            if not self._why_ask(network, paths):
                raise Refused("The journal lacks this command's changes. Call it again.")
            return _outcome(self._sandbox.run_approved(command, network, places(self.root, paths)), None)

        self.run = tool(tier=self._tier, compensate=self._take_back, save=self._try_out, name=f"{name}.run")(
            run
        )
        described = tool_of(self.run)
        described.compensates_at_once = True
        described.executor = CheckedCommand(run, described.name, self.root)
        described.file_changes = _file_changes
        described.why_irreversible = self._why_ask

    def _why_ask(self, network: bool, paths: Sequence[str]) -> str | None:
        if why := self._sandbox.why_unavailable:
            return f"the command would run with no sandbox and no undo, because {why}"
        needs = ["use the network"] * network + [f"write straight to {', '.join(paths)[:500]}"] * bool(paths)
        return f"the command may {' and '.join(needs)}, and has no undo" if needs else None

    def _tier(self, network: bool, paths: Sequence[str]) -> Tier:
        return Tier.IRREVERSIBLE if self._why_ask(network, paths) else Tier.COMPENSABLE

    def _try_out(self, command: str, network: bool, paths: Sequence[str]) -> str | None:
        """The command's one run. The call itself only applies what this found."""
        if self._why_ask(network, paths):
            return None
        ended, change = self._sandbox.try_out(command)
        return _Trial(outcome=_outcome(ended, change), change=change).model_dump_json(exclude_defaults=True)

    def _take_back(self, call: ToolCall) -> None:
        if change := _change_of(call):
            _trees.take_back(self._root, change)


def _change_of(call: ToolCall) -> TreeChange | None:
    return None if call.saved is None else _Trial.model_validate_json(call.saved).change


def _file_changes(call: ToolCall) -> Iterable[FileChange]:
    return change.file_changes() if (change := _change_of(call)) else ()


def _outcome(ended: Ended, change: TreeChange | None) -> Outcome:
    entries = change.top.below() if change else ()
    lines = [f"{verb} {path}" for path, entry in entries if (verb := _verb(entry))]
    if (more := len(lines) - _MAX_LISTED) > 0:
        lines[_MAX_LISTED:] = [f"and {more:,} more"]
    return Outcome(exit_status=ended.status, output=ended.output, timed_out=ended.timed_out, changes=lines)


def _verb(entry: Entry) -> str | None:
    before, after = entry.before, entry.after
    if before is None or after is None:
        return "created" if after else "deleted"
    return None if is_folder(before) and is_folder(after) and before.mode == after.mode else "changed"
