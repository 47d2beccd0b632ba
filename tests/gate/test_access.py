"""A person is asked when a schema change opens existing rows to a role, and only then."""

import pytest

from tests.support.harness import as_role, rows, run, value
from tests.support.wrapper import held

SETUP = """
    CREATE TABLE secret (id int PRIMARY KEY, note text); INSERT INTO secret VALUES (1, 'x');
    CREATE TABLE shared AS TABLE secret; CREATE TABLE empty (id int);
    CREATE TABLE emptied AS TABLE secret; DELETE FROM emptied;
    CREATE FUNCTION is_admin() RETURNS boolean LANGUAGE sql AS 'SELECT false';
    CREATE TABLE account (owner name, active boolean); INSERT INTO account VALUES ('a', true);
    ALTER TABLE account ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON account USING (owner = current_user OR is_admin());
    CREATE POLICY live ON account AS RESTRICTIVE USING (active);
    CREATE TABLE posted AS TABLE secret; ALTER TABLE posted ENABLE ROW LEVEL SECURITY;
    CREATE POLICY everyone ON posted USING (true); GRANT SELECT ON posted TO PUBLIC;
    CREATE TABLE locked AS TABLE secret; ALTER TABLE locked ENABLE ROW LEVEL SECURITY;
    CREATE TABLE visits (id int) PARTITION BY LIST (id); CREATE TABLE old AS SELECT 2 AS id;
    CREATE TABLE visits_1 PARTITION OF visits FOR VALUES IN (1); INSERT INTO visits VALUES (1);
    CREATE SCHEMA vault; CREATE TABLE vault.keys AS TABLE secret;
    CREATE VIEW ids AS SELECT id FROM secret; CREATE VIEW inner_view AS SELECT id FROM secret WHERE false;
    CREATE VIEW outer_view AS TABLE inner_view; CREATE VIEW private_view AS TABLE secret;
    CREATE FUNCTION tally() RETURNS bigint LANGUAGE sql AS 'SELECT 0::bigint';
    CREATE FUNCTION report() RETURNS bigint LANGUAGE sql SECURITY DEFINER AS 'SELECT public.tally()';
    CREATE FUNCTION peek() RETURNS SETOF secret LANGUAGE sql AS 'SELECT * FROM public.secret';
"""
GRANTS = "GRANT SELECT ON shared, account, visits, vault.keys, ids, outer_view TO visitor"
DEFINER = "CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN {}; END $$".format

# statement -> the table that it opens
OPENING = {
    "GRANT SELECT ON secret TO visitor": "public.secret",
    "GRANT SELECT (note) ON secret TO visitor": "public.secret",
    "GRANT SELECT ON secret TO PUBLIC": "public.secret",
    "GRANT SELECT ON secret TO staff": "public.secret",
    "GRANT DELETE ON shared TO visitor": "public.shared",
    "GRANT TRUNCATE ON locked TO visitor": "public.locked",
    "GRANT USAGE ON SCHEMA vault TO visitor": "vault.keys",
    "DO $$ BEGIN GRANT SELECT ON secret TO visitor; END $$": "public.secret",
    "ALTER TABLE secret RENAME TO hidden; GRANT SELECT ON hidden TO visitor": "public.hidden",
    "ALTER TABLE vault.keys SET SCHEMA public": "public.keys",
    "ALTER TABLE locked OWNER TO visitor": "public.locked",
    "ALTER TABLE account DISABLE ROW LEVEL SECURITY": "public.account",
    "ALTER POLICY own ON account USING (owner = current_user OR owner IS NULL)": "public.account",
    "DROP POLICY live ON account": "public.account",
    "ALTER POLICY live ON account TO postgres": "public.account",
    "CREATE OR REPLACE FUNCTION is_admin() RETURNS boolean LANGUAGE sql AS 'SELECT true'": "public.account",
    "ALTER TABLE visits ATTACH PARTITION old FOR VALUES IN (2)": "public.visits",
    "GRANT SELECT ON private_view TO visitor": "public.secret",
    "CREATE OR REPLACE VIEW ids AS SELECT id, note FROM secret": "public.secret",
    "CREATE OR REPLACE VIEW inner_view AS SELECT id FROM secret": "public.secret",
    "CREATE MATERIALIZED VIEW m AS TABLE account; GRANT SELECT ON m TO visitor": "public.account",
    "CREATE VIEW v AS TABLE pg_authid; GRANT SELECT ON v TO visitor": "pg_catalog.pg_authid",
    "ALTER FUNCTION peek SECURITY DEFINER": "public.secret",
    "CREATE OR REPLACE FUNCTION tally() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM secret'": (
        "public.secret"
    ),
    DEFINER('PERFORM * FROM shared s, public."secret"'): "public.secret",
    DEFINER("DELETE FROM ONLY shared"): "public.shared",
    DEFINER("PERFORM * FROM private_view"): "public.secret",
    DEFINER("EXECUTE 'TABLE ' || current_setting('app.table')"): "public.secret",
}
HARMLESS = [
    "GRANT SELECT ON shared TO visitor",
    "GRANT SELECT (note) ON shared TO visitor",
    "GRANT INSERT ON secret TO visitor",
    "GRANT ALL ON empty, emptied TO visitor",
    "INSERT INTO empty VALUES (1); GRANT SELECT ON empty TO visitor",
    "GRANT SELECT ON locked TO visitor",
    "GRANT SELECT ON visits_1 TO visitor",
    "CREATE TABLE fresh AS SELECT 1 AS id; GRANT ALL ON fresh TO visitor",
    "ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON TABLES TO visitor",
    "REVOKE SELECT ON shared FROM visitor",
    "GRANT SELECT ON secret TO visitor; REVOKE SELECT ON secret FROM visitor",
    "ALTER TABLE shared ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON shared USING (id > 0)",
    "ALTER TABLE locked DISABLE ROW LEVEL SECURITY",
    "CREATE POLICY p ON locked USING (true)",
    "CREATE POLICY p ON account AS RESTRICTIVE USING (owner <> ' OR ')",
    "CREATE POLICY p ON account FOR INSERT WITH CHECK (true)",
    "CREATE POLICY p ON account USING (false)",
    "ALTER POLICY own ON account USING (owner = current_user)",
    "ALTER POLICY own ON account USING ((owner = current_user OR is_admin()) AND owner <> 'root')",
    "DROP POLICY own ON account; CREATE POLICY mine ON account USING (is_admin() OR owner = current_user)",
    "DROP POLICY own ON account",
    "ALTER TABLE account RENAME owner TO holder",
    "ALTER TABLE secret RENAME id TO number",
    "DROP VIEW ids; CREATE VIEW ids AS SELECT id FROM secret; GRANT SELECT ON ids TO visitor",
    "CREATE VIEW v AS TABLE secret",
    "CREATE VIEW v AS TABLE shared; GRANT SELECT ON v TO visitor",
    "CREATE VIEW v AS TABLE ids; GRANT SELECT ON v TO visitor",
    "CREATE VIEW v AS SELECT * FROM peek(); GRANT SELECT ON v TO visitor",
    "CREATE OR REPLACE FUNCTION is_admin() RETURNS boolean LANGUAGE sql AS 'SELECT false'",
    DEFINER("PERFORM * FROM posted"),
    DEFINER("INSERT INTO secret VALUES (2, 'y')"),
    DEFINER("PERFORM * FROM secret") + "; REVOKE ALL ON FUNCTION f FROM PUBLIC",
    DEFINER("PERFORM * FROM secret; RETURN NULL").replace("void", "trigger"),
]


