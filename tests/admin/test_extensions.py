"""Beside the real pg_repack, pg_partman, pg_cron, PostGIS and pgvector, each on a Postgres that has it."""

import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import undodb
from tests.support.cli_harness import wait_until
from tests.support.harness import act, connect, lacks, prepare, rows, run, snapshot, undo, value
from undodb.admin.binaries import VERSIONS, ServerError, find_binaries
from undodb.admin.server import HOST, SUPERUSER, Server

pytestmark = pytest.mark.any_postgres


def binaries_with(extension):
    for version in VERSIONS:
        with suppress(ServerError, OSError):
            folder = find_binaries(version)
            shared = subprocess.check_output([folder / "pg_config", "--sharedir"], text=True).strip()
            if Path(shared, f"extension/{extension}.control").exists():
                return folder
    return lacks(f"No Postgres here has the extension {extension}.")


@pytest.fixture(scope="module")
def server_with():
    servers = {}
    with ExitStack() as stack:

        def start(extension, **settings):
            key = (binaries_with(extension), *settings)
            if key not in servers:
                servers[key] = stack.enter_context(Server(key[0], {"fsync": "off", **settings}, trust=True))
            return servers[key]

        yield start


def database(server, name, setup):
    run(server.dsn(), f"CREATE DATABASE {name}")
    return prepare(server.dsn(name), setup)


def unprotected(dsn):
    return [entry["table"] for entry in value(dsn, "SELECT undodb.status()")["unprotected"]]


def assert_undoes(dsn, script):
    before = snapshot(dsn)
    handle = act(dsn, script)
    assert snapshot(dsn) != before
    assert undo(dsn, handle)["status"] == "undone"
    assert snapshot(dsn) == before


