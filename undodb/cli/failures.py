"""Turns whatever went wrong into one line on stderr, and an exit status."""

import os
import re
import sys
from contextlib import suppress
from enum import IntEnum

import psycopg
import typer

from undodb import errors
from undodb._shared.problems import BadInput, Problem, explain
from undodb._shared.text import sentence
from undodb.cli.terminal import say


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


_PASSWORDS = re.compile(r"(://[^:/\s]*:)\S*(?=@)|(\bpassword\s*=\s*)(?:'(?:[^'\\]|\\.)*'|[^\s&]+)")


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


def _explain(error: BaseException) -> tuple[str, Status]:
    match error:
        case Failure():
            return str(error), error.status
        case Problem():
            return str(error), Status.USAGE if isinstance(error, BadInput) else Status.ERROR
        case KeyboardInterrupt() | typer.Abort():
            return "Interrupted. Whatever had not committed was rolled back.", Status.INTERRUPTED
        case typer.TyperException():
            return _usage(error), Status.USAGE
        case errors.Conflict():
            return str(error), Status.CONFLICT
        case errors.ApprovalRequired():
            return str(error), Status.APPROVAL_REQUIRED
        case psycopg.Error():
            return explain(error), Status.ERROR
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
