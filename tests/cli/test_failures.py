"""Finding the database, failing in one line, and keeping users' text from driving the terminal."""

import json
import os
import signal
import socket
import subprocess
import sys

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support.cli_harness import NAME, RENAME, SHOP, cli, finish, on_terminal, plain, spawn, wait_until
from tests.support.harness import act, rows, run, value

pytestmark = pytest.mark.any_postgres

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x1b[2J\x9b31m\u202eevil\u2066\x7f\x08"
WAITERS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP, exclude=("events",))
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


def test_the_order_in_which_a_database_is_found(server, dsn, monkeypatch):
    for name, setting in {
        "PGHOST": "host",
        "PGPORT": "port",
        "PGUSER": "user",
        "PGDATABASE": "dbname",
    }.items():
        monkeypatch.setenv(name, conninfo_to_dict(dsn)[setting])
    monkeypatch.setenv("UNDODB_DSN", server.dsn("second"))
    monkeypatch.setenv("DATABASE_URL", server.dsn("third").replace("postgresql:", "postgresql+asyncpg:"))

    assert '"first" does not exist. Check --dsn' in cli("status", "--dsn", server.dsn("first")).failure()
    assert '"second" does not exist. Check UNDODB_DSN' in cli("status").failure()
    monkeypatch.setenv("UNDODB_DSN", "")
    assert '"third" does not exist. Check DATABASE_URL' in cli("status").failure()
    monkeypatch.delenv("DATABASE_URL")
    assert conninfo_to_dict(dsn)["dbname"] in cli("status").text
    assert "--dsn is empty" in cli("status", "--dsn", "").failure()


@pytest.mark.parametrize("command", [["status"], ["exec", "SELECT 1"]], ids=["plain", "wrapper"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("postgresql://me:hunter2@{address}/shop", "Connection refused"),
        ("postgresql://me:hunter2%zz@{address}/shop", "not a valid connection string"),
        ("postgresql://me:my@hunter2@{address}/shop", "percent-encoded"),
        ("postgresql://me:hunter2/x@{address}/shop", "percent-encoded"),
        ("mysql://me:hunter2@{address}/shop", "not a valid connection string"),
        ("password=my hunter2", "not a valid connection string"),
    ],
)
def test_a_wrong_dsn_never_shows_its_password(command, template, expected):
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*nobody_listens.getsockname())
        line = cli(*command, "--dsn", template.format(address=address)).failure()
    assert expected in line
    assert "hunter2" not in line


def test_a_misplaced_dsn_never_shows_its_password(server):
    url = server.dsn().replace("postgres@", "postgres:hunter2@")
    assert "after the command's name" in cli("--dsn", url, "status").failure(2)
    for args in [("status", url), (url,), ("status", make_conninfo(url))]:
        line = cli(*args).failure(2)
        assert "***" in line
        assert "hunter2" not in line


@pytest.mark.parametrize(
    "args",
    ["status", "history", "undo abc", "pending", "track t", "agent add bot", "exec SELECT", "preview SELECT"],
)
def test_a_missing_install(server, args):
    outcome = cli(*args.split(), "--json", "--dsn", server.dsn("template1"))
    assert outcome.failure().endswith("Run: undodb install")
    assert outcome.out == ""


def test_a_newer_install(dsn):
    run(dsn, "CREATE OR REPLACE FUNCTION undodb._format_version() RETURNS int LANGUAGE sql AS 'SELECT 999'")
    assert "Upgrade the package" in cli("history").failure()


def test_a_sessions_own_formats_do_not_matter(dsn):
    handle = act(dsn, "UPDATE products SET name = 'Müg 杯' WHERE id = 7")
    odd = make_conninfo(
        dsn, options="-c DateStyle=German -c TimeZone=Asia/Kathmandu", client_encoding="LATIN1"
    )
    assert "Müg 杯" in cli("show", handle, "--dsn", odd).text
    assert cli("exec", RENAME, "--json", "--dsn", odd).json["undo_until"]
    ascii_only = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert r"M\xfcg \u676f" in finish(spawn("show", handle, env=ascii_only)).text


def test_a_lock_time_out(dsn):
    handle = act(dsn, RENAME)
    assert cli("policy", "lock_wait", "50 ms").text
    impatient = make_conninfo(dsn, options="-c lock_timeout=50ms")
    with psycopg.connect(dsn) as holder:
        holder.execute("LOCK products")
        for args in [("untrack", "products"), ("exec", "DELETE FROM products"), ("undo", handle)]:
            assert "Try again when" in cli(*args, "--dsn", impatient).failure()


def test_ctrl_c_cancels_the_statement(dsn):
    with psycopg.connect(dsn) as holder:
        holder.execute("SELECT FROM products FOR UPDATE")
        process = spawn("exec", RENAME)
        wait_until(lambda: rows(dsn, WAITERS))
        process.send_signal(signal.SIGINT)
        assert "Interrupted" in finish(process).failure(130)
        assert rows(dsn, WAITERS) == []
    assert value(dsn, NAME) == "Coffee mug"


def test_a_lost_connection(dsn):
    with psycopg.connect(dsn) as holder:
        holder.execute("LOCK products")
        process = spawn("untrack", "products")
        wait_until(lambda: rows(dsn, WAITERS))
        run(dsn, f"SELECT pg_terminate_backend(pid) FROM ({WAITERS}) waiters")
        assert "connection was lost" in finish(process).failure()


@pytest.mark.parametrize("args", [["status"], ["install", "--print"]], ids=["buffered", "long"])
def test_a_closed_pipe(dsn, args):
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn(*args, stdout=writer)
    os.close(writer)
    assert "output was closed" in finish(process).failure()


def assert_inert(text):
    assert text.replace("\n", "").isprintable()
    assert "[bold red]x[/] :smile:" in text
    assert r"\u202eevil" in text


def test_users_text_stays_text(dsn):
    handle = cli("exec", f"UPDATE products SET name = '{HOSTILE}'", "--actor", HOSTILE, "--json").json[
        "handle"
    ]
    held = cli("exec", f"DELETE FROM events WHERE note <> '{HOSTILE}'", "--actor", HOSTILE)
    assert held.failure(4)
    assert_inert(held.out)
    for args in [
        ["history"],
        ["show", handle],
        ["pending"],
        ["exec", NAME],
        ["preview", "DELETE FROM products"],
    ]:
        assert_inert(cli(*args).text)
        as_json = cli(*args, "--json").text
        assert as_json.isascii()
        assert json.dumps(HOSTILE)[1:-1] in as_json
    assert_inert(cli("exec", "SELECT name::int FROM products").failure())
    assert_inert(cli(HOSTILE).failure(2).replace("\\\\", "\\"))

    screen = on_terminal("pending").text
    assert "\x1b[2J" not in screen
    assert_inert(plain(screen))


def test_starting_loads_nothing_that_few_commands_need():
    check = "import sys, undodb.cli; print(sorted({'sqlglot', 'undodb.admin.server'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "[]\n"
