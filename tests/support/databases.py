"""Creates and drops the databases of the shared server, which most tests do once or twice."""

import time

from psycopg import sql

from tests.support.harness import rows, run
from tests.support.sessions import sessions

_END_SESSIONS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"


def create_database(server, name, owner, template):
    _end_sessions(server, template)
    command = f"CREATE DATABASE {_quoted(name)} OWNER {_quoted(owner)} TEMPLATE {_quoted(template)}"
    with sessions.borrow(server.dsn()) as conn:
        if conn.info.server_version >= 150000:  # With fsync off, this takes a third of the default's time.
            command += " STRATEGY file_copy"
        conn.execute(command)


def drop_database(server, name):
    _end_sessions(server, name)
    # A failed test may have left one behind.
    for (gid,) in rows(server.dsn(), "SELECT gid FROM pg_prepared_xacts WHERE database = %s", [name]):
        run(server.dsn(name), sql.SQL("ROLLBACK PREPARED {}").format(gid))
        sessions.close(name)
    run(server.dsn(), f"DROP DATABASE IF EXISTS {_quoted(name)} WITH (FORCE)")


def _end_sessions(server, name):
    """Postgres would wait for them too, but in steps of 100 ms."""
    sessions.close(name)
    for _ in range(50):
        if not rows(server.dsn(), _END_SESSIONS, [name]):
            return
        time.sleep(0.002)


def _quoted(name):
    return sql.Identifier(name).as_string()
