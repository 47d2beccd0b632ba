"""The short form of the fault run, proof that its checks can fail, and the wrapper behind PgBouncer."""

from collections import Counter
from contextlib import closing

import pytest
from psycopg.conninfo import make_conninfo

import undodb
from benchmarks.faults import bank, trial
from benchmarks.faults.audit import Audit
from benchmarks.faults.clients import Agent
from benchmarks.faults.ledger import Attempt, Ledger, Outcome, Strike, Transfer
from benchmarks.faults.pooler import Pooler, find_pgbouncer
from benchmarks.faults.receipts import issue_receipt, valid_receipts
from benchmarks.faults.report import report
from benchmarks.faults.strikes import Aim, Fault
from tests.support.harness import connect, lacks, run, snapshot
from tests.support.recorders import RECORDER
from undodb.admin.server import SUPERUSER, ServerError

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def pgbouncer():
    try:
        find_pgbouncer()
    except ServerError as missing:
        lacks(str(missing))


@pytest.mark.usefixtures("pgbouncer")
def test_the_history_survives_every_fault(server):
    result = trial.run(server.binaries, seed=1, rounds=1, short=True, say=print, recorder=RECORDER)

    assert not {check: found for check, found in result.findings.items() if found}, report(result)
    assert result.audit.undone > 0
    assert result.audit.task_states
    assert all(fault in report(result) for fault in Fault)


def secretly(statement):
    return lambda conn, _: conn.execute(
        f"""SET undodb.own_ddl = on;
            ALTER TABLE accounts DISABLE TRIGGER USER; ALTER TABLE transfers DISABLE TRIGGER USER;
            {statement};
            ALTER TABLE accounts ENABLE TRIGGER USER; ALTER TABLE transfers ENABLE TRIGGER USER"""
    )


def execute(statement):
    return lambda conn, _: conn.execute(statement)


def claim(**changes):
    return lambda _, attempts: vars(attempts[0]).update(changes)


def roll_back_but_keep_the_history(conn, attempts):
    attempts[0].outcome = Outcome.IN_DOUBT
    _, source, target, _ = attempts[0].transfers[0]
    secretly(
        f"""DELETE FROM transfers WHERE id = 1;
            UPDATE accounts SET balance = {bank.OPENING_BALANCE}, last_transfer = NULL
            WHERE id IN ({source}, {target})"""
    )(conn, attempts)


FIRST = "action = (SELECT id FROM undodb.actions ORDER BY created_at LIMIT 1)"
SABOTAGE = {
    "nothing": (execute("SELECT"), set()),
    "an answer is lost": (claim(outcome=Outcome.IN_DOUBT), set()),
    "an acknowledged row is lost": (secretly("DELETE FROM transfers WHERE id = 1"), {"tables", "undo"}),
    "money appears": (secretly("UPDATE accounts SET balance = balance + 1 WHERE id = 1"), {"tables", "undo"}),
    "a failed transfer stays": (claim(outcome=Outcome.FAILED), {"tables", "uncommitted"}),
    "a transfer runs twice": (
        execute("SELECT transfer(reference, source, target, amount) FROM transfers WHERE id = 1"),
        {"tables", "uncommitted"},
    ),
    "history is lost": (execute(f"DELETE FROM undodb.changes WHERE {FIRST}"), {"committed", "undo"}),
    "half of it is lost": (
        execute(f"DELETE FROM undodb.changes WHERE {FIRST} AND op = 'update'"),
        {"committed", "undo"},
    ),
    "a handle is false": (claim(handle="no such handle"), {"committed"}),
    "history outlives a rollback": (roll_back_but_keep_the_history, {"uncommitted", "undo"}),
    "history has no author": (
        execute("UPDATE accounts SET last_transfer = '' WHERE id = 1"),
        {"uncommitted"},
    ),
}


@pytest.mark.parametrize("name", SABOTAGE)
def test_each_check_catches_its_kind_of_damage(installed, tmp_path, name):
    sabotage, expected = SABOTAGE[name]
    dsn, ledger = installed(bank.SCHEMA), Ledger(tmp_path / "ledger")
    with connect(dsn) as conn, closing(Agent("agent", dsn, ledger, seed=1)) as agent:
        start = bank.snapshot(conn)
        agent.transfer_in_one()
        agent.change_mind()
        ledger.read()
        sabotage(conn, ledger.attempts)

        audit = Audit(conn, ledger.attempts)
        checks = {
            "tables": audit.tables_match_the_ledger(),
            "committed": audit.committed_changes_have_history(),
            "uncommitted": audit.uncommitted_changes_have_none(),
            "undo": audit.undoing_everything_gives(start),
        }
        assert {check for check, findings in checks.items() if list(findings)} == expected


