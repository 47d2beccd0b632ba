"""Managed Postgres, and extensions that refuse triggers. Stand-ins do what the real ones' source does."""

import re

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support.cli_harness import cli
from tests.support.harness import act, as_role, connect, prepare, run, undo, value
from undodb._shared.dsn import url_for
from undodb.admin.scripts import install_script

SHOP = "CREATE TABLE products (id int PRIMARY KEY, name text); INSERT INTO products VALUES (1, 'Mug');"
RENAME = "UPDATE products SET name = 'Cup'"
# pg_net's script ends with these grants.
SERVICES = """
    CREATE SCHEMA net CREATE TABLE http_request_queue (id bigserial);
    GRANT USAGE ON SCHEMA net TO PUBLIC;
    GRANT ALL ON ALL TABLES IN SCHEMA net TO PUBLIC; GRANT ALL ON ALL SEQUENCES IN SCHEMA net TO PUBLIC;
    CREATE SCHEMA auth AUTHORIZATION {service} CREATE TABLE users (id int);
"""


def status(dsn):
    return value(dsn, "SELECT undodb.status()")


def warnings(dsn):
    return "\n".join(status(dsn)["warnings"])


@pytest.fixture
def service(new_role):
    return new_role("service")


@pytest.fixture
def hosted(new_database, new_role, service):
    """The DSN of an admin role that is no superuser, and was let create event triggers."""
    admin = new_role("admin", "LOGIN CREATEROLE SUPERUSER")
    superuser = new_database(admin)
    database = conninfo_to_dict(superuser)["dbname"]
    run(superuser, SERVICES.format(service=service))
    run(superuser, f"ALTER DATABASE {database} SET supautils.reserved_roles = 'connector, {service}*'")
    dsn = prepare(as_role(superuser, admin), SHOP, schemas=["public"])
    run(superuser, f"ALTER ROLE {admin} NOSUPERUSER")
    return dsn


def test_status_lists_the_providers_tables_apart_and_says_whose_ddl_is_unseen(hosted, service):
    found = status(hosted)
    assert (found["provider_tables"], found["unprotected"]) == (["auth.users", "net.http_request_queue"], [])
    assert re.search(f"supautils skips event triggers.* postgres, .*{service}", warnings(hosted))
    shown = cli("status", "--dsn", hosted).text
    assert "auth (1), net (1)" in shown
    assert "GRANT" not in shown


def test_an_agent_is_added_beside_pg_net_with_warnings_whose_advice_works(hosted, new_role):
    role = new_role()
    run(
        hosted, "ALTER TABLE products ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON products USING (id = 0)"
    )
    doors, row_security = cli("agent", "add", role, "--dsn", hosted, "--json").json["warnings"]
    assert doors in status(hosted)["warnings"]
    for name in re.findall(r"net\.\w+", doors):
        assert cli("allow", "table", name, "--dsn", hosted).text
    run(hosted, row_security.partition("such as: ")[2])
    assert cli("agent", "add", role, "--dsn", hosted).err == ""
    agent = as_role(hosted, role)
    assert undo(agent, act(agent, RENAME))["rows"] == 1


def test_a_sequence_of_another_roles_is_refused_with_a_remedy_that_works(hosted, new_role):
    role = new_role()
    run(
        as_role(hosted, "postgres"),
        f"CREATE SEQUENCE tickets; ALTER TABLE tickets OWNER TO {new_role()}; GRANT ALL ON tickets TO PUBLIC",
    )
    remedy = cli("agent", "add", role, "--dsn", hosted).failure().partition("run: undodb ")[2]
    assert cli(*remedy.rstrip(".").split(), "--dsn", hosted).text
    assert "is now an agent role" in cli("agent", "add", role, "--dsn", hosted).text


def test_an_agents_dsn_keeps_what_a_pooler_routes_by(server, new_role):
    options = f"-c app.tenant=abc -c role={new_role()}"
    run(server.dsn(), 'CREATE ROLE "admin.tenant" LOGIN SUPERUSER')
    try:
        with connect(make_conninfo(server.dsn(), user="admin.tenant", options=options)) as conn:
            pooled, direct = (
                conninfo_to_dict(url_for(conn.info, "bot", "secret", login_role=known_as))
                for known_as in ("admin", "admin.tenant")
            )
    finally:
        run(server.dsn(), 'DROP ROLE "admin.tenant"')
    assert (pooled["user"], direct["user"], pooled["options"]) == ("bot.tenant", "bot", "-c app.tenant=abc")


