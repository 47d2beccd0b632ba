"""Answers each message of the simple and the extended protocol, and keeps the names that they use."""

from undodb._postgres import AnyError, error_for
from undodb.classify.lexer import tokens
from undodb.drivers.proxy import messages
from undodb.drivers.proxy.backend import Backend
from undodb.drivers.proxy.channels import Channel
from undodb.drivers.proxy.messages import INT32, Violation
from undodb.drivers.proxy.output import Output, Rest, Result
from undodb.drivers.proxy.portals import Portal, Statement
from undodb.drivers.proxy.statements import Statements
from undodb.errors import Refused
from undodb.gate.calls import Call
from undodb.gate.wire import Command

_SYNC, _BIND, _DESCRIBE = b"SBD"
_STATEMENT = ord("S")


class Answers:
    """A public method takes a message's body. It raises the error that the client is to be sent."""

    def __init__(self, client: Channel, backend: Backend, gate: Statements) -> None:
        self._client, self._backend, self._gate = client, backend, gate
        self._statements: dict[bytes, Statement] = {}
        self._portals: dict[bytes, Portal] = {}
        self._just_parsed: tuple[Statement, Result] | None = None

    def send_ready(self) -> None:
        if self._portals and self._backend._is_idle:
            self._portals.clear()
        self._client.write(messages.READY[self._backend.status])
        self._client.flush()

    def query(self, body: bytes) -> None:
        text = messages.only_string(body)
        self._statements.pop(b"", None)
        self._drop_portal(b"")
        portal = Portal(Statement(text), is_simple=True)
        call = self._gate.read(Command(text, origin=portal))
        # The data of a COPY passes only once, so it cannot be part of a script that the gate may try twice.
        if call.is_script and any(each.command == "COPY FROM" for each in call.shape.script.statements):
            for command in call.commands:
                self._run(self._gate.read(command), portal, is_last=False)
        else:
            self._run(call, portal, is_last=True)
        self._gate.sync()

    def parse(self, body: bytes) -> None:
        name, text, types = messages.strings(body, 2)
        if name and name in self._statements:
            raise error_for("42P05", f"prepared statement {self._quoted(name)} already exists")
        self._statements.pop(name, None)
        statement = Statement(text, messages.read_types(types), is_named=bool(name))
        # An unnamed statement that is about to run is checked then, which saves a round trip.
        if name or self._client.next_kind(wait=False) != _BIND:
            described = self._describe_statement(statement)
            if self._client.next_kind(wait=False) == _DESCRIBE:
                self._just_parsed = statement, described
        self._statements[name] = statement
        self._client.write(messages.PARSE_COMPLETE)

    def _describe_statement(self, statement: Statement) -> Result:
        known, self._just_parsed = self._just_parsed, None
        described = known[1] if known and known[0] is statement else self._gate.describe(statement)
        statement.types = messages.read_types(described.parameters[5:])
        return described

    def bind(self, body: bytes) -> None:
        name, statement_name, arguments = messages.strings(body, 2)
        statement = self._statement(statement_name)
        if name and name in self._portals:
            raise error_for("42P03", f"cursor {self._quoted(name)} already exists")
        if self._portals:
            self._drop_portal(name)
        self._portals[name] = Portal(statement, arguments)
        self._client.write(messages.BIND_COMPLETE)

    def describe(self, body: bytes) -> None:
        client, name = self._client, _subject(body)
        if body[0] == _STATEMENT:
            described = self._describe_statement(self._statement(name))
            client.write(described.parameters + described.description)
        elif (portal := self._portals.get(name)) is None:
            client.write(self._gate.describe(name).description)
        elif portal.description:
            client.write(portal.description)
        elif client.buffer.startswith(messages.execute(name, 0)[:-4], client.at):  # It is about to run.
            portal.wants_description = True
        else:
            formats = messages.read_arguments(portal.arguments)[2]
            client.write(messages.in_formats(self._describe_statement(portal.statement).description, formats))
        self._just_parsed = None

    def execute(self, body: bytes) -> None:
        name, limit = messages.strings(body, 1)
        if (portal := self._portals.get(name)) is None:
            raise error_for("34000", f"portal {self._quoted(name)} does not exist")
        portal.most_rows = max(INT32.unpack(limit)[0], 0)
        if portal.description:
            self._resume(name, portal)
            return
        call = self._gate.read(_command(portal))
        if call.is_script:
            raise error_for("42601", "cannot insert multiple commands into a prepared statement")
        self._run(call, portal, is_last=self._client.next_kind() == _SYNC)

    def _run(self, call: Call, portal: Portal, *, is_last: bool) -> None:
        output, was_idle = Output(self._client, is_script=call.is_script), self._backend._is_idle
        try:
            results = self._deallocate(call, portal) or self._gate.run(call, output, is_last=is_last)
        except AnyError as error:
            output.fail(call.commands, error, self._backend._encoding)
            raise
        finally:
            if self._backend.has_deallocated:
                self._backend.has_deallocated = False
                self._statements = {name: each for name, each in self._statements.items() if not name}
        if output.notices:
            output.send_notices()
        if not was_idle and self._backend._is_idle:
            self._portals.clear()
        portal.description = results[0].description
        if portal.most_rows and not portal.server_name:
            output.send_description(results[0])
            portal.rest = Rest(output.spool, results[0])
            self._resume(b"", portal)
        else:
            for result in results:
                output.send(result)

    def _resume(self, name: bytes, portal: Portal) -> None:
        """Send more rows of a portal that has run. It is never run again."""
        if self._backend._is_aborted:
            raise error_for(
                "25P02", "current transaction is aborted, commands ignored until end of transaction block"
            )
        if portal.rest:
            if portal.rest.send(self._client, portal.most_rows):
                portal.rest = None
        elif portal.server_name:
            self._gate.fetch(portal, Output(self._client, is_script=False))
        elif portal.description != messages.NO_DATA:
            self._client.write(messages.complete(b"SELECT 0"))
        else:
            raise error_for("55000", f"portal {self._quoted(name)} cannot be run")

    def _deallocate(self, call: Call, portal: Portal) -> list[Result] | None:
        """SQL can drop a statement that Parse made, but the server knows that one by another name."""
        statements = call.shape.script.statements
        if len(statements) != 1 or statements[0].command != "DEALLOCATE" or self._backend._is_aborted:
            return None
        *_, last = tokens(statements[0].text)
        name = last.text[1:-1].replace('""', '"') if last.text.startswith('"') else last.text
        if last.text == "all" or not (
            dropped := self._statements.pop(name.encode(self._backend._encoding), None)
        ):
            return None
        self._backend.encoder.close_statement(dropped)
        result = Result()
        result.ending, result.wants_description = messages.complete(b"DEALLOCATE"), portal.wants_description
        return [result]

    def close(self, body: bytes) -> None:
        name = _subject(body)
        if body[0] != _STATEMENT and not self._drop_portal(name):
            self._backend.encoder.close_cursor(name)
        elif body[0] == _STATEMENT and (statement := self._statements.pop(name, None)):
            self._backend.encoder.close_statement(statement)
            statement.is_named = False  # for the portals that outlive it
        self._client.write(messages.CLOSE_COMPLETE)

    def _drop_portal(self, name: bytes) -> bool:
        if portal := self._portals.pop(name, None):
            self._backend.encoder.close_portal(portal)
        return portal is not None

    def sync(self, _: bytes) -> None:
        self._gate.sync()

    def flush(self, _: bytes) -> None:
        self._client.flush()

    def function_call(self, _: bytes) -> None:
        raise Refused("A fast-path function call would get round the gate. Call the function with SELECT.")

    def _statement(self, name: bytes) -> Statement:
        if (statement := self._statements.get(name)) is None:
            which = f"prepared statement {self._quoted(name)}" if name else "unnamed prepared statement"
            raise error_for("26000", f"{which} does not exist")
        return statement

    def _quoted(self, name: bytes) -> str:
        return f'"{name[:63].decode(self._backend._encoding, "replace")}"'


def _subject(body: bytes) -> bytes:
    """The name in a Describe or a Close."""
    if body[:1] not in (b"S", b"P"):
        raise Violation("a message about neither a statement nor a portal")
    return messages.only_string(body[1:])


def _command(portal: Portal) -> Command:
    """The gate is shown the parameters, for a person to see and an approval to be bound to."""
    formats, values, _ = messages.read_arguments(portal.arguments)
    count = len(values)
    if len(formats) not in (0, 1, count):
        raise error_for("08P01", f"bind message has {len(formats)} parameter formats but {count} parameters")
    types = (portal.statement.types + (0,) * count)[:count]
    return Command(portal.statement.text, values, types, messages.for_each(formats, count), origin=portal)
