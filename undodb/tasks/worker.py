"""The worker: sends what is due, compensates, rolls back abandoned tasks and purges."""

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import Any

import psycopg

from undodb.drivers.psycopg.driver import Driver
from undodb.errors import NotInstalled
from undodb.gate import scopes
from undodb.gate.flows import Flow
from undodb.gate.guard import Guard
from undodb.tasks import compensating
from undodb.tasks.compensating import Toolbox
from undodb.tasks.leases import Lease
from undodb.tasks.running import Attempt, described, record
from undodb.tasks.tools import by_name, defined, namesakes, why_not_defined

_GIVE_UP = b"SELECT pg_catalog.to_jsonb(ARRAY(SELECT undodb._give_up_lapsed()))"
_ADOPT = b"SELECT pg_catalog.to_jsonb(undodb._adopt_task($1))"
_PURGE = b"SELECT pg_catalog.to_jsonb(CASE WHEN undodb._caller_is_operator() THEN undodb.purge() ELSE 0 END)"
_INDEX = b"SELECT pg_catalog.to_jsonb(undodb._extend_row_index($1))"
_WANTED_TOOLS = b"""SELECT pg_catalog.to_jsonb(ARRAY(
    SELECT DISTINCT tool FROM undodb.effects WHERE due_at OPERATOR(pg_catalog.<) pg_catalog.now()))"""

_IDLE_SECONDS = 0.25
_LONGEST_RECONNECT_WAIT = 10
_SECONDS_BETWEEN_PURGES = 300
_SECONDS_BETWEEN_INDEXING = 5
_ACTIONS_INDEXED_PER_ROUND = 5000
_EFFECTS_PER_ROUND = 100

_log = logging.getLogger("undodb.worker")


class Worker:
    """Makes one call at a time, so run several for more. `tools` defaults to all that this process defines.

    As an operator it works for every role, and otherwise for its own.
    """

    def __init__(self, conninfo: str = "", tools: Iterable[Callable[..., Any]] | None = None) -> None:
        self._conninfo = conninfo
        self._chosen = None if tools is None else by_name(tools)
        self._stopping = threading.Event()
        self._next_purge = self._next_indexing = 0.0
        self._lacking: set[str] = set()
        self._done: Counter[str] = Counter()
        self._has_connected = False
        self._unrecorded: list[Attempt] = []
        """Attempts whose calls an uncommitted undo has locked."""

    def run_once(self) -> dict[str, int]:
        """Do all that is due now. Returns how many effects reached each state, with `tasks` and `purged`."""
        self._done, self._next_purge, self._next_indexing = Counter(), 0.0, 0.0
        self._serve(once=True)
        return dict(self._done)

    def run(self) -> dict[str, int]:
        """Work until `stop` is called. Once it has connected, it outlasts a lost database."""
        self._done, wait = Counter(), 0.0
        while not self._stopping.wait(wait):
            started = time.monotonic()
            try:
                self._serve(once=False)
            except psycopg.Error as error:
                if not self._has_connected or isinstance(error, NotInstalled):
                    raise
                if time.monotonic() - started > _LONGEST_RECONNECT_WAIT:  # it had been working
                    wait = 0
                wait = min(wait * 2 + _IDLE_SECONDS, _LONGEST_RECONNECT_WAIT)
                _log.warning("Trying again in %.1f s, after %s", wait, described(error))
        return dict(self._done)

    def stop(self) -> None:
        """Have it return once the work at hand is done. A signal handler or another thread may call this."""
        self._stopping.set()

    def _serve(self, *, once: bool) -> None:
        """Each connection has a lease of its own, so that a claim whose answer was lost lapses."""
        with closing(Driver._open(self._conninfo, Guard())) as conn:
            conn._run(conn._check_install())
            self._has_connected = True
            lease = Lease(conn, f"{socket.gethostname()}:{os.getpid()}")
            conn._run(lease.take(conn))
            try:
                while not self._stopping.is_set():
                    if conn._run(self._round(conn, lease)):
                        continue
                    if once and not self._unrecorded:
                        break
                    self._stopping.wait(_IDLE_SECONDS)
            finally:
                with suppress(psycopg.Error):
                    try:
                        conn._run(self._record_late(lease, waits=True))
                    finally:
                        self._unrecorded.clear()  # only their own lease can record them
                        lease.stop()
                    conn._run(lease.release(conn))

    def _round(self, conn: Driver[Any], lease: Lease) -> Flow[bool]:
        """Some of each kind of work, so that none starves. Returns whether there was any."""
        before, known = self._done.total(), Toolbox(defined() if self._chosen is None else self._chosen)
        yield from self._record_late(lease, waits=False)
        for handle in (yield scopes.ask(conn, _GIVE_UP)):
            self._done["unknown"] += 1
            _log.warning("%s was left unanswered, and needs a person. See: undodb effect list", handle)
        for _ in range(_EFFECTS_PER_ROUND):
            if self._stopping.is_set() or conn.closed:
                break
            if not (attempt := (yield from compensating.attempt_next(lease, known, waits=False))):
                break
            self._note(attempt)
        if not self._stopping.is_set() and (task := (yield scopes.ask(conn, _ADOPT, lease.id))):
            _log.info("Rolling back the task %s, which was abandoned or whose review went unanswered", task)
            for attempt in (yield from compensating.roll_back(task, lease, known)):
                self._note(attempt)
            self._done["tasks"] += 1
        if time.monotonic() >= self._next_purge:
            yield from self._keep_house(conn, known)
        is_behind = time.monotonic() >= self._next_indexing and (yield from self._index_rows(conn))
        return is_behind or self._done.total() > before

    def _index_rows(self, conn: Driver[Any]) -> Flow[bool]:
        """Add a batch of actions to the index of rows' versions. Returns whether more are waiting."""
        if (yield scopes.ask(conn, _INDEX, _ACTIONS_INDEXED_PER_ROUND)) >= _ACTIONS_INDEXED_PER_ROUND:
            return True
        self._next_indexing = time.monotonic() + _SECONDS_BETWEEN_INDEXING
        return False

    def _record_late(self, lease: Lease, *, waits: bool) -> Flow[None]:
        for _ in range(len(self._unrecorded)):
            attempt = yield from record(lease, self._unrecorded[0], waits=waits)
            del self._unrecorded[0]
            self._note(attempt)

    def _keep_house(self, conn: Driver[Any], known: Toolbox) -> Flow[None]:
        if purged := (yield scopes.ask(conn, _PURGE)):
            self._done["purged"] += purged
            return
        self._next_purge = time.monotonic() + _SECONDS_BETWEEN_PURGES
        wanted = set((yield scopes.ask(conn, _WANTED_TOOLS)))
        for name in sorted(wanted - known.by_name.keys() - self._lacking):
            self._lacking.add(name)
            advice = why_not_defined(name) if name in namesakes() else "Give it the tool's module."
            _log.warning("Calls of %s are due, and this worker lacks that tool. %s", name, advice)

    def _note(self, attempt: Attempt) -> None:
        if attempt.unrecorded:
            self._unrecorded.append(attempt)
            return
        state = attempt.state or "taken_over"
        self._done[str(state)] += 1
        if attempt.error:
            _log.warning("%s %s: %s, after %s", attempt.tool, attempt.handle, state, described(attempt.error))
        else:
            _log.info("%s %s: %s", attempt.tool, attempt.handle, state)
