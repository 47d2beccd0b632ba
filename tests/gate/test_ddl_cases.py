"""cases/ddl.toml from a plain client and through the wrapper, and what counts toward max_rows."""

import tomllib

import psycopg
import pytest

from tests.support.harness import connect, run, value
from tests.support.paths import CASES_FOLDER
from tests.support.schemas import loose_dump
from tests.support.wrapper import held

CASES = tomllib.loads((CASES_FOLDER / "ddl.toml").read_text(encoding="utf-8"))
ENTRIES = [
    pytest.param([entry] if isinstance(entry, str) else entry, kind == "asked", id=f"{kind}-{number}")
    for kind in ("unasked", "asked")
    for number, entry in enumerate(CASES[kind])
]


@pytest.fixture(scope="session")
def _visitor(server):
    with connect(server.dsn()) as conn:
        if not conn.execute("SELECT to_regrole('visitor')").fetchone()[0]:
            conn.execute("CREATE ROLE visitor")


def contents(server, dsn):
    """Without the sequences' positions, since an undo never winds one back."""
    return loose_dump(server, dsn).rpartition("\n")[0]


@pytest.mark.usefixtures("_visitor")
@pytest.mark.parametrize(("transactions", "is_asked"), ENTRIES)
def test_case(server, installed, agent, transactions, is_asked):
    requests, before = [], None
    for is_plain in (True, False):
        dsn = installed(CASES["setup"])
        before, start = before or contents(server, dsn), value(dsn, "SELECT now()")
        if is_plain:
            conn, actor = psycopg.connect(dsn, autocommit=True), value(dsn, "SELECT session_user")
        else:
            conn, actor = agent(dsn, on_approval=lambda request: requests.append(request) or True), "bot"
        with conn:
            for transaction in transactions:
                conn.execute(transaction)
        assert value(dsn, "SELECT bool_and(tier = 'reversible') FROM undodb.history")
        assert value(dsn, "SELECT undodb.undo_since(%s, %s)", [actor, start])["status"] == "undone"
        assert contents(server, dsn) == before
    reasons = [reason for request in requests for reason in request.reasons]
    assert len(requests) == is_asked, reasons
    assert all("visitor" in reason and "rows of public." in reason for reason in reasons)


FILLING = """
    CREATE TABLE t (id int PRIMARY KEY, n int, price numeric(6, 2), updated_at timestamptz);
    INSERT INTO t SELECT g, g, 1.5 FROM generate_series(1, 20) g;
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
      AS 'BEGIN NEW.updated_at = clock_timestamp(); RETURN NEW; END';
    CREATE TRIGGER touch BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION touch();
"""


@pytest.fixture
def limited(installed):
    dsn = installed(FILLING)
    run(dsn, "SELECT undodb.set_policy('max_rows', '5')")
    return dsn


def test_filling_ones_own_new_column_does_not_count(agent, limited):
    conn = agent(limited)
    assert conn.execute("ALTER TABLE t ADD a int; UPDATE t SET a = n").action.tier == "reversible"
    conn.execute("ALTER TABLE t ADD b text DEFAULT ''; ALTER TABLE t RENAME b TO c")
    with conn.transaction():
        conn.execute("UPDATE t SET c = 'x, y' WHERE id > 1")
        conn.execute("UPDATE t SET a = 0")
        conn.execute("DELETE FROM t WHERE id > 15")
        held(conn.execute, "DELETE FROM t WHERE id = 1")
    for statement in ("UPDATE t SET a = 1, n = 0", "UPDATE t SET updated_at = NULL", "UPDATE t SET n = 0"):
        held(conn.execute, statement)
    held(agent(limited, actor="other").execute, "UPDATE t SET a = 2")
    run(limited, "SELECT undodb.set_policy('undo_window', '1 millisecond')")
    held(conn.execute, "UPDATE t SET a = 2")


def test_widening_a_type_does_not_count(agent, limited):
    conn = agent(limited)
    held(conn.execute, "ALTER TABLE t ALTER price TYPE int")
    for change in ("n TYPE bigint", "price TYPE numeric(12, 4)", "n TYPE numeric", "n TYPE text"):
        assert conn.execute(f"ALTER TABLE t ALTER {change}").action.tier == "reversible", change
