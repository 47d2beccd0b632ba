"""Building the module, switching to it and back, and going on where it is missing."""

import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import undodb
from tests.admin.test_restore import private_installation
from tests.support.cli_harness import NAME, RENAME, SHOP, cli
from tests.support.harness import act, connect, rows, run, snapshot, undo, value
from tests.support.recorders import pg_config
from undodb.admin.server import Server, temporary_root

FUNCTIONS = """SELECT ARRAY(SELECT DISTINCT tgfoid::regproc::text FROM pg_trigger
                            WHERE tgrelid = %s::regclass ORDER BY 1)"""
NATIVE = ["undodb._record_natively", "undodb._record_truncate"]


def folder_of(option):
    return Path(subprocess.check_output([pg_config(), option], text=True).strip())


@pytest.fixture
def libraries():
    """A folder with all the libraries of the tests' Postgres except the module."""
    with tempfile.TemporaryDirectory(dir=temporary_root()) as name:
        Path(name).chmod(0o755)
        for path in folder_of("--pkglibdir").iterdir():
            if "undodb" not in path.name:
                Path(name, path.name).symlink_to(path)
        yield Path(name)


@pytest.fixture
def build_for(tmp_path, monkeypatch):
    """Sets a pg_config that gives these answers, and otherwise those of the real one."""

    def set_answers(**answers):
        answers = {"pkglibdir": tmp_path, "sharedir": tmp_path, **answers}
        cases = "".join(f"--{name.replace('_', '-')}) echo {answer};; " for name, answer in answers.items())
        script = tmp_path / "pg_config"
        script.write_text(f'#!/bin/sh\ncase $1 in {cases} *) exec {pg_config()} "$@";; esac\n')
        script.chmod(0o755)
        monkeypatch.setenv("PG_CONFIG", str(script))

    (tmp_path / "extension").mkdir()
    return set_answers


def status(dsn):
    return cli("status", "--json", "--dsn", dsn).json


def test_a_dump_is_restored_where_the_module_is_missing(recorded_by, server, libraries, build_for):
    source = recorded_by("native", SHOP)
    handle = act(source, RENAME)
    dump = subprocess.check_output([server.binaries / "pg_dump", source])
    settings = {"fsync": "off", "dynamic_library_path": str(libraries)}
    with Server(server.binaries, settings, trust=True) as lacking:
        dsn = lacking.dsn()
        subprocess.run([server.binaries / "psql", "-Xq", dsn], input=dump, capture_output=True, check=True)
        run(dsn, "DELETE FROM events")
        assert status(dsn)["tracked"] == []
        assert "The SQL recorder takes over" in cli("install", "--dsn", dsn).err
        assert (status(dsn)["recorder"], len(status(dsn)["tracked"])) == ("sql", 4)
        undo(dsn, handle)
        assert value(dsn, NAME) == "Coffee mug"
        assert "undodb extension --native" in cli("policy", "recorder", "native", "--dsn", dsn).failure()

        build_for(pkglibdir=libraries)
        module = Path(cli("extension", "--native", "--json").json["files"][0])
        assert module.parent == libraries
        assert cli("policy", "recorder", "native", "--dsn", dsn).text == "recorder is now native\n"
        assert "Recorder: native." in cli("status", "--dsn", dsn).text
        undo(dsn, act(dsn, RENAME))

        module.unlink()  # As after a failover to a standby that was forgotten.
        assert "does not load" in status(dsn)["warnings"][0]
        assert "does not load" in cli("install", "--dsn", dsn).err
        with connect(dsn) as conn:
            conn.execute(RENAME)
        assert rows(dsn, "SELECT extname FROM pg_extension") == [("plpgsql",)]


@pytest.mark.any_postgres
@pytest.mark.usefixtures("recorded_by")
def test_what_the_build_lacks_is_named(build_for, monkeypatch, tmp_path):
    monkeypatch.setenv("PG_CONFIG", str(tmp_path / "absent"))
    assert "could not be run" in cli("extension", "--native").failure()
    build_for(includedir_server=tmp_path)
    assert "server headers are missing" in cli("extension", "--native").failure()
    build_for()
    monkeypatch.setenv("CC", "no-such-cc")
    assert "No C compiler was found" in cli("extension", "--native").failure()


@pytest.mark.parametrize("by_owner", [False, True], ids=["superuser", "owner"])
def test_a_live_database_is_switched_over_and_back_and_misses_nothing(recorded_by, by_owner):
    dsn, ended = recorded_by("sql", SHOP, by_owner=by_owner), threading.Event()
    before = snapshot(dsn)

    def serve():
        done = 0
        with connect(dsn) as conn:
            while not ended.wait(0.01):
                conn.execute(
                    "TABLE products; UPDATE products SET price = price + 1; INSERT INTO events VALUES (3)"
                )
                done += 1
        return done

    with ThreadPoolExecutor() as pool:
        application = pool.submit(serve)
        try:
            for recorder in ("native", "sql", "native"):
                assert recorder in cli("policy", "recorder", recorder, "--dsn", dsn).text
                assert (value(dsn, FUNCTIONS, ["products"]) == NATIVE) == (recorder == "native")
                assert status(dsn)["recorder"] == recorder
            assert not [
                warning
                for warning in cli("install", "--json", "--dsn", dsn).json["warnings"]
                if "recorder" in warning
            ]
        finally:
            ended.set()
    assert rows(dsn, "SELECT count(*), min(rows) FROM undodb.history") == [(application.result(), 3)]
    run(dsn, "SELECT undodb.undo_since(session_user::text, '-infinity')")
    assert snapshot(dsn) == before


def test_a_switch_that_was_cut_short_is_reported(recorded_by):
    dsn = recorded_by("sql", SHOP)
    run(dsn, "SELECT undodb._choose_recorder('native')")
    assert "4 of the tables still have the other recorder. Run: undodb install" in status(dsn)["warnings"]


def test_a_table_that_becomes_a_partition_changes_its_triggers(recorded_by):
    dsn = recorded_by("native", "CREATE TABLE p (n int) PARTITION BY LIST (n); CREATE TABLE t (n int)")
    run(dsn, "ALTER TABLE p ATTACH PARTITION t DEFAULT; INSERT INTO t VALUES (1)")
    handle = act(dsn, "UPDATE p SET n = 2; INSERT INTO t VALUES (3)")
    assert undo(dsn, handle)["rows"] == 2
    assert rows(dsn, "TABLE p") == [(1,)]


def test_the_extension_is_guarded_as_undodbs_other_objects_are(recorded_by, agent):
    dsn = recorded_by("native", SHOP)
    for client in (connect(dsn), agent(dsn)):
        with client, pytest.raises(undodb.Refused):
            client.execute("DROP EXTENSION undodb_native CASCADE")


@pytest.mark.usefixtures("recorded_by")
def test_dropping_the_extension_undodb_takes_the_c_recorder_with_it(server):
    with tempfile.TemporaryDirectory(dir=temporary_root()) as root:
        programs = private_installation(server.binaries, Path(root))
        with Server(programs, {"fsync": "off"}, trust=True) as own, connect(own.dsn()) as conn:
            conn.execute("CREATE TABLE t (id int); CREATE EXTENSION undodb")
            conn.execute("SELECT undodb.set_policy('recorder', 'native')")
            conn.execute("INSERT INTO t VALUES (1); DROP EXTENSION undodb CASCADE")
            conn.execute("DELETE FROM t")
            assert conn.execute("SELECT extname FROM pg_extension").fetchall() == [("plpgsql",)]
