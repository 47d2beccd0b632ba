"""Finding Postgres, and the throwaway server: real processes, really killed."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

from undodb.admin import binaries
from undodb.admin import server as server_module
from undodb.admin.binaries import ServerError, ensure_binaries, find_binaries
from undodb.admin.server import Server

pytestmark = pytest.mark.any_postgres

OWNER = """
import sys, time
from pathlib import Path
from undodb.admin.server import Server

Server(Path(sys.argv[1])).start()
print("ready", flush=True)
if sys.argv[2:] != ["exit"]:
    time.sleep(120)
"""


def value(dsn, query):
    with psycopg.connect(dsn) as conn:
        return conn.execute(query).fetchone()[0]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def processes_in(folder):
    """The command lines that mention a folder."""
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "args="], text=True)
    return [line for line in listing.splitlines() if str(folder) in line]


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def fake_postgres(folder, version):
    script(folder / "initdb", "")
    script(folder / "postgres", f"echo 'postgres (PostgreSQL) {version}.1'")
    return folder


@pytest.fixture
def folder():
    """Unlike `tmp_path`, a folder that the user who runs Postgres for root can enter."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name).resolve()


@pytest.fixture
def machine(folder, monkeypatch):
    """A machine with no Postgres and no package manager. Its PATH is `bin`, and its cache `undodb`."""
    monkeypatch.delenv("UNDODB_PG_BIN", raising=False)
    monkeypatch.setenv("PATH", str(folder / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    monkeypatch.setattr(binaries, "SYSTEM_CACHE", folder / "undodb")
    monkeypatch.setattr(binaries, "_LAYOUTS", ())
    return folder


def test_path_comes_before_the_cache_unless_its_version_is_wrong(machine):
    on_path = fake_postgres(machine / "bin", 15)
    cached = fake_postgres(machine / "undodb/postgres-17/bin", 17)
    assert find_binaries() == on_path
    assert find_binaries(17) == cached


def test_an_unsupported_version_is_neither_found_nor_accepted(machine):
    fake_postgres(machine / "bin", 13)
    with pytest.raises(ServerError, match=r"not found.*UNDODB_PG_BIN"):
        find_binaries()
    with pytest.raises(ServerError, match="Choose 14 to 18"):
        ensure_binaries(13)


def test_a_chosen_folder_is_never_passed_over(machine, monkeypatch):
    fake_postgres(machine / "bin", 15)
    chosen = fake_postgres(machine / "chosen", 16)
    monkeypatch.setenv("UNDODB_PG_BIN", str(chosen))
    assert find_binaries() == chosen
    with pytest.raises(ServerError, match="holds no usable Postgres 15"):
        ensure_binaries(15)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs Postgres as another user")
def test_root_passes_over_a_folder_that_only_root_can_enter(machine):
    fake_postgres(machine / "bin", 15).chmod(0o700)
    cached = fake_postgres(machine / "undodb/postgres-15/bin", 15)
    assert find_binaries() == cached


def test_an_install_is_announced_first_and_happens_once(machine):
    package = fake_postgres(machine / "package/bin", 16).parent
    (machine / "undodb").mkdir()
    prefix = machine / "undodb/postgres-16"
    script(machine / "bin/micromamba", f"{shutil.which('cp', path=os.defpath)} -R {package} {prefix}")
    announced = []
    for _ in range(2):
        assert ensure_binaries(16, lambda _: announced.append(prefix.exists())) == prefix / "bin"
    assert announced == [False]


def test_a_failed_install_is_one_line_with_the_next_step(machine):
    script(machine / "bin/micromamba", "echo solving >&2; echo no network >&2; exit 1")
    with pytest.raises(ServerError, match=r"\A.*micromamba failed: no network.*UNDODB_PG_BIN.*\Z"):
        ensure_binaries()


def test_a_server_is_private_and_leaves_nothing(server):
    with Server(server.binaries, {"work_mem": "7MB"}) as own:
        directory = own.directory
        assert value(own.dsn(), "SHOW work_mem") == "7MB"
        assert value(own.dsn(), "SHOW server_encoding") == "UTF8"
        assert value(own.dsn(), "SHOW listen_addresses") == "127.0.0.1"
        assert value(own.dsn(), "SHOW unix_socket_directories") == ""
        assert directory.stat().st_mode & 0o077 == 0
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(own.dsn(), password="wrong")
    assert not directory.exists()
    assert processes_in(directory) == []


@pytest.mark.parametrize("end", [Server.stop, Server.kill])
def test_a_restart_keeps_what_was_committed(server, end):
    with Server(server.binaries) as own:
        dsn = own.dsn()
        conn = psycopg.connect(dsn)
        conn.execute("CREATE TABLE t AS SELECT 1 AS n")
        conn.commit()
        conn.execute("INSERT INTO t VALUES (2)")
        end(own)
        with pytest.raises(psycopg.OperationalError):
            conn.commit()
        conn.close()
        own.start()
        assert value(dsn, "SELECT array_agg(n) FROM t") == [1]


def test_a_port_that_was_taken_meanwhile_is_given_up(server, monkeypatch):
    ports = iter([server.port, server_module.free_port()])
    monkeypatch.setattr(server_module, "free_port", lambda: next(ports))
    with Server(server.binaries) as own:
        assert own.port != server.port


def test_a_failed_start_says_why_and_leaves_nothing(server, folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with pytest.raises(ServerError, match=r'\A.*unrecognized configuration parameter "nonsense".*\Z'):
        Server(server.binaries, {"nonsense": "1"}).start()
    with pytest.raises(ServerError, match=r"Cannot run .*initdb"):
        Server(folder / "missing").start()
    assert list(folder.iterdir()) == []


def start_owner(server, folder, *arguments):
    """Run a program that starts a server in `folder` and never closes it."""
    return subprocess.Popen(
        [sys.executable, "-c", OWNER, server.binaries, *arguments],
        env={**os.environ, "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        text=True,
        # A suite that runs in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    )


def test_exit_removes_a_server_that_was_never_closed(server, folder):
    with start_owner(server, folder, "exit") as owner:
        assert owner.stdout.read() == "ready\n"
    assert list(folder.iterdir()) == []
    assert processes_in(folder) == []


@pytest.mark.parametrize("moment", ["initializing", "running"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name)
def test_a_signal_leaves_nothing(server, folder, number, moment):
    with start_owner(server, folder) as owner:
        if moment == "running":
            assert owner.stdout.readline() == "ready\n"
        else:
            wait_until(lambda: any(folder.glob("*/data/global/pg_control")))
        owner.send_signal(number)
        assert owner.wait(60) == -number
    if number == signal.SIGKILL:  # The owner had no say, so its watchdog cleans up a moment later.
        wait_until(lambda: not processes_in(folder))
    assert list(folder.iterdir()) == []
    assert processes_in(folder) == []


def test_fixtures_give_an_owner_a_copy_of_a_template(new_database, new_role, empty_dsn):
    with psycopg.connect(empty_dsn) as conn:
        conn.execute("CREATE TABLE t AS SELECT 7 AS n")
    owner = new_role("owner")
    dsn = new_database(owner=owner, template=empty_dsn)
    assert value(dsn, "SELECT n FROM t") == 7
    assert value(dsn, "SELECT datdba::regrole FROM pg_database WHERE datname = current_database()") == owner
