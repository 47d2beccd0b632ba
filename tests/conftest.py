"""One real Postgres per test process, and databases and roles that last for one test."""

import gc
import os
import secrets
import shutil
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path

import pytest
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict

from tests.support.databases import create_database, drop_database
from tests.support.harness import lacks, rows, run
from tests.support.recorders import RECORDER, server_environment, why_no_module
from tests.support.sessions import sessions
from tests.support.templates import Templates
from tests.support.undo_fixtures import _labs, either_lab, lab  # noqa: F401
from tests.support.wrapper import agent, either  # noqa: F401
from undodb.admin.binaries import find_binaries
from undodb.admin.server import SUPERUSER, Server
from undodb.tasks import tools

SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "max_prepared_transactions": "2",
    "wal_level": "logical",
}
# The backends are too short-lived to gain by returning memory, and they pay for faulting it in again.
_KEEP_FREED_MEMORY = ":".join(
    f"glibc.malloc.{name}={megabytes * 2**20}"
    for name, megabytes in {"trim_threshold": 256, "mmap_threshold": 32, "top_pad": 4}.items()
)


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """Spares the garbage collector the imported modules, which it would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _own_tools() -> Iterator[None]:
    """A tool that one test defines must be no namesake of a later test's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tools, "_defined", tools._defined.copy())
        patch.setattr(tools, "_places", {name: places.copy() for name, places in tools._places.items()})
        yield


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    """The server, of the version that UNDODB_TEST_POSTGRES names. No role needs a password."""
    version = os.environ.get("UNDODB_TEST_POSTGRES")
    binaries = find_binaries(int(version) if version else None)
    if RECORDER == "native" and (obstacle := why_no_module()):
        lacks(obstacle)
    running = Server(binaries, SETTINGS, trust=True, parent=_folder_in_memory())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLIBC_TUNABLES", _KEEP_FREED_MEMORY)
        for name, setting in server_environment().items():
            patch.setenv(name, setting)
        running.start()
    with running, sessions.kept_for(running):
        yield running


@pytest.fixture
def new_role(server: Server) -> Iterator[Callable[..., str]]:
    """`new_role(prefix="role", options="LOGIN")` creates a role and returns its name."""
    names = []

    def create(prefix: str = "role", options: str = "LOGIN") -> str:
        name = f"{prefix}_{secrets.token_hex(4)}"
        run(server.dsn(), sql.SQL("CREATE ROLE {} {}").format(sql.Identifier(name), sql.SQL(options)))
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
        create_database(server, name, owner or SUPERUSER, template or "template1")
        names.append(name)
        return server.dsn(name)

    yield create
    for name in reversed(names):
        drop_database(server, name)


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


@pytest.fixture
def installed_in_place(new_database: Callable[..., str], _templates: Templates) -> Callable[..., str]:
    """The same, slower. The tables are not copies, whose first writes take the recorder's long way."""
    return partial(_templates.installed_in_place, new_database)


def _drop_role(server: Server, name: str) -> None:
    if rows(server.dsn(), "SELECT 1 FROM pg_roles WHERE rolname = %s", [name]):
        run(server.dsn(), sql.SQL("DROP OWNED BY {0}; DROP ROLE {0}").format(sql.Identifier(name)))


def _folder_in_memory() -> Path | None:
    """Copying and dropping databases there takes half the time. A container's is often too small."""
    folder = Path("/dev/shm")
    return folder if os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > 4 * 2**30 else None
