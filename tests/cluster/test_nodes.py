"""Installing on a cluster, and nodes that join, leave or fail."""

import psycopg
import pytest

import undodb
from tests.cluster.support import SHOP, history, kept, newest, on
from tests.support.harness import act, connect, prepare, run, snapshot, undo, value
from tests.support.sessions import sessions
from tests.support.undo_support import refused
from undodb.admin.install import install, uninstall
from undodb.admin.scripts import install_script

REBALANCE = """SELECT rebalance_table_shards(shard_transfer_mode => 'block_writes',
                                             rebalance_strategy => 'by_shard_count')"""


def stock(dsn):
    for statement in SHOP:
        run(dsn, statement)
    return prepare(dsn, "")


def needs_person(dsn):
    return " ".join(value(dsn, "SELECT undodb.status()")["needs_person"])


def check_recording(dsn):
    before = snapshot(dsn)
    assert undo(dsn, act(dsn, "DELETE FROM country"))["rows"] == 82
    assert (snapshot(dsn), needs_person(dsn)) == (before, "")


def test_an_install_covers_every_node_and_an_uninstall_clears_them(cluster, own_database):
    dsn = stock(own_database())
    status = value(dsn, "SELECT undodb.status()")
    assert (len(status["tracked"]), len(status["nodes"])) == (4, 3)
    handle = act(dsn, "DELETE FROM orders")
    prepare(dsn, "")
    assert undo(dsn, handle)["rows"] == 60
    with refused("UD008", "Citus cluster"):
        run(dsn, install_script())
    with pytest.raises(undodb.Refused, match="coordinator"):
        prepare(on(cluster.workers[0], dsn), "")
    with connect(dsn) as conn:
        uninstall(conn)
    left = "SELECT to_regnamespace('undodb'), (SELECT count(*) FROM pg_trigger WHERE tgname ~ '^undodb')"
    for node in cluster.nodes:
        with connect(on(node, dsn)) as conn:
            assert conn.execute(left).fetchall() == [(None, 0)]
    run(dsn, "DELETE FROM country")


def test_a_write_during_the_first_install_is_irreversible(own_database, monkeypatch):
    dsn = own_database()
    for statement in SHOP:
        run(dsn, statement)

    def write(done, total):
        if done == 2:  # customer has its triggers, and orders has none yet.
            run(dsn, "UPDATE customer SET name = ''; UPDATE orders SET total = 0")

    monkeypatch.setattr("undodb.admin.install._MOST_PER_STEP", 1)
    with connect(dsn) as conn:
        install(conn, progress=write)
    assert history(dsn, "rows, tier") == [(20, "irreversible")]
    check_recording(dsn)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_coordinator_may_have_shards(own_database, workers):
    dsn = own_database(workers)
    run(dsn, "SELECT citus_set_node_property(nodename, nodeport, 'shouldhaveshards', true) FROM pg_dist_node")
    check_recording(stock(dsn))


def test_an_install_covers_a_new_worker(cluster, own_database):
    dsn = stock(own_database(workers=1))
    handle = act(dsn, "DELETE FROM orders")
    run(dsn, "SELECT citus_add_node('127.0.0.1', %s)", [cluster.workers[1].port])
    assert "does not cover it yet" in needs_person(dsn)
    prepare(dsn, "")
    run(dsn, REBALANCE)
    assert undo(dsn, handle)["rows"] == 60
    run(dsn, "UPDATE orders SET total = total")
    assert 0 not in kept(cluster, dsn)[1:]
    check_recording(dsn)


def test_shards_that_reach_a_worker_before_undodb_leave_a_gap(cluster, own_database):
    dsn = stock(own_database(workers=1))
    run(dsn, "SELECT citus_add_node('127.0.0.1', %s)", [cluster.workers[1].port])
    run(dsn, REBALANCE)
    handle = act(dsn, "UPDATE orders SET total = 0", "bot")
    with refused("UD008", "Run: undodb install"):
        undo(dsn, handle)
    prepare(dsn, "")
    with refused("UD007", "had shards before undodb covered it"):
        undo(dsn, handle)
    check_recording(dsn)


@pytest.mark.parametrize("installs_first", [True, False])
def test_a_drained_worker_hands_over_its_history(cluster, own_database, installs_first):
    dsn, port = stock(own_database()), cluster.workers[1].port
    run(dsn, "DELETE FROM orders")
    handle = newest(dsn)
    run(dsn, "SELECT citus_drain_node('127.0.0.1', %s, 'block_writes')", [port])
    if installs_first:
        prepare(dsn, "")
    run(dsn, "SELECT citus_remove_node('127.0.0.1', %s)", [port])
    if installs_first:
        assert undo(dsn, handle)["rows"] == 60
    else:
        assert "has left the cluster" in needs_person(dsn)
        prepare(dsn, "")
        assert history(dsn, "tier") == [("irreversible",)]
        with refused("UD007", "left the cluster"):
            undo(dsn, handle)
        run(dsn, "INSERT INTO orders SELECT c, n, 0 FROM generate_series(1, 20) c, generate_series(1, 3) n")
    check_recording(dsn)


def test_nothing_is_undone_while_a_worker_is_down(cluster, own_database):
    dsn = stock(own_database())
    handle = act(dsn, "DELETE FROM orders")
    cluster.workers[1].stop()
    assert f"{cluster.workers[1].port}: It did not answer" in needs_person(dsn)
    with pytest.raises(psycopg.OperationalError):
        undo(dsn, handle)
    cluster.workers[1].start()
    sessions.close()  # Citus has cached their connections to that worker.
    assert undo(dsn, handle)["rows"] == 60


def test_an_install_from_before_citus_keeps_its_history(cluster, own_database):
    dsn = own_database(workers=0)
    run(dsn, "DROP EXTENSION citus; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    handle = act(prepare(dsn, ""), "DELETE FROM t WHERE id = 1")
    with connect(dsn) as conn:
        conn.execute("CREATE EXTENSION citus")
        conn.execute("SELECT citus_set_coordinator_host('127.0.0.1', %s)", [cluster.coordinator.port])
        conn.execute("SELECT citus_add_node('127.0.0.1', %s)", [cluster.workers[0].port])
        install(conn)
        conn.execute("SELECT create_distributed_table('t', 'id')")
    assert undo(dsn, handle)["rows"] == 1
