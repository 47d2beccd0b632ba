"""Where a cluster keeps its history, and how the coordinator shows it."""

import json
from datetime import timedelta

import psycopg
import pytest

from tests.cluster.support import history, kept, newest, on, port_of, wipe
from tests.support.harness import act, as_role, connect, rows, run, snapshot, undo, value
from tests.support.undo_support import refused


def test_each_node_keeps_the_history_of_its_own_shards(cluster, shop):
    run(shop, "UPDATE customer SET name = 'x'")
    ports = [port_of(shop, "customer", key) for key in range(1, 21)]
    assert kept(cluster, shop) == [ports.count(node.port) for node in cluster.nodes]
    assert history(shop) == [(20,)]
    assert len(rows(shop, "SELECT * FROM undodb.diff(%s)", [newest(shop)])) == 20
    assert value(shop, "SELECT count(*) FROM undodb.actions") == 0  # Reading has moved nothing.


def test_a_reference_tables_change_counts_once_with_its_cascades(shop):
    run(shop, "DELETE FROM country WHERE code = 'de'")
    counted = "SELECT table_name, count(*) FROM undodb.diff(%s) GROUP BY 1 ORDER BY 1"
    assert history(shop) == [(41,)]
    assert rows(shop, counted, [newest(shop)]) == [
        ("public.country", 1),
        ("public.customer", 10),
        ("public.orders", 30),
    ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("entry", [0, 1], ids=["coordinator", "worker"])
def test_a_transaction_is_one_action_wherever_it_enters_and_writes(cluster, shop, entry, order):
    before = snapshot(shop)
    writes = [
        "UPDATE country SET name = 'x'",
        "DELETE FROM orders WHERE id = 1",
        "UPDATE customer SET name = ''",
    ]
    writes += ["UPDATE note SET body = ''"] * (entry == 0)
    with psycopg.connect(on(cluster.nodes[entry], shop)) as conn:
        conn.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")  # Citus asks for it.
        for write in writes[::order]:
            conn.execute(write)
    assert history(shop) == [(42 + (entry == 0),)]
    assert undo(shop, newest(shop))["status"] == "undone"
    assert snapshot(shop) == before


def test_several_connections_to_a_node_do_not_wait_for_each_other(shop):
    run(
        shop,
        "SET citus.force_max_query_parallelization = on; SET statement_timeout = '30s'; DELETE FROM customer",
    )
    assert history(shop) == [(80,)]


@pytest.mark.parametrize("table", ["country (code)", "customer (id)"])
def test_a_copy_is_recorded(shop, table):
    before = snapshot(shop)
    with connect(shop) as conn, conn.cursor().copy(f"COPY {table} FROM STDIN") as copy:
        for key in range(100, 2600):
            copy.write_row([key])
    assert undo(shop, newest(shop))["rows"] == 2500
    assert snapshot(shop) == before


def test_a_call_that_citus_hands_to_a_worker_is_one_action(shop):
    run(
        shop,
        """CREATE PROCEDURE leave(who int) LANGUAGE plpgsql AS $$ BEGIN
           DELETE FROM public.customer WHERE id = who;
           UPDATE public.orders SET total = 0 WHERE id = 1; END $$""",
    )
    run(shop, "SELECT create_distributed_function('leave(int)', 'who', colocate_with => 'customer')")
    run(wipe(shop, tables=False), "CALL leave(1)")
    assert history(shop) == [(23,)]


def test_lone_statements_are_actions_of_their_own(shop):
    with connect(shop) as conn:
        for key in (1, 1, 2):
            conn.execute("UPDATE customer SET name = name || '+' WHERE id = %s", [key])
    assert history(shop) == [(1,), (1,), (1,)]


def test_what_is_rolled_back_leaves_nothing(cluster, shop):
    with connect(shop) as conn, conn.transaction():
        conn.execute("UPDATE customer SET name = 'kept' WHERE id = 1")
        with conn.transaction(force_rollback=True):
            conn.execute("SELECT undodb.begin_action('bot'); DELETE FROM orders")
        conn.execute("UPDATE customer SET name = 'kept' WHERE id = 2")
    assert history(shop, "actor, rows") == [("postgres", 2)]
    assert sum(kept(cluster, shop)) == 2


def test_named_actions_divide_a_transaction(shop):
    with connect(as_role(shop, "app")) as conn, conn.transaction():
        conn.execute("DELETE FROM orders WHERE id = 1")
        [(handle,)] = conn.execute("SELECT undodb.begin_action('bot')")
        conn.execute("DELETE FROM orders WHERE id = 2 AND customer < 4")
    assert history(shop, "actor, rows") == [("app", 20), ("bot", 3)]
    assert undo(shop, handle)["rows"] == 3
    assert value(shop, "SELECT count(*) FROM orders") == 40


def test_the_current_handle_needs_a_write(shop):
    assert act(shop, "SELECT count(*) FROM orders") is None
    app = as_role(shop, "app")
    assert act(app, "DELETE FROM orders WHERE customer = 1") == newest(app)


def test_a_role_reaches_only_its_own_actions(shop):
    app = as_role(shop, "app")
    run(shop, "DELETE FROM orders WHERE customer = 1")
    others = newest(shop)
    run(app, "DELETE FROM orders WHERE customer = 2")
    assert history(app, "db_user") == [("app",)]
    for call in ("undodb.diff(%s)", "undodb.undo(%s)"):
        with refused("UD003"):
            run(app, f"SELECT {call}", [others])
    with refused("42501"):
        run(app, "SELECT undodb._take_from_node('{}')")
    assert undo(app, newest(app))["rows"] == 3


def test_masks_hold(shop):
    run(shop, "SELECT undodb.mask('customer', 'card')")
    run(shop, "DELETE FROM customer WHERE id = 1")
    query = "SELECT before ->> 'card' FROM undodb.diff(%s) WHERE table_name = 'public.customer'"
    assert value(shop, query, [newest(shop)]) == "***"


def test_pages_of_a_diff_make_up_the_whole(shop):
    handle = act(shop, "UPDATE note SET body = ''; UPDATE orders SET total = 0")
    query = "SELECT key FROM undodb.diff(%s, %s, %s)"
    pages = [key for skipped in range(0, 70, 7) for key in rows(shop, query, [handle, 7, skipped])]
    assert pages == rows(shop, query, [handle, None, 0])
    assert len(pages) == 61


def test_a_search_reaches_the_shards(shop):
    renamed = act(shop, "UPDATE customer SET name = 'Zoe' WHERE id = 3")
    run(shop, "UPDATE orders SET total = 0")
    zeroed = newest(shop)

    def found(filters):
        return [handle for (handle,) in rows(shop, f"SELECT handle FROM undodb.search({filters})")]

    assert found("") == [zeroed, renamed]
    assert found("'zoe'") == found("tbl => 'customer'") == found("column_name => 'name'") == [renamed]
    assert found("min_rows => 60") == found("max_actions => 1") == [zeroed]
    versions = """SELECT handle FROM undodb.row_versions('orders', '{"customer": 2, "id": 1}')"""
    assert rows(shop, versions) == [(zeroed,)]


def test_a_search_goes_back_until_its_page_is_full(shop):
    run(as_role(shop, "app"), "DELETE FROM orders WHERE customer = 1")
    with connect(shop) as conn:
        for key in range(40):
            conn.execute("UPDATE customer SET name = 'x' WHERE id = %s", [key % 20 + 1])
    everything = rows(shop, "SELECT handle, created_at FROM undodb.history")
    page = "SELECT handle, created_at FROM undodb.search(actor => %s, until => %s, max_actions => %s)"
    assert rows(shop, page, [None, None, 3]) == everything[:3]
    assert rows(shop, page, [None, everything[10][1], 3]) == everything[10:13]
    assert rows(shop, page, ["app", None, 1]) == everything[-1:]


def test_forget_erases_on_every_node(cluster, shop):
    run(shop, "UPDATE customer SET name = 'x'")
    erased = newest(shop)
    run(shop, "UPDATE customer SET name = 'y' WHERE id = 8")
    assert value(shop, "SELECT undodb.forget('customer', %s)", [json.dumps({"id": 7})]) == 1
    for node in cluster.nodes:
        for table in ("changes", "shard_changes"):
            assert (
                value(on(node, shop), f"SELECT count(*) FROM undodb.{table} c WHERE c::text ~ 'card7'") == 0
            )
    assert history(shop) == [(19,), (1,)]
    with refused("UD007", "erased"):
        undo(shop, erased)


def test_a_purge_takes_whole_transactions_from_every_node(cluster, shop):
    for _ in range(3):
        run(shop, "UPDATE orders SET total = total + 1")
    act(shop, "UPDATE note SET body = ''; UPDATE customer SET name = ''", "bot")
    run(shop, "SELECT undodb.set_policy('undo_window', '1 ms'), undodb.set_policy('retention', '1 ms')")
    assert value(shop, "SELECT undodb.purge(1)") == 1
    assert history(shop) == [(60,), (60,), (21,)]
    while value(shop, "SELECT undodb.purge()"):
        pass
    assert (history(shop), kept(cluster, shop)) == ([], [0, 0, 0])


def test_a_paused_role_cannot_write_to_shards(shop):
    app, write = as_role(shop, "app"), "DELETE FROM orders WHERE customer = 1"
    run(shop, "SELECT undodb.pause('app')")
    with refused("UD005", "app is paused"):
        run(app, write)
    run(shop, "SELECT undodb.resume('app')")
    run(app, write)


def test_the_consoles_summaries_count_the_shards(shop):
    one = act(shop, "UPDATE customer SET name = 'x' WHERE id = 1")
    run(shop, "DELETE FROM customer WHERE id = 2")
    handles = [one, newest(shop)]
    outlines = dict(rows(shop, "SELECT handle, tables FROM undodb._outlines(%s)", [handles]))
    assert {each["table"]: each["deleted"] for each in outlines[handles[1]]} == {
        "public.customer": 1,
        "public.orders": 3,
    }
    assert rows(shop, "SELECT handle, key FROM undodb._single_changes(%s)", [handles]) == [(one, {"id": 1})]


def test_the_undo_window_counts_from_the_write(shop):
    run(shop, "DELETE FROM orders")
    assert history(shop, "undo_until - created_at") == [(timedelta(hours=24),)]
