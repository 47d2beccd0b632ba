"""Passes on what the database warns of."""

from collections.abc import Iterable

from psycopg.errors import Diagnostic

from undodb._shared.database import Connection
from undodb.cli.terminal import say


def collect_warnings(conn: Connection) -> list[str]:
    """Return a list that gains each warning that the server sends from now on."""
    warnings: list[str] = []

    def note(notice: Diagnostic) -> None:
        if notice.severity_nonlocalized == "WARNING":
            warnings.append(str(notice.message_primary))

    conn.add_notice_handler(note)
    return warnings


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(("Warning: ", "yellow"), warning, err=True)
