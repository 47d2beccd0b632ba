"""Searching the history, from the newest action back."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from undodb._shared.database import Connection, Row, rows, value

_FILTERS = "%(actor)s, %(table)s::oid::regclass, %(handles)s::text[], %(since)s, %(until)s"
_NEWEST = f"""
    SELECT * FROM undodb.history
    WHERE handle = ANY ((SELECT undodb._newest_handles({_FILTERS}, %(until_handle)s, %(limit)s))::text[])
    ORDER BY created_at DESC, handle DESC
"""
_COUNT = f"SELECT cardinality(undodb._newest_handles({_FILTERS}, %(until_handle)s, NULL)) AS actions"
_ACTIVITY = f"SELECT * FROM undodb._activity({_FILTERS}, %(origin)s, %(width)s)"
_TABLE = "SELECT coalesce(to_regclass(%s), undodb.dropped_table(%s))::oid"


def table_id(conn: Connection, name: str) -> int:
    """The table of that name, also if it has been dropped."""
    # The cast is for the server's own error.
    return int(value(conn, _TABLE, [name, name]) or value(conn, "SELECT %s::regclass::oid", [name]))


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
