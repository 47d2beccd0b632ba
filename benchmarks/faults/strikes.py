"""The faults, and the moments at which they are aimed."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum

import psycopg
from psycopg import sql

from benchmarks.faults.cluster import Cluster
from benchmarks.faults.crew import MEMBERS, WORKER, Crew
from benchmarks.faults.ledger import Attempt, Ledger, Outcome, Strike
from benchmarks.faults.waiting import Stuck, wait_for

_TRIES = 20
_AIM_SECONDS = 5

_WRITERS_WAITING = """
    SELECT application_name FROM pg_stat_activity JOIN pg_locks USING (pid)
    WHERE wait_event = %s AND application_name = ANY (%s) AND backend_xid IS NOT NULL
      AND relation = 'accounts'::regclass AND mode = 'RowExclusiveLock' AND granted
    ORDER BY 1
"""


class Fault(StrEnum):
    SERVER_KILLED = "`kill -9` of Postgres"
    CLIENT_KILLED = "`kill -9` of a client and the worker"
    POOLER_KILLED = "`kill -9` of PgBouncer"
    CONNECTIONS_DROPPED = "connections dropped"
    TIME_OUTS = "statement time-outs"
    PROMOTION = "standby promoted"


class Aim(StrEnum):
    WRITE = "mid-write"
    """A client has moved the money, and a lock keeps it from entering the transfer."""
    COMMIT = "mid-commit"
    """A commit is on the primary's disk, and a stall keeps it from the standby, so nobody has been told."""
    ANY = "at random"


def plan(*, at_random: bool) -> list[tuple[Fault, Aim]]:
    """One round. A time-out picks its own moment, and cannot strike a commit."""
    aims = list(Aim) if at_random else [Aim.WRITE, Aim.COMMIT]
    return [(fault, aim) for fault in Fault for aim in ([Aim.ANY] if fault is Fault.TIME_OUTS else aims)]


def casualties(strike: Strike) -> list[Attempt]:
    """The work that a strike cut short."""
    if strike.fault == Fault.TIME_OUTS:
        return [each for each in strike.exposed if each.error == psycopg.errors.QueryCanceled.sqlstate]
    return [each for each in strike.exposed if each.outcome is Outcome.IN_DOUBT]


class Striker:
    def __init__(self, cluster: Cluster, crew: Crew, ledger: Ledger, seed: int) -> None:
        self._cluster = cluster
        self._crew = crew
        self._ledger = ledger
        self._random = random.Random(seed)

    def strike(self, fault: Fault, aim: Aim) -> None:
        """Strike and recover, and again if no work was cut short."""
        names = [name for name in MEMBERS if fault is not Fault.POOLER_KILLED or name.startswith("pooled")]
        for _ in range(_TRIES):
            with self._aimed(aim, names) as victim:
                if victim is None:
                    continue
                with self._ledger.strike(fault, aim) as strike:
                    recover = self._inflict(fault, victim, strike)
            recover()
            self._crew.await_progress()
            if casualties(strike):
                return

    @contextmanager
    def _aimed(self, aim: Aim, names: list[str]) -> Iterator[str | None]:
        """Hold one of these clients at that moment, and name it. None if none got there."""
        if aim is Aim.ANY:
            time.sleep(self._random.uniform(0, 0.05))
            yield self._random.choice(names)
            return
        with ExitStack() as stack:
            watcher = stack.enter_context(self._cluster.administer())
            if aim is Aim.WRITE:
                blocker = self._cluster.administer()
                stack.callback(blocker.close)
                # A lock that has yet to be granted holds the writers up just as well.
                blocker.pgconn.send_query(b"BEGIN; LOCK transfers IN SHARE MODE")
            else:
                stack.enter_context(self._cluster.replication.stalled())
            wanted = ["relation" if aim is Aim.WRITE else "SyncRep", names]
            waiting = []
            with suppress(Stuck):
                waiting = wait_for(
                    "a writer", lambda: watcher.execute(_WRITERS_WAITING, wanted).fetchall(), _AIM_SECONDS
                )
            yield self._random.choice(waiting)[0] if waiting else None

    def _inflict(self, fault: Fault, victim: str, strike: Strike) -> Callable[[], None]:
        """Returns what recovers from it."""
        cluster = self._cluster
        match fault:
            case Fault.SERVER_KILLED | Fault.PROMOTION:
                cluster.primary.kill()
                cluster.replication.cut()  # What the stall held back dies with the primary.
                return cluster.fail_over if fault is Fault.PROMOTION else cluster.restart
            case Fault.CLIENT_KILLED:
                self._crew.kill(victim)
                self._crew.replace(WORKER)
                return lambda: self._crew.start(victim)
            case Fault.POOLER_KILLED:
                cluster.pooler.kill()
                return cluster.pooler.start
            case Fault.CONNECTIONS_DROPPED:
                cluster.front.cut()
                return lambda: None
            case Fault.TIME_OUTS:
                self._time_out(strike)
                return lambda: None

    def _time_out(self, strike: Strike) -> None:
        """Lower every session's time-out until statements are cancelled inside undodb's own functions."""

        def has_struck() -> bool:
            self._set_time_out(self._random.choice([1, 2, 3, 5, 8, 13]))
            self._ledger.read()
            return sum(each.is_inside_undodb for each in casualties(strike)) >= 10

        wait_for("statements to time out", has_struck)
        self._set_time_out(0)

    def _set_time_out(self, milliseconds: int) -> None:
        with self._cluster.administer() as conn:
            conn.execute(sql.SQL("ALTER SYSTEM SET statement_timeout = {}").format(milliseconds))
            conn.execute("SELECT pg_reload_conf()")
