"""Snapshot, write, undo, compare: the steps that most tests share."""

import os

import psycopg
import pytest
from psycopg import sql
from psycopg.conninfo import make_conninfo

from tests.support.recorders import RECORDER
from tests.support.sessions import sessions
from undodb.admin.install import install, switch_recorder

_TABLES = """
    SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind = 'r' AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'undodb')
"""


def lacks(what):
    """Skip for want of a program. In CI, which installs them all, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def connect(dsn, **options):
    """A plain psycopg connection in autocommit."""
    return psycopg.connect(dsn, autocommit=True, **options)


def as_role(dsn, role):
    return make_conninfo(dsn, user=role)


def rows(dsn, query, params=None):
    with sessions.borrow(dsn) as conn:
        cursor = conn.execute(query, params)
        return cursor.fetchall() if cursor.description else None


def value(dsn, query, params=None):
    [(only,)] = rows(dsn, query, params)
    return only


def run(dsn, script, params=None):
    rows(dsn, script, params)


def prepare(dsn, setup, **options):
    """Run `setup`, install undodb, and return the DSN."""
    with connect(dsn) as conn:
        conn.execute(setup)
    with connect(dsn) as conn:
        install(conn, **options)
        if RECORDER == "native":
            switch_recorder(conn, RECORDER)
    return dsn


def act(dsn, script, actor=None):
    """Run a script as one transaction of a plain client, and return its handle."""
    with sessions.borrow(dsn, autocommit=False) as conn:
        if actor:
            conn.execute("SELECT undodb.begin_action(%s)", [actor])
        conn.execute(script)
        return conn.execute("SELECT undodb.current_handle()").fetchone()[0]


def undo(dsn, handle, on_conflict="fail"):
    return value(dsn, "SELECT undodb.undo(%s, %s)", [handle, on_conflict])


def snapshot(dsn):
    """Every table's rows, in their exact text form."""
    query = sql.SQL("SELECT textin(record_out(t.*)) FROM ONLY {} t")
    with sessions.borrow(dsn) as conn:
        return {
            ".".join(name): sorted(row for (row,) in conn.execute(query.format(sql.Identifier(*name))))
            for name in conn.execute(_TABLES).fetchall()
        }
