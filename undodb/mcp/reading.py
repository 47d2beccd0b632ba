"""The query tool. Three things keep it from writing: the text, the catalog, and a read-only transaction."""

import time
from collections.abc import Iterator, Sequence

import psycopg

from undodb._shared.problems import BadInput
from undodb.classify import Kind, Script, Statement, read_script
from undodb.drivers.psycopg import cursors
from undodb.gate.assessments import Assessment
from undodb.mcp.links import Connection
from undodb.mcp.pages import Page, TextRow, cell_length, make_page, text_rows

_COMMANDS = ("SELECT", "EXPLAIN", "SHOW")
_FETCH_LENGTH = 1_000_000


def script_of(sql: str) -> Script:
    script = read_script(sql)
    if not script.statements:
        raise BadInput("The text holds no statement. Give the SQL in the argument sql.")
    return script


def query(conn: Connection, sql: str, limit: int, offset: int, timeout: float) -> Page:
    [statement, *others] = script_of(sql).statements
    if others:
        raise BadInput("query takes one statement. Send reads one at a time, and writes to the execute tool.")
    # Never committed, which also takes back a set_config() or a pg_notify().
    with conn.transaction(force_rollback=True):
        conn.execute("SET TRANSACTION READ ONLY")
        if doubt := _doubt_in_text(statement) or _doubt_in_plan(assessed(conn, statement.text)):
            raise BadInput(f"query only reads, and {doubt}. Nothing was run. Use the execute tool for it.")
        conn.execute("SET LOCAL extra_float_digits = 1")
        deadline = time.monotonic() + timeout if timeout else None
        _allow_until(conn, deadline)
        if statement.command == "SELECT":
            return _select(conn, statement.text, limit, offset, deadline)
        cursor = conn.execute(statement.text)
        assert cursor.pgresult
        return make_page(cursor.description or [], text_rows(cursor.pgresult, offset), limit, offset)


def is_mere_select(conn: Connection, script: Script) -> bool:
    """Whether nothing comes of it but rows, so that those past the first page need not be made."""
    [statement, *others] = script.statements
    if others or statement.command != "SELECT" or _doubt_in_text(statement):
        return False
    plan = assessed(conn, statement.text)
    return plan.is_plain_read and not (plan.footprint.leaves_mark or _doubt_in_plan(plan))


def assessed(conn: Connection, sql: str) -> Assessment:
    return conn._run(conn._guard.assess(conn, cursors.make_call(conn.cursor(), sql, None)))


def _doubt_in_text(statement: Statement) -> str | None:
    if statement.command not in _COMMANDS:
        return f"this is {statement.command}, not SELECT, EXPLAIN or SHOW"
    if statement.kind not in (Kind.READ, Kind.SESSION):
        return "this statement writes"
    # An operator's allowance spares such a call its approval. It does not make it a read.
    if calls := sorted(call.name for call in statement.facts.escaping_calls):
        return f"{calls[0]}() may change things"
    return None


def _doubt_in_plan(plan: Assessment) -> str | None:
    if plan.irreversible:
        return plan.irreversible[0]
    if plan.is_write:
        return "this calls a function that may write"
    if plan.footprint.is_open_ended:
        return "this calls a function whose effects are known only as it runs"
    if plan.footprint.locks:
        return "this locks rows or advances a sequence"
    return None


def _allow_until(conn: Connection, deadline: float | None) -> None:
    if deadline is not None:
        conn.execute(f"SET LOCAL statement_timeout = {max(round((deadline - time.monotonic()) * 1000), 1)}")


def _select(conn: Connection, text: str, limit: int, offset: int, deadline: float | None) -> Page:
    """The server cuts the rows and the values, so that a huge result never reaches this process."""
    with conn.cursor("undodb_query") as cursor:
        columns = cursor.execute(text).description or []
        cursor.execute(_bounded(text, columns, limit + 1, offset))
        batch = max(_FETCH_LENGTH // (cell_length(columns) * max(len(columns), 1)), 1)
        try:
            return make_page(columns, _fetched(conn, cursor, batch, deadline), limit, offset)
        except UnicodeDecodeError:
            raise BadInput(
                "The query changed client_encoding, so its rows cannot be read. Leave that out."
            ) from None


def _bounded(text: str, columns: Sequence[psycopg.Column], limit: int, offset: int) -> str:
    names = [f"c{n}" for n in range(len(columns))]
    # concat() gives a value's usual text, where a cast may not. num_nulls() tells NULL from a row of NULLs.
    values = ", ".join(
        f"CASE WHEN pg_catalog.num_nulls({name}) = 0 "
        f"THEN pg_catalog.left(pg_catalog.concat({name}), {cell_length(columns) + 1}) END"
        for name in names
    )
    aliases = f"({', '.join(names)})" if names else ""
    return f"SELECT {values} FROM (SELECT * FROM ({text}\n) q {aliases} LIMIT {limit} OFFSET {offset}) page"


def _fetched(
    conn: Connection, cursor: psycopg.ServerCursor[TextRow], batch: int, deadline: float | None
) -> Iterator[TextRow]:
    while True:
        rows = cursor.fetchmany(batch)
        yield from rows
        if len(rows) < batch:
            return
        # Each fetch is a statement, and would get the whole timeout again, or one that the query has set.
        _allow_until(conn, deadline)
