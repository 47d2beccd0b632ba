"""A node is killed at each stage of a commit. After Citus's recovery, the rows and the history agree.

A node that waits for a standby which is not there stops just after its own part of the commit is durable.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

import undodb
from tests.cluster.support import copies, history, newest, on
from tests.support.harness import as_role, connect, run, snapshot, undo, value
from tests.support.sessions import sessions
from tests.support.undo_support import refused

WRITE = "DELETE FROM country WHERE code = 'de'"
_WAITING = "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep')"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def want_standby(node, name):
    with connect(node.dsn()) as conn:
        conn.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'")
        conn.execute("SELECT pg_reload_conf()")
        until(lambda: conn.execute("SHOW synchronous_standby_names").fetchone() == (name,))
        conn.execute("CHECKPOINT")  # It is the checkpointer that tells the other processes.


def commit_and_kill(cluster, conn, stage, victim):
    stalled = {"open": None, "prepared": cluster.workers[1], "decided": cluster.coordinator}[stage]
    if stalled:
        want_standby(stalled, "absent")
    with ThreadPoolExecutor(1) as pool:
        try:
            if stalled:
                commit = pool.submit(conn.commit)
                until(lambda: value(stalled.dsn(), _WAITING))
            victim.kill()
            victim.start()
        finally:
            if stalled:
                want_standby(stalled, "")
        with suppress(psycopg.Error):
            commit.result() if stalled else conn.commit()
    conn.close()
    sessions.close()  # Each would fail once, on its cached connection to the killed worker.


def recover(cluster, dsn):
    def is_settled():
        run(dsn, "SELECT recover_prepared_transactions()")
        return not any(value(node.dsn(), "SELECT count(*) FROM pg_prepared_xacts") for node in cluster.nodes)

    until(is_settled)
    assert len(set(copies(dsn, "country"))) == 1


STRIKES = pytest.mark.parametrize(
    ("stage", "victim"), [(stage, victim) for stage in ("open", "prepared", "decided") for victim in (0, 2)]
)


@STRIKES
@pytest.mark.parametrize("opener", [psycopg.connect, undodb.connect], ids=["plain", "gate"])
def test_a_write_has_all_its_history_or_neither(cluster, shop, opener, stage, victim):
    before = snapshot(shop)
    conn = opener(as_role(shop, "app"))
    conn.execute(WRITE)
    commit_and_kill(cluster, conn, stage, cluster.nodes[victim])
    recover(cluster, shop)
    assert history(shop) == [(41,)] * (stage == "decided")
    if stage == "decided":
        assert value(shop, "SELECT count(*) FROM orders") == 30
        undo(shop, newest(shop))
    assert snapshot(shop) == before


@STRIKES
@pytest.mark.parametrize(
    "write", [WRITE, "DELETE FROM customer WHERE id = 2"], ids=["all-nodes", "one-shard"]
)
def test_an_undo_is_whole_or_absent(cluster, shop, write, stage, victim):
    before = snapshot(shop)
    run(shop, write)
    handle, [(changed,)], after = newest(shop), history(shop), snapshot(shop)
    conn = psycopg.connect(shop)
    conn.execute("SELECT undodb.undo(%s)", [handle])
    commit_and_kill(cluster, conn, stage, cluster.nodes[victim])
    recover(cluster, shop)
    if stage == "decided":
        assert history(shop, "rows, state") == [(changed, "undone"), (changed, "in_effect")]
    else:
        assert (snapshot(shop), history(shop, "rows, state")) == (after, [(changed, "in_effect")])
        undo(shop, handle)
    assert snapshot(shop) == before


def test_an_action_that_a_worker_has_only_prepared_is_not_undone_in_part(cluster, shop):
    before, worker = snapshot(shop), cluster.workers[1]
    run(shop, "SELECT undodb.set_policy('lock_wait', '100 ms')")
    conn = psycopg.connect(shop)
    conn.execute("DELETE FROM orders")
    commit_and_kill(cluster, conn, "decided", worker)
    assert value(on(worker, shop), "SELECT count(*) FROM pg_prepared_xacts") > 0
    with refused("55P03", "has yet to commit"):
        undo(shop, newest(shop))
    recover(cluster, shop)
    assert undo(shop, newest(shop))["rows"] == 60
    assert snapshot(shop) == before
