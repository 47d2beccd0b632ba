"""Undo for what AI agents write to Postgres."""

from undodb.admin.scripts import VERSION as __version__  # noqa: N811
from undodb.classify import classify
from undodb.errors import (
    ApprovalRequired,
    Conflict,
    Denied,
    Error,
    Expired,
    NotInstalled,
    NotUndoable,
    Refused,
    UnknownHandle,
    Unreadable,
)
from undodb.guard.connections import AsyncConnection, Connection, connect
from undodb.guard.cursors import AsyncCursor, Cursor
from undodb.models import (
    Action,
    Classification,
    OnConflict,
    Preview,
    Request,
    RequestStatus,
    RowChange,
    RowConflict,
    TableEffect,
    Tier,
    UndoResult,
    UndoStatus,
)

__all__ = [
    "Action",
    "ApprovalRequired",
    "AsyncConnection",
    "AsyncCursor",
    "Classification",
    "Conflict",
    "Connection",
    "Cursor",
    "Denied",
    "Error",
    "Expired",
    "NotInstalled",
    "NotUndoable",
    "OnConflict",
    "Preview",
    "Refused",
    "Request",
    "RequestStatus",
    "RowChange",
    "RowConflict",
    "TableEffect",
    "Tier",
    "UndoResult",
    "UndoStatus",
    "UnknownHandle",
    "Unreadable",
    "__version__",
    "classify",
    "connect",
]
