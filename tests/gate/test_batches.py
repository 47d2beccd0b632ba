"""A procedure that commits as it goes gets one handle."""

import threading

import psycopg
import pytest

from tests.support.harness import connect, rows, run, snapshot, value
from tests.support.wrapper import held

SETUP = """
    CREATE TABLE t AS SELECT id, 0 AS n FROM generate_series(1, 6) id; ALTER TABLE t ADD PRIMARY KEY (id);
    CREATE TABLE other (n int); CREATE TABLE loose (n int);
    CREATE PROCEDURE bump(fails_at int DEFAULT 0) LANGUAGE plpgsql AS $$ BEGIN
      FOR batch IN 1..3 LOOP
        UPDATE t SET n = n + 1 WHERE id <= 2 * batch;
        PERFORM 1 / (batch - fails_at), pg_advisory_xact_lock_shared(batch);
        COMMIT;
      END LOOP;
      DELETE FROM t WHERE id = 6;
    END $$;
"""


@pytest.fixture
def dsn(installed):
    return installed(SETUP, exclude=("loose",))


@pytest.mark.parametrize(
    ("statement", "count"),
    [("CALL bump()", 13), ("DO $$ BEGIN DELETE FROM t; COMMIT; INSERT INTO other VALUES (1); END $$", 7)],
)
def test_one_handle_undoes_every_batch(either, dsn, statement, count):
    before, conn = snapshot(dsn), either(dsn, application_name="shop")
    action = conn.execute(statement).action
    assert (action.tier, action.rows) == ("reversible", count)
    assert rows(dsn, "SELECT DISTINCT actor, application FROM undodb.history") == [("bot", "shop")]
    assert conn.execute("SHOW application_name").fetchone() == ("shop",)
    conn.undo(action.handle)
    assert snapshot(dsn) == before


def test_what_others_write_meanwhile_is_no_part_of_it(agent, dsn):
    conn, actions = agent(dsn), []
    with connect(dsn) as blocker:
        blocker.execute("SELECT pg_advisory_lock(2)")
        call = threading.Thread(target=lambda: actions.append(conn.execute("CALL bump()").action))
        call.start()
        while call.is_alive() and not value(dsn, "SELECT pg_blocking_pids(%s)", [conn.pgconn.backend_pid]):
            call.join(0.01)
        blocker.execute("INSERT INTO other VALUES (1)")
    call.join()
    conn.undo(actions[0].handle)
    assert rows(dsn, "SELECT count(*), sum(n), (TABLE other) FROM t") == [(6, 0, 1)]


def test_the_batches_before_a_failure_have_a_handle(agent, dsn):
    before, conn = snapshot(dsn), agent(dsn)
    with pytest.raises(psycopg.errors.DivisionByZero) as caught:
        conn.execute("CALL bump(%s)", [3], idempotency_key="k")
    assert value(dsn, "SELECT sum(n) FROM t") == 6
    conn.undo(caught.value.__notes__[0].split()[-1].rstrip("."))
    assert snapshot(dsn) == before
    handles = {conn.execute("CALL bump()", idempotency_key="k").action.handle for _ in range(2)}
    assert (len(handles), value(dsn, "SELECT max(n) FROM t")) == (1, 3)


def test_tables_that_could_pass_max_rows_need_a_person(agent, dsn):
    run(dsn, "SELECT undodb.set_policy('max_rows', '5')")
    before, conn = snapshot(dsn), agent(dsn)
    request = held(conn.execute, "CALL bump()")
    assert (request.preview.tier, "public.t" in request.reasons[0]) == ("reversible", True)
    assert snapshot(dsn) == before
    run(dsn, "SELECT undodb.approve(%s)", [request.id])
    handle = conn.execute("CALL bump()").action.handle
    assert value(dsn, "SELECT bool_and(approved_by IS NOT NULL) FROM undodb.history")
    conn.undo(handle)
    assert snapshot(dsn) == before
    held(conn.execute, "CALL bump()")


def test_a_tasks_rollback_takes_every_batch(agent, dsn):
    before, conn = snapshot(dsn), agent(dsn)

    def fail():
        with conn.task("bump"):
            conn.execute("CALL bump()")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert snapshot(dsn) == before


def test_batches_that_may_go_unrecorded_are_irreversible(agent, dsn):
    run(dsn, "SELECT undodb.track('other', true)")
    for first in (
        "DELETE FROM loose",
        "DELETE FROM other",
        "SET LOCAL application_name = 'x'",
        "DROP TABLE other",
        "EXECUTE 'SELECT ' || 1",
    ):
        statement = f"DO $$ BEGIN {first}; DELETE FROM t; COMMIT; END $$"
        assert held(agent(dsn).execute, statement).preview.tier == "irreversible", first
