"""undodb and its peers, each set up on pgbench's tables as its own documentation says."""

import importlib
from collections.abc import Callable
from functools import partial

import psycopg

from benchmarks.lab import Connection, Lab, ask
from undodb.admin.install import install, switch_recorder

UNTRACKED, UNDODB, TABLE_LOG, AUDIT = "untracked", "undodb", "table_log", "postgresql-audit"
PEERS = (TABLE_LOG, AUDIT)
EXEMPT = "undodb, exempt role"
NATIVE, NATIVE_EXEMPT = "undodb, native", "undodb, native, exempt role"

_TABLES = ["pgbench_accounts", "pgbench_branches", "pgbench_history", "pgbench_tellers"]


class Absent(Exception):
    """A recorder is not installed. The message says how to get it."""


def _add_undodb(conn: Connection, *, native: bool = False, exempt: bool = False) -> None:
    install(conn)
    if native:
        try:
            switch_recorder(conn, "native")
        except psycopg.errors.ObjectNotInPrerequisiteState as error:
            raise Absent("Run `undodb extension --native`, with PG_CONFIG naming this Postgres.") from error
    if exempt:
        conn.execute("SELECT undodb.exempt(session_user)")


def _add_table_log(conn: Connection) -> None:
    if not ask(conn, "SELECT count(*) FROM pg_available_extensions WHERE name = 'table_log'"):
        major = conn.info.server_version // 10000
        raise Absent(f"Use Debian's Postgres, and run `apt-get install postgresql-{major}-tablelog`.")
    conn.execute("CREATE EXTENSION table_log")
    # Level 5 logs who made each change, as undodb does.
    conn.execute("SELECT table_log_init(5, name) FROM unnest(%s::text[]) name", [_TABLES])


def _add_audit(conn: Connection) -> None:
    try:
        audit, sqlalchemy, orm = map(
            importlib.import_module, ("postgresql_audit", "sqlalchemy", "sqlalchemy.orm")
        )
    except ImportError as error:
        raise Absent("Run `.venv/bin/pip install postgresql-audit`.") from error
    base = orm.declarative_base()
    manager = audit.VersioningManager()
    manager.init(base)
    connect = partial(psycopg.connect, conn.info.dsn, password=conn.info.password)
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=connect)
    base.metadata.create_all(engine)
    engine.dispose()
    manager.remove_listeners()
    conn.execute("SELECT audit_table(name::regclass) FROM unnest(%s::text[]) name", [_TABLES])


_SET_UP: dict[str, Callable[[Connection], object]] = {
    UNTRACKED: lambda _: None,
    UNDODB: _add_undodb,
    EXEMPT: partial(_add_undodb, exempt=True),
    NATIVE: partial(_add_undodb, native=True),
    NATIVE_EXEMPT: partial(_add_undodb, native=True, exempt=True),
    TABLE_LOG: _add_table_log,
    AUDIT: _add_audit,
}


def databases(lab: Lab, scale: int, *names: str) -> dict[str, str]:
    """Return the DSN of a new pgbench database for each recorder that is there."""
    found = {}
    for name in names:
        dsn = lab.database(scale)
        try:
            _SET_UP[name](lab.connect(dsn))
        except Absent as advice:
            lab.note(f"{name} is not installed, so it was not measured. {advice}")
        else:
            found[name] = dsn
    return found


def stored_bytes(conn: Connection) -> int:
    """The size of every table but the one that the bulk benchmarks write, with indexes and TOAST."""
    query = """SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables
               WHERE relname <> 'pgbench_accounts'"""
    return int(ask(conn, query))
