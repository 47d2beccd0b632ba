"""Operators, paused actors, and agent roles on a plain client."""

import psycopg
import pytest

from tests.support.harness import act, as_role, connect, rows, run, snapshot, undo, value
from undodb import errors

SHOP = """
    CREATE TABLE products (id serial PRIMARY KEY, name text);
    INSERT INTO products (name) SELECT 'Mug' FROM generate_series(1, 20);
    CREATE TABLE ledger (line text);
    CREATE VIEW ledger_view AS SELECT * FROM ledger;
"""
RENAME = "UPDATE products SET name = 'Cup' WHERE id = 1"
THREE = "UPDATE products SET name = 'Gone' WHERE id <= 3"


@pytest.fixture(params=["superuser", "owner"])
def shop(request, installed):
    dsn = installed(SHOP, exclude=["ledger"], by_owner=request.param == "owner")
    run(
        as_role(dsn, "postgres"),
        f"""SET undodb.own_ddl = on; ALTER SCHEMA public OWNER TO {value(dsn, "SELECT current_user")};
            REVOKE CREATE ON SCHEMA public FROM PUBLIC""",
    )
    run(dsn, "SELECT undodb.set_policy('max_rows', '5')")
    return dsn


one_installer = pytest.mark.parametrize("shop", ["superuser"], indirect=True)


@pytest.fixture
def agent_role(shop, new_role):
    role = new_role("agent")
    run(shop, "SELECT undodb.add_agent(%s)", [role])
    return role


@pytest.fixture
def agent(shop, agent_role):
    return as_role(shop, agent_role)


def warnings(dsn):
    return "\n".join(value(dsn, "SELECT undodb.status()")["warnings"])


def outcome(dsn, script):
    """The SQLSTATE with which the script or its commit fails, or None."""
    try:
        with psycopg.connect(dsn) as conn:
            conn.execute(script)
    except psycopg.Error as error:
        return error.sqlstate
    return None


def test_an_agent_role_writes_and_undoes_its_own_work(shop, agent, agent_role):
    before = snapshot(shop)
    handle = act(
        agent, f"{THREE}; INSERT INTO products (name) SELECT 'New' FROM generate_series(1, 50)", "bot"
    )
    assert rows(agent, "SELECT actor, db_user, rows FROM undodb.history") == [("bot", agent_role, 53)]
    assert value(agent, "SELECT undo(%s)", [handle])["rows"] == 53
    assert snapshot(shop) == before


def test_an_agent_role_needs_nothing_from_public(shop, new_role):
    role, database = new_role(), value(shop, "SELECT current_database()")
    run(shop, f"REVOKE ALL ON DATABASE {database} FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC")
    run(shop, "SELECT undodb.add_agent(%s)", [role])
    agent = as_role(shop, role)
    assert undo(agent, act(agent, f"{THREE}; DELETE FROM products WHERE id = 1"))["status"] == "undone"


def test_an_agent_role_cannot_pass_max_rows(shop, agent):
    before = snapshot(shop)
    between = [
        "SELECT 1",
        "RESET ALL",
        "SET undodb.action = ''",
        "SET undodb.action = '(0,1)'",
        "SET undodb.action = '(999,1)'",
        "SET undodb.own_ddl = 'on'",
        "SET row_security = off; SET check_function_bodies = off",
        "SELECT undodb.begin_action('someone else')",
        "RESET ALL; SELECT undodb.begin_action('postgres'); RESET ALL",
        "SAVEPOINT s; SELECT undodb.begin_action(); ROLLBACK TO s",
    ]
    scripts = [
        "DELETE FROM products",
        "WITH a AS (DELETE FROM products WHERE id <= 3) DELETE FROM products WHERE id IN (4, 5, 6)",
        "INSERT INTO products SELECT id, 'x' FROM products ON CONFLICT (id) DO UPDATE SET name = 'x'",
        "DO $$ BEGIN FOR n IN 1 .. 6 LOOP DELETE FROM products WHERE id = n; END LOOP; END $$",
        *(f"{THREE}; {step}; {THREE}" for step in between),
    ]
    act(shop, "UPDATE products SET name = name WHERE id = 1")  # Something for a forged address to point at.
    assert {script: outcome(agent, script) for script in scripts} == dict.fromkeys(scripts, "UD004")
    assert snapshot(shop) == before


