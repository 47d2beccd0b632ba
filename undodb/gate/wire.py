"""What the gate and a driver say to each other: commands go out, and results come back."""

import json
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from undodb._postgres import AnyError
from undodb.admin.install import check_format

T = TypeVar("T")
TEXT = 0

_MISSING_SCHEMA = "3F000"
_MISSING_FUNCTION = "42883"


class AnyConnection(Protocol):
    """What the gate knows of a session. Names are private because the wrapper's users hold one."""

    @property
    def closed(self) -> bool: ...

    @property
    def _encoding(self) -> str:
        """Python's name for the client encoding."""

    @property
    def _is_idle(self) -> bool: ...

    @property
    def _is_aborted(self) -> bool: ...

    @property
    def _server_version(self) -> int:
        """Such as 150004."""

    def _reported(self, setting: bytes) -> bytes | None:
        """One of the settings that the server reports unasked."""

    def _start_call(self) -> Generator[Any, Any, None]:
        """A flow that does what the client expects before each call, such as to begin a transaction."""


class Command(NamedTuple):
    """One statement with its parameters."""

    query: bytes
    params: Sequence[bytes | bytearray | memoryview | None] | None = None
    types: tuple[int, ...] = ()
    formats: Sequence[int] | None = None
    result_format: int = TEXT
    prepare: bool | None = None
    is_own: bool = False
    """It is undodb's, not the caller's."""
    most_rows: int | None = None
    """Rows past these are dropped as they arrive. A result that is cut has no row count."""
    origin: Any = None
    """The driver's own note on a caller's command. The gate only passes it on."""


class Result(Protocol):
    """What one command gave, under libpq's names."""

    @property
    def ntuples(self) -> int: ...
    @property
    def nfields(self) -> int: ...
    @property
    def command_tuples(self) -> int | None: ...
    def get_value(self, row: int, column: int, /) -> bytes | None: ...
    def fname(self, column: int, /) -> bytes | None: ...
    def ftype(self, column: int, /) -> int: ...
    def fformat(self, column: int, /) -> int: ...


class Exchange(NamedTuple):
    """One round trip, by the extended protocol, so that each command is one statement.

    The driver answers with a result for each command, or raises the first error. The server skips what
    follows an error, and outside a transaction it commits the commands together or not at all.
    """

    commands: Sequence[Command]
    prepare: bool = True
    only_reads: bool = False
    """The caller's commands need no verdict, so their rows may be passed on as they arrive."""


Dialogue: TypeAlias = Generator[Exchange, list[Result], T]
"""Exchanges that belong together. A driver sees one through to its end, even when it is interrupted."""


def own(conn: AnyConnection, query: bytes, *values: object) -> Command:
    """One of undodb's commands. Values are sent as text, so the caller's adapters play no part."""
    encoding = conn._encoding
    params = [None if value is None else _text(value).encode(encoding) for value in values]
    return Command(query, params, is_own=True)


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else str(value)


def array(values: Sequence[object]) -> str:
    """The text form of a Postgres array."""
    escaped = (str(value).replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return "{" + ",".join(f'"{value}"' for value in escaped) + "}"


def answer(conn: AnyConnection, result: Result) -> Any:
    """The one JSON value in a result, or None."""
    value = result.get_value(0, 0) if result.ntuples else None
    return None if value is None else json.loads(value.decode(conn._encoding))


def ask(conn: AnyConnection, query: bytes, *values: object) -> Dialogue[Any]:
    """Run one of undodb's queries that gives one JSON value."""
    [result] = yield Exchange([own(conn, query, *values)])
    return answer(conn, result)


def exchange(
    conn: AnyConnection, commands: Sequence[Command], *, prepare: bool = True, only_reads: bool = False
) -> Dialogue[list[Result]]:
    return (yield Exchange(commands, prepare, only_reads))


def settle(conn: AnyConnection) -> Dialogue[None]:
    """Finish whatever the caller has queued, so that the transaction's status is known."""
    yield Exchange(())


def check_installed(failed: Command, error: AnyError) -> None:
    """Raise `NotInstalled` if that is why a command failed."""
    # An error from inside one of undodb's functions has a context, and is not about their absence.
    if failed.is_own and error.sqlstate in (_MISSING_SCHEMA, _MISSING_FUNCTION) and not error.diag.context:
        check_format(None if error.sqlstate == _MISSING_SCHEMA else 0)
