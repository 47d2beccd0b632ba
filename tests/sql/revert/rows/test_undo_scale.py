"""The work that an undo does, counted in rows read, since a clock would make these tests flaky."""

import pytest

from tests.support.harness import act, connect, run, snapshot, undo
from tests.support.undo_support import refused, undo_on

ROWS = 9000  # several of the recorder's batches
TABLES = f"""
    CREATE TABLE t (id int PRIMARY KEY, n int); CREATE TABLE c (id int REFERENCES t);
    INSERT INTO t SELECT n, 0 FROM generate_series(1, {ROWS}) n; ANALYZE t
"""
LONG_HISTORY = """
    WITH made AS (
      INSERT INTO undodb.actions (transaction, ordinal, counts_rows, is_agent_role, actor, db_user)
      SELECT gen_random_uuid(), 1, false, false, 'app', 'app' FROM generate_series(1, 10000) RETURNING id)
    INSERT INTO undodb.changes (action, layout, rows, op, after)
    SELECT id, 0, 1, 'insert', '{"(1,1)"}' FROM made;
    ANALYZE undodb.actions, undodb.changes
"""


def rows_scanned(dsn, handle, on_conflict, tables):
    query = "SELECT sum(pg_stat_get_xact_tuples_returned(rel)) FROM unnest(%s::regclass[]) rel"
    with connect(dsn) as conn, conn.transaction():
        assert undo_on(conn, handle, on_conflict)["status"] == "undone"
        return conn.execute(query, [tables]).fetchone()[0]


@pytest.mark.parametrize("on_conflict", ["fail", "merge"])
def test_a_small_undo_scans_neither_its_table_nor_the_history(lab, on_conflict):
    dsn = lab.build(TABLES)
    run(dsn, LONG_HISTORY)
    handle = act(dsn, "UPDATE t SET n = 1 WHERE id = 5")
    tables = ["t", "t_pkey", "undodb.actions", "undodb.actions_pkey", "undodb.changes", "undodb.changes_pkey"]
    assert rows_scanned(dsn, handle, on_conflict, tables) < 200


@pytest.mark.parametrize("action", ["UPDATE t SET n = 1", "DELETE FROM t", "INSERT INTO t VALUES (0)"])
def test_a_plain_undo_stages_nothing(lab, action):
    handle = act(lab.build(TABLES), action)
    with connect(lab.dsn) as conn:
        undo_on(conn, handle)
        assert conn.execute("SELECT pg_my_temp_schema()").fetchone() == (0,)


def test_a_large_undo_reads_each_row_once(lab):
    dsn = lab.build(TABLES)
    before = snapshot(dsn)
    handle = act(dsn, "UPDATE t SET n = 1")
    assert (
        rows_scanned(dsn, handle, "fail", ["t", "t_pkey"]) <= 2 * ROWS
    )  # the index still has the old versions
    assert snapshot(dsn) == before


def test_one_changed_row_among_many(lab):
    dsn = lab.build(TABLES)
    expected = snapshot(dsn)
    expected["public.t"] = sorted(row.replace("(1,0)", "(1,7)") for row in expected["public.t"])
    handle = act(dsn, "UPDATE t SET n = 1; UPDATE t SET n = 2")
    run(dsn, "UPDATE t SET n = 7 WHERE id = 1")
    with refused("UD001", '"id": 1}'):
        undo(dsn, handle)
    assert [row["key"] for row in undo(dsn, handle, "skip")["skipped"]] == [{"id": 1}]
    assert snapshot(dsn) == expected
