"""The inbox of requests that wait for a person."""

from starlette.responses import Response

from undodb._shared.database import Row, rows, value
from undodb._shared.problems import NotFound
from undodb.console import diffs
from undodb.console.visit import IS_PENDING, Visit

_PAGE = 20
_PENDING = f"""
    SELECT * FROM undodb.requests WHERE id = ANY (ARRAY(
      SELECT id FROM undodb.requests WHERE {IS_PENDING} ORDER BY created_at, id LIMIT {_PAGE} OFFSET %s))
    ORDER BY created_at, id
"""
_EARLIER = f"""
    SELECT * FROM undodb.requests WHERE id = ANY (ARRAY(
      SELECT id FROM undodb.requests WHERE NOT ({IS_PENDING})
      ORDER BY coalesce(decided_at, expires_at) DESC LIMIT {_PAGE}))
    ORDER BY coalesce(decided_at, expires_at) DESC
"""


def _with_samples(requests: list[Row]) -> list[Row]:
    return [request | {"sample": diffs.grouped(request["preview"]["sample"])} for request in requests]


def inbox(visit: Visit) -> Response:
    page = visit.page_number()
    earlier = rows(visit.conn, _EARLIER)
    return visit.render(
        "approvals.html",
        requests=_with_samples(rows(visit.conn, _PENDING, [(page - 1) * _PAGE])),
        earlier=earlier,
        answered=[request for request in earlier if request["id"] == visit.given("answered")],
        page=page,
        page_size=_PAGE,
    )


def show(visit: Visit) -> Response:
    found = rows(visit.conn, "SELECT * FROM undodb.requests WHERE id = %s", [visit.given("id")])
    if not found:
        raise NotFound("No request that you may see has this id. It may have been purged. Look in Approvals.")
    return visit.render("request.html", request=_with_samples(found)[0])


def approve(visit: Visit) -> Response:
    return _answer(visit, approves=True)


def deny(visit: Visit) -> Response:
    return _answer(visit, approves=False)


def _answer(visit: Visit, *, approves: bool) -> Response:
    arguments = [visit.person, visit.given("id"), approves, visit.given("reason").strip() or None]
    value(visit.conn, "SELECT undodb._answer_as(%s, %s, %s, %s)", arguments)
    return visit.redirect("/approvals", answered=visit.given("id"))
