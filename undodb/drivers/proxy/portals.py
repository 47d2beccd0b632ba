"""A client's prepared statements and portals. A portal exists only here until it is executed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from undodb.drivers.proxy import messages

if TYPE_CHECKING:
    from undodb.drivers.proxy.output import Rest


@dataclass(eq=False, slots=True)
class Statement:
    text: bytes
    types: tuple[int, ...] = ()
    """As the client gave them, and then as the server has inferred them."""
    is_named: bool = False


@dataclass(eq=False, slots=True)
class Portal:
    """The `origin` of a client's command: how to bind it, and what the client wants back."""

    statement: Statement
    arguments: bytes = messages.text_arguments(())
    """The end of the Bind message."""
    is_simple: bool = False
    """It came as a simple query, so its rows are described unasked."""
    wants_description: bool = False
    most_rows: int = 0
    server_name: bytes = b""
    """Set if the server has a portal of its own, which holds the rows that are left."""
    description: bytes = b""
    """Set once it has run."""
    rest: "Rest | None" = None
    """The rows that are left, where the whole statement had to be run and judged."""


@dataclass(slots=True)
class Description:
    """The `origin` of a command that runs nothing. It asks about a statement, or a cursor by its name."""

    of: Statement | bytes
