"""SQLAlchemy's psycopg dialect on undodb's connections. It tells the ledger how each transaction ends."""

# SQLAlchemy's dialects have no annotations.
# mypy: allow-untyped-calls

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from sqlalchemy import URL, Connection, Engine, event
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg, PGDialectAsync_psycopg
from sqlalchemy.exc import ArgumentError

import undodb
from undodb.sqlalchemy._ledger import Ledger, log_of

_EXISTS = "SELECT EXISTS (SELECT FROM undodb.history WHERE handle = %s)"


def _driver(connection: Any) -> Any:
    """From the pool's proxy or asyncio's adapter."""
    return getattr(connection, "driver_connection", connection)


def _ledger(connection: Any) -> Ledger | None:
    found = getattr(getattr(_driver(connection), "_guard", None), "on_action", None)
    return found if isinstance(found, Ledger) else None


def _open_ledger(connection: Any) -> None:
    driver = _driver(connection)
    if not isinstance(driver, undodb.Connection | undodb.AsyncConnection):
        raise ArgumentError(
            "This engine's creator made a connection that undodb does not guard. "
            "Have it call undodb.connect or undodb.AsyncConnection.connect."
        )
    if _ledger(driver) is None:
        driver._guard.on_action = Ledger(driver.pgconn, driver._guard.on_action)


def _lend(connection: Connection) -> Ledger | None:
    if ledger := _ledger(connection.connection):
        ledger.borrower = log_of(connection)
    return ledger


def _take_back(connection: Any, _record: object) -> None:
    if ledger := _ledger(connection):
        ledger.borrower = None


@contextmanager
def _ending(connection: Any, *, commits: bool) -> Iterator[None]:
    ledger = _ledger(connection)
    # Postgres answers the COMMIT of an aborted transaction with a rollback, and no error.
    commits = commits and not (ledger and ledger.is_aborted)
    committed = False
    try:
        yield
        committed = commits
    finally:
        if ledger:
            ledger.end(committed=committed)


@contextmanager
def _executing(cursor: Any, context: Any) -> Iterator[None]:
    """Follow savepoints, and a COMMIT or ROLLBACK that is sent as text."""
    ledger = _lend(context.root_connection) if context else None
    if ledger is None or not (earlier := len(ledger.uncommitted)):
        yield
        return
    try:
        yield
    except BaseException:
        if not ledger.in_transaction:
            ledger.end(committed=False)
        raise
    has_ended = not ledger.in_transaction
    tags = [result.command_status for result in getattr(cursor, "_cursor", cursor)._results]
    if b"ROLLBACK" in tags:
        connection = context.root_connection.connection
        earlier = ledger.drop_rolled_back(earlier, partial(_exists, connection))
        if has_ended:
            connection.rollback()
    if has_ended:
        ledger.end(committed=True)
    elif b"COMMIT" in tags:  # and the next transaction has begun, as with AND CHAIN
        del ledger.uncommitted[:earlier]


def _exists(connection: Any, handle: str) -> bool:
    with closing(connection.cursor()) as cursor:
        cursor.execute(_EXISTS, [handle])
        return bool(cursor.fetchone()[0])


class Dialect(PGDialect_psycopg):
    driver = "undodb"
    supports_statement_cache = True

    @classmethod
    def get_async_dialect_cls(cls, url: URL) -> type["AsyncDialect"]:
        return AsyncDialect

    @classmethod
    def engine_created(cls, engine: Engine) -> None:
        if not event.contains(engine, "engine_connect", _lend):  # an async engine is announced twice
            event.listen(engine, "engine_connect", _lend)
            event.listen(engine, "checkin", _take_back)

    def connect(self, *args: Any, **kwargs: Any) -> Any:
        return undodb.connect(*args, **kwargs)

    def on_connect(self) -> Any:
        set_up = super().on_connect()

        def on_connect(connection: Any) -> None:
            _open_ledger(connection)
            set_up(connection)

        return on_connect

    def do_execute(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        with _executing(cursor, context):
            super().do_execute(cursor, statement, parameters, context)

    def do_executemany(self, cursor: Any, statement: str, parameters: Any, context: Any = None) -> None:
        with _executing(cursor, context):
            super().do_executemany(cursor, statement, parameters, context)

    def do_execute_no_params(self, cursor: Any, statement: str, context: Any = None) -> None:
        with _executing(cursor, context):
            super().do_execute_no_params(cursor, statement, context)

    def do_commit(self, dbapi_connection: Any) -> None:
        with _ending(dbapi_connection, commits=True):
            super().do_commit(dbapi_connection)

    def do_rollback(self, dbapi_connection: Any) -> None:
        with _ending(dbapi_connection, commits=False):
            super().do_rollback(dbapi_connection)

    def do_close(self, dbapi_connection: Any) -> None:
        with _ending(dbapi_connection, commits=False):
            super().do_close(dbapi_connection)

    def do_prepare_twophase(self, connection: Connection, *args: Any, **kwargs: Any) -> None:
        # SQLAlchemy 2.0 sends PREPARE TRANSACTION as text, which would count as the commit.
        ledger = _ledger(connection.connection)
        uncommitted = ledger.uncommitted if ledger else []
        set_aside = uncommitted.copy()
        uncommitted.clear()
        try:
            super().do_prepare_twophase(connection, *args, **kwargs)
        finally:
            uncommitted[:0] = set_aside

    def do_commit_twophase(self, connection: Connection, *args: Any, **kwargs: Any) -> None:
        with _ending(connection.connection, commits=True):
            super().do_commit_twophase(connection, *args, **kwargs)

    def do_rollback_twophase(self, connection: Connection, *args: Any, **kwargs: Any) -> None:
        with _ending(connection.connection, commits=False):
            super().do_rollback_twophase(connection, *args, **kwargs)


class AsyncDialect(Dialect, PGDialectAsync_psycopg):
    supports_statement_cache = True

    def connect(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("async_creator_fn", undodb.AsyncConnection.connect)
        return self.loaded_dbapi.connect(*args, **kwargs)
