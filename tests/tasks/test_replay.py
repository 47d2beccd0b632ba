"""What is sent twice runs once: under an idempotency key, or in a task that is resumed."""

from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import psycopg
import pytest
from psycopg.rows import dict_row

import undodb
from tests.support.cli_harness import wait_until
from tests.support.harness import as_role, rows, run, undo, value
from tests.support.outside_world import approve_all, new_world, shop, states, task_state  # noqa: F401
from tests.support.wrapper import held

RAISE = "UPDATE orders SET total = total + %s WHERE id = 1 RETURNING total"


def total(dsn):
    return value(dsn, "SELECT total FROM orders WHERE id = 1")


def begun(conn, **options):
    task = conn.task("Refund", key="k", **options)
    task.begin()
    return task


@pytest.mark.parametrize("statement", [RAISE, "UPDATE orders SET total = total + %s RETURNING total"])
def test_a_retry_under_a_key_runs_nothing_and_gives_the_first_action(dsn, either, statement):
    told = []
    first = either(dsn).execute(statement, [1], idempotency_key="k")
    again = either(dsn, on_action=told.append).execute(statement, [1], idempotency_key="k")
    assert (first.replayed, again.replayed, again.description, again.rowcount) == (
        False,
        True,
        None,
        first.rowcount,
    )
    assert again.action.model_dump(exclude={"preview": "sample"}) == first.action.model_dump(
        exclude={"preview": "sample"}
    )
    assert (total(dsn), told) == (11, [])


def test_a_key_is_for_one_call_of_one_role_within_the_retention(dsn, agent, new_role):
    conn, role = agent(dsn, autocommit=False), new_role()
    conn.execute(RAISE, [1], idempotency_key="k")
    for statement, params in ((RAISE, [2]), ("DELETE FROM visits", None), ("SELECT 1", None)):
        with pytest.raises(undodb.Mismatch, match="another statement"):
            conn.execute(statement, params, idempotency_key="k")
    conn.commit()
    run(dsn, "SELECT undodb.add_agent(%s)", [role])
    agent(as_role(dsn, role)).execute(RAISE, [1], idempotency_key="k")
    run(dsn, "SELECT undodb.set_policy('retention', '0'); SELECT undodb.purge()")
    agent(dsn).execute(RAISE, [1], idempotency_key="k")
    assert total(dsn) == 13


def test_a_key_is_used_by_a_write_of_no_rows_but_not_by_one_that_fails_or_rolls_back(dsn, agent):
    conn = agent(dsn)
    with conn.transaction(force_rollback=True):
        conn.execute(RAISE, [1], idempotency_key="k")
    with pytest.raises(psycopg.errors.NotNullViolation):
        conn.execute(RAISE, [None], idempotency_key="k")
    assert conn.execute("DELETE FROM notes", idempotency_key="k").action is None
    conn.cursor().executemany("INSERT INTO notes (body) VALUES (%s)", [["a"], ["b"]], idempotency_key="many")
    again = conn.cursor()
    again.executemany("INSERT INTO notes (body) VALUES (%s)", [["a"], ["b"]], idempotency_key="many")
    assert (again.rowcount, conn.execute("DELETE FROM notes", idempotency_key="k").replayed) == (2, True)
    assert value(dsn, "SELECT count(*) FROM notes") == 2


def test_a_query_uses_its_key_only_if_running_it_again_would_do_more(dsn, agent):
    run(
        dsn,
        """CREATE SEQUENCE s; CREATE SEQUENCE allowed;
           CREATE FUNCTION rings() RETURNS void LANGUAGE plpgsql AS 'BEGIN NOTIFY bell; END';
           CREATE FUNCTION runs(text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; END';
           CREATE FUNCTION one() RETURNS int LANGUAGE sql AS 'SELECT 1';
           SELECT undodb.allow('function', 'setval')""",
    )
    conn, notes = agent(dsn), []
    conn.add_notify_handler(notes.append)
    conn.execute("LISTEN bell")
    for statement in (
        "SELECT nextval('s')",
        "SELECT setval('allowed', last_value + 1) FROM allowed",
        "SELECT pg_notify('bell', '')",
        "NOTIFY bell",
        "BEGIN; NOTIFY bell; COMMIT",
        "SELECT rings()",
        "SELECT runs('NOTIFY bell')",
    ):
        first, again = (conn.execute(statement, idempotency_key=statement) for _ in range(2))
        assert (first.replayed, again.replayed, again.action) == (False, True, None), statement
    assert rows(dsn, "SELECT s.last_value, a.last_value FROM s, allowed a") == [(1, 2)]
    assert len(notes) == 5
    for statement in ("SELECT 1", "SELECT one()", "SELECT id FROM orders WHERE id = 1 FOR UPDATE") * 2:
        assert conn.execute(statement, idempotency_key="read").fetchall() == [(1,)]


