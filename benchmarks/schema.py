"""A table of 1,000,000 rows is dropped and brought back, beside pg_dump and pg_restore of that table."""

import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import LiteralString

from benchmarks import memory
from benchmarks.lab import Connection, Lab, ask
from benchmarks.recorders import UNDODB, UNTRACKED, databases, stored_bytes
from benchmarks.report import Figure, Row

_TABLE = "pgbench_accounts"
_DIGEST = f"SELECT sum(hashtext((aid, bid, abalance, filler)::text)) FROM {_TABLE}"
_DROPS: dict[str, LiteralString] = {
    "DROP TABLE": f"DROP TABLE {_TABLE}",
    "DROP COLUMN": f"ALTER TABLE {_TABLE} DROP bid",
}
_ADDITIONS: dict[str, LiteralString] = {
    "ADD COLUMN": f"ALTER TABLE {_TABLE} ADD note text",
    # Building an index on the large table would hide what undodb adds.
    "CREATE INDEX": "CREATE INDEX ON pgbench_tellers (bid)",
}


def _measure(lab: Lab, dsn: str, query: LiteralString) -> tuple[Figure, Figure | None]:
    """The time and peak memory, in a new backend, since one keeps the memory that it has once used."""
    with lab.connect(dsn) as conn, memory.sampling(conn.info.backend_pid) as megabytes:
        seconds = lab.cost(conn, query) / 1000
    return Figure([seconds], "s"), Figure([max(megabytes)], "MB") if megabytes else None


def _client(lab: Lab, program: str, *arguments: str) -> Figure:
    command = [str(lab.server.binaries / program), *arguments]
    return Figure([lab.cpu_milliseconds(lambda: subprocess.run(command, check=True)) / 1000], "s")


def _dump_and_restore(lab: Lab, dsn: str) -> tuple[Figure, Figure]:
    with tempfile.TemporaryDirectory() as folder:
        archive = str(Path(folder) / "table.dump")
        dump = _client(lab, "pg_dump", "--format=custom", f"--table={_TABLE}", f"--file={archive}", dsn)
        return dump, _client(lab, "pg_restore", "--single-transaction", f"--dbname={lab.database()}", archive)


def _in_a_migration(lab: Lab, conn: Connection, statement: LiteralString) -> float:
    with conn.transaction(force_rollback=True):
        return lab.cost(conn, statement)


def _rows_read(conn: Connection, statement: LiteralString) -> int:
    query = "SELECT sum(seq_tup_read) FROM pg_stat_xact_user_tables WHERE schemaname = 'public'"
    with conn.transaction(force_rollback=True):
        before = ask(conn, query)
        conn.execute(statement)
        return int(ask(conn, query) - before)


def _additions(lab: Lab, dsns: dict[str, str]) -> Iterator[Row]:
    conns = {name: lab.connect(dsn) for name, dsn in dsns.items()}
    for title, statement in _ADDITIONS.items():
        copied = _rows_read(conns[UNDODB], statement) - _rows_read(conns[UNTRACKED], statement)
        yield Row(f"{title} in a migration: rows that undodb reads", Figure([copied]), at_most=0)
        variants = {name: partial(_in_a_migration, lab, conn, statement) for name, conn in conns.items()}
        times = lab.interleave(variants, 15)
        pairs = zip(times[UNDODB].samples, times[UNTRACKED].samples, strict=True)
        yield Row(f"{title} in a migration: time added", Figure([ours - bare for ours, bare in pairs], "ms"))


def run(lab: Lab) -> Iterator[Row]:
    rows = lab.size(1_000_000)
    dsns = databases(lab, rows // 100_000, UNTRACKED, UNDODB)
    yield from _additions(lab, dsns)

    dump, restore = _dump_and_restore(lab, dsns[UNTRACKED])
    yield Row(f"A table of {rows:,} rows: pg_dump", dump)
    yield Row(f"A table of {rows:,} rows: pg_restore", restore)

    conn = lab.connect(dsns[UNDODB])
    digest = ask(conn, _DIGEST)
    undo = "SELECT undodb.undo((SELECT handle FROM undodb.history ORDER BY created_at DESC LIMIT 1))"
    for title, statement in _DROPS.items():
        subject = f"{title}, {rows:,} rows"
        size = stored_bytes(conn)
        for step, query in ((subject, statement), (f"{subject}, undone", undo)):
            seconds, peak = _measure(lab, dsns[UNDODB], query)
            yield Row(f"{step}: time", seconds)
            yield Row(f"{step}: peak private memory", peak, at_most=150)
        if ask(conn, _DIGEST) != digest:
            raise AssertionError(f"The undo of {title} did not bring the rows back.")
        yield Row(f"{subject}: history on disk", Figure([(stored_bytes(conn) - size) / 1e6], "MB"))
    lab.note(
        "The drops come from a plain client, and each is run once. pg_dump writes its compressed format."
    )
