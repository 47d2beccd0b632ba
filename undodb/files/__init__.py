"""Tools that write, move and delete files under one root, and are undone exactly."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from undodb.files import _changes
from undodb.files._changes import Change
from undodb.files._root import Root
from undodb.models import FileChange, Tier, ToolCall
from undodb.tasks.decorator import tool
from undodb.tasks.running import current_call
from undodb.tasks.tools import tool_of

__all__ = ["Files"]

_F = TypeVar("_F", bound=Callable[..., Any])


class Files:
    """The tools `write`, `move` and `delete` for one folder. They are journaled as `NAME.write` and so on.

    What a call replaces is kept in the journal, and not in the folder. Give each root a name of its own.
    """

    def __init__(self, root: str | os.PathLike[str], name: str = "files") -> None:
        self._root = Root(root)
        self.name = name
        self.root = self._root.path

        def write(path: str, content: str | bytes) -> None:
            """Create or replace a file. The path is relative to the root, and missing folders are made."""
            self._make(_encoded(content))

        def move(source: str, destination: str) -> None:
            """Move or rename a file, replacing any at the destination. Paths are relative to the root."""
            self._make()

        def delete(path: str) -> None:
            """Delete a file. The path is relative to the root."""
            self._make()

        self.write = self._tool(write, _plan_write)
        self.move = self._tool(move, _changes.plan_move)
        self.delete = self._tool(delete, _changes.plan_delete)

    def _tool(self, function: _F, plan: Callable[..., Change]) -> _F:
        def save(**args: Any) -> str:
            paths = {name: _text(name, value) for name, value in args.items() if name != "content"}
            return plan(self._root, **args | paths).model_dump_json()

        made = tool(
            tier=Tier.COMPENSABLE,
            compensate=self._take_back,
            save=save,
            name=f"{self.name}.{function.__name__}",
        )(function)
        tool_of(made).compensates_at_once = True
        tool_of(made).file_changes = _file_changes
        return made

    def _make(self, content: bytes = b"") -> None:
        _changes.make(self._root, _planned(current_call()), content)

    def _take_back(self, call: ToolCall) -> None:
        _changes.take_back(self._root, _planned(call))


def _planned(call: ToolCall | None) -> Change:
    if call is None:
        raise TypeError("A file tool runs only through conn.call, or inside a task.")
    return Change.model_validate_json(call.saved)


def _file_changes(call: ToolCall) -> list[FileChange]:
    change, content = _planned(call), call.args.get("content")
    before = change.before.content if change.before else None
    after = None if content is None else _encoded(content)
    return [FileChange(path=change.path, before=before, after=after, source=change.source)]


def _plan_write(root: Root, path: str, content: str | bytes) -> Change:
    return _changes.plan_write(root, path, _encoded(content))


def _text(name: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path as text, not {type(path).__name__}.")
    return os.fsdecode(path)


def _encoded(content: object) -> bytes:
    if not isinstance(content, str | bytes | bytearray):
        raise TypeError(f"content must be text or bytes, not {type(content).__name__}.")
    return content.encode() if isinstance(content, str) else bytes(content)
