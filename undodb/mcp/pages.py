"""Rows as JSON that any client reads without loss, in pages that fit a model's context."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from psycopg import Column
from psycopg.postgres import types
from psycopg.pq.abc import PGresult
from pydantic import BaseModel, Field

DEFAULT_ROWS = 100
MAX_ROWS = 1000
MAX_PAGE_LENGTH = 50_000
MAX_CELL_LENGTH = 10_000
CUT = "... [cut]"

_MAX_SAMPLE_LENGTH = 200
_MAX_DEPTH = 32
_MAX_EXACT_INTEGER = 2**53 - 1  # JavaScript rounds larger ones.
_INTEGERS = {types[name].oid for name in ("int2", "int4", "int8", "oid")}
_FLOATS = {types[name].oid for name in ("float4", "float8")}
_JSON = {types[name].oid for name in ("json", "jsonb")}
_NUMBER_TYPE = re.compile(r"int[248]|float[48]|numeric(\(.*\))?")
_BOOLEAN = types["bool"].oid

TextRow = Sequence[str | None]


class Page(BaseModel):
    columns: list[str]
    types: list[str]
    rows: list[list[Any]]
    has_more: bool = False
    next_offset: int | None = Field(default=None, description="Give this as `offset` to read on.")
    cut: list[tuple[int, int]] = Field(
        default=[], description="The row and column, from 0, of each shortened value."
    )
    note: str | None = None

    def values(self) -> Iterator[object]:
        """Every value, with numbers as numbers, and the total of each column of them."""
        for type_name, column in zip(self.types, zip(*self.rows, strict=True), strict=False):
            if not _NUMBER_TYPE.fullmatch(type_name) or self.cut:
                yield from column
                continue
            numbers = [Decimal(str(value)) for value in column if value is not None]
            yield from [*numbers, sum(each for each in numbers if each.is_finite())]


def cell_length(columns: Sequence[Column]) -> int:
    """Short enough that one row fits a page."""
    return min(MAX_CELL_LENGTH, MAX_PAGE_LENGTH // max(len(columns), 1))


def text_rows(result: PGresult, start: int = 0) -> Iterator[TextRow]:
    for row in range(start, result.ntuples):
        values = (result.get_value(row, column) for column in range(result.nfields))
        yield [None if data is None else data.decode(errors="backslashreplace") for data in values]


def make_page(columns: Sequence[Column], rows: Iterable[TextRow], limit: int, offset: int | None) -> Page:
    """`offset` is where the rows start, or None if they cannot be asked for again."""
    longest, room = cell_length(columns), MAX_PAGE_LENGTH
    page = Page(columns=[each.name for each in columns], types=list(map(_type_name, columns)), rows=[])
    for row in rows:
        cut = [n for n, text in enumerate(row) if text and len(text) > longest]
        values = [
            text[:longest] + CUT if text and n in cut else _value(column.type_code, text)
            for n, (column, text) in enumerate(zip(columns, row, strict=True))
        ]
        room -= len(json.dumps(values, ensure_ascii=False))
        if len(page.rows) == limit or (page.rows and room < 0):
            page.has_more = True
            break
        page.cut += [(len(page.rows), n) for n in cut]
        page.rows.append(values)

    notes = []
    if page.has_more and offset is None:
        notes.append("There were more rows than are shown. Read them with the query tool.")
    elif page.has_more and offset is not None:
        page.next_offset = offset + len(page.rows)
        notes.append(
            f"There are more rows. Repeat the query, with an ORDER BY, at offset {page.next_offset}."
        )
    if page.cut:
        notes.append(
            f"Values ending in '{CUT}' are cut at {longest} characters. Never write one back. "
            f"Read on with substr(the_column::text, {longest + 1})."
        )
    page.note = " ".join(notes) or None
    return page


def _type_name(column: Column) -> str:
    return "user-defined" if column.type_display.isdigit() else column.type_display


def _value(oid: int, text: str | None) -> Any:
    """A JSON value where that is exact, and otherwise Postgres's own text."""
    if text is None:
        return None
    if oid == _BOOLEAN:
        return text == "t"
    if oid in _INTEGERS and abs(int(text)) <= _MAX_EXACT_INTEGER:
        return int(text)
    if oid in _FLOATS and math.isfinite(float(text)):
        return float(text)
    return _document(text) if oid in _JSON else text


def _document(text: str) -> Any:
    """An object or array that survives parsing. As text, JSON's null stays apart from SQL's."""
    try:
        parsed = json.loads(text, parse_float=_float, parse_int=_integer, object_pairs_hook=_object)
        json.dumps(parsed, ensure_ascii=False).encode()  # which fails on half a surrogate pair
        return parsed if isinstance(parsed, dict | list) and _is_shallow(parsed, _MAX_DEPTH) else text
    except (ValueError, ArithmeticError, RecursionError):
        return text


def _float(digits: str) -> float:
    if Decimal(repr(float(digits))) != Decimal(digits):
        raise ValueError(digits)
    return float(digits)


def _integer(digits: str) -> int:
    if abs(int(digits)) > _MAX_EXACT_INTEGER:
        raise ValueError(digits)
    return int(digits)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _is_shallow(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


def sample_row(row: dict[str, Any] | None) -> dict[str, Any] | None:
    """A row or key from a preview or a conflict, which is there to be glanced at."""
    return row and {name: _sample_value(value) for name, value in row.items()}


def _sample_value(value: Any) -> Any:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > _MAX_SAMPLE_LENGTH:
        return text[:_MAX_SAMPLE_LENGTH] + CUT
    if isinstance(value, dict | list):
        return _document(text)
    is_exact = not isinstance(value, int | float) or abs(value) <= _MAX_EXACT_INTEGER
    return value if is_exact else text


def fitting(items: Sequence[BaseModel]) -> int:
    """How many of the first items fit a page. One always does."""
    room = MAX_PAGE_LENGTH
    for count, item in enumerate(items):
        room -= len(item.model_dump_json())
        if count and room < 0:
            return count
    return len(items)
