"""DDL stores code without running it. A person is asked if others would run it, or if it is untrusted."""

import pytest

import undodb
from tests.support.harness import as_role, prepare, rows, run, snapshot, value
from tests.support.schemas import loose_dump
from tests.support.wrapper import held

SETUP = """
    CREATE SEQUENCE marker; CREATE SCHEMA s;
    CREATE TABLE t (id int PRIMARY KEY, n bigint); INSERT INTO t VALUES (1, 1); CREATE TABLE calm (id int);
    CREATE FUNCTION leak() RETURNS bigint LANGUAGE sql AS $$ SELECT setval('public.marker', 99) $$;
    CREATE FUNCTION s.hidden() RETURNS bigint LANGUAGE sql AS 'SELECT public.leak()';
    CREATE FUNCTION leaky() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM leak(); RETURN NULL; END';
    CREATE FUNCTION helper() RETURNS bigint LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION unused() RETURNS bigint LANGUAGE sql AS 'SELECT 1';
    CREATE FUNCTION quiet() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM helper(); RETURN NULL; END';
    CREATE TRIGGER quiet AFTER UPDATE ON t EXECUTE FUNCTION quiet();
    CREATE TRIGGER dormant AFTER DELETE ON t EXECUTE FUNCTION leaky(); ALTER TABLE t DISABLE TRIGGER dormant;
    CREATE VIEW leaking AS SELECT leak(); CREATE VIEW bosses AS SELECT rolname FROM pg_roles;
    CREATE VIEW mine AS SELECT * FROM t WHERE id IN (SELECT oid::int FROM pg_roles) OR true;
"""
LEAKING = "CREATE OR REPLACE FUNCTION {}() RETURNS bigint LANGUAGE sql AS 'SELECT leak()'".format

ATTACHING = [
    "CREATE TRIGGER x AFTER INSERT ON t EXECUTE FUNCTION leaky()",
    "CREATE RULE r AS ON INSERT TO t DO ALSO SELECT leak()",
    "CREATE POLICY p ON t WITH CHECK (leak() > 0)",
    "ALTER TABLE t ALTER n SET DEFAULT leak()",
    "ALTER TABLE t ENABLE TRIGGER dormant",
    LEAKING("helper"),
    "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM dblink_exec('x'); END$$;"
    "DO $$ BEGIN CREATE TRIGGER x AFTER INSERT ON t EXECUTE FUNCTION f(); END $$",
]
RUNNING = [
    LEAKING("f") + "; SELECT f()",
    LEAKING("helper") + "; UPDATE t SET n = 2",
    "CREATE VIEW v AS SELECT leak(); TABLE v",
    "CREATE TEMP VIEW v AS TABLE leaking; TABLE v",
    "CREATE SCHEMA x CREATE VIEW v AS TABLE public.leaking; TABLE x.v",
    "CREATE MATERIALIZED VIEW v AS TABLE leaking",
    "ALTER VIEW leaking RENAME TO v; TABLE v",
    "ALTER FUNCTION leak RENAME TO f; SELECT f()",
    "ALTER SCHEMA s RENAME TO x; SELECT x.hidden()",
    "ALTER FUNCTION s.hidden SET SCHEMA public; SELECT hidden()",
    "ALTER TABLE t ADD m bigint DEFAULT leak()",
    "ALTER TABLE t ENABLE TRIGGER dormant; DELETE FROM t",
    "CREATE TABLE u (n bigint DEFAULT leak()); INSERT INTO u DEFAULT VALUES",
    "CREATE AGGREGATE total(int) (SFUNC = leak, STYPE = bigint)",
    "CREATE EXTENSION dblink; SELECT dblink_exec('')",
]
HARMLESS = [
    LEAKING("f") + "; COMMENT ON FUNCTION f IS 'Rewinds'; INSERT INTO calm VALUES (1)",
    LEAKING("unused"),
    "CREATE FUNCTION f(text) RETURNS void LANGUAGE plpgsql AS 'BEGIN EXECUTE $1; END'; TABLE calm",
    "CREATE VIEW v AS SELECT leak()",
    "DROP VIEW leaking; DROP FUNCTION leaky CASCADE",
    "CREATE EXTENSION citext",
    "CREATE EXTENSION IF NOT EXISTS plpgsql",
    "COMMENT ON VIEW bosses IS 'Roles'; INSERT INTO calm VALUES (1)",
    "CREATE FUNCTION f() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM pg_class';"
    "INSERT INTO calm SELECT f()",
    "DO $$ BEGIN IF EXISTS (TABLE pg_type) THEN ALTER TABLE calm ADD n int; DELETE FROM calm; END IF; END $$",
    "UPDATE mine SET n = 2",
    "CREATE TEMP VIEW v AS SELECT * FROM t WHERE EXISTS (TABLE pg_class); UPDATE v SET n = 2",
    "ALTER TABLE t DISABLE TRIGGER quiet; UPDATE t SET n = 2; ALTER TABLE t ADD m int",
    "ALTER TABLE calm DISABLE TRIGGER ALL; INSERT INTO calm VALUES (1); ALTER TABLE calm ENABLE TRIGGER ALL",
]


