"""Undos racing each other and the application. A step waits for the server's state, never for a time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random
from threading import Barrier, Event

import psycopg
import pytest

from tests.support.harness import act, connect, rows, run, snapshot, undo, value
from tests.support.undo_support import act_on, contents, refused, undo_on

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE, n int); INSERT INTO t VALUES (1, 1, 0), (2, 2, 0);
    CREATE TABLE c (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE CASCADE);
    CREATE TABLE bag (n int); INSERT INTO bag VALUES (0)
"""
TRIGGER = """
    CREATE OR REPLACE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TRIGGER nothing AFTER UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION nothing()
"""


class Race:
    """Connections with open transactions, and calls on them that may block."""

    def __init__(self, dsn, stack):
        self.dsn, self._stack = dsn, stack
        self._pool = stack.enter_context(ThreadPoolExecutor(8))
        self._watcher = stack.enter_context(connect(dsn))

    def begin(self, script=""):
        conn = psycopg.connect(self.dsn, options="-cstatement_timeout=60s")
        self._stack.callback(conn.close)
        conn.execute(script)
        return conn

    def start(self, conn, call):
        """Start `call(conn)` and its commit, and return its future once it has had to wait."""

        def work():
            with conn:
                return call(conn)

        pid, future = conn.info.backend_pid, self._pool.submit(work)
        query = (
            "SELECT wait_event_type = 'Lock' OR wait_event = 'PgSleep' FROM pg_stat_activity WHERE pid = %s"
        )
        while self._watcher.execute(query, [pid]).fetchone() != (True,):
            assert not future.done(), f"it did not wait: {future.result()}"
        return future

    def start_undo(self, handle, on_conflict="fail"):
        return self.start(self.begin(), lambda conn: undo_on(conn, handle, on_conflict))


@pytest.fixture
def race(lab):
    with ExitStack() as stack:
        yield Race(lab.build(TABLES), stack)


@pytest.mark.parametrize(("ending", "status"), [("commit", "already_undone"), ("rollback", "undone")])
def test_two_undos_of_one_handle_apply_once(race, ending, status):
    handle = act(race.dsn, "INSERT INTO bag VALUES (0)")
    first = race.begin()
    undo_on(first, handle)
    second = race.start_undo(handle)
    getattr(first, ending)()
    assert second.result()["status"] == status
    assert rows(race.dsn, "TABLE bag") == [(0,)]


@pytest.mark.parametrize("rival", ["transaction", "redo"])
def test_two_handles_for_one_inverse_apply_once(race, rival):
    handle = act(race.dsn, "INSERT INTO bag VALUES (0)")
    if rival == "redo":
        other = undo(race.dsn, undo(race.dsn, handle)["handle"])["handle"]
    else:
        other = value(race.dsn, "SELECT transaction FROM undodb.history WHERE handle = %s", [handle])
    first = race.begin()
    undo_on(first, handle)
    second = race.start_undo(other)
    first.commit()
    assert second.result()["status"] == "already_undone"
    assert rows(race.dsn, "TABLE bag") == [(0,)]


def test_many_undos_at_one_moment_apply_once(race):
    handle = act(race.dsn, "DELETE FROM bag")
    gate = Barrier(6)

    def attempt(_):
        with connect(race.dsn) as conn:
            gate.wait()
            return undo_on(conn, handle)["status"]

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(attempt, range(6))) == ["already_undone"] * 5 + ["undone"]
    assert rows(race.dsn, "TABLE bag") == [(0,)]


