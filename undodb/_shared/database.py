"""The person's own connection, which is plain psycopg, and the lookups that are made on it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import set_json_loads

from undodb._shared import exact_json
from undodb._shared.dsn import conninfo, unreachable
from undodb._shared.problems import NotFound
from undodb._shared.text import shortened
from undodb.admin.install import check_format, installed_format

Connection = psycopg.Connection[Any]
Row = dict[str, Any]

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# Ranges, because the views are security barriers and LIKE would not reach the index through them.
_TASKS = "SELECT handle FROM undodb.tasks WHERE handle >= %(low)s AND handle < %(high)s LIMIT 4"
_HANDLES = f"""
    ({_TASKS})
    UNION
    (SELECT handle FROM undodb.history WHERE handle >= %(low)s AND handle < %(high)s LIMIT 4)
    UNION
    (SELECT DISTINCT transaction FROM undodb.history WHERE transaction >= %(low)s AND transaction < %(high)s
     ORDER BY 1 LIMIT 4)
"""
_SCHEMA_CHANGES = """
    SELECT handle, array_agg(change ORDER BY n)
    FROM unnest(%s::text[]) handle, undodb.schema_changes(handle) WITH ORDINALITY c (change, n)
    GROUP BY handle
"""
_REQUESTS = "SELECT id FROM undodb.requests WHERE id >= %(low)s AND id < %(high)s LIMIT 4"


@contextmanager
def connect(dsn: str | None, *, installed: bool = True) -> Iterator[Connection]:
    """Connect in autocommit, and check that undodb is there unless `installed` is false."""
    try:
        conn = psycopg.connect(conninfo(dsn), autocommit=True, prepare_threshold=None)
    except psycopg.Error as error:
        raise unreachable(dsn, error) from None
    with conn:
        set_json_loads(exact_json.loads, conn)
        conn.execute("SET DateStyle = ISO")  # The only style in which psycopg reads a timestamp.
        if installed:
            check_format(installed_format(conn))
        yield conn


def rows(conn: Connection, query: str, params: Sequence[object] | Row | None = None) -> list[Row]:
    return conn.cursor(row_factory=dict_row).execute(query, params).fetchall()


def value(conn: Connection, query: str, params: Sequence[object] | None = None) -> Any:
    [(only,)] = conn.execute(query, params).fetchall()
    return only


def schema_changes(conn: Connection, handle: str) -> list[str]:
    return [change for (change,) in conn.execute("SELECT undodb.schema_changes(%s::text)", [handle])]


def schema_changes_of(conn: Connection, entries: Sequence[Row]) -> dict[str, list[str]]:
    """For each of these rows of the history that has any, by its handle."""
    return dict(conn.execute(_SCHEMA_CHANGES, [[entry["handle"] for entry in entries]]).fetchall())


def full_handle(conn: Connection, prefix: str, listing: str = "undodb history") -> str:
    return _complete(conn, prefix, _HANDLES, "handle", listing)


def full_task_handle(conn: Connection, prefix: str, listing: str = "undodb task list") -> str:
    return _complete(conn, prefix, _TASKS, "task's handle", listing)


def full_request_id(conn: Connection, prefix: str) -> str:
    return _complete(conn, prefix, _REQUESTS, "request id", "undodb pending")


def _complete(conn: Connection, prefix: str, query: str, noun: str, listing: str) -> str:
    low = prefix.strip().lower()
    if _UUID.fullmatch(low):
        return low
    found = sorted(name for (name,) in conn.execute(query, {"low": low, "high": f"{low}g"})) if low else []
    if not found:
        raise NotFound(f"No {noun} that you may see starts with '{shortened(prefix, 80)}'. See: {listing}")
    if len(found) > 1:
        others = " and more" if len(found) > 3 else ""
        raise NotFound(f"'{prefix}' is ambiguous: {', '.join(found[:3])}{others}. Give more of the {noun}.")
    return str(found[0])
