"""Searching the history, from the newest action back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from undodb._shared.database import Connection, Row, rows, value

_FILTERS = """ROW(%(actor)s::text, %(table)s::oid, %(handles)s::text[], %(since)s::timestamptz,
    %(until)s::timestamptz, %(not_actors)s::text[], %(column)s::text, %(min_rows)s::bigint, %(text)s::text
)::undodb.search_filter"""
_NEWEST = f"""
    SELECT * FROM undodb._history_of((SELECT undodb._newest_handles({_FILTERS}, %(until_handle)s, %(limit)s)))
    ORDER BY created_at DESC, handle DESC
"""
_COUNT = f"SELECT cardinality(undodb._newest_handles({_FILTERS}, %(until_handle)s, NULL)) AS actions"
_ACTIVITY = f"SELECT * FROM undodb._activity({_FILTERS}, %(origin)s, %(width)s)"
_VERSIONS = "SELECT * FROM undodb.row_versions(%s::regclass, %s::jsonb)"
_TABLE = "SELECT coalesce(to_regclass(%s), undodb.dropped_table(%s))::oid"


def table_id(conn: Connection, name: str) -> int:
    """The table of that name, also if it has been dropped."""
    # The cast is for the server's own error.
    return int(value(conn, _TABLE, [name, name]) or value(conn, "SELECT %s::regclass::oid", [name]))


def row_versions(conn: Connection, table: str, key: str) -> list[Row]:
    """The changes to the row whose key is this JSON, newest first."""
    return rows(conn, _VERSIONS, [table, key])[::-1]


def single_changes(conn: Connection, entries: Sequence[Row]) -> dict[str, Row]:
    """By handle, what the entries of one row changed: a row of `undodb.diff`, its columns in order."""
    handles = [entry["handle"] for entry in entries if entry["rows"] == 1]
    changes = {}
    for change in rows(conn, "SELECT * FROM undodb._single_changes(%s::text[])", [handles]):
        order = change.pop("columns")
        for side in ("key", "before", "after"):
            if values := change[side]:
                change[side] = {name: values[name] for name in order if name in values}
        changes[change.pop("handle")] = change
    return changes


@dataclass(frozen=True)
class Search:
    """Filters, of which None passes everything. Both ends of the period are part of it."""

    actor: str | None = None
    table: int | None = None
    handles: list[str] | None = None
    since: datetime | None = None
    until: datetime | None = None
    until_handle: str | None = None
    """Where the page before ended, among the actions at exactly `until`."""
    not_actors: list[str] | None = None
    column: str | None = None
    """Only actions with an update that changed a column of this name."""
    min_rows: int | None = None
    text: str | None = None
    """Part of a key or a value, in either case. With `column`, of that column's old or new value."""

    def newest(self, conn: Connection, limit: int | None) -> list[Row]:
        """Rows of `undodb.history`. It reads no further back than it takes to find them."""
        return rows(conn, _NEWEST, {**vars(self), "limit": limit})

    def count(self, conn: Connection) -> int:
        return int(rows(conn, _COUNT, vars(self))[0]["actions"])

    def start(self, conn: Connection, most: int | None) -> tuple[datetime | None, bool]:
        """When the period's newest `most` actions, matching or not, began, and whether it has older ones."""
        query = "SELECT * FROM undodb._search_start(%s, %s, %s)"
        [(start, is_bounded)] = conn.execute(query, [self.since, self.until, most]).fetchall()
        return start, is_bounded

    def activity(self, conn: Connection, origin: datetime, width: timedelta) -> list[Row]:
        return rows(conn, _ACTIVITY, {**vars(self), "origin": origin, "width": width})
