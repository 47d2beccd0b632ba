"""Turns whatever went wrong into one line on stderr, and an exit status."""

import os
import re
import sys
from contextlib import suppress
from enum import IntEnum

import psycopg
import typer

from undodb import errors
from undodb.cli.terminal import say, shortened


class Status(IntEnum):
    ERROR = 1
    USAGE = 2
    CONFLICT = 3
    APPROVAL_REQUIRED = 4
    INTERRUPTED = 130


class Failure(Exception):
    """A command's own refusal. Its text gives the cause and the next step."""

    def __init__(self, message: str, status: Status = Status.ERROR) -> None:
        super().__init__(message)
        self.status = status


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
_PASSWORDS = re.compile(r"(://[^:/\s]*:)\S*(?=@)|(\bpassword\s*=\s*)(?:'(?:[^'\\]|\\.)*'|[^\s&]+)")
_LONGEST_MESSAGE = 1000


def report(error: BaseException) -> int:
    """Print what went wrong, and return the exit status. A bug keeps its traceback."""
    message, status = _explain(error)
    if isinstance(error, BrokenPipeError):
        # The interpreter flushes stdout again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    # SQL pasted from a web page fails on a no-break space, which would look like any other.
    line = _PASSWORDS.sub(r"\1\2***", " ".join(message.replace("\xa0", r"\xa0").split()))
    with suppress(OSError):
        say(("error: ", "bold red"), line, err=True)
    return status


def sentence(text: str) -> str:
    text = shortened(text.strip(), _LONGEST_MESSAGE)
    return text if text.endswith((".", "?", "!")) else f"{text}."


def _explain(error: BaseException) -> tuple[str, Status]:
    match error:
        case Failure():
            return str(error), error.status
        case KeyboardInterrupt() | typer.Abort():
            return "Interrupted. Whatever had not committed was rolled back.", Status.INTERRUPTED
        case typer.TyperException():
            return _usage(error), Status.USAGE
        case errors.Conflict():
            return str(error), Status.CONFLICT
        case errors.ApprovalRequired():
            return str(error), Status.APPROVAL_REQUIRED
        case psycopg.Error():
            return _database_error(error), Status.ERROR
        case BrokenPipeError():
            return "The output was closed early. The work itself stands; see undodb history.", Status.ERROR
        case OSError():
            place = f"{error.filename}: " if error.filename else ""
            return f"{place}{error.strerror or error}. Correct that, and try again.", Status.ERROR
        case UnicodeEncodeError():
            return "An argument is not valid Unicode. Check the terminal's encoding.", Status.USAGE
    raise error


def _usage(error: typer.TyperException) -> str:
    context = getattr(error, "ctx", None)
    if getattr(error, "option_name", None) in ("--dsn", "--json") and context and not context.parent:
        return "Options go after the command's name, as in: undodb status --dsn DSN"
    return f"{sentence(error.format_message())} See: {context.command_path if context else 'undodb'} --help"


def _database_error(error: psycopg.Error) -> str:
    message = error.diag.message_primary or str(error)
    if isinstance(error, errors.Error) and not isinstance(error, errors.Unreadable):
        return message
    if re.search(r"\. [A-Z]", message):  # undodb's own messages end with their next step; Postgres's do not.
        return shortened(message, _LONGEST_MESSAGE)
    state = error.sqlstate or ""
    if isinstance(error, psycopg.OperationalError) and state[:3] in ("", "57P", "080"):
        return f"The connection was lost: {sentence(message.splitlines()[0])} {_LOST}"
    step = error.diag.message_hint or _NEXT_STEPS.get(state) or _NEXT_STEPS.get(state[:2])
    parts = [message, error.diag.message_detail, step or _NEXT_STEPS["42"]]
    return " ".join(sentence(part) for part in parts if part)
