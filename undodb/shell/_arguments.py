"""Checks a command's arguments before it is tried, or a person is asked about it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from undodb.errors import Refused
from undodb.tasks.executors import Arguments, PythonFunction

MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument.


class CheckedCommand(PythonFunction):
    def __init__(self, function: Callable[..., Any], name: str, root: Path) -> None:
        super().__init__(function, name)
        self._root = root

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        bound = super().bind(args, kwargs)
        command, paths = bound["command"], bound["paths"]
        if not (isinstance(command, str) and isinstance(bound["network"], bool)):
            raise TypeError("command must be text, and network True or False.")
        if isinstance(paths, str) or not isinstance(paths, Sequence):
            raise TypeError("paths must be a list of paths.")
        bound["paths"] = list(map(os.fsdecode, paths))
        if not command.strip() or "\0" in command:
            raise Refused("The command is empty, or holds a NUL. Nothing was run. Give a shell command.")
        if len(command.encode(errors="replace")) > MAX_COMMAND_BYTES:
            raise Refused(f"The command is over {MAX_COMMAND_BYTES:,} bytes. Nothing was run. Split it.")
        places(self._root, bound["paths"])
        return bound


def places(root: Path, paths: Sequence[str]) -> list[Path]:
    """A person approves the paths as they are written, so none may lead elsewhere through a link."""
    found = [Path(os.path.normpath(root / each)) for each in paths]
    for place in found:
        shown = repr(str(place)[:200])
        if not os.path.lexists(place):
            raise Refused(f"There is no {shown}. Nothing was run. In paths, name a folder above it.")
        if (real := os.path.realpath(place)) != str(place):
            raise Refused(f"{shown} leads through a link. Nothing was run. In paths, name {real!r}.")
    return found
