"""Writers whose node has an older view of the catalog than the one by which Citus routed the write."""

import psycopg
import pytest

from tests.cluster.support import history, newest, node_of, port_of
from tests.support.harness import as_role, connect, run, snapshot, undo, value

MOVE = """SELECT citus_move_shard_placement(get_shard_id_for_distribution_column('orders', 1),
                                            '127.0.0.1', {source}, '127.0.0.1', {target}, 'block_writes')"""
SPLIT = "SELECT isolate_tenant_to_new_shard('orders', 1, 'CASCADE', shard_transfer_mode => 'block_writes')"


def tiers_of_app(dsn):
    return [tier for tier, user in history(dsn, "tier, db_user") if user == "app"]


CHANGES = {
    "move": MOVE,
    "split": SPLIT,
    "alter": "ALTER TABLE orders ADD due date",
    "triggers": "SELECT undodb.track('orders')",  # a logical move makes them long after the shard
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_write_to_a_shard_that_changed_after_its_snapshot_is_irreversible(cluster, shop, change):
    run(shop, "ALTER TABLE orders DROP CONSTRAINT orders_customer_fkey")
    if change == "triggers":
        run(shop, "SELECT undodb.untrack('orders')")
    source = port_of(shop, "orders", 1)
    [target] = [worker.port for worker in cluster.workers if worker.port != source]
    with connect(as_role(shop, "app")) as app:
        app.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with app.transaction():
            app.execute("SET LOCAL citus.multi_shard_modify_mode = sequential")
            app.execute("SELECT count(*) FROM undodb.links")  # takes a snapshot on each worker
            run(shop, CHANGES[change].format(source=source, target=target))
            app.execute("INSERT INTO orders VALUES (1, 8)")
        assert tiers_of_app(shop) == ["irreversible"]

        before = snapshot(shop)
        with app.transaction():
            app.execute("INSERT INTO orders VALUES (1, 9)")
    assert undo(shop, newest(shop))["rows"] == 1
    assert snapshot(shop) == before
    run(shop, "CALL citus_cleanup_orphaned_resources()")


def test_a_write_is_irreversible_while_its_node_has_only_prepared_the_shards_move(cluster, shop):
    worker = node_of(cluster, shop, "orders", 1)
    shard = value(shop, "SELECT get_shard_id_for_distribution_column('orders', 1)")
    place = f"UPDATE pg_dist_placement SET groupid = %s WHERE shardid = {shard}"
    group = value(worker, "SELECT groupid FROM pg_dist_local_group")
    run(worker, place, [0])
    with psycopg.connect(worker) as move:
        move.execute(place, [group])
        run(as_role(shop, "app"), "DELETE FROM orders WHERE customer = 1")
    assert tiers_of_app(shop) == ["irreversible"]
