"""What the clients do: transfers, undos and redos, each entered in the ledger."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

import psycopg
from psycopg.pq import TransactionStatus

import undodb
from benchmarks.faults import bank
from benchmarks.faults.ledger import KEYED, TASK, Attempt, Ledger, Outcome, Transfer
from benchmarks.faults.receipts import issue_receipt


class Client:
    """An application that knows nothing of the wrapper. `life` tells it from its killed forerunners."""

    role: ClassVar[str] = "application"

    def __init__(self, name: str, dsn: str, ledger: Ledger, seed: int, life: int = 0) -> None:
        self.name = name
        self.dsn = dsn
        self.ledger = ledger
        self.random = random.Random(f"{seed}/{name}/{life}")
        self._life = life
        self._count = 0
        self._conn: Any = None
        self.unanswered: Attempt | None = None
        """Its last attempt, or its forerunner's, if that is in doubt."""
        # A transfer in doubt is never undone, so that the table shows how its last attempt ended.
        self._reversible: list[Attempt] = []

    @property
    def conn(self) -> Any:
        if self._conn is None:
            # PgBouncer before 1.21 cannot follow prepared statements.
            unprepared = {"prepare_threshold": None} if self.name.startswith("pooled") else {}
            self._conn = self.connect(autocommit=True, application_name=self.name, **unprepared)
        return self._conn

    def connect(self, **options: Any) -> bank.Connection:
        return psycopg.connect(self.dsn, **options)

    def close(self) -> None:
        if self._conn is not None:
            self._conn.close()
            self._conn = None

    def jobs(self) -> dict[Callable[[], None], int]:
        """What it does, and how often."""
        return {self.transfer_in_one: 3, self.transfer_in_three: 3, self.change_mind: 1, self.reverse: 3}

    def work(self) -> bool:
        """Do one job, and return whether the connection is still good."""
        with suppress(psycopg.Error):
            self.conn  # noqa: B018  # A failure to connect is no attempt.
            jobs = self.jobs()
            [job] = self.random.choices(list(jobs), list(jobs.values()))
            job()
        if self._conn is None or self._conn.info.transaction_status != TransactionStatus.IDLE:
            self.close()
        return self._conn is not None

    def new_transfer(self) -> Transfer:
        self._count += 1
        source, target = self.random.sample(range(1, bank.ACCOUNTS + 1), 2)
        return Transfer(f"{self.name}.{self._life}.{self._count}", source, target, self.random.randint(1, 99))

    def transfer_in_one(self) -> None:
        transfer = self.new_transfer()
        with self.ledger.attempt(self.name, f"{self.role}'s statement", [transfer]) as attempt:
            attempt.handle = self.handle_of(self.conn.execute(bank.IN_ONE_STATEMENT, transfer._asdict()))
        self._remember(attempt)

    def transfer_in_three(self, *, commits: bool = True) -> None:
        transfer = self.new_transfer()
        with (
            self.ledger.attempt(self.name, f"{self.role}'s transaction", [transfer]) as attempt,
            self.conn.transaction(force_rollback=not commits),
        ):
            for statement in bank.IN_THREE_STATEMENTS:
                cursor = self.conn.execute(statement, transfer._asdict())
            attempt.handle = self.handle_of(cursor)
            if not commits:
                attempt.outcome = Outcome.FAILED
        self._remember(attempt)

    def change_mind(self) -> None:
        self.transfer_in_three(commits=False)

    def reverse(self) -> None:
        """Undo a recent transfer, or redo one by undoing its undo. Others' later transfers may conflict."""
        if not self._reversible:
            return
        earlier = self._reversible.pop(self.random.randrange(len(self._reversible)))
        kind = "redo" if earlier.removes else "undo"
        with self.ledger.attempt(self.name, kind, earlier.transfers, removes=not earlier.removes) as attempt:
            # A merge always takes the way through the temporary work tables.
            attempt.handle = self.undo(str(earlier.handle), self.random.choice(["fail", "fail", "merge"]))
        self._remember(attempt)

    def handle_of(self, cursor: Any) -> str | None:
        if self.conn.info.transaction_status == TransactionStatus.IDLE:
            return None  # Its transaction is over, and only the wrapper would have asked in time.
        [(handle,)] = self.conn.execute("SELECT undodb.current_handle()")
        return str(handle)

    def undo(self, handle: str, on_conflict: str) -> str | None:
        [(result,)] = self.conn.execute("SELECT undodb.undo(%s, %s)", [handle, on_conflict])
        return str(result["handle"])

    def _remember(self, attempt: Attempt) -> None:
        if attempt.outcome is Outcome.ACKNOWLEDGED and attempt.handle:
            self._reversible = [*self._reversible[-3:], attempt]


class Agent(Client):
    """The same through the wrapper and an agent role. Work under a key is sent again if it is in doubt."""

    role = "agent"

    def connect(self, **options: Any) -> bank.Connection:
        return undodb.connect(self.dsn, actor=self.name, **options)

    def jobs(self) -> dict[Callable[[], None], int]:
        retries = {KEYED: self.transfer_with_key, TASK: self.run_task}
        if self.unanswered and self.unanswered.kind in retries:
            earlier, self.unanswered = self.unanswered, None
            return {partial(retries[earlier.kind], earlier.transfers): 1}
        return super().jobs() | {self.transfer_with_key: 3, self.run_task: 3}

    def transfer_with_key(self, again: Sequence[Transfer] = ()) -> None:
        [transfer] = again or [self.new_transfer()]
        with self._attempt_to_repeat(KEYED, [transfer]) as attempt:
            key = transfer.reference
            cursor = self.conn.execute(bank.IN_ONE_STATEMENT, transfer._asdict(), idempotency_key=key)
            attempt.handle = self.handle_of(cursor)
        self._remember(attempt)

    def run_task(self, again: Sequence[Transfer] = ()) -> None:
        """Two transfers and a receipt. Its transfers decide its options, so that a retry has the same."""
        first, second = again or [self.new_transfer(), self.new_transfer()]
        has_key, is_staged, is_kept = first.amount % 2 == 0, first.amount % 5 == 0, second.amount % 3 > 0
        if again and not has_key:
            return
        goal = first.reference
        task = self.conn.task(
            goal, key=goal if has_key else None, rules=[lambda _: is_kept], staged=is_staged
        )
        with self._attempt_to_repeat(TASK, [first, second]) as attempt:
            try:
                with task:
                    self.conn.execute(bank.AS_A_STEP, first._asdict())
                    issue_receipt(str(self.ledger.path.parent), goal)
                    self.conn.execute(bank.AS_A_STEP, second._asdict())
            except psycopg.Error:
                if hasattr(task, "handle") and task.state in ("open", "kept"):
                    attempt.outcome = Outcome.IN_DOUBT
                raise

    @contextmanager
    def _attempt_to_repeat(self, kind: str, transfers: Sequence[Transfer]) -> Iterator[Attempt]:
        try:
            with self.ledger.attempt(self.name, kind, transfers) as attempt:
                yield attempt
        finally:
            self.unanswered = attempt if attempt.outcome is Outcome.IN_DOUBT else None

    def handle_of(self, cursor: Any) -> str | None:
        return str(cursor.action.transaction)

    def undo(self, handle: str, on_conflict: str) -> str | None:
        return str(self.conn.undo(handle, on_conflict).handle)
