"""The proxy beside PgBouncer and a direct connection to an untracked database, all pinned to one core."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from benchmarks.faults.pooler import Pooler
from benchmarks.lab import SETTINGS, Lab, ask
from benchmarks.report import Figure, Row
from undodb.admin.install import install
from undodb.admin.server import HOST, SUPERUSER, Server

_WORKLOADS = {"keyed read": ("--select-only", 10_000, 4), "pgbench -N": ("--skip-some-updates", 1500, 6)}
_WARM_UP = 20
_ROW = b"x" * 999 + b"\n"
_MOST_MEGABYTES = 100
_CONNECTIONS = 200


@contextmanager
def _one_core() -> Iterator[None]:
    """The programs that start meanwhile stay on it, so that no time goes into waking another core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def _proxy(dsn: str) -> Iterator[tuple[str, int]]:
    """Its DSN for clients, and its process id."""
    options = ["--host", HOST, "--port", "0", "--json", "--dsn", dsn]
    with subprocess.Popen(
        [sys.executable, "-m", "undodb", "proxy", *options], stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        try:
            yield json.loads(process.stdout.readline())["dsn"], process.pid
        finally:
            process.terminate()


def _microseconds(lab: Lab, pids: list[int], dsn: str, transactions: int, *options: str) -> float:
    """The CPU time of one transaction in all processes, without that of starting and logging in."""

    def cost(count: int) -> float:
        run = partial(lab.pgbench, dsn, "--no-vacuum", f"--transactions={count}", *options)
        return lab.cpu_milliseconds(run, *pids)

    return (cost(_WARM_UP + transactions) - cost(_WARM_UP)) * 1000 / transactions


def _peak(pid: int) -> Figure:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return Figure([int(kilobytes) * 1024 / 1e6], "MB")


def _speeds(lab: Lab, dsns: dict[str, str], pids: list[int]) -> Iterator[Row]:
    for name, (workload, transactions, target) in _WORKLOADS.items():
        for protocol in ("prepared", "simple"):
            options = (lab.size(transactions), workload, f"--protocol={protocol}")
            variants = {way: partial(_microseconds, lab, pids, dsn, *options) for way, dsn in dsns.items()}
            times = lab.interleave(variants, 5, "µs")
            yield Row(f"{name}, {protocol}: direct", times["direct"])
            yield Row(f"{name}, {protocol}: PgBouncer / direct", times["PgBouncer"] / times["direct"])
            yield Row(f"{name}, {protocol}: proxy / direct", times["proxy"] / times["direct"], at_most=target)


def _volumes(lab: Lab, url: str, pid: int) -> Iterator[Row]:
    count = lab.size(1_000_000)
    size = f"{count * len(_ROW) / 1e9:g} GB"
    with psycopg.connect(url, autocommit=True) as conn:
        cursor = conn.cursor()
        with cursor.copy("COPY wide FROM STDIN") as copy:
            for _ in range(count // 1000):
                copy.write(_ROW * 1000)
        assert cursor.rowcount == count
        yield Row(f"proxy's peak memory after a {size} COPY in", _peak(pid), at_most=_MOST_MEGABYTES)
        with cursor.copy("COPY wide TO STDOUT") as copy:
            assert sum(map(len, copy)) == count * len(_ROW)
        yield Row(f"proxy's peak memory after a {size} COPY out", _peak(pid), at_most=_MOST_MEGABYTES)
        for kind, query in {
            "result": "TABLE wide",
            "result that is held": "SELECT same(line) FROM wide",
        }.items():
            assert sum(1 for _ in cursor.stream(query.encode(), size=1000)) == count
            yield Row(f"proxy's peak memory after a {size} {kind}", _peak(pid), at_most=_MOST_MEGABYTES)


def _crowd(url: str, pid: int) -> Iterator[Row]:
    with ExitStack() as stack:
        crowd = [stack.enter_context(psycopg.connect(url, autocommit=True)) for _ in range(_CONNECTIONS)]
        served = len({ask(conn, "SELECT pg_backend_pid()") for conn in crowd})
    yield Row("connections served at once", Figure([served]), at_least=_CONNECTIONS)
    yield Row("proxy's peak memory after that", _peak(pid))


def run(shared: Lab) -> Iterator[Row]:
    if not hasattr(os, "sched_setaffinity"):
        yield Row("the proxy, on a system that cannot pin a process", None)
        return
    shared.note(
        "Nothing commits during the proxy's keyed reads. After a commit, or inside a transaction, a read "
        "also checks the catalog, as the read of `pgbench -N` does."
    )
    # A server of its own, which is pinned, has room for the crowd, and lets PgBouncer in.
    settings = SETTINGS | {"max_connections": str(_CONNECTIONS + 20)}
    with _one_core(), Server(shared.server.binaries, settings, trust=True) as server:
        lab = Lab(server, quick=shared.quick)
        untracked, tracked = lab.database(scale=1), lab.database(scale=1)
        with psycopg.connect(tracked, autocommit=True) as conn:
            conn.execute("CREATE TABLE wide (line text)")
            conn.execute("CREATE FUNCTION same(text) RETURNS text LANGUAGE sql AS 'SELECT $1'")
            install(conn)
        with (
            _proxy(tracked) as (url, pid),
            closing(Pooler(server.port, [SUPERUSER], mode="session")) as pooler,
        ):
            pooler.start()
            pooled = make_conninfo(untracked, port=pooler.port)
            dsns = {"direct": untracked, "PgBouncer": pooled, "proxy": url}
            yield from _speeds(lab, dsns, [pid, pooler.keeper_pid])
            yield from _volumes(lab, url, pid)
            yield from _crowd(url, pid)
