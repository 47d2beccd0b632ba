"""A small database with history of every kind.

Before a release with a new format, run `python -m tests.released.history` to add that format's dump.
Later releases read the old dumps with the schema, roles, tools and task here, so only add to those.
"""

import gzip
import json
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import undodb
from tests.support.clients import dump
from tests.support.harness import act, as_role, connect, prepare, rows, run, snapshot, undo, value
from undodb.admin.binaries import find_binaries
from undodb.admin.scripts import format_version
from undodb.admin.server import Server

FOLDER = Path(__file__).parent
ROLES = ("released_agent", "released_operator", "released_app")
VIEWS = {"history": "handle", "requests": "id", "tasks": "handle", "effects": "handle"}
KEYED = "UPDATE customers SET credit = credit + %s WHERE id = 2"

_SCHEMA = """
    CREATE TYPE mood AS ENUM ('glad', 'sad');
    CREATE TABLE customers (id int PRIMARY KEY, email text, mood mood, credit numeric, seen timestamptz);
    CREATE TABLE orders (id serial PRIMARY KEY,
                         customer int REFERENCES customers ON DELETE CASCADE, items jsonb);
    CREATE TABLE tags (name text, weights float8[], raw bytea);
    CREATE TABLE readings (day date, value int) PARTITION BY RANGE (day);
    CREATE TABLE readings_rest PARTITION OF readings DEFAULT;
    CREATE TABLE coupons (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
                          code text NOT NULL UNIQUE CHECK (code > ''));
    CREATE VIEW codes AS SELECT code FROM coupons;
    CREATE TABLE drafts (id int PRIMARY KEY, body text, score int);
    CREATE TABLE guests (id int PRIMARY KEY, name text);
    CREATE TABLE visits (path text);
    INSERT INTO customers SELECT n, n || '@example.com', 'glad', 1.50, '2030-01-02 03:04:05+06'
    FROM generate_series(1, 5) n;
    INSERT INTO orders (customer, items) VALUES (1, '{"a": null}'), (1, 'null'), (2, NULL);
    INSERT INTO tags
    VALUES ('é "x", \\', '[0:1]={-0,NaN}', '\\x00ff'), ('twin', NULL, ''), ('twin', NULL, '');
    INSERT INTO readings VALUES ('2030-01-01', 1);
    INSERT INTO coupons (code) VALUES ('TEN'), ('TWENTY');
    INSERT INTO drafts VALUES (1, 'first', 7), (2, NULL, NULL);
    CREATE TABLE debts AS SELECT -1 AS amount;
    ALTER TABLE debts ADD CHECK (amount > 0) NOT VALID;
"""
_SETTINGS = """
    SELECT undodb.set_policy(name, '100 years')
    FROM unnest('{retention,undo_window,approval_window}'::text[]) name;
    SELECT undodb.add_agent('released_agent'), undodb.add_operator('released_operator'),
           undodb.exempt('released_app'), undodb.mask('customers', 'email'),
           undodb.pause('runaway'), undodb.allow('function', 'pg_stat_reset');
"""
_WRAPPED = [
    "DELETE FROM customers WHERE id = 1",
    "TRUNCATE orders RESTART IDENTITY",
    "DELETE FROM tags",
    "DELETE FROM debts",
    "UPDATE readings SET day = day + 400",
    "UPDATE drafts SET score = 8 WHERE id = 1",
    "ALTER TABLE drafts RENAME body TO text",
    "CREATE TABLE scratch AS SELECT 1 AS n",
    "DROP TABLE coupons CASCADE",
]

log = []


@undodb.tool(
    tier="compensable",
    compensate=lambda call: log.append(("close", call.args, call.result)),
    volatile="nonce",
)
def released_ticket(title, blob=b"\xff", nonce=0):
    log.append(("open", title))
    return {"id": title}


@undodb.tool(tier="compensable", hold=timedelta())
def released_mail(to):
    log.append(("mail", to))


