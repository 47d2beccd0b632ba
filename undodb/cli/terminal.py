"""Prints for people. What an agent wrote reaches the terminal as text, and as nothing more."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TextIO

from rich.cells import cell_len, chop_cells
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style
from rich.text import Text

from undodb._shared.text import visible

Part = str | tuple[str, str]
"""Text, or text and its style. Text is never read as markup."""

_GUTTER = "  | "
_INDENT = "     "
_WIDEST_PADDING = 60


@lru_cache(maxsize=2)
def _console(stream: TextIO) -> Console:
    return Console(file=stream)


def _split(part: Part) -> tuple[str, str]:
    return (visible(part), "") if isinstance(part, str) else (visible(part[0]), part[1])


def width() -> int | None:
    """The terminal's width, or None when a file or a program takes the output."""
    return max(_console(sys.stdout).width, 40) if sys.stdout.isatty() else None


def say(*parts: Part, err: bool = False) -> None:
    """Print one line. It is never broken, so that a handle or a DSN in it can be copied."""
    stream = sys.stderr if err else sys.stdout
    console = _console(stream)
    colours = ColorSystem.STANDARD if console.color_system and not console.no_color else None
    pieces = (Style.parse(style).render(text, color_system=colours) for text, style in map(_split, parts))
    stream.write("".join(pieces) + "\n")


def quote(text: str, style: str = "") -> None:
    """Print text whole, behind a gutter, so that none of its lines can pass for one of ours."""
    columns = width()
    # A lone CR ends a SQL comment, so what follows it starts a line.
    for line in re.split(r"\r?\n|(?<=\r)(?!\n)", text.strip("\n")):
        shown = visible(line.expandtabs(4))
        for piece in chop_cells(shown, columns - len(_GUTTER)) if columns and shown else [shown]:
            say((_GUTTER, "dim"), (piece, style))


def flow(lead: Part, items: Sequence[str], style: str) -> None:
    """Print items after a lead. On a terminal, those that do not fit go on below, indented."""
    columns = width()
    line, used = [lead], cell_len(_split(lead)[0])
    for item in items:
        size = 1 + cell_len(visible(item))
        if columns and used + size > columns:
            say(*line)
            line, used = [_INDENT], len(_INDENT)
        line.append((f" {item}", style))
        used += size
    say(*line)


def aligned(rows: Sequence[Sequence[Part]], right: Sequence[int] = ()) -> Iterator[list[Part]]:
    """Pad cells into columns. Unlike rich's tables this cuts nothing, and copes with a million rows."""
    cells = [[_split(part) for part in row] for row in rows]
    widths = [
        min(max(cell_len(text) for text, _ in column), _WIDEST_PADDING) for column in zip(*cells, strict=True)
    ]
    for row in cells:
        while row and not row[-1][0]:
            row.pop()
        line: list[Part] = []
        for index, (text, style) in enumerate(row):
            padding = " " * (widths[index] - cell_len(text))
            line += [padding, (text, style)] if index in right else [(text, style), padding]
            line.append("  ")
        yield line[: -1 if len(row) - 1 in right else -2]


def table(
    headers: Sequence[str], rows: Sequence[Sequence[Part]], right: Sequence[int] = (), indent: str = ""
) -> None:
    heading = [[(header, "bold") for header in headers]] if headers else []
    for line in aligned([*heading, *rows], right):
        say(indent, *line)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on a terminal's stderr. The function that this yields changes its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with _console(sys.stderr).status(Text(visible(doing)), spinner="line") as spinner:
        yield lambda message: spinner.update(Text(visible(message)))
