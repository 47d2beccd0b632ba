"""Runs a client's statements through the gate, within the transactions that Postgres would give them."""

from contextlib import suppress
from typing import Any, cast

from undodb._postgres import AnyError
from undodb.classify import Name
from undodb.drivers.proxy import copying, messages
from undodb.drivers.proxy.output import Output, Result
from undodb.drivers.proxy.portals import Description, Portal, Statement
from undodb.drivers.proxy.runner import Runner
from undodb.errors import Unreadable
from undodb.gate import copies, scopes, verdicts, wire
from undodb.gate.calls import Call
from undodb.gate.flows import Flow
from undodb.gate.guard import Guard
from undodb.gate.routes import Done
from undodb.gate.shapes import ENDS_TRANSACTION
from undodb.gate.verdicts import Outline
from undodb.gate.wire import Command, Dialogue, Exchange

_READ_ONLY = Command(b"SET LOCAL transaction_read_only = on")
_SET_LAST_HANDLE = b"SELECT NULL FROM pg_catalog.set_config('undodb.last_handle', $1, false)"
_CURRENT_HANDLE = Name("undodb", "current_handle")
_ALREADY_IN_TRANSACTION = b"C25001\0"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Statements:
    def __init__(self, runner: Runner, guard: Guard) -> None:
        self._run, self._backend, self._guard = runner.run, runner.backend, guard
        self._is_implicit = False
        """The open transaction is ours. It stands for the one that lasts until the client's next Sync."""
        self._last_handle = ""

    def read(self, command: Command) -> Call:
        """Bad syntax is reported in the server's own words, where it agrees."""
        try:
            return Call.of(self._backend, [command])
        except Unreadable:
            try:
                self._run(self._describing(Statement(command.query)))
            except AnyError as error:
                if messages.POSITION in messages.fields_of(error, "ascii") or error.sqlstate == "22021":
                    raise error from None
            raise

    def describe(self, subject: Statement | bytes) -> Result:
        """Parse a statement on the server, or look up a cursor by its name."""
        if isinstance(subject, bytes) or not self.read(Command(subject.text)).shape.body:
            [result] = self._backend.exchange(Exchange([Command(b"", origin=Description(subject))]))
            return result
        return cast(Result, self._run(self._describing(subject)))

    def _describing(self, statement: Statement) -> Dialogue[wire.Result]:
        """Parsing can run code, such as a domain's check for an array literal, so it is done read-only."""
        scope = scopes.TRANSACTION if self._backend._is_idle else scopes.SAVEPOINT
        asking = Command(b"", origin=Description(statement))
        try:
            results = yield Exchange([scope.opening, _READ_ONLY, asking, *scope.discarding])
        except AnyError as error:
            yield from scopes.recover(self._backend, scope, error)
            raise
        return results[2]

    def run(self, call: Call, output: Output, *, is_last: bool) -> list[Any]:
        """`is_last` says that the client's Sync, or the end of its query, comes next."""
        backend, shape = self._backend, call.shape
        controls = shape.controls
        if was_idle := backend._is_idle:
            self._guard.note_new_transaction()
            if not (is_last or controls or any(each.outside_transaction for each in shape.script.statements)):
                backend.exchange(Exchange([scopes.TRANSACTION.opening]))
                self._is_implicit = True
        elif self._is_implicit and controls:
            self._meet_control(controls[0], output)
        backend.output = output
        try:
            done = self._judged(call, output)
        except AnyError:
            self._is_implicit |= was_idle and not controls  # A cancel can hit the gate's own rollback.
            raise
        finally:
            backend.output = None
        if shape.is_write or shape.facts.prepared or "ROLLBACK" in controls or "ROLLBACK TO" in controls:
            self._last_handle = ""
        if done.plain_report:
            self._announce(verdicts.plain_outline(done.plain_report, backend._encoding), output)
        elif done.make_action:
            for make_action in (*done.earlier_actions, done.make_action):
                self._announce(verdicts.outline(make_action()), output)
        return done.results

    def _meet_control(self, command: str, output: Output) -> None:
        """BEGIN makes the implicit transaction a block, COMMIT ends it, and a savepoint is an error in it."""
        if command == "BEGIN" or command in ENDS_TRANSACTION:
            self._is_implicit, output.muted = False, _ALREADY_IN_TRANSACTION
        else:
            self.fail()

    def _judged(self, call: Call, output: Output) -> Done:
        backend, shape = self._backend, call.shape
        if shape.copies_with_client and shape.body[0].command == "COPY FROM":
            return self._copy_in(call, output)
        flow = self._guard.execute(backend, call)
        asks_for_handle = self._last_handle and _CURRENT_HANDLE in shape.facts.functions
        if asks_for_handle and backend._is_idle and not (shape.is_write or call.is_script):
            flow = self._showing_last_handle(flow)
        return self._run(flow)

    def _showing_last_handle(self, flow: Flow[Done]) -> Flow[Done]:
        """Its transaction has ended, so `current_handle()` would otherwise not know it."""
        forgetting = wire.ask(self._backend, _SET_LAST_HANDLE, "")
        yield wire.ask(self._backend, _SET_LAST_HANDLE, self._last_handle)
        try:
            done = yield from flow
        except AnyError:
            yield forgetting
            raise
        yield forgetting
        return done

    def _copy_in(self, call: Call, output: Output) -> Done:
        backend = self._backend
        write = self._run(copies.begin(self._guard, backend, call))
        assert write
        try:
            result = copying.copy_in(output.client, backend, copies.command(backend, call))
        except AnyError as error:
            self._run(scopes.recover(backend, write.scope, error))
            raise
        action = self._run(copies.finish(self._guard, write))
        return Done([result], (lambda: action) if action else None)

    def _announce(self, outline: Outline, output: Output) -> None:
        handle, rows, changes, is_undoable = outline
        self._last_handle = handle
        extent = [_counted(rows, "row")] if rows or not changes else []
        if changes:
            extent.append(_counted(changes, "schema change"))
        advice = f"To take it back: SELECT undodb.undo('{handle}')" if is_undoable else "It cannot be undone."
        text = f"undodb handle {handle}: {' and '.join(extent)}. {advice}"
        output.notices.append(messages.notice(text, "ascii"))

    def fetch(self, portal: Portal, output: Output) -> None:
        """More rows from the server's own portal, which only a plain read gets."""
        backend = self._backend
        backend.server.start_sending(messages.execute(portal.server_name, portal.most_rows) + messages.SYNC)
        backend.output, portal.wants_description = output, False
        try:
            output.send(*backend.results([Command(b"", origin=portal)], only_reads=True))
        finally:
            backend.output = None

    def sync(self) -> None:
        """Commit the implicit transaction, if one is open."""
        if self._is_implicit:
            self._backend.exchange(Exchange([scopes.TRANSACTION.keeping]))
            self._is_implicit = False

    def fail(self) -> None:
        """After any error, the gate's too, a transaction can only roll back: clients count on that."""
        backend = self._backend
        self._last_handle = ""
        while not backend._is_idle and (self._is_implicit or not backend._is_aborted):
            with suppress(AnyError):  # a late cancel
                self._run(
                    scopes.discard(backend, scopes.TRANSACTION)
                    if self._is_implicit
                    else scopes.abort(backend)
                )
        self._is_implicit = False
