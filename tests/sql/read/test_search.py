"""Finding the mistake: by value, column, size and key, in SQL, Python and the command line."""

import psycopg
import pytest

import undodb
from tests.support.cli_harness import SHOP, cli, wait_until
from tests.support.harness import act, as_role, rows, run, undo, value


@pytest.fixture
def dsn(installed, monkeypatch):
    dsn = installed(SHOP)
    monkeypatch.setenv("UNDODB_DSN", dsn)
    return dsn


@pytest.fixture
def made(dsn):
    scripts = {
        "price": ("UPDATE products SET price = 25 WHERE id = 8", "bot"),
        "name": (r"""UPDATE products SET name = 'Große "Tasse", a\b' WHERE id = 7""", "alice"),
        "bulk": ("DELETE FROM orders", "bot"),
        "email": ("UPDATE customers SET email = 'g@example.com' WHERE id = 1", "app"),
    }
    return {act(dsn, *script): name for name, script in scripts.items()}


def found(dsn, made, arguments):
    return [made[handle] for (handle,) in rows(dsn, f"SELECT handle FROM undodb.search({arguments})")]


def test_filters(dsn, made):
    cases = {
        "": ["email", "bulk", "name", "price"],
        "'teaPOT'": ["price"],
        "'13'": ["bulk"],
        r"""'ße "tasse", a\b'""": ["name"],
        "'Teapot,2'": [],
        "'%'": [],
        "column_name => 'price'": ["price"],
        "'Teapot', column_name => 'name'": [],
        "'coffee', column_name => 'name'": ["name"],
        "tbl => 'products', not_actor => 'alice'": ["price"],
        "min_rows => 2": ["bulk"],
        "actor => 'bot', max_actions => 1": ["bulk"],
    }
    assert {arguments: found(dsn, made, arguments) for arguments in cases} == cases


def test_a_column_is_found_under_its_present_name(dsn, made):
    run(dsn, "ALTER TABLE products RENAME price TO cost")
    assert found(dsn, made, "column_name => 'cost'") == ["price"]


def test_a_search_confirms_no_value_that_is_not_shown(dsn, made, new_role):
    run(dsn, "SELECT undodb.mask('customers', 'email')")
    assert found(dsn, made, "'grace'") == []
    assert found(dsn, made, "column_name => 'email'") == ["email"]
    clerk = new_role()
    run(dsn, f"GRANT SELECT (id), UPDATE ON products TO {clerk}")
    made[act(as_role(dsn, clerk), "UPDATE products SET price = 1 WHERE id = 8")] = "own"
    assert found(as_role(dsn, clerk), made, "'8'") == ["own"]
    assert found(as_role(dsn, clerk), made, "'Teapot'") == []


def test_a_table_matches_its_drop_and_the_undo_of_that(dsn):
    drop = act(dsn, "DROP TABLE events")
    made = {drop: "drop", undo(dsn, drop)["handle"]: "undo", act(dsn, "DELETE FROM orders"): "other"}
    assert found(dsn, made, "tbl => 'events'") == ["undo", "drop"]


def test_the_command(dsn, made):
    def listed(*options):
        return [made[entry["handle"]] for entry in cli("history", "--json", *options).json]

    second = value(dsn, "SELECT created_at FROM undodb.history WHERE actor = 'alice'").isoformat()
    assert listed("--search", " Teapot ") == listed("--column", "price") == ["price"]
    assert listed("--min-rows", 4) == ["bulk"]
    assert listed("--not-actor", "bot", "--not-actor", "app") == ["name"]
    assert listed("--until", second) == ["name", "price"]
    assert listed("--table", "products", "--key", '{"id": 7}', "--column", "price") == []
    assert "\n  ~ public.products id=8  price: 24 -> 25\n" in cli("history").text
    assert "never had a column" in cli("history", "--table", "products", "--column", "prize").failure()
    assert "is empty" in cli("history", "--search", " ").failure(2)
    assert "JSON object" in cli("history", "--table", "products", "--key", "[" * 5000).failure(2)


def test_the_listing_names_a_switched_role_and_an_end_user(dsn, new_role):
    role = new_role()
    claims = """SET LOCAL request.jwt.claims = '{"sub": "u-17"}'"""
    run(dsn, f"GRANT INSERT ON events TO {role}")
    act(dsn, f"SET LOCAL ROLE {role}; {claims}; INSERT INTO events VALUES (3, 'paid')")
    text = cli("history", "--limit", 1).text
    assert f"postgres as {role} for u-17  " in text
    assert text.endswith('  + public.events  id=3 note="paid"\n')