@pytest.mark.parametrize("key", ["", "x" * 501, "a\0", 7])
def test_a_bad_key_is_refused(dsn, agent, key):
    with pytest.raises(psycopg.ProgrammingError, match="1 to 500"):
        agent(dsn).execute(RAISE, [1], idempotency_key=key)


def test_a_second_call_under_a_key_waits_for_the_first(dsn, agent):
    first, second = agent(dsn, autocommit=False), agent(dsn)
    handle = first.execute(RAISE, [1], idempotency_key="k").action.handle
    with ThreadPoolExecutor() as pool:
        racing = pool.submit(second.execute, RAISE, [1], idempotency_key="k")
        wait_until(
            lambda: value(
                dsn, "SELECT count(*) FROM pg_locks WHERE NOT granted AND locktype = 'transactionid'"
            )
        )
        first.commit()
        assert (racing.result().action.handle, total(dsn)) == (handle, 11)


def test_the_retry_of_an_approved_call_asks_nobody(dsn, agent):
    conn = agent(dsn)
    request = held(conn.execute, "DELETE FROM visits", idempotency_key="k")
    approve_all(dsn)
    handle = conn.run_approved(request.id).action.handle
    assert conn.execute("DELETE FROM visits", idempotency_key="k").action.handle == handle


@pytest.mark.parametrize("binary", [False, True])
def test_a_resumed_task_replays_what_it_finished(world, dsn, either, binary):
    returning = """INSERT INTO notes (body) VALUES ('x'), (NULL)
                   RETURNING id, body AS "a ""b"" %", 1.50 AS n, date '2030-01-02' AS day, ARRAY[id] AS ids"""

    def steps(conn, request_id):
        return [
            conn.execute("DELETE FROM notes RETURNING id").fetchall(),
            conn.execute(returning, binary=binary).fetchall(),
            conn.execute(RAISE, [1]).action.handle,
            conn.call(world.open_ticket, "a", request_id=request_id),
            conn.call(world.send_email, "a@example.com"),
            conn.execute(RAISE, [1]).fetchall(),
        ]

    crashed = either(dsn, row_factory=dict_row)
    handle = begun(crashed).handle
    first = steps(crashed, "r1")
    crashed.close()
    assert first[1][0] == {"id": 1, 'a "b" %': "x", "n": Decimal("1.50"), "day": date(2030, 1, 2), "ids": [1]}

    for _ in ("resumed", "kept already"):
        conn = either(dsn, row_factory=dict_row)
        with conn.task("Refund", key="k") as task:
            assert steps(conn, "r2") == first
            conn.execute(RAISE, [1])
        assert (task.handle, task.state, total(dsn)) == (handle, "kept", 13)
    world.work(dsn)
    assert world.log == [("open", "a"), ("mail", "a@example.com")]


def test_a_call_that_differs_is_neither_replayed_nor_run(world, dsn, agent):
    crashed = agent(dsn)
    begun(crashed)
    crashed.execute(RAISE, [1])
    crashed.call(world.open_ticket, "a")
    crashed.close()

    conn = agent(dsn)
    with pytest.raises(undodb.Mismatch, match="another goal"):
        conn.task("Something else", key="k").begin()
    task = begun(conn)
    assert conn.execute("SELECT total FROM orders WHERE id = 1").fetchall() == [(11,)]
    for differing in (
        lambda: conn.execute(RAISE, [2]),
        lambda: conn.execute("DELETE FROM visits"),
        lambda: conn.call(world.open_ticket, "b"),
    ):
        with pytest.raises(undodb.Mismatch, match="differs"):
            differing()
    assert (total(dsn), world.log) == (11, [("open", "a")])

    task.roll_back()
    with conn.task("Refund", key="k") as afresh:
        conn.execute(RAISE, [2])
    assert (afresh.handle != task.handle, total(dsn), world.log[-1]) == (True, 12, ("close", "a"))


