"""What the C recorder holds in memory: when it is written, what a rollback leaves, and how large it grows."""

import psycopg
import pytest

from tests.support.harness import act, connect, rows, run, snapshot, undo, value
from undodb.admin.install import uninstall

SETUP = "CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
WRITTEN = "SELECT pg_stat_get_xact_tuples_inserted(to_regclass('undodb.changes'))"
HANDLE = "SELECT undodb.current_handle()"
HELD = "SELECT total_bytes FROM pg_backend_memory_contexts WHERE name = 'undodb batches'"


@pytest.fixture
def dsn(recorded_by):
    return recorded_by("native", SETUP)


def ask(conn, query):
    return conn.execute(query).fetchone()[0]


def test_nothing_is_written_until_the_transaction_reads_its_history(dsn):
    with psycopg.connect(dsn) as conn:
        conn.execute("UPDATE t SET v = 'x'; SELECT count(*) FROM t")
        assert ask(conn, WRITTEN) == 0
        assert ask(conn, "SELECT rows FROM undodb.history") == 2
        assert ask(conn, WRITTEN) == 1
        conn.execute("DELETE FROM t WHERE id = 1; SET TRANSACTION READ ONLY")
        assert ask(conn, "SELECT rows FROM undodb.history") == 3


def test_inserts_that_follow_each_other_are_packed(dsn):
    before = snapshot(dsn)
    handle = act(dsn, ";".join(f"INSERT INTO t VALUES ({n})" for n in range(3, 53)))
    assert rows(dsn, "SELECT rows FROM undodb.changes") == [(50,)]
    undo(dsn, handle)
    assert snapshot(dsn) == before


def test_a_handle_that_was_read_in_a_savepoint_outlives_its_rollback(dsn):
    before = snapshot(dsn)
    with psycopg.connect(dsn) as conn:
        conn.execute(
            "UPDATE t SET v = 'x' WHERE id = 1; SAVEPOINT outer_one; DELETE FROM t; SAVEPOINT inner_one"
        )
        handle = ask(conn, HANDLE)
        conn.execute("RELEASE inner_one; ROLLBACK TO outer_one")
    assert rows(dsn, "SELECT handle, rows FROM undodb.history") == [(handle, 1)]
    undo(dsn, handle)
    assert snapshot(dsn) == before


def test_a_statement_that_fails_after_its_first_batches_leaves_none(dsn):
    run(
        dsn,
        """CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE division_by_zero; END';
                CREATE TRIGGER z AFTER INSERT ON t FOR EACH ROW WHEN (NEW.id = 9500)
                EXECUTE FUNCTION fail()""",
    )
    with psycopg.connect(dsn) as conn:
        conn.execute("DELETE FROM t WHERE id = 1")
        with pytest.raises(psycopg.errors.DivisionByZero), conn.transaction():
            conn.execute("INSERT INTO t SELECT n, repeat('x', 99) FROM generate_series(3, 9999) n")
    assert value(dsn, "SELECT rows FROM undodb.history LIMIT 1") == 1


@pytest.mark.parametrize(
    "script",
    [
        "INSERT INTO t SELECT n, repeat('x', 500) FROM generate_series(3, 40000) n",
        "DO $$ BEGIN FOR n IN 1 .. 1500 LOOP UPDATE t SET v = repeat('x', 1500); END LOOP; END $$",
        "".join(
            f"SAVEPOINT s; INSERT INTO t SELECT {n}00 + n, repeat('x', 1900) FROM generate_series(0, 99) n;"
            for n in range(1, 90)
        ),
    ],
    ids=["one statement", "many statements", "nested savepoints"],
)
def test_memory_is_bounded_and_no_file_is_spilled(dsn, script):
    with psycopg.connect(dsn) as conn:
        conn.execute("SET work_mem = '4MB'; SET temp_file_limit = 0")
        conn.execute(script)
        assert ask(conn, HELD) < 2**21
    assert value(dsn, "SELECT sum(octet_length(concat(before, after))) FROM undodb.changes") > 2**23


def test_a_log_that_has_been_altered_is_left_to_the_sql(dsn):
    run(dsn, "SET undodb.own_ddl = on; CREATE INDEX mine ON undodb.actions (upper(actor))")
    with connect(dsn) as conn:
        conn.execute("DELETE FROM t; SET enable_seqscan = off")
        assert ask(conn, "SELECT count(*) FROM undodb.actions WHERE upper(actor) = 'POSTGRES'") == 1