@pytest.fixture
def visitor(new_role):
    return new_role("visitor")


@pytest.fixture
def dsn(installed, visitor):
    dsn = installed(SETUP)
    run(dsn, GRANTS.replace("visitor", visitor))
    return dsn


def test_opening_rows_is_held_with_the_role_and_the_table(agent, dsn, visitor, new_role):
    staff = new_role("staff", f"ROLE {visitor}")
    conn, missed = agent(dsn), {}
    for statement, table in OPENING.items():
        preview = conn.preview(statement.replace("visitor", visitor).replace("staff", staff))
        names_both = any(f"rows of {table} to" in reason and visitor in reason for reason in preview.reasons)
        if not (preview.needs_approval and names_both):
            missed[statement] = preview.reasons
    assert missed == {}


def test_other_changes_of_access_ask_nobody(agent, dsn, visitor):
    conn = agent(dsn)
    previews = {statement: conn.preview(statement.replace("visitor", visitor)) for statement in HARMLESS}
    assert {statement: each.reasons for statement, each in previews.items() if each.needs_approval} == {}


def test_a_view_with_its_callers_rights_opens_nothing_until_it_loses_that(agent, dsn, visitor):
    conn = agent(dsn)
    if conn.info.server_version < 150000:
        pytest.skip("security_invoker came with Postgres 15")
    conn.execute(f"CREATE VIEW v WITH (security_invoker) AS TABLE account; GRANT SELECT ON v TO {visitor}")
    assert "public.account" in held(conn.execute, "ALTER VIEW v RESET (security_invoker)").reasons[0]


@pytest.mark.parametrize("autocommit", [True, False])
def test_once_approved_it_runs_and_can_be_undone(agent, dsn, visitor, autocommit):
    conn, statement = agent(dsn, autocommit=autocommit), "ALTER TABLE account DISABLE ROW LEVEL SECURITY"
    request = held(conn.execute, statement)
    conn.commit()
    assert (request.preview.tier, rows(as_role(dsn, visitor), "TABLE account")) == ("reversible", [])
    run(dsn, "SELECT undodb.approve(%s)", [request.id])
    action = conn.execute(statement).action
    conn.commit()
    assert rows(as_role(dsn, visitor), "TABLE account") == [("a", True)]
    conn.undo(action.handle)
    conn.commit()
    assert rows(as_role(dsn, visitor), "TABLE account") == []


def test_an_approval_covers_only_the_tables_that_were_named(agent, dsn, visitor):
    conn, statement = agent(dsn), f"GRANT SELECT ON secret, empty TO {visitor}"
    first = held(conn.execute, statement)
    run(dsn, f"INSERT INTO empty VALUES (1); SELECT undodb.approve('{first.id}')")
    assert [("public.empty" in reason) for reason in held(conn.execute, statement).reasons] == [True, False]
    assert not value(dsn, "SELECT has_table_privilege(%s, 'secret', 'SELECT')", [visitor])
