"""Puts undodb into a database, takes it out, and checks that it is there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import scalar_row

from undodb.admin.scripts import format_version, install_script
from undodb.errors import NotInstalled

_Connection = psycopg.Connection[Any]

_LOCK = "SELECT pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtextextended('undodb install', 0))"

# Asks the catalog, since naming the function fails in a schema that the caller may not use.
_IS_INSTALLED = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_namespace n ON n.oid = p.pronamespace
                   WHERE n.nspname = 'undodb' AND p.proname = '_format_version')
"""


def _ask(conn: _Connection, query: str) -> Any:
    return conn.cursor(row_factory=scalar_row).execute(query).fetchone()


@contextmanager
def _transaction(conn: _Connection) -> Iterator[None]:
    is_outermost = conn.info.transaction_status == TransactionStatus.IDLE
    with conn.transaction():
        if is_outermost:
            # An older snapshot would miss what the install before this one committed.
            conn.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        yield


def install(conn: _Connection, schemas: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
    """Install or upgrade, in one transaction, on a plain psycopg connection."""
    with _transaction(conn):
        conn.execute(install_script(schemas, exclude), prepare=False)


def uninstall(conn: _Connection) -> None:
    """Remove the triggers, the functions and all history."""
    with _transaction(conn):
        conn.execute(_LOCK)
        check_format(installed_format(conn), allow_older=True)
        conn.execute("SELECT undodb._prepare_uninstall()")
        conn.execute("DROP SCHEMA undodb CASCADE")  # An extension goes with its schema.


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