@undodb.tool(tier="irreversible")
def released_wire():
    raise TimeoutError


def kept_task(conn, nonce):
    with conn.task("Credit customer 3", key="kept") as task:
        returned = conn.execute(
            "UPDATE customers SET credit = 9 WHERE id = 3 RETURNING credit, mood"
        ).fetchall()
        return task.handle, returned, released_ticket("kept", nonce=nonce)


def listed(dsn):
    """All that the public views and the status show."""
    with connect(dsn, options="-c TimeZone=UTC") as conn:
        found = {
            view: conn.execute(f"SELECT json_object_agg({key}, v) FROM undodb.{view} v").fetchone()[0]
            for view, key in VIEWS.items()
        }
    status = value(dsn, "SELECT undodb.status()")
    names = ("agents", "operators", "exempt", "paused", "allowed", "masked", "tracked", "unprotected")
    return found | {"status": {"settings": {name: status[name] for name in names}}}


def _make_undoable(dsn, conn):
    """Returns the handles, oldest first."""
    handles = [act(dsn, "UPDATE customers SET mood = 'sad'; INSERT INTO orders (customer) VALUES (4)")]
    handles += [conn.execute(statement).action.handle for statement in _WRAPPED]
    handles.append(act(dsn, "ALTER TABLE drafts DROP COLUMN score", actor="migration"))
    redone = conn.execute("UPDATE customers SET seen = NULL WHERE id = 4").action.handle
    handles.append(undo(dsn, undo(dsn, redone)["handle"])["handle"])
    with undodb.connect(as_role(dsn, "released_agent")) as confined:
        confined.execute("INSERT INTO customers (id) VALUES (6)")
        handles.append(confined.execute("DELETE FROM customers WHERE id = 5").action.transaction)
    handles.append(conn.execute(KEYED, [1], idempotency_key="once").action.handle)
    handles.append(kept_task(conn, 1)[0])
    return handles


def _make_the_rest(dsn, conn):
    act(dsn, "INSERT INTO guests VALUES (1, 'gone'); DELETE FROM guests")
    run(dsn, """SELECT undodb.forget('guests', '{"id": 1}')""")
    for path, answer in (("pending", None), ("denied", False), ("used", True)):
        asking = undodb.connect(dsn, autocommit=True, on_approval=lambda _, answer=answer: answer)
        with asking, suppress(undodb.ApprovalRequired, undodb.Denied):
            asking.execute("INSERT INTO visits VALUES (%s)", [path])
    run(dsn, "DELETE FROM visits")
    conn.call(released_mail, "held@example.com")
    with conn.task("Is rolled back") as task:
        released_mail("never@example.com")
        released_ticket("closed")
        task.roll_back()
    with suppress(TimeoutError), conn.task("Needs attention"):
        released_wire()
    conn.task("Is abandoned").begin()
    conn.execute("INSERT INTO guests VALUES (2, 'abandoned')")


def _write():
    with Server(find_binaries(14), {}, trust=True) as server:
        run(server.dsn(), "CREATE DATABASE shop")
        for role in ROLES:
            run(server.dsn(), f"CREATE ROLE {role} LOGIN")
        dsn = prepare(server.dsn("shop"), _SCHEMA, exclude=("visits",))
        rows(dsn, _SETTINGS)
        start = snapshot(dsn)
        with undodb.connect(dsn, actor="bot", autocommit=True, on_approval=lambda _: True) as conn:
            handles = _make_undoable(dsn, conn)
            _make_the_rest(dsn, conn)
        stored = {"start": start, "handles": handles, "listed": listed(dsn)}
        stored["dump"] = dump(server, dsn, "--no-toast-compression")
    with (FOLDER / f"format_{format_version()}.json.gz").open("xb") as file:
        file.write(gzip.compress(json.dumps(stored).encode(), mtime=0))


if __name__ == "__main__":
    _write()
