"""What the gate adds, as a client of the proxy sees it: handles, holds and refusals."""

import re
import threading

import psycopg
import pytest

import undodb
from tests.proxy.conftest import HELD
from tests.support.cli_harness import wait_until
from tests.support.harness import connect, rows, run, snapshot, value
from tests.support.protocol import SYNC, Wire, bind, execute, message, parse, query, sqlstates

pytestmark = pytest.mark.any_postgres

RENAME = "UPDATE products SET name = 'Mug' WHERE id = %s"
CURRENT = "SELECT undodb.current_handle()"


def noting(conn):
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    return notices


def pending(dsn):
    return [each for (each,) in rows(dsn, "SELECT id FROM undodb.requests WHERE status = 'pending'")]


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_writes_handle_comes_as_a_notice_and_from_sql(url, dsn, autocommit):
    before = snapshot(dsn)
    with psycopg.connect(url, autocommit=autocommit) as conn:
        notices = noting(conn)
        conn.execute(RENAME, [1])
        [(handle,)] = conn.execute(CURRENT)
        conn.commit()
        assert notices == [f"undodb handle {handle}: 1 row. To take it back: SELECT undodb.undo('{handle}')"]
        assert rows(dsn, "SELECT handle, actor FROM undodb.history") == [(handle, "bot")]
        conn.execute(RENAME, [99])
        assert conn.execute(CURRENT).fetchone() == (None,)
        conn.execute("SELECT undodb.undo(%s)", [handle])
    assert snapshot(dsn) == before


@pytest.mark.parametrize("autocommit", [True, False])
def test_an_undo_of_the_current_handle_takes_back_the_last_write(url, dsn, autocommit):
    undo_last = "SELECT undo(undodb.current_handle()) ->> 'status'"
    before = snapshot(dsn)
    with psycopg.connect(url, autocommit=autocommit) as conn:
        with pytest.raises(psycopg.Error, match="handle NULL"):
            conn.execute(undo_last)
        conn.rollback()
        conn.execute(RENAME, [1])
        assert conn.execute(undo_last).fetchone() == ("undone",)
    assert snapshot(dsn) == before


def test_a_dry_run_shows_the_client_nothing(url):
    with connect(url) as conn:
        notices = noting(conn)
        assert conn.execute("DELETE FROM products RETURNING loud(id)").fetchall() == [(1,), (2,), (3,)]
    assert notices[1:] == ["at 1", "at 2", "at 3"]


def test_a_held_statement_fails_its_transaction_and_runs_once_approved(url, dsn):
    before = snapshot(dsn)
    with psycopg.connect(url) as conn:
        conn.execute(RENAME, [1])
        with pytest.raises(undodb.ApprovalRequired) as held:
            conn.execute("DELETE FROM loose WHERE id = %b", [1])
        conn.commit()
        [request] = re.findall(r"undodb approve ([\w-]+)", str(held.value))
        assert snapshot(dsn) == before
        assert rows(dsn, "SELECT id, parameters FROM undodb.requests") == [(request, [["1"]])]
        with pytest.raises(undodb.Refused):
            conn.execute("SELECT undodb.approve(%s::text)", [request])
        conn.rollback()
        run(dsn, "SELECT undodb.approve(%s::text)", [request])
        assert conn.execute("DELETE FROM loose WHERE id = %b", [1]).rowcount == 1
    assert value(dsn, "SELECT tier FROM undodb.history") == "irreversible"


def test_a_write_that_is_held_only_once_it_has_run(url, dsn):
    before = snapshot(dsn)
    with Wire(url) as wire:
        replies = wire.ask(query("INSERT INTO loose VALUES (2) RETURNING loud(id)"))
    assert ([kind for kind, _ in replies], sqlstates(replies), snapshot(dsn)) == (
        ["E", "Z"],
        ["UD004"],
        before,
    )


@pytest.mark.parametrize("begin", ["", "BEGIN"])
def test_a_statement_waits_for_the_answer(serve, dsn, begin):
    with Wire(serve(dsn, wait=600)) as wire:
        for text, answer, errors in [(f"{HELD} WHERE true", "deny", ["UD006"]), (HELD, "approve", [])]:
            wire.ask(query(begin))
            [(_, notice)] = wire.ask(query(text), until="N")
            [request] = pending(dsn)
            assert f"undodb approve {request}" in notice["M"]
            run(dsn, f"SELECT undodb.{answer}(%s::text)", [request])
            assert sqlstates(wire.replies("Z")) == errors
            wire.ask(query("COMMIT"))
    assert value(dsn, "SELECT count(*) FROM loose") == 0


def test_a_wait_ends_with_its_time_a_cancel_or_its_client(serve, dsn):
    with Wire(serve(dsn, wait=0.1)) as wire:
        assert sqlstates(wire.ask(query(HELD))) == ["UD004"]
    with Wire(serve(dsn, wait=600)) as wire:
        wire.ask(query(HELD), until="N")
        wire._login.cancel_safe()
        assert sqlstates(wire.replies("Z")) == ["57014"]
        wire.ask(query(HELD), until="N")
        backend = wire._login.info.backend_pid
    wait_until(lambda: not value(dsn, "SELECT count(*) FROM pg_stat_activity WHERE pid = %s", [backend]))
    assert (len(pending(dsn)), value(dsn, "SELECT count(*) FROM loose")) == (1, 1)


def test_no_message_gets_round_the_gate(url, dsn):
    run(
        dsn,
        """CREATE FUNCTION wipe(int) RETURNS boolean LANGUAGE sql AS 'DELETE FROM loose RETURNING true';
           CREATE DOMAIN wiping AS int CHECK (wipe(VALUE))""",
    )
    before = snapshot(dsn)
    call = value(dsn, "SELECT 'wipe'::regproc::oid").to_bytes(4) + b"\0\0\0\1\0\0\0\0011\0\0"
    with Wire(url) as wire:
        assert sqlstates(wire.ask(message("F", call))) == ["UD005"]
        assert sqlstates(wire.ask(parse("SELECT '{1}'::wiping[]", "parsed"), SYNC)) == ["25006"]
        assert sqlstates(wire.ask(parse(f"SELECT 1; {HELD}"), bind(), execute(), SYNC)) == ["42601"]
        wire.ask(parse("SELECT set_config($1, 'replica', false)", "set"), parse("SELECT 1", "swapped"), SYNC)
        replica = bind(b"session_replication_role", statement="set")
        assert sqlstates(wire.ask(replica, execute(), SYNC)) == ["UD005"]
        wire.ask(query(f"PREPARE swapped AS {HELD}"))
        assert ("D", b"\0\1\0\0\0\0011") in wire.ask(bind(statement="swapped"), execute(), SYNC)
    assert snapshot(dsn) == before


def test_several_proxies_and_many_clients_share_a_database(serve, dsn):
    def work(url, first):
        with connect(url) as conn:
            for key in range(first, first + 10):
                conn.execute("INSERT INTO products VALUES (%s, 'New')", [key])

    urls = [serve(dsn, actor="one"), serve(dsn, actor="two")]
    threads = [threading.Thread(target=work, args=[urls[n % 2], 100 * n]) for n in range(1, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    counts = rows(dsn, "SELECT actor, count(*) FROM undodb.history GROUP BY 1 ORDER BY 1")
    assert counts == [("one", 30), ("two", 30)]
