"""`undodb proxy` and `undodb run`, as a person types them."""

import json
import re
import shlex
import signal
import sys

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.proxy.conftest import HELD
from tests.support.cli_harness import cli, finish, on_terminal, plain, spawn, wait_until
from tests.support.harness import connect, rows, snapshot, value
from tests.support.paths import ROOT
from undodb.cli import child
from undodb.drivers.proxy.upstream import Upstream

pytestmark = pytest.mark.any_postgres

SHOP = (ROOT / "examples/shop.sql").read_text(encoding="utf-8")
PAGE = (ROOT / "docs/proxy.md").read_text(encoding="utf-8")
RENAME = "UPDATE products SET name = 'Mug' WHERE id = 1"


@pytest.fixture
def psql(server):
    """`psql(*statements)` is a command that finds its database in the environment."""
    start = [str(server.binaries / "psql"), "-X", "-v", "ON_ERROR_STOP=1"]
    return lambda *statements: [*start, *(part for each in statements for part in ("-c", each))]


def test_proxy_prints_its_dsn_and_stops_on_a_signal(dsn, monkeypatch):
    monkeypatch.setenv("UNDODB_PROXY_PASSWORD", "p@ss/wörd\r\n")
    process = spawn("proxy", "--host", "127.0.0.1", "--port", "0", "--json", "--actor", "tool", "--dsn", dsn)
    try:
        url = json.loads(process.stdout.readline())["dsn"]
        given = conninfo_to_dict(url)
        assert (given["host"], given["password"]) == ("127.0.0.1", "p@ss/wörd")
        with connect(url) as conn:
            conn.execute(RENAME)
        taken = cli("proxy", "--host", "127.0.0.1", "--port", given["port"], "--dsn", dsn)
        assert "Cannot listen" in taken.failure()
    finally:
        process.terminate()
    assert (finish(process).text, value(dsn, "SELECT actor FROM undodb.history")) == ("", "tool")


def test_neither_starts_without_undodb(empty_dsn):
    for command in (["proxy", "--host", "127.0.0.1", "--port", "0"], ["run"]):
        outcome = cli(*command, "--dsn", empty_dsn, *["true"] * (command == ["run"]))
        assert "undodb install" in outcome.failure()


def test_one_handle_undoes_all_connections_of_a_run(dsn, psql):
    before = snapshot(dsn)
    command = psql(RENAME, r"\connect", "CREATE TABLE notes (id int)", "DROP TABLE orders", "SELECT 1 / 0")
    outcome = cli("run", "--dsn", dsn, "--goal", "Tidy up", *command)
    [handle] = re.findall(r"undodb undo (\S+)$", outcome.err)
    assert outcome.status == 1
    assert "3 statements changed the schema" in outcome.err
    assert rows(dsn, "SELECT handle, actor, goal, state FROM undodb.tasks") == [
        (handle, "run", "Tidy up", "kept")
    ]
    assert cli("undo", handle, "--dsn", dsn).status == 0
    assert snapshot(dsn) == before


def test_the_example_in_the_docs(installed, server):
    shop = installed(SHOP, exclude=("page_views",))
    before = snapshot(shop)
    [script] = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    _, verb, *arguments = shlex.split(script.replace("psql", str(server.binaries / "psql")))
    outcome = cli(verb, "--dsn", shop, *arguments)
    assert (outcome.status, "  drops table public.order_lines" in outcome.err) == (0, True), outcome.err
    assert cli("undo", outcome.err.split()[-1], "--dsn", shop).status == 0
    assert snapshot(shop) == before


@pytest.mark.parametrize(
    ("options", "statements", "status", "said"),
    [
        (["--rollback-on-failure"], [RENAME, "SELECT 1 / 0"], 1, "taken back, because its command failed"),
        (["--rollback-on-failure"], [RENAME, HELD], 1, "To allow it next time: undodb approve"),
        (["--task-table", "orders"], [RENAME], 1, "taken back, because"),
        (["--task-max-rows", "2"], [RENAME, "DELETE FROM products WHERE id > 1"], 1, "taken back, because"),
        ([], ["BEGIN", RENAME], 0, "nothing was changed"),
    ],
)
def test_a_run_that_keeps_nothing(dsn, psql, options, statements, status, said):
    before = snapshot(dsn)
    outcome = cli("run", "--dsn", dsn, *options, "--", *psql(*statements))
    assert (outcome.status, said in outcome.err, snapshot(dsn)) == (status, True, before), outcome.err


def test_a_missing_program_begins_no_task(dsn):
    assert "no-such-program" in cli("run", "--dsn", dsn, "--", "no-such-program").failure(127)
    assert rows(dsn, "TABLE undodb.tasks") == []


def test_on_a_terminal_the_person_is_asked(dsn, psql):
    outcome = on_terminal(
        "run", "--dsn", dsn, "--", *psql(HELD, "SELECT pg_stat_reset()"), typed="what?\ny\nn\n"
    )
    screen = plain(outcome.out)
    assert (outcome.status, screen.count("Run it? [y/N]"), HELD in screen) == (1, 3, True), screen
    assert "1 of them cannot be undone" in screen
    assert rows(dsn, "SELECT status FROM undodb.requests ORDER BY created_at") == [("used",), ("denied",)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_command(dsn, number):
    program = "import signal, time; signal.signal(2, signal.SIG_DFL); print(flush=True); time.sleep(600)"
    process = spawn("run", "--dsn", dsn, "--", sys.executable, "-c", program, start_new_session=True)
    process.stdout.readline()
    process.send_signal(number)
    assert finish(process).status == 128 + number
    wait_until(lambda: value(dsn, "SELECT state FROM undodb.tasks") == "kept")


def test_the_command_is_given_no_way_to_the_real_database():
    real = Upstream("db.example.com", 5432, "postgres", "shop", b"postgres", {}, None)
    url = "postgresql://postgres:drawn@127.0.0.1:6000/shop"
    kept = {
        "PATH": "/usr/lib/postgresql/bin",
        "POSTGRES_USER": "postgres",
        "PGOPTIONS": "-c work_mem=1MB",
        "REPORTS_URL": "postgresql://reader:other@reports.example.com/shop",
    }
    inherited = kept | {
        "DATABASE_URL": "postgresql+psycopg://postgres:postgres@db.example.com/shop",
        "DIRECT_URL": "postgres://admin:another@DB.example.com:5432/shop?sslmode=require",
        "UNDODB_DSN": "postgresql://postgres:postgres@db.example.com/shop",
        "UNDODB_APPROVER_DSN": "dbname=shop",
        "POSTGRES_PASSWORD": "postgres",
        "JDBC_URL": "jdbc:postgresql://db.example.com/shop?password=postgres",
        "PGHOSTADDR": "192.0.2.1",
        "PGSERVICE": "shop",
        "PGPASSFILE": "passwords",
    }
    assert child.environment(inherited, url, real) == kept | {
        "DATABASE_URL": url.replace("postgresql", "postgresql+psycopg"),
        "DIRECT_URL": url.replace("postgresql", "postgres"),
        "PGHOST": "127.0.0.1",
        "PGPORT": "6000",
        "PGUSER": "postgres",
        "PGPASSWORD": "drawn",
        "PGDATABASE": "shop",
        "PGSSLMODE": "disable",
    }
