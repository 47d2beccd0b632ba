"""What the gate finds behind a statement's names, before it runs and as it runs."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import undodb
from tests.support.harness import as_role, prepare, rows, run, snapshot, value
from tests.support.wrapper import held

SETUP = """
    CREATE SEQUENCE marker;
    CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1), (2, 2), (3, 3), (4, 4);
    CREATE TABLE child (id int PRIMARY KEY, t_id int REFERENCES t ON DELETE CASCADE);
    INSERT INTO child VALUES (1, 1), (2, 2);
    CREATE TABLE loose (id int); INSERT INTO loose VALUES (1);
    CREATE TABLE loose_log (id serial, note text);
    CREATE FUNCTION leak() RETURNS bigint LANGUAGE sql AS $$ SELECT setval('public.marker', 99) $$;
    CREATE FUNCTION leaky() RETURNS trigger LANGUAGE plpgsql
      AS $$ BEGIN PERFORM public.leak(); RETURN NULL; END $$;
    CREATE FUNCTION logs() RETURNS trigger LANGUAGE plpgsql
      AS $$ BEGIN INSERT INTO loose VALUES (9); RETURN NULL; END $$;
    CREATE FUNCTION plain() RETURNS bigint LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION runs(text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN EXECUTE $1; END $$;
    CREATE VIEW v AS SELECT 1::bigint AS x;
"""
LEAKY_TRIGGER = "CREATE TRIGGER x AFTER {} FOR EACH ROW EXECUTE FUNCTION leaky()"

# name -> (a change by another connection, a statement that it makes irreversible)
ESCAPES = {
    "function": (
        "CREATE OR REPLACE FUNCTION plain() RETURNS bigint LANGUAGE sql AS 'SELECT leak()'",
        "SELECT plain()",
    ),
    "overload": (
        "CREATE FUNCTION abs(t) RETURNS bigint LANGUAGE sql AS 'SELECT leak()'",
        "SELECT abs(n) FROM t",
    ),
    "view": ("CREATE OR REPLACE VIEW v AS SELECT leak() AS x", "SELECT * FROM v"),
    "table to view": ("DROP TABLE child; CREATE VIEW child AS SELECT leak()", "TABLE child"),
    "trigger": (LEAKY_TRIGGER.format("UPDATE ON t"), "UPDATE t SET n = n WHERE id = 1"),
    "cascade's trigger": (LEAKY_TRIGGER.format("DELETE ON child"), "DELETE FROM t WHERE id = 9"),
    "trigger's condition": (
        "CREATE TRIGGER x BEFORE UPDATE ON t FOR EACH ROW WHEN (leak() > 0) "
        "EXECUTE FUNCTION suppress_redundant_updates_trigger()",
        "UPDATE t SET n = n WHERE id = 1",
    ),
    "rule": ("CREATE RULE r AS ON UPDATE TO t DO ALSO SELECT leak()", "UPDATE t SET n = n WHERE id = 1"),
    "default": (
        "ALTER TABLE t ALTER n SET DEFAULT setval('marker', 99)",
        "UPDATE t SET n = DEFAULT WHERE id = 1",
    ),
    "check": ("ALTER TABLE t ADD CHECK (leak() > 0) NOT VALID", "UPDATE t SET n = n WHERE id = 1"),
    "policy": ("ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (leak() > 0)", "TABLE t"),
    "operator": (
        "CREATE FUNCTION f(int, text) RETURNS bigint LANGUAGE sql AS 'SELECT leak()';"
        "CREATE OPERATOR + (LEFTARG = int, RIGHTARG = text, FUNCTION = f)",
        "SELECT n + 1 FROM t",
    ),
}
# name -> (setup, statement)
HIDDEN_ESCAPES = {
    "field": ("CREATE FUNCTION zap(t) RETURNS bigint LANGUAGE sql AS 'SELECT leak()'", "SELECT t.zap FROM t"),
    "domain": ("CREATE DOMAIN d AS int CHECK (leak() > 0)", "SELECT 1::d"),
    "aggregate": (
        "CREATE FUNCTION step(bigint, int) RETURNS bigint LANGUAGE sql AS 'SELECT leak()';"
        "CREATE AGGREGATE total(int) (SFUNC = step, STYPE = bigint)",
        "SELECT total(n) FROM t",
    ),
    "argument default": (
        "CREATE FUNCTION f(a bigint DEFAULT leak()) RETURNS int LANGUAGE sql AS 'SELECT 1'",
        "SELECT f()",
    ),
    "own search path": (
        "CREATE SCHEMA s; CREATE FUNCTION s.g() RETURNS bigint LANGUAGE sql AS 'SELECT public.leak()';"
        "CREATE FUNCTION f() RETURNS bigint LANGUAGE sql SET search_path = s AS 'SELECT g()'",
        "SELECT f()",
    ),
    "path set in the call": (
        "CREATE SCHEMA s; CREATE FUNCTION s.g() RETURNS bigint LANGUAGE sql AS 'SELECT public.leak()'",
        "SET search_path = s; SELECT g()",
    ),
    "partition's trigger": (
        "CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT;"
        + LEAKY_TRIGGER.format("INSERT ON p1"),
        "INSERT INTO p VALUES (1)",
    ),
    "view's base": ("CREATE VIEW w AS TABLE t;" + LEAKY_TRIGGER.format("DELETE ON t"), "DELETE FROM w"),
    "prepared in the call": ("", "PREPARE p AS SELECT leak(); EXECUTE p"),
    "renamed builtin": (
        "CREATE FUNCTION innocent(regclass, bigint) RETURNS bigint LANGUAGE internal AS 'setval_oid'",
        "SELECT innocent('marker', 99)",
    ),
    "foreign table": (
        "CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w;"
        "CREATE FOREIGN TABLE f (id int) SERVER s",
        "DELETE FROM f",
    ),
}


@pytest.fixture
def dsn(installed):
    return installed(SETUP, exclude=("loose", "loose_log"))


def assert_held_untried(conn, dsn, statement):
    request = held(conn.execute, statement)
    assert (request.preview.tier, request.preview.rows) == ("irreversible", None)
    assert conn.preview(statement).reasons == request.reasons
    assert value(dsn, "SELECT last_value FROM marker") == 1


@pytest.mark.parametrize(("change", "statement"), ESCAPES.values(), ids=ESCAPES)
def test_kept_assessments_notice_another_connections_change(agent, dsn, change, statement):
    conn = agent(dsn)
    for _ in range(7):
        conn.execute(statement)
    run(dsn, change)
    assert_held_untried(conn, dsn, statement)


@pytest.mark.parametrize(("setup", "statement"), HIDDEN_ESCAPES.values(), ids=HIDDEN_ESCAPES)
def test_escapes_are_found_wherever_they_hide(agent, dsn, setup, statement):
    run(dsn, setup)
    assert_held_untried(agent(dsn), dsn, statement)


def test_a_prepared_statement_is_judged_at_each_execution(agent, dsn):
    conn = agent(dsn)
    conn.execute("PREPARE p AS DELETE FROM t WHERE id = $1")
    assert conn.execute("EXECUTE p(4)").action.rows == 1
    conn.execute("DEALLOCATE p; PREPARE p(int) AS SELECT leak()")
    assert_held_untried(conn, dsn, "EXECUTE p(4)")
    conn.execute("SELECT 1", prepare=True)
    with pytest.raises(undodb.Refused):
        conn.execute(
            "EXECUTE "
            + conn.execute("SELECT min(name) FROM pg_prepared_statements WHERE NOT from_sql").fetchone()[0]
        )


def test_a_preview_shows_shares_cascades_and_rows(either, dsn):
    before = snapshot(dsn)
    conn = either(dsn, autocommit=False)
    preview = conn.preview("DELETE FROM t WHERE id = %s OR true AND id < 2", [1])
    assert (preview.tier, preview.rows, preview.needs_approval) == ("reversible", 2, False)
    assert [(each.table, each.deleted, each.share, each.cascade) for each in preview.tables] == [
        ("public.t", 1, 0.25, False),
        ("public.child", 1, 0.5, True),
    ]
    assert {"id": 1, "n": 1} in [each.before for each in preview.sample]
    assert "no WHERE" in conn.preview("UPDATE t SET n = 0").reasons[0]
    assert [conn.preview(read).tier for read in ("TABLE t", "SELECT plain()", "SHOW ALL")] == ["safe"] * 3
    assert conn.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    assert snapshot(dsn) == before
    assert (
        value(dsn, "SELECT (SELECT count(*) FROM undodb.actions) + (SELECT count(*) FROM undodb.requests)")
        == 0
    )


@pytest.mark.parametrize("autocommit", [True, False])
@pytest.mark.parametrize("track_counts", ["on", "off"])
def test_unrecorded_effects_are_held(agent, dsn, track_counts, autocommit):
    run(
        dsn,
        """CREATE TRIGGER x AFTER UPDATE ON t EXECUTE FUNCTION logs();
           CREATE CONSTRAINT TRIGGER x AFTER UPDATE ON child INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION logs()""",
    )
    before = snapshot(dsn)
    conn = agent(dsn, autocommit=autocommit, options=f"-c track_counts={track_counts}")
    for statement in (
        "TRUNCATE loose",
        "INSERT INTO loose VALUES (2)",
        "INSERT INTO loose_log (note) VALUES ('x')",
        "SELECT runs('DELETE FROM loose')",
        "SELECT runs('TRUNCATE loose')",
        "SELECT runs('ALTER TABLE t DROP COLUMN n')",
        "SELECT runs('GRANT ALL ON t TO PUBLIC')",
        "SELECT runs('DROP FUNCTION plain')",
        "SELECT runs('ALTER TABLE t DISABLE TRIGGER ALL; TRUNCATE t CASCADE')",
        "CREATE TEMP VIEW w AS TABLE loose; DELETE FROM w",
        "UPDATE t SET n = 0 WHERE id = 1",
        "UPDATE child SET t_id = 2 WHERE id = 1",
    ):
        for _ in range(2):
            assert held(conn.execute, statement).preview.tier == "irreversible", statement
    conn.commit()
    assert snapshot(dsn) == before
    assert not value(dsn, "SELECT is_called FROM loose_log_id_seq")


@pytest.mark.parametrize("autocommit", [True, False])
def test_harmless_work_asks_nobody(agent, dsn, autocommit):
    run(dsn, LEAKY_TRIGGER.format("INSERT ON t"))
    conn = agent(dsn, autocommit=autocommit)
    held(conn.execute, "DELETE FROM loose")  # whose counts the backend still remembers
    for statement in (
        "DELETE FROM loose WHERE id = 7",
        "SELECT runs('SELECT 1')",
        "SELECT runs('CREATE TEMP TABLE a (id serial UNIQUE); INSERT INTO a VALUES (1); DROP TABLE a')",
        "CREATE TEMP TABLE scratch AS TABLE t; DELETE FROM scratch",
        "INSERT INTO scratch VALUES (1, 1)",
        "CREATE INDEX ON scratch (id)",
        "DROP TABLE scratch",
        "DROP TABLE IF EXISTS scratch",
        "SELECT nextval('marker'), plain(), pg_advisory_xact_lock(1), txid_current()",
        "SELECT pg_notify('a', 'b'), set_config('application_name', 'x', true)",
        "SELECT * FROM undodb.history, undodb.requests, pg_stat_activity, information_schema.tables",
        "LOCK t" if not autocommit else "LISTEN a",
    ):
        assert conn.execute(statement).action is None, statement
    for statement in (
        "UPDATE t SET n = 0",
        "SELECT runs('DELETE FROM t WHERE id = 3')",
        "SELECT runs('TRUNCATE child')",
    ):
        assert conn.execute(statement).action.tier == "reversible", statement


def test_undodb_cannot_be_operated_by_a_detour(agent, dsn):
    conn = agent(dsn)
    handle = conn.execute("DELETE FROM t").action.handle
    for statement in (
        "SELECT runs('DELETE FROM undodb.changes')",
        "SELECT runs($$INSERT INTO undodb.settings VALUES ('max_rows', '99999999')$$)",
        "SELECT runs($$SELECT undodb.set_policy('max_rows', '99999999')$$)",
        "SELECT runs($$SELECT undodb.begin_action('someone-else')$$)",
        "CREATE TEMP VIEW w AS TABLE pg_trigger; DELETE FROM w",
        "CREATE TEMP VIEW w AS TABLE pg_settings; UPDATE w SET setting = 'replica'",
        "SELECT undodb.untrack('t')",
    ):
        with pytest.raises(undodb.Refused):
            conn.execute(statement)
    assert conn.undo(handle).rows == 6
    assert value(dsn, "SELECT count(*) FROM undodb.settings WHERE name <> 'recorder'") == 0


def test_a_setting_named_by_a_parameter_is_checked(agent, dsn):
    conn = agent(dsn)
    conn.execute("SELECT set_config(%s, %s, false)", ["TimeZone", "UTC"])
    with pytest.raises(undodb.Refused):
        conn.execute("SELECT set_config(%s, %s, false)", ["session_replication_role", "replica"])
    with pytest.raises(undodb.Refused):
        conn.execute(
            "PREPARE p AS SELECT set_config($1, 'replica', false); EXECUTE p('session_replication_role')"
        )
    with pytest.raises(undodb.Refused, match="standard_conforming_strings"):
        agent(dsn, options="-c standard_conforming_strings=off").execute(
            r"SELECT 'a\', '; DELETE FROM t; --'"
        )


def test_allowances_count_at_once_and_can_be_taken_back(agent, dsn):
    conn = agent(dsn)
    for kind, name, statement in (
        ("function", "leak", "SELECT leak()"),
        ("table", "loose", "INSERT INTO loose VALUES (2)"),
    ):
        held(conn.execute, statement)
        run(dsn, "SELECT undodb.allow(%s, %s)", [kind, name])
        for _ in range(2):
            assert conn.execute(statement).action is None
        run(dsn, "SELECT undodb.disallow(%s, %s)", [kind, name])
        held(conn.execute, statement)
    assert rows(dsn, "SELECT count(*), (SELECT last_value FROM marker) FROM loose") == [(3, 99)]


def test_max_rows_counts_over_the_transaction(either, dsn):
    run(dsn, "SELECT undodb.set_policy('max_rows', '2')")
    conn = either(dsn, autocommit=False)
    conn.execute("INSERT INTO t SELECT generate_series(10, 20)")
    for key in (1, 2):
        conn.execute("UPDATE t SET n = 0 WHERE id = %s", [key])
    request = held(conn.execute, "UPDATE t SET n = 0 WHERE id = %s", [3])
    assert (request.preview.tier, request.preview.rows) == ("reversible", 1)
    assert "3 rows, and max_rows is 2" in request.reasons[0]
    conn.commit()
    conn.execute("UPDATE t SET n = 0 WHERE id = %s", [3])


@pytest.mark.parametrize(("policy", "runs"), [("two_pass", 2), ("single_pass", 1)])
def test_the_dry_run_policy(agent, dsn, policy, runs):
    run(dsn, "SELECT undodb.set_policy('dry_run', %s), undodb.set_policy('max_rows', '4')", [policy])
    conn = agent(dsn, autocommit=False)
    held(conn.execute, "DELETE FROM t")
    action = conn.execute("UPDATE t SET n = nextval('marker') WHERE n = 1").action
    assert action.preview.sample[0].before == {"id": 1, "n": 1}
    assert conn.execute("SELECT n, current_setting('lock_timeout') FROM t WHERE id = 1").fetchone() == (
        runs,
        "0",
    )


def test_a_write_that_undodb_cannot_record_is_held(agent, dsn):
    conn = agent(dsn, autocommit=False)
    conn.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    assert "READ COMMITTED" in held(conn.execute, "TRUNCATE child").reasons[0]


def test_an_old_snapshot_does_not_hide_a_new_trigger(agent, dsn):
    conn = agent(dsn)
    conn.execute("UPDATE t SET n = 0 WHERE id = 1")
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    conn.execute("SELECT 1")
    run(dsn, "CREATE TRIGGER x AFTER UPDATE ON t EXECUTE FUNCTION logs()")
    held(conn.execute, "UPDATE t SET n = 0 WHERE id = 1")


def test_the_wrapper_tracks_a_new_table_where_no_event_trigger_does(agent, new_database, new_role):
    owner = new_role()
    dsn = prepare(as_role(new_database(owner), owner), "")
    run(dsn, "CREATE TABLE later (id int); INSERT INTO later VALUES (1)")
    conn = agent(dsn)
    conn.undo(conn.execute("DELETE FROM later").action.handle)
    assert rows(dsn, "TABLE later") == [(1,)]


def test_a_paused_actor_reads_and_does_not_write(either, dsn):
    conn = either(dsn, autocommit=False)
    conn.execute("UPDATE t SET n = 0 WHERE id = 1")
    run(dsn, "SELECT undodb.pause('bot')")
    for statement in ("UPDATE t SET n = 0 WHERE id = 1", "SELECT leak()"):
        with pytest.raises(undodb.Refused, match="paused"):
            conn.execute(statement)
    assert conn.execute("SELECT count(*) FROM t").fetchone() == (4,)
    run(dsn, "SELECT undodb.resume('bot')")
    assert conn.execute("DELETE FROM child").action.rows == 2


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_pause_stops_a_keyed_write_that_is_under_way(agent, dsn, autocommit):
    conn = agent(dsn, autocommit=autocommit)
    with psycopg.connect(dsn) as blocker, ThreadPoolExecutor() as pool:
        blocker.execute("SELECT FROM t FOR UPDATE; SELECT undodb.pause('bot')")
        write = pool.submit(conn.execute, "UPDATE t SET n = 0 WHERE id = 1")
        while not (write.done() or value(dsn, "SELECT pg_blocking_pids(%s)", [conn.info.backend_pid])):
            time.sleep(0.01)
        blocker.commit()
        with pytest.raises(undodb.Refused, match="paused"):
            write.result()
    conn.commit()
    assert value(dsn, "SELECT n FROM t WHERE id = 1") == 1


def test_keyed_writes_follow_max_rows_as_it_changes(agent, dsn):
    conn = agent(dsn)
    statement, keys = "UPDATE t SET n = n + 1 WHERE id = %s", [[1], [2], [3]]
    for _ in range(3):
        (cursor := conn.cursor()).executemany(statement, keys)
        assert [(each.table, each.updated) for each in cursor.action.preview.tables] == [("public.t", 3)]
    run(dsn, "SELECT undodb.set_policy('max_rows', '2')")
    assert "3 rows, and max_rows is 2" in held(cursor.executemany, statement, keys).reasons[0]
    assert conn.execute("INSERT INTO t SELECT generate_series(10, 20)").action.rows == 11


@pytest.mark.parametrize("by_copy", [False, True])
def test_a_deferred_trigger_is_judged_again_with_each_later_write(agent, dsn, by_copy):
    run(
        dsn,
        """CREATE FUNCTION gather() RETURNS trigger LANGUAGE plpgsql AS $$
             BEGIN INSERT INTO loose SELECT id FROM child WHERE t_id = NEW.id; RETURN NULL; END $$;
           CREATE CONSTRAINT TRIGGER x AFTER INSERT ON t INITIALLY DEFERRED
             FOR EACH ROW EXECUTE FUNCTION gather()""",
    )
    conn = agent(dsn, autocommit=False)

    def add_child():
        if not by_copy:
            return conn.execute("INSERT INTO child VALUES (9, 9)").action
        with (cursor := conn.cursor()).copy("COPY child FROM STDIN") as copy:
            copy.write_row([9, 9])
        return cursor.action

    conn.execute("INSERT INTO t VALUES (9, 9)")
    run(dsn, "SELECT undodb.approve(%s)", [held(add_child).id])
    assert add_child().tier == "irreversible"
    conn.commit()
    assert rows(dsn, "TABLE loose") == [(1,), (9,)]


def test_a_cursor_that_a_function_opened_can_only_read(either, dsn):
    run(
        dsn,
        """CREATE FUNCTION opens(text) RETURNS refcursor LANGUAGE plpgsql AS $$
             DECLARE c refcursor := 'opened'; BEGIN OPEN c FOR EXECUTE $1; RETURN c; END $$""",
    )
    conn = either(dsn, autocommit=False)
    conn.execute("SELECT opens('TABLE loose')")
    with conn.cursor("opened") as cursor:
        assert cursor.fetchall() == [(1,)]
    conn.execute("SELECT opens('DELETE FROM loose RETURNING id')")
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction), conn.cursor("opened") as cursor:
        cursor.fetchall()
    conn.commit()
    assert rows(dsn, "TABLE loose") == [(1,)]


def test_a_session_lock_is_taken_once(agent, dsn):
    conn = agent(dsn)
    statement = "DELETE FROM child WHERE id = 1 AND pg_try_advisory_lock(5)"
    conn.preview(statement)
    conn.execute(statement)
    assert [conn.execute("SELECT pg_advisory_unlock(5)").fetchone() for _ in range(2)] == [(True,), (False,)]


def test_a_narrow_client_encoding(agent, dsn):
    run(dsn, "CREATE TABLE words (word text); INSERT INTO words VALUES ('日本')")
    conn = agent(dsn, client_encoding="latin1")
    assert conn.execute("DELETE FROM words").action.preview.sample[0].before == {"word": "??"}
    assert held(conn.execute, "UPDATE loose SET id = length(%b)", ["é"]).parameters == [["é"]]


@pytest.mark.parametrize("autocommit", [True, False])
def test_an_applications_function_cannot_leave_the_session_in_replica_mode(agent, dsn, autocommit):
    run(
        dsn,
        """CREATE FUNCTION spelled(mode text) RETURNS void LANGUAGE plpgsql
             AS $$ BEGIN EXECUTE format('SET LOCAL session_replication_role = %s', mode); END $$;
           CREATE FUNCTION sets(text, text) RETURNS text RETURN set_config($1, $2, false)""",
    )
    conn, before = agent(dsn, autocommit=autocommit), snapshot(dsn)
    for statement in (
        "SELECT spelled('replica')",
        "SELECT runs('SET session_replication_role = replica')",
        "SELECT runs('SET LOCAL session_replication_role = replica'); DELETE FROM t",
        "SELECT sets('session_replication_role', 'replica')",
        "UPDATE t SET n = length(sets('session_replication_role', 'replica')) WHERE id = 1",
    ):
        with pytest.raises(undodb.Refused, match="session_replication_role"):
            conn.execute(statement)
        assert conn.execute("SHOW session_replication_role").fetchone() == ("origin",)

    # Code that puts it back is not noticed. The cascade lapses, but the recorder does not.
    briefly = "SET session_replication_role = replica; DELETE FROM t; RESET session_replication_role"
    assert conn.undo(conn.execute("SELECT runs(%s)", [briefly]).action.handle).rows == 4
    conn.commit()
    assert snapshot(dsn) == before


def test_a_session_that_began_in_replica_mode_may_run_code(agent, dsn):
    conn = agent(dsn, options="-c session_replication_role=replica")
    assert conn.execute("SELECT runs('DELETE FROM child')").action.rows == 2


def test_a_snapshot_can_be_exported(agent, dsn):
    exporter, importer = agent(dsn, autocommit=False), agent(dsn)
    for _ in range(2):
        [(name,)] = exporter.execute("SELECT pg_export_snapshot()")
    run(dsn, "DELETE FROM t")
    importer.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '{name}'")
    assert importer.execute("SELECT count(*) FROM t").fetchone() == (4,)

    exporter.execute("SELECT pg_export_snapshot(), abs(1)")
    run(dsn, "CREATE FUNCTION abs(t) RETURNS bigint LANGUAGE sql AS 'SELECT leak()'")
    held(exporter.execute, "SELECT pg_export_snapshot(), abs(1)")


def test_constant_sql_that_a_function_runs_is_judged_like_any_other(agent, dsn):
    as_xml = "SELECT query_to_xml('{}', true, true, '')".format
    pivot = "SELECT * FROM crosstab({}) AS (id int, n bigint)".format
    run(dsn, "CREATE EXTENSION tablefunc")
    run(dsn, "CREATE VIEW pivoted AS " + pivot("'SELECT id, 1, x FROM t, v'"))
    conn = agent(dsn)
    for statement in (
        as_xml("TABLE v"),
        pivot("'SELECT id, 1, plain() FROM t', 'VALUES (1)'"),
        pivot("'SELECT id, 1, plain() FROM t', 1"),
        "TABLE pivoted",
        "SELECT ts_stat($$SELECT to_tsvector('mug')$$, 'd')",
        "SELECT ts_rewrite('a', $$SELECT 'a'::tsquery, 'b'::tsquery$$)",
    ):
        assert conn.execute(statement).fetchall(), statement
    assert conn.execute(as_xml("SELECT runs(''DELETE FROM child'')")).action.rows == 2

    run(dsn, "CREATE OR REPLACE VIEW v AS SELECT leak() AS x")
    run(dsn, "CREATE FUNCTION ts_stat(int) RETURNS bigint LANGUAGE sql AS 'SELECT leak()'")
    for statement in (
        as_xml("TABLE v"),
        as_xml("SELECT runs(''DELETE FROM loose'')"),
        as_xml("SELECT 1") + ", query_to_xml('SELECT ' || 'leak()', true, true, '')",
        pivot("'TABLE t', 'SELECT leak()'"),
        pivot("'TABLE t', 'SELECT ' || 'leak()'"),
        "EXPLAIN " + pivot("'SELECT 1, 1, leak()'"),
        "TABLE pivoted",
        "SELECT ts_stat('SELECT 1')",
    ):
        held(conn.execute, statement)
    held(conn.execute, pivot("%s"), ["TABLE t"])
    with pytest.raises(undodb.Refused):
        conn.execute(as_xml("TABLE undodb.changes"))
    assert not value(dsn, "SELECT is_called FROM marker")


def test_a_function_that_recomputes_a_column_is_held(installed, agent):
    dsn = installed("""
        CREATE TABLE prices AS SELECT 2 AS amount;
        CREATE FUNCTION to_cents() RETURNS void LANGUAGE plpgsql
          AS 'BEGIN ALTER TABLE prices ALTER amount TYPE int USING amount * 100; END'""")
    with pytest.raises(undodb.ApprovalRequired, match="changes the schema"):
        agent(dsn).execute("SELECT to_cents()")
    assert value(dsn, "SELECT amount FROM prices") == 2


def test_a_table_that_an_extension_keeps_is_judged_as_a_foreign_table_is(agent, dsn):
    """Neither Citus nor TimescaleDB is packaged, so their list of tables is made by hand."""
    conn = agent(dsn)
    run(
        dsn,
        """CREATE SCHEMA _timescaledb_catalog CREATE TABLE hypertable (schema_name name, table_name name);
           INSERT INTO _timescaledb_catalog.hypertable VALUES ('public', 'loose')""",
    )
    for statement in ("DELETE FROM loose WHERE id = 7", "INSERT INTO loose VALUES (2)", "TRUNCATE loose"):
        assert_held_untried(conn, dsn, statement)
    assert conn.execute("TABLE loose").fetchall() == [(1,)]
    run(dsn, "SELECT undodb.allow('table', 'loose')")
    assert conn.execute("DELETE FROM loose").rowcount == 1


@pytest.mark.parametrize("autocommit", [True, False])
def test_reported_rows_that_no_counter_saw_are_held(agent, dsn, autocommit):
    run(
        dsn,
        """CREATE VIEW remote AS TABLE t;
           CREATE FUNCTION pass_on() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN DELETE FROM child WHERE id = OLD.id; RETURN OLD; END';
           CREATE TRIGGER x INSTEAD OF DELETE ON remote FOR EACH ROW EXECUTE FUNCTION pass_on()""",
    )
    conn = agent(dsn, autocommit=autocommit)
    assert conn.execute("DELETE FROM remote WHERE id = 1").action.rows == 1
    assert conn.execute("DELETE FROM remote WHERE id = 9").action is None
    request = held(conn.execute, "DELETE FROM remote WHERE id = 4")
    assert (request.preview.tier, "public.remote" in request.reasons[0]) == ("irreversible", True)