TASK_SABOTAGE = {
    "nothing": (execute("SELECT"), {"a": 1}, None),
    "its receipt is void": (execute("SELECT"), {}, "0 receipts"),
    "it has two receipts": (execute("SELECT"), {"a": 2}, "2 receipts"),
    "half of it is gone": (secretly("DELETE FROM transfers WHERE id = 1"), {"a": 1}, "1 transfers"),
    "its client was told that it failed": (claim(outcome=Outcome.FAILED), {"a": 1}, "told otherwise"),
    "it is undone unasked": (execute("SELECT undo(handle) FROM undodb.tasks"), {}, "told otherwise"),
}


@pytest.mark.parametrize("name", TASK_SABOTAGE)
def test_the_check_of_tasks_catches_damage(installed, tmp_path, name):
    sabotage, receipts, finding = TASK_SABOTAGE[name]
    dsn, ledger = installed(bank.SCHEMA, exclude=bank.UNRECORDED), Ledger(tmp_path / "ledger")
    with connect(dsn) as conn, closing(Agent("agent", dsn, ledger, seed=1)) as agent:
        conn.execute(bank.ALLOWANCE)
        agent.run_task([Transfer("a", 1, 2, 2), Transfer("b", 3, 4, 1)])
        ledger.read()
        assert valid_receipts(tmp_path) == {"a": 1}
        sabotage(conn, ledger.attempts)
        undodb.Worker(dsn, [issue_receipt]).run_once()
        found = list(Audit(conn, ledger.attempts).tasks_are_whole(Counter(receipts)))
    assert finding in " ".join(found) if finding else not found


def test_a_fault_that_hurt_no_work_is_a_finding():
    def missed(fault, **ending):
        strike = Strike(fault, Aim.ANY, [Attempt("client", "undo", [], True, **ending)])
        return list(trial.missed([(fault, Aim.ANY)], [strike]))

    assert not missed(Fault.PROMOTION, outcome=Outcome.IN_DOUBT)
    assert missed(Fault.PROMOTION, outcome=Outcome.ACKNOWLEDGED)
    assert not missed(Fault.TIME_OUTS, outcome=Outcome.FAILED, error="57014")
    assert missed(Fault.TIME_OUTS, outcome=Outcome.FAILED, error="UD001")


def test_a_pooler_that_shared_nothing_is_a_finding(installed):
    with connect(installed(bank.SCHEMA)) as conn:
        conn.execute("SELECT transfer('a', 1, 2, 3)")
        assert list(trial.unshared(conn))
        conn.execute("SET application_name = other; SELECT transfer('b', 1, 2, 3)")
        assert not list(trial.unshared(conn))


@pytest.mark.usefixtures("pgbouncer")
def test_approvals_and_schema_changes_work_behind_pgbouncer(server, installed):
    dsn = installed(bank.SCHEMA + "CREATE TABLE visits AS SELECT 1 AS n", exclude=("visits",))
    before = snapshot(dsn)
    with closing(Pooler(server.port, [SUPERUSER])) as pooler:
        pooler.start()
        pooled = make_conninfo(dsn, port=pooler.port)
        with undodb.connect(pooled, actor="bot", autocommit=True, prepare_threshold=None) as conn:
            with conn.transaction(), pytest.raises(undodb.ApprovalRequired) as held:
                conn.execute("DELETE FROM visits")
            # Filing that request took a second server connection, and from now on the two alternate.
            assert len({conn.execute("SELECT pg_backend_pid()").fetchone() for _ in range(4)}) == 2
            run(dsn, "SELECT undodb.approve(%s)", [held.value.request.id])
            assert conn.wait(held.value.request.id).status == "approved"
            assert conn.run_approved(held.value.request.id).rowcount == 1

            calls = [
                *["UPDATE accounts SET balance = balance + 1 WHERE id = 1"] * 7,
                "CREATE INDEX CONCURRENTLY ON accounts (balance)",
                "ALTER TABLE accounts DROP last_transfer",
                "DROP TABLE accounts CASCADE",
            ]
            for handle in reversed([conn.execute(call).action.handle for call in calls]):
                assert conn.undo(handle).status == "undone"
    assert snapshot(dsn) == before | {"public.visits": []}
