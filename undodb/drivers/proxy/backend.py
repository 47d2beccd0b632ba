"""One connection to the database: carries out the gate's exchanges, and keeps the session's state."""

import re
from collections.abc import Mapping, Sequence

from undodb._postgres import AnyError, error_from_fields
from undodb.drivers.proxy import messages
from undodb.drivers.proxy.channels import Channel
from undodb.drivers.proxy.encoder import Encoder
from undodb.drivers.proxy.messages import HEADER, Fatal
from undodb.drivers.proxy.output import Output, Result
from undodb.drivers.proxy.portals import Portal
from undodb.drivers.proxy.upstream import Rejected, Upstream
from undodb.drivers.psycopg.driver import python_encoding
from undodb.gate import wire
from undodb.gate.flows import Flow
from undodb.gate.wire import Command, Exchange

_IDLE, _ABORTED = b"IE"
_READY, _ERROR, _NOTICE, _PARAMETERS = b"ZENt"
_SETTING, _NOTIFICATION, _KEY = b"SAK"
_ACKNOWLEDGEMENTS, _DESCRIPTIONS, _ENDINGS = frozenset(b"123"), frozenset(b"Tn"), frozenset(b"CIs")
_DATA = frozenset(b"DHdc")
_DEALLOCATIONS = (messages.complete(b"DEALLOCATE ALL"), messages.complete(b"DISCARD ALL"))
_MISSING_STATEMENT = "26000"


