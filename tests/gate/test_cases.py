"""Every case in cases/statements.toml, and the SQL that real tools send."""

import contextlib
import json
import tomllib

import psycopg
import pytest

import undodb
from tests.support.harness import rows, snapshot, value
from tests.support.paths import CASES_FOLDER

CASES = tomllib.loads((CASES_FOLDER / "statements.toml").read_text(encoding="utf-8"))


def state(dsn):
    return snapshot(dsn), rows(
        dsn, "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = 'public'"
    )


@pytest.fixture
def dsn(installed):
    return installed(CASES["setup"], exclude=("unrecorded",))


@pytest.fixture(params=[True, False], ids=["autocommit", "transaction"])
def conn(request, either, dsn):
    return either(dsn, autocommit=request.param)


def test_reads_run_and_leave_no_action(conn, dsn):
    for statement in CASES["read"] * 2:  # the second time from the cache
        assert conn.execute(statement).action is None, statement
    conn.commit()
    assert value(dsn, "SELECT count(*) FROM undodb.actions") == 0


def test_writes_get_a_handle_that_undoes_them(conn, dsn):
    before = snapshot(dsn)
    for statement in CASES["handle"] * 2:
        action = conn.execute(statement).action
        conn.commit()
        assert action.tier == "reversible", statement
        assert snapshot(dsn) != before, statement
        assert conn.undo(action.handle).status == "undone", statement
        conn.commit()
        assert snapshot(dsn) == before, statement


@pytest.mark.parametrize(("kind", "error"), [("hold", undodb.ApprovalRequired), ("refuse", undodb.Refused)])
def test_holds_and_refusals_change_nothing(conn, dsn, kind, error):
    before = state(dsn)
    for statement in CASES[kind] * 2:
        with pytest.raises(error):
            conn.execute(statement)
        assert conn.execute("SELECT 1").fetchone() == (1,), statement
        conn.commit()
        assert state(dsn) == before, statement
    assert value(dsn, "SELECT count(*) FROM undodb.requests") == (len(CASES["hold"]) if kind == "hold" else 0)


def test_no_read_or_control_that_tools_send_is_held(installed):
    """The tools' own tables are missing here, so the server may object; the guard may not."""
    dsn = installed("")
    sent = {
        each["sql"]
        for each in json.loads((CASES_FOLDER / "tool_statements.json").read_text(encoding="utf-8"))
    }
    harmless = sorted(statement for statement in sent if undodb.classify(statement).tier == "safe")
    assert len(harmless) > 40
    with undodb.connect(dsn, cursor_factory=psycopg.RawCursor) as conn:
        for statement in harmless:
            with contextlib.suppress(
                psycopg.ProgrammingError, psycopg.OperationalError, psycopg.InternalError
            ):
                assert conn.execute(statement).action is None, statement
            conn.rollback()
