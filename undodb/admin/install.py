"""Puts undodb into a database, takes it out, and checks that it is there."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import scalar_row

from undodb.admin import cluster
from undodb.admin.scripts import coordinator_script, format_version, install_script
from undodb.errors import NotInstalled

_Connection = psycopg.Connection[Any]
_Progress = Callable[[int, int], object]
"""Is told how many tables are done, and how many there are."""

_MOST_PER_STEP = (
    50  # Each takes a subtransaction id, and a session keeps only 64 where others see them cheaply.
)

_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('undodb install', 0))"

# Asks the catalog, since naming the function fails in a schema that the caller may not use.
_IS_INSTALLED = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
                   WHERE n.nspname = 'undodb' AND p.proname = '_format_version')
"""


def _ask(conn: _Connection, query: str, *params: object) -> Any:
    return conn.cursor(row_factory=scalar_row).execute(query, params or None, prepare=False).fetchone()


def _is_idle(conn: _Connection) -> bool:
    return conn.info.transaction_status == TransactionStatus.IDLE


@contextmanager
def _transaction(conn: _Connection) -> Iterator[None]:
    is_outermost = _is_idle(conn)
    with conn.transaction():
        if is_outermost:
            # An older snapshot would miss what the install before this one committed.
            conn.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        yield


def _commit(conn: _Connection, query: str, *params: object) -> Any:
    with _transaction(conn):
        return _ask(conn, query, *params)


def _take_steps(
    conn: _Connection, tables: list[int], patience: float, progress: _Progress | None, *, is_uninstall: bool
) -> list[int]:
    """Change the tables' triggers, a few in each transaction. Returns those that stayed busy."""
    waiting, total = tables, len(tables)
    deadline, busy = time.monotonic() + patience, 0
    while waiting and (busy < len(waiting) or time.monotonic() < deadline):
        done = _commit(
            conn, "SELECT undodb._change_next_triggers(%s::oid[], %s)", waiting[:_MOST_PER_STEP], is_uninstall
        )
        if done:
            waiting = waiting[done:]
            deadline, busy = time.monotonic() + patience, 0
            if progress:
                progress(total - len(waiting), total)
        else:
            waiting = [*waiting[1:], waiting[0]]
            busy += 1
    return waiting


def _require_none(conn: _Connection, busy: list[int]) -> None:
    if busy:
        _commit(conn, "SELECT undodb._fail_on_busy_tables(%s::oid[])", busy)


def install(
    conn: _Connection,
    schemas: Sequence[str] = (),
    exclude: Sequence[str] = (),
    *,
    progress: _Progress | None = None,
) -> bool:
    """Install or upgrade, on a plain psycopg connection. Returns whether it upgraded an older format.

    Tables get their triggers in short transactions, and an install that was cut short goes on when it is run
    again. Inside the caller's transaction it is all one statement, which holds its locks until that ends.
    """
    in_steps = _is_idle(conn)
    is_cluster = in_steps and cluster.is_cluster(conn)
    if is_cluster:
        script = coordinator_script(schemas, exclude, cluster.install_on_workers(conn))
    else:
        script = install_script(schemas, exclude, cover=not in_steps)
    with _transaction(conn):
        conn.execute(script, prepare=False)
        found = int(_ask(conn, "SELECT pg_catalog.current_setting('undodb.found_format')"))
    if is_cluster:
        cluster.link_workers(conn)
    if in_steps:
        _cover(conn, progress)
    if is_cluster:
        cluster.admit_owners(conn)
    return 0 < found < format_version()


def _cover(conn: _Connection, progress: _Progress | None) -> None:
    tables, patience, is_first = _plan(conn, "install")
    busy = _take_steps(conn, tables, patience, progress, is_uninstall=False)
    _commit(conn, "SELECT undodb._finish_install(%s)", is_first)
    _require_none(conn, busy)


def switch_recorder(conn: _Connection, recorder: str, *, progress: _Progress | None = None) -> None:
    """Change the tables over to "sql" or "native", in short transactions. No write is missed."""
    _commit(conn, "SELECT undodb._choose_recorder(%s)", recorder)
    _cover(conn, progress)


def uninstall(conn: _Connection, *, progress: _Progress | None = None) -> None:
    """Remove the triggers, a few tables at a time, and then the functions and all history."""
    in_steps = _is_idle(conn)
    with _transaction(conn):
        found = installed_format(conn)
    check_format(found, allow_older=True)
    if in_steps and found == format_version():  # An older release has no steps.
        tables, patience, _ = _plan(conn, "uninstall")
        _require_none(conn, _take_steps(conn, tables, patience, progress, is_uninstall=True))
    with _transaction(conn):
        conn.execute(_LOCK)
        conn.execute("SELECT undodb._prepare_uninstall()")
        conn.execute("DROP SCHEMA undodb CASCADE")  # An extension goes with its schema.


def _plan(conn: _Connection, deed: str) -> tuple[list[int], float, bool]:
    plan = json.loads(
        _commit(conn, f"SELECT undodb._plan_{deed}()::text")
    )  # The caller may load JSON its own way.
    return plan["tables"], plan["patience"], plan.get("is_first", False)


def installed_format(conn: _Connection) -> int | None:
    """The version of the database's stored format, or None if undodb is not installed."""
    return int(_ask(conn, "SELECT undodb._format_version()")) if _ask(conn, _IS_INSTALLED) else None


def check_format(found: int | None, *, allow_older: bool = False) -> None:
    """Raise `NotInstalled` unless this package can work with the format that a database has."""
    if found is None:
        raise NotInstalled("undodb is not installed in this database. Run: undodb install")
    if found > format_version():
        raise NotInstalled("This database has a newer undodb than this package. Upgrade the package.")
    if found < format_version() and not allow_older:
        raise NotInstalled("This database has an older undodb than this package. Run: undodb install")
