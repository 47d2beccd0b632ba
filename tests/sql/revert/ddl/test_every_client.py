"""Any client's DDL has a handle, does the client no harm, and leaves undodb's own objects alone."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import undodb
from benchmarks.conformance.snapshot import snapshot
from tests.support.harness import act, as_role, connect, lacks, prepare, rows, run, undo, value

SETUP = """
    CREATE TYPE size AS ENUM ('s', 'm'); CREATE TYPE pair AS (a int);
    CREATE DOMAIN small AS int DEFAULT 1 CONSTRAINT low CHECK (VALUE < 9);
    CREATE TABLE cap (id serial PRIMARY KEY, size size DEFAULT 's' CHECK (size <> 'm'), sizes size[], n int);
    CREATE INDEX ON cap (id) WHERE size = 's'; GRANT SELECT (n) ON cap TO pg_monitor;
    CREATE POLICY p ON cap USING (size = 's'); COMMENT ON POLICY p ON cap IS 'small ones';
    CREATE VIEW caps AS SELECT id, size FROM cap; GRANT SELECT ON caps TO PUBLIC;
    CREATE VIEW over_caps AS SELECT id FROM caps; CREATE STATISTICS both_of ON id, n FROM cap;
    CREATE FUNCTION tax(n int) RETURNS int LANGUAGE sql IMMUTABLE AS 'SELECT n';
    CREATE VIEW taxed AS SELECT tax(1);
    CREATE FUNCTION zap() RETURNS void LANGUAGE sql AS 'DROP TABLE log';
    INSERT INTO cap (sizes, n) VALUES ('{s,m}', 5); CREATE MATERIALIZED VIEW total AS SELECT sum(n) FROM cap;
    CREATE TABLE log (day int, cap int REFERENCES cap) PARTITION BY LIST (day); CREATE INDEX ON log (cap);
    CREATE TABLE log_1 PARTITION OF log FOR VALUES IN (1); INSERT INTO log VALUES (1, 1);
    CREATE TABLE spare (day int, cap int); CREATE SCHEMA other;