def test_event_triggers_stay_off_until_they_are_switched_on(installed):
    dsn = installed(SHOP)
    count = "SELECT count(*) FROM pg_event_trigger"
    before = value(dsn, count)
    assert cli("event-triggers", "off", "--dsn", dsn, "--json").json == {"event_triggers": False}
    assert value(prepare(dsn, ""), count) == 0
    assert "undodb event-triggers on" in warnings(dsn)
    assert "no effect" in cli("policy", "guard_drops", "on", "--dsn", dsn).err
    run(dsn, "CREATE TABLE meanwhile (id int)")
    assert cli("event-triggers", "on", "--dsn", dsn).text
    assert (value(dsn, count), status(dsn)["unprotected"], warnings(dsn)) == (before, [], "")
    assert cli("policy", "guard_drops", "on", "--dsn", dsn).err == ""


def test_switching_event_triggers_on_without_the_right_says_so(hosted):
    assert cli("event-triggers", "off", "--dsn", hosted).text
    assert "may not create event triggers" in cli("event-triggers", "on", "--dsn", hosted).failure()


REFUSING = """
    CREATE TABLE metrics (n int);
    CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
      IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands()
                 WHERE object_identity LIKE '% on public.metrics') THEN
        RAISE feature_not_supported USING MESSAGE = 'no triggers here';
      END IF; END $$;
    CREATE EVENT TRIGGER refuse ON ddl_command_end EXECUTE FUNCTION refuse();
"""


@pytest.mark.parametrize("install", [prepare, lambda dsn, setup: run(dsn, setup + install_script())])
def test_a_table_that_refuses_triggers_is_reported_and_passed_over(empty_dsn, install):
    install(empty_dsn, REFUSING + SHOP)
    [entry] = status(empty_dsn)["unprotected"]
    assert entry["table"] == "public.metrics"
    assert "no triggers here" in entry["reason"]
    assert undo(empty_dsn, act(empty_dsn, RENAME))["rows"] == 1
    run(empty_dsn, "DROP EVENT TRIGGER refuse; SELECT undodb.track('metrics')")
    assert status(empty_dsn)["unprotected"] == []


def test_hypertables_their_chunks_and_citus_tables_are_left_alone(empty_dsn):
    catalogs = """
        CREATE TABLE metrics (n int); CREATE TABLE chunk () INHERITS (metrics); CREATE TABLE sharded (n int);
        CREATE SCHEMA _timescaledb_catalog CREATE TABLE hypertable (schema_name name, table_name name);
        INSERT INTO _timescaledb_catalog.hypertable VALUES ('public', 'metrics');
        SET allow_system_table_mods = on;
        CREATE TABLE pg_catalog.pg_dist_partition AS SELECT 'sharded'::regclass AS logicalrelid;
    """
    found = status(prepare(empty_dsn, SHOP + catalogs))
    assert {entry["table"]: entry["reason"].split()[0] for entry in found["unprotected"]} == {
        "public.chunk": "TimescaleDB",
        "public.metrics": "TimescaleDB",
        "public.sharded": "Citus",
    }
    with pytest.raises(psycopg.errors.WrongObjectType, match="Citus"):
        run(empty_dsn, "SELECT undodb.track('sharded')")


def unqualified_writes(sql):
    """Each UPDATE or DELETE with no WHERE of its own. It also reads statements that are built as strings."""
    sql = re.sub(r"--.*", "", sql)
    for write in re.finditer(r"\b(UPDATE\s+(?!SET\b)\S+(\s+\w+)?\s+SET\b|DELETE\s+FROM\s)(?=([^;]*))", sql):
        rest, nested = write[3], 1
        while nested:
            rest, nested = re.subn(r"\([^()]*\)", "", rest)
        if "WHERE" not in rest.partition(")")[0]:
            yield write[0] + write[3][:60]


@pytest.mark.any_postgres
def test_no_statement_is_one_that_pg_safeupdate_refuses():
    assert (
        len(list(unqualified_writes("UPDATE t SET n = (SELECT 1 WHERE true); DELETE FROM t WHERE n;"))) == 1
    )
    assert list(unqualified_writes(install_script())) == []