def test_a_kept_task_takes_no_new_work_and_stays_kept(world, dsn, agent):
    conn = agent(dsn)
    with conn.task("Refund", key="k") as task:
        conn.execute(RAISE, [1])
    for new in (lambda: conn.execute(RAISE, [2]), lambda: world.open_ticket("a")):
        with pytest.raises(undodb.Mismatch, match="has been kept"), conn.task("Refund", key="k"):
            new()
    assert (task_state(dsn, task.handle), total(dsn)) == ("kept", 11)
    undo(dsn, task.handle)
    with pytest.raises(undodb.Refused, match="kept and then undone"):
        begun(conn)


def test_calls_that_failed_are_tried_again_and_a_cancelled_one_is_not(world, dsn, agent):
    def steps(conn):
        with pytest.raises(psycopg.errors.NotNullViolation):
            conn.execute(RAISE, [None])
        conn.execute(RAISE, [1])
        conn.call(world.send_email, "a@example.com")
        conn.call(world.open_ticket, "a")

    crashed, world.failures["open"] = agent(dsn), [KeyError()]
    begun(crashed)
    with pytest.raises(KeyError):
        steps(crashed)
    crashed.close()
    undo(dsn, value(dsn, "SELECT handle FROM undodb.effects WHERE state = 'held'"))

    conn = agent(dsn)
    with conn.task("Refund", key="k"):
        steps(conn)
    assert (total(dsn), states(dsn)) == (11, ["cancelled", "failed", "done"])


def test_a_call_that_failed_and_then_succeeded_is_not_made_again(world, dsn, agent):
    crashed, world.failures["open"] = agent(dsn), [KeyError()]
    begun(crashed)
    with pytest.raises(KeyError):
        crashed.call(world.open_ticket, "a")
    crashed.call(world.open_ticket, "a")
    crashed.close()

    with agent(dsn).task("Refund", key="k"):
        assert world.open_ticket("a")["title"] == "a"
        with pytest.raises(undodb.Mismatch, match="or the retry"):
            world.open_ticket("a")
    assert world.log == [("open", "a")]


def test_a_step_out_of_order_or_undone_by_another_is_not_replayed(dsn, agent):
    crashed = agent(dsn)
    begun(crashed)
    crashed.execute(RAISE, [1])
    second = crashed.execute("DELETE FROM orders WHERE id = 2").action.handle
    crashed.execute(RAISE, [3])
    crashed.close()
    undo(dsn, second)

    conn = agent(dsn)
    begun(conn)
    with pytest.raises(undodb.Mismatch, match="another order"):
        conn.execute(RAISE, [3])
    assert conn.execute(RAISE, [1]).replayed
    with pytest.raises(undodb.Mismatch, match="has undone"):
        conn.execute("DELETE FROM orders WHERE id = 2")


def test_a_concurrent_statement_that_failed_is_not_replayed_as_done(dsn, agent):
    statement = "CREATE UNIQUE INDEX CONCURRENTLY one_each ON orders (status)"
    crashed = agent(dsn)
    begun(crashed)
    with pytest.raises(psycopg.errors.UniqueViolation):
        crashed.execute(statement)
    crashed.close()

    conn = agent(dsn)
    begun(conn)
    with pytest.raises(undodb.Mismatch):
        conn.execute(statement)


def test_a_statement_that_was_rolled_back_does_not_run_again_before_later_ones(dsn, agent):
    crashed = agent(dsn)
    begun(crashed)
    with crashed.transaction(force_rollback=True):
        crashed.execute(RAISE, [100])
    crashed.execute(RAISE, [1])
    crashed.close()

    conn = agent(dsn)
    with conn.task("Refund", key="k"):
        with pytest.raises(undodb.Mismatch), conn.transaction():
            conn.execute(RAISE, [100])
        assert conn.execute(RAISE, [1]).replayed
    assert total(dsn) == 11


def test_a_failure_that_a_kept_task_caught_is_neither_replayed_nor_tried_again(dsn, agent):
    conn = agent(dsn)
    for error in (psycopg.errors.NotNullViolation, undodb.Mismatch):
        with conn.task("Refund", key="k") as task:
            with pytest.raises(error):
                conn.execute(RAISE, [None])
            conn.execute(RAISE, [1])
        assert (task.state, total(dsn)) == ("kept", 11)


