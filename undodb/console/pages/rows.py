"""One row's versions, and who made each."""

from starlette.responses import Response

from undodb._shared.database import value
from undodb._shared.problems import BadInput
from undodb._shared.timeline import row_versions
from undodb.console import diffs, entries
from undodb.console.visit import Visit

_PAGE = 25


def show(visit: Visit) -> Response:
    table, typed, page = visit.given("table").strip(), visit.given("key"), visit.page_number()
    key = value(visit.conn, "SELECT %s::jsonb", [typed]) if typed.strip() else None
    if not table or not isinstance(key, dict):
        raise BadInput(
            """A row is named by its table and its key, such as {"id": 7}. Choose a key in any action."""
        )
    versions = row_versions(visit.conn, table, typed)
    shown = versions[(page - 1) * _PAGE : page * _PAGE]
    if page > 1 and not shown:
        return visit.redirect("/row", table=table, key=typed)
    actions = {
        entry["handle"]: entry for entry in entries.named(visit.conn, [each["handle"] for each in shown])
    }
    return visit.render(
        "row.html",
        table=table,
        key=key,
        total=len(versions),
        versions=[
            (actions[each["handle"]], diffs.grouped([each])) for each in shown if each["handle"] in actions
        ],
        page=page,
        has_more=len(versions) > page * _PAGE,
    )
