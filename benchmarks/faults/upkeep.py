"""An application beside migrations, installs and undos, and the same in a control database without undodb."""

import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import psycopg

from benchmarks.faults.bank import Connection
from benchmarks.faults.waiting import wait_for
from undodb import errors
from undodb.admin.install import install, switch_recorder, uninstall

Job = Callable[[Connection], object]

SCHEMA = """
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL, updated_at timestamptz);
CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.updated_at := now(); RETURN NEW; END';
CREATE TRIGGER touch BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION touch();
INSERT INTO accounts SELECT n, 0 FROM generate_series(1, 200) n;
CREATE TABLE entries (day int NOT NULL, account int NOT NULL) PARTITION BY LIST (day);
CREATE TABLE entries_0 PARTITION OF entries FOR VALUES IN (0);
"""

_OLD_DAY = "CREATE TABLE old PARTITION OF entries FOR VALUES IN (1); INSERT INTO entries VALUES (1, 1)"
# Each statement is a transaction of its own, and each migration leaves the schema as it found it.
MIGRATIONS = {
    "a partition is dropped": [_OLD_DAY, "DROP TABLE old"],
    "a partition is detached": [_OLD_DAY, "ALTER TABLE entries DETACH PARTITION old", "DROP TABLE old"],
    "a partition is attached and truncated": [
        "CREATE TABLE old (LIKE entries); INSERT INTO old VALUES (1, 1)",
        "ALTER TABLE entries ATTACH PARTITION old FOR VALUES IN (1)",
        "TRUNCATE old",
        "DROP TABLE old",
    ],
    "a partitioned table loses a column": [
        "ALTER TABLE entries ADD note text DEFAULT 'none'",
        "ALTER TABLE entries DROP note",
    ],
    "a column changes its type": [
        "ALTER TABLE accounts ADD rate numeric DEFAULT 1.5",
        "ALTER TABLE accounts ALTER rate TYPE int",
        "ALTER TABLE accounts DROP rate",
    ],
    "an index is built": ["CREATE INDEX CONCURRENTLY spare ON accounts (balance)", "DROP INDEX spare"],
    "triggers are switched off": [
        "ALTER TABLE accounts DISABLE TRIGGER ALL",
        "ALTER TABLE accounts ENABLE TRIGGER ALL",
    ],
    "a partitioned table is truncated": ["TRUNCATE entries"],
}

_LATEST_PAYMENT = """
    SELECT handle FROM undodb.history WHERE statement LIKE 'UPDATE accounts%' AND state = 'in_effect'
    ORDER BY created_at DESC LIMIT 1
"""


@dataclass
class Tally:
    done: Counter[str] = field(default_factory=Counter)
    """How often each kind of work succeeded."""
    errors: dict[tuple[str, str], str] = field(default_factory=dict)
    """For each kind of work and SQLSTATE that it met, the first message."""

    def attempt(self, kind: str, conn: Connection, job: Job) -> None:
        try:
            job(conn)
        except psycopg.Error as error:
            self.errors.setdefault((kind, str(error.sqlstate)), str(error).partition("\n")[0])
        else:
            self.done[kind] += 1


def _read(conn: Connection) -> None:
    conn.execute("SELECT count(*) FROM entries")


def _pay(chance: random.Random, conn: Connection) -> None:
    account = chance.randint(1, 200)
    with conn.transaction():
        conn.execute("UPDATE accounts SET balance = balance + 1 WHERE id = %s", [account])
        if chance.random() < 0.5:
            conn.execute("INSERT INTO entries (day, account) VALUES (0, %s)", [account])


def _migrate(statements: list[str], conn: Connection) -> None:
    for statement in statements:
        conn.execute(statement)


def _reinstall(conn: Connection) -> None:
    uninstall(conn)
    install(conn)


def _undo_a_payment(conn: Connection) -> None:
    def undo_latest() -> bool:
        # An undo may give way, or meet later work. It is the application that must not notice.
        with suppress(errors.Conflict, errors.NotUndoable, psycopg.errors.LockNotAvailable):
            for (handle,) in conn.execute(_LATEST_PAYMENT).fetchall():
                conn.execute("SELECT undodb.undo(%s::text)", [handle])
                return True
        return False

    wait_for("a payment to be undone", undo_latest)


CHORES: dict[str, Job] = {
    "undo": _undo_a_payment,
    "install again": install,
    "uninstall and install": _reinstall,
    "purge": lambda conn: conn.execute("SELECT undodb.purge()"),
}


def run(dsn: str, seed: int, rounds: int, *, with_undodb: bool, recorder: str = "sql") -> Tally:
    """Migrate for that many rounds, and with undodb until each of its chores has been done as often."""
    tally, ended, chores_ended = Tally(), threading.Event(), threading.Event()

    def choose_recorder(conn: Connection) -> None:
        switch_recorder(conn, recorder)

    def serve(kind: str, job: Job) -> None:
        with psycopg.connect(dsn, autocommit=True) as conn:
            while not ended.wait(0.005):
                tally.attempt(kind, conn, job)

    def do_chores() -> None:
        try:
            with psycopg.connect(dsn, autocommit=True) as conn:
                for kind in [
                    "undo",
                    "install again",
                    "undo",
                    "purge",
                    "uninstall and install",
                    "undo",
                ] * rounds:
                    tally.attempt(kind, conn, CHORES[kind])
                    if kind == "uninstall and install":
                        tally.attempt("choose the recorder", conn, choose_recorder)
        finally:
            chores_ended.set()

    with psycopg.connect(dsn, autocommit=True) as conn, ThreadPoolExecutor(4) as pool:
        conn.execute(SCHEMA)
        workers = [pool.submit(serve, "read", _read)]
        workers += [pool.submit(serve, "payment", partial(_pay, random.Random(seed + n))) for n in range(2)]
        try:
            if with_undodb:
                install(conn)
                choose_recorder(conn)
                workers.append(pool.submit(do_chores))
            order = random.Random(seed)
            while rounds > 0 or (with_undodb and not chores_ended.is_set()):
                for kind in order.sample(sorted(MIGRATIONS), len(MIGRATIONS)):
                    tally.attempt(kind, conn, partial(_migrate, MIGRATIONS[kind]))
                    ended.wait(0.05)
                rounds -= 1
        finally:
            ended.set()
        for worker in workers:
            worker.result()
    return tally


def new_errors(control: Tally, beside_undodb: Tally) -> Iterator[str]:
    for (kind, state), message in beside_undodb.errors.items():
        if (kind, state) not in control.errors:
            yield f"{kind}: {state}, {message}"
    for kind in [*control.done, *CHORES]:
        if not beside_undodb.done[kind]:
            yield f"{kind}: never succeeded"
