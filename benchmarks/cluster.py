"""A Citus cluster: what recording costs beside one server, and whether an undo slows with more shards."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import psycopg

from benchmarks import citus, cpu
from benchmarks.lab import SETTINGS, Connection, Lab, ask
from benchmarks.report import Row
from undodb.admin.install import install
from undodb.admin.server import Server

DISTRIBUTION = {"accounts": "aid", "tellers": "tid", "branches": "bid", "history": "aid"}
TRANSACTIONS = 500
RECORDING = "TPC-B on a cluster: its share of untracked, over that share on one server"
UNDOING = "One-row undo on a cluster: 128 shards / 8 shards"


def _postmaster(server: Server) -> int:
    return int((server.directory / "data/postmaster.pid").read_text().split()[0])


def _cpu_milliseconds(servers: list[Server], work: Callable[[], object]) -> float:
    processes = [_postmaster(server) for server in servers]
    start = cpu.seconds(*processes)
    work()
    return (cpu.seconds(*processes) - start) * 1000


def _tpcb(lab: Lab, servers: list[Server], dsn: str) -> float:
    """Transactions for each second of CPU time, since the nodes share this machine's cores."""
    options = ("--protocol=prepared", "--no-vacuum", f"--transactions={TRANSACTIONS}")
    return TRANSACTIONS * 1000 / _cpu_milliseconds(servers, partial(lab.pgbench, dsn, *options))


def _sharded_bank(lab: Lab, cluster: citus.Cluster, name: str, shards: int) -> str:
    dsn = cluster.create_database(name)
    lab.pgbench(dsn, "--initialize", "--init-steps=dtGp")
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute("SELECT set_config('citus.shard_count', %s, false)", [str(shards)])
        for table, column in DISTRIBUTION.items():
            conn.execute("SELECT create_distributed_table(%s, %s)", [f"pgbench_{table}", column])
        conn.execute("VACUUM ANALYZE")
    return dsn


def _installed(dsn: str) -> str:
    with psycopg.connect(dsn, autocommit=True) as conn:
        install(conn)
    return dsn


def _undo(cluster: citus.Cluster, conn: Connection, keys: Iterator[int]) -> float:
    with conn.transaction():
        conn.execute("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = %s", [next(keys)])
        handle = ask(conn, "SELECT undodb.current_handle()")
    return _cpu_milliseconds(cluster.nodes, partial(ask, conn, "SELECT undodb.undo(%s)", handle))


def run(lab: Lab) -> Iterator[Row]:
    if reason := citus.why_no_citus(lab.server.binaries):
        lab.note(f"The cluster was not measured, because {reason}.")
        yield from (Row(RECORDING, None, at_least=0.9), Row(UNDOING, None, at_most=2))
        return
    with citus.running(lab.server.binaries, SETTINGS | {"fsync": "off"}) as cluster:
        few = _installed(_sharded_bank(lab, cluster, "few", 8))
        variants = {
            "cluster, untracked": partial(
                _tpcb, lab, cluster.nodes, _sharded_bank(lab, cluster, "untracked", 8)
            ),
            "cluster": partial(_tpcb, lab, cluster.nodes, few),
            "one server, untracked": partial(_tpcb, lab, [lab.server], lab.database(1)),
            "one server": partial(_tpcb, lab, [lab.server], _installed(lab.database(1))),
        }
        rates = lab.interleave(variants, 11, "per CPU second")
        shares = {place: rates[place] / rates[f"{place}, untracked"] for place in ("cluster", "one server")}
        for place, share in shares.items():
            yield Row(f"TPC-B, {place}: untracked", rates[f"{place}, untracked"])
            yield Row(f"TPC-B, {place}: undodb / untracked", share)
        yield Row(RECORDING, shares["cluster"] / shares["one server"], at_least=0.9)

        many = _installed(_sharded_bank(lab, cluster, "many", 128))
        undos = {
            f"{shards} shards": partial(_undo, cluster, lab.connect(dsn), count(1))
            for shards, dsn in ((8, few), (128, many))
        }
        costs = lab.interleave(undos, 31, "ms of CPU")
        yield from (Row(f"One-row undo on a cluster: {name}", cost) for name, cost in costs.items())
        yield Row(UNDOING, costs["128 shards"] / costs["8 shards"], at_most=2)
