"""A script of several transactions does what it does in plain Postgres, with a handle for each."""

import psycopg
import pytest

import undodb
from tests.support.harness import connect, rows, run, snapshot
from tests.support.wrapper import held

SETUP = "CREATE TABLE t (n int PRIMARY KEY); CREATE TABLE loose AS SELECT 1 AS n; CREATE TYPE mood AS ENUM ()"
SCRIPTS = [
    "BEGIN; +1; COMMIT; BEGIN; +2; COMMIT",
    "+1; COMMIT; +2",
    "+1; BEGIN; +2; ROLLBACK; +3",
    "BEGIN; +1; COMMIT; BEGIN; +2",
    "BEGIN; +1; COMMIT; +2; +1; COMMIT; +3",
    "BEGIN; +1; COMMIT; BEGIN; +1; COMMIT",
    'BEGIN; +1; SAVEPOINT "A"; +2; SAVEPOINT a; +3; ROLLBACK TO SAVEPOINT "A"; +4; COMMIT',
    "+1; RESET ALL; +2; SHOW work_mem",
    "+1; RESET ALL; +1",
    "+1; COMMIT; SET work_mem = '1MB'; TABLE t",
]


def outcome(conn, dsn, script):
    try:
        said = [cursor.statusmessage for cursor in conn.execute(script).results()]
    except psycopg.Error as error:
        said = error.sqlstate
    status, committed = conn.info.transaction_status, rows(dsn, "TABLE t ORDER BY n")
    conn.rollback()
    run(dsn, "DELETE FROM t")
    return said, status, committed


@pytest.mark.parametrize("autocommit", [True, False])
def test_scripts_end_as_in_plain_postgres(agent, installed, autocommit):
    dsn = installed(SETUP, exclude=("loose",))
    conn = agent(dsn, autocommit=autocommit)
    with connect(dsn) as plain:
        plain.autocommit = autocommit
        for short in SCRIPTS:
            script = short.replace("+", "INSERT INTO t SELECT ")
            assert outcome(conn, dsn, script) == outcome(plain, dsn, script), short


@pytest.fixture
def dsn(installed):
    return installed(SETUP, exclude=("loose",))


def test_each_body_that_stays_is_announced(either, dsn):
    actions = []
    conn = either(dsn, on_action=actions.append)
    script = SCRIPTS[6] + "; BEGIN; +5; ROLLBACK; +6"
    last = conn.execute(script.replace("+", "INSERT INTO t SELECT ")).action
    assert (len(actions), actions[-1]) == (3, last)
    for action in actions[:3]:  # The undos are announced too.
        conn.undo(action.handle)
    assert rows(dsn, "TABLE t") == []


def test_a_person_is_asked_before_the_first_commit_and_once(agent, dsn):
    script = "BEGIN; INSERT INTO t VALUES (1); COMMIT; BEGIN; DELETE FROM loose; COMMIT"
    before, conn = snapshot(dsn), agent(dsn)
    assert conn.preview(script).needs_approval
    request = held(conn.execute, script)
    assert snapshot(dsn) == before
    run(dsn, "SELECT undodb.approve(%s)", [request.id])
    said = [cursor.statusmessage for cursor in conn.execute(script).results()]
    assert said == ["BEGIN", "INSERT 0 1", "COMMIT", "BEGIN", "DELETE 1", "COMMIT"]
    assert snapshot(dsn) == {"public.t": ["(1)"], "public.loose": []}


def test_a_refusal_anywhere_stops_it_all(agent, dsn):
    with pytest.raises(undodb.Refused):
        agent(dsn).execute("INSERT INTO t VALUES (1); COMMIT; DELETE FROM undodb.changes")
    assert rows(dsn, "TABLE t") == []


def test_a_script_that_needs_its_commits_says_what_stays(agent, dsn):
    conn = agent(dsn)
    rest = "INSERT INTO t SELECT length('glad'::mood::text); DELETE FROM loose"
    with pytest.raises(
        undodb.ApprovalRequired, match=r"first 2 statements are committed \(handles"
    ) as caught:
        conn.execute(f"ALTER TYPE mood ADD VALUE 'glad'; COMMIT; {rest}")
    run(dsn, "SELECT undodb.approve(%s)", [caught.value.request.id])
    conn.execute(rest)
    assert snapshot(dsn) == {"public.t": ["(4)"], "public.loose": []}


def test_a_key_covers_the_whole_script(agent, dsn):
    conn = agent(dsn)
    script = "INSERT INTO t VALUES (1); COMMIT; INSERT INTO t VALUES (2)"
    assert len({conn.execute(script, idempotency_key="k").action.handle for _ in range(2)}) == 1
    with pytest.raises(undodb.Refused, match="one by one"):
        conn.execute("DELETE FROM t; ROLLBACK; DELETE FROM t", idempotency_key="other")
    assert rows(dsn, "TABLE t") == [(1,), (2,)]
