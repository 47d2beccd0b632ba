"""One exception class per SQLSTATE. Defining a class registers it with psycopg, for every connection."""

import json
from typing import Any

import psycopg

from undodb.models import Request, RowConflict, TaskState


class Error(psycopg.DatabaseError):
    """The base of every error that undodb raises."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The server's context lines and JSON detail are for programs: the text keeps to the message.
        if message := self.diag.message_primary:
            self.args = (message,)


class Conflict(Error, code="UD001", name="UNDODB_CONFLICT"):
    """A later change is in the undo's way."""

    @property
    def conflicts(self) -> list[RowConflict]:
        """The first few things in the way. `undodb.conflicts(handle)` in SQL lists them all."""
        return [RowConflict(**row) for row in json.loads(self.diag.message_detail or "[]")]


class Expired(Error, code="UD002", name="UNDODB_EXPIRED"):
    """The action is past its `undo_until`."""


class UnknownHandle(Error, code="UD003", name="UNDODB_UNKNOWN_HANDLE"):
    """There is no such action or request, or it is not the caller's."""


class ApprovalRequired(Error, code="UD004", name="UNDODB_APPROVAL_REQUIRED"):
    """The call did not run, and waits for a person."""

    request: Request
    """Set by undodb's connections. Other clients of an agent role get the error without a request."""


class Refused(Error, code="UD005", name="UNDODB_REFUSED"):
    """The call is never allowed on this connection, or its actor is paused."""


class Denied(Error, code="UD006", name="UNDODB_DENIED"):
    """A person said no."""

    request: Request
    reason: str | None = None


class NotUndoable(Error, code="UD007", name="UNDODB_NOT_UNDOABLE"):
    """The action was irreversible, or its rows were erased."""


class NotInstalled(Error, code="UD008", name="UNDODB_NOT_INSTALLED"):
    """The database lacks undodb, or has a version that this package cannot use."""


class Mismatch(Error, code="UD009", name="UNDODB_MISMATCH"):
    """The call differs from the one that was first made under its key, or in its task."""


class TaskRejected(Error):
    """The task was not kept. It has been rolled back, except for what `remaining` lists."""

    task: str
    state: TaskState
    reasons: list[str]
    remaining: list[str]


class Unreadable(Error, psycopg.errors.SyntaxError):
    """The text is not valid SQL. Code that catches psycopg's own `SyntaxError` catches this too."""