def test_a_module_of_another_release_leaves_the_storing_to_the_sql(dsn):
    with psycopg.connect(dsn) as conn:
        conn.execute("DELETE FROM t WHERE id = 1")
        conn.commit()
        run(
            dsn, "CREATE OR REPLACE FUNCTION undodb._wanted_protocol() RETURNS int LANGUAGE sql AS 'SELECT 0'"
        )
        earlier = ask(conn, WRITTEN)
        conn.execute("DELETE FROM t")
        assert ask(conn, WRITTEN) == earlier + 1
    [warning] = value(dsn, "SELECT undodb.status()")["warnings"]
    assert "another release" in warning


def test_a_trigger_on_the_log_sees_every_change(dsn):
    run(
        dsn,
        """CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$
             BEGIN RAISE WARNING '% rows', NEW.rows; RETURN NULL; END $$;
           CREATE TRIGGER tell AFTER INSERT ON undodb.changes FOR EACH ROW EXECUTE FUNCTION tell()""",
    )
    told = []
    with connect(dsn) as conn:
        conn.add_notice_handler(lambda notice: told.append(notice.message_primary))
        conn.execute("DELETE FROM t")
    assert told == ["2 rows"]


@pytest.mark.parametrize(
    "maintenance",
    ["LOCK undodb.changes IN SHARE MODE", "CREATE INDEX CONCURRENTLY ON undodb.actions (upper(actor))"],
)
def test_work_on_the_log_waits_for_a_writer_and_does_not_fail_its_commit(dsn, maintenance):
    with psycopg.connect(dsn) as writer, connect(dsn) as other:
        writer.execute("DELETE FROM t")
        other.execute("SET lock_timeout = 50")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            other.execute(f"BEGIN; {maintenance}" if maintenance.startswith("LOCK") else maintenance)
        writer.execute("SELECT FROM undodb.history")
    assert value(dsn, "SELECT sum(rows) FROM undodb.history") == 2


def test_a_function_in_a_parallel_query_sees_the_buffered_history(dsn):
    run(
        dsn,
        """CREATE FUNCTION recorded() RETURNS bigint LANGUAGE plpgsql STABLE PARALLEL SAFE
           AS 'BEGIN RETURN (SELECT sum(rows) FROM undodb.changes); END'""",
    )
    with psycopg.connect(dsn) as conn:
        forcing = "debug_parallel_query" if conn.info.server_version >= 160000 else "force_parallel_mode"
        conn.execute(f"DELETE FROM t; SET {forcing} = on")
        assert ask(conn, "SELECT recorded()") == 2


def test_a_session_hears_that_a_type_inside_a_composite_was_renamed(recorded_by):
    dsn = recorded_by(
        "native",
        """CREATE DOMAIN code AS int; CREATE TYPE pair AS (a code); CREATE DOMAIN pairs AS pair[];
           CREATE TABLE t (id int PRIMARY KEY, p pairs)""",
    )
    with connect(dsn) as conn:
        conn.execute("INSERT INTO t VALUES (1, '{(1)}')")
        run(dsn, "ALTER DOMAIN code RENAME TO label")
        before = snapshot(dsn)
        conn.execute("UPDATE t SET p = '{(2)}'")
    undo(dsn, value(dsn, "SELECT handle FROM undodb.history LIMIT 1"))
    assert snapshot(dsn) == before


def test_a_transaction_can_write_and_then_uninstall(dsn):
    with psycopg.connect(dsn) as conn:
        conn.execute("DELETE FROM t WHERE id = 1")
        uninstall(conn)
        conn.execute("DELETE FROM t")
    assert rows(dsn, "SELECT extname FROM pg_extension") == [("plpgsql",)]


def test_a_value_too_large_to_print_does_not_fail_the_write(recorded_by):
    dsn = recorded_by("native", "CREATE TABLE t (n numeric[])")
    run(dsn, "INSERT INTO t SELECT array_fill(1e131071, '{2100}')")
    [(tier, reasons)] = rows(dsn, "SELECT tier, reasons FROM undodb.history")
    assert (tier, reasons) == ("irreversible", ["a row of public.t is too large to record"])


@pytest.mark.parametrize(
    ("tie", "write"),
    [
        (
            "CREATE TABLE p (LIKE t) PARTITION BY LIST (id); ALTER TABLE p ATTACH PARTITION t DEFAULT",
            "DELETE FROM t",
        ),
        ("CREATE TABLE p (); ALTER TABLE t INHERIT p", "DELETE FROM p"),
        ("CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (9)", "DELETE FROM t WHERE id = 9"),
    ],
    ids=["partition", "child", "parent"],
)
def test_a_table_that_joined_a_tree_unseen_gives_no_false_handle(recorded_by, tie, write):
    dsn = recorded_by("native", SETUP, by_owner=True)
    run(dsn, tie)
    run(dsn, write)
    [(tier, [reason])] = rows(dsn, "SELECT tier, reasons FROM undodb.history")
    assert (tier, "run undodb install" in reason) == ("irreversible", True)
