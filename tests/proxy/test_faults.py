"""Broken messages and cut connections: the proxy never crashes, hangs or commits an unjudged write."""

import random
import select
import socket
import struct
import threading
from contextlib import suppress

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.proxy.conftest import HELD
from tests.support.cli_harness import wait_until
from tests.support.harness import connect, rows, run, snapshot, value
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
)

pytestmark = pytest.mark.any_postgres

ADD = "INSERT INTO products VALUES ($1, 'New')"
# One transaction, by every way of writing.
TRANSACTION = [
    query("BEGIN"),
    parse(ADD, "add"),
    bind(b"10", statement="add"),
    describe(),
    execute(),
    SYNC,
    query("COPY products FROM STDIN"),
    message("d", b"11\tCopied\n"),
    COPY_DONE,
    query("UPDATE products SET name = 'All'"),
    query("COMMIT"),
]
OTHERS = [
    query(HELD),
    query(f"SELECT 1; {HELD}; COMMIT"),
    query("COPY loose FROM STDIN"),
    query("ROLLBACK TO undodb_call"),
    query("RELEASE undodb_call"),
    parse(HELD),
    parse(HELD, "add"),
    parse("DELETE FROM products RETURNING id"),
    bind(),
    bind(portal="p"),
    execute("p", 1),
    describe("S"),
    close("S", "add"),
    message("f", b"\0"),
    message("F", bytes(10)),
    FLUSH,
]


def mangled(chance):
    def change(whole):
        at = chance.randrange(len(whole))
        return chance.choice(
            [
                whole[:at],
                message(chr(whole[0]), whole[5:at]),
                message(chr(whole[0]), whole[5:] + chance.randbytes(3)),
                whole[:1] + struct.pack("!I", chance.choice([0, 3, 2**26 + 5, 2**31, 2**32 - 1])) + whole[5:],
                whole[:at] + chance.randbytes(1) + whole[at + 1 :],
            ]
        )

    sent = list(TRANSACTION[chance.randrange(2) :])
    for _ in range(chance.randrange(6)):
        sent.insert(chance.randrange(len(sent)), chance.choice(OTHERS))
    for _ in range(chance.randrange(3)):
        sent.insert(chance.randrange(len(sent)), sent.pop(chance.randrange(len(sent))))
    if chance.random() < 0.6:
        at = chance.randrange(len(sent))
        sent[at] = change(sent[at])
    return b"".join(sent)


def send_and_hang_up(url, data):
    """The proxy must then end the session, or reading its replies times out."""
    with Wire(url) as wire, suppress(ConnectionError):
        wire.send(data)
        wire.socket.shutdown(socket.SHUT_WR)
        return wire.replies()
    return []


def take_back_all(admin):
    """Whatever was committed must be a judged action of the gate, or the rows will not come back."""
    assert (
        admin.execute("SELECT FROM undodb.actions WHERE is_provisional OR NOT (via_gate OR is_undo)").rowcount
        == 0
    )
    newest_first = (
        "SELECT handle FROM undodb.history WHERE actor = 'bot' AND undone_by IS NULL ORDER BY created_at DESC"
    )
    handles = admin.execute(newest_first).fetchall()
    for handle in handles:
        admin.execute("SELECT undodb.undo(%s::text)", handle)
    return len(handles)


def wait_for_sessions_to_end(dsn):
    others = "SELECT count(client_port) FROM pg_stat_activity WHERE datname = current_database()"
    wait_until(lambda: value(dsn, others) == 1)


def test_truncated_oversized_and_misordered_messages(url, dsn):
    before, seen, commits = snapshot(dsn), set(), 0
    with connect(dsn) as admin:
        for seed in range(120):
            seen.update(sqlstates(send_and_hang_up(url, mangled(random.Random(seed)))))
            commits += take_back_all(admin)
    assert snapshot(dsn) == before
    assert {"08P01", "54000", "UD004", "UD005"} <= seen
    assert "XX000" not in seen
    assert commits > 10
    wait_for_sessions_to_end(dsn)


def test_a_broken_login(url):
    address = conninfo_to_dict(url)
    greeting = message("", struct.pack("!I", 3 << 16) + b"user\0postgres\0\0")
    first = message("p", b"SCRAM-SHA-256\0\0\0\0\x0bn,,n=,r=abc")
    login = greeting + first + message("p", b"c=biws,r=abc,p=AAAA") + query(HELD)
    chance = random.Random(0)
    for at in range(len(login)):
        for data in (login[:at], login[:at] + chance.randbytes(1) + login[at + 1 :]):
            with socket.create_connection((address["host"], int(address["port"])), 60) as sock:
                sock.sendall(data)
                sock.shutdown(socket.SHUT_WR)
                assert message("R", bytes(4)) not in sock.makefile("rb").read()


def test_a_client_that_is_cut_off_at_any_step(url, dsn):
    before, whole, end = snapshot(dsn), b"".join(TRANSACTION), 0
    for each in TRANSACTION:
        for cut in (end, end + len(each) - 1):
            send_and_hang_up(url, whole[:cut])
        end += len(each)
    assert (snapshot(dsn), rows(dsn, "TABLE undodb.history")) == (before, [])
    assert sqlstates(send_and_hang_up(url, whole)) == []
    assert value(dsn, "SELECT count(*) FROM products WHERE name = 'All'") == 5


class Cutter:
    """Stands between the proxy and the server, and cuts a connection once `left` more pieces have passed."""

    def __init__(self, server_port):
        self.left = None
        self._server_port = server_port
        self.listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self.listener.accept()[0]], daemon=True).start()

    def _relay(self, near):
        with near, socket.create_connection(("127.0.0.1", self._server_port)) as far, suppress(OSError):
            while data := (source := select.select([near, far], [], [])[0][0]).recv(65536):
                target = far if source is near else near
                if self.left == 0:
                    self.left = None
                    target.sendall(data[: len(data) // 2])
                    return
                self.left = self.left and self.left - 1
                target.sendall(data)


def test_a_server_that_is_cut_off_at_any_step(serve, server, dsn):
    cutter, before = Cutter(server.port), snapshot(dsn)
    with cutter.listener, connect(dsn) as admin:
        url = serve(make_conninfo(dsn, host="127.0.0.1", port=cutter.listener.getsockname()[1]))
        for step in range(1000):
            with Wire(url) as wire:
                cutter.left = step
                wire.send(*TRANSACTION, query("SELECT 1 / 0"))
                [error] = sqlstates(wire.replies("E"))
                was_cut, cutter.left = cutter.left is None, None
            # A lock on every row waits for the transaction to end, one way or the other.
            run(dsn, "BEGIN; LOCK products; COMMIT")
            assert take_back_all(admin) in (0, 3)
            assert snapshot(dsn) == before
            if not was_cut:
                break
            assert error in ("08006", "08P01", "22012")
        cutter.listener.shutdown(socket.SHUT_RDWR)
    assert (step > 20, error) == (True, "22012")
