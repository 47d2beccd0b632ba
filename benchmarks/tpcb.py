"""Small transactions: pgbench's TPC-B with prepared statements."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import partial

from benchmarks.lab import Connection, Lab, ask
from benchmarks.recorders import AUDIT, EXEMPT, NATIVE, NATIVE_EXEMPT, PEERS, UNDODB, UNTRACKED, databases
from benchmarks.report import Figure, Row

SCALE = 4  # One branch for each client.
RECORDERS = (UNDODB, EXEMPT, NATIVE, NATIVE_EXEMPT, *PEERS)
# Many short rounds, since a shared machine's speed drifts from one second to the next. A shorter one would
# mostly measure a new session's first write.
TRANSACTIONS = 3000


def _throughput(lab: Lab, dsn: str, clients: int) -> float:
    each = lab.size(TRANSACTIONS) // clients
    # pgbench first vacuums its small tables, so every round starts alike.
    output = lab.pgbench(dsn, "--protocol=prepared", f"--client={clients}", f"--transactions={each}")
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


def _shares(
    lab: Lab, dsns: Mapping[str, str], title: str, clients: int, rounds: int, targets: Mapping[str, float]
) -> Iterator[Row]:
    variants = {name: partial(_throughput, lab, dsn, clients) for name, dsn in dsns.items()}
    rates = lab.interleave(variants, rounds, "tps", fewer={AUDIT: 3})
    yield Row(f"TPC-B, {title}: untracked", rates[UNTRACKED])
    for name in RECORDERS:
        share = rates[name] / rates[UNTRACKED] if name in rates else None
        yield Row(f"TPC-B, {title}: {name} / untracked", share, at_least=targets.get(name))


def _wal_bytes(lab: Lab, conn: Connection, dsn: str) -> float:
    start = ask(conn, "SELECT pg_current_wal_insert_lsn()::text")
    lab.pgbench(dsn, "--protocol=prepared", "--no-vacuum", "--transactions=1000")
    return float(ask(conn, "SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", start)) / 1000


def _wal(lab: Lab, dsns: Mapping[str, str]) -> Iterator[Row]:
    conn = lab.connect(dsns[UNTRACKED])
    sizes = {name: Figure([_wal_bytes(lab, conn, dsn)], "bytes") for name, dsn in dsns.items()}
    yield Row("TPC-B, WAL of a transaction: untracked", sizes[UNTRACKED])
    for name in (UNDODB, NATIVE, *PEERS):
        factor = sizes[name] / sizes[UNTRACKED] if name in sizes else None
        yield Row(f"TPC-B, WAL: {name} / untracked", factor, at_most=2 if name == NATIVE else None)


def run(lab: Lab) -> Iterator[Row]:
    dsns = databases(lab, SCALE, UNTRACKED, *RECORDERS)
    if hasattr(os, "sched_setaffinity"):
        with lab.on_one_core():
            yield from _shares(lab, dsns, "pinned to one core", 1, 15, {NATIVE: 0.80, NATIVE_EXEMPT: 0.95})
    yield from _shares(lab, dsns, "1 client", 1, 7, {})
    yield from _shares(lab, dsns, "4 clients", 4, 7, {})
    yield from _wal(lab, dsns)
