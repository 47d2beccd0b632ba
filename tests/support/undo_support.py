"""The database that an undo test works in, and what those tests compare."""

from contextlib import contextmanager
from dataclasses import dataclass

import psycopg
import pytest
from psycopg import sql

from tests.support.harness import run, value
from tests.support.sessions import sessions
from undodb.admin.scripts import install_script
from undodb.admin.server import Server

_TABLES = """
    SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind = 'r' AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'undodb')
"""

# All that an undo switches off or drops on its way.
_SWITCHES = """
    SELECT concat_ws(' ', tgrelid::regclass, tgname, tgenabled) FROM pg_trigger WHERE tgname !~ '^RI_'
    UNION ALL
    SELECT concat_ws(' ', tgrelid::regclass, tgfoid::regproc, tgenabled) FROM pg_trigger WHERE tgname ~ '^RI_'
    UNION ALL
    SELECT concat_ws(' ', ev_class::regclass, rulename, ev_enabled) FROM pg_rewrite WHERE oid >= 16384
    UNION ALL
    SELECT concat_ws(' ', relname, relrowsecurity, relforcerowsecurity) FROM pg_class
    WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't'
    UNION ALL
    SELECT concat_ws(' ', attrelid::regclass, attname, attidentity) FROM pg_attribute WHERE attidentity <> ''
    UNION ALL
    SELECT concat_ws(' ', conrelid::regclass, CASE WHEN conparentid = 0 THEN conname END,
                     pg_get_constraintdef(oid), obj_description(oid, 'pg_constraint'))
    FROM pg_constraint WHERE contype = 'f' OR NOT convalidated
    UNION ALL
    SELECT proname FROM pg_proc WHERE proname ~ '^undodb_'
"""

_WIPE = """
    SET undodb.own_ddl = on;  -- or all that goes would be saved first
    DO $$
    DECLARE
      command text;
    BEGIN
      FOR command IN
        SELECT format('DROP SCHEMA %I CASCADE', nspname) FROM pg_namespace
        WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'undodb')
        UNION ALL
        SELECT format('DELETE FROM undodb.%I', tablename) FROM pg_tables
        WHERE schemaname = 'undodb' AND tablename <> 'scopes'
      LOOP
        EXECUTE command;
      END LOOP;
    END $$;
    CREATE SCHEMA public;
    GRANT ALL ON SCHEMA public TO PUBLIC
"""


@dataclass(frozen=True)
class Lab:
    """A database with undodb in it. `ann` and `bob` are plain roles of which the installer is a member."""

    server: Server
    database: str
    installer: str
    ann: str
    bob: str

    @property
    def dsn(self):
        return self.dsn_of(self.installer)

    @property
    def admin(self):
        return self.server.dsn(self.database)

    @property
    def version(self):
        return int(value(self.admin, "SHOW server_version_num")) // 10000

    def dsn_of(self, role):
        return psycopg.conninfo.make_conninfo(self.admin, user=role)

    def named(self, script):
        return script.replace("@ann", self.ann).replace("@bob", self.bob)

    def build(self, script, dsn=None):
        """Run a script, and track the tables that it made."""
        run(dsn or self.dsn, self.named(script))
        if self.installer != "postgres":  # who alone has event triggers
            run(self.dsn, install_script(define=False))
        return self.dsn

    def wipe(self):
        run(
            self.admin,
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database()"
            " AND pid <> pg_backend_pid() AND pid <> ALL (%s::int[]) AND backend_type = 'client backend'",
            [sessions.backends()],
        )
        run(self.admin, _WIPE)
        return self


def contents(conn):
    """Every table's rows as this connection sees them, in their exact text form."""
    query = sql.SQL("SELECT textin(record_out(t.*)) FROM ONLY {} t")
    return {
        ".".join(name): sorted(row for (row,) in conn.execute(query.format(sql.Identifier(*name))))
        for name in conn.execute(_TABLES).fetchall()
    }


def switches(conn):
    return sorted(line for (line,) in conn.execute(_SWITCHES))


def undo_on(conn, handle, on_conflict="fail"):
    return conn.execute("SELECT undodb.undo(%s, %s)", [handle, on_conflict]).fetchone()[0]


def act_on(conn, script):
    """Run a script as one action, and return its handle."""
    with conn.transaction():
        handle = conn.execute("SELECT undodb.begin_action()").fetchone()[0]
        conn.execute(script)
    return handle


@contextmanager
def refused(sqlstate, match=None):
    with pytest.raises(psycopg.Error, match=match) as caught:
        yield caught
    assert caught.value.sqlstate == sqlstate, caught.value