def test_an_agent_role_fails_at_all_else_that_it_must_not_do(shop, agent, agent_role):
    theirs = act(shop, RENAME, actor="bot")
    installer = value(shop, "SELECT current_user")
    before = snapshot(shop)
    not_its_own = [f"SELECT undodb.{f}('{theirs}')" for f in ("undo", "diff", "inverse", "conflicts")]
    not_its_own.append("SELECT undodb.undo_since('bot', '2000-01-01')")
    calls = f"""approve('{theirs}'); deny('{theirs}'); purge(); forget('products', '{{"id": 1}}');
        set_policy('max_rows', '99'); untrack('products'); track('ledger'); exempt('{agent_role}');
        unexempt('{agent_role}'); mask('products', 'name'); unmask('products', 'name');
        allow('table', 'ledger'); disallow('table', 'ledger'); pause('bot'); resume('bot');
        add_operator('{agent_role}'); remove_operator('{installer}'); add_agent('{agent_role}', true);
        remove_agent('{agent_role}'); _prepare_uninstall()"""
    for_operators = [f"SELECT undodb.{call}" for call in calls.split(";")]
    own_table = "CREATE TEMPORARY TABLE mine (id int, name text);"
    forbidden = [
        "TRUNCATE products",
        "INSERT INTO ledger VALUES ('x')",
        "INSERT INTO ledger_view VALUES ('x')",
        "SELECT setval('products_id_seq', 1)",
        "ALTER TABLE products DISABLE TRIGGER ALL",
        "DROP TRIGGER undodb_truncate ON products",
        "DROP TABLE products",
        "SET session_replication_role = replica",
        f"SET ROLE {installer}",
        f"SET SESSION AUTHORIZATION {installer}",
        "CREATE TABLE undodb.mine ()",
        "CREATE TEMPORARY TABLE mine () INHERITS (products)",
        "UPDATE undodb.history SET undo_until = 'infinity'",
        "SELECT undodb._start_action('bot', NULL, false)",
        *(
            f"{own_table} CREATE TRIGGER t AFTER INSERT ON mine EXECUTE FUNCTION undodb._record_{kind}()"
            for kind in ("insert", "update", "delete", "row", "truncate")
        ),
    ]
    for (table,) in rows(shop, "SELECT tablename FROM pg_tables WHERE schemaname = 'undodb'"):
        forbidden += [f"{verb} undodb.{table}" for verb in ("TABLE", "DELETE FROM", "TRUNCATE", "LOCK")]
        forbidden.append(f"INSERT INTO undodb.{table} DEFAULT VALUES")

    for scripts, code in [(not_its_own, "UD003"), (for_operators, "UD005"), (forbidden, "42501")]:
        assert {script: outcome(agent, script) for script in scripts} == dict.fromkeys(scripts, code)
    assert rows(agent, "TABLE undodb.history") == []
    assert rows(agent, """SELECT * FROM undodb.row_versions('products', '{"id": 1}')""") == []
    assert "history" not in value(agent, "SELECT undodb.status()")
    assert snapshot(shop) == before


@one_installer
def test_only_entry_points_can_be_called_and_every_definer_pins_its_path(shop, agent_role):
    functions = "SELECT proname FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace AND "
    callable_by_agent = "has_function_privilege(%s, oid, 'EXECUTE') <> undodb._is_entry_point(proname)"
    assert rows(shop, functions + callable_by_agent, [agent_role]) == []
    unpinned = "prosecdef AND ('search_path=pg_catalog, pg_temp' = ANY (proconfig)) IS NOT TRUE"
    assert rows(shop, functions + unpinned) == []


@one_installer
def test_a_function_in_a_query_on_the_history_sees_no_other_roles_rows(shop, agent):
    act(shop, RENAME)
    spy = """CREATE FUNCTION pg_temp.spy(text) RETURNS boolean COST 0.001 LANGUAGE plpgsql
             AS $$ BEGIN RAISE 'saw %', $1; END $$;
             SELECT FROM undodb.history WHERE pg_temp.spy(statement)"""
    assert outcome(agent, spy) is None
    assert outcome(shop, spy) == "P0001"


def test_an_existing_role_keeps_its_grants_but_for_unrecorded_writes(shop, new_role):
    role = new_role()
    run(shop, f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}; GRANT ALL ON products_id_seq TO {role}")
    run(shop, "SELECT undodb.add_agent(%s)", [role])
    agent = as_role(shop, role)
    assert outcome(agent, "TABLE ledger; INSERT INTO products (name) VALUES ('x')") is None
    assert outcome(agent, "TRUNCATE products") == "UD004"
    for script in ("DELETE FROM ledger", "DELETE FROM ledger_view", "SELECT setval('products_id_seq', 1)"):
        assert outcome(agent, script) == "42501"
    run(shop, "SELECT undodb.untrack('products')")
    assert outcome(agent, RENAME) == "42501"


