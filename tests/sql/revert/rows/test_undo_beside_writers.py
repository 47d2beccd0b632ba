"""An undo on a table with triggers, while the application has a transaction open on it."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.harness import act, connect, run, snapshot, undo, value
from undodb import errors

SHOP = """
    CREATE TABLE brands (id int PRIMARY KEY);
    CREATE TABLE products (id int PRIMARY KEY, brand int REFERENCES brands, price int,
                           place int UNIQUE DEFERRABLE, updated_at timestamptz);
    CREATE TABLE reviews (product int REFERENCES products);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS
      'BEGIN NEW.updated_at := clock_timestamp(); RETURN NEW; END';
    CREATE TRIGGER touch BEFORE UPDATE ON products FOR EACH ROW EXECUTE FUNCTION touch();
    INSERT INTO brands VALUES (1), (2);
    INSERT INTO products SELECT n, 1, 10, n FROM generate_series(1, 4) n;
"""
NO_DDL = """
    CREATE FUNCTION no_ddl() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''DDL: %'', TG_TAG; END';
    CREATE EVENT TRIGGER no_ddl ON ddl_command_start EXECUTE FUNCTION no_ddl();
"""
REPRICE = "UPDATE products SET price = 0 WHERE id = 1"
OTHER_ROW = "UPDATE products SET price = price WHERE id = 4"


@pytest.fixture
def shop(installed):
    return installed(SHOP)


@pytest.fixture
def owned_shop(installed):
    return installed(SHOP, by_owner=True)


def undo_beside_an_open_transaction(dsn, script, on_conflict="fail"):
    before = snapshot(dsn)
    handle = act(dsn, script)
    with psycopg.connect(dsn) as application, connect(dsn) as conn:
        application.execute(OTHER_ROW)
        conn.execute("SELECT undodb.undo(%s, %s)", [handle, on_conflict])
        assert conn.execute("SHOW session_replication_role").fetchone() == ("origin",)
        application.rollback()
    assert snapshot(dsn) == before


@pytest.mark.parametrize("on_conflict", ["fail", "merge"])
def test_a_superusers_install_needs_no_table_lock_and_no_ddl(shop, new_role, on_conflict):
    run(shop, f"ALTER TABLE products OWNER TO {new_role()}; {NO_DDL}")
    undo_beside_an_open_transaction(shop, REPRICE, on_conflict)


def test_undoing_inserts_or_deletes_leaves_an_update_trigger_alone(owned_shop):
    undo_beside_an_open_transaction(owned_shop, "INSERT INTO products VALUES (9, 1)")
    undo_beside_an_open_transaction(owned_shop, "DELETE FROM products WHERE id = 1")


def test_an_undo_that_needs_the_lock_waits_outside_the_queue(owned_shop):
    before = snapshot(owned_shop)
    handle = act(owned_shop, REPRICE)
    requests = "SELECT count(*) FROM pg_locks WHERE relation = 'products'::regclass AND NOT granted"
    is_asleep = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    )
    with (
        ThreadPoolExecutor() as pool,
        psycopg.connect(owned_shop) as application,
        connect(owned_shop) as watcher,
    ):
        application.execute(OTHER_ROW)
        undoing = pool.submit(undo, owned_shop, handle)
        naps = 0
        while naps < 50 and not undoing.done():
            assert watcher.execute(requests).fetchone() == (0,)
            naps += watcher.execute(is_asleep).fetchone()[0]
        application.rollback()
        undoing.result()
    assert snapshot(owned_shop) == before


@pytest.mark.parametrize(
    ("action", "later"),
    [
        ("UPDATE products SET brand = 2", "DELETE FROM brands WHERE id = 1"),
        # The first row of the batch looks harmless, so only the check of the undo's own writes can tell.
        ("UPDATE products SET brand = least(id, 2)",
         "UPDATE products SET brand = 2 WHERE id = 1; DELETE FROM brands WHERE id = 1"),
        ("UPDATE products SET place = place + 10 * (id - 1)", "INSERT INTO products VALUES (9, 1, 1, 2)"),
        (f"INSERT INTO products VALUES (9); {REPRICE}", "INSERT INTO reviews VALUES (9)"),
        (f"{REPRICE}; DELETE FROM products", "DELETE FROM brands"),
    ],
)  # fmt: skip
def test_constraints_are_still_enforced(shop, action, later):
    handle = act(shop, action)
    run(shop, later)
    before = snapshot(shop)
    with pytest.raises(errors.Conflict):
        undo(shop, handle)
    assert snapshot(shop) == before


@pytest.mark.parametrize("setup", ["ALTER TABLE products ENABLE ALWAYS TRIGGER touch", "SELECT 1"])
def test_an_undo_that_replica_mode_does_not_suit_takes_the_lock(shop, setup):
    run(shop, setup)
    before = snapshot(shop)
    undo(shop, act(shop, "UPDATE products SET brand = least(id, 2)"))
    undo(shop, act(shop, REPRICE))
    assert snapshot(shop) == before


def test_an_allowed_trigger_still_fires(shop):
    run(
        shop,
        """CREATE TABLE fired (); SELECT undodb.untrack('fired');
           CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO fired DEFAULT VALUES; RETURN NULL; END';
           CREATE TRIGGER note AFTER UPDATE ON products EXECUTE FUNCTION note();
           SELECT undodb.allow('trigger', 'products.note')""",
    )
    undo(shop, act(shop, REPRICE))
    assert value(shop, "SELECT count(*) FROM fired") == 2
