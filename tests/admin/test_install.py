"""Installing and uninstalling, from Python and from the printed script."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.support.clients import catalog, dump, psql
from tests.support.harness import act, as_role, connect, prepare, rows, run, snapshot, undo, value
from tests.support.recorders import RECORDER
from undodb import errors
from undodb.admin.install import check_format, install, installed_format, switch_recorder, uninstall
from undodb.admin.scripts import format_version, install_script

SHOP = """
    CREATE TABLE products (id int PRIMARY KEY, name text);
    CREATE TABLE logs (line text);
    CREATE SCHEMA "Back Office";
    CREATE TABLE "Back Office".notes (id int PRIMARY KEY);
    INSERT INTO products VALUES (1, 'Mug');
"""
RENAME = "UPDATE products SET name = 'Cup'"


@pytest.fixture
def shop(empty_dsn):
    run(empty_dsn, SHOP)
    return empty_dsn


@pytest.fixture
def owner(new_role):
    return new_role("owner")


@pytest.fixture
def owned_shop(new_database, owner):
    dsn = as_role(new_database(owner), owner)
    run(dsn, SHOP)
    return dsn


def status(dsn):
    return value(dsn, "SELECT undodb.status()")


def is_installed(dsn):
    return value(dsn, "SELECT to_regnamespace('undodb') IS NOT NULL")


def assert_undoes(dsn):
    before = snapshot(dsn)
    assert undo(dsn, act(dsn, RENAME))["rows"] == 1
    assert snapshot(dsn) == before


def await_blocked(dsn, future):
    while not future.done() and not value(dsn, "SELECT count(*) FROM pg_locks WHERE NOT granted"):
        pass


def test_a_repeat_keeps_the_catalog_the_ids_and_the_history(server, shop):
    prepare(shop, "")
    handle = act(shop, RENAME)
    before = dump(server, shop, "--schema-only")
    prepare(shop, "")
    assert dump(server, shop, "--schema-only") == before
    assert value(shop, "SELECT undo(%s::uuid)", [handle])["status"] == "undone"


def test_a_repeat_takes_no_lock_on_a_tracked_table(shop):
    prepare(shop, "")
    with psycopg.connect(shop) as writer, connect(shop, options="-c lock_timeout=200ms") as conn:
        writer.execute(RENAME)
        install(conn)


def test_a_second_install_waits_for_the_first(shop):
    serializable = "-c default_transaction_isolation=serializable"
    with connect(shop, options=serializable) as second, ThreadPoolExecutor() as pool, connect(shop) as first:
        with first.transaction():
            install(first)
            waiting = pool.submit(install, second)
            await_blocked(shop, waiting)
        waiting.result()
    assert_undoes(shop)


def test_an_install_gives_way_to_a_transaction_that_needs_its_tables(shop):
    with connect(shop) as conn, ThreadPoolExecutor() as pool, psycopg.connect(shop) as application:
        application.execute("INSERT INTO logs VALUES ('first')")
        installing = pool.submit(install, conn)
        await_blocked(shop, installing)
        application.execute(RENAME)
        application.commit()
        installing.result()
    assert status(shop)["unprotected"] == []


def test_a_busy_table_is_named_and_the_next_install_goes_on(shop):
    with psycopg.connect(shop) as writer, connect(shop, options="-c lock_timeout=100ms") as conn:
        writer.execute("INSERT INTO logs VALUES ('busy')")
        with pytest.raises(psycopg.errors.LockNotAvailable, match=r"public\.logs is in use"):
            install(conn)
        assert [entry["table"] for entry in status(shop)["unprotected"]] == ["public.logs"]
        assert_undoes(shop)
        writer.commit()
        install(conn)
    assert status(shop)["unprotected"] == []


def test_inside_a_transaction_a_busy_table_leaves_nothing(shop):
    with psycopg.connect(shop) as writer, connect(shop, options="-c lock_timeout=100ms") as conn:
        writer.execute("INSERT INTO logs VALUES ('busy')")
        with (
            pytest.raises(psycopg.errors.LockNotAvailable, match=r"public\.logs is in use"),
            conn.transaction(),
        ):
            install(conn)
    assert not is_installed(shop)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["nope"]}, "No single table is named nope"),
        ({"schemas": ["$install$"]}, "no user schema"),
    ],
)
def test_a_failed_install_leaves_nothing(shop, options, message):
    with pytest.raises(psycopg.ProgrammingError, match=message):
        prepare(shop, "", **options)
    assert not is_installed(shop)


def test_a_newer_format_is_refused(shop):
    with connect(shop) as conn:
        with pytest.raises(errors.NotInstalled, match="undodb install"):
            check_format(installed_format(conn))
        install(conn)
        assert installed_format(conn) == format_version()
        conn.execute("CREATE OR REPLACE FUNCTION undodb._format_version() RETURNS int RETURN 999")
        for operation in (install, uninstall):
            with pytest.raises(errors.NotInstalled, match="Upgrade the package"):
                operation(conn)


def test_a_superuser_repeats_an_owners_install_as_that_owner(owned_shop, owner):
    prepare(owned_shop, "")
    assert_undoes(owned_shop)
    before = catalog(owned_shop)
    run(owned_shop, "DROP FUNCTION undodb.purge, undo(text, text, boolean), undo(uuid, text, boolean)")
    with connect(as_role(owned_shop, "postgres")) as conn:
        install(conn)
        assert conn.execute("SELECT current_user").fetchone() == ("postgres",)
    assert catalog(owned_shop) == before
    owners = """SELECT DISTINCT proowner::regrole::text FROM pg_proc
                WHERE pronamespace = 'undodb'::regnamespace OR proname = 'undo'"""
    assert rows(owned_shop, owners) == [(owner,)]


def test_a_stranger_may_neither_install_nor_uninstall(owned_shop, owner, new_role):
    with connect(as_role(owned_shop, new_role())) as stranger:
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="database's owner"):
            install(stranger)
        prepare(owned_shop, "")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match=f"belongs to {owner}"):
            install(stranger)
        with pytest.raises(errors.Refused, match="Only an operator"):
            uninstall(stranger)


def test_default_privileges_open_nothing(shop, new_database, new_role):
    role = new_role()
    for kind in ("TABLES", "SEQUENCES", "FUNCTIONS", "SCHEMAS"):
        run(shop, f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {role}, PUBLIC")
    prepare(shop, "")
    plain = prepare(new_database(), SHOP)
    private = [[o for o in catalog(dsn) if "public.undo" not in o[0]] for dsn in (shop, plain)]
    assert private[0] == private[1]
    assert not value(shop, "SELECT has_schema_privilege(%s, 'undodb', 'CREATE')", [role])


def test_another_schema_of_that_name_is_left_alone(shop, new_role):
    with pytest.raises(psycopg.errors.DuplicateSchema, match="Rename it"):
        prepare(shop, "CREATE SCHEMA undodb; CREATE TABLE undodb.mine ()")
    for dsn in (shop, as_role(shop, new_role())):
        with connect(dsn) as conn, pytest.raises(errors.NotInstalled):
            uninstall(conn)
    prepare(shop, "DROP TABLE undodb.mine")
    assert_undoes(shop)


def test_schemas_and_exclusions_add_up_over_installs(shop):
    prepare(shop, "", schemas=["public"], exclude=["logs"])
    prepare(shop, "")
    assert status(shop)["tracked"] == ["public.products"]
    prepare(shop, "", schemas=["Back Office"])
    assert status(shop)["tracked"] == ['"Back Office".notes', "public.products"]


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("CREATE FUNCTION undo(text) RETURNS int RETURN 7", "another function"),
        ("DROP SCHEMA public CASCADE", "no schema public"),
        (
            "ALTER SCHEMA public OWNER TO postgres; REVOKE CREATE ON SCHEMA public FROM PUBLIC",
            "may not create",
        ),
    ],
)
def test_an_impossible_bare_undo_is_reported(server, owned_shop, obstacle, reason):
    superuser = as_role(owned_shop, "postgres")
    run(superuser, obstacle)
    before = dump(server, superuser)
    prepare(owned_shop, "")
    assert any(reason in warning for warning in status(owned_shop)["warnings"])
    assert undo(owned_shop, act(owned_shop, 'INSERT INTO "Back Office".notes VALUES (1)'))["rows"] == 1
    with connect(owned_shop) as conn:
        uninstall(conn)
    assert dump(server, superuser) == before


def test_stale_functions_are_pruned_even_within_one_transaction(shop):
    with psycopg.connect(shop) as conn, conn.transaction():
        install(conn)
        conn.execute("CREATE FUNCTION undodb.purge(a int, b int) RETURNS int RETURN 1")
        install(conn)
    assert value(shop, "SELECT count(*) FROM pg_proc WHERE proname = 'purge'") == 1


@pytest.mark.parametrize("options", [[], ["--single-transaction"]])
def test_the_printed_script_runs_in_psql(server, shop, options):
    psql(server, shop, install_script(exclude=["logs"]), *options)
    assert "public.logs" not in status(shop)["tracked"]
    assert_undoes(shop)


def test_the_printed_script_is_atomic_with_no_transaction(server, shop):
    script = install_script(exclude=["nope"])
    done = subprocess.run(
        [server.binaries / "psql", "-X", shop], input=script, capture_output=True, text=True, check=False
    )
    assert done.stderr.count("ERROR") == 1
    assert not is_installed(shop)


def test_the_printed_script_leaves_a_migrations_session_as_it_was(shop):
    settings = (
        "SELECT current_user, array_agg(setting ORDER BY name) FROM pg_settings WHERE name !~ 'plpgsql'"
    )
    with psycopg.connect(shop) as conn:
        conn.execute('SET LOCAL search_path = "Back Office"; CREATE TABLE earlier (id int)')
        before = conn.execute(settings).fetchone()
        conn.execute(install_script(exclude=["notes"]), prepare=True)
        assert conn.execute(settings).fetchone() == before
        conn.execute("CREATE TABLE later (id int)")
    assert status(shop)["tracked"][:2] == ['"Back Office".earlier', '"Back Office".later']


def test_a_sessions_odd_settings_do_not_reach_the_install(shop, new_database):
    settings = "standard_conforming_strings=off quote_all_identifiers=on array_nulls=off DateStyle=German"
    with connect(shop, options=" ".join(f"-c {setting}" for setting in settings.split())) as conn:
        install(conn, exclude=["logs"])
        switch_recorder(conn, RECORDER)
    assert catalog(shop) == catalog(prepare(new_database(), SHOP, exclude=["logs"]))
    assert_undoes(shop)


MANY = """
    CREATE TABLE tree (id int) PARTITION BY LIST (id);
    DO $$ BEGIN FOR n IN 1 .. 60 LOOP
      EXECUTE format('CREATE TABLE t%s (id int);
                      CREATE TABLE p%1$s PARTITION OF tree FOR VALUES IN (%1$s)', n);
    END LOOP; END $$
"""


class Killed(Exception):
    pass


def kill(done, total):
    raise Killed


def test_install_and_uninstall_commit_a_few_tables_at_a_time(shop):
    run(shop, MANY)
    with_triggers = "SELECT count(DISTINCT tgrelid) FROM pg_trigger WHERE tgname LIKE 'undodb%'"
    steps = []
    with connect(shop) as conn, connect(shop) as other:

        def look(done, total):
            steps.append((done, total, other.execute(with_triggers).fetchone()[0]))

        install(conn, progress=look)
        assert len(steps) > 2
        assert all((total, committed) == (124, done) for done, total, committed in steps)
        steps.clear()
        uninstall(conn, progress=look)
    assert len(steps) > 2
    assert all(committed == total - done for done, total, committed in steps)
    assert not is_installed(shop)


def test_an_install_after_one_cut_short_brings_back_every_table_and_its_history(shop):
    run(shop, MANY)
    with connect(shop) as conn:
        with pytest.raises(Killed):
            install(conn, progress=kill)
        assert status(shop)["unprotected"]
        install(conn)
        handle = act(shop, RENAME)
        with pytest.raises(Killed):
            uninstall(conn, progress=kill)
        assert "public.products" not in status(shop)["tracked"]
        install(conn)
    assert (status(shop)["unprotected"], status(shop)["warnings"]) == ([], [])
    assert undo(shop, handle)["rows"] == 1


def test_a_transaction_that_was_recorded_in_part_during_the_first_install_has_no_false_handle(shop):
    run(shop, MANY)
    handles = []

    def write(done, total):
        if not handles:
            handles.append(act(shop, f"{RENAME}; INSERT INTO t60 VALUES (1)"))

    with connect(shop) as conn:
        install(conn, progress=write)
    with pytest.raises(errors.NotUndoable, match="before undodb install had reached every table"):
        undo(shop, handles[0])


@pytest.mark.parametrize("database", ["shop", "owned_shop"])
def test_uninstall_leaves_the_database_as_it_was(server, request, database):
    dsn = request.getfixturevalue(database)
    run(dsn, "CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p DEFAULT")
    run(dsn, "CREATE TABLE heir () INHERITS (logs)")
    before = dump(server, dsn)
    prepare(dsn, "")
    run(dsn, "SELECT undodb.exempt('pg_monitor')")
    assert_undoes(dsn)
    with connect(dsn) as conn:
        uninstall(conn)
    assert dump(server, dsn) == before


@pytest.mark.parametrize(
    "dependent",
    [
        "CREATE VIEW mine AS SELECT * FROM undodb.history",
        "CREATE TABLE mine (handle text DEFAULT undodb.current_handle())",
        "CREATE TABLE mine (entry undodb.history)",
    ],
)
def test_uninstall_takes_nothing_of_the_users(shop, dependent):
    run(prepare(shop, ""), dependent)
    with connect(shop) as conn, pytest.raises(psycopg.errors.DependentObjectsStillExist, match="mine"):
        uninstall(conn)


def test_a_migration_tool_cannot_drop_the_history(shop):
    prepare(shop, "CREATE SCHEMA undodb_old")
    for drop in ('SCHEMA IF EXISTS "undodb"', "SCHEMA public, undodb", "TABLE undodb.changes"):
        with pytest.raises(errors.Refused, match="undodb uninstall"):
            run(shop, f"DROP {drop} CASCADE")
    run(shop, "DROP SCHEMA undodb_old CASCADE; DROP TABLE logs")
    assert_undoes(shop)


def test_the_script_loads_in_any_server_encoding():
    assert install_script().isascii()
