"""A call: the exact text and parameters that will be sent, and what the text says about them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self
from uuid import UUID

from undodb._postgres import (
    TEXT_TYPES,
    ProgrammingError,
    SqlSyntaxError,
    binary_as_text,
)
from undodb.classify import protected_setting, read_script
from undodb.errors import Error, Refused, Unreadable
from undodb.gate import templates
from undodb.gate.flows import AnyConnection
from undodb.gate.shapes import Shape
from undodb.gate.wire import TEXT, Command

_MAX_CACHED_BYTES = 8192
_MAX_SHOWN_SETS = 1000
_MAX_SHOWN_LENGTH = 2000


def _read(query: bytes, encoding: str, server_version: int) -> Shape:
    try:
        text = query.decode(encoding)
    except UnicodeDecodeError as error:
        raise Unreadable(f"The SQL is not valid {encoding} at byte {error.start}. Pass it as str.") from None
    return Shape.of(read_script(text, server_version), encoding)


@lru_cache(maxsize=1024)
def _read_template(template: bytes, encoding: str, server_version: int) -> Shape | None:
    with suppress(Error):
        if templates.fits_any_numbers(shape := _read(template, encoding, server_version)):
            return shape
    return None


@lru_cache(maxsize=1024)
def _read_cached(query: bytes, encoding: str, server_version: int) -> Shape:
    template = templates.template_of(query)
    shared = template and _read_template(template, encoding, server_version)
    return shared or _read(query, encoding, server_version)


@dataclass(slots=True)
class Call:
    shape: Shape
    sent: Sequence[Command]
    """The text as the caller gave it, once for each set of parameters."""
    commands: Sequence[Command]
    """The same, one statement at a time."""
    key: str | None = None
    """Its idempotency key."""

    @classmethod
    def of(cls, conn: AnyConnection, sent: Sequence[Command]) -> Self:
        """Read the call, and raise if its text alone rules it out."""
        first, encoding = sent[0], conn._encoding
        if b"\\" in first.query and conn._reported(b"standard_conforming_strings") != b"on":
            raise Refused(
                "With standard_conforming_strings off, the server reads backslashes differently from undodb. "
                "Run SET standard_conforming_strings = on."
            )
        read = _read_cached if len(first.query) <= _MAX_CACHED_BYTES else _read
        shape = read(first.query, encoding, conn._server_version)
        for number in shape.script.facts.setting_parameters:
            for command in sent:
                _check_setting(command, number, encoding)
        if len(shape.script.statements) < 2:
            return cls(shape, sent, sent)
        if first.params:
            raise SqlSyntaxError("cannot insert multiple commands into a prepared statement")
        if len(sent) > 1 and (shape.start > 0 or shape.end < len(shape.script.statements)):
            raise Refused("executemany() is one action, so it cannot repeat BEGIN or COMMIT. Leave them out.")
        each = [first._replace(query=s.text.encode(encoding), prepare=False) for s in shape.script.statements]
        return cls(shape, sent, each * len(sent))

    @classmethod
    def of_many(cls, conn: AnyConnection, sent: Sequence[Command]) -> Self:
        if len(sent) == 1 or all(command.query == sent[0].query for command in sent):
            return cls.of(conn, sent)
        # A client-side cursor has merged its parameters into the text, which makes a script.
        return cls.of(conn, [sent[0]._replace(query=b"\n;".join(command.query for command in sent))])

    @property
    def leading(self) -> Sequence[Command]:
        return self.commands[: self.shape.start]

    @property
    def body(self) -> Sequence[Command]:
        if not self.is_script:
            return self.commands
        after = len(self.shape.script.statements) - self.shape.end
        return self.commands[self.shape.start : len(self.commands) - after]

    @property
    def trailing(self) -> Sequence[Command]:
        return self.commands[self.shape.end : self.shape.rest]

    def reordered(self, positions: Sequence[int]) -> Self:
        """The script that these of its statements make."""
        commands = [self.commands[position] for position in positions]
        return replace(self, shape=self.shape.picking(positions), commands=commands)

    def rest(self) -> Self:
        return self.reordered(range(self.shape.rest, len(self.commands)))

    @property
    def is_script(self) -> bool:
        return self.commands is not self.sent

    def without_control(self) -> Self:
        statements = len(self.shape.script.statements)
        return replace(
            self, commands=self.body, shape=replace(self.shape, start=0, end=statements, rest=statements)
        )

    def identity(self, conn: AnyConnection) -> dict[str, Any]:
        """All that an approval is bound to, as JSON, and the parameters as a person should read them."""
        encoding = conn._encoding
        statements = self.commands[: len(self.commands) // len(self.sent)]
        return {
            "statements": [command.query.decode(encoding) for command in statements],
            "parameters": [
                [
                    [oid, int(form), None if value is None else bytes(value).hex()]
                    for oid, form, value in zip(
                        each.types, each.formats or (), each.params or (), strict=True
                    )
                ]
                for each in self.sent
            ],
            "encoding": encoding,
            "shown": _shown(conn, self.sent),
        } | ({"key": self.key} if self.key else {})

    @classmethod
    def from_identity(cls, conn: AnyConnection, identity: dict[str, Any]) -> Self:
        query = "\n;".join(identity["statements"]).encode(conn._encoding)
        sent = [
            Command(
                query,
                [None if value is None else bytes.fromhex(value) for _, _, value in parameters],
                tuple(oid for oid, _, _ in parameters),
                [form for _, form, _ in parameters],
            )
            for parameters in identity["parameters"]
        ]
        return replace(cls.of(conn, sent), key=identity.get("key"))


def checked_text(given: object, what: str, longest: int, example: str) -> str:
    if not (isinstance(given, str) and 0 < len(given) <= longest and "\0" not in given):
        raise ProgrammingError(f"{what} has 1 to {longest:,} characters. Choose one such as {example}.")
    return given


def checked_key(given: object) -> str | None:
    if given is None:
        return None
    return checked_text(str(given) if isinstance(given, UUID) else given, "A key", 500, "refund-7")


def _check_setting(command: Command, number: int, encoding: str) -> None:
    params = command.params or ()
    name = params[number - 1] if number <= len(params) else None
    if name is not None and (refusal := protected_setting(bytes(name).decode(encoding, "replace"))):
        raise Refused(refusal)


def _shown(conn: AnyConnection, sent: Sequence[Command]) -> list[list[str | None]]:
    if not sent[0].params:
        return []

    def show(oid: int, form: int, value: Any) -> str | None:
        if value is None:
            return None
        if form == TEXT or oid in TEXT_TYPES:
            text = bytes(value).decode(conn._encoding, "replace")
        else:
            text = binary_as_text(oid, bytes(value))
        more = len(text) - _MAX_SHOWN_LENGTH
        return text[:_MAX_SHOWN_LENGTH].replace("\0", "\\0") + (
            f"... ({more} more characters)" if more > 0 else ""
        )

    shown = [
        list(map(show, each.types, each.formats or (), each.params or ())) for each in sent[:_MAX_SHOWN_SETS]
    ]
    if len(sent) > _MAX_SHOWN_SETS:
        shown.append([f"... ({len(sent) - _MAX_SHOWN_SETS} more sets of parameters)"])
    return shown
