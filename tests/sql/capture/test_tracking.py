"""Which tables are recorded, as the schema changes, and what status() says of the others."""

import psycopg
import pytest

from tests.support.harness import act, as_role, connect, prepare, run, snapshot, undo, value
from tests.support.recorders import ONE_TRIGGER
from undodb import errors

SHOP = """
    CREATE TABLE products (id int PRIMARY KEY, name text);
    INSERT INTO products VALUES (1, 'Mug');
    CREATE TABLE events (id int, day int) PARTITION BY RANGE (day);
    CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (10);
"""
FOREIGN = "CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;"
RENAME = "UPDATE products SET name = 'Cup'"


@pytest.fixture
def shop(installed):
    return installed(SHOP)


@pytest.fixture
def owned_shop(installed):
    """Installed by an owner who is no superuser, and so with no event triggers."""
    return installed(SHOP, by_owner=True)


@pytest.fixture(params=["shop", "owned_shop"])
def either_shop(request):
    return request.getfixturevalue(request.param)


def unprotected(dsn):
    return {t["table"]: t["reason"] for t in value(dsn, "SELECT undodb.status()")["unprotected"]}


def assert_undoes(dsn, script):
    before = snapshot(dsn)
    handle = act(dsn, script)
    assert snapshot(dsn) != before
    assert undo(dsn, handle)["status"] == "undone"
    assert snapshot(dsn) == before


def test_a_table_tracked_again_has_its_history_back(shop):
    handle = act(shop, RENAME)
    run(shop, "SELECT undodb.untrack('products'); ALTER TABLE products RENAME TO goods")
    prepare(shop, "")
    assert "excluded" in unprotected(shop)["public.goods"]
    assert act(shop, "INSERT INTO goods VALUES (2, 'Jug')") is None
    with pytest.raises(errors.Conflict, match="no longer tracked"):
        undo(shop, handle)
    run(shop, "SELECT undodb.track('goods'); SELECT undodb.track('goods')")
    assert unprotected(shop) == {}
    assert undo(shop, handle)["rows"] == 1


def test_track_and_untrack_say_why_they_refuse(shop):
    run(shop, "CREATE VIEW v AS SELECT 1; CREATE MATERIALIZED VIEW m AS SELECT 1")
    for call, message in [
        ("track('v')", "not one of the application's tables"),
        ("track(NULL)", "not one of the application's tables"),
        ("track('undodb.changes')", "not one of the application's tables"),
        ("track('m')", "materialized view"),
        ("untrack('events_1')", "Name public.events instead"),
    ]:
        with pytest.raises(psycopg.errors.WrongObjectType, match=message):
            run(shop, f"SELECT undodb.{call}")


NEW_TABLES = """
    CREATE TABLE plain (id int);
    CREATE TABLE copied AS SELECT 1 AS id;
    SELECT 1 AS id INTO selected;
    CREATE SCHEMA "New One" CREATE TABLE "a.b" (id int);
    CREATE TABLE events_2 PARTITION OF events FOR VALUES FROM (10) TO (20);
    CREATE TABLE events_3 (day int, id int);
    ALTER TABLE events ATTACH PARTITION events_3 FOR VALUES FROM (20) TO (30);
    CREATE TABLE special (extra text) INHERITS (products);
    INSERT INTO special VALUES (2, 'Jug', 'x');
"""
NEW_WRITES = """
    INSERT INTO plain VALUES (1); DELETE FROM copied; UPDATE selected SET id = 2;
    INSERT INTO "New One"."a.b" VALUES (1); INSERT INTO events_2 VALUES (1, 15);
    INSERT INTO events_3 VALUES (25, 1); UPDATE events SET day = 5; DELETE FROM products;
"""


def test_event_triggers_track_new_tables_at_once(shop):
    run(shop, NEW_TABLES)
    assert unprotected(shop) == {}
    assert_undoes(shop, NEW_WRITES)


def test_without_event_triggers_status_lists_new_tables_until_the_next_install(owned_shop):
    run(owned_shop, NEW_TABLES)
    listed = unprotected(owned_shop)
    assert len(listed) == 8
    assert all("undodb install" in reason for reason in listed.values())
    assert "tree has changed" in listed["public.products"]
    assert unprotected(prepare(owned_shop, "")) == {}
    assert_undoes(owned_shop, NEW_WRITES)


