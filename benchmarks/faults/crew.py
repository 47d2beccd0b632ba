"""The clients and a worker as processes, so that they can be killed."""

import logging
import multiprocessing
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

import psycopg

import undodb
from benchmarks.faults.clients import Agent, Client
from benchmarks.faults.cluster import Cluster
from benchmarks.faults.ledger import Attempt, Ledger, Outcome
from benchmarks.faults.receipts import issue_receipt
from benchmarks.faults.waiting import Stuck, wait_for
from undodb.admin.server import SUPERUSER

WORKER = "worker"
MEMBERS: dict[str, type[Client]] = {
    "agent-1": Agent,
    "application-1": Client,
    "pooled-agent-1": Agent,
    "pooled-agent-2": Agent,
    "pooled-agent-3": Agent,
    "pooled-application-1": Client,
}


class Crew:
    """Each client rests for `pause` seconds between two jobs."""

    def __init__(self, cluster: Cluster, ledger: Ledger, seed: int, pause: float) -> None:
        self._pause = pause
        self._cluster = cluster
        self._ledger = ledger
        self._seed = seed
        self._stop_file = ledger.path.with_name("stop")
        self._processes: dict[str, BaseProcess] = {}
        self._unanswered: dict[str, Attempt | None] = {}
        self._lives: Counter[str] = Counter()
        # Forked from a process that has done the imports, a killed client is back at once.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])

    def start(self, name: str) -> None:
        if name == WORKER:
            work = partial(_serve, self._cluster.dsn(SUPERUSER, pooled=True))
        else:
            self._lives[name] += 1
            dsn = self._cluster.dsn(MEMBERS[name].role, pooled=name.startswith("pooled"))
            client = MEMBERS[name](name, dsn, Ledger(self._ledger.path), self._seed, self._lives[name])
            client.unanswered = self._unanswered.get(name)
            work = partial(_work_until, client, self._stop_file, self._pause)
        self._processes[name] = self._context.Process(target=_quietly, args=[work], daemon=True)
        self._processes[name].start()

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.join()
        self._unanswered[name] = self._ledger.note_death(name)

    def replace(self, name: str) -> None:
        self.kill(name)
        self.start(name)

    def await_progress(self, attempts: int = 1) -> None:
        """Wait until every client has had that many more attempts acknowledged."""
        self._ledger.read()
        start = len(self._ledger.attempts)

        def has_progressed() -> bool:
            self._require_alive()
            self._ledger.read()
            done = Counter(
                a.client for a in self._ledger.attempts[start:] if a.outcome is Outcome.ACKNOWLEDGED
            )
            return all(done[name] >= attempts for name in MEMBERS)

        wait_for("every client to get work done", has_progressed)

    def finish(self) -> None:
        """Stop the clients, and leave a worker that is not backing off to settle what they left."""
        self._stop_file.touch()
        self.replace(WORKER)
        wait_for("the clients to finish", lambda: not any(self._processes[n].is_alive() for n in MEMBERS))
        self._require_alive()
        self._ledger.read()

    def close(self) -> None:
        for name in list(self._processes):
            self.kill(name)

    def _require_alive(self) -> None:
        for name, process in self._processes.items():
            if process.exitcode:
                raise Stuck(f"The client {name} crashed. Its traceback is above.")


def _work_until(client: Client, stop_file: Path, pause: float) -> None:
    while _has_parent() and not stop_file.exists():
        time.sleep(pause if client.work() else 0.1)
    client.close()


def _serve(dsn: str) -> None:
    worker = undodb.Worker(dsn, [issue_receipt])
    threading.Thread(target=_stop_with_parent, args=[worker], daemon=True).start()
    while _has_parent():
        with suppress(psycopg.Error):  # It gives up if a fault strikes before it has first connected.
            worker.run()


def _stop_with_parent(worker: undodb.Worker) -> None:
    while _has_parent():
        time.sleep(0.5)
    worker.stop()


def _has_parent() -> bool:
    parent = multiprocessing.parent_process()
    return parent is not None and parent.is_alive()


def _quietly(work: Callable[[], None]) -> None:
    logging.disable(logging.WARNING)  # Every fault would be reported.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    work()
