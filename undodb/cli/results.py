"""The rows that a statement returns, read in the server's own text so that every value can be shown."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.postgres import types

from undodb._shared import exact_json
from undodb._shared.text import counted
from undodb.cli.terminal import Part, say, table

_NUMBERS = {types[name].oid for name in ("int2", "int4", "int8", "float4", "float8", "numeric")}
_AS_JSON: dict[int, Callable[[str], object]] = {
    **dict.fromkeys(_NUMBERS, Decimal),
    types["bool"].oid: lambda text: text == "t",
    types["json"].oid: exact_json.loads,
    types["jsonb"].oid: exact_json.loads,
}
_WRITES = ("INSERT", "UPDATE", "DELETE", "MERGE")


@dataclass(frozen=True)
class ResultSet:
    columns: list[str]
    types: list[int]
    rows: list[list[str | None]]

    def json_rows(self) -> list[list[object]]:
        readers = [_AS_JSON.get(oid, str) for oid in self.types]
        return [
            [None if text is None else read(text) for read, text in zip(readers, row, strict=True)]
            for row in self.rows
        ]

    def as_json(self) -> dict[str, object]:
        return {"columns": self.columns, "rows": self.json_rows()}

    def print(self) -> None:
        cells: list[list[Part]] = [
            [("NULL", "dim") if text is None else text for text in row] for row in self.rows
        ]
        table(self.columns, cells, right=[index for index, oid in enumerate(self.types) if oid in _NUMBERS])
        say((f"({counted(len(self.rows), 'row')})", "dim"))


def result_sets(cursor: psycopg.Cursor[Any]) -> list[ResultSet]:
    """Every result that has columns, except the empty RETURNING of a write that matched nothing."""
    found = []
    while True:
        result, columns = cursor.pgresult, cursor.description
        if result and columns and (result.ntuples or not (cursor.statusmessage or "").startswith(_WRITES)):
            rows = [
                [_text(result.get_value(row, column)) for column in range(len(columns))]
                for row in range(result.ntuples)
            ]
            found.append(ResultSet([c.name for c in columns], [c.type_code for c in columns], rows))
        if not cursor.nextset():
            return found


def _text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")
