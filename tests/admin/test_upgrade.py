"""A database that the released version made is upgraded in place, in either form, beside its application."""

import gzip
import tempfile
import threading
from pathlib import Path

import pytest

import undodb
from benchmarks.upgrade import released_install
from tests.admin.test_restore import private_installation
from tests.conftest import SETTINGS
from tests.released.history import FOLDER
from tests.support.cli_harness import cli
from tests.support.clients import catalog
from tests.support.harness import act, connect, rows, run, snapshot, undo, value
from undodb.admin.install import install
from undodb.admin.server import Server, temporary_root

SHOP = """
    CREATE TABLE item (id int PRIMARY KEY, price int); INSERT INTO item VALUES (1, 10), (2, 20);
    CREATE TABLE note (body text); INSERT INTO note VALUES ('keep')
"""
LISTED = "SELECT handle, actor, tier, rows, undoes, undone_by FROM undodb.history"


@pytest.fixture(scope="module")
def cluster(server):
    with tempfile.TemporaryDirectory(dir=temporary_root()) as root:
        programs = private_installation(server.binaries, Path(root))
        [control] = Path(root).rglob("undodb.control")
        script = control.with_name("undodb--0.1.0.sql")
        script.write_bytes(gzip.decompress((FOLDER / "undodb--0.1.0.sql.gz").read_bytes()))
        script.chmod(0o644)
        with Server(programs, SETTINGS, trust=True) as running:
            yield running


def test_alter_extension_updates_it_and_its_old_handles_work(cluster):
    for name in ("old", "fresh"):
        run(cluster.dsn(), f'CREATE DATABASE "{name}"')
    dsn, fresh = cluster.dsn("old"), cluster.dsn("fresh")
    run(fresh, f"{SHOP}; CREATE EXTENSION undodb")
    run(dsn, f"{SHOP}; CREATE EXTENSION undodb VERSION '0.1.0'")
    start = snapshot(dsn)
    redone = undo(dsn, undo(dsn, act(dsn, "UPDATE item SET price = 0"))["handle"])["handle"]
    dropped = act(dsn, "DROP TABLE note")
    listed = rows(dsn, LISTED)
    with connect(dsn) as conn, pytest.raises(undodb.NotInstalled, match="ALTER EXTENSION undodb UPDATE"):
        install(conn)

    run(dsn, "ALTER EXTENSION undodb UPDATE")
    assert rows(dsn, LISTED) == listed
    assert [undo(dsn, handle)["status"] for handle in (dropped, redone)] == ["undone", "undone"]
    assert snapshot(dsn) == start
    assert catalog(dsn) == catalog(fresh)
    dumped = "SELECT ARRAY(SELECT unnest(extconfig)::regclass::text FROM pg_extension ORDER BY 1)"
    assert value(dsn, dumped) == value(fresh, dumped)


def test_no_write_fails_or_goes_unrecorded_during_an_upgrade(empty_dsn):
    run(empty_dsn, SHOP)
    run(empty_dsn, released_install())
    done, made = threading.Event(), []

    def write(key):
        with connect(empty_dsn) as conn:
            is_last = False
            while not is_last:
                is_last = done.wait(0.01)
                conn.execute("UPDATE item SET price = price + 1 WHERE id = %s", [key])
        made.append(key)

    writers = [threading.Thread(target=write, args=[key]) for key in (1, 2)]
    for writer in writers:
        writer.start()
    try:
        said = cli("install", "--dsn", empty_dsn).text
    finally:
        done.set()
        for writer in writers:
            writer.join()
    assert said.startswith("Upgraded to undodb")
    assert sorted(made) == [1, 2]
    assert value(empty_dsn, "SELECT undodb.undo_since('postgres', '-infinity') ->> 'status'") == "undone"
    assert rows(empty_dsn, "SELECT price FROM item ORDER BY id") == [(10,), (20,)]
    assert cli("install", "--dsn", empty_dsn).text.startswith("Installed undodb")
