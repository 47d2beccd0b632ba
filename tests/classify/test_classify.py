"""What the classifier says about the agent's own text."""

import json

import pytest

from tests.support.paths import CASES_FOLDER
from undodb.classify import (
    Facts,
    Kind,
    Name,
    Statement,
    classify,
    escape_reason,
    harmless_builtin,
    protected_setting,
    read_script,
)
from undodb.errors import Unreadable
from undodb.models import Tier

pytestmark = pytest.mark.any_postgres

TOOL_STATEMENTS = json.loads((CASES_FOLDER / "tool_statements.json").read_text())


def only(sql: str) -> Statement:
    (statement,) = read_script(sql).statements
    return statement


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.strip().splitlines()]


SAFE = lines(r"""
    SELECT 'delete me' AS "update" FROM t -- DROP TABLE t
    SELECT $x$it's; DROP TABLE t$x$
    SELECT /* a /* b */ DELETE FROM t; */ 1
    select e'set n = \'x\'' note from t;;
    SELECT dbl(n), random(), now() FROM t WHERE j ? 'k' ORDER BY n USING >
    SELECT t.setval, t.dblink_id, nextval('s') FROM t FOR UPDATE
    SELECT ts_rewrite(a, b, c) FROM t
    SELECT query_to_xml('SELECT 1', true, true, ''), crosstab2('TABLE t')
    EXPLAIN (ANALYZE) SELECT dbl(n) FROM t
    EXPLAIN DELETE FROM t WHERE setval('s', 1) > 0
    EXPLAIN (ANALYZE, ANALYZE off) DELETE FROM t
    EXPLAIN (ANALYZE 0) CREATE TABLE u AS SELECT 1
    EXPLAIN EXECUTE p(1)
    COPY (SELECT 1) TO STDOUT
    PREPARE p AS DELETE FROM t WHERE setval('s', 1) > 0
    SELECT * FROM undodb.history, undodb.requests, undodb.diff('h')
    SELECT set_config('app.user', $1, true), set_config($2::text, 'x', true)
    SET session_replication_role = 'ORIGIN'; RESET session_replication_role; SET track_counts = on
    SET SESSION AUTHORIZATION DEFAULT; SET standard_conforming_strings TO true; SET NAMES 'UTF8'
    SET client_encoding = 'LATIN1'
    SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL
    DISCARD ALL
    VACUUM FULL t
    LOCK t
    LOCK TABLE t, undodb.changes IN ACCESS SHARE MODE
    COPY undodb.changes (action, id) TO stdout
    SELECT set_config(name, 'view', false) FROM pg_settings WHERE name = 'restrict_nonsystem_relation_kind'
    ;
""")

REVERSIBLE = lines("""
    DROP TABLE pg_temp.u, t
    DROP SCHEMA public CASCADE
    CREATE TYPE tool AS ENUM ('undodb', 'other')
    CREATE VIEW v AS SELECT undodb.current_handle() FROM undodb.history
    WITH gone AS (DELETE FROM t RETURNING id) SELECT count(*) FROM gone
    (WITH a AS (INSERT INTO t VALUES (1) RETURNING *) TABLE a) UNION ALL TABLE t
    EXPLAIN (BUFFERS, ANALYZE) UPDATE t SET n = 0
    EXPLAIN (ANALYZE false, ANALYSE 'On') DELETE FROM t
    COPY (DELETE FROM t RETURNING *) TO STDOUT
    COPY t FROM STDIN
    SELECT '--'; DELETE FROM t WHERE id = 1
    CALL zero()
    DO $$ DECLARE s shop.state[]; BEGIN SELECT 1, 2 INTO s, n; UPDATE t SET n = n + 1; END $$
    TRUNCATE t RESTART IDENTITY
    CREATE TEMP TABLE u AS SELECT * FROM t
    SELECT * INTO pg_temp.u FROM t
    DROP TABLE pg_temp.u
    UPDATE pg_my_table SET n = 1
    SELECT undo('h')
    DO $$ BEGIN DELETE FROM t; COMMIT; END $$
    ALTER TABLE t DISABLE TRIGGER USER; DELETE FROM t; ALTER TABLE t ENABLE TRIGGER USER
    EXPLAIN ANALYZE CREATE TABLE u AS SELECT 1
    SELECT 1 INTO u UNION SELECT 2
    DO $$ BEGIN DROP TABLE t; END $$
    ALTER TABLE t DISABLE TRIGGER audit
    DROP FUNCTION app.undo
    RESET ALL; DELETE FROM t
    CREATE FUNCTION f() RETURNS bigint RETURN setval('s', 1); COMMENT ON FUNCTION f IS 'Rewinds'
    /* DROP SCHEMA undodb CASCADE */ DROP SCHEMA app -- and never DROP SCHEMA undodb
    COMMENT ON TABLE t IS 'DROP SCHEMA undodb CASCADE'
    INSERT INTO t VALUES ('DROP EXTENSION undodb')
    DO $$ BEGIN RAISE NOTICE 'DROP SCHEMA undodb'; END $$
    CREATE TRIGGER x AFTER INSERT ON t EXECUTE FUNCTION audit('undodb', 'app')
""")