RIVALS = {
    "edit": ("UPDATE t SET n = 1", "UPDATE t SET n = 7 WHERE id = 2"),
    "delete": ("UPDATE t SET n = 1", "DELETE FROM t WHERE id = 2"),
    "keyless edit": ("UPDATE bag SET n = 1", "UPDATE bag SET n = 7"),
    "key taken": ("DELETE FROM t", "INSERT INTO t VALUES (9, 2)"),
    "new child": ("INSERT INTO t VALUES (3)", "INSERT INTO c VALUES (1, 3)"),
    "child of a moved key": ("UPDATE t SET id = id - 1", "INSERT INTO c VALUES (1, 1)"),
    "new column": ("INSERT INTO t VALUES (3)", "ALTER TABLE t ADD s text; UPDATE t SET s = 'theirs'"),
    "dropped table": ("DELETE FROM bag", "DROP TABLE bag"),
    "replaced table": (
        "DELETE FROM bag",
        "ALTER TABLE bag RENAME TO old; CREATE TABLE bag (); DROP TABLE old",
    ),
}


@pytest.mark.parametrize(("action", "rival"), RIVALS.values(), ids=RIVALS)
def test_a_write_that_commits_while_the_undo_waits_is_a_conflict(race, action, rival):
    handle = act(race.dsn, action)
    writer = race.begin(rival)
    expected = contents(writer)
    undoing = race.start_undo(handle)
    writer.commit()
    with refused("UD001"):
        undoing.result()
    assert snapshot(race.dsn) == expected


@pytest.mark.parametrize(("action", "rival"), RIVALS.values(), ids=RIVALS)
def test_a_write_that_rolls_back_is_none(race, action, rival):
    before = snapshot(race.dsn)
    handle = act(race.dsn, action)
    writer = race.begin(rival)
    undoing = race.start_undo(handle)
    writer.rollback()
    assert undoing.result()["status"] == "undone"
    assert snapshot(race.dsn) == before


@pytest.mark.parametrize(("on_conflict", "n"), [("skip", 1), ("merge", 0)])
def test_skip_and_merge_see_a_write_that_they_waited_for(race, on_conflict, n):
    handle = act(race.dsn, "UPDATE t SET n = 1")
    writer = race.begin("UPDATE t SET u = 7 WHERE id = 2")
    undoing = race.start_undo(handle, on_conflict)
    writer.commit()
    undoing.result()
    assert rows(race.dsn, "SELECT * FROM t ORDER BY id") == [(1, 1, 0), (2, 7, n)]


def test_a_writer_that_waited_builds_on_the_undo(race):
    run(race.dsn, TRIGGER.format("t"))
    undoer = race.begin()
    undo_on(undoer, act(race.dsn, "UPDATE t SET n = 5"))
    writing = race.start(race.begin(), lambda conn: conn.execute("UPDATE t SET n = n + 1"))
    undoer.commit()
    writing.result()
    assert rows(race.dsn, "SELECT n FROM t") == [(1,), (1,)]


@pytest.mark.parametrize("locks", ["rows", "tables"])
@pytest.mark.parametrize("order", [("t", "bag"), ("bag", "t")], ids="-then-".join)
def test_the_undo_gives_way_in_a_deadlock(race, locks, order):
    if locks == "tables":
        run(race.dsn, TRIGGER.format("t") + ";" + TRIGGER.format("bag"))
    before = snapshot(race.dsn)
    handle = act(race.dsn, "UPDATE t SET n = 1; UPDATE bag SET n = 1")
    application = race.begin(f"UPDATE {order[0]} SET n = n")
    undoing = race.start_undo(handle)
    application.execute(f"UPDATE {order[1]} SET n = n")
    application.commit()
    assert undoing.result()["status"] == "undone"
    assert snapshot(race.dsn) == before


def test_it_gives_way_even_when_its_transaction_holds_earlier_locks(race):
    run(race.dsn, TRIGGER.format("bag") + "; SELECT undodb.set_policy('lock_wait', '1.5 seconds')")
    first, second = act(race.dsn, "UPDATE t SET n = 1"), act(race.dsn, "UPDATE bag SET n = 1")
    undoer = race.begin()
    undo_on(undoer, first)
    application = race.begin("UPDATE bag SET n = 7")
    writing = race.start(application, lambda conn: conn.execute("UPDATE t SET n = 7"))
    with refused("55P03", "Try again"):
        undo_on(undoer, second)
    undoer.rollback()
    writing.result()
    assert rows(race.dsn, "SELECT n FROM t UNION SELECT n FROM bag") == [(7,)]


