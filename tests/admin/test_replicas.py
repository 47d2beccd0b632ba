"""What docs/operating.md says of standbys and logical replication."""

from contextlib import contextmanager

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import undodb
from tests.support.cli_harness import wait_until
from tests.support.harness import act, prepare, rows, run, undo, value
from undodb.admin.server import Server

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int)"


def test_a_standby_shows_the_history_and_takes_no_undo(server, agent):
    with Server(server.binaries, {"fsync": "off"}, trust=True) as primary:
        handle = act(prepare(primary.dsn(), TABLE), "INSERT INTO t VALUES (1, 1)")
        with Server(server.binaries, {"fsync": "off"}, trust=True, standby_of=primary) as standby:
            dsn = standby.dsn()
            assert rows(dsn, "SELECT handle, rows FROM undodb.history") == [(handle, 1)]
            assert value(dsn, "SELECT after FROM undodb.diff(%s)", [handle]) == {"id": 1, "n": 1}
            assert value(dsn, "SELECT undodb.status() -> 'tracked'") == ["public.t"]
            conn = agent(dsn)
            assert conn.execute("SELECT n FROM t").fetchall() == [(1,)]
            for write in (lambda: conn.execute("DELETE FROM t"), lambda: undo(dsn, handle)):
                with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
                    write()


@contextmanager
def subscription(source, target):
    run(source, "CREATE PUBLICATION p FOR TABLE t")
    slot = conninfo_to_dict(source)["dbname"]
    run(source, "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
    options = f"create_slot = false, copy_data = false, slot_name = {slot}"
    run(target, f"CREATE SUBSCRIPTION s CONNECTION '{source}' PUBLICATION p WITH ({options})")
    try:
        yield
    finally:
        run(target, "DROP SUBSCRIPTION s")


def test_a_subscriber_follows_an_undo_and_records_no_replicated_row(server, installed):
    source, target = installed(TABLE), installed(TABLE)
    with subscription(source, target):
        [(subscribing, statement)] = rows(target, "SELECT handle, statement FROM undodb.history")
        assert statement.startswith("CREATE SUBSCRIPTION s CONNECTION ? ")
        handle = act(source, "INSERT INTO t VALUES (1, 1)")
        wait_until(lambda: rows(target, "TABLE t") == [(1, 1)])
        with pytest.raises(undodb.UnknownHandle):
            undo(target, handle)
        undo(source, handle)
        wait_until(lambda: rows(target, "TABLE t") == [])
        assert rows(target, "SELECT handle FROM undodb.history") == [(subscribing,)]


def test_what_a_trigger_writes_on_a_subscriber_is_recorded(installed):
    copying = """; CREATE TABLE copies (LIKE t);
        CREATE FUNCTION copy() RETURNS trigger LANGUAGE plpgsql AS $$
          BEGIN INSERT INTO public.copies SELECT NEW.*; RETURN NULL; END $$;
        CREATE TRIGGER copy AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION copy();
        ALTER TABLE t ENABLE ALWAYS TRIGGER copy"""
    source, target = installed(TABLE), installed(TABLE + copying)
    with subscription(source, target):
        run(source, "INSERT INTO t VALUES (1, 1)")
        wait_until(lambda: rows(target, "TABLE copies") == [(1, 1)])
        undo(target, value(target, "SELECT handle FROM undodb.history WHERE rows > 0"))
        assert (rows(target, "TABLE t"), rows(target, "TABLE copies")) == ([(1, 1)], [])