HELD = lines("""
    SELECT pg_catalog.setval('s', 1)
    SELECT U&"set\\0076al"('s', 1)
    SELECT (1).pg_terminate_backend
    SELECT * FROM ext.dblink('', '') AS t (a int)
    SELECT query_to_xml($1, true, true, '')
    SELECT query_to_xml('SELECT lo_unlink(1)', true, true, '')
    SELECT query_to_xml('SELECT 1; SELECT 2', true, true, '')
    SELECT query_to_xml(nulls => true, query => 'SELECT lo_unlink(1)', tableforest => true, targetns => '')
    SELECT ts_stat('not SQL'), ts_stat('SELECT 1')
    SELECT ts_rewrite('SELECT 1', q) FROM t
    EXPLAIN SELECT crosstab2('SELECT lo_unlink(1)')
    SELECT lo_unlink(1)
    DECLARE c CURSOR FOR SELECT pg_stat_reset()
    EXPLAIN EXECUTE p(setval('s', 1))
    EXPLAIN CREATE TABLE u AS EXECUTE p(setval('s', 1))
    CREATE TEMP TABLE u () INHERITS (t)
    EXECUTE p
    COPY t TO PROGRAM 'true'
    COPY t FROM 'file'
    ALTER SYSTEM SET work_mem = '1MB'
    DROP DATABASE IF EXISTS nothing_here
    DROP OWNED BY someone
    LOAD 'x'
    DO LANGUAGE plpython3u 'pass'
    DO $$ BEGIN EXECUTE format('DROP TABLE %I CASCADE', 't'); END $$
    DO $$ DECLARE n int := setval('s', 1); BEGIN END $$
    DO $$ BEGIN DO $a$ BEGIN COPY t TO '/dev/null'; END $a$; END $$
    CREATE CAST (int AS text) WITH INOUT
    REFRESH MATERIALIZED VIEW v
    UPDATE pg_index SET indisready = false
    DO $$ BEGIN DELETE FROM pg_catalog.pg_enum; END $$
    ALTER TABLE t DETACH PARTITION p CONCURRENTLY
    CREATE EVENT TRIGGER e ON sql_drop EXECUTE FUNCTION f()
    CREATE FUNCTION f() RETURNS bigint RETURN setval('s', 1); SELECT f()
""")

