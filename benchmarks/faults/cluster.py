"""A primary and its synchronous standby, with the ways in to them.

client ─┬───────────────> relay ─> primary <─ relay <─ standby
        └─> PgBouncer ──────┘
"""

from contextlib import ExitStack
from pathlib import Path

import psycopg

from benchmarks.faults.bank import Connection
from benchmarks.faults.pooler import Pooler
from benchmarks.faults.relay import Relay
from benchmarks.faults.waiting import PATIENCE_SECONDS, wait_for
from undodb.admin.server import HOST, SUPERUSER, Server

# A killed process loses nothing that it has handed to the kernel, so fsync would only slow the run.
SETTINGS = {
    "fsync": "off",
    "synchronous_standby_names": "standby",
    "wal_keep_size": "256MB",
    "wal_retrieve_retry_interval": "50ms",
    "deadlock_timeout": "200ms",
}


class Cluster:
    def __init__(self, binaries: Path, cleanup: ExitStack) -> None:
        self._binaries = binaries
        self._cleanup = cleanup
        self.primary = cleanup.enter_context(Server(binaries, SETTINGS, trust=True))
        self.front = Relay(self.primary.port)
        cleanup.callback(self.front.close)
        self.replication = Relay(self.primary.port)
        cleanup.callback(self.replication.close)
        self.pooler = Pooler(self.front.port, ["agent", "application", SUPERUSER])
        cleanup.callback(self.pooler.close)
        self.pooler.start()
        self._standby = self._new_standby()

    def dsn(self, user: str, *, pooled: bool) -> str:
        return f"host={HOST} port={(self.pooler if pooled else self.front).port} dbname=postgres user={user}"

    def administer(self) -> Connection:
        """A connection to the primary that neither the relays nor the time-outs reach."""
        options = "-c statement_timeout=0 -c synchronous_commit=local"
        return psycopg.connect(self.primary.dsn(), autocommit=True, options=options)

    def restart(self) -> None:
        self.primary.start()
        self._await_standby()

    def fail_over(self) -> None:
        """Put the standby in the place of the killed primary, and give it a standby of its own."""
        dead, self.primary = self.primary, self._standby
        with self.administer() as conn:
            conn.execute("SELECT pg_promote(wait_seconds => %s)", [PATIENCE_SECONDS])
        self.front.target_port = self.replication.target_port = self.primary.port
        self._standby = self._new_standby()
        dead.close()

    def _new_standby(self) -> Server:
        source = f"host={HOST} port={self.replication.port} user={SUPERUSER} application_name=standby"
        settings = SETTINGS | {"primary_conninfo": source}
        standby = Server(self._binaries, settings, trust=True, standby_of=self.primary)
        self._cleanup.enter_context(standby)
        self._await_standby()
        return standby

    def _await_standby(self) -> None:
        with self.administer() as conn:
            [(written,)] = conn.execute("SELECT pg_current_wal_flush_lsn()")
            query = "SELECT true FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= %s"
            wait_for("the standby to catch up", lambda: conn.execute(query, [written]).fetchone())
