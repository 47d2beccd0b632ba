"""One real Postgres per test process, and databases and roles that last for one test."""

import os
import secrets
from collections.abc import Callable, Iterator
from functools import partial

import psycopg
import pytest
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from pytest_postgresql.janitor import DatabaseJanitor

from tests.support.templates import Templates
from tests.support.undo_fixtures import _labs, either_lab, lab  # noqa: F401
from tests.support.wrapper import agent, either  # noqa: F401
from undodb.admin.binaries import find_binaries
from undodb.admin.server import HOST, SUPERUSER, Server

SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "max_prepared_transactions": "2",
    "wal_level": "logical",
}


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    """The server, of the version that UNDODB_TEST_POSTGRES names. No role needs a password."""
    version = os.environ.get("UNDODB_TEST_POSTGRES")
    with Server(find_binaries(int(version) if version else None), SETTINGS, trust=True) as running:
        yield running


@pytest.fixture
def new_role(server: Server) -> Iterator[Callable[..., str]]:
    """`new_role(prefix="role", options="LOGIN")` creates a role and returns its name."""
    names = []

    def create(prefix: str = "role", options: str = "LOGIN") -> str:
        name = f"{prefix}_{secrets.token_hex(4)}"
        with psycopg.connect(server.dsn(), autocommit=True) as conn:
            conn.execute(sql.SQL("CREATE ROLE {} {}").format(sql.Identifier(name), sql.SQL(options)))
        names.append(name)
        return name

    yield create
    for name in reversed(names):
        _drop_role(server, name)


@pytest.fixture
def new_database(server: Server, new_role: object) -> Iterator[Callable[..., str]]:
    """`new_database(owner=None, template=None)` creates a database and returns the superuser's DSN for it.

    `template` is a database's name or DSN; its sessions are ended, since Postgres copies only an idle one.
    Depending on `new_role` makes pytest drop the databases before the roles that own things in them.
    """
    names = []

    def create(owner: str | None = None, template: str | None = None) -> str:
        name = f"test_{secrets.token_hex(4)}"
        if template and ("=" in template or "://" in template):
            template = conninfo_to_dict(template)["dbname"]
        janitor = DatabaseJanitor(
            user=SUPERUSER, host=HOST, port=server.port, dbname=name, template_dbname=template
        )
        janitor.init()
        names.append(name)
        if owner:
            with janitor.cursor() as cursor:
                cursor.execute(
                    sql.SQL("ALTER DATABASE {} OWNER TO {}").format(
                        sql.Identifier(name), sql.Identifier(owner)
                    )
                )
        return server.dsn(name)

    yield create
    for name in reversed(names):
        _drop_database(server, name)


@pytest.fixture
def empty_dsn(new_database: Callable[..., str]) -> str:
    """The superuser's DSN for a new, empty database."""
    return new_database()


@pytest.fixture(scope="session")
def _templates(server: Server) -> Templates:
    return Templates(server)


@pytest.fixture
def installed(new_database: Callable[..., str], _templates: Templates) -> Callable[..., str]:
    """`installed(setup, exclude=())` returns a new database that ran `setup` and then installed undodb.

    With `by_owner`, the DSN is that of a plain role, which owns the database and did both.
    """
    return partial(_templates.installed, new_database)


def _drop_database(server: Server, name: str) -> None:
    with psycopg.connect(server.dsn(), autocommit=True) as conn:
        # FORCE ends sessions, but not a prepared transaction that a failed test left behind.
        for (gid,) in conn.execute("SELECT gid FROM pg_prepared_xacts WHERE database = %s", [name]):
            with psycopg.connect(server.dsn(name), autocommit=True) as inside:
                inside.execute(sql.SQL("ROLLBACK PREPARED {}").format(gid))
        conn.execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(sql.Identifier(name)))


def _drop_role(server: Server, name: str) -> None:
    with psycopg.connect(server.dsn(), autocommit=True) as conn:
        if conn.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [name]).fetchone():
            conn.execute(sql.SQL("DROP OWNED BY {0}; DROP ROLE {0}").format(sql.Identifier(name)))
