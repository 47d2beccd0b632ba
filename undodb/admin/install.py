"""Puts undodb into a database, takes it out, and checks that it is there."""

from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg.rows import scalar_row

from undodb.admin.scripts import format_version, install_script
from undodb.errors import NotInstalled

_Connection = psycopg.Connection[Any]

# A trigger's lock queues every writer behind it, so waiting long for a busy table would stall the application.
_LOCK_TIMEOUT = "SET LOCAL lock_timeout = '5s'"
_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('undodb install', 0))"


def _ask(conn: _Connection, query: str) -> Any:
    return conn.cursor(row_factory=scalar_row).execute(query).fetchone()


def _is_extension(conn: _Connection) -> bool:
    return bool(_ask(conn, "SELECT EXISTS (SELECT FROM pg_catalog.pg_extension WHERE extname = 'undodb')"))


def _take_turn(conn: _Connection) -> None:
    conn.execute(_LOCK)
    if _ask(conn, "SHOW lock_timeout") == "0":
        conn.execute(_LOCK_TIMEOUT)


def install(conn: _Connection, schemas: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
    """Install or upgrade, in one transaction, on a plain psycopg connection."""
    with conn.transaction():
        _take_turn(conn)
        conn.execute(install_script(schemas, exclude, define=not _is_extension(conn)), prepare=False)


def uninstall(conn: _Connection) -> None:
    """Remove the triggers, the functions and all history."""
    with conn.transaction():
        _take_turn(conn)
        check_format(installed_format(conn), allow_older=True)
        conn.execute("SELECT undodb._prepare_uninstall()")
        conn.execute("DROP EXTENSION IF EXISTS undodb CASCADE; DROP SCHEMA undodb CASCADE")


def installed_format(conn: _Connection) -> int | None:
    if _ask(conn, "SELECT pg_catalog.to_regproc('undodb._format_version') IS NULL"):
        return None
    return int(_ask(conn, "SELECT undodb._format_version()"))


def check_format(found: int | None, *, allow_older: bool = False) -> None:
    """Raise `NotInstalled` unless this package can work with the format that a database has."""
    if found is None:
        raise NotInstalled("undodb is not installed in this database. Run: undodb install")
    if found > format_version():
        raise NotInstalled(
            "This database has a newer undodb than this package. Run: pip install --upgrade undodb"
        )
    if found < format_version() and not allow_older:
        raise NotInstalled("This database has an older undodb than this package. Run: undodb install")
