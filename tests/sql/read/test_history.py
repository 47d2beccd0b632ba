"""Reading the history, the policy that governs it, and purging it."""

import json

import psycopg
import pytest

from tests.support.harness import act, as_role, connect, rows, run, snapshot, undo, value
from undodb import errors

SHOP = """
    CREATE TABLE products (
        id int PRIMARY KEY, name text, tags text[], price numeric, specs jsonb, sold boolean);
    INSERT INTO products VALUES (1, 'Mug', '{a,"b c"}', 2.50, '{"ml": 300}', false);
    INSERT INTO products VALUES (2, 'Jug');
    CREATE TABLE "Odd Log" ("the line" text);
    GRANT ALL ON products TO PUBLIC;
"""
MUG = {"id": 1, "name": "Mug", "tags": ["a", "b c"], "price": 2.5, "specs": {"ml": 300}, "sold": False}
RENAME = "UPDATE products SET name = 'Cup' WHERE id = 1"


@pytest.fixture
def shop(installed):
    return installed(SHOP)


def test_the_history_shows_an_action_and_its_undo(shop):
    handle = act(shop, RENAME, actor="bot")
    act(shop, "DELETE FROM products WHERE false", actor="idle")
    undone = undo(shop, handle)["handle"]
    query = (
        "SELECT handle, actor, db_user, tier, rows, undoes, undone_by FROM undodb.history ORDER BY created_at"
    )
    assert rows(shop, query) == [
        (handle, "bot", "postgres", "reversible", 1, None, undone),
        (undone, "postgres", "postgres", "reversible", 1, handle, None),
    ]


def test_a_diff_shows_typed_values_in_order_and_in_pages(shop):
    handle = act(shop, f"""{RENAME}; INSERT INTO "Odd Log" VALUES (''), (NULL); TRUNCATE "Odd Log" """)
    log = 'public."Odd Log"'
    whole = [
        ("public.products", "update", {"id": 1}, MUG, MUG | {"name": "Cup"}),
        (log, "insert", None, None, {"the line": ""}),
        (log, "insert", None, None, {"the line": None}),
        (log, "delete", None, {"the line": ""}, None),
        (log, "delete", None, {"the line": None}, None),
    ]
    assert rows(shop, "SELECT * FROM undodb.diff(%s::uuid)", [handle]) == whole
    assert rows(shop, "SELECT * FROM undodb.diff(%s, 2, 2)", [handle]) == whole[2:4]


def test_a_diff_shows_values_that_json_cannot_hold(shop):
    run(shop, "CREATE TABLE odd (f float8, n numeric[], j json, b box[], t text, g int[])")
    script = r"""INSERT INTO odd
                 VALUES ('-Infinity', '{NaN}', '"\u0000"', '{(1,1),(0,0)}', 'a"\,(', '[0:0]={1}')"""
    assert value(shop, "SELECT after FROM undodb.diff(%s)", [act(shop, script)]) == {
        "f": "-Infinity",
        "n": ["NaN"],
        "j": r'"\u0000"',
        "b": "{(1,1),(0,0)}",
        "t": 'a"\\,(',
        "g": [1],
    }


def test_a_diff_outlives_a_migration_and_the_table(shop):
    handle = act(shop, "DELETE FROM products WHERE id = 1")
    run(shop, "ALTER TABLE products RENAME name TO title; ALTER TABLE products DROP tags, ADD extra int")
    query = "SELECT before FROM undodb.diff(%s)"
    assert value(shop, query, [handle]).keys() == MUG.keys() - {"name"} | {"title"}
    run(shop, "DROP TABLE products")
    assert value(shop, query, [handle]) == MUG


@pytest.mark.parametrize("function", ["diff", "inverse"])
def test_an_unknown_handle_is_an_error(shop, function):
    for handle in ("nonsense", None):
        with pytest.raises(errors.UnknownHandle):
            run(shop, f"SELECT undodb.{function}(%s::text)", [handle])


def test_the_inverse_statements_run_and_restore_the_rows(shop):
    before = snapshot(shop)
    handle = act(
        shop,
        r"""UPDATE products SET id = 3, name = 'it''s \' WHERE id = 2; DELETE FROM products;
            INSERT INTO "Odd Log" VALUES (NULL), ('x')""",
    )
    for (statement,) in rows(shop, "SELECT undodb.inverse(%s::uuid)", [handle]):
        run(shop, statement)
    assert snapshot(shop) == before


