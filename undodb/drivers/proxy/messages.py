"""Builds and takes apart the messages of the Postgres protocol, version 3.0."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from undodb._postgres import AnyError

HEADER = struct.Struct("!BI")
INT16, INT32, OID = struct.Struct("!H"), struct.Struct("!i"), struct.Struct("!I")

VERSION = 3 << 16
CANCEL_REQUEST, TLS_REQUEST, GSS_REQUEST = 80877102, 80877103, 80877104

Fields = dict[int, bytes]
"""An error's or a notice's, by their letters."""
SEVERITY, CODE, TEXT, POSITION = b"VCMP"


class Fatal(Exception):
    """Ends the session. The client is told why."""

    def __init__(self, sqlstate: str, text: str) -> None:
        super().__init__(text)
        self.fields = fields_for("FATAL", sqlstate, text)


class Violation(Fatal):
    def __init__(self, what: str) -> None:
        super().__init__("08P01", f"The proxy was sent {what}. Use a Postgres client of protocol version 3.")


def message(kind: bytes, body: bytes = b"") -> bytes:
    return kind + OID.pack(len(body) + 4) + body


PARSE_COMPLETE, BIND_COMPLETE, CLOSE_COMPLETE = message(b"1"), message(b"2"), message(b"3")
NO_DATA, SUSPENDED = message(b"n"), message(b"s")
SYNC, FLUSH, TERMINATE = message(b"S"), message(b"H"), message(b"X")
READY = {status: message(b"Z", bytes([status])) for status in b"ITE"}


def parse(name: bytes, query: bytes, types: Sequence[int]) -> bytes:
    return message(b"P", b"%b\0%b\0%b" % (name, query, struct.pack(f"!H{len(types)}I", len(types), *types)))


def bind(portal: bytes, statement: bytes, arguments: bytes) -> bytes:
    return message(b"B", b"%b\0%b\0%b" % (portal, statement, arguments))


def text_arguments(values: Sequence[bytes | bytearray | memoryview | None]) -> bytes:
    """The end of a Bind message, with parameters and results in text format."""
    sized = (INT32.pack(-1) if value is None else INT32.pack(len(value)) + value for value in values)
    return b"\0\0%b%b\0\0" % (INT16.pack(len(values)), b"".join(sized))


def describe(what: bytes, name: bytes) -> bytes:
    return message(b"D", what + name + b"\0")


def execute(portal: bytes, most_rows: int) -> bytes:
    return message(b"E", portal + b"\0" + INT32.pack(most_rows))


def close(what: bytes, name: bytes) -> bytes:
    return message(b"C", what + name + b"\0")


def complete(tag: bytes) -> bytes:
    return message(b"C", tag + b"\0")


def _sendable(text: str, encoding: str) -> bytes:
    return text.replace("\0", "").encode(encoding, "backslashreplace")


def fields_for(severity: str, sqlstate: str, text: str, encoding: str = "utf-8") -> Fields:
    sendable = _sendable(text, encoding)
    return {ord("S"): severity.encode(), SEVERITY: severity.encode(), CODE: sqlstate.encode(), TEXT: sendable}


def fields_of(error: AnyError, encoding: str) -> Fields:
    """The server's own, if it raised the error."""
    fields: Fields | None = getattr(error, "fields", None)
    return fields or fields_for("ERROR", error.sqlstate or "42000", str(error), encoding)


def report(kind: bytes, fields: Fields) -> bytes:
    return message(kind, b"".join(b"%c%b\0" % each for each in fields.items()) + b"\0")


def notice(text: str, encoding: str) -> bytes:
    return message(b"N", b"SNOTICE\0VNOTICE\0C00000\0M%b\0\0" % _sendable(text, encoding))


def read_fields(body: bytes) -> Fields:
    return {each[0]: each[1:] for each in body.split(b"\0") if each}


def strings(body: bytes, count: int) -> list[bytes]:
    """The strings that a message starts with, and then the rest of it."""
    parts = body.split(b"\0", count)
    if len(parts) <= count:
        raise Violation("a string with no end")
    return parts


def only_string(body: bytes) -> bytes:
    text, rest = strings(body, 1)
    if rest:
        raise Violation("a message that is longer than its contents")
    return text


def read_types(counted: bytes) -> tuple[int, ...]:
    """Raises `struct.error` for a wrong length, as all readers here do."""
    return struct.unpack(f"!{INT16.unpack_from(counted)[0]}I", counted[2:])


def read_values(data: bytes, at: int) -> tuple[list[bytes | None], int]:
    """A count and that many sized values, as in a row or a Bind. Also returns where they end."""
    values: list[bytes | None] = []
    (count,), at = INT16.unpack_from(data, at), at + 2
    for _ in range(count):
        (size,), at = INT32.unpack_from(data, at), at + 4
        if size < -1:
            raise Violation("a value of negative length")
        values.append(None if size < 0 else data[at : (at := at + size)])
    return values, at


def read_arguments(arguments: bytes) -> tuple[tuple[int, ...], list[bytes | None], tuple[int, ...]]:
    """From the end of a Bind: the formats of its parameters, their values, and the formats of its results."""
    (count,) = INT16.unpack_from(arguments)
    formats = struct.unpack_from(f"!{count}H", arguments, 2)
    values, at = read_values(arguments, 2 + 2 * count)
    (count,) = INT16.unpack_from(arguments, at)
    return formats, values, struct.unpack(f"!{count}H", arguments[at + 2 :])


def for_each(formats: Sequence[int], count: int) -> Sequence[int]:
    """No format stands for text, and a single one for all."""
    return formats if len(formats) > 1 else (formats[0] if formats else 0,) * count


class Column(NamedTuple):
    name: bytes
    type: int
    format_at: int
    """Where its format stands in the message."""


def read_columns(description: bytes) -> list[Column]:
    """From a whole RowDescription or NoData message."""
    columns, at = [], 7
    while at < len(description):
        end = description.index(0, at)
        columns.append(Column(description[at:end], OID.unpack_from(description, end + 7)[0], end + 17))
        at = end + 19
    return columns


def in_formats(description: bytes, formats: Sequence[int]) -> bytes:
    """A statement's description, as that of a portal with these result formats."""
    changed, columns = bytearray(description), read_columns(description)
    for column, form in zip(columns, for_each(formats, len(columns)), strict=False):
        INT16.pack_into(changed, column.format_at, form)
    return bytes(changed)
