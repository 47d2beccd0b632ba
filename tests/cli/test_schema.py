"""How the commands show schema changes."""

import pytest

from tests.support.cli_harness import SHOP, cli
from tests.support.harness import act, run

pytestmark = pytest.mark.any_postgres

MIGRATION = "CREATE TABLE tags (name text); ALTER TABLE products DROP price"


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP, exclude=("events",))
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


def execute(statement):
    return cli("exec", statement, "--json").json["handle"]


@pytest.mark.usefixtures("dsn")
def test_preview_and_exec_name_the_schema():
    text = cli("preview", "DROP TABLE customers CASCADE").text
    assert "would change the schema and 2 rows.\n  drops table public.customers\n  drops constraint" in text
    assert (
        "changed the schema.\n  creates index public.i\n" in cli("exec", "CREATE INDEX i ON orders (id)").text
    )


@pytest.mark.usefixtures("dsn")
def test_show_an_action_with_no_rows():
    handle = execute("CREATE INDEX i ON orders (customer)")
    text = cli("show", handle).text
    assert "Schema\n  creates index public.i\n" in text
    assert (
        "+CREATE INDEX i ON public.orders USING btree (customer)\n\nInverse\n  DROP INDEX public.i;" in text
    )
    assert cli("show", handle, "--json").json["schema_changes"] == ["creates index public.i"]


def test_a_row_that_lost_a_column_is_not_shown_as_deleted(dsn):
    handle = act(dsn, MIGRATION)
    was = '~ public.products id=7  was name="Coffee mug" price=9.50'
    assert was in cli("show", handle).text
    assert was in cli("history", "--table", "products", "--key", '{"id": 7}').text


def test_the_history_names_what_a_migration_dropped(dsn):
    act(dsn, MIGRATION)
    assert cli("history").text.endswith("\n  drops column public.products.price, and 1 more change\n")


@pytest.mark.parametrize("name", ["orders", "public.ORDERS"])
def test_a_dropped_table_is_found_by_its_name(dsn, name):
    handle = act(dsn, "DROP TABLE orders")
    act(dsn, "DROP TABLE products")
    assert [entry["handle"] for entry in cli("history", "--table", name, "--json").json] == [handle]
    assert "does not exist" in cli("history", "--table", "never_there").failure()


def test_undo_says_what_came_back(dsn):
    handle = act(dsn, "DROP TABLE products")
    assert (
        cli("undo", handle, "--dry-run").text == "Would undo 1 schema change and 2 rows. Nothing changed.\n"
    )
    assert cli("undo", handle).text.startswith(
        "Undone: the schema and 2 rows.\n  creates table public.products\n"
    )


def test_undo_lists_only_the_first_of_many_changes(dsn):
    names = [f"t{number}" for number in range(23)]
    run(dsn, "; ".join(f"CREATE TABLE {name} (id int)" for name in names))
    text = cli("undo", act(dsn, f"DROP TABLE {', '.join(names)}")).text
    assert text.count("creates table") == 20
    assert "and 3 more" in text


def test_a_conflict_in_the_schema_offers_the_mode_that_gets_round_it(dsn):
    handle = act(dsn, "DROP TABLE products")
    run(dsn, "CREATE TABLE products (id int)")
    line = cli("undo", handle).failure(3)
    assert "has been taken" in line
    assert line.endswith("--on-conflict cascade")
    assert cli("undo", handle, "--on-conflict", "cascade", "--yes", "--json").json["status"] == "undone"


def test_forget_warns_of_history_that_it_could_not_search(dsn):
    run(dsn, "UPDATE products SET price = 1")
    run(dsn, "ALTER TABLE products ADD sku text")
    outcome = cli("forget", "products", "--key", '{"sku": "a"}', "--json")
    assert outcome.json == {"erased": 0}
    assert outcome.err.startswith("Warning: ")
    assert "were not searched" in outcome.err
