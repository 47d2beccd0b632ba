"""The checks. The ledger and the bank's tables say what committed, and only then is undodb asked."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import undodb
from benchmarks.faults import bank
from benchmarks.faults.ledger import TASK, Attempt, Outcome, Transfer

_HISTORY = """
    SELECT h.transaction, h.handle, d.table_name, d.before, d.after
    FROM undodb.history h LEFT JOIN LATERAL undodb.diff(h.handle) d ON true
    WHERE h.rows > 0 OR NOT EXISTS (SELECT FROM undodb.effects e WHERE h.handle IN (e.handle, e.undone_by))
"""
_LATEST_TASKS = (
    "SELECT DISTINCT ON (goal) goal, state, remaining FROM undodb.tasks ORDER BY goal, created_at DESC"
)
_IN_EFFECT = """
    SELECT transaction FROM undodb.history WHERE undoes IS NULL AND undone_by IS NULL AND rows > 0
    GROUP BY transaction ORDER BY max(created_at) DESC
"""


class Change(NamedTuple):
    """A transfer's making or removal."""

    transfer: Transfer
    removes: bool

    def __str__(self) -> str:
        return f"the {'removal' if self.removes else 'making'} of {self.transfer.reference}"


@dataclass
class Entry:
    """What the history holds of one transaction."""

    handles: set[str] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    moved: Counter[int] = field(default_factory=Counter)