REFUSED = lines("""
    DROP SCHEMA app, undodb CASCADE
    ALTER SCHEMA undodb RENAME TO x
    ALTER SCHEMA undodb OWNER TO x
    CREATE SCHEMA undodb
    DROP EXTENSION undodb
    ALTER EXTENSION undodb ADD TABLE t
    CREATE EXTENSION hstore SCHEMA undodb
    DROP VIEW undodb.history
    CREATE OR REPLACE VIEW undodb.history AS SELECT 1
    SELECT 1 INTO undodb.x
    CREATE TYPE undodb.x AS ENUM ('a')
    DROP TYPE db.undodb.x
    ALTER TABLE t SET SCHEMA undodb
    ALTER FUNCTION undodb.undo RENAME TO x
    GRANT ALL ON ALL TABLES IN SCHEMA undodb TO x
    GRANT UPDATE ON undodb.requests TO x
    REVOKE USAGE ON SCHEMA undodb FROM x
    ALTER DEFAULT PRIVILEGES IN SCHEMA undodb GRANT ALL ON TABLES TO x
    CREATE PUBLICATION p FOR TABLES IN SCHEMA undodb
    COMMENT ON COLUMN undodb.history.actor IS 'x'
    DROP FUNCTION public.undo(text)
    ALTER FUNCTION undo SECURITY DEFINER
    ALTER FUNCTION f RENAME TO undo
    CREATE OR REPLACE FUNCTION undo(text) RETURNS int RETURN 1
    DROP TRIGGER undodb_insert ON t
    ALTER TRIGGER undodb_insert ON t RENAME TO x
    CREATE OR REPLACE TRIGGER undodb_insert AFTER INSERT ON t EXECUTE FUNCTION f()
    CREATE TRIGGER x AFTER INSERT ON t EXECUTE FUNCTION undodb.record()
    ALTER EVENT TRIGGER undodb_drop DISABLE
    DROP EVENT TRIGGER undodb_drop
    ALTER TABLE t ADD n int, DISABLE TRIGGER ALL
    ALTER TABLE t ENABLE TRIGGER USER
    ALTER TABLE t DISABLE TRIGGER ALL; ALTER TABLE u ENABLE TRIGGER ALL
    ALTER TABLE t ENABLE REPLICA TRIGGER undodb_insert
    DELETE FROM UndoDB."changes"
    UPDATE undodb.requests SET status = 'approved'
    COPY undodb.changes TO STDOUT
    LOCK undodb.changes
    SELECT undodb.approve('x')
    UPDATE pg_settings SET setting = 'replica'
    DELETE FROM pg_catalog.pg_trigger
    PREPARE undodb_1 AS SELECT 1
    DO $$ BEGIN PREPARE _pg3_0 AS SELECT 1; END $$
    SELECT set_config(name, 'replica', false) FROM pg_settings WHERE name = 'session_replication_role'
    SELECT set_config(name, 'replica', false) FROM pg_settings WHERE name = 'work_mem' OR true
    COPY undodb.changes (id) FROM STDIN
    SET "Session_Replication_Role" = replica
    SET LOCAL undodb.actor = 'x'
    RESET undodb.actor
    SET track_counts = 0
    SET event_triggers = f
    SET standard_conforming_strings = off
    SET SESSION AUTHORIZATION someone
    SET search_path = public, undodb
    SET NAMES 'SJIS'; SELECT 1
    DO $$ BEGIN RESET ALL; END $$
    SELECT set_config('session_replication_role', $1, false)
    SELECT set_config('session_' || 'replication_role', 'replica', false)
    SELECT set_config('session_replication_role_x'::varchar(24), 'replica', false)
    PREPARE p AS SELECT set_config($1, 'replica', false)
    ALTER ROLE x SET session_replication_role = replica
    ALTER DATABASE x SET undodb.actor = 'x'
    ALTER SYSTEM SET track_counts = off
    ALTER FUNCTION f SET session_replication_role = replica
    CREATE FUNCTION f() RETURNS void LANGUAGE sql AS 'DELETE FROM undodb.changes'
    CREATE PROCEDURE p() BEGIN ATOMIC SELECT undodb.approve('x'); END
    CREATE VIEW v AS TABLE undodb.changes
    CREATE RULE r AS ON INSERT TO t DO DELETE FROM undodb.changes
    DO $$ BEGIN EXECUTE 'DROP SCHEMA undodb CASCADE'; END $$
""")


@pytest.mark.parametrize(
    ("sql", "tier"),
    [(sql, Tier.SAFE) for sql in SAFE]
    + [(sql, Tier.REVERSIBLE) for sql in REVERSIBLE]
    + [(sql, Tier.IRREVERSIBLE) for sql in HELD],
)
def test_tier(sql: str, tier: Tier) -> None:
    assert classify(sql).tier is tier
    assert not read_script(sql).facts.refusals


