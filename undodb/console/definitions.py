"""What a schema change did to each object's definition, line by line."""

import difflib
from dataclasses import dataclass
from itertools import islice

from undodb._shared.database import Connection, Row, rows
from undodb._shared.text import shortened

_MOST_OBJECTS = 100
_MOST_LINES = 300
_LONGEST_LINE = 2000
_KINDS = {"-": "removed", "+": "added", " ": "same", "@": "gap"}


@dataclass(frozen=True)
class Definition:
    name: str
    op: str
    lines: list[tuple[str, str]]
    """Each line's kind and text. A gap stands for unchanged lines."""
    is_cut: bool


def changed(conn: Connection, handle: str) -> list[Definition]:
    query = f"SELECT * FROM undodb.schema_diff(%s::text) LIMIT {_MOST_OBJECTS}"
    return [compared(change) for change in rows(conn, query, [handle])]


def compared(change: Row) -> Definition:
    before, after = _lines(change["before"]), _lines(change["after"])
    marked = list(
        islice(difflib.unified_diff(before, after, lineterm=""), 3, _MOST_LINES + 4)
    )  # past the headers
    lines = [
        (_KINDS[line[0]], "" if line[0] == "@" else shortened(line[1:], _LONGEST_LINE)) for line in marked
    ]
    return Definition(change["object"], change["op"], lines[:_MOST_LINES], len(lines) > _MOST_LINES)


def _lines(definition: str | None) -> list[str]:
    """Only a newline parts them. Any other control character is shown as an escape."""
    return definition.split("\n") if definition else []
