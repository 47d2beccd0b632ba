"""What went wrong, as a cause and a next step."""

import re

import psycopg

from undodb import errors
from undodb._shared.text import LONGEST_MESSAGE, sentence, shortened


class Problem(Exception):
    """Its text gives the cause and the next step."""


class BadInput(Problem):
    """What was typed cannot be read."""


class NotFound(Problem):
    """What was typed names nothing, or more than one thing."""


class Unreachable(Problem):
    """There is no connection to the database. The step is in the command line's terms."""

    def __init__(self, cause: str, step: str) -> None:
        super().__init__(f"{cause} {step}")
        self.cause = cause


_BUSY = "Another transaction holds a lock that this needs. Try again when it has ended."

# By SQLSTATE, or else by its class.
_NEXT_STEPS = {
    "22": "Correct the value, and try again.",
    "23": "Correct the data, and try again.",
    "3F000": "Check the name; undodb status --json lists the tables.",
    "40": "It collided with another transaction. Try again.",
    "42": "Correct that, and try again.",
    "42501": "Connect as a role that may, or have the right granted.",
    "42601": "Correct the SQL, and try again.",
    "42P01": "Check the name, and write it as in SQL: schema.table, with double quotes around capitals.",
    "55P03": _BUSY,
    "57014": "Try again, or raise statement_timeout.",
}
_LOST = "Check the server, then see in undodb history whether the work was done."


def explain(error: psycopg.Error) -> str:
    """The server's error, with a next step."""
    message = error.diag.message_primary or str(error)
    if isinstance(error, errors.Error) and not isinstance(error, errors.Unreadable):
        return message
    if re.search(r"\. [A-Z]", message):  # undodb's own messages end with their next step; Postgres's do not.
        return shortened(message, LONGEST_MESSAGE)
    state = error.sqlstate or ""
    if isinstance(error, psycopg.OperationalError) and state[:3] in ("", "57P", "080"):
        return f"The connection was lost: {sentence(message.splitlines()[0])} {_LOST}"
    step = error.diag.message_hint or _NEXT_STEPS.get(state) or _NEXT_STEPS.get(state[:2])
    parts = [message, error.diag.message_detail, step or _NEXT_STEPS["42"]]
    return " ".join(sentence(part) for part in parts if part)
