"""Migrations go through on a cluster, and none of them gets a false handle."""

import pytest

from tests.cluster.support import history, kept, newest, on
from tests.support.harness import act, as_role, connect, rows, run, snapshot, undo, value
from tests.support.undo_support import refused


def check_recording(dsn, table):
    before = snapshot(dsn)
    assert before[f"public.{table}"]
    assert undo(dsn, act(dsn, f"DELETE FROM {table}"))["status"] == "undone"
    assert snapshot(dsn) == before
    assert value(dsn, "SELECT undodb.status()")["unprotected"] == []
    assert value(dsn, "SELECT undodb.status()")["needs_person"] == []


@pytest.mark.parametrize(
    "statement",
    [
        "ALTER TABLE orders ADD due date DEFAULT '2020-01-01'",
        "ALTER TABLE orders DROP total",
        "ALTER TABLE orders ALTER total TYPE int",
        "ALTER TABLE customer RENAME name TO title",
        "CREATE INDEX ON orders (total)",
        "CREATE INDEX CONCURRENTLY ON orders (total)",
        "DROP TABLE orders",
        "CREATE TYPE mood AS ENUM ('sad')",
        "CREATE SCHEMA more",
    ],
)
@pytest.mark.parametrize("role", ["postgres", "app"])
def test_a_change_that_reaches_the_workers_is_irreversible(shop, statement, role):
    with connect(shop) as conn:
        conn.execute("SET undodb.own_ddl = on")
        for grant in ("ALTER TABLE orders OWNER TO app", "ALTER TABLE customer OWNER TO app"):
            conn.execute(grant)
        conn.execute("GRANT CREATE ON DATABASE shared TO app")
    with connect(as_role(shop, role), options="-c statement_timeout=60s") as conn:
        conn.execute(statement)
    assert history(shop, "tier") == [("irreversible",)]
    for mode in ("fail", "skip"):
        with refused("UD007"):
            undo(shop, newest(shop), mode)
    check_recording(shop, "customer")


@pytest.mark.parametrize("role", ["postgres", "app"])
def test_a_truncate_is_undone(shop, role):
    before = snapshot(shop)
    handle = act(as_role(shop, role), "DELETE FROM orders WHERE customer = 1; TRUNCATE country CASCADE")
    assert undo(shop, handle)["rows"] == 82
    assert snapshot(shop) == before


def test_a_truncate_past_max_saved_size_is_irreversible(cluster, shop):
    run(shop, "SELECT undodb.set_policy('max_saved_size', '20 kB')")
    with refused("UD007", "max_saved_size"):
        undo(shop, act(shop, "TRUNCATE orders"))
    assert kept(cluster, shop) == [0, 0, 0]


def test_a_truncate_sent_to_a_worker_is_irreversible(cluster, shop):
    run(on(cluster.workers[0], shop), "BEGIN; DELETE FROM orders WHERE id = 1; TRUNCATE orders; COMMIT")
    assert history(shop, "tier") == [("irreversible",)]


def test_a_plain_tables_schema_change_is_undone(shop):
    before = snapshot(shop)
    assert undo(shop, act(shop, "DROP TABLE note; DELETE FROM orders"))["status"] == "undone"
    assert snapshot(shop) == before
    handle = act(shop, "ALTER TABLE note ADD due date")
    run(shop, "SELECT create_distributed_table('note', 'id')")
    with refused("UD001", "in shards now"):
        undo(shop, handle)


def test_handles_outlast_new_and_renamed_columns(shop):
    run(shop, "DELETE FROM orders WHERE id = 1")
    handle = newest(shop)
    for statement in ("ALTER TABLE orders ADD n int DEFAULT 7", "ALTER TABLE orders RENAME total TO amount"):
        run(shop, statement)
    assert undo(shop, handle)["rows"] == 20
    assert rows(shop, "SELECT amount, n FROM orders WHERE (customer, id) = (3, 1)") == [(3, 7)]


def test_a_renamed_label_is_followed(empty):
    for statement in (
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE TABLE t (id int PRIMARY KEY, m mood)",
        "SELECT create_distributed_table('t', 'id')",
        "INSERT INTO t VALUES (1, 'sad')",
        "ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'",
    ):
        run(empty, statement)
    check_recording(empty, "t")


