"""undo --table, cascade, rewind, column and salvage."""

import re
import shlex

import pytest

from tests.support.cli_harness import SHOP, cli, on_terminal, plain
from tests.support.harness import act, rows, value

pytestmark = pytest.mark.any_postgres

PRICES = "SELECT price::int FROM products ORDER BY id"


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP)
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


def test_a_conflicts_own_command_gets_further(dsn):
    handle = act(dsn, "UPDATE products SET price = 0")
    act(dsn, "UPDATE products SET price = 3 WHERE id = 7", "alice")
    line = cli("undo", handle).failure(3)
    assert "price was 9.50, became 0, and is 3 now" in line
    assert "Partly undone" in cli(*shlex.split(re.search("run: undodb (.*)", line)[1])).text
    assert (rows(dsn, PRICES), "partly" in cli("history").text) == ([(3,), (24,)], True)


def test_one_column_of_one_row(dsn):
    handle = act(dsn, "UPDATE products SET price = 0, name = 'x'")
    only = ["--table", "products", "--column", "price", "--key", '{"id": 8}']
    assert cli("undo", handle, *only, "--json").json["status"] == "partial"
    assert rows(dsn, "SELECT name, price FROM products ORDER BY id") == [("x", 0), ("x", 24)]
    assert "need --table" in cli("undo", handle, "--column", "price").failure(2)


def test_cascade_lists_whose_work_goes_and_asks(dsn):
    handle = act(dsn, "UPDATE products SET price = 0")
    later = act(dsn, "UPDATE products SET price = 3 WHERE id = 7", "alice")
    command = ["undo", handle, "--on-conflict", "cascade"]
    assert "1 action of alice" in cli(*command).failure(2)
    declined = on_terminal(*command, typed="n\n")
    assert (declined.status, later in plain(declined.out), rows(dsn, PRICES)) == (1, True, [(3,), (0,)])
    assert on_terminal(*command, typed="y\n").status == 0
    assert rows(dsn, PRICES) == [(10,), (24,)]


def test_rewind_of_a_table(dsn):
    moment = value(dsn, "SELECT clock_timestamp()").isoformat()
    act(dsn, "UPDATE products SET price = 0; DELETE FROM events", "alice")
    assert "--yes" in cli("rewind", moment).failure(2)
    assert "alice" in cli("rewind", moment, "--dry-run").text
    assert cli("rewind", moment, "--table", "products", "--yes", "--json").json["taken_from"] == {"alice": 1}
    assert (rows(dsn, PRICES), rows(dsn, "TABLE events")) == ([(10,), (24,)], [])


def test_columns_are_declared_and_listed(dsn):
    assert "Every column is plain" in cli("column").text
    assert "subtracts" in cli("column", "products.price", "counter").text
    assert [row["column_name"] for row in cli("column", "--json").json] == ["price"]
    assert "TABLE.COLUMN" in cli("column", "price", "counter").failure(2)


def test_salvage_names_the_tables_that_it_made(dsn):
    assert (
        "rescued.events  2 rows" in cli("salvage", act(dsn, "DELETE FROM events"), "--into", "rescued").text
    )