@pytest.fixture
def eager_autovacuum(server):
    with connect(server.dsn()) as conn:
        conn.execute("ALTER SYSTEM SET autovacuum_naptime = 1")
        conn.execute("SELECT pg_reload_conf()")
        yield
        conn.execute("ALTER SYSTEM RESET autovacuum_naptime")
        conn.execute("SELECT pg_reload_conf()")


@pytest.mark.usefixtures("eager_autovacuum")
def test_a_long_autovacuum_gives_way_to_the_undo(lab):
    dsn = lab.build(f"""
        CREATE TABLE t (id int PRIMARY KEY, n int, filler char(500) DEFAULT '')
        WITH (fillfactor = 10, autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
        {TRIGGER.format("t")}""")
    with connect(dsn) as conn:  # On Postgres 14, a session that stays idle may never report its inserts.
        conn.execute("INSERT INTO t SELECT generate_series(1, 3000)")
    handle = act(dsn, "UPDATE t SET n = 1 WHERE id = 1")
    with connect(dsn) as conn:
        held = "SELECT FROM pg_locks WHERE relation = 't'::regclass AND mode = 'ShareUpdateExclusiveLock'"
        while conn.execute(held).fetchone() is None:
            conn.execute("SELECT pg_sleep(0.05)")
        assert undo_on(conn, handle)["status"] == "undone"


@pytest.mark.parametrize("with_trigger", [False, True], ids=["row locks", "table locks"])
def test_nothing_is_lost_under_stress(lab, with_trigger):
    """Writers add distinct amounts to accounts, in key order, so no two of them can deadlock each other.

    They keep to some of the accounts, so that undos both succeed and meet conflicts.
    """
    dsn = lab.build("""
        CREATE TABLE account (id int PRIMARY KEY, total numeric);
        CREATE TABLE entry (account int REFERENCES account, amount numeric);
        INSERT INTO account SELECT n, 0 FROM generate_series(1, 30) n""")
    if with_trigger:
        run(dsn, TRIGGER.format("account") + ";" + TRIGGER.format("entry"))
    finished = Event()

    def deposit(conn, random, accounts):
        amount = random.randrange(1, 10**12)
        script = "".join(
            f"UPDATE account SET total = total + {amount} WHERE id = {n};"
            f"INSERT INTO entry VALUES ({n}, {amount});"
            for n in sorted(random.sample(range(1, accounts + 1), 2))
        )
        return act_on(conn, script), amount

    def write(seed):
        random, kept = Random(seed), []
        with connect(dsn) as conn:
            while not finished.is_set():
                kept.append(deposit(conn, random, 8)[1])
                finished.wait(0.01)
        return kept

    def write_and_undo(seed):
        random, kept, undone = Random(seed), [], 0
        with connect(dsn) as conn:
            while undone < 8:
                handle, amount = deposit(conn, random, 30)
                try:
                    undo_on(conn, handle, random.choice(["fail", "merge"]))
                    undone += 1
                except psycopg.Error as error:
                    if error.sqlstate not in {"UD001", "55P03"}:
                        raise
                    kept.append(amount)
        return kept

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(write, seed) for seed in (1, 2)]
        try:
            kept = [amount for amounts in pool.map(write_and_undo, (3, 4)) for amount in amounts]
        finally:
            finished.set()
        kept += [amount for writer in writers for amount in writer.result()]

    assert sorted(amount for (amount,) in rows(dsn, "SELECT amount FROM entry")) == sorted(kept * 2)
    entered = "SELECT coalesce(sum(amount), 0) FROM entry WHERE account = id"
    assert rows(dsn, f"SELECT id FROM account WHERE total <> ({entered})") == []
