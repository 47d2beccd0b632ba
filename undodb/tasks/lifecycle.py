"""A task from its beginning to its verdict."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import psycopg
from psycopg import pq

from undodb.drivers.psycopg.driver import AsyncDriver, Driver
from undodb.errors import Refused, TaskRejected
from undodb.gate import scopes, wire
from undodb.gate.calls import checked_key, checked_text
from undodb.gate.flows import FAILURES, Aside, Flow, Sleep
from undodb.gate.journal import Entry, Journal
from undodb.gate.wire import Command
from undodb.models import TaskState, ToolResult
from undodb.tasks import calling, compensating, tools, verifier
from undodb.tasks.compensating import Toolbox
from undodb.tasks.leases import Lease
from undodb.tasks.reading import Reading
from undodb.tasks.running import described
from undodb.tasks.tools import Tool
from undodb.tasks.verifier import Judge, Rule

_BEGIN = b"SELECT undodb._begin_task($1, $2, $3, $4, $5)"
_KEEP = b"SELECT NULL FROM undodb._keep_task($1, $2)"
_ASK = b"SELECT NULL FROM undodb._ask_about_task($1, $2, $3)"
_REJECT = b"SELECT NULL FROM undodb._reject_task($1, $2, $3)"
_PROGRESS = b"""SELECT pg_catalog.jsonb_build_array(state, reasons, remaining) FROM undodb.tasks
    WHERE handle OPERATOR(pg_catalog.=) $1"""
_HAS_WRITTEN = b"SELECT pg_catalog.to_jsonb(pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL)"
_FIRE_TRIGGERS = b"SELECT NULL FROM undodb._fire_deferred('{t}')"
_NOTHING = Command(b"SELECT", prepare=False)
# The server takes a moment to notice that a killed process has gone.
_PATIENCE_SECONDS = 3

DriverT = TypeVar("DriverT", Driver[Any], AsyncDriver[Any])


class Lifecycle(Generic[DriverT]):
    handle: str
    """Undoes the whole task. It is set when the task begins."""

    def __init__(
        self,
        conn: DriverT,
        goal: str,
        key: str | None,
        rules: Iterable[Rule],
        judge: Judge | None,
        staged: bool,
    ) -> None:
        self.goal = checked_text(goal, "A task's goal", 100_000, "Refund order 7")
        self.key = checked_key(key)
        self.state = TaskState.OPEN
        self.reasons: list[str] = []
        """Why it was rolled back, or put to a person."""
        self.remaining: list[str] = []
        """What is left for a worker or a person to do."""
        self._conn: DriverT = conn
        if not isinstance(rules, Iterable):
            raise TypeError("rules is a list, as in rules=rules.usual() or rules=[rules.max_rows(10)].")
        self._rules, self._judge, self._is_staged = verifier.flattened(rules), judge, bool(staged)
        self._reading = Reading()
        self._journal: Journal | None = None
        if not all(map(verifier.is_rule, self._rules)) or not (judge is None or callable(judge)):
            raise TypeError("A rule or a judge is a function of a TaskReport. See undodb.rules for some.")

    def note_read(self, value: object) -> None:
        """Tell the verifier of text or data that the agent read other than by this task's SQL and tools."""
        if self._rules:
            self._reading.note(value)

    def _note_results(self, results: Sequence[wire.Result]) -> None:
        if self._rules:
            self._reading.note_results(results, self._conn._encoding)

    @property
    def _is_running(self) -> bool:
        return self._journal is not None and self._conn._guard.task is self._journal

    @contextmanager
    def _ending(self) -> Iterator[Journal]:
        """The task takes no more steps, and leaves its connection however its end goes."""
        if not (self._journal and self._is_running) or self._journal.is_ending:
            raise Refused("The task has not begun, or has ended. Begin one with conn.task(goal).")
        self._journal.is_ending = True
        try:
            yield self._journal
        finally:
            self._detach()

    def _begin(self) -> Flow[None]:
        conn = self._conn
        conn._check_connection_ok()
        if self._journal or conn._guard.task:
            raise psycopg.ProgrammingError(
                "A connection is in one task at a time, and a task begins once. End it, then make a new one."
            )
        yield from self._leave_transaction()
        self._lease = Lease(conn)
        yield from self._lease.take(conn)
        try:
            found = yield from self._find_way_in()
            if conn._guard.task:
                raise psycopg.ProgrammingError(
                    "Another task has begun on this connection. Give each its own."
                )
            if self._is_staged and found["way"] != "replay":
                yield wire.exchange(conn, [Command(conn._get_tx_start_command())])
        except FAILURES:
            self._lease.stop()
            if not (conn.closed or conn._guard.task):
                yield scopes.discard(conn, scopes.TRANSACTION)
            raise
        self.handle = found["handle"]
        earlier = [Entry(**each) for each in found["calls"]]
        self._journal = conn._guard.task = Journal(
            conn._guard,
            self,
            self.handle,
            self._lease.id,
            bool(self.key),
            self._is_staged,
            found["way"] == "replay",
            earlier,
            self._note_results,
        )
        self.state = TaskState.KEPT if self._journal.is_kept else TaskState.OPEN
        self._was_autocommit, conn._autocommit = conn._autocommit, True

    def _leave_transaction(self) -> Flow[None]:
        """End the transaction that a mere read has opened, with autocommit off."""
        conn = self._conn
        yield wire.settle(conn)
        if scopes.is_idle(conn):
            return
        if (
            conn._autocommit
            or conn._num_transactions
            or self._is_aborted
            or (yield wire.ask(conn, _HAS_WRITTEN))
        ):
            raise psycopg.ProgrammingError(
                "A task cannot begin inside a transaction. Commit or roll back first."
            )
        yield wire.exchange(conn, [scopes.TRANSACTION.keeping])

    @property
    def _is_aborted(self) -> bool:
        return self._conn.pgconn.transaction_status == pq.TransactionStatus.INERROR

    def _find_way_in(self) -> Flow[dict[str, Any]]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        task = (self._conn._guard.actor, self.goal, self.key, self._is_staged, self._lease.id)
        while True:
            found: dict[str, Any] = yield scopes.ask(self._conn, _BEGIN, *task)
            if found["way"] == "roll_back":
                yield from compensating.roll_back(found["handle"], self._lease, Toolbox(tools.defined()))
            elif found["way"] != "wait":
                return found
            elif time.monotonic() < deadline:
                yield Sleep(0.1)
            else:
                raise Refused(
                    f"Another process is running the task under this key ({found['handle']}). "
                    "Try again when it has ended, or when its lease has lapsed."
                )

    def _finish(self) -> Flow[None]:
        with self._ending() as journal:
            try:
                reasons = [] if journal.is_kept else (yield from self._verify_and_keep(journal))
            except Refused as refusal:  # someone has undone it, or paused its actor
                reasons = [str(refusal)]
            except FAILURES as error:
                yield from self._end_after(journal, error)
                raise
            if reasons:
                yield from self._end(journal, reasons)
                raise self._rejection(self.reasons or reasons)
            with suppress(psycopg.Error):  # an error now would pass for the task's own
                yield from self._end(journal, [])

    def _verify_and_keep(self, journal: Journal) -> Flow[list[str]]:
        conn, commit = self._conn, [scopes.TRANSACTION.keeping]
        yield wire.settle(conn)
        if self._is_aborted:
            return ["a statement failed, and left its transaction aborted"]
        if not scopes.is_idle(conn):
            # The verifier must see what deferred triggers write.
            yield wire.ask(conn, _FIRE_TRIGGERS) if journal.is_staged else wire.exchange(conn, commit)
        found = yield from verifier.objections(conn, journal, self._reading, self._rules, self._judge)
        if found.rejections:
            return found.rejections
        if found.questions:
            yield scopes.ask(conn, _ASK, journal.handle, journal.lease, self._sendable(found.questions))
        else:
            yield scopes.ask(conn, _KEEP, journal.handle, journal.lease)
        if not scopes.is_idle(conn):
            yield wire.exchange(conn, commit)
        self.state, self.reasons = TaskState.IN_REVIEW if found.questions else TaskState.KEPT, found.questions
        return []

    def _roll_back(self, reason: str) -> Flow[None]:
        with self._ending() as journal:
            yield from self._end(journal, [reason])

    def _exit(self, error: BaseException | None) -> Flow[None]:
        if not self._is_running:
            return
        if error is None:
            yield from self._finish()
            return
        with self._ending() as journal:
            yield from self._end_after(journal, error)

    def _end_after(self, journal: Journal, error: BaseException) -> Flow[None]:
        """The caller gets its own error, whatever becomes of the rollback."""
        try:
            yield from self._end(journal, [described(error)])
        except psycopg.Error as second:
            error.add_note(f"The task {self.handle} is left to a worker to roll back: {described(second)}")
        if self.remaining:
            error.add_note(f"Of the task {self.handle} this remains: {'; '.join(self.remaining)}")

    def _end(self, journal: Journal, reasons: Sequence[str]) -> Flow[None]:
        """Roll back if there are reasons to, and learn how the task stands."""
        # Either command finds out whether the connection is lost. The rest then opens one of its own.
        if not self._conn.closed:
            with suppress(psycopg.OperationalError):
                yield wire.exchange(
                    self._conn, [_NOTHING] if scopes.is_idle(self._conn) else scopes.TRANSACTION.discarding
                )
        self._conn._guard.task = None  # what a compensation writes is no step of the task
        if reasons:
            yield scopes.aside(_REJECT, journal.handle, journal.lease, self._sendable(reasons))
            yield from compensating.roll_back(journal.handle, self._lease, Toolbox.of(journal))
        yield from self._learn_state()
        yield Aside(self._lease.release)

    def _learn_state(self) -> Flow[None]:
        if progress := (yield scopes.aside(_PROGRESS, self.handle)):
            state, self.reasons, self.remaining = progress
            self.state = TaskState(state)

    def _sendable(self, reasons: Sequence[str]) -> str:
        return wire.array([sendable(reason, self._conn._encoding) for reason in reasons])

    def _detach(self) -> None:
        self._lease.stop()
        if self._is_running:  # its end was itself interrupted
            self._conn._guard.task = None
            if not scopes.is_idle(self._conn):  # nothing may commit what has had no verdict
                self._conn.pgconn.finish()
        self._conn._autocommit = self._was_autocommit

    def _rejection(self, reasons: list[str]) -> TaskRejected:
        outcome = "All that it did has been taken back."
        if self.state is not TaskState.ROLLED_BACK:
            outcome = f"This remains: {'; '.join(self.remaining)}. See: undodb task show {self.handle}"
        rejected = TaskRejected(f"The task was rejected: {'; '.join(reasons).rstrip('.')}. {outcome}")
        rejected.task, rejected.state = self.handle, self.state
        rejected.reasons, rejected.remaining = reasons, self.remaining
        return rejected

    def _calling(
        self, conn: Any, tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Flow[ToolResult]:
        if not self._is_running:
            raise Refused(
                f"The task has ended, so {tool.name} was not called. Call it before the task's end."
            )
        return (yield from calling.call(conn, tool, args, kwargs))


def sendable(text: str, encoding: str) -> str:
    return text.replace("\0", "").encode(encoding, "backslashreplace").decode(encoding)
