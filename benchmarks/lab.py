"""The server that the benchmarks share, and rounds that interleave what they compare."""

import os
import platform
import random
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, LiteralString

import psycopg
from psycopg import sql
from psycopg.abc import QueryNoTemplate as Query

from benchmarks import cpu
from benchmarks.report import Figure
from undodb.admin.binaries import ServerError
from undodb.admin.server import Server

Connection = psycopg.Connection[Any]

# Waiting for the disk would hide the recorder's cost, and a vacuum or checkpoint would hit only one variant.
SETTINGS = {
    "synchronous_commit": "off",
    "shared_buffers": "512MB",
    "autovacuum": "off",
    "max_wal_size": "8GB",
    "checkpoint_timeout": "1h",
}


class Lab:
    """Makes databases and connections that last for one benchmark."""

    def __init__(self, server: Server, *, quick: bool = False) -> None:
        self.server = server
        self.quick = quick
        self.notes: list[str] = []
        self._databases: list[str] = []
        self._connections: list[Connection] = []

    def size(self, full: int) -> int:
        return full // 10 if self.quick else full

    def note(self, text: str) -> None:
        """Have a paragraph printed under the table."""
        if text not in self.notes:
            self.notes.append(text)

    def database(self, scale: int = 0) -> str:
        """Return a new database's DSN: empty, or with pgbench's tables and `scale` x 100,000 accounts."""
        name = f"bench_{len(self._databases)}"
        self._administer(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        self._databases.append(name)
        if scale:
            self.pgbench(self.server.dsn(name), "--initialize", "--init-steps=dtGvp", f"--scale={scale}")
        return self.server.dsn(name)

    def connect(self, dsn: str) -> Connection:
        """Return a plain psycopg connection in autocommit."""
        self._connections.append(psycopg.connect(dsn, autocommit=True))
        return self._connections[-1]

    def pgbench(self, dsn: str, *options: str) -> str:
        program = self.server.binaries / "pgbench"
        if not program.exists():
            raise ServerError(f"{program} is missing. Install Postgres's contrib programs.")
        result = subprocess.run([program, *options, dsn], capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise ServerError(f"pgbench failed: {result.stderr.strip()}")
        return result.stdout

    def _postmaster(self) -> int:
        return int((self.server.directory / "data/postmaster.pid").read_text().split()[0])

    @contextmanager
    def on_one_core(self) -> Iterator[None]:
        """Pin the clients and backends that start meanwhile, so that a ratio of times is one of CPU time."""
        cores = os.sched_getaffinity(0)
        try:
            for pid in (0, self._postmaster()):
                os.sched_setaffinity(pid, {max(cores)})
            yield
        finally:
            for pid in (0, self._postmaster()):
                os.sched_setaffinity(pid, cores)

    def cpu_milliseconds(self, work: Callable[[], object], *others: int) -> float:
        """The CPU time that the work takes here, in the server, and in the processes with these ids."""
        postmaster = self._postmaster()
        start = cpu.seconds(postmaster, *others)
        work()
        return (cpu.seconds(postmaster, *others) - start) * 1000

    def cost(self, conn: Connection, query: Query, *params: object) -> float:
        """A query's CPU time, in milliseconds."""
        return self.cpu_milliseconds(lambda: conn.execute(query, params or None))

    def interleave(
        self,
        variants: Mapping[str, Callable[[], float]],
        rounds: int,
        unit: str = "",
        *,
        fewer: Mapping[str, int] | None = None,
    ) -> dict[str, Figure]:
        """Measure every variant once a round, in a new order each time.

        `fewer` gives the number of rounds for variants that are slow, and far from any target.
        """
        samples: dict[str, list[float]] = {name: [] for name in variants}
        order = random.Random(0)
        for number in range(min(rounds, 3) if self.quick else rounds):
            names = [name for name in variants if number < (fewer or {}).get(name, rounds)]
            for name in order.sample(names, len(names)):
                samples[name].append(variants[name]())
        return {name: Figure(values, unit) for name, values in samples.items()}

    def clear(self) -> None:
        while self._connections:
            self._connections.pop().close()
        while self._databases:
            name = sql.Identifier(self._databases.pop())
            self._administer(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(name))

    def describe(self) -> str:
        with psycopg.connect(self.server.dsn()) as conn:
            version = ask(conn, "SHOW server_version").split()[0]
        settings = ", ".join(f"`{name}={value}`" for name, value in SETTINGS.items())
        machine = f"{platform.system()} {platform.machine()} with {os.cpu_count()} cores"
        return f"Postgres {version} on {machine}, over loopback, with {settings}."

    def _administer(self, command: sql.Composed) -> None:
        with psycopg.connect(self.server.dsn(), autocommit=True) as conn:
            conn.execute(command)


def ask(conn: Connection, query: LiteralString, *params: object) -> Any:
    [(answer,)] = conn.execute(query, params or None).fetchall()
    return answer


def milliseconds(conn: Connection, query: LiteralString, *params: object) -> float:
    start = time.perf_counter()
    conn.execute(query, params or None)
    return (time.perf_counter() - start) * 1000