class Backend:
    """`client` is passed what the server sends unasked. A connection for the gate's own use has none."""

    def __init__(self, upstream: Upstream, settings: Mapping[bytes, bytes], client: Channel | None) -> None:
        self.upstream, self.client = upstream, client
        self.server = upstream.log_in(settings)
        self.encoder = Encoder()
        self.output: Output | None = None
        self.status, self.closed, self.key = _IDLE, False, b""
        self.has_deallocated = False
        """SQL has dropped all prepared statements, the client's too."""
        self._settings: dict[bytes, bytes] = {}
        self._encoding, self._server_version = "utf-8", 0
        try:
            self.results([])
        except BaseException:
            self.server.socket.close()
            raise
        self.server.deadline = None

    @property
    def _is_idle(self) -> bool:
        return self.status == _IDLE

    @property
    def _is_aborted(self) -> bool:
        return self.status == _ABORTED

    def _reported(self, setting: bytes) -> bytes | None:
        return self._settings.get(setting)

    def _start_call(self) -> Flow[None]:
        yield from ()

    def close(self) -> None:
        """Returns once the server has rolled back what was open, unless it is busy."""
        self.closed = True
        self.server.close(b"" if self.server.is_sending else messages.TERMINATE)

    def exchange(self, exchange: Exchange) -> list[Result]:
        commands, prepare, only_reads = exchange
        if not commands:
            return []
        if self.output and self.output.streams and any(command.origin for command in commands):
            self.output.check_may_try()
        encoder = self.encoder
        sent = encoder.start()
        for command in commands:
            if (origin := command.origin) is None:
                sent.append(encoder.own(command, prepare=prepare))
            elif isinstance(origin, Portal):
                may_suspend = self.output is not None and self.output.would_stream(only_reads)
                sent.append(encoder.clients(command, origin, may_suspend=may_suspend))
            else:
                sent.append(encoder.description(origin))
        sent.append(messages.SYNC)
        self.server.start_sending(b"".join(sent))
        return self.results(commands, only_reads=only_reads)

    def results(self, commands: Sequence[Command], *, only_reads: bool = False) -> list[Result]:
        """Read up to ReadyForQuery. Raises the first error, which is where the server stopped."""
        results: list[Result] = []
        try:
            for command in commands:
                result = Result()
                self.read_result(result, command, self._output_for(command, result, only_reads=only_reads))
                results.append(result)
            self.read_result(Result(), None, None)
        except AnyError as error:
            self.skip_to_ready(error)
            if len(results) < len(commands):
                wire.check_installed(commands[len(results)], error)
            raise
        return results

    def skip_to_ready(self, error: AnyError) -> None:
        self.encoder.note_failure()
        if error.sqlstate == _MISSING_STATEMENT:
            self.encoder.forget()
        self.read_result(Result(), None, None)

    def _output_for(self, command: Command, result: Result, *, only_reads: bool) -> Output | None:
        if self.output is None or not isinstance(portal := command.origin, Portal):
            return None
        result.wants_description, result.is_simple = portal.wants_description, portal.is_simple
        self.output.begin(command, result, only_reads=only_reads)
        return self.output

    def read_result(self, result: Result, command: Command | None, output: Output | None) -> None:
        """Read to the end of a command's result or, with no command, to ReadyForQuery."""
        server = self.server
        while True:
            buffer, start = server.buffer, server.at
            if start + 5 > (arrived := len(buffer)):
                self._wait(result, output)
                continue
            kind, length = HEADER.unpack_from(buffer, start)
            end = start + 1 + length
            if kind in _ACKNOWLEDGEMENTS:
                server.at = end
                continue
            if output and kind in _DATA:
                self._relay_data(result, output, end)
                continue
            if end <= arrived:
                whole, server.at = buffer[start:end], end
            else:
                whole = server.read(1 + length)
            if self._take(kind, whole, result, command, output):
                return

    def _wait(self, result: Result, output: Output | None) -> None:
        if output:
            output.before_waiting(result)
        self.server.receive()

    def _relay_data(self, result: Result, output: Output, end: int) -> None:
        """All rows that have arrived in one piece, or a row that has not, piece by piece."""
        server = self.server
        buffer = server.buffer
        if end > len(buffer):
            for piece in server.pieces(end - server.at):
                output.add(result, piece)
                output.before_waiting(result)
            return
        last_header = len(buffer) - 5
        while end <= last_header:
            kind, length = HEADER.unpack_from(buffer, end)
            if kind not in _DATA or end + length >= len(buffer):
                break
            end += 1 + length
        output.add(result, server.read(end - server.at))

    def _take(
        self, kind: int, whole: bytes, result: Result, command: Command | None, output: Output | None
    ) -> bool:
        """Returns whether this message ends the result."""
        if kind in _DATA:
            result.rows += whole
        elif kind in _ENDINGS:
            result.ending = whole
            if whole in _DEALLOCATIONS:
                self.encoder.forget()
                self.has_deallocated = True
            return True
        elif kind == _READY:
            self.status = whole[5]
            if command:
                raise Fatal("08P01", "The database skipped a statement, so the proxy has lost its place.")
            return True
        elif kind in _DESCRIPTIONS:
            result.description, result.is_described = whole, True
            return command is not None and not isinstance(command.origin, Portal)
        elif kind == _PARAMETERS:
            result.parameters = whole
        elif kind == _NOTICE and output:
            output.add_notice(result, whole)
        elif kind == _NOTICE and self.output:
            self.output.notices.append(whole)
        else:
            if output and kind == _ERROR:
                output.has_failed = True
            self.take_unasked(kind, whole)
        return False

    def take_unasked(self, kind: int, whole: bytes) -> None:
        """A message that may come at any time."""
        if kind == _ERROR:
            fields = messages.read_fields(whole[5:])
            if fields.get(messages.SEVERITY) != b"ERROR":
                raise Rejected(fields)
            raise error_from_fields(fields, self._encoding)
        if kind == _KEY:
            self.key = whole[5:]
        elif kind not in (_SETTING, _NOTICE, _NOTIFICATION):
            raise Fatal("08P01", f"The database sent a message of type {chr(kind)!r} out of turn.")
        elif self.client:
            self.client.write(whole)
        if kind == _SETTING:
            self._note_setting(*messages.strings(whole[5:], 2)[:2])

    def take_arrived(self) -> None:
        """For when no result is due."""
        server = self.server
        if server.next_kind(wait=False) is not None or server.take_arrived():
            while server.next_kind(wait=False) is not None:
                kind, body = server.message(1 << 30)
                self.take_unasked(kind, messages.message(bytes([kind]), body))

    def _note_setting(self, name: bytes, value: bytes) -> None:
        self._settings[name] = value
        if name == b"server_version":
            major, minor, *_ = [*re.findall(rb"\d+", value.split()[0]), 0]
            self._server_version = int(major) * 10000 + int(minor)
        elif name in (b"client_encoding", b"server_encoding", b"standard_conforming_strings"):
            # The server must read a statement's text as the gate now does.
            self.encoder.forget()
            names = (self._settings.get(each) for each in (b"client_encoding", b"server_encoding"))
            converted = next((each for each in names if each not in (None, b"SQL_ASCII")), None)
            try:
                self._encoding = python_encoding(converted or b"LATIN1")
            except AnyError:
                raise Fatal(
                    "0A000", "The proxy cannot read this encoding. Use client_encoding=UTF8."
                ) from None
