"""Keeps the sessions of `run`, `rows`, `act` and the like, as an application's pool would.

A new backend spends ten times as long compiling undodb's functions as running them. A kept one is handed out
with its settings, role, locks and temporary tables reset. A test that needs a new backend calls `connect`.
"""

import os
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg

_MOST_KEPT = 8

# DISCARD ALL, but for the plans.
_RESET = """
    CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ALL; DEALLOCATE ALL; UNLISTEN *;
    DISCARD TEMP; DISCARD SEQUENCES; SELECT pg_catalog.pg_advisory_unlock_all()
"""
# What Postgres reads only at login.
_LOGIN = """
    SELECT ARRAY(SELECT s::pg_catalog.text FROM pg_catalog.pg_db_role_setting s)::pg_catalog.text, r.oid,
           rolsuper, rolcanlogin, datallowconn, pg_catalog.has_database_privilege(d.oid, 'CONNECT')
    FROM pg_catalog.pg_roles r, pg_catalog.pg_database d
    WHERE rolname = session_user AND datname = pg_catalog.current_database()
"""


@dataclass
class _Session:
    key: tuple
    conn: psycopg.Connection
    database: str
    login: tuple | None

    def is_as_new(self):
        with suppress(psycopg.Error):
            return self.conn.execute(_LOGIN).fetchone() == self.login
        return False


class _Sessions:
    def __init__(self):
        self._port = None
        self._idle = []
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._idle.clear)

    @contextmanager
    def kept_for(self, server):
        """Other servers get killed and restarted, so theirs are not kept."""
        self._port = server.port
        try:
            yield
        finally:
            self._port = None
            self.close()

    @contextmanager
    def borrow(self, dsn, *, autocommit=True):
        """Like `with psycopg.connect(...)`: the block's end commits, or rolls back after an error."""
        key = (dsn, [(name, os.environ[name]) for name in os.environ if name.startswith("PG")])
        session = self._take(key)
        if not session:
            conn = psycopg.connect(dsn, autocommit=True, prepare_threshold=None)
            if conn.info.port != self._port:
                with conn:
                    conn.autocommit = autocommit
                    yield conn
                return
            session = _Session(key, conn, conn.info.dbname, conn.execute(_LOGIN).fetchone())
        try:
            session.conn.autocommit = autocommit
            yield session.conn
            session.conn.commit()
        finally:
            self._give_back(session)

    def close(self, database=None):
        with self._lock:
            for session in [each for each in self._idle if database in (None, each.database)]:
                self._idle.remove(session)
                session.conn.close()

    def backends(self):
        with self._lock:
            return [session.conn.info.backend_pid for session in self._idle]

    def _take(self, key):
        with self._lock:
            session = next((each for each in reversed(self._idle) if each.key == key), None)
            if session:
                self._idle.remove(session)
        if session and not session.is_as_new():
            session.conn.close()
            return None
        return session

    def _give_back(self, session):
        try:
            session.conn.rollback()
            session.conn.autocommit = True
            session.conn.execute(_RESET)
        except psycopg.Error:
            session.conn.close()
            return
        with self._lock:
            self._idle.append(session)
            if len(self._idle) > _MOST_KEPT:
                self._idle.pop(0).conn.close()


sessions = _Sessions()
