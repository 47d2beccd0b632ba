"""Moved to undodb._shared.database."""

from undodb._shared.database import (
    Connection,
    Row,
    connect,
    full_handle,
    full_request_id,
    rows,
    schema_changes,
    schema_changes_of,
    value,
)

__all__ = [
    "Connection",
    "Row",
    "connect",
    "full_handle",
    "full_request_id",
    "rows",
    "schema_changes",
    "schema_changes_of",
    "value",
]