@pytest.mark.parametrize("sql", REFUSED)
def test_refusal(sql: str) -> None:
    assert read_script(sql).facts.refusals
    assert classify(sql).tier is Tier.IRREVERSIBLE


@pytest.mark.parametrize("sql", [case["sql"] for case in TOOL_STATEMENTS], ids=lambda sql: sql[:40])
def test_what_tools_send(sql: str) -> None:
    verb = sql.split()[0].upper()
    changing = ("CREATE", "ALTER", "DROP", "COMMENT", "INSERT", "UPDATE", "DELETE", "TRUNCATE")
    if sql.startswith("SELECT setval("):
        expected = Tier.IRREVERSIBLE
    elif verb in changing or "(DELETE FROM" in sql:
        expected = Tier.REVERSIBLE
    else:
        expected = Tier.SAFE
    assert classify(sql).tier is expected
    assert not read_script(sql).facts.refusals


@pytest.mark.parametrize(
    ("sql", "kind", "command", "outside_transaction"),
    [
        ("START TRANSACTION", Kind.CONTROL, "BEGIN", False),
        ("END", Kind.CONTROL, "COMMIT", False),
        ("ABORT", Kind.CONTROL, "ROLLBACK", False),
        ("ROLLBACK TO s", Kind.CONTROL, "ROLLBACK TO", False),
        ("COMMIT PREPARED 'x'", Kind.CONTROL, "COMMIT PREPARED", True),
        ("DISCARD ALL", Kind.SESSION, "DISCARD ALL", True),
        ("VACUUM", Kind.MAINTENANCE, "VACUUM", True),
        ("ANALYZE", Kind.MAINTENANCE, "ANALYZE", False),
        ("REINDEX TABLE t", Kind.MAINTENANCE, "REINDEX", False),
        ("REINDEX TABLE CONCURRENTLY t", Kind.MAINTENANCE, "REINDEX", True),
        ("MOVE c", Kind.READ, "MOVE", False),
        ("COPY t TO STDOUT", Kind.READ, "COPY TO", False),
        ("DECLARE c CURSOR FOR SELECT 1", Kind.CURSOR, "DECLARE", False),
        ("COPY t FROM STDIN", Kind.WRITE, "COPY FROM", False),
        ("CREATE TEMP VIEW v AS SELECT 1", Kind.WRITE, "CREATE VIEW", False),
        ("EXPLAIN ANALYZE EXECUTE p", Kind.WRITE, "EXPLAIN", False),
        ("EXPLAIN ANALYZE SELECT 1 INTO u", Kind.SCHEMA, "EXPLAIN", False),
        ("DROP MATERIALIZED VIEW v", Kind.SCHEMA, "DROP MATERIALIZED VIEW", False),
        ("ALTER TABLE t RENAME a TO b", Kind.SCHEMA, "ALTER TABLE", False),
        ("DROP INDEX CONCURRENTLY i", Kind.SCHEMA, "DROP INDEX", True),
        ("ALTER TABLE t DETACH PARTITION p CONCURRENTLY", Kind.SCHEMA, "ALTER TABLE", True),
        ("ALTER ROLE a RENAME TO b", Kind.SERVER, "ALTER ROLE", False),
        ("REVOKE ALL ON DATABASE d FROM a", Kind.SERVER, "REVOKE", False),
        ("CREATE DATABASE d", Kind.SERVER, "CREATE DATABASE", True),
    ],
)
def test_kind(sql: str, kind: Kind, command: str, outside_transaction: bool) -> None:
    statement = only(sql)
    assert (statement.kind, statement.command) == (kind, command)
    assert statement.outside_transaction is outside_transaction


