"""An approval is bound to its request, works once, expires, and covers no more than the person saw."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import undodb
from tests.support.harness import as_role, connect, rows, run, value
from tests.support.wrapper import held

SETUP = """
    CREATE SEQUENCE marker;
    CREATE TABLE t (id int PRIMARY KEY, n int, secret text);
    INSERT INTO t SELECT g, 0, 'hush' || g FROM generate_series(1, 10) g;
    CREATE TABLE loose (id int);
    CREATE PROCEDURE batches() LANGUAGE plpgsql AS $$ BEGIN DELETE FROM t WHERE id = 1; COMMIT; END $$;
"""
BUMP = "UPDATE t SET n = n + %s"
ESCAPE = "SELECT setval('marker', nextval('marker'))"


@pytest.fixture
def dsn(installed):
    dsn = installed(SETUP, exclude=("loose",))
    run(dsn, "SELECT undodb.set_policy('max_rows', '5')")
    return dsn


@pytest.fixture
def confined_dsn(dsn, new_role):
    role = new_role()
    run(dsn, "SELECT undodb.add_agent(%s)", [role])
    return as_role(dsn, role)


def approve(dsn, request):
    run(dsn, "SELECT undodb.approve(%s)", [request.id])
    return request.id


def total(dsn):
    return value(dsn, "SELECT sum(n) FROM t")


def test_an_approval_is_not_spent_where_one_snapshot_would_keep_it_from_use(installed, agent):
    conn = agent(installed("CREATE SEQUENCE numbers"), autocommit=False, on_approval=lambda _: True)
    conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    with pytest.raises(psycopg.errors.ActiveSqlTransaction, match="READ COMMITTED"):
        conn.execute("SELECT setval('numbers', 9)")
    conn.rollback()
    conn.isolation_level = None
    assert conn.execute("SELECT setval('numbers', 9)").fetchone() == (9,)
    assert conn.execute("SELECT status FROM undodb.requests").fetchall() == [("used",)]


def test_a_request_outlives_the_rollback_and_is_announced_once(either, dsn):
    conn = either(dsn, autocommit=False)
    with connect(dsn) as listener:
        listener.execute("LISTEN undodb_requests")
        request = held(conn.execute, BUMP, [1])
        conn.rollback()
        assert held(conn.execute, BUMP, [1]).id == request.id
        other = held(conn.execute, BUMP, [2])
        assert [note.payload for note in listener.notifies(timeout=30, stop_after=2)] == [
            request.id,
            other.id,
        ]
    assert (request.statement, request.parameters, request.actor) == (
        "UPDATE t SET n = n + $1",
        [["1"]],
        "bot",
    )
    assert (request.preview.rows, request.preview.tables[0].share, len(request.preview.sample)) == (10, 1, 3)


@pytest.mark.parametrize("resend", [False, True])
@pytest.mark.parametrize("autocommit", [True, False])
def test_an_approval_works_once(either, dsn, autocommit, resend):
    conn = either(dsn, autocommit=autocommit)
    request = held(conn.execute, BUMP, [1])
    assert held(conn.run_approved, request.id).id == request.id
    assert conn.wait(request.id, timeout=0.01).status == "pending"
    approve(dsn, request)
    assert conn.wait(request.id, timeout=60).decided_by == "postgres"
    cursor = conn.execute(BUMP, [1]) if resend else conn.run_approved(request.id)
    assert (cursor.rowcount, cursor.action.tier) == (10, "reversible")
    assert held(conn.execute, BUMP, [1]).id != request.id
    conn.commit()

    restored = either(dsn)
    with pytest.raises(undodb.Refused, match="once"):
        restored.run_approved(request.id)
    assert total(dsn) == 10
    assert rows(dsn, "SELECT approved_by FROM undodb.history") == [("postgres",)]
    restored.undo(cursor.action.handle)
    assert total(dsn) == 0


def test_an_approval_is_bound_to_text_parameters_actor_role_and_path(agent, dsn, new_role):
    request_id = approve(dsn, held(agent(dsn).execute, BUMP, [1]))
    run(dsn, "CREATE SCHEMA other")
    held(agent(dsn).execute, BUMP, [2])
    held(agent(dsn).execute, BUMP + " WHERE id > 0", [1])
    held(agent(dsn, options="-c search_path=other,public").execute, BUMP, [1])
    for stranger in (agent(dsn, actor="other"), agent(as_role(dsn, new_role(options="LOGIN SUPERUSER")))):
        held(stranger.execute, BUMP, [1])
        with pytest.raises(undodb.UnknownHandle):
            stranger.run_approved(request_id)
    assert total(dsn) == 0


def test_an_approval_covers_no_more_than_the_person_saw(agent, dsn):
    conn = agent(dsn)
    first = approve(dsn, held(conn.execute, BUMP, [1]))
    run(dsn, "INSERT INTO t VALUES (11, 0)")
    second = held(conn.run_approved, first)
    assert (second.id != first, second.preview.rows, total(dsn)) == (True, 11, 0)

    approve(dsn, second)
    run(dsn, "CREATE RULE r AS ON UPDATE TO t DO ALSO INSERT INTO loose VALUES (1)")
    assert held(conn.run_approved, second.id).preview.tier == "irreversible"
    run(dsn, "DROP RULE r ON t; DELETE FROM t WHERE id = 1")
    assert conn.run_approved(second.id).rowcount == 10


@pytest.mark.parametrize(("policy", "left"), [("two_pass", 3), ("single_pass", 3), ("two_pass", 0)])
def test_a_call_that_has_shrunk_still_uses_its_approval(agent, dsn, confined_dsn, policy, left):
    run(dsn, "SELECT undodb.set_policy('dry_run', %s)", [policy])
    conn = agent(confined_dsn, autocommit=False)
    request_id, other = (approve(dsn, held(conn.execute, BUMP, [by])) for by in (1, 2))
    run(dsn, "DELETE FROM t WHERE id > %s", [left])
    for end, status in ((conn.rollback, "approved"), (conn.commit, "used")):
        assert conn.execute(BUMP, [1]).rowcount == left
        end()
        assert (conn.wait(request_id).status, conn.wait(other).status) == (status, "approved")
    run(dsn, "INSERT INTO t SELECT generate_series(11, 17), 0")
    assert held(conn.execute, BUMP, [1]).id != request_id
    with pytest.raises(undodb.Refused, match="once"):
        conn.run_approved(request_id)
    assert total(dsn) == left


def test_a_rollback_gives_back_an_approval_unless_its_effect_stays(agent, dsn):
    conn = agent(dsn, autocommit=False)
    bump, escape = approve(dsn, held(conn.execute, BUMP, [1])), approve(dsn, held(conn.execute, ESCAPE))
    action = conn.run_approved(escape).action
    assert (action.tier, action.undo_until) == ("irreversible", None)
    conn.run_approved(bump)
    conn.rollback()
    with pytest.raises(undodb.Refused):
        conn.run_approved(escape)
    conn.run_approved(bump)
    conn.execute("UPDATE t SET n = 1 WHERE id < 5")  # the approved rows do not count again
    conn.commit()
    assert (total(dsn), value(dsn, "SELECT last_value FROM marker")) == (10, 1)


@pytest.mark.parametrize(
    "statement", ["UPDATE t SET n = n + 1", ESCAPE + "; UPDATE t SET n = n + 10 WHERE id = 1"]
)
def test_racers_use_an_approval_once(agent, dsn, statement):
    racers = [agent(dsn) for _ in range(4)]
    request_id = approve(dsn, held(racers[0].execute, statement))

    def attempt(conn):
        try:
            return conn.run_approved(request_id).action.rows > 0
        except undodb.Refused:
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(attempt, racers)) == 1
    assert total(dsn) == 10


def test_an_approval_without_counts_keeps_max_rows(agent, dsn):
    conn = agent(dsn)
    statement = ESCAPE + "; DELETE FROM t"
    counted = held(conn.run_approved, approve(dsn, held(conn.execute, statement)))
    assert counted.preview.rows == 10
    approve(dsn, counted)
    action = conn.execute(statement).action
    with pytest.raises(undodb.NotUndoable, match="setval"):
        conn.undo(action.handle)


def test_denial_and_expiry(either, dsn):
    conn = either(dsn)
    request = held(conn.execute, BUMP, [1])
    run(dsn, "SELECT undodb.deny(%s, reason => 'not today')", [request.id])
    for attempt in (lambda: conn.execute(BUMP, [1]), lambda: conn.run_approved(request.id)):
        with pytest.raises(undodb.Denied, match="not today") as caught:
            attempt()
        assert caught.value.reason == "not today"
    with pytest.raises(undodb.Refused):
        approve(dsn, request)

    approved, pending = approve(dsn, held(conn.execute, BUMP, [2])), held(conn.execute, BUMP, [3])
    run(dsn, "UPDATE undodb.approvals SET expires_at = now()")
    with pytest.raises(undodb.Expired):
        conn.run_approved(approved)
    with pytest.raises(undodb.Expired):
        approve(dsn, pending)
    assert held(conn.execute, BUMP, [2]).id != approved
    assert total(dsn) == 0


def test_on_approval(either, dsn, confined_dsn):
    asked = []
    held(either(dsn, on_approval=asked.append).execute, BUMP, [1])
    assert asked[0].preview.rows == 10
    with pytest.raises(undodb.Denied):
        either(dsn, on_approval=lambda _: False).execute(BUMP, [2])
    held(either(confined_dsn, on_approval=lambda _: True).execute, BUMP, [3])
    assert total(dsn) == 0
    either(dsn, on_approval=lambda _: True).execute(BUMP, [4])
    either(confined_dsn, on_approval=lambda request: approve(dsn, request)).execute(BUMP, [5])
    assert total(dsn) == 90


def test_calls_that_no_transaction_can_hold(agent, dsn):
    conn = agent(dsn)
    tiers = {"CALL batches()": "reversible", "DROP DATABASE IF EXISTS nothing_here": "irreversible"}
    for statement, tier in tiers.items():
        request = approve(dsn, held(conn.execute, statement))
        with (
            pytest.raises(psycopg.errors.ActiveSqlTransaction),
            agent(dsn, autocommit=False) as in_transaction,
        ):
            in_transaction.run_approved(request)
        assert conn.run_approved(request).action.tier == tier
    assert value(dsn, "SELECT min(id) FROM t") == 2


def test_executemany_and_copy_can_be_approved(either, dsn):
    cursor = (conn := either(dsn)).cursor()
    many = held(cursor.executemany, "UPDATE t SET n = %s WHERE id = %s", [[1, key] for key in range(1, 9)])
    assert conn.run_approved(approve(dsn, many)).rowcount == total(dsn) == 8

    def copy():
        with cursor.copy("COPY loose FROM STDIN") as data:
            data.write_row([1])

    approve(dsn, held(copy))
    copy()
    assert (cursor.action.tier, cursor.action.rows) == ("irreversible", 1)
    held(copy)


def test_a_masked_column_shows_in_no_request(agent, dsn):
    statement = "UPDATE t SET secret = 'hush-hush' || %s"
    held(agent(dsn).execute, statement, ["hushed"])
    run(dsn, "SELECT undodb.mask('t', 'secret')")
    request = held(agent(dsn).execute, statement, ["hushed too"])
    assert "hush" not in request.model_dump_json() + str(rows(dsn, "TABLE undodb.requests"))
    agent(dsn).run_approved(approve(dsn, request))
    assert value(dsn, "SELECT min(secret) FROM t") == "hush-hushhushed too"


def test_an_agent_role_works_through_the_wrapper(agent, dsn, confined_dsn):
    conn = agent(confined_dsn, autocommit=False)
    conn.undo(conn.execute("DELETE FROM t WHERE id = 1").action.handle)
    request = held(conn.execute, BUMP, [1])
    conn.run_approved(approve(dsn, request))
    conn.commit()
    assert total(dsn) == 10
    assert [
        statement for (statement,) in rows(dsn, "SELECT statement FROM undodb.history ORDER BY created_at")
    ] == [
        "DELETE FROM t WHERE id = ?",
        "SELECT undo(?)",
        "UPDATE t SET n = n + $1",
    ]


def test_an_agent_role_gains_nothing_by_calling_the_gate_itself(agent, dsn, confined_dsn):
    statement = "UPDATE t SET n = n + 1 WHERE id < 8"
    request_id = approve(dsn, held(agent(confined_dsn).execute, statement))
    call = value(confined_dsn, "SELECT undodb._approved_call(%s, 'bot')", [request_id])
    using = json.dumps({"approval": request_id, "call": call}).replace("'", "''")
    begin, finish = "SELECT undodb._begin_write('bot', '', {})", "SELECT undodb._finish_write({})"
    for steps in (
        [begin.format("NULL"), "DELETE FROM t"],
        [begin.format("NULL"), "DELETE FROM t", finish.format("NULL")],
        [begin.format("NULL"), "DELETE FROM t", finish.format("""'{"is_undo": true}'""")],
        [begin.format("NULL"), "DELETE FROM t", begin.format("NULL"), finish.format("NULL")],
        [begin.format("""'{"is_undo": true}'"""), "DELETE FROM t"],
        [begin.format(f"'{using}'"), "UPDATE t SET n = 9 WHERE id < 8", finish.format("NULL")],
        [begin.format(f"'{using}'"), statement, statement, finish.format("NULL")],
        [begin.format(f"'{using}'"), statement, finish.format("NULL"), statement],
    ):
        with pytest.raises(undodb.Error), psycopg.connect(confined_dsn) as conn:  # noqa: PT012
            for step in steps:
                conn.execute(step)
        assert rows(dsn, "SELECT count(*), sum(n) FROM t") == [(10, 0)], steps