def test_pg_repack_is_not_recorded_or_blocked_and_misses_no_undo(server_with):
    server = server_with("pg_repack")
    dsn = database(
        server,
        "repacked",
        """CREATE EXTENSION pg_repack;
           CREATE FUNCTION gate(id int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
             PERFORM pg_advisory_xact_lock_shared(1) WHERE current_setting('application_name') = 'pg_repack';
             RETURN id; END $$;
           CREATE TABLE items (id int PRIMARY KEY, gone int, n int); ALTER TABLE items DROP gone;
           INSERT INTO items SELECT n, 0 FROM generate_series(1, 100) n;
           CREATE INDEX ON items (public.gate(id))""",
    )
    run(dsn, "SELECT undodb.set_policy('guard_drops', 'on')")
    before = snapshot(dsn)
    early, late = (
        act(dsn, "UPDATE items SET n = 1 WHERE id <= 50"),
        act(dsn, "DELETE FROM items WHERE id > 90"),
    )
    command = [server.binaries / "pg_repack", "-h", HOST, "-p", str(server.port), "-U", SUPERUSER]
    with connect(dsn) as gatekeeper:
        gatekeeper.execute("SELECT pg_advisory_lock(1)")  # Holds it while it indexes its copy.
        repack = subprocess.Popen([*command, "-t", "items", "repacked"], stderr=subprocess.PIPE, text=True)
        wait_until(
            lambda: value(dsn, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
        )
        assert unprotected(dsn) == []
        undo(dsn, early)
        with undodb.connect(dsn, autocommit=True) as agent:
            during = agent.execute("UPDATE items SET n = 2 WHERE id = 1").action.handle
    _, messages = repack.communicate(timeout=120)
    assert (repack.returncode, "ERROR" in messages, "WARNING" in messages) == (0, False, False), messages
    assert value(dsn, "SELECT count(*) FROM undodb.history") == 4
    assert value(dsn, "SELECT count(*) FROM pg_tables WHERE schemaname = 'repack'") == 0
    undo(dsn, during)
    undo(dsn, late)
    assert snapshot(dsn) == before


def test_pg_repack_can_rebuild_the_history(server_with):
    server = server_with("pg_repack")
    dsn = database(server, "log_repacked", "CREATE EXTENSION pg_repack; CREATE TABLE items (id int)")
    handle = act(dsn, "INSERT INTO items VALUES (1)")
    command = [server.binaries / "pg_repack", "-h", HOST, "-p", str(server.port), "-U", SUPERUSER]
    for options in ([], ["--only-indexes"]):
        tables = ["-t", "undodb.actions", "-t", "undodb.changes", "log_repacked"]
        done = subprocess.run(
            [*command, *options, *tables], capture_output=True, text=True, timeout=60, check=True
        )
        assert "ERROR" not in done.stderr
    assert undo(dsn, handle)["status"] == "undone"


def test_pg_partman_makes_and_drops_partitions(server_with):
    dsn = database(
        server_with("pg_partman"),
        "partitioned",
        """CREATE SCHEMA partman; CREATE EXTENSION pg_partman SCHEMA partman;
           CREATE TABLE events (id bigint NOT NULL) PARTITION BY RANGE (id)""",
    )
    kind = (
        "p_type => 'native', "
        if value(dsn, "SELECT extversion < '5' FROM pg_extension WHERE extname = 'pg_partman'")
        else ""
    )
    run(dsn, f"SELECT partman.create_parent('public.events', 'id', {kind}p_interval => '10', p_premake => 2)")
    run(dsn, "INSERT INTO events VALUES (1), (15), (25)")
    run(dsn, "UPDATE partman.part_config SET retention = '10', retention_keep_table = false")
    run(dsn, "CALL partman.run_maintenance_proc()")
    assert rows(dsn, "TABLE events ORDER BY 1") == [(15,), (25,)]
    assert all(name.startswith("partman.") for name in unprotected(dsn))
    assert_undoes(dsn, "INSERT INTO events_p40 VALUES (45); DELETE FROM events WHERE id = 15")


def test_a_pg_cron_job_is_recorded_and_can_purge(server_with):
    # With background workers it connects to nothing.
    settings = {"shared_preload_libraries": "pg_cron", "cron.use_background_workers": "on"}
    server = server_with("pg_cron", **settings)
    dsn = prepare(server.dsn(), "CREATE EXTENSION pg_cron; CREATE TABLE ticks (n int)")
    run(
        dsn,
        "SELECT cron.schedule('@reboot', job) FROM unnest(%s::text[]) job",
        [["INSERT INTO ticks VALUES (1)", "SELECT undodb.purge()"]],
    )
    server.kill()
    server.start()
    outcomes = "SELECT status, return_message FROM cron.job_run_details WHERE end_time IS NOT NULL"
    wait_until(lambda: len(rows(dsn, outcomes)) == 2)
    assert [status for status, _ in rows(dsn, outcomes)] == ["succeeded"] * 2, rows(dsn, outcomes)
    undo(dsn, value(dsn, "SELECT handle FROM undodb.history"))
    assert rows(dsn, "TABLE ticks") == []


def test_postgis_values_come_back_exactly(server_with):
    dsn = database(
        server_with("postgis"),
        "mapped",
        """CREATE EXTENSION postgis;
           CREATE TABLE parks (id int PRIMARY KEY, visits int, shape geometry(Polygon, 4326), gate geography);
           CREATE INDEX ON parks USING gist (shape);
           INSERT INTO parks SELECT n, 0, ST_Buffer(spot, 0.1, 200), spot
           FROM generate_series(1, 3) n, ST_SetSRID(ST_MakePoint(n / 3.0, pi()), 4326) spot""",
    )
    assert unprotected(dsn) == ["public.spatial_ref_sys"]
    assert_undoes(dsn, "UPDATE parks SET visits = 1; UPDATE parks SET visits = 2")
    assert value(dsn, "SELECT count(*) FROM undodb.large_values") == 3
    assert_undoes(
        dsn, "UPDATE parks SET shape = ST_Envelope(shape), gate = NULL; DELETE FROM parks WHERE id = 1"
    )


def test_an_unchanged_embedding_is_stored_once(server_with):
    dsn = database(
        server_with("vector"),
        "embedded",
        """CREATE EXTENSION vector;
           CREATE TABLE chunks (id int PRIMARY KEY, hits int, embedding vector(1536));
           INSERT INTO chunks SELECT id, 0, array_agg(sin(id * n))
           FROM generate_series(1, 3) id, generate_series(1, 1536) n GROUP BY id""",
    )
    for _ in range(3):
        assert_undoes(dsn, "UPDATE chunks SET hits = hits + 1")
    assert value(dsn, "SELECT count(*) FROM undodb.large_values") == 3
    assert_undoes(dsn, "UPDATE chunks SET embedding = embedding + embedding WHERE id = 1; TRUNCATE chunks")
