"""Undo for what AI agents write to Postgres."""

from undodb import rules
from undodb.admin.scripts import VERSION as __version__  # noqa: N811
from undodb.classify import classify
from undodb.connections import AsyncConnection, Connection, connect
from undodb.drivers.psycopg.cursors import AsyncCursor, Cursor
from undodb.errors import (
    ApprovalRequired,
    Conflict,
    Denied,
    Error,
    Expired,
    Mismatch,
    NotInstalled,
    NotUndoable,
    Refused,
    TaskRejected,
    UnknownHandle,
    Unreadable,
)
from undodb.models import (
    Action,
    Classification,
    Effect,
    EffectState,
    OnConflict,
    Preview,
    Request,
    RequestStatus,
    RowChange,
    RowConflict,
    TableEffect,
    TaskReport,
    TaskState,
    Tier,
    ToolCall,
    ToolResult,
    UndoResult,
    UndoStatus,
    Verdict,
)
from undodb.tasks.decorator import tool
from undodb.tasks.running import current_call
from undodb.tasks.task import AsyncTask, Task
from undodb.tasks.worker import Worker

__all__ = [
    "Action",
    "ApprovalRequired",
    "AsyncConnection",
    "AsyncCursor",
    "AsyncTask",
    "Classification",
    "Conflict",
    "Connection",
    "Cursor",
    "Denied",
    "Effect",
    "EffectState",
    "Error",
    "Expired",
    "Mismatch",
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
    "Task",
    "TaskRejected",
    "TaskReport",
    "TaskState",
    "Tier",
    "ToolCall",
    "ToolResult",
    "UndoResult",
    "UndoStatus",
    "UnknownHandle",
    "Unreadable",
    "Verdict",
    "Worker",
    "__version__",
    "classify",
    "connect",
    "current_call",
    "rules",
    "tool",
]
