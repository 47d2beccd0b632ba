"""Values that Postgres computes come back exactly, or the action says that they cannot."""

import pytest

import undodb
from benchmarks.conformance.snapshot import snapshot
from tests.support.harness import act, connect, rows, run, undo

SETUP = """
    CREATE FUNCTION tax(n int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT n';
    CREATE TABLE sale (id int PRIMARY KEY, n int, due int GENERATED ALWAYS AS (tax(n)) STORED);
    INSERT INTO sale VALUES (1, 5); CREATE MATERIALIZED VIEW total AS SELECT sum(id) FROM sale;
    CREATE MATERIALIZED VIEW unfilled AS SELECT id FROM sale WITH NO DATA;
    CREATE TABLE host (id int UNIQUE NOT NULL, is_up boolean, address inet);
    INSERT INTO host VALUES (1, true, '10.0.0.1'); ALTER TABLE host REPLICA IDENTITY USING INDEX host_id_key;
    CREATE FUNCTION refresh() RETURNS trigger LANGUAGE plpgsql
      AS 'BEGIN REFRESH MATERIALIZED VIEW total; RETURN NULL; END';
    CREATE TRIGGER refresh AFTER DELETE ON sale EXECUTE FUNCTION refresh();
"""
REPLACE = "CREATE OR REPLACE FUNCTION tax(n int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT 2 * n'"


@pytest.fixture
def dsn(installed):
    return installed(SETUP)


def reasons(dsn, handle):
    [(tier, listed)] = rows(dsn, "SELECT tier, reasons FROM undodb.history WHERE handle = %s", [handle])
    assert tier == "irreversible"
    return " ".join(listed)


def test_each_is_undone_and_redone(dsn):
    with connect(dsn, options="-c search_path=pg_catalog") as conn:
        before = snapshot(conn)
        for change in (
            f"{REPLACE}; ALTER TABLE sale ADD note text; UPDATE sale SET n = 6",
            "ALTER TABLE sale DROP due, ALTER n TYPE int8, ADD due int8 GENERATED ALWAYS AS (n) STORED",
            "INSERT INTO sale VALUES (2); REFRESH MATERIALIZED VIEW unfilled",
            "CREATE MATERIALIZED VIEW made AS TABLE host; REFRESH MATERIALIZED VIEW made",
            "ALTER TABLE host ALTER id TYPE bigint, ALTER is_up TYPE text, ALTER address TYPE text",
            "ALTER TABLE host ALTER is_up TYPE smallint USING is_up::int::smallint",
        ):
            handle = act(dsn, change)
            after = snapshot(conn)
            undone = undo(dsn, handle)["handle"]
            assert snapshot(conn) == before, change
            with conn.transaction(force_rollback=True):
                conn.execute("SELECT undodb.undo(%s::text)", [undone])
                assert snapshot(conn) == after, change


def test_a_refresh_makes_the_writes_before_it_irreversible(dsn):
    assert act(dsn, "REFRESH MATERIALIZED VIEW total") is None
    for script in ("INSERT INTO sale VALUES (2); REFRESH MATERIALIZED VIEW total", "DELETE FROM sale"):
        handle = act(dsn, script)
        assert "refreshes materialized view public.total" in reasons(dsn, handle)
    assert undo(dsn, handle, "skip")["status"] == "partial"
    assert rows(dsn, "SELECT id FROM sale ORDER BY id") == [(1,), (2,)]


def test_dropping_values_of_a_replaced_function_is_irreversible(dsn):
    run(dsn, REPLACE)
    assert "no longer gives the values" in reasons(dsn, act(dsn, "ALTER TABLE sale DROP due"))


def test_the_wrapper_reports_an_undo_s_schema_changes(dsn):
    with undodb.connect(dsn, autocommit=True) as conn:
        handle = conn.execute("CREATE INDEX by_n ON sale (n)").action.handle
        shown = conn.execute("SELECT undo(%s)", [handle]).action.preview
    assert (shown.tier, shown.schema_changes) == ("reversible", ["drops index public.by_n"])
