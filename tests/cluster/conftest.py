"""A coordinator and two workers. No registry has Citus, so these tests run only with `./dev test --citus`."""

import os
import secrets

import pytest

from benchmarks.citus import running, why_no_citus
from tests.cluster.support import SHOP, wipe, wipeable
from tests.support.harness import prepare, run
from tests.support.sessions import sessions
from undodb.admin.binaries import find_binaries


@pytest.fixture(scope="session")
def cluster():
    if not os.environ.get("UNDODB_TEST_CITUS"):
        pytest.skip("it needs a Citus cluster; run ./dev test --citus on a Postgres that has the extension")
    version = os.environ.get("UNDODB_TEST_POSTGRES")
    binaries = find_binaries(int(version) if version else None)
    if reason := why_no_citus(binaries):
        pytest.skip(reason)
    settings = {"fsync": "off", "citus.shard_count": "4", "citus.recover_2pc_interval": "-1"}
    with running(binaries, settings) as started, sessions.kept_for(started.coordinator):
        yield started


@pytest.fixture(scope="session")
def shared(cluster):
    dsn = prepare(wipeable(cluster, "shared"), "")
    run(dsn, "CREATE ROLE app LOGIN; CREATE ROLE keeper")
    return dsn


@pytest.fixture
def empty(shared):
    """A database with undodb and no tables. `app` can log in, and `keeper` cannot."""
    return wipe(shared)


@pytest.fixture
def shop(empty):
    """The same, with a reference table, two distributed tables and a plain one, and no history."""
    for statement in SHOP:
        run(empty, statement)
    return wipe(empty, tables=False)


@pytest.fixture
def own_database(cluster):
    """`own_database(workers=2)` makes a database without undodb, for a test that changes the cluster."""
    name = f"test_{secrets.token_hex(4)}"
    yield lambda workers=2: cluster.create_database(name, workers)
    for node in cluster.nodes:
        node.start()
    cluster.drop_database(name)