@pytest.mark.parametrize(
    ("sql", "destructive", "columns", "note"),
    [
        ("UPDATE t SET n = 1 WHERE id = $1::int AND ('x' = t.k AND n > 0)", False, {"id", "k"}, None),
        ("UPDATE s.t SET n = 1 WHERE s.t.id IN (1)", False, {"id"}, None),
        ("UPDATE t SET n = (SELECT n FROM t WHERE id = 1)", True, set(), "no WHERE"),
        ("UPDATE t SET n = 1 WHERE id = 1 OR 1 = 1", True, set(), "always true"),
        ("UPDATE t SET n = 1 WHERE id = id", True, set(), "always true"),
        ("UPDATE t SET n = 1 WHERE NOT id = 1", True, set(), None),
        ("UPDATE t SET n = 1 WHERE id::bool = true", True, set(), None),
        ("UPDATE t SET n = 1 WHERE id = ANY ($1)", True, set(), None),
        ("UPDATE t SET n = 1 FROM u WHERE u.id = 1", True, None, None),
        ("WITH a AS (DELETE FROM u) UPDATE t SET n = 1 WHERE id = 1", True, None, "no WHERE"),
        ("DELETE FROM t WHERE id = 1", True, None, None),
        ("MERGE INTO t USING u ON true WHEN MATCHED THEN UPDATE SET n = 1", True, None, "always true"),
        ("INSERT INTO t VALUES (1) ON CONFLICT (id) DO UPDATE SET n = 1", False, None, None),
        ("ALTER TABLE t ADD n int", False, None, None),
        ("ALTER TABLE t DROP n", True, None, None),
        ("EXPLAIN DELETE FROM t", False, None, None),
    ],
)
def test_which_rows_a_write_may_reach(
    sql: str, destructive: bool, columns: set[str] | None, note: str | None
) -> None:
    statement = only(sql)
    assert (statement.destructive, statement.filter_columns) == (destructive, columns)
    assert [note in each for each in statement.notes if note] == [True] * len(statement.notes)
    assert len(statement.notes) == (note is not None)


@pytest.mark.parametrize(
    ("sql", "tables"),
    [
        ('SELECT * FROM S.T x, "U" FOR UPDATE OF x', ["U", "s.t"]),
        ("WITH a AS (TABLE t), b AS (TABLE a) TABLE b", ["t"]),
        ("WITH a AS (TABLE a) TABLE a", ["a"]),
        ("WITH a AS (TABLE b), b AS (SELECT 1) TABLE a", ["b"]),
        ("WITH RECURSIVE a AS (TABLE b), b AS (TABLE t) TABLE a", ["t"]),
        ("SELECT * FROM (WITH a AS (SELECT 1) TABLE a) x, a", ["a"]),
        ("WITH a AS (SELECT 1) DELETE FROM a USING s.a", ["a", "s.a"]),
        ("DROP TABLE a, s.b", ["a", "s.b"]),
    ],
)
def test_tables(sql: str, tables: list[str]) -> None:
    assert classify(sql).tables == tables


T, F = Name(None, "t"), Name(None, "f")


@pytest.mark.parametrize(
    ("sql", "member", "expected"),
    [
        (
            "INSERT INTO t VALUES (1) ON CONFLICT (a) DO UPDATE SET a = 1",
            "writes",
            {(T, "insert"), (T, "update")},
        ),
        ("MERGE INTO t USING u ON a WHEN MATCHED THEN DELETE", "writes", {(T, "delete")}),
        ("EXPLAIN DELETE FROM t WHERE f()", "writes", set()),
        ("EXPLAIN SELECT f()", "functions", set()),
        ("EXPLAIN SELECT f()", "planned_functions", {F}),
        ("CALL f(s.g())", "functions", {F, Name("s", "g")}),
        ("SELECT a, t.b, (t).c.d, t.*", "fields", {"b", "c", "d"}),
        ("SELECT a OPERATOR(s.##) b, a IN (TABLE t) ORDER BY a USING >", "operators", {"##", "=", ">"}),
        ("SELECT 1::s.d FROM f() AS x (a t)", "types", {Name("s", "d"), T}),
        ("SELECT set_config($2, $1, true)", "setting_parameters", {2}),
        ("CREATE TABLE u AS EXECUTE p", "prepared", {"p"}),
        ("PREPARE p AS SELECT f(); EXECUTE p", "functions", {F}),
        ("CREATE FUNCTION g() RETURNS int RETURN f()", "functions", set()),
        ("CREATE FUNCTION g() RETURNS int RETURN f(); SELECT 1", "functions", set()),
        ("ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES f", "named", {T, F}),
        ("SELECT set_config('Search_Path', 'a', true)", "changes_path", True),
        ("SET ROLE a", "changes_path", True),
        ("SELECT nextval('s')", "locks_rows", True),
        ("SELECT * FROM (SELECT * FROM t FOR SHARE) x", "locks_rows", True),
        ("DO $$ BEGIN ROLLBACK; END $$", "commits", True),
        (
            "DO $$ BEGIN DROP TABLE t; END $$",
            "schema_changes",
            ("DROP TABLE",),
        ),
    ],
)
def test_facts(sql: str, member: str, expected: object) -> None:
    assert getattr(read_script(sql).facts, member) == expected


