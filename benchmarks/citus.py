"""A throwaway Citus cluster on loopback, for the cluster's tests and its benchmark."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg import sql

from undodb.admin.server import HOST, Server

SETTINGS = {
    "shared_preload_libraries": "citus",
    "max_prepared_transactions": "100",
    "wal_level": "logical",
    "citus.node_conninfo": "sslmode=disable",
    "citus.local_hostname": HOST,
    "ssl_ciphers": "HIGH",  # Any value but the default keeps Citus from making certificates.
}


def why_no_citus(binaries: Path) -> str | None:
    """Why that Postgres cannot run a cluster, or None if it can."""
    if (config := binaries / "pg_config").exists():
        shared = subprocess.check_output([config, "--sharedir"], text=True).strip()
        if Path(shared, "extension", "citus.control").exists():
            return None
    return f"the Postgres in {binaries} has no Citus extension"


@dataclass(frozen=True)
class Cluster:
    coordinator: Server
    workers: list[Server]

    @property
    def nodes(self) -> list[Server]:
        return [self.coordinator, *self.workers]

    def create_database(self, name: str, workers: int = 2) -> str:
        """Make it on every node, join the first workers, and return the coordinator's DSN."""
        for node in self.nodes:
            _run(node.dsn(), sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
            _run(node.dsn(name), sql.SQL("CREATE EXTENSION citus"))
        dsn = self.coordinator.dsn(name)
        _run(dsn, sql.SQL("SELECT citus_set_coordinator_host({}, {})").format(HOST, self.coordinator.port))
        for worker in self.workers[:workers]:
            _run(dsn, sql.SQL("SELECT citus_add_node({}, {})").format(HOST, worker.port))
        return dsn

    def drop_database(self, name: str) -> None:
        for node in self.nodes:
            _run(node.dsn(), sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))


def _run(dsn: str, command: sql.SQL | sql.Composed) -> None:
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute(command)


def _allow_citus_to_decode(node: Server) -> None:
    """Citus splits shards with an output plugin of its own, which newer minor releases want listed."""
    with psycopg.connect(node.dsn(), autocommit=True) as conn:
        listed = conn.execute("SELECT setting FROM pg_settings WHERE name = 'output_plugin_libraries'")
        if listed.fetchone():
            conn.execute("ALTER SYSTEM SET output_plugin_libraries = pgoutput, citus")
            conn.execute("SELECT pg_reload_conf()")


@contextmanager
def running(binaries: Path, settings: Mapping[str, str]) -> Iterator[Cluster]:
    """A coordinator and two workers. Nodes connect to each other as any role, so none needs a password."""
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Server(binaries, {**SETTINGS, **settings}, trust=True)) for _ in range(3)
        ]
        for node in nodes:
            _allow_citus_to_decode(node)
        yield Cluster(nodes[0], nodes[1:])
