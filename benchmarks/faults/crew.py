"""The clients as processes, so that they can be killed."""

import multiprocessing
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.faults.clients import Agent, Client
from benchmarks.faults.cluster import Cluster
from benchmarks.faults.ledger import Ledger, Outcome
from benchmarks.faults.waiting import Stuck, wait_for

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
        self._lives: Counter[str] = Counter()
        # Forked from a process that has done the imports, a killed client is back at once.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__])

    def start(self, name: str) -> None:
        self._lives[name] += 1
        dsn = self._cluster.dsn(MEMBERS[name].role, pooled=name.startswith("pooled"))
        client = MEMBERS[name](name, dsn, Ledger(self._ledger.path), self._seed, self._lives[name])
        arguments = (client, self._stop_file, self._pause)
        process = self._context.Process(target=_work_until, args=arguments, daemon=True)
        process.start()
        self._processes[name] = process

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.join()
        self._ledger.note_death(name)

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
        self._stop_file.touch()
        wait_for("the clients to finish", lambda: not any(p.is_alive() for p in self._processes.values()))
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
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and not stop_file.exists():
        time.sleep(pause if client.work() else 0.1)
    client.close()
