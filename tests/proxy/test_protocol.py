"""The proxy answers as Postgres does: the same messages go to both, and the replies are compared."""

import re
import threading

import psycopg
import pytest

from tests.proxy.conftest import SHOP
from tests.support.cli_harness import wait_until
from tests.support.harness import connect, run, snapshot, value
from tests.support.protocol import (
    COPY_DONE,
    FLUSH,
    SYNC,
    Wire,
    bind,
    close,
    describe,
    execute,
    message,
    parse,
    query,
    sqlstates,
    step,
)
from undodb.drivers.proxy import output

ADD = "INSERT INTO products VALUES ($1, 'New')"
ALL = "SELECT * FROM products ORDER BY id"
COPY = "COPY products FROM STDIN"
BEGIN, COMMIT = query("BEGIN"), query("COMMIT")


def data(text):
    return message("d", text.encode())


# Each item is sent whole, and answered up to ReadyForQuery or to the type that is given with it.
CONVERSATIONS = {
    "simple queries": [
        query(text) for text in (ALL, "", " ; -- no", "SELECT", "SHOW DateStyle", "VACUUM orders")
    ],
    "a write with rows": [query("UPDATE products SET name = name || '!' RETURNING *, loud(id)")],
    "a script": [
        query(f"SELECT 1; DELETE FROM products WHERE id = 3; {ALL}"),
        query("SET a.b = 1; SHOW a.b"),
    ],
    "a script that fails": [query("DELETE FROM products; SELECT loud(1); SELECT 'é', nothing"), query(ALL)],
    "bad syntax": [
        query("DELETE FROM products; SELEC 1"),
        parse("SELEC") + SYNC,
        message("Q", b"SELECT '\xff'\0"),
    ],
    "rows before an error": [query("SELECT 6 / (3 - g) FROM generate_series(1, 5) g")],
    "an aborted transaction": [
        BEGIN,
        step(ADD, b"4") + SYNC,
        query("SELEC"),
        query(ALL),
        parse(ALL, "later") + SYNC,
        COMMIT,
    ],
    "savepoints": [
        query("BEGIN; INSERT INTO products VALUES (5, 'Kept'); SAVEPOINT here"),
        step(ADD, b"5") + SYNC,
        step("ROLLBACK TO here") + step(ADD, b"6") + step("COMMIT") + SYNC,
    ],
    "a pipeline is one transaction": [step(ADD, b"7") + step(ADD, b"8") + SYNC, step(ALL) + SYNC],
    "a pipeline that fails": [step(ADD, b"9") + step(ADD, b"9") + step(ADD, b"10") + SYNC, query(ALL)],
    "a pipeline that fails at its commit": [step("INSERT INTO orders VALUES (99)") + step(ALL) + SYNC],
    "a pipeline that becomes a block": [step(ADD, b"11") + step("BEGIN") + SYNC, query("ROLLBACK")],
    "a savepoint in no block": [step(ADD, b"12") + step("SAVEPOINT s") + SYNC],
    "flush": [(step(ADD, b"13") + FLUSH, "C"), (step(ALL) + FLUSH, "C"), SYNC],
    "named statements": [
        parse("SELECT $1::int + id, name FROM products WHERE id < $2 ORDER BY 1", "s")
        + describe("S", "s")
        + SYNC,
        *[bind(b"\0\0\0\1", b"3", statement="s", formats=(1, 0), results=(1, 0)) + execute() + SYNC] * 2,
        bind(None, b"2", statement="s", results=(1,)) + describe() + SYNC,
        parse("SELECT 1", "s") + SYNC,
        close("S", "s") + close("S", "never") + bind(statement="s") + SYNC,
        parse("SELECT * FROM nowhere", "t") + SYNC,
        parse("SELECT 1; SELECT 2", "t") + SYNC,
    ],
    "deallocation": [
        parse(ALL, "a") + parse(ALL, "B") + parse(ALL, "c") + SYNC,
        *(
            query(text)
            for text in ("DEALLOCATE a", 'DEALLOCATE PREPARE "B"', "DEALLOCATE a", ALL, "DISCARD ALL", ALL)
        ),
        bind(statement="c") + execute() + SYNC,
    ],
    "portals read a few rows at a time": [
        BEGIN,
        parse("SELECT generate_series(1, 1000000000)") + bind(portal="endless") + SYNC,
        parse(ALL) + bind(portal="p") + describe("P", "p") + execute("p", 2) + SYNC,
        execute("endless", 2) + execute("p", 100) + execute("endless", 1) + describe("P", "p") + SYNC,
        close("P", "endless") + execute("endless") + SYNC,
        COMMIT,
        execute("p") + SYNC,
    ],
    "a write's portal runs once": [
        BEGIN,
        parse("UPDATE products SET name = name || '?' WHERE id < 3 RETURNING id")
        + bind()
        + execute(rows=1)
        + SYNC,
        execute(rows=1) + SYNC,
        COMMIT,
        parse(ADD) + bind(b"14") + execute() + execute() + SYNC,
    ],
    "cursors": [
        BEGIN,
        query(f"DECLARE c CURSOR FOR {ALL}"),
        describe("P", "c") + SYNC,
        query("FETCH 2 c"),
        close("P", "c") + SYNC,
        query("FETCH c"),
        COMMIT,
    ],
    "copy in": [
        (query(COPY), "G"),
        data("20\tSpo") + data("") + FLUSH + data("on\n21\tFork\n") + COPY_DONE,
        (step(COPY) + SYNC, "G"),
        data("22\tKnife\n") + COPY_DONE + SYNC,
        (query(f"DELETE FROM products WHERE id = 20; {COPY}; SELECT 1"), "G"),
        data("20\tLadle\n") + COPY_DONE,
    ],
    "copy in that fails": [
        (query(COPY), "G"),
        data("23\tLost\n") + message("f", b"no more\0"),
        (query(COPY), "G"),
        data("x\n") + data("24\tLost\n") + COPY_DONE,
        query("COPY nowhere FROM STDIN"),
    ],
    "copy out": [
        query(f"COPY ({ALL}) TO STDOUT (FORMAT binary)"),
        step("COPY (DELETE FROM products WHERE id = 21 RETURNING *) TO STDOUT") + SYNC,
    ],
    "large values": [
        query("SELECT repeat('x', 300000) FROM generate_series(1, 5)"),
        step("UPDATE products SET name = name RETURNING length($1), repeat(id::text, 400000)", b"y" * 900000)
        + SYNC,
    ],
    "another encoding": [
        parse("SELECT $1::text", "e") + SYNC,
        query("SET client_encoding = LATIN1"),
        message("Q", b"INSERT INTO products VALUES (30, '\xe9') RETURNING name\0"),
        bind(b"\xe9", statement="e") + execute() + SYNC,
        query("RESET client_encoding"),
    ],
}


