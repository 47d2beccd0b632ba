"""as-of."""

from dataclasses import replace
from datetime import datetime
from typing import Annotated

import typer
from psycopg import sql

from undodb._shared import exact_json, times
from undodb._shared.database import Connection, connect
from undodb.cli.jsonio import emit
from undodb.cli.options import KEY, Dsn, Json
from undodb.cli.results import result_sets
from undodb.cli.terminal import progress, say

_SHOWN_BY_DEFAULT = 100
_NAME_AND_KEY = """
    SELECT n.nspname, c.relname, ARRAY(
        SELECT attname::text FROM pg_index, unnest(indkey) WITH ORDINALITY k (number, place), pg_attribute
        WHERE indrelid = c.oid AND indisprimary AND (attrelid, attnum) = (c.oid, number) ORDER BY place)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = %s::regclass
"""


def as_of(
    table: Annotated[str, typer.Argument(metavar="TABLE")],
    time: Annotated[str, typer.Argument(metavar="TIME", help="2h, 14:00, yesterday or ISO 8601.")],
    key: Annotated[str | None, KEY] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, max=2**62, metavar="N", help="0 shows all. Default: 100, or all with --json."),
    ] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Show a table as it was at a time."""
    moment = times.parse(time, or_yesterday=True)
    if limit is None:
        limit = 0 if as_json else _SHOWN_BY_DEFAULT
    with connect(dsn) as conn, progress("Reading the history"):
        query = _query(conn, table, times.resolve(conn, moment), key, limit + 1 if limit else None)
        [found] = result_sets(conn.execute(query))
    shown = replace(found, rows=found.rows[: limit or None])
    if as_json:
        emit([dict(zip(shown.columns, row, strict=True)) for row in shown.json_rows()])
    else:
        shown.print()
    if len(found.rows) > len(shown.rows):
        say((f"These are the first {limit:,}. Raise --limit for more; 0 shows all.", "dim"), err=True)


def _query(
    conn: Connection, table: str, moment: datetime, key: str | None, limit: int | None
) -> sql.Composed:
    [(schema, name, key_columns)] = conn.execute(_NAME_AND_KEY, [table]).fetchall()
    conditions = [
        sql.SQL("{} IS NOT DISTINCT FROM {}").format(
            sql.Identifier(column), None if item is None else str(item)
        )
        for column, item in exact_json.loads(key or "{}").items()
    ]
    order = sql.SQL(", ").join(map(sql.Identifier, key_columns))
    return sql.SQL("SELECT * FROM undodb.as_of(NULL::{}, {}) WHERE {} {} LIMIT {}").format(
        sql.Identifier(schema, name),
        moment,
        sql.SQL(" AND ").join([sql.SQL("true"), *conditions]),
        sql.SQL("ORDER BY {}" if key_columns else "").format(order),
        limit,
    )