def test_a_replayed_tool_takes_its_own_calls_with_it(world, dsn, agent):
    @undodb.tool(tier="compensable", compensate=id)
    def outer():
        conn.execute(RAISE, [1])
        conn.call(world.open_ticket, "inner")

    conn = agent(dsn)
    begun(conn)
    conn.call(outer)
    conn.close()

    conn = agent(dsn)
    with conn.task("Refund", key="k"):
        outer()
        conn.execute(RAISE, [2])
        world.open_ticket("new")
    assert (total(dsn), world.log) == (13, [("open", "inner"), ("open", "new")])


def test_a_tasks_rollback_frees_its_idempotency_keys(dsn, agent):
    conn = agent(dsn)
    with conn.task("First") as first:
        conn.execute(RAISE, [1], idempotency_key="once")
        first.roll_back()
    with conn.task("Second"):
        conn.execute(RAISE, [1], idempotency_key="once")
    undo(dsn, first.handle)
    assert (conn.execute(RAISE, [1], idempotency_key="once").replayed, total(dsn)) == (True, 11)


def test_a_resumed_staged_task_runs_its_sql_again_and_replays_its_tools(world, dsn, agent):
    for is_last in (False, True):
        conn = agent(dsn)
        task = begun(conn, staged=True)
        conn.execute(RAISE, [1])
        conn.call(world.open_ticket, "a")
        conn.call(world.send_email, "a@example.com")
        task.finish() if is_last else conn.close()
    world.work(dsn)
    assert (total(dsn), world.log) == (11, [("open", "a"), ("mail", "a@example.com")])


def test_a_retry_after_a_time_out_goes_out_under_the_same_key(world, dsn, agent):
    conn, world.failures["open"] = agent(dsn), [TimeoutError(), ConnectionRefusedError()]
    with conn.task("Refund") as task:
        for error in (TimeoutError, ConnectionRefusedError):
            with pytest.raises(error):
                world.open_ticket("a", request_id="first")
        assert world.open_ticket("a", request_id="third")["request_id"] == "first"
    assert (task.state, states(dsn), len(set(world.keys))) == ("kept", ["done"], 1)


def test_an_irreversible_call_in_doubt_is_made_again_only_when_a_person_says_so(world, dsn, agent):
    crashed, world.failures["wire"] = agent(dsn, on_approval=lambda _: True), [TimeoutError()]
    begun(crashed)
    with pytest.raises(TimeoutError):
        crashed.call(world.wire_money, 5)
    crashed.close()

    conn = agent(dsn)
    with conn.task("Refund", key="k") as task:
        assert "may have gone through" in held(world.wire_money, 5).reasons[1]
        assert len(world.keys) == 1
        approve_all(dsn)
        assert world.wire_money(5) == "sent 5"
    assert (task.state, states(dsn), len(set(world.keys))) == ("kept", ["done"], 1)


def test_a_live_task_is_neither_taken_over_nor_rolled_back(world, dsn, agent):
    run(dsn, "SELECT undodb.set_policy('lease', '2 seconds')")
    conn = agent(dsn)
    with conn.task("Refund", key="k") as task:
        conn.execute(RAISE, [1])
        with pytest.raises(undodb.Refused, match="Another process"):  # after longer than the lease
            begun(agent(dsn))
        assert world.work(dsn) == {}
    assert (task.state, total(dsn)) == ("kept", 11)


def test_a_task_that_lost_its_lease_can_add_nothing(world, dsn, agent):
    stalled = agent(dsn)
    task = begun(stalled)
    stalled.execute(RAISE, [1])
    run(dsn, "UPDATE undodb.leases SET expires_at = now()")
    assert world.work(dsn) == {"tasks": 1}
    with pytest.raises(undodb.Refused, match="its process stopped"):
        stalled.execute(RAISE, [1])
    with pytest.raises(undodb.TaskRejected):
        task.finish()
    assert (task.state, total(dsn)) == ("rolled_back", 10)


def test_forget_erases_the_rows_that_a_task_stored(dsn, agent):
    conn = agent(dsn)
    with conn.task("Refund", key="k"):
        conn.execute("UPDATE orders SET status = 'secret' WHERE id = 1 RETURNING status")
    stored = "SELECT results IS NOT NULL FROM undodb.task_calls"
    assert rows(dsn, stored) == [(True,)]
    run(dsn, """SELECT undodb.forget('orders', '{"id": 1}')""")
    assert rows(dsn, stored) == [(False,)]