def test_no_migration_fails_or_warns(either_shop):
    steps = """
        CREATE TABLE a (id int PRIMARY KEY, b int REFERENCES a DEFERRABLE INITIALLY DEFERRED)
        INSERT INTO a VALUES (1, 1); CREATE TABLE like_a (LIKE a INCLUDING ALL)
        CREATE TEMPORARY TABLE scratch (id int); CREATE TEMPORARY TABLE child () INHERITS (products)
        DROP TABLE child
        ALTER TABLE products ADD price numeric DEFAULT 1, ALTER id TYPE bigint, DROP name
        ALTER TABLE products RENAME price TO cost; UPDATE products SET cost = 2
        ALTER TABLE products SET UNLOGGED
        CREATE SCHEMA attic; ALTER TABLE products SET SCHEMA attic; ALTER SCHEMA attic RENAME TO loft
        ALTER TABLE loft.products DISABLE TRIGGER USER; DELETE FROM loft.products
        ALTER TABLE loft.products ENABLE TRIGGER USER; INSERT INTO loft.products VALUES (1, 1)
        ALTER TABLE events DETACH PARTITION events_1 CONCURRENTLY
        CREATE TABLE old (id int, day int); ALTER TABLE events_1 INHERIT old; DELETE FROM old
        ALTER TABLE events_1 NO INHERIT old
        ALTER TABLE events ATTACH PARTITION events_1 DEFAULT; INSERT INTO events VALUES (1, 1)
        CREATE TABLE empty (); INSERT INTO empty DEFAULT VALUES
        CREATE TYPE pair AS (a int); CREATE TABLE typed OF pair; ALTER TYPE pair ADD ATTRIBUTE b int CASCADE
        CREATE INDEX CONCURRENTLY ON a (b)
        VACUUM FULL a
        TRUNCATE events, a; DROP TABLE events, a; DROP SCHEMA loft CASCADE
    """
    notices = []
    with connect(either_shop, options="-c client_min_messages=warning") as conn:
        conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        for step in steps.strip().splitlines():
            conn.execute(step)
    assert notices == []
    assert unprotected(prepare(either_shop, "")) == {}


def test_a_table_that_cannot_be_tracked_does_not_fail_its_migration(shop):
    with psycopg.connect(shop) as other, connect(shop, options="-c lock_timeout=50ms") as conn:
        other.execute("LOCK TABLE undodb.layouts")
        conn.execute("CREATE TABLE unlucky (id int)")
    assert "not tracked yet" in unprotected(shop)["public.unlucky"]


def test_a_temporary_child_does_not_keep_an_insert_from_being_undone(shop):
    with connect(shop) as other:
        other.execute("CREATE TEMPORARY TABLE child () INHERITS (products)")
        assert undo(shop, act(shop, "INSERT INTO products VALUES (2, 'Jug')"))["rows"] == 1
    assert value(shop, "SELECT count(*) FROM products") == 1


def test_another_roles_new_table_is_tracked(shop, new_role):
    role = new_role()
    run(shop, f"CREATE SCHEMA theirs AUTHORIZATION {role}")
    run(as_role(shop, role), "CREATE TABLE theirs.t (id int)")
    assert_undoes(shop, "INSERT INTO theirs.t VALUES (1)")


def test_an_undo_runs_a_tables_functions_on_its_owners_path_whoever_tracked_it(owned_shop, new_role):
    role = new_role()
    run(
        owned_shop,
        f"""CREATE SCHEMA lib; CREATE FUNCTION lib.helper() RETURNS boolean RETURN true;
            CREATE SCHEMA decoy; CREATE FUNCTION decoy.helper() RETURNS boolean RETURN false;
            ALTER ROLE CURRENT_USER SET search_path = public, lib;
            CREATE FUNCTION checked() RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN helper(); END';
            CREATE TABLE t (id int CHECK (checked())); SELECT undodb.add_operator('{role}')""",
    )
    with connect(as_role(owned_shop, role), options="-c search_path=decoy") as conn:
        conn.execute("SELECT undodb.track('public.t')")
    run(owned_shop, "INSERT INTO t VALUES (1)")
    assert_undoes(owned_shop, "DELETE FROM t")


def test_a_tree_with_a_foreign_partition_still_records_its_local_rows(shop):
    run(shop, f"{FOREIGN} CREATE FOREIGN TABLE far_events PARTITION OF events DEFAULT SERVER far")
    assert unprotected(shop) == {"public.far_events": "it is a foreign table"}
    assert_undoes(shop, "INSERT INTO events VALUES (1, 1)")
    run(shop, "SELECT undodb.untrack('events'); SELECT undodb.track('events')")
    assert list(unprotected(prepare(shop, ""))) == ["public.far_events"]


def test_a_table_attached_to_an_excluded_tree_joins_the_exclusion(either_shop):
    run(either_shop, "SELECT undodb.untrack('events')")
    prepare(either_shop, "CREATE TABLE events_2 (LIKE events)")
    prepare(either_shop, "ALTER TABLE events ATTACH PARTITION events_2 DEFAULT")
    assert list(unprotected(either_shop)) == ["public.events", "public.events_1", "public.events_2"]


def test_status_gives_each_reason_and_install_repairs_what_it_can(new_database, new_role):
    owner = new_role("owner")
    superuser = new_database(owner)
    dsn = as_role(superuser, owner)
    prepare(dsn, f"{SHOP}; CREATE SCHEMA attic; CREATE TABLE attic.t ()", schemas=["public"])
    run(dsn, f"CREATE MATERIALIZED VIEW m AS SELECT 1; ALTER TABLE products DISABLE TRIGGER {ONE_TRIGGER}")
    run(superuser, "CREATE TABLE theirs ()")
    reasons = unprotected(dsn)
    assert "install --schema attic" in reasons.pop("attic.t")
    assert "materialized view" in reasons.pop("public.m")
    assert "switched off" in reasons.pop("public.products")
    assert "belongs to postgres" in reasons.pop("public.theirs")
    assert reasons == {}
    assert "Event triggers" in value(dsn, "SELECT undodb.status()")["warnings"][0]
    assert "public.products" not in unprotected(prepare(dsn, ""))


