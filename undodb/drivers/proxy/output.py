"""What a call has produced for the client.

The gate may run a statement twice, or roll it back, so results are held until its verdict: in memory, and
then in a temporary file. Only those of a plain read are passed on as they arrive. No row is decoded for this.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO

from undodb._postgres import AnyError
from undodb.drivers.proxy import messages
from undodb.drivers.proxy.channels import CHUNK, Channel
from undodb.drivers.proxy.messages import HEADER, Fatal
from undodb.errors import Error, Refused
from undodb.gate.wire import Command

MOST_HELD_BYTES = 4 << 30
_MOST_IN_MEMORY = 1 << 20
_ROW = ord("D")


class Spool:
    size = 0
    _file: IO[bytes] | None = None

    def __init__(self) -> None:
        self._memory = bytearray()

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.size <= _MOST_IN_MEMORY:
            self._memory += data
            return
        advice = "Have it return fewer rows, or read them with a plain SELECT"
        if self.size > MOST_HELD_BYTES:
            limit = f"{MOST_HELD_BYTES:,} bytes"
            raise Fatal("54000", f"A statement that may write can return at most {limit}. {advice}.")
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(self._memory + data)
            self._file.flush()
        except OSError as error:
            raise Fatal("53100", f"The proxy cannot hold this result: {error.strerror}. {advice}.") from None
        self._memory.clear()

    def read(self, start: int, end: int) -> bytes:
        return (
            os.pread(self._file.fileno(), end - start, start)
            if self._file
            else bytes(self._memory[start:end])
        )

    def pieces(self, start: int, end: int) -> Iterator[bytes]:
        return (self.read(at, min(at + CHUNK, end)) for at in range(start, end, CHUNK))


class Result:
    """One command's. The gate sees all rows of its own commands, and the first few of a client's."""

    description = messages.NO_DATA
    parameters = b""
    """A statement's ParameterDescription."""
    ending = b""
    rows = b""
    start = end = 0
    """Where its rows and notices are in the spool."""
    is_described = wants_description = is_simple = False
    _values: list[list[bytes | None]] | None = None

    def _decoded(self) -> list[list[bytes | None]]:
        if self._values is None:
            self._values, rows, at = [], self.rows, 0
            while len(rows) - at >= 5 and (end := at + 1 + HEADER.unpack_from(rows, at)[1]) <= len(rows):
                if rows[at] == _ROW:
                    self._values.append(messages.read_values(rows, at + 5)[0])
                at = end
        return self._values

    @property
    def ntuples(self) -> int:
        return len(self._decoded())

    @property
    def nfields(self) -> int:
        return len(messages.read_columns(self.description))

    @property
    def command_tuples(self) -> int | None:
        count = self.ending[5:-1].rpartition(b" ")[2]
        return int(count) if count.isdigit() else None

    def get_value(self, row: int, column: int, /) -> bytes | None:
        return self._decoded()[row][column]

    def fname(self, column: int, /) -> bytes:
        return messages.read_columns(self.description)[column].name

    def ftype(self, column: int, /) -> int:
        return messages.read_columns(self.description)[column].type

    def fformat(self, column: int, /) -> int:
        return self.description[messages.read_columns(self.description)[column].format_at + 1]


class Output:
    streams = False
    """Whether the statement at hand is passed on as it arrives."""
    has_failed = False
    """The server raised an error in one of the client's own statements."""
    muted = b""
    """Notices with this in them are left out."""
    _command: Command | None = None
    _has_released = False

    def __init__(self, client: Channel, *, is_script: bool) -> None:
        self.client = client
        self.spool = Spool()
        self.notices: list[bytes] = []
        """From the gate's own commands, which is where deferred triggers run."""
        self._is_script = is_script
        self._latest: dict[int, Result] = {}

    def begin(self, command: Command, result: Result, *, only_reads: bool) -> None:
        """A try at one of the client's statements, which replaces any try before it."""
        self.notices.clear()
        self.streams, self.has_failed = self.would_stream(only_reads), False
        self._latest[id(command)], self._command = result, command
        result.start = result.end = self.spool.size

    def would_stream(self, only_reads: bool) -> bool:
        return only_reads and not self._is_script

    def check_may_try(self) -> None:
        if self._has_released:
            raise Refused(
                "The statement began to write after some rows had been sent. Fetch fewer at a time."
            )

    def add(self, result: Result, data: bytes) -> None:
        if self._has_released:
            self.client.write(data)
            return
        if result.start == result.end and self.spool.size < _MOST_IN_MEMORY:
            result.rows = data
        self.spool.add(data)
        result.end = self.spool.size

    def add_notice(self, result: Result, notice: bytes) -> None:
        if not (self.muted and self.muted in notice):
            self.add(result, notice)

    def before_waiting(self, result: Result) -> None:
        """The server has more to come, so a plain read's rows need not wait here."""
        if self.streams and (self._has_released or result.start < result.end):
            self._send_rows(result)
            self._has_released = True
            self.client.flush()

    def _send_rows(self, result: Result) -> None:
        if self._has_released:
            return
        self.send_description(result)
        if len(result.rows) == result.end - result.start:
            self.client.write(result.rows)
        else:
            for piece in self.spool.pieces(result.start, result.end):
                self.client.write(piece)

    def send_description(self, result: Result) -> None:
        if result.wants_description or (result.is_simple and result.description != messages.NO_DATA):
            self.client.write(result.description)

    def send(self, result: Result) -> None:
        self._send_rows(result)
        self.client.write(result.ending)

    def send_notices(self) -> None:
        for notice in self.notices:
            self.client.write(notice)

    def fail(self, commands: Sequence[Command], error: AnyError, encoding: str) -> None:
        """Send what Postgres would have sent before this error."""
        if self.has_failed and (failed := self._command):
            for command in commands:
                if (result := self._latest.get(id(command))) and result.is_described:
                    self.send(result)
                if command is failed:
                    break
            # The server saw a script one statement at a time, so the error's position must be moved on.
            fields, whole = messages.fields_of(error, encoding), failed.origin.statement.text
            if messages.POSITION in fields and (start := whole.find(failed.query)) > 0:
                before = len(whole[:start].decode(encoding, "replace"))
                fields[messages.POSITION] = b"%d" % (int(fields[messages.POSITION]) + before)
        if not isinstance(error, Error):
            self.send_notices()


class Rest:
    """Hands out a held result a few rows at a time."""

    def __init__(self, spool: Spool, result: Result) -> None:
        self._spool, self._result, self._at = spool, result, result.start

    def send(self, client: Channel, most_rows: int) -> bool:
        """Returns whether the result has ended."""
        start, rows = self._at, 0
        while self._at < self._result.end and not 0 < most_rows <= rows:
            kind, length = HEADER.unpack(self._spool.read(self._at, self._at + 5))
            self._at, rows = self._at + 1 + length, rows + (kind == _ROW)
        for piece in self._spool.pieces(start, self._at):
            client.write(piece)
        has_ended = not 0 < most_rows <= rows
        client.write(self._result.ending if has_ended else messages.SUSPENDED)
        return has_ended