@one_installer
@pytest.mark.parametrize("grant", ["SELECT (id) ON products", "SELECT ON ledger_view"])
def test_a_role_with_narrow_grants_gains_none(shop, new_role, grant):
    role = new_role()
    run(shop, f"GRANT {grant} TO {role}; SELECT undodb.add_agent('{role}')")
    assert outcome(as_role(shop, role), "SELECT name FROM products") == "42501"


@one_installer
def test_a_role_that_could_get_round_the_recorder_is_refused(shop, new_role):
    role = new_role()
    for power, reason in [
        (f"ALTER ROLE {role} SUPERUSER", "is a superuser"),
        (f"ALTER ROLE {role} CREATEROLE", "CREATEROLE"),
        (f"ALTER ROLE {role} NOINHERIT; GRANT postgres TO {role}", "operator|superuser"),
        (f"GRANT pg_read_all_data TO {role}", "own tables"),
        (f"ALTER TABLE products OWNER TO {role}", "owns the"),
        ("GRANT UPDATE (line) ON ledger TO PUBLIC", "UPDATE on public.ledger"),
        ("GRANT INSERT ON ledger_view TO PUBLIC", "INSERT on public.ledger_view"),
        ("GRANT INSERT ON undodb.roles TO PUBLIC", "INSERT on undodb.roles"),
        (f"SELECT undodb.exempt('{role}')", "undodb unexempt"),
    ]:
        with pytest.raises(errors.Refused, match=reason):
            run(shop, f"{power}; SELECT undodb.add_agent('{role}')")
    with pytest.raises(psycopg.errors.UndefinedObject, match="no role"):
        run(shop, "SELECT undodb.add_agent('nobody at all')")


@one_installer
def test_status_warns_when_an_agent_role_comes_loose(shop, agent_role):
    assert warnings(shop) == ""
    run(shop, f"GRANT INSERT ON ledger TO {agent_role}")
    assert "INSERT on public.ledger" in warnings(shop)
    run(shop, "SELECT undodb.allow('table', 'ledger')")
    assert warnings(shop) == ""
    run(shop, "SELECT undodb.disallow('table', 'ledger')")
    assert outcome(as_role(shop, agent_role), "INSERT INTO ledger VALUES ('x')") == "42501"
    run(shop, "GRANT CREATE ON SCHEMA public TO PUBLIC")
    assert "REVOKE CREATE ON SCHEMA public" in warnings(shop)
    run(shop, f"DROP OWNED BY {agent_role}; DROP ROLE {agent_role}")
    assert "dropped or renamed" in warnings(shop)
    run(shop, "SELECT undodb.remove_agent(%s)", [agent_role])
    assert warnings(shop) == ""


def test_an_operator_sees_and_undoes_everything_until_removed(shop, agent, new_role):
    role = new_role()
    operator = as_role(shop, role)
    handle = act(agent, RENAME)
    run(shop, "SELECT undodb.add_operator(%s)", [role])
    assert undo(operator, handle)["status"] == "undone"
    assert value(operator, "SELECT count(*) FROM undodb.history WHERE rows > 0") == 2
    assert rows(operator, "TABLE undodb.history") == rows(shop, "TABLE undodb.history")
    assert outcome(operator, "SELECT undodb.add_operator('pg_monitor')") == "UD005"
    run(shop, "SELECT undodb.remove_operator(%s)", [role])
    assert value(operator, "SELECT count(*) FROM undodb.history") == 1
    with pytest.raises(errors.Refused, match="Revoke that instead"):
        run(shop, "SELECT undodb.remove_operator(current_user)")


@one_installer
@pytest.mark.parametrize("by", ["actor", "role"])
def test_a_pause_stops_even_an_open_transaction(shop, agent, agent_role, by):
    name = "bot" if by == "actor" else agent_role
    with psycopg.connect(agent) as conn:
        conn.execute(f"SELECT undodb.begin_action('bot'); {RENAME}")
        run(shop, "SELECT undodb.pause(%s)", [name])
        with pytest.raises(errors.Refused, match="undodb resume"):
            conn.execute(RENAME)
    with pytest.raises(errors.Refused):
        act(agent, RENAME, "bot")
    with connect(agent) as conn:
        conn.execute("TABLE products")
    act(shop, RENAME)
    run(shop, "SELECT undodb.resume(%s)", [name])
    act(agent, RENAME, "bot")
