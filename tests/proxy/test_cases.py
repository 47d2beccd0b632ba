"""The statement and DDL cases end through the proxy as their tables say that they do through the wrapper."""

import re
import tomllib

import psycopg
import pytest

import undodb
from tests.gate.test_cases import CASES, state
from tests.support.harness import connect, prepare, run, snapshot, undo, value
from tests.support.paths import CASES_FOLDER
from tests.support.schemas import loose_dump

pytestmark = pytest.mark.any_postgres

DDL = tomllib.loads((CASES_FOLDER / "ddl.toml").read_text(encoding="utf-8"))


def with_handles(conn):
    """The list that the handles in this connection's notices are added to."""
    handles = []
    conn.add_notice_handler(lambda it: handles.extend(re.findall(r"handle ([\w-]+):", it.message_primary)))
    return handles


@pytest.mark.parametrize("autocommit", [True, False], ids=["autocommit", "transaction"])
def test_statements(serve, installed, autocommit):
    dsn = installed(CASES["setup"], exclude=("unrecorded",))
    with psycopg.connect(serve(dsn), autocommit=autocommit) as conn:
        handles, before = with_handles(conn), snapshot(dsn)
        for statement in CASES["read"] * 2:
            conn.execute(statement)
        conn.commit()
        assert (handles, value(dsn, "SELECT count(*) FROM undodb.actions")) == ([], 0)

        for statement in CASES["handle"]:
            handles.clear()
            conn.execute(statement)
            conn.commit()
            assert (len(handles), snapshot(dsn) != before) == (1, True), statement
            undo(dsn, handles[0])
            assert snapshot(dsn) == before, statement

        before = state(dsn)
        for kind, error in {"hold": undodb.ApprovalRequired, "refuse": undodb.Refused}.items():
            for statement in CASES[kind]:
                with pytest.raises(error):
                    conn.execute(statement)
                conn.commit()
        assert state(dsn) == before
    assert value(dsn, "SELECT count(*) FROM undodb.requests") == len(CASES["hold"])


@pytest.mark.outside_tools
def test_schema_changes(serve, new_database, server, new_role):
    def named(text):
        return text.replace("visitor", visitor)

    visitor = new_role("visitor")
    dsn = prepare(new_database(), named(DDL["setup"]))
    before = loose_dump(server, dsn)
    with connect(serve(dsn)) as conn:
        handles = with_handles(conn)
        for case in [*DDL["unasked"], *DDL["asked"]]:
            handles.clear()
            if case in DDL["asked"]:
                with pytest.raises(undodb.ApprovalRequired):
                    conn.execute(named(case))
                run(dsn, "SELECT undodb.approve(id) FROM undodb.requests WHERE status = 'pending'")
            since = value(dsn, "SELECT clock_timestamp()")
            for script in [case] if isinstance(case, str) else case:
                conn.execute(named(script))
            assert handles, case
            run(dsn, "SELECT undodb.undo_since('bot', %s)", [since])
            assert loose_dump(server, dsn) == before, case