class Audit:
    """Each check yields what is wrong. The clients must have stopped.

    `set_up` are the transactions that the history held before the clients started.
    """

    def __init__(self, conn: bank.Connection, attempts: list[Attempt], set_up: Collection[str] = ()) -> None:
        self._conn = conn
        self._attempts = attempts
        rows = conn.execute("SELECT reference, source, target, amount FROM transfers")
        self._present = Counter(Transfer(*row) for row in rows)
        self.committed: Counter[Change] = Counter()
        self.committed_in_doubt: list[Attempt] = []
        self.undone = 0
        self._expected: Counter[Transfer] = Counter()
        self.task_states: Counter[str] = Counter()
        self._steps = Counter(reference for (reference,) in conn.execute("SELECT reference FROM steps"))
        self._tasks: dict[tuple[Transfer, ...], list[Attempt]] = defaultdict(list)
        lone: dict[tuple[Transfer, ...], list[Attempt]] = defaultdict(list)
        for attempt in attempts:
            (self._tasks if attempt.kind == TASK else lone)[tuple(attempt.transfers)].append(attempt)
        for (transfer,), its_attempts in lone.items():
            self._settle(transfer, its_attempts)
        for transfers, its_attempts in self._tasks.items():
            self._settle_task(transfers, its_attempts)
        self._history = {name: entry for name, entry in _read_history(conn).items() if name not in set_up}
        self._recorded = Counter(change for entry in self._history.values() for change in entry.changes)

    def _settle(self, transfer: Transfer, attempts: list[Attempt]) -> None:
        """Only a transfer's last attempts can be in doubt, so its row says whether one of them committed."""
        exists, doubtful = False, None
        for attempt in attempts:
            if attempt.removes != exists:
                continue
            if attempt.outcome is Outcome.ACKNOWLEDGED:
                self.committed[Change(transfer, exists)] += 1
                exists, doubtful = not exists, None
            elif attempt.outcome is Outcome.IN_DOUBT:
                doubtful = attempt
        if doubtful and exists != (transfer in self._present):
            self.committed[Change(transfer, exists)] += 1
            self.committed_in_doubt.append(doubtful)
            exists = not exists
        self._expected[transfer] = int(exists)

    def _settle_task(self, transfers: tuple[Transfer, ...], attempts: list[Attempt]) -> None:
        """A worker may roll a task back unseen, and a retry start it afresh, so its commits are counted."""
        for transfer in transfers:
            made = self._steps[transfer.reference]
            self._expected[transfer] = min(self._present[transfer], made, 1)
            self.committed[Change(transfer, False)] = made
            self.committed[Change(transfer, True)] = made - self._expected[transfer]

    def tasks_are_whole(self, receipts: Counter[str]) -> Iterator[str]:
        """Only a conflict with later work, or a lock, may keep a step from being rolled back."""
        ended = {goal: (state, remaining) for goal, state, remaining in self._conn.execute(_LATEST_TASKS)}
        for transfers, attempts in self._tasks.items():
            goal, told = transfers[0].reference, {attempt.outcome for attempt in attempts}
            state, remaining = ended.get(goal, ("never begun", []))
            self.task_states[state] += 1
            if (Outcome.ACKNOWLEDGED in told and state != "kept") or (
                told == {Outcome.FAILED} and state == "kept"
            ):
                yield f"the task {goal} is {state}, and its client was told otherwise"
            obstacles = sum("in conflict" in each or "held the locks" in each for each in remaining)
            expected = (len(transfers), 1) if state == "kept" else (obstacles, 0)
            if (left := (sum(self._present[each] for each in transfers), receipts[goal])) != expected:
                yield f"the task {goal} is {state}, with {left[0]} transfers and {left[1]} receipts"
            elif state == "open" or len(remaining) > obstacles:
                yield f"the task {goal} is {state}: {remaining}"

    def tables_match_the_ledger(self) -> Iterator[str]:
        for transfer in self._expected.keys() | self._present.keys():
            if (found := self._present[transfer]) != (expected := self._expected[transfer]):
                yield f"{transfer.reference} has {found} rows, and the ledger says {expected}"
        moved = _movements(Change(transfer, False) for transfer in self._present.elements())
        for account, balance in self._conn.execute("SELECT id, balance FROM accounts"):
            if balance != (expected := bank.OPENING_BALANCE + moved[account]):
                yield f"account {account} holds {balance}, and its transfers come to {expected}"

    def committed_changes_have_history(self) -> Iterator[str]:
        for change in self.committed - self._recorded:
            yield f"{change} committed, and has no history"
        by_handle = {handle: entry for entry in self._history.values() for handle in entry.handles}
        for attempt in self._attempts:
            if attempt.handle and attempt.outcome is Outcome.ACKNOWLEDGED:
                change = Change(attempt.transfers[0], attempt.removes)
                if change not in by_handle.get(attempt.handle, Entry()).changes:
                    yield f"{change} was given the handle {attempt.handle}, whose history lacks it"
        for transaction, entry in self._history.items():
            if entry.changes and entry.moved != _movements(entry.changes):
                yield f"the balances in the history of {transaction} do not fit its transfers"

    def uncommitted_changes_have_none(self) -> Iterator[str]:
        for change in self._recorded - self.committed:
            yield f"{change} is in the history more often than it committed"
        for transaction, entry in self._history.items():
            if not entry.changes:
                yield f"the history of {transaction} holds no transfer"

    def undoing_everything_gives(self, start: set[str]) -> Iterator[str]:
        """Newest first. Actions do not commit in the order that they began, so one may need a second pass."""
        remaining = [transaction for (transaction,) in self._conn.execute(_IN_EFFECT)]
        while remaining:
            blocked = self._undo_all(remaining)
            if len(blocked) == len(remaining):
                break
            remaining = blocked
        for transaction in remaining:
            yield f"{transaction} cannot be undone"
        for row in sorted(bank.snapshot(self._conn) ^ start):
            yield f"{row} is {'missing' if row in start else 'left over'}"

    def _undo_all(self, transactions: list[str]) -> list[str]:
        """Returns those that conflict."""
        blocked: list[str] = []
        for transaction in transactions:
            if not self._undo(transaction):
                blocked.append(transaction)
            elif blocked:  # At once, or every older transfer of the same accounts would conflict in turn.
                blocked = [each for each in blocked[:10] if not self._undo(each)] + blocked[10:]
        return blocked

    def _undo(self, transaction: str) -> bool:
        try:
            self._conn.execute("SELECT undodb.undo(%s)", [transaction])
        except undodb.Error:
            return False
        self.undone += 1
        return True


def _movements(changes: Iterable[Change]) -> Counter[int]:
    moved: Counter[int] = Counter()
    for transfer, removes in changes:
        amount = -transfer.amount if removes else transfer.amount
        moved.update({transfer.source: -amount, transfer.target: amount})
    return moved


def _read_history(conn: bank.Connection) -> dict[str, Entry]:
    history: dict[str, Entry] = defaultdict(Entry)
    for transaction, handle, table, before, after in conn.execute(_HISTORY):
        entry = history[transaction]
        entry.handles |= {transaction, handle}
        for row, removes in ((before, True), (after, False)):
            if row and table == "public.transfers":
                entry.changes.append(Change(Transfer(*(row[name] for name in Transfer._fields)), removes))
            elif row:
                entry.moved[row["id"]] += -row["balance"] if removes else row["balance"]
    return history
