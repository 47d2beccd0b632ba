"""Runs a script that has transaction control in it, by Postgres's rules. Each body in it is one action."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from undodb._postgres import AnyError
from undodb.classify import Statement
from undodb.classify.lexer import tokens
from undodb.errors import Error, Refused
from undodb.gate import previews, scopes, wire
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.routes import Done
from undodb.gate.shapes import ENDS_TRANSACTION
from undodb.gate.state import State
from undodb.gate.wire import Command, Result
from undodb.models import Action

RunBody = Callable[[AnyConnection, Call, str | None], Flow[Done]]

_CANCELLED = "57014"


def run(state: State, conn: AnyConnection, call: Call, run_body: RunBody, approval: str | None) -> Flow[Done]:
    if call.shape.has_more and approval is None:
        order = call.shape.order_as_one_transaction()
        joined = call.reordered(order) if order else None
        if joined and (call.key or (yield from _would_be_held(state, conn, joined))):
            done = yield from _Run(conn, run_body).script(joined, None)
            results = [result for _, result in sorted(zip(order, done.results, strict=False))]
            return done._replace(results=results)
        if call.key:
            raise Refused("A key stands for one action, and this script is several. Send them one by one.")
    return (yield from _Run(conn, run_body).script(call, approval))


def _would_be_held(state: State, conn: AnyConnection, joined: Call) -> Flow[bool]:
    """A person is asked before any of it commits, and approves all of it at once."""
    try:
        return (yield from previews.preview(state, conn, joined)).needs_approval
    except AnyError as error:
        if isinstance(error, Error) or error.sqlstate in (None, _CANCELLED):
            raise
    # It may need its commits, as a new enum label does. If it is simply wrong, it fails again.
    yield scopes.discard(conn, scopes.SAVEPOINT)
    return False


@dataclass
class _Run:
    conn: AnyConnection
    run_body: RunBody
    results: list[Result] = field(default_factory=list)
    actions: list[Callable[[], Action]] = field(default_factory=list)
    savepoints: dict[str | None, int] = field(default_factory=dict)
    """How many actions there were at each savepoint, and under None at the last commit."""
    is_implicit: bool = False
    """The open transaction is one that Postgres would have begun for the script, and would end with it."""
    committed: int = 0
    """How many statements."""

    def script(self, call: Call, approval: str | None) -> Flow[Done]:
        conn, was_idle = self.conn, self.conn._is_idle
        try:
            done = yield from self._part(call, approval)
            while call.shape.has_more:
                call = call.rest()
                done = yield from self._part(call, None)
            if self.is_implicit:
                yield wire.exchange(conn, [scopes.TRANSACTION.keeping])
        except AnyError as error:
            if self.is_implicit or ((was_idle or self.committed) and isinstance(error, Error)):
                yield scopes.discard(conn, scopes.TRANSACTION)
            if self.committed and isinstance(error, Error):
                error.args = (f"{error} {self._what_stays()}",)
            raise
        last = self.actions.pop() if self.actions else None
        return Done(self.results, last, done.replayed_rows, tuple(self.actions))

    def _part(self, call: Call, approval: str | None) -> Flow[Done]:
        shape, statements = call.shape, call.shape.script.statements
        yield from self._send(call.leading, statements[: shape.start])
        if call.trailing and self.conn._is_idle:
            yield wire.exchange(self.conn, [scopes.TRANSACTION.opening])
            self.is_implicit = True
        done = yield from self.run_body(self.conn, call, approval)
        self.results += done.results
        self.actions += filter(None, [done.make_action])
        yield from self._send(call.trailing, statements[shape.end : shape.rest])
        return done

    def _send(self, commands: Sequence[Command], statements: Sequence[Statement]) -> Flow[None]:
        for command, statement in zip(commands, statements, strict=True):
            self.results += yield wire.exchange(self.conn, [command])
            self._note(statement)

    def _note(self, statement: Statement) -> None:
        command = statement.command
        savepoint = [*tokens(statement.text)][-1].name if command in ("SAVEPOINT", "ROLLBACK TO") else None
        if command.startswith("ROLLBACK"):
            del self.actions[self.savepoints.get(savepoint, 0) :]
        elif command in ("SAVEPOINT", "COMMIT", "PREPARE TRANSACTION"):
            self.savepoints[savepoint] = len(self.actions)
        if command == "COMMIT":
            self.committed = len(self.results)
        self.is_implicit &= command != "BEGIN" and command not in ENDS_TRANSACTION

    def _what_stays(self) -> str:
        handles = ", ".join(make().handle for make in self.actions[: self.savepoints[None]])
        return (
            f"That concerns only the rest of the script: its first {self.committed} statements are committed"
            f"{handles and f' (handles: {handles})'}, so leave them out."
        )