def test_merging_facts_keeps_each_reason_once() -> None:
    parts = [Facts(reads=frozenset({T}), escapes=("b", "a")), Facts(escapes=("a",), dynamic=True)]
    assert Facts.merge(iter(parts)) == Facts(reads=frozenset({T}), escapes=("b", "a"), dynamic=True)
    assert Facts.merge([]) == Facts()


def test_statements_are_sliced_by_character() -> None:
    script = read_script("SELECT 'é🙂;' ;; /* ü */ SELECT \"ñ\";\nSELECT 3\n")
    assert [each.text for each in script.statements] == ["SELECT 'é🙂;'", 'SELECT "ñ"', "SELECT 3"]


@pytest.mark.parametrize(
    ("sql", "redacted"),
    [
        ("/* a /* b */ c */ UPDATE t1 SET a = 'x''y' -- z\nWHERE b = $1", "UPDATE t1 SET a = ? WHERE b = $1"),
        ("SELECT 1.5e3, 0xFF, b'1', U&'a', true, a IS TRUE, \"'\"", 'SELECT ?, ?, ?, ?, ?, a IS TRUE, "\'"'),
        ("SELECT E'a\\'b' -- c\n'd\\'e', 2", "SELECT ?, ?"),
        ("DO $a$ BEGIN PERFORM $$x$$; END $a$", "DO ?"),
        ("ALTER ROLE a PASSWORD 'x'", "ALTER ROLE a PASSWORD ?"),
    ],
)
def test_redaction(sql: str, redacted: str) -> None:
    assert read_script(sql).redacted == redacted


def test_redaction_is_capped() -> None:
    assert len(read_script("SELECT " + "'x', " * 2000 + "1").redacted) == 2000


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT 'é',\n  a b c", 'line 2, column 7: syntax error at or near "c"'),
        ("SELECT (", "line 1, column 9: syntax error at end of input"),
        ("SELECT 'a", "unterminated quoted string"),
        ("SELECT E'\\xff'", "invalid byte sequence"),
        ("DO $$ BEGIN UPDAT t SET n = 1; END $$", "DO block is not valid"),
    ],
)
def test_bad_syntax(sql: str, message: str) -> None:
    with pytest.raises(Unreadable, match=message):
        classify(sql)


def test_sqlglot_logs_nothing(caplog: pytest.LogCaptureFixture) -> None:
    classify("EXPLAIN ANALYZE DELETE FROM quiet")
    assert not caplog.records


def test_builtins() -> None:
    assert all(map(harmless_builtin, ["random", "nextval", "pg_sleep", "RI_FKey_check_ins", "lo_get"]))
    assert not any(map(harmless_builtin, ["setval", "lo_put", "pg_read_file", "pg_stat_reset", "randomize"]))
    assert "sequence" in escape_reason("setval")


def test_a_setting_of_unknown_value_is_protected() -> None:
    assert protected_setting("TRACK_COUNTS")
    assert not protected_setting("track_counts", "on")
    assert not protected_setting("search_path")
