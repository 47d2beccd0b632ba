"""Two installed databases that the undo tests share, since emptying one is faster than installing."""

import secrets
from contextlib import contextmanager

import pytest

from tests.support.databases import drop_database
from tests.support.harness import connect, prepare, run
from tests.support.undo_support import Lab


@contextmanager
def _installed(server, *, superuser):
    tag = secrets.token_hex(4)
    owner, ann, bob = (f"{name}_{tag}" for name in ("owner", "ann", "bob"))
    lab = Lab(server, f"undo_{tag}", "postgres" if superuser else owner, ann, bob)
    with connect(server.dsn()) as conn:
        conn.execute(f"CREATE ROLE {ann} LOGIN; CREATE ROLE {bob} LOGIN")
        conn.execute(f"CREATE ROLE {owner} LOGIN IN ROLE {ann}, {bob}")
        conn.execute(f"CREATE DATABASE {lab.database} OWNER {owner}")
    prepare(lab.dsn, "")
    yield lab
    drop_database(server, lab.database)
    run(server.dsn(), f"DROP ROLE {owner}, {ann}, {bob}")


@pytest.fixture(scope="session")
def _labs(server):
    with _installed(server, superuser=True) as first, _installed(server, superuser=False) as second:
        yield {"superuser": first, "owner": second}


@pytest.fixture
def lab(_labs):
    """An empty database in which a superuser installed undodb."""
    return _labs["superuser"].wipe()


@pytest.fixture(params=["superuser", "owner"])
def either_lab(_labs, request):
    """The same, and again with an installer who only owns the database."""
    return _labs[request.param].wipe()
