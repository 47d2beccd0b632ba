"""Undos that span shards."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psycopg
import pytest

from tests.cluster.support import copies, history, kept, newest, port_of
from tests.support.harness import act, as_role, connect, prepare, rows, run, snapshot, undo, value
from tests.support.undo_support import refused


def test_parents_and_children_of_both_kinds_come_back_together(shop):
    before = snapshot(shop)
    handle = act(
        shop,
        """DELETE FROM country WHERE code = 'de'; INSERT INTO country VALUES ('it', 'Italy');
           UPDATE customer SET country = 'it' WHERE id < 8; DELETE FROM note""",
    )
    after = snapshot(shop)
    result = undo(shop, handle)
    assert snapshot(shop) == before
    assert len(set(copies(shop, "country"))) == 1
    undo(shop, result["handle"])
    assert snapshot(shop) == after


def test_a_conflict_on_one_shard_changes_none(cluster, shop):
    handle = act(shop, "UPDATE country SET name = ''; UPDATE orders SET total = 0; DELETE FROM note")
    run(as_role(shop, "app"), "UPDATE orders SET total = 5 WHERE (customer, id) = (7, 2)")
    before, places = snapshot(shop), kept(cluster, shop)
    with refused("UD001", "total was 14, became 0, and is 5 now"):
        undo(shop, handle)
    assert rows(shop, "SELECT key, changed_by FROM undodb.conflicts(%s)", [handle]) == [
        ({"id": 2, "customer": 7}, "app")
    ]
    assert (snapshot(shop), kept(cluster, shop)) == (before, places)
    assert undo(shop, handle, "skip")["rows"] == 62


def test_a_later_child_on_a_worker_holds_its_parent(shop):
    handle = act(shop, "INSERT INTO country VALUES ('it', 'Italy')")
    run(shop, "INSERT INTO customer VALUES (99, 'late', NULL, 'it')")
    later = newest(shop)
    with refused("UD001", "a row of public.customer refers to it"):
        undo(shop, handle)
    assert [each["handle"] for each in undo(shop, handle, "cascade")["dependants"]] == [later]
    assert rows(shop, "SELECT id FROM customer WHERE id = 99") == []


def test_a_merge_leaves_a_key_that_has_passed_to_another_row(shop):
    handle = act(shop, "UPDATE customer SET name = 'x' WHERE id = 1")
    run(shop, "DELETE FROM customer WHERE id = 1")
    run(shop, "INSERT INTO customer VALUES (1, 'x', 'another card', 'de')")
    with refused("UD001", "passed to another row"):
        undo(shop, handle, "merge")


def test_one_column_is_not_undone_in_another_row_that_has_the_key(shop):
    handle = act(shop, "UPDATE customer SET name = 'x' WHERE id = 1")
    run(shop, "DELETE FROM customer WHERE id = 1")
    run(shop, "INSERT INTO customer VALUES (1, 'x', 'another card', 'de')")
    with refused("UD001"):
        run(shop, "SELECT undodb.undo_only(%s, 'customer', '{name}')", [handle])


def test_undo_since_finds_what_only_workers_have_recorded(shop):
    app, before, since = as_role(shop, "app"), snapshot(shop), value(shop, "SELECT clock_timestamp()")
    for key in range(1, 9):
        run(app, "DELETE FROM customer WHERE id = %s", [key])
    run(app, "UPDATE orders SET total = 0")
    assert value(shop, "SELECT undodb.undo_since('app', %s)", [since])["status"] == "undone"
    assert snapshot(shop) == before


def test_a_dry_run_changes_nothing(shop):
    run(shop, "DELETE FROM customer")
    before = snapshot(shop)
    assert value(shop, "SELECT undodb.undo(%s, 'fail', true)", [newest(shop)])["rows"] == 80
    assert (snapshot(shop), history(shop, "rows, state")) == (before, [(80, "in_effect")])


def test_writes_after_an_undo_are_no_part_of_it(shop):
    handle = act(shop, "UPDATE orders SET total = 0 WHERE customer = 1")
    with connect(shop) as conn, conn.transaction():
        conn.execute("UPDATE customer SET name = 'first' WHERE id = 2")
        conn.execute("SELECT undodb.undo(%s)", [handle])
        conn.execute("UPDATE customer SET name = 'last' WHERE id IN (3, 4)")
    assert history(shop, "rows, undoes") == [(3, None), (1, None), (3, handle), (2, None)]


def test_an_action_is_not_undone_before_another_roles_connection_commits_it(shop):
    with connect(as_role(shop, "app")) as conn, conn.transaction(force_rollback=True):
        conn.execute("DELETE FROM orders")
        with refused("UD005", "have not been committed"):
            conn.execute("SELECT undodb.undo(undodb.current_handle())")


def test_an_undo_gives_way_to_a_writer_on_a_worker(shop):
    handle = act(shop, "UPDATE customer SET name = 'x'")
    run(shop, "SELECT undodb.set_policy('lock_wait', '300 ms')")
    with psycopg.connect(shop) as writer:
        writer.execute("SELECT FROM customer WHERE id = 5 FOR UPDATE")
        with refused("55P03"):
            undo(shop, handle)
        writer.execute("UPDATE customer SET card = card WHERE id = 6")
    assert undo(shop, handle)["rows"] == 20


def test_two_undos_at_once_take_the_action_back_once(shop):
    run(shop, "INSERT INTO orders SELECT id, 9, 0 FROM customer")
    handle, results = newest(shop), []
    threads = [
        threading.Thread(target=lambda: results.append(undo(shop, handle)["status"])) for _ in range(2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == ["already_undone", "undone"]


def test_a_plain_role_distributes_its_table_and_the_undo_writes_as_that_role(empty):
    app = as_role(empty, "app")
    run(app, "CREATE TABLE t (id int PRIMARY KEY, writer name CHECK (writer = current_user))")
    assert "tables of app" in str(value(empty, "SELECT undodb.status()")["warnings"])
    assert value(prepare(empty, ""), "SELECT undodb.status()")["warnings"] == []
    run(app, "SELECT create_distributed_table('t', 'id')")
    run(app, "INSERT INTO t VALUES (1, 'app')")
    assert undo(empty, act(empty, "DELETE FROM t"))["rows"] == 1
    run(empty, "CREATE TABLE anothers (id int)")
    assert "tables of app" in str(value(prepare(empty, ""), "SELECT undodb.status()")["warnings"])


def test_the_applications_triggers_on_shards_stay_silent(shop):
    for statement in (
        "CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.total = -1; RETURN NEW; END'",
        "CREATE TRIGGER mark BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION mark()",
    ):
        run(shop, statement)
    before = snapshot(shop)
    undo(shop, act(shop, "UPDATE orders SET total = 0"))
    assert snapshot(shop) == before
    assert value(shop, "UPDATE orders SET total = 0 WHERE (customer, id) = (1, 1) RETURNING total") == -1


def test_a_cascade_into_an_untracked_table_is_irreversible(shop):
    run(shop, "SELECT undodb.untrack('orders')")
    run(shop, "DELETE FROM customer WHERE id = 1")
    handle = newest(shop)
    run(shop, "SELECT undodb.track('orders')")
    assert history(shop, "tier") == [("irreversible",)]
    with refused("UD007", "rows of public.orders"):
        undo(shop, handle)


def test_an_undo_does_not_cascade_into_an_untracked_table(shop):
    run(shop, "SELECT undodb.untrack('orders')")
    handle = act(shop, "INSERT INTO customer VALUES (99)")
    run(shop, "INSERT INTO orders VALUES (99, 1, 1)")
    with refused("UD001"):
        undo(shop, handle)
    assert value(shop, "SELECT count(*) FROM orders WHERE customer = 99") == 1


def test_salvage_copies_the_shards_old_rows(shop):
    run(shop, "DELETE FROM orders")
    run(shop, "SELECT undodb.salvage(%s, 'rescued')", [newest(shop)])
    assert value(shop, "SELECT count(*) FROM rescued.orders") == 60


@pytest.mark.parametrize("mode", ["block_writes", "force_logical"])
def test_a_handle_survives_a_shards_move_which_is_no_action(cluster, shop, mode):
    before = snapshot(shop)
    run(shop, "DELETE FROM customer WHERE id < 10")
    handle, source = newest(shop), port_of(shop, "customer", 1)
    [target] = [worker.port for worker in cluster.workers if worker.port != source]
    run(
        shop,
        """SELECT citus_move_shard_placement(get_shard_id_for_distribution_column('customer', 1),
                                             '127.0.0.1', %s, '127.0.0.1', %s, %s)""",
        [source, target, mode],
    )
    assert port_of(shop, "customer", 1) == target
    assert history(shop) == [(36,)]
    result = undo(shop, handle)
    assert (result["rows"], snapshot(shop)) == (36, before)
    assert value(shop, "SELECT undodb.status() -> 'needs_person'") == []
    run(shop, "CALL citus_cleanup_orphaned_resources()")


@pytest.mark.parametrize("mode", ["merge", "merge_by_column"])
def test_a_merge_sees_a_key_pass_just_before_it_locks_the_row(empty, mode):
    for statement in (
        # Finding the row's shard runs its domain's check, which holds the undo at that point.
        """CREATE FUNCTION let_through() RETURNS boolean LANGUAGE sql
           AS 'SELECT true FROM pg_advisory_xact_lock_shared(7)' SET lock_timeout = 0""",
        "CREATE DOMAIN slow AS text CHECK (public.let_through())",
        "CREATE TABLE t (id slow PRIMARY KEY, name text, card text)",
        "SELECT create_distributed_table('t', 'id')",
        "INSERT INTO t SELECT 'a', 'old', 'card' FROM generate_series(1, 1)",
    ):
        run(empty, statement)
    handle = act(empty, "UPDATE t SET name = 'x'")
    waiting = "SELECT EXISTS (SELECT FROM pg_locks WHERE objid = 7 AND NOT granted)"
    with ThreadPoolExecutor() as pool, connect(empty) as app:
        app.execute("SELECT pg_advisory_lock(7)")
        undoing = pool.submit(undo, empty, handle, mode)
        while not (undoing.done() or app.execute(waiting).fetchone()[0]):
            time.sleep(0.01)
        assert not undoing.done()
        app.execute("DELETE FROM t")
        app.execute("INSERT INTO t SELECT 'a', 'x', 'another card' FROM generate_series(1, 1)")
        app.execute("SELECT pg_advisory_unlock(7)")
        with refused("UD001") if mode == "merge" else nullcontext():
            undoing.result()
    assert rows(empty, "SELECT name FROM t") == [("x",)]


def test_the_workers_history_of_a_table_counts_after_it_is_undistributed(shop):
    run(shop, "ALTER TABLE note ADD author text")
    run(shop, "SELECT create_distributed_table('note', 'id')")
    handle = act(shop, "UPDATE note SET body = 'x'")
    run(shop, "DELETE FROM note")
    run(shop, "INSERT INTO note VALUES (1, 'x', 'another')")
    run(shop, "SELECT undistribute_table('note')")
    with refused("UD001", "passed to another row"):
        undo(shop, handle, "merge")
    assert value(shop, """SELECT count(*) FROM undodb.row_versions('note', '{"id": 1}')""") == 3


@pytest.mark.parametrize(
    "later",
    [
        "ALTER TABLE orders DROP CONSTRAINT orders_customer_fkey",
        "DROP TABLE orders",
        "SELECT undistribute_table('customer', true)",
    ],
)
def test_a_cascade_into_an_untracked_table_stays_irreversible_once_its_key_is_gone(shop, later):
    run(shop, "SELECT undodb.untrack('orders')")
    run(shop, "DELETE FROM customer WHERE id = 1")
    handle = newest(shop)
    run(shop, later)
    with refused("UD007", "rows of public.orders"):
        undo(shop, handle)
    assert undo(shop, act(shop, "UPDATE customer SET name = ''"))["rows"] == 19


def test_a_key_that_outlasts_a_schema_change_ends_its_gap_when_the_table_is_tracked(shop):
    run(shop, "SELECT undodb.untrack('orders')")
    run(shop, "ALTER TABLE orders ADD due date")
    run(shop, "CREATE INDEX CONCURRENTLY ON orders (total)")
    run(shop, "SELECT undodb.track('orders')")
    assert undo(shop, act(shop, "DELETE FROM customer WHERE id = 1"))["rows"] == 4
