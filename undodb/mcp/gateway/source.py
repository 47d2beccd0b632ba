"""The gateway's TOML file as text, so that a fault can be told with its line."""

import bisect
import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from undodb._shared.problems import BadInput
from undodb._shared.text import sentence, shortened, visible

MAX_BYTES = 1 << 20

Keys = Sequence[str | int]


class Source:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"{path} is over {MAX_BYTES >> 20} MiB. Give --gateway the TOML file of servers.")
        try:
            text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise self._fault_at(
                data.count(b"\n", 0, error.start) + 1, "it is not UTF-8. Save it as UTF-8"
            ) from None
        self._lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
        try:
            self.data = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            what, _, where = str(error).partition(" (at ")
            line = int(found[1]) if (found := re.match(r"line (\d+)", where)) else len(self._lines)
            raise self._fault_at(line, f"this is not valid TOML: {sentence(what)} Correct it") from None

    def fault(self, keys: Keys, message: str) -> BadInput:
        """At the line of those keys, or of as many of them as the file has."""
        present = keys[: _depth(self.data, keys)]
        # tomllib keeps no positions, so look for the shortest start of the file that has the keys.
        line = bisect.bisect_left(
            range(1, len(self._lines)),
            True,
            key=lambda count: _depth(self._start(count), present) == len(present),
        )
        name = ".".join(key for key in keys if isinstance(key, str))
        return self._fault_at(line + 1, f"{shortened(name, 200)}: {message}" if name else message)

    def _start(self, count: int) -> dict[str, Any]:
        """The first `count` lines, and the rest of a value that they begin."""
        for end in range(count, len(self._lines)):
            with suppress(tomllib.TOMLDecodeError):
                return tomllib.loads("\n".join(self._lines[:end]))
        return self.data

    def _fault_at(self, line: int, message: str) -> BadInput:
        return BadInput(visible(f"{self.path}, line {line}: {sentence(message)}"))


def _depth(data: Any, keys: Keys) -> int:
    for depth, key in enumerate(keys):
        try:
            data = data[key]
        except (LookupError, TypeError):
            return depth
    return len(keys)