def comparable(replies):
    """Without the notices of handles, and without what tells two databases or two programs apart."""
    for kind, body in sorted(replies, key=lambda reply: reply[0] in "NS"):  # These may come at any time.
        if kind == "T":
            yield kind, re.findall(rb"([^\0]*)\0.{4}(.{14})", body[2:], re.DOTALL)  # all but the table's oid
        elif kind == "E":
            yield kind, body["C"], body.get("P")
        elif kind == "N":
            yield from [] if body["M"].startswith("undodb handle") else [(kind, body["M"])]
        else:
            yield kind, body


def test_the_replies_are_those_of_postgres(url, dsn, empty_dsn):
    run(empty_dsn, SHOP)
    with Wire(url) as proxied, Wire(empty_dsn) as direct:
        for name, conversation in CONVERSATIONS.items():
            for item in conversation:
                sent, until = item if isinstance(item, tuple) else (item, "Z")
                expected, got = (list(comparable(each.ask(sent, until=until))) for each in (direct, proxied))
                assert got == expected, f"{name}: {sent[:200]}"
            assert snapshot(dsn) == snapshot(empty_dsn), name


def test_a_long_pipeline_does_not_deadlock(url):
    script = ";".join([f"SELECT repeat('x', 5000) /* {'y' * 5000} */"] * 1500)
    with Wire(url) as wire:
        assert sum(kind == "D" for kind, _ in wire.ask(query(script))) == 1500


def test_a_plain_read_is_passed_on_before_it_has_ended(url, dsn):
    text = (
        "SELECT repeat('x', 1000), CASE WHEN g = 1000 THEN pg_sleep(600) END FROM generate_series(1, 1000) g"
    )
    with Wire(url) as wire:
        assert [kind for kind, _ in wire.ask(query(text), until="D")] == ["T", "D"]
        wire._login.cancel_safe()
        assert sqlstates(wire.replies("Z")) == ["57014"]


def test_a_held_result_has_a_bound(url, dsn, monkeypatch):
    monkeypatch.setattr(output, "MOST_HELD_BYTES", 2_000_000)
    before = snapshot(dsn)
    with Wire(url) as wire:
        wire.ask(BEGIN)
        replies = wire.ask(query("DELETE FROM products RETURNING repeat(name, 1000000)"), until=None)
    assert (sqlstates(replies), len(replies), snapshot(dsn)) == (["54000"], 1, before)


def test_a_cancelled_write_changes_nothing(url, dsn):
    before = snapshot(dsn)
    sleeping = (
        "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"
    )
    with connect(url) as conn:
        canceller = threading.Thread(
            target=lambda: (wait_until(lambda: value(dsn, sleeping)), conn.cancel_safe())
        )
        canceller.start()
        with pytest.raises(psycopg.errors.QueryCanceled):
            conn.execute("DELETE FROM products; SELECT pg_sleep(600)")
        canceller.join()
        assert conn.execute("SELECT count(*) FROM products").fetchone() == (3,)
    assert snapshot(dsn) == before


def test_notifications_and_the_servers_farewell_reach_an_idle_client(url, dsn):
    with connect(url) as conn:
        conn.execute("LISTEN news")
        run(dsn, "NOTIFY news, 'hello'")
        assert [each.payload for each in conn.notifies(timeout=60, stop_after=1)] == ["hello"]
    with Wire(url) as wire:
        run(dsn, "SELECT pg_terminate_backend(%s)", [wire._login.info.backend_pid])
        assert sqlstates(wire.replies()) == ["57P01"]


def test_copy_freeze_works_as_a_plain_copy(url, dsn):
    with psycopg.connect(url) as conn:
        for options in ("WITH (FREEZE on)", "(FORMAT text, freeze)", "FREEZE"):
            conn.execute("TRUNCATE orders")
            with conn.cursor().copy(f"COPY orders FROM STDIN {options}") as copy:
                copy.write_row([1])
            conn.commit()
    assert value(dsn, "SELECT count(*) FROM orders") == 1
