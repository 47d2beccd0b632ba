"""What an install, an undo and large values do to a running application."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from benchmarks.lab import Connection, Lab, ask
from benchmarks.memory import sampling
from benchmarks.report import Figure, Row
from undodb.admin.install import install, uninstall

_TOUCHED = """
    CREATE TABLE products (id int PRIMARY KEY, price int, updated_at timestamptz);
    CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN NEW.updated_at := now(); RETURN NEW; END';
    CREATE TRIGGER touch BEFORE UPDATE ON products FOR EACH ROW EXECUTE FUNCTION touch();
    INSERT INTO products SELECT n, 10 FROM generate_series(1, 3) n;
"""
_DOCUMENT = """
    CREATE TABLE documents (id int PRIMARY KEY, hits int, body jsonb);
    INSERT INTO documents SELECT 1, 0, jsonb_object_agg(n, md5(n::text)) FROM generate_series(1, 4600) n;
"""
_HANDLE = "SELECT undodb.current_handle()"


@contextmanager
def _writing(conn: Connection, statements: list[str]) -> Iterator[list[float]]:
    """Send these in turn while the block runs. Yields a list that fills with each one's milliseconds."""
    times: list[float] = []
    done = threading.Event()

    def write() -> None:
        while not done.wait(0.002):
            start = time.perf_counter()
            conn.execute(statements[len(times) % len(statements)], prepare=False)
            times.append((time.perf_counter() - start) * 1000)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(write)
        try:
            yield times
        finally:
            done.set()
        writer.result()


def _act(conn: Connection, statement: str) -> str:
    with conn.transaction():
        conn.execute(statement)
        return str(ask(conn, _HANDLE))


def _owners_database(lab: Lab) -> str:
    dsn = lab.database()
    name = str(conninfo_to_dict(dsn)["dbname"])
    script = "DROP ROLE IF EXISTS {0}; CREATE ROLE {0} LOGIN PASSWORD {1}; ALTER DATABASE {0} OWNER TO {0}"
    lab.connect(dsn).execute(sql.SQL(script).format(sql.Identifier(name), name))
    return make_conninfo(dsn, user=name, password=name)


def _undo_beside_an_open_transaction(lab: Lab, installer: str, dsn: str) -> Iterator[Row]:
    conn, application, writer = (lab.connect(dsn) for _ in range(3))
    conn.execute(_TOUCHED)
    install(conn)
    conn.execute("SELECT undodb.set_policy('lock_wait', '3 seconds')")
    handle = _act(conn, "UPDATE products SET price = 0 WHERE id = 1")
    write = "UPDATE products SET price = price + 1 WHERE id = 3"
    for _ in range(10):  # A session's first writes make their plans.
        writer.execute(write)
    with application.transaction():
        application.execute("UPDATE products SET price = 11 WHERE id = 2")
        with _writing(writer, [write]) as times, suppress(psycopg.errors.LockNotAvailable):
            conn.execute("SELECT undodb.undo(%s::text)", [handle])
    title = f"One-row undo beside an open transaction, {installer}'s install"
    if installer == "a superuser":
        restored = ask(conn, "SELECT count(*) FROM products WHERE id = 1 AND price = 10")
        yield Row(f"{title}: rows restored", Figure([restored]), at_least=1)
    yield Row(f"{title}: slowest write", Figure([max(times)], "ms"), at_most=100)


def _many_tables(lab: Lab) -> Iterator[Row]:
    count, dsn = lab.size(2000), lab.database()
    conn = lab.connect(dsn)
    for n in range(count):
        conn.execute(f"CREATE TABLE t{n} (id int PRIMARY KEY, n int); INSERT INTO t{n} VALUES (1, 0)")
    writes = [f"UPDATE t{n} SET n = n + 1" for n in range(0, count, count // 20)]
    for name, deed in (("Install on", install), ("Uninstall from", uninstall)):
        start = time.perf_counter()
        with _writing(lab.connect(dsn), writes) as times:
            deed(conn)
        yield Row(f"{name} {count:,} tables: time", Figure([time.perf_counter() - start], "s"))
        yield Row(f"{name} {count:,} tables: slowest write", Figure([max(times)], "ms"), at_most=1000)


def _counter_beside_a_document(lab: Lab) -> Iterator[Row]:
    conn, updates = lab.connect(lab.database()), 200
    conn.execute(_DOCUMENT)
    install(conn)
    start = ask(conn, "SELECT pg_current_wal_insert_lsn()")
    for _ in range(updates):
        conn.execute("UPDATE documents SET hits = hits + 1")
    written = ask(conn, "SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", start)
    title = f"A counter beside 200 kB of jsonb: WAL for each of {updates} updates"
    yield Row(title, Figure([float(written) / updates / 1000], "kB"), at_most=4)


def _huge_value(lab: Lab) -> Iterator[Row]:
    megabytes, dsn = lab.size(50), lab.database()
    conn = lab.connect(dsn)
    conn.execute("CREATE TABLE files (id int PRIMARY KEY, hits int, body text)")
    fill = "INSERT INTO files SELECT 1, 0, string_agg(md5(n::text), '') FROM generate_series(1, %s) n"
    conn.execute(fill, [megabytes * 1_000_000 // 32])
    install(conn)
    digest = ask(conn, "SELECT md5(f::text) FROM files f")
    for deed, statement in {
        "deleted": "DELETE FROM files",
        "emptied": "UPDATE files SET body = ''",
        "replaced": "UPDATE files SET body = upper(body)",
        "left as it was": "UPDATE files SET hits = 1",
    }.items():
        handle = _act(conn, statement)
        undoer = lab.connect(dsn)
        with sampling(undoer.info.backend_pid) as samples:
            undoer.execute("SELECT undodb.undo(%s::text)", [handle])
        if ask(conn, "SELECT md5(f::text) FROM files f") != digest:
            raise AssertionError(f"The value that was {deed} did not come back.")
        ratio = Figure([max(samples) / megabytes]) if samples else None
        yield Row(f"Undo of a row whose {megabytes} MB value was {deed}: memory / size", ratio, at_most=8)


def run(lab: Lab) -> Iterator[Row]:
    yield from _undo_beside_an_open_transaction(lab, "a superuser", lab.database())
    yield from _undo_beside_an_open_transaction(lab, "an owner", _owners_database(lab))
    yield from _many_tables(lab)
    yield from _counter_beside_a_document(lab)
    yield from _huge_value(lab)
