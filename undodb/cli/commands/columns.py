"""column: what a merge does with a column that was changed later."""

from enum import StrEnum
from typing import Annotated

import typer
from psycopg import sql

from undodb._shared.database import Connection, connect, rows, value
from undodb.cli.failures import Failure, Status
from undodb.cli.jsonio import emit
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say, table


class Kind(StrEnum):
    PLAIN = "plain"
    BOOKKEEPING = "bookkeeping"
    COUNTER = "counter"


_MEANINGS = {
    Kind.PLAIN: "a later change to it is a conflict",
    Kind.BOOKKEEPING: "a merge keeps its present value",
    Kind.COUNTER: "a merge subtracts the action's difference",
}


def column(
    name: Annotated[str | None, typer.Argument(metavar="TABLE.COLUMN", help="Default: list them.")] = None,
    kind: Annotated[
        Kind | None, typer.Argument(metavar="KIND", help="plain, bookkeeping or counter.")
    ] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Declare what a merge does with a column that was changed later, or list those that are not plain."""
    if name is not None and kind is None:
        raise Failure(f"Give a kind for {name}: plain, bookkeeping or counter.", Status.USAGE)
    with connect(dsn) as conn:
        if name is None or kind is None:
            _list(conn, as_json)
            return
        conn.execute(
            "SELECT undodb.set_column(%s::regclass, %s, %s)", [*table_and_column(conn, name), kind.value]
        )
    if as_json:
        emit({"column": name, "kind": kind.value})
    else:
        say(f"{name} is {kind.value}: {_MEANINGS[kind]}.")


def table_and_column(conn: Connection, name: str) -> tuple[str, str]:
    *table_name, column_name = value(conn, "SELECT parse_ident(%s)", [name])
    if not table_name:
        raise Failure(f"'{name}' names no table. Write it as TABLE.COLUMN.", Status.USAGE)
    return sql.Identifier(*table_name).as_string(conn), column_name


def _list(conn: Connection, as_json: bool) -> None:
    found = rows(conn, "SELECT * FROM undodb.column_kinds()")
    if as_json:
        emit(found)
    elif not found:
        say("Every column is plain.")
    else:
        cells = [
            [row["table_name"], row["column_name"], row["kind"], "" if row["is_declared"] else "by its name"]
            for row in found
        ]
        table(["table", "column", "kind", ""], cells)