def test_status_lists_a_tree_with_two_owners(shop, new_role):
    run(shop, f"ALTER TABLE events_1 OWNER TO {new_role()}")
    assert "public.events_1 has another owner" in unprotected(shop)["public.events"]


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "SERIALIZABLE"])
def test_an_open_session_hears_that_its_exemption_has_changed(shop, new_role, isolation):
    run(shop, "SELECT undodb.exempt(%s)", [new_role()])
    recorded = []
    with connect(shop) as conn:
        conn.execute(f"SET default_transaction_isolation = '{isolation}'")
        for change in ("exempt", "unexempt", "exempt"):
            run(shop, f"SELECT undodb.{change}(session_user)")
            conn.execute("UPDATE products SET name = name || '!'")
            recorded.append(value(shop, "SELECT count(*) FROM undodb.history"))
    assert recorded == [0, 1, 1]


def test_an_exempt_role_is_not_recorded_but_still_conflicts(shop, new_role):
    role = new_role("App's")
    app = as_role(shop, role)
    run(shop, "SELECT undodb.exempt(%s)", [role])
    run(shop, "CREATE TABLE later (id int); GRANT ALL ON products, later TO PUBLIC")
    handle = act(shop, RENAME)
    assert act(app, "UPDATE products SET name = 'Jug'; INSERT INTO later VALUES (1)") is None
    with pytest.raises(errors.Conflict):
        undo(shop, handle)

    undone = undo(app, act(app, "DELETE FROM products", actor="named"))
    assert value(shop, "SELECT rows FROM undodb.history WHERE handle = %s", [undone["handle"]]) == 1

    run(shop, "ALTER TABLE later DISABLE TRIGGER ALL")
    run(shop, "SELECT undodb.unexempt(%s)", [role])
    run(shop, "ALTER TABLE later ENABLE TRIGGER ALL")
    assert act(app, "DELETE FROM later") is not None


@pytest.mark.parametrize("which", ["ALL", "USER", ONE_TRIGGER])
def test_recording_goes_on_through_disabled_triggers(shop, which):
    """As Rails loads fixtures: everything is switched off, emptied, filled and switched on again."""
    run(shop, "CREATE TABLE lines (product int REFERENCES products); INSERT INTO lines VALUES (1)")
    run(shop, "INSERT INTO events VALUES (1, 1)")
    switch = "".join(f"ALTER TABLE {name} {{0}} TRIGGER {which};" for name in ("lines", "products", "events"))
    load = "DELETE FROM lines; DELETE FROM products; TRUNCATE events; INSERT INTO products VALUES (7);"
    assert_undoes(shop, switch.format("DISABLE") + load + switch.format("ENABLE"))
    run(shop, switch.format("DISABLE"))
    assert unprotected(shop) == {}
    assert_undoes(shop, load)
    run(shop, switch.format("ENABLE"))
    assert_undoes(shop, "SET LOCAL session_replication_role = replica; DELETE FROM lines")


def test_a_drop_beside_triggers_that_cannot_be_kept_on_can_be_rescued(shop):
    run(shop, "CREATE TABLE spare AS SELECT 1 AS n")
    run(
        shop, "CREATE SCHEMA _timescaledb_catalog CREATE TABLE hypertable (schema_name name, table_name name)"
    )
    run(shop, "INSERT INTO _timescaledb_catalog.hypertable VALUES ('public', 'products')")
    handle = act(shop, "ALTER TABLE products DISABLE TRIGGER USER; DROP TABLE spare")
    with pytest.raises(errors.NotUndoable, match="switched off on"):
        undo(shop, handle)
    assert any("switched off" in skipped["reason"] for skipped in undo(shop, handle, "skip")["skipped"])
    assert value(shop, "TABLE spare") == 1


def test_a_session_with_the_old_kind_of_strings_is_recorded_and_hears_no_warning(shop):
    before, notices = snapshot(shop), []
    with connect(shop, options="-c standard_conforming_strings=off") as conn:
        conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        with conn.transaction():
            conn.execute("UPDATE products SET name = 'Jug'; ALTER TABLE products DROP name")
            [handle] = conn.execute("SELECT undodb.current_handle()").fetchone()
    undo(shop, handle)
    assert (snapshot(shop), notices) == (before, [])


def test_status_lists_a_table_whose_owner_may_not_use_its_schema(shop, new_role):
    role = new_role()
    run(shop, f"CREATE SCHEMA vault CREATE TABLE t (n int); ALTER TABLE vault.t OWNER TO {role}")
    run(shop, unprotected(shop)["vault.t"].split("; ")[1])
    assert unprotected(shop) == {}
    assert_undoes(shop, "INSERT INTO vault.t VALUES (1)")
