"""One COPY of 1,000,000 rows into pgbench's accounts, which have a primary key: its time and its memory."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks import memory
from benchmarks.lab import Lab
from benchmarks.recorders import NATIVE, TABLE_LOG, UNDODB, UNTRACKED, databases
from benchmarks.report import Figure, Row

RECORDERS = (UNDODB, NATIVE, TABLE_LOG)


def _load(lab: Lab, dsn: str, text: bytes, peaks: list[float]) -> float:
    # A new backend each time, since one keeps the memory that it has once used.
    with lab.connect(dsn) as conn:
        conn.execute("TRUNCATE pgbench_accounts")
    with lab.connect(dsn) as conn, memory.sampling(conn.info.backend_pid) as megabytes:
        start = time.perf_counter()
        with conn.cursor().copy("COPY pgbench_accounts FROM STDIN") as copy:
            copy.write(text)
        elapsed = time.perf_counter() - start
    peaks.extend(megabytes)
    return elapsed


def run(lab: Lab) -> Iterator[Row]:
    rows = lab.size(1_000_000)
    text = "".join(f"{n}\t{n // 100_000 + 1}\t{n * 7919 % 10_000}\t\n" for n in range(rows)).encode()
    dsns = databases(lab, 1, UNTRACKED, *RECORDERS)
    for name in {UNDODB, NATIVE} & dsns.keys():  # Or emptying the table would save its rows each time.
        lab.connect(dsns[name]).execute("SELECT undodb.set_policy('max_saved_size', '0')")
    peaks: dict[str, list[float]] = {name: [] for name in dsns}
    variants = {name: partial(_load, lab, dsn, text, peaks[name]) for name, dsn in dsns.items()}
    times = lab.interleave(variants, 5, "s", fewer={TABLE_LOG: 1})

    title = f"COPY of {rows:,} rows"
    yield Row(f"{title}: untracked", times[UNTRACKED])
    for name in RECORDERS:
        factor = times[name] / times[UNTRACKED] if name in times else None
        yield Row(f"{title}: {name} / untracked", factor, at_most=1.5 if name == NATIVE else None)
        peak = Figure([max(peaks[name])], "MB") if peaks.get(name) else None
        yield Row(f"{title}: peak private memory, {name}", peak, at_most=50 if name == NATIVE else None)