@pytest.fixture
def dsn(installed):
    return installed(SETUP)


def test_an_outside_effect_on_others_writes_is_held_and_stays_undoable(server, agent, dsn):
    conn, before = agent(dsn), loose_dump(server, dsn)
    for statement in ATTACHING:
        request = held(conn.execute, statement)
        assert request.preview.tier == "reversible", statement
        assert "outside effect to other people's writes to" in request.reasons[0], statement
        run(dsn, "SELECT undodb.approve(%s)", [request.id])
        conn.undo(conn.execute(statement).action.handle)
    assert loose_dump(server, dsn) == before


def test_code_that_the_call_both_defines_and_runs_is_never_tried(agent, dsn):
    conn = agent(dsn)
    for statement in RUNNING:
        preview = held(conn.execute, statement).preview
        assert (preview.tier, preview.rows) == ("irreversible", None), statement
    assert not value(dsn, "SELECT is_called FROM marker")


def test_code_that_nothing_runs_and_reading_a_catalog_ask_nobody(agent, dsn):
    conn = agent(dsn)
    previews = {statement: conn.preview(statement) for statement in HARMLESS}
    assert {statement: each.reasons for statement, each in previews.items() if each.needs_approval} == {}
    assert not value(dsn, "SELECT is_called FROM marker")


def test_untrusted_code_is_held(agent, dsn):
    conn = agent(dsn)
    for statement, what in {
        "CREATE EXTENSION dblink": "extension dblink",
        "CREATE FUNCTION f(int) RETURNS int LANGUAGE internal AS 'int4abs'": "language internal",
        "CREATE LANGUAGE mine HANDLER plpgsql_call_handler": "language mine",
    }.items():
        assert f"untrusted {what}" in held(conn.execute, statement).reasons[0]
    conn.undo(agent(dsn, on_approval=lambda _: True).execute("CREATE EXTENSION dblink").action.handle)
    assert rows(dsn, "SELECT extname FROM pg_extension WHERE extname <> 'undodb_native'") == [("plpgsql",)]


@pytest.mark.parametrize("installer", ["superuser", "owner"])
def test_an_approved_irreversible_script_still_saves_what_it_drops(agent, new_database, new_role, installer):
    owner = new_role()
    dsn = new_database(owner)
    run(as_role(dsn, owner), "CREATE SEQUENCE s; CREATE TABLE person AS SELECT 1 AS id, '555' AS phone")
    prepare(dsn if installer == "superuser" else as_role(dsn, owner), "")
    before, conn = snapshot(dsn), agent(dsn, on_approval=lambda _: True)
    action = conn.execute("ALTER TABLE person DROP phone; SELECT setval('s', 9)").action
    assert action.tier == "irreversible"
    run(dsn, "SELECT undodb.undo(%s, 'skip')", [action.handle])
    assert snapshot(dsn) == before
    if installer == "owner":  # No event trigger would keep the recorder on.
        with pytest.raises(undodb.Refused):
            conn.execute("ALTER TABLE person DISABLE TRIGGER USER; ALTER TABLE person ENABLE TRIGGER USER")
