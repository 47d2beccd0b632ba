"""Which actions belong to which session or connection, and which of them a rollback has taken away."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn
from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from undodb.models import Action

MAX_ACTIONS = 10_000
"""For one session or connection, so that one which lives for ever does not grow for ever."""


@dataclass(slots=True)
class _Entry:
    action: Action
    is_rolled_back: bool = False


@dataclass(eq=False)
class Log:
    """The actions of one session or connection."""

    entries: deque[_Entry] = field(default_factory=lambda: deque(maxlen=MAX_ACTIONS))
    sessions: set["Log"] = field(default_factory=set)
    """For a connection, the sessions that have a transaction on it now."""
    connections: set["Log"] = field(default_factory=set)
    """For a session, the reverse."""

    def add(self, entry: _Entry) -> None:
        # Rolled-back work is the newest, and must not push out what stands.
        while self.entries and self.entries[-1].is_rolled_back:
            self.entries.pop()
        self.entries.append(entry)
        for session in self.sessions:
            session.add(entry)

    def standing(self) -> list[Action]:
        return [entry.action for entry in self.entries if not entry.is_rolled_back]


_LOGS: WeakKeyDictionary[Session | Connection, Log] = WeakKeyDictionary()


def log_of(owner: Session | Connection) -> Log:
    return _LOGS.get(owner) or _LOGS.setdefault(owner, Log())


@event.listens_for(Session, "after_begin")
def _join(session: Session, _: SessionTransaction, connection: Connection) -> None:
    if connection.dialect.driver == "undodb":
        log_of(connection).sessions.add(log_of(session))
        log_of(session).connections.add(log_of(connection))


@event.listens_for(Session, "after_transaction_end")
def _leave(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None and (log := _LOGS.get(session)):
        while log.connections:
            log.connections.pop().sessions.discard(log)


@dataclass
class Ledger:
    """The `on_action` of one database connection, which the pool lends to one borrower after another."""

    pgconn: PGconn
    on_action: Callable[[Action], object] | None
    """The application's own."""
    borrower: Log | None = None
    uncommitted: list[_Entry] = field(default_factory=list)

    def __call__(self, action: Action) -> object:
        if self.borrower:
            entry = _Entry(action)
            self.borrower.add(entry)
            if self.in_transaction:
                self.uncommitted.append(entry)
        return self.on_action(action) if self.on_action else None

    @property
    def in_transaction(self) -> bool:
        return self.pgconn.transaction_status not in (TransactionStatus.IDLE, TransactionStatus.UNKNOWN)

    @property
    def is_aborted(self) -> bool:
        return self.pgconn.transaction_status == TransactionStatus.INERROR

    def end(self, *, committed: bool) -> None:
        for entry in self.uncommitted:
            entry.is_rolled_back = not committed
        self.uncommitted.clear()

    def drop_rolled_back(self, count: int, exists: Callable[[str], bool]) -> int:
        """A rollback takes the newest of the first `count` uncommitted actions. Returns how many are left."""
        while count and not exists(self.uncommitted[count - 1].action.handle):
            count -= 1
            self.uncommitted.pop(count).is_rolled_back = True
        return count