@pytest.mark.parametrize(
    "calls",
    [
        ["create_distributed_table('note', 'id')"],
        ["create_distributed_table_concurrently('note', 'id')"],
        ["create_reference_table('note')"],
        ["citus_add_local_table_to_metadata('note')"],
        ["create_distributed_table('note', NULL)"],
        ["create_distributed_table('note', 'id', colocate_with => 'none')", "undistribute_table('note')"],
        [
            "create_distributed_table('note', 'id', colocate_with => 'none')",
            "alter_distributed_table('note', shard_count => 3)",
        ],
        [
            "create_distributed_table('note', 'id', colocate_with => 'none')",
            "isolate_tenant_to_new_shard('note', 1, shard_transfer_mode => 'block_writes')",
        ],
    ],
    ids=lambda calls: calls[-1],
)
def test_a_tracked_table_keeps_its_handles_however_it_is_distributed(shop, calls):
    before, handles, notices = snapshot(shop), [], []
    for call in calls:
        handles.append(act(shop, "UPDATE note SET body = body || '+'"))
        with connect(shop) as conn:
            conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
            conn.execute(f"SELECT {call}")
        run(shop, "CALL citus_cleanup_orphaned_resources()")
    assert [each for each in notices if "undodb" in each] == []
    others = "SELECT DISTINCT tier FROM undodb.history WHERE handle <> ALL (%s)"
    assert rows(shop, others, [handles]) in ([], [("irreversible",)])
    for handle in reversed(handles):
        undo(shop, handle)
    assert snapshot(shop) == before
    check_recording(shop, "note")


def test_new_partitions_are_recorded(empty):
    for statement in (
        "CREATE TABLE event (tenant int, day date, PRIMARY KEY (tenant, day)) PARTITION BY RANGE (day)",
        "SELECT create_distributed_table('event', 'tenant')",
        "SELECT create_time_partitions('event', '1 month', '2024-03-01', '2024-01-01')",
        "INSERT INTO event SELECT n, date '2024-01-25' + n FROM generate_series(1, 12) n",
    ):
        run(empty, statement)
    check_recording(empty, "event_p2024_02")
    before = snapshot(empty)
    assert undo(empty, act(empty, "UPDATE event SET day = day + 10"))["status"] == "undone"
    assert snapshot(empty) == before


def test_a_schema_of_shards_is_recorded(empty):
    with connect(empty) as conn:
        conn.execute("SET citus.enable_schema_based_sharding = on")
        for statement in (
            "CREATE SCHEMA tenant",
            "CREATE TABLE tenant.t (id int)",
            "INSERT INTO tenant.t VALUES (1)",
        ):
            conn.execute(statement)
    assert undo(empty, newest(empty))["rows"] == 1


def test_triggers_that_are_switched_off_are_reported_and_mended(shop):
    run(shop, "ALTER TABLE orders DISABLE TRIGGER ALL")
    assert [each["table"] for each in value(shop, "SELECT undodb.status()")["unprotected"]] == [
        "public.orders"
    ]
    run(shop, "SELECT undodb.track('orders')")
    check_recording(shop, "orders")


def test_guard_drops_keeps_a_sharded_table(shop):
    run(shop, "SELECT undodb.set_policy('guard_drops', 'on')")
    for statement in ("DROP TABLE orders", "ALTER TABLE orders DROP total"):
        with refused("UD005", "guard_drops"):
            run(shop, statement)


@pytest.mark.parametrize(
    "call",
    [
        "undodb.as_of(NULL::orders, now())",
        "undodb.rewind(now())",
        "undodb.rewind(now(), 'orders')",
        "undodb.track('orders', true)",
        "undodb.add_agent('app')",
        "undodb.exempt('app')",
        "undodb.set_policy('max_history_size', '1 GB')",
    ],
)
def test_what_a_cluster_cannot_do_is_refused(shop, call):
    with refused("0A000", "Citus"):
        run(shop, f"SELECT {call}")
        run(shop, "CALL citus_cleanup_orphaned_resources()")