def test_show_gives_a_schema_change_as_a_diff(dsn):
    act(dsn, "CREATE VIEW cheap AS SELECT name FROM products WHERE price < 10")
    handle = act(dsn, "CREATE OR REPLACE VIEW cheap AS SELECT name FROM products WHERE price < 20")
    lines = cli("show", handle).text.splitlines()
    changed = [line for line in lines if line.startswith(("  -", "  +")) and "price" in line]
    assert [(line[2], "20" in line) for line in changed] == [("-", False), ("+", True)]


def test_as_of_and_search_from_the_command_line_and_python(dsn):
    start = value(dsn, "SELECT clock_timestamp()")
    handle = act(dsn, "DELETE FROM products WHERE id = 7")
    mug = {"id": 7, "name": "Coffee mug", "price": 9.5}
    assert cli("as-of", "products", start.isoformat(), "--json").json == [
        mug,
        {"id": 8, "name": "Teapot", "price": 24},
    ]
    assert cli("as-of", "products", start.isoformat(), "--key", '{"id": 7}', "--json").json == [mug]
    first = cli("as-of", "products", start.isoformat(), "--limit", 1)
    assert "Coffee mug" in first.text
    assert "--limit" in first.err
    assert "recorded only since" in cli("as-of", "products", "2020-01-01").failure()
    with undodb.connect(dsn, autocommit=True) as conn:
        assert len(conn.as_of("public.products", start).fetchall()) == 2
        assert [row[0] for row in conn.search("mug", table="products", since=start, min_rows=1)] == [handle]


class TestRowIndex:
    VERSIONS = "SELECT handle FROM undodb.row_versions(%s, %s)"

    def wait_for_index(self, dsn):
        """The index keeps a second behind the clock, so the actions are made older."""
        run(dsn, "UPDATE undodb.actions SET created_at = created_at - interval '1 minute'")
        wait_until(lambda: value(dsn, "SELECT undodb._extend_row_index(1000)"))

    def test_versions_are_the_same_with_and_without_it(self, dsn, made):
        run(
            dsn,
            """CREATE TABLE tag (name text, n int, PRIMARY KEY (n, name));
                    CREATE TABLE word (w text PRIMARY KEY);
                    INSERT INTO tag VALUES ('a,"b', 1); INSERT INTO word VALUES ('x y'), ('z'), ('')""",
        )
        run(dsn, "UPDATE products SET id = 9 WHERE id = 8")
        keys = [
            ("products", '{"id": 8}'),
            ("products", '{"id": 9}'),
            ("products", '{"name": "Teapot"}'),
            ("orders", '{"id": 13, "customer": 1}'),
            ("tag", r'{"name": "a,\"b", "n": 1}'),
            *(("word", f'{{"w": "{word}"}}') for word in ("x y", "z", "")),
        ]
        before = [rows(dsn, self.VERSIONS, key) for key in keys]
        self.wait_for_index(dsn)
        assert [rows(dsn, self.VERSIONS, key) for key in keys] == before
        assert [len(versions) for versions in before] == [2, 1, 2, 1, 1, 1, 1, 1]
        newest = act(dsn, "DELETE FROM products")
        assert rows(dsn, self.VERSIONS, keys[1]) == [*before[1], (newest,)]

    def test_it_waits_for_a_transaction_that_commits_late(self, dsn, made):
        with psycopg.connect(dsn) as slow:
            slow.execute("UPDATE products SET price = 1 WHERE id = 7")
            slow.execute("UPDATE undodb.actions SET created_at = now() - interval '1 hour'")
            run(dsn, "SELECT undodb._extend_row_index(1000)")
        self.wait_for_index(dsn)
        assert len(rows(dsn, self.VERSIONS, ["products", '{"id": 7}'])) == 2

    def test_forgetting_and_purging_leave_no_hash_of_the_key(self, dsn, made):
        self.wait_for_index(dsn)
        entries = "SELECT count(*) FROM undodb.row_index"
        assert value(dsn, entries) == 7
        run(dsn, """SELECT undodb.forget('orders', '{"id": 11}')""")
        assert value(dsn, entries) == 6
        run(
            dsn,
            "UPDATE undodb.actions SET created_at = created_at - interval '10 years'; SELECT undodb.purge()",
        )
        assert value(dsn, entries) == 0
