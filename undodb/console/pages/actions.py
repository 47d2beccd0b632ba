"""An action's page, and a transaction's."""

from contextlib import suppress

from starlette.responses import Response

from undodb._shared.database import Connection, Row, full_handle, full_request_id, rows, value
from undodb._shared.problems import NotFound
from undodb.console import diffs, entries
from undodb.console.visit import Visit

MOST_LISTED = 50

_TOTALS = """
    SELECT count(*) AS actions, coalesce(sum(rows), 0)::bigint AS rows,
           CASE WHEN min(state::text) = max(state::text) THEN min(state::text)
                ELSE 'partly_undone' END AS state
    FROM undodb._history_of(ARRAY[%(handle)s::text])
"""
_HAS_SIBLINGS = "SELECT EXISTS (SELECT FROM undodb._history_of(ARRAY[%s::text]) WHERE handle <> %s)"


def find(visit: Visit) -> Response:
    """Go to whatever has this handle or id, or its start."""
    typed = visit.given("handle")
    with suppress(NotFound):
        request = full_request_id(visit.conn, typed)
        if rows(visit.conn, "SELECT id FROM undodb.requests WHERE id = %s", [request]):
            return visit.redirect(f"/approvals/{request}")
    handle = full_handle(visit.conn, typed, "the timeline.")
    if rows(visit.conn, "SELECT handle FROM undodb.tasks WHERE handle = %s", [handle]):
        return visit.redirect(f"/tasks/{handle}")
    if not under(visit.conn, handle):
        raise NotFound("Nothing that you may see has this handle. It may have been rolled back or purged.")
    return visit.redirect(f"/actions/{handle}")


def under(conn: Connection, handle: str) -> list[Row]:
    """The first actions under an action's or a transaction's handle."""
    query = f"{entries.HISTORY} ORDER BY created_at LIMIT {MOST_LISTED}"
    return entries.described(conn, rows(conn, query, {"handles": [handle]}))


def show(visit: Visit) -> Response:
    handle = visit.given("handle")
    found = under(visit.conn, handle)
    if not found:
        return find(visit)
    if found[0]["handle"] != handle:
        [totals] = rows(visit.conn, _TOTALS, {"handle": handle})
        diff = diffs.page_of(visit, handle, totals["rows"])
        return visit.render("transaction.html", handle=handle, entries=found, totals=totals, diff=diff)
    [action] = found
    effects = rows(visit.conn, f"{entries.EFFECTS} WHERE handle = %s", [handle]) if action["tool"] else []
    return visit.render(
        "action.html",
        action=action,
        effects=effects,
        undone_by=entries.named(visit.conn, [action["undone_by"]]) if action["undone_by"] else [],
        left_by=entries.named(visit.conn, value(visit.conn, "SELECT undodb._partial_undos(%s)", [[handle]])),
        has_siblings=value(visit.conn, _HAS_SIBLINGS, [action["transaction"], handle]),
        diff=diffs.page_of(visit, handle, action["rows"]),
    )
