"""What recording costs a migration, a partitioned table and a restore."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.lab import Connection, Lab, ask
from benchmarks.report import Figure, Row
from undodb.admin.install import install

_MIGRATION = (
    "CREATE TABLE t{0} (id serial PRIMARY KEY, name text NOT NULL, parent int)",
    "ALTER TABLE t{0} ADD note text",
    "CREATE INDEX ON t{0} (name)",
    "ALTER TABLE t{0} ADD FOREIGN KEY (parent) REFERENCES t{0}",
    "COMMENT ON TABLE t{0} IS 'made by a migration'",
)
_ON_PARTITIONS = {
    "DETACH PARTITION": ("ALTER TABLE log DETACH PARTITION log_1", 2),
    "A one-row undo": ("SELECT undodb.undo('{}')", 10),
    "TRUNCATE": ("TRUNCATE log", 10),
}


def _cpu_ms(conn: Connection, statements: list[str]) -> float:
    """The backend's CPU time for one transaction, or the time on the clock where only Linux tells that."""
    counter = Path(f"/proc/{conn.info.backend_pid}/schedstat")

    def now() -> float:
        return int(counter.read_text().split()[0]) / 1e6 if counter.exists() else time.perf_counter() * 1000

    with conn.transaction(force_rollback=True):
        start = now()
        for statement in statements:
            conn.execute(statement.encode())
        return now() - start


def migration(lab: Lab) -> Iterator[Row]:
    statements = [each.format(n) for n in range(100) for each in _MIGRATION]
    plain, tracked = lab.connect(lab.database()), lab.connect(lab.database())
    install(tracked)
    variants = {"plain": partial(_cpu_ms, plain, statements), "undodb": partial(_cpu_ms, tracked, statements)}
    times = lab.interleave(variants, 5)
    subject = f"{len(statements)} DDL statements in a transaction"
    yield Row(f"{subject}: CPU time over untracked", times["undodb"] / times["plain"], at_most=10)
    first = ask(tracked, "SELECT txid_current()")
    _cpu_ms(tracked, statements)
    used = ask(tracked, "SELECT txid_current()") - first - 2
    yield Row(f"{subject}: subtransaction ids", Figure([used]), at_most=63)


def _partitioned(lab: Lab, count: int) -> str:
    dsn = lab.database()
    conn = lab.connect(dsn)
    conn.execute("CREATE TABLE log (day int, note text) PARTITION BY LIST (day)")
    for n in range(count):
        conn.execute(f"CREATE TABLE log_{n} PARTITION OF log FOR VALUES IN ({n})".encode())
    return dsn


def _tracked_insert(conn: Connection) -> str:
    install(conn)
    with conn.transaction():
        conn.execute("INSERT INTO log VALUES (0, 'one')")
        return str(ask(conn, "SELECT undodb.current_handle()"))


def _growth(lab: Lab, title: str, runs: dict[int, Callable[[], float]], bound: int | None) -> Iterator[Row]:
    few, many = sorted(runs)
    for run_once in runs.values():  # The first time fills the session's caches.
        run_once()
    times = lab.interleave({str(count): each for count, each in runs.items()}, 3, "ms")
    yield Row(f"{title}, {many:,} partitions: CPU time", times[str(many)])
    yield Row(f"{title}: {many:,} partitions over {few}", times[str(many)] / times[str(few)], at_most=bound)


def partitions(lab: Lab) -> Iterator[Row]:
    conns = {count: lab.connect(_partitioned(lab, count)) for count in (lab.size(200), lab.size(2000))}

    def runs(statement: str, handles: dict[int, str]) -> dict[int, Callable[[], float]]:
        return {n: partial(_cpu_ms, conn, [statement.format(handles.get(n))]) for n, conn in conns.items()}

    yield from _growth(lab, "Untracked TRUNCATE", runs("TRUNCATE log", {}), None)
    handles = {count: _tracked_insert(conn) for count, conn in conns.items()}
    for title, (statement, bound) in _ON_PARTITIONS.items():
        yield from _growth(lab, title, runs(statement, handles), bound)


def _restore(lab: Lab, archive: str, *, installed: bool) -> float:
    dsn = lab.database()
    if installed:
        install(lab.connect(dsn))
    command = [str(lab.server.binaries / "pg_restore"), f"--dbname={dsn}", archive]
    return lab.cpu_milliseconds(lambda: subprocess.run(command, check=True))


def restore(lab: Lab) -> Iterator[Row]:
    dsn, count = lab.database(), lab.size(200)
    conn = lab.connect(dsn)
    for n in range(count):
        rows = "INSERT INTO t{0} (name) SELECT md5(n::text) FROM generate_series(1, 500) n"
        conn.execute("; ".join((*_MIGRATION, rows)).format(n).encode())
    with tempfile.TemporaryDirectory() as folder:
        archive = str(Path(folder) / "tables.dump")
        subprocess.run(
            [lab.server.binaries / "pg_dump", "--format=custom", f"--file={archive}", dsn], check=True
        )
        variants = {
            name: partial(_restore, lab, archive, installed=name == "undodb") for name in ("plain", "undodb")
        }
        times = lab.interleave(variants, 3)
    subject = f"pg_restore of {count} tables of 500 rows"
    yield Row(f"{subject}: CPU time, installed over plain", times["undodb"] / times["plain"], at_most=3)


def run(lab: Lab) -> Iterator[Row]:
    for rows in (migration, partitions, restore):
        yield from rows(lab)
