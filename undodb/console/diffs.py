"""Changed rows, laid out: updates side by side, and inserts and deletes as a grid."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from undodb._shared import exact_json
from undodb._shared.database import Connection, Row, rows
from undodb._shared.problems import NotFound
from undodb._shared.text import common_length, shortened, where_they_differ
from undodb.console import definitions
from undodb.console.visit import Visit

_PAGE = 50
_LONGEST_VALUE = 2000
_LONGEST_IN_GRID = 300
_LONGEST_IN_SUMMARY = 40
_MOST_IN_SUMMARY = 6
_MARKED_FROM = 60


@dataclass(frozen=True)
class Cell:
    """A value as text. `kind` tells a stand-in, such as NULL, from data that reads the same."""

    text: str
    kind: str = "text"
    marked: tuple[int, int] | None = None
    """The part of a long value that differs from the other side."""


@dataclass(frozen=True)
class Pair:
    column: str
    before: Cell
    after: Cell
    is_changed: bool


@dataclass(frozen=True)
class Group:
    """Neighbouring changes of one kind to one table. Updates have `updates`, and the others a `grid`."""

    table: str
    op: str
    columns: Sequence[str]
    updates: list[tuple[Row | None, list[Pair]]]
    grid: list[tuple[Row | None, list[Cell]]]

    @property
    def size(self) -> int:
        return len(self.updates) + len(self.grid)


def changes(conn: Connection, handle: str, most: int, skipped: int = 0) -> list[Row]:
    return rows(conn, "SELECT * FROM undodb._diff_page(%s, %s, %s)", [handle, most, skipped])


def page_of(visit: Visit, handle: str, total: int) -> Row:
    number = visit.page_number()
    skipped, last = (number - 1) * _PAGE, max(1, -(-total // _PAGE))
    if number > last:
        raise NotFound(f"These changes end on page {last:,}. Go back, and choose an earlier page.")
    found = changes(visit.conn, handle, _PAGE, skipped)
    return {
        "groups": grouped(found),
        "definitions": definitions.changed(visit.conn, handle) if number == 1 else [],
        "first": skipped + 1,
        "end": skipped + len(found),
        "total": total,
        "page": number,
        "last": last,
    }


def grouped(found: Iterable[Row]) -> list[Group]:
    groups = []
    for (table, op, columns), members in groupby(found, _kind):
        if op == "update":
            groups.append(Group(table, op, columns, [(row["key"], _pairs(row)) for row in members], []))
        else:
            groups.append(Group(table, op, columns, [], [(row["key"], _cells(row)) for row in members]))
    return groups


def summary(change: Row) -> str:
    """One row's change in a line: the columns that it changed, or else its values but the key."""
    if change["before"] is not None and change["after"] is not None:
        parts = [
            f"{pair.column}: "
            + " → ".join(where_they_differ(pair.before.text, pair.after.text, _LONGEST_IN_SUMMARY))
            for pair in _pairs(change)
            if pair.is_changed
        ]
    else:
        parts = [
            f"{name}: {shortened(cell.text, _LONGEST_IN_SUMMARY)}"
            for name, cell in zip(_columns(change), _cells(change), strict=True)
            if name not in (change["key"] or {})
        ]
    return ", ".join(parts[:_MOST_IN_SUMMARY]) + (", ..." if parts[_MOST_IN_SUMMARY:] else "")


def _columns(change: Row) -> list[str]:
    """A request's sample has lost the table's order, so there the key comes first."""
    names = {**(change["key"] or {}), **(change["before"] or {}), **(change["after"] or {})}
    return list(change.get("columns", names))


def _kind(change: Row) -> tuple[str, str, list[str]]:
    if change["before"] is None:
        op = "insert"
    elif change["after"] is not None:
        op = "update"
    else:  # Of a row that lost a column's values to a schema change, only the earlier version is kept.
        op = "alter" if change["op"] == "update" else "delete"
    return change["table_name"], op, _columns(change)


def _cell(change: Row, values: Row, column: str) -> Cell:
    value = values.get(column)
    if column in change.get("masked", ()):
        return Cell("*** masked", "masked")
    if value is None:
        return Cell("NULL", "null")
    if value == "":
        return Cell("empty", "null")
    return Cell(value) if isinstance(value, str) else Cell(exact_json.dumps(value, only_ascii=False), "data")


def _cells(change: Row) -> list[Cell]:
    cells = (_cell(change, change["before"] or change["after"] or {}, name) for name in _columns(change))
    return [Cell(shortened(cell.text, _LONGEST_IN_GRID), cell.kind) for cell in cells]


def _pairs(change: Row) -> list[Pair]:
    pairs = []
    for name in _columns(change):
        old, new = _cell(change, change["before"], name), _cell(change, change["after"], name)
        if old == new:
            same = Cell(shortened(old.text, _LONGEST_IN_GRID), old.kind)
            pairs.append(Pair(name, same, same, is_changed=False))
        else:
            pairs.append(Pair(name, *_contrasted(old, new), is_changed=True))
    return pairs


def _contrasted(old: Cell, new: Cell) -> tuple[Cell, Cell]:
    before, after = where_they_differ(old.text, new.text, _LONGEST_VALUE)
    if min(len(before), len(after)) < _MARKED_FROM:
        return Cell(before, old.kind), Cell(after, new.kind)
    start = common_length(before, after)
    tail = common_length(before[start:][::-1], after[start:][::-1])
    return Cell(before, old.kind, (start, len(before) - tail)), Cell(
        after, new.kind, (start, len(after) - tail)
    )
