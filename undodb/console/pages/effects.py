"""Effects outside the database: those that are held, and those that a person must see to."""

from starlette.responses import Response

from undodb._shared.database import rows, value
from undodb._shared.problems import NotFound
from undodb.console import entries
from undodb.console.visit import Visit
from undodb.errors import NotUndoable

_PAGE = 25
# The arguments are read only for the rows that are shown.
_EFFECTS = (
    entries.EFFECTS
    + """
    WHERE handle = ANY (ARRAY(
      SELECT handle FROM undodb.effects WHERE {where} ORDER BY {order} LIMIT %s OFFSET %s))
    ORDER BY {order}
"""
)
_IS_STUCK = """(handle = ANY ((SELECT undodb._shown_troubles())::text[])
                OR (state = 'running' AND error IS NOT NULL))"""
_SECTIONS = {
    "stuck": _EFFECTS.format(where=_IS_STUCK, order="created_at, handle"),
    "waiting": _EFFECTS.format(where="state = 'held'", order="due_at, created_at, handle"),
    "others": _EFFECTS.format(where=f"state <> 'held' AND NOT {_IS_STUCK}", order="created_at DESC, handle"),
}


def show(visit: Visit) -> Response:
    page = visit.page_number()
    found = {
        name: rows(visit.conn, query, [_PAGE + 1, (page - 1) * _PAGE]) for name, query in _SECTIONS.items()
    }
    if page > 1 and not any(found.values()):
        return visit.redirect("/effects")
    return visit.render(
        "effects.html",
        **{name: effects[:_PAGE] for name, effects in found.items()},
        page=page,
        has_more=any(len(effects) > _PAGE for effects in found.values()),
    )


def cancel(visit: Visit) -> Response:
    handle = visit.given("handle")
    with visit.acting():
        if not rows(visit.conn, "SELECT handle FROM undodb.effects WHERE handle = %s", [handle]):
            raise NotFound("No effect that you may see has this handle. Look for it in Effects.")
        # A worker may have got there first, and a compensation is more than the person asked for.
        if value(visit.conn, "SELECT undodb.undo(%s::text)", [handle])["status"] == "compensating":
            raise NotUndoable("It has been sent meanwhile. To have it compensated, open it and choose Undo.")
    return visit.show_answer(f"/actions/{handle}")


def resolve(visit: Visit) -> Response:
    handle = visit.given("handle")
    value(
        visit.conn,
        "SELECT undodb._resolve_effect_as(%s, %s, %s)",
        [visit.person, handle, visit.given("outcome")],
    )
    return visit.show_answer(f"/actions/{handle}")