def test_row_versions_follow_one_row_through_a_migration(shop):
    first = act(shop, "UPDATE products SET name = name || '!'")
    migration = act(shop, "ALTER TABLE products RENAME id TO code; ALTER TABLE products DROP tags")
    second = act(shop, "DELETE FROM products")
    query = "SELECT handle, op, before ->> 'name' FROM undodb.row_versions('products', %s)"
    assert rows(shop, query, ['{"code": "01"}']) == [
        (first, "update", "Mug"),
        (migration, "update", "Mug!"),
        (second, "delete", "Mug!"),
    ]
    with pytest.raises(psycopg.errors.UndefinedColumn, match=r"Its key is \(code\)"):
        run(shop, query, ['{"id": 1}'])
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="JSON object"):
        run(shop, query, ["1"])


def test_row_versions_read_a_key_in_any_spelling(shop):
    run(shop, "CREATE TABLE k (at timestamptz, id uuid, code char(3), ok boolean, note text)")
    act(shop, f"""INSERT INTO k VALUES ('2020-01-01 00:00+00', '{"a" * 32}', 'x', true, 'a "b", c')""")
    key = json.dumps(
        {"at": "2020-01-01T02:00+02", "id": "A" * 32, "code": "x", "ok": True, "note": 'a "b", c'}
    )
    assert value(shop, "SELECT count(*) FROM undodb.row_versions('k', %s)", [key]) == 1


def test_the_undo_window_binds_everyone_but_operators(shop, new_role):
    run(shop, "SELECT undodb.set_policy('undo_window', '0')")
    assert value(shop, "SELECT value FROM undodb.policy() WHERE name = 'undo_window'") == "0"
    user = as_role(shop, new_role())
    handle = act(user, RENAME)
    with pytest.raises(errors.Expired):
        undo(user, handle)
    assert undo(shop, handle)["status"] == "undone"


def test_a_policy_refuses_what_would_break_later_writes(shop):
    for name, given in [
        ("nonsense", "1"),
        (None, "1"),
        ("max_rows", "-1"),
        ("max_rows", "many"),
        ("max_rows", None),
        ("dry_run", "never"),
        ("undo_window", "24"),
        ("undo_window", "1 hour ago"),
        ("undo_window", "infinity"),
        ("undo_window", "999999 years"),
        ("retention", "soon"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=r"Give|The settings are"):
            run(shop, "SELECT undodb.set_policy(%s, %s)", [name, given])


def test_purge_drops_old_transactions_whole_and_in_batches(shop):
    old = [act(shop, f"{RENAME}; SELECT undodb.begin_action(); {RENAME}") for _ in range(3)]
    run(shop, "UPDATE undodb.actions SET created_at = created_at - interval '8 days'")
    young = act(shop, "DELETE FROM products")
    assert [value(shop, "SELECT undodb.purge(2)") for _ in range(3)] == [4, 2, 0]
    assert value(shop, "SELECT sum(rows) FROM undodb.changes") == 2
    with pytest.raises(errors.UnknownHandle):
        undo(shop, old[0])
    assert undo(shop, young)["rows"] == 2


def test_purge_neither_blocks_a_writer_nor_waits_for_an_undo(shop):
    act(shop, RENAME)
    handle = act(shop, """INSERT INTO "Odd Log" VALUES ('x')""")
    run(shop, "SELECT undodb.set_policy('retention', '0')")
    impatient = {"options": "-c lock_timeout=100ms"}
    with psycopg.connect(shop) as undoing, psycopg.connect(shop, **impatient) as purging:
        undoing.execute("SELECT undo(%s)", [handle])
        assert purging.execute("SELECT undodb.purge()").fetchone() == (1,)
        with connect(shop, **impatient) as writer:
            writer.execute("DELETE FROM products")


@pytest.mark.parametrize("odd", ["repeat('[', 3000) || repeat(']', 3000)", "'1e5000'"])
def test_a_sample_leaves_out_values_that_no_client_could_parse(installed, agent, odd):
    setup = f"CREATE TABLE odd (id int PRIMARY KEY, j jsonb); INSERT INTO odd VALUES (1, ({odd})::jsonb)"
    [change] = agent(installed(setup)).execute("DELETE FROM odd").action.preview.sample
    assert (change.key, change.before) == ({"id": 1}, None)