"""
CHANGES = [
    "ALTER TYPE size ADD VALUE 'l' BEFORE 'm'",
    "ALTER TYPE pair ADD ATTRIBUTE b text; ALTER TYPE size SET SCHEMA other",
    "ALTER DOMAIN small SET NOT NULL; ALTER DOMAIN small DROP DEFAULT",
    "CREATE OR REPLACE VIEW caps AS SELECT id, size, n FROM cap",
    "CREATE OR REPLACE FUNCTION tax(n int DEFAULT 1) RETURNS int LANGUAGE sql AS 'SELECT 0'",
    "ALTER POLICY p ON cap USING (true); GRANT SELECT ON cap TO pg_monitor",
    "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC",
    "ALTER TABLE spare SET UNLOGGED; ALTER STATISTICS both_of SET STATISTICS 5",
    "ALTER TABLE log ATTACH PARTITION spare DEFAULT",
    "ALTER TABLE log DETACH PARTITION log_1",
    "ALTER TABLE cap DISABLE TRIGGER ALL; ALTER TABLE cap OWNER TO pg_monitor",
    "DROP MATERIALIZED VIEW total",
    "ALTER TABLE log_1 ADD PRIMARY KEY (cap)",
    "ALTER DOMAIN small DROP CONSTRAINT low; ALTER DOMAIN small ADD CHECK (VALUE < 5)",
    "ALTER DOMAIN small DROP CONSTRAINT low",
    "SELECT zap()",
    'DROP TABLE U&"sp\\0061re"',
    "ALTER TABLE spare ADD a int; SAVEPOINT s; DROP TABLE log; ROLLBACK TO s; DROP TABLE spare",
    "SET row_security = off; SET check_function_bodies = off; CREATE TABLE made (id int)",
]
LATEST = "SELECT handle FROM undodb.history ORDER BY created_at DESC LIMIT 1"


@pytest.fixture
def dsn(installed):
    return installed(SETUP)


def test_each_kind_is_undone_and_redone(dsn):
    with connect(dsn, options="-c search_path=pg_catalog") as conn:
        before = snapshot(conn)

        def take_back(handle):
            return conn.execute("SELECT undodb.undo(%s::text) ->> 'handle'", [handle]).fetchone()[0]

        for change in CHANGES:
            handle = act(dsn, change)
            after = snapshot(conn)
            assert after != before, change
            undone = take_back(handle)
            assert snapshot(conn) == before, change
            with conn.transaction(force_rollback=True):
                take_back(undone)
                assert snapshot(conn) == after, change


def test_a_label_in_use_is_a_conflict(dsn):
    handle = act(dsn, "ALTER TYPE size ADD VALUE 'l'")
    run(dsn, "UPDATE cap SET size = 'l'")
    with pytest.raises(undodb.Conflict, match="uses the label"):
        undo(dsn, handle)


def test_the_diff_has_both_definitions(dsn):
    handle = act(dsn, "CREATE OR REPLACE FUNCTION tax(n int) RETURNS int LANGUAGE sql AS 'SELECT 0'")
    [(name, op, before, after)] = rows(dsn, "SELECT * FROM undodb.schema_diff(%s)", [handle])
    assert (name, op) == ("function public.tax(integer)", "alter")
    assert ("SELECT n" in before, "SELECT 0" in after) == (True, True)


def test_concurrent_indexes_have_handles(dsn):
    for statement, is_there in (
        ("CREATE INDEX CONCURRENTLY i ON spare (day)", False),
        ("DROP INDEX CONCURRENTLY log_i", True),
    ):
        run(dsn, "CREATE INDEX IF NOT EXISTS log_i ON spare (cap)")
        run(dsn, statement)
        undo(dsn, value(dsn, LATEST))
        assert value(dsn, "SELECT to_regclass(%s) IS NOT NULL", ["log_i" if is_there else "i"]) is is_there


def test_ddl_takes_no_subtransaction_ids(dsn):
    script = "CREATE TABLE t{0} (id int); ALTER TABLE t{0} ADD n int; CREATE INDEX ON t{0} (n);"
    first = value(dsn, "SELECT txid_current()")
    run(dsn, "".join(map(script.format, range(20))))
    assert value(dsn, "SELECT txid_current()") - first < 15


def test_a_drop_inside_a_block_is_saved_in_german(dsn):
    with connect(dsn) as conn:
        conn.execute('DO $$ BEGIN EXECUTE E\'DROP TABLE -- "a"\\n"spare"\\n, log\'; END $$')
        undo(dsn, value(dsn, LATEST))
        try:
            conn.execute("SET lc_messages = 'de_DE.UTF-8'")
        except psycopg.errors.InvalidParameterValue:
            lacks("The locale de_DE.UTF-8 is missing.")
        conn.execute("DO $$ BEGIN DROP TABLE log; END $$")
    undo(dsn, value(dsn, LATEST))
    assert rows(dsn, "TABLE log") == [(1, 1)]


def test_dropping_a_partition_locks_its_parent_first(dsn):
    with ThreadPoolExecutor() as pool, psycopg.connect(dsn) as reader, connect(dsn) as dropper:
        reader.execute("LOCK ONLY log IN ACCESS SHARE MODE")
        dropping = pool.submit(dropper.execute, "DROP TABLE log_1")
        while not (dropping.done() or value(dsn, "SELECT pg_blocking_pids(%s)", [dropper.info.backend_pid])):
            pass
        assert reader.execute("TABLE log").fetchall() == [(1, 1)]
        reader.commit()
        dropping.result()


@pytest.mark.parametrize(
    "command",
    [
        "format('TRUNCATE %I.%I CASCADE', schemaname, tablename) FROM pg_tables WHERE schemaname = 'undodb'",
        "format('DROP SCHEMA %I CASCADE', nspname) FROM pg_namespace WHERE nspname IN ('other', 'undodb')",
    ],
)
def test_a_reset_loop_cannot_wipe_the_history(dsn, command):
    handle = act(dsn, "DELETE FROM log; DROP SCHEMA other -- and not: DROP SCHEMA undodb CASCADE")
    with pytest.raises(undodb.Refused, match="uninstall"):
        run(dsn, f"DO $$ DECLARE c text; BEGIN FOR c IN SELECT {command} LOOP EXECUTE c; END LOOP; END $$")
    assert undo(dsn, handle)["status"] == "undone"


def test_one_object_in_the_way_does_not_keep_the_others(dsn):
    handle = act(dsn, "DROP TABLE log, spare")
    run(dsn, "CREATE TABLE spare ()")
    assert undo(dsn, handle, "skip")["status"] == "partial"
    assert rows(dsn, "TABLE log") == [(1, 1)]
    run(dsn, "DROP TABLE spare")
    assert undo(dsn, handle)["status"] == "undone"
    assert rows(dsn, "SELECT day FROM spare") == []


def test_a_merge_pours_old_rows_into_a_table_that_was_made_again(dsn):
    run(dsn, "CREATE TABLE u (id serial PRIMARY KEY, n int); INSERT INTO u (n) VALUES (1), (2)")
    handle = act(dsn, "DROP TABLE u")
    run(dsn, "CREATE TABLE u (id serial PRIMARY KEY, n int, more int); INSERT INTO u VALUES (7, 7)")
    with pytest.raises(undodb.Conflict, match="merge"):
        undo(dsn, handle)
    undo(dsn, handle, "merge")
    run(dsn, "INSERT INTO u (n) VALUES (3)")
    assert rows(dsn, "SELECT id, n FROM u ORDER BY id") == [(1, 1), (2, 2), (3, 3), (7, 7)]


@pytest.mark.parametrize(("using", "merges"), [("round(price)", True), ("price * 100", False)])
def test_a_merge_converts_later_values_only_after_what_amounts_to_a_cast(dsn, using, merges):
    run(dsn, "CREATE TABLE u (id int PRIMARY KEY, price numeric(4,2)); INSERT INTO u VALUES (1, 1.55)")
    handle = act(dsn, f"ALTER TABLE u ALTER price TYPE int USING {using}")
    run(dsn, "INSERT INTO u VALUES (2, 7)")
    undo(dsn, handle, "merge_or_skip")
    prices = value(dsn, "SELECT array_agg(price::text ORDER BY id) FROM u")
    assert prices == (["1.55", "7.00"] if merges else ["155", "7"])


def test_a_deleted_row_follows_a_later_cast(dsn):
    run(dsn, "INSERT INTO spare VALUES (4, 5)")
    handle = act(dsn, "DELETE FROM spare")
    run(dsn, "ALTER TABLE spare ALTER day TYPE text")
    undo(dsn, handle)
    assert rows(dsn, "TABLE spare") == [("4", 5)]


def test_postgis_comes_back_with_its_schema(installed, server):
    if not rows(server.dsn(), "SELECT name FROM pg_available_extensions WHERE name = 'postgis'"):
        pytest.skip("This Postgres has no PostGIS.")
    dsn = installed(
        """CREATE EXTENSION postgis; INSERT INTO spatial_ref_sys (srid, auth_name) VALUES (990001, 'ours');
           CREATE TABLE place (at geometry(Point, 4326)); CREATE INDEX ON place USING gist (at);
           INSERT INTO place VALUES ('SRID=4326;POINT(1 2)')"""
    )
    undo(dsn, act(dsn, "DROP SCHEMA public CASCADE"))
    query = "SELECT ST_AsText(at), (SELECT auth_name FROM spatial_ref_sys WHERE srid = 990001) FROM place"
    assert rows(dsn, query) == [("POINT(1 2)", "ours")]


def test_without_event_triggers_status_names_what_was_not_saved(new_database, new_role, agent):
    owner = new_role()
    dsn = prepare(as_role(new_database(owner), owner), "CREATE TABLE a (n int); CREATE TABLE b (n int)")
    conn = agent(dsn)
    conn.undo(
        conn.execute("DO $$ BEGIN ALTER TABLE a ADD x int; CREATE TYPE e AS ENUM (); END $$").action.handle
    )
    conn.execute("ALTER TABLE a RENAME TO c")
    assert "drifted" not in str(value(dsn, "SELECT undodb.status()"))
    run(dsn, "ALTER TABLE c ADD y int; DROP TABLE b")
    assert "table public.b was dropped; table public.c was changed." in str(
        value(dsn, "SELECT undodb.status()")
    )


def test_adopting_an_invalid_index_is_irreversible(dsn):
    run(
        dsn,
        "CREATE TABLE log_2 PARTITION OF log FOR VALUES IN (2) PARTITION BY LIST (cap);"
        "CREATE TABLE log_20 PARTITION OF log_2 DEFAULT; CREATE INDEX ON ONLY log_2 (day)",
    )
    handle = act(dsn, "CREATE INDEX ON log (day)")
    assert "it is invalid" in value(dsn, "SELECT reasons[1] FROM undodb.history WHERE handle = %s", [handle])
