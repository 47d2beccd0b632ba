"""Turns commands into messages for the server, and keeps track of what is prepared there."""

from itertools import count

from undodb.drivers.proxy import messages
from undodb.drivers.proxy.portals import Description, Portal, Statement
from undodb.gate.wire import Command

_MOST_CACHED = 512
_RUN = messages.execute(b"", 0)
_DESCRIBE_AND_RUN = messages.describe(b"P", b"") + _RUN


class Encoder:
    """The server knows a client's statement under a name that the gate lets no SQL take over."""

    def __init__(self) -> None:
        self._names: dict[bytes | Statement, bytes] = {}
        self._unconfirmed: list[bytes | Statement] = []
        self._closings: list[bytes] = []
        self._cache: dict[Command, bytes] = {}
        self._numbers = count()

    def start(self) -> list[bytes]:
        """The messages with which a round trip begins."""
        self._unconfirmed.clear()
        closings, self._closings = self._closings, []
        return closings

    def own(self, command: Command, *, prepare: bool) -> bytes:
        is_prepared = prepare and command.prepare is not False
        is_cacheable = is_prepared and not isinstance(command.params, list)
        if is_cacheable and (known := self._cache.get(command)):
            return known
        name, parse = self._parse(command.query if is_prepared else None, command.query, command.types)
        run = messages.bind(b"", name, messages.text_arguments(command.params or ())) + _RUN
        if is_cacheable:
            if len(self._cache) >= _MOST_CACHED:
                self._cache.clear()
            self._cache[command] = run
        return parse + run

    def clients(self, command: Command, portal: Portal, *, may_suspend: bool) -> bytes:
        statement = portal.statement
        is_prepared = statement.is_named and command.query is statement.text
        name, parse = self._parse(statement if is_prepared else None, command.query, statement.types)
        self.close_portal(portal)
        if not (portal.most_rows and may_suspend):
            return parse + messages.bind(b"", name, portal.arguments) + _DESCRIBE_AND_RUN
        portal.server_name = own = self._new_name()
        run = messages.describe(b"P", own) + messages.execute(own, portal.most_rows)
        return parse + messages.bind(own, name, portal.arguments) + run

    def description(self, wanted: Description) -> bytes:
        if isinstance(subject := wanted.of, bytes):
            return messages.describe(b"P", subject)
        name, parse = self._parse(subject if subject.is_named else None, subject.text, subject.types)
        return parse + messages.describe(b"S", name)

    def _parse(
        self, key: bytes | Statement | None, text: bytes, types: tuple[int, ...]
    ) -> tuple[bytes, bytes]:
        """The statement's name, and the message that prepares it, if one is needed."""
        if key is None:
            return b"", messages.parse(b"", text, types)
        if name := self._names.get(key):
            return name, b""
        name = self._names[key] = self._new_name()
        self._unconfirmed.append(key)
        return name, messages.parse(name, text, types)

    def _new_name(self) -> bytes:
        return b"undodb_%d" % next(self._numbers)

    def close_statement(self, key: bytes | Statement) -> None:
        if name := self._names.pop(key, None):
            self._closings.append(messages.close(b"S", name))
            if isinstance(key, bytes):
                self._cache.clear()

    def close_portal(self, portal: Portal) -> None:
        if portal.server_name:
            self.close_cursor(portal.server_name)
            portal.server_name = b""

    def close_cursor(self, name: bytes) -> None:
        self._closings.append(messages.close(b"P", name))

    def note_failure(self) -> None:
        """The server may have skipped any Parse of the last round trip."""
        for key in self._unconfirmed:
            self.close_statement(key)

    def forget(self) -> None:
        """Each statement is prepared again when it is next used."""
        for key in list(self._names):
            self.close_statement(key)
