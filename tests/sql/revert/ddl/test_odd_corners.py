"""Each change is either undone exactly, or irreversible from the start."""

import pytest

import undodb
from benchmarks.conformance.snapshot import snapshot
from tests.support.harness import act, connect, rows, run, undo, value

LATEST = "SELECT handle, reasons FROM undodb.history ORDER BY created_at DESC LIMIT 1"
PARTITIONED = """
    CREATE TABLE log (day int) PARTITION BY LIST (day);
    CREATE TABLE log_1 PARTITION OF log (PRIMARY KEY (day)) FOR VALUES IN (1);
"""
KEYED = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (a int REFERENCES a INITIALLY DEFERRED);"
ALIASED = "CREATE TABLE t (a int, b int, c int); CREATE VIEW v AS SELECT q, r FROM t x (p, q, r)"
OWNED = "CREATE FUNCTION f(int) RETURNS int {}; ALTER FUNCTION f OWNER TO pg_monitor"
LEAKPROOF = OWNED.format("STRICT LEAKPROOF RETURN 1")

EXACT = {
    "concurrent detach": (PARTITIONED, "ALTER TABLE log DETACH PARTITION log_1 CONCURRENTLY"),
    "adopted key": (PARTITIONED, "CREATE UNIQUE INDEX ON log (day)"),
    "partition's own NOT NULL": (
        "CREATE TABLE t (n int NOT NULL) PARTITION BY LIST (n);"
        "CREATE TABLE part PARTITION OF t (n NOT NULL) DEFAULT",
        "DROP TABLE t",
    ),
    "child's own NOT NULL": (
        "CREATE TABLE t (n int); CREATE TABLE child (n int NOT NULL) INHERITS (t)",
        "ALTER TABLE t ALTER n SET NOT NULL",
    ),
    "inherited NOT VALID check": (
        "CREATE TABLE t (n int); CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (99);"
        "ALTER TABLE t ADD CHECK (n < 10) NOT VALID",
        "DELETE FROM child",
    ),
    "nested AND": (
        "CREATE TABLE t (n int CHECK (n BETWEEN 1 AND 5 AND n <> 3), s text DEFAULT '((a AND b)) AND (');"
        "CREATE VIEW v AS SELECT FROM t WHERE n NOT BETWEEN 1 AND 2 OR s = ')) OR '",
        "DROP TABLE t CASCADE",
    ),
    "leakproof dropped": (LEAKPROOF, "DROP FUNCTION f"),
    "leakproof taken": (LEAKPROOF, "ALTER FUNCTION f NOT LEAKPROOF"),
    "procedures alike": (
        "CREATE PROCEDURE p(OUT a int, b int) LANGUAGE sql AS 'SELECT 1'",
        "CREATE PROCEDURE p(a int, b int) LANGUAGE sql AS ''; COMMENT ON PROCEDURE p(IN int, IN int) IS 'x'",
    ),
    "sound foreign key": (
        KEYED + "INSERT INTO a VALUES (1)",
        "INSERT INTO b VALUES (1); DROP TABLE a CASCADE",
    ),
}
IRREVERSIBLE = {
    "depends on it": (
        PARTITIONED + "CREATE TABLE b (day int REFERENCES log_1)",
        "CREATE UNIQUE INDEX ON log (day)",
    ),
    "has a FROM clause": (
        PARTITIONED + "CREATE TABLE t (day int); CREATE CONSTRAINT TRIGGER c AFTER UPDATE ON log FROM t "
        "FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        "ALTER TABLE log ATTACH PARTITION t DEFAULT",
    ),
    "temporary object": ("SELECT", "CREATE TEMP TABLE t (); CREATE FUNCTION f(t) RETURNS int RETURN 1"),
    "rows break it": (
        KEYED + "SET session_replication_role = replica; INSERT INTO b VALUES (1)",
        "DROP TABLE b",
    ),
    "b_a_fkey": (KEYED, "INSERT INTO b VALUES (1); DROP TABLE a CASCADE"),
    "by position": (ALIASED, "DROP VIEW v; ALTER TABLE t DROP b"),
    "casts a row": (
        "CREATE TABLE t (n int); CREATE TABLE u (n int CHECK (ROW(n)::t IS NOT NULL))",
        "DROP TABLE u",
    ),
    "use its language": (OWNED.format("LANGUAGE internal AS 'int4abs'"), "DROP FUNCTION f"),
}


def version(dsn):
    return int(value(dsn, "SHOW server_version_num")) // 10000


@pytest.mark.parametrize("name", EXACT)
def test_it_is_undone_exactly(installed, name):
    dsn, (setup, change) = installed(""), EXACT[name]
    run(dsn, setup)
    with connect(dsn, options="-c search_path=pg_catalog") as conn:
        before = snapshot(conn)
        run(dsn, change)
        assert snapshot(conn) != before
        undo(dsn, rows(dsn, LATEST)[0][0])
        assert snapshot(conn) == before


@pytest.mark.parametrize("reason", IRREVERSIBLE)
def test_it_is_irreversible_from_the_start(installed, reason):
    dsn, (setup, change) = installed(""), IRREVERSIBLE[reason]
    run(dsn, setup)
    run(dsn, change)
    assert reason in str(rows(dsn, LATEST)[0][1])


def test_not_null_over_a_partitions_own_key(installed):
    dsn = installed(PARTITIONED)
    handle = act(dsn, "ALTER TABLE log ALTER day SET NOT NULL")
    if version(dsn) < 18:
        assert "whose key needs it" in str(rows(dsn, LATEST)[0][1])
    else:
        assert undo(dsn, handle)["status"] == "undone"


def test_a_view_is_not_made_again_over_reordered_columns(installed):
    dsn = installed(ALIASED)
    handle = act(dsn, "DROP VIEW v")
    undo(dsn, act(dsn, "ALTER TABLE t DROP b"))
    with pytest.raises(undodb.Conflict, match="by position"):
        undo(dsn, handle)


def test_an_adopting_index_does_not_take_a_later_foreign_key_with_it(installed):
    dsn = installed(PARTITIONED)
    handle = act(dsn, "CREATE UNIQUE INDEX ON log (day)")
    run(dsn, "CREATE TABLE b (day int REFERENCES log (day))")
    with pytest.raises(undodb.Conflict, match="added later"):
        undo(dsn, handle)


def test_the_recorder_does_not_keep_a_table_from_becoming_a_view(installed):
    dsn = installed("CREATE TABLE t (n int)")
    if version(dsn) >= 16:
        pytest.skip("Postgres 16 no longer turns tables into views.")
    run(dsn, 'CREATE RULE "_RETURN" AS ON SELECT TO t DO INSTEAD SELECT 1 AS n')
    assert rows(dsn, "TABLE t") == [(1,)]
    assert "public.t" in str(rows(dsn, LATEST)[0][1])
