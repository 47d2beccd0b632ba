"""The inbox of requests that wait for a person."""

import re

from starlette.responses import Response

from undodb import errors
from undodb._shared.database import Row, rows, value
from undodb._shared.problems import BadInput, NotFound
from undodb.classify import read_script
from undodb.console import diffs
from undodb.console.visit import IN_REVIEW, IS_PENDING, Visit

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
_REVIEWS = f"SELECT * FROM undodb.tasks WHERE {IN_REVIEW} ORDER BY review_until LIMIT 100"


def _explained(request: Row) -> Row:
    return request | {
        "sample": diffs.grouped(request["preview"]["sample"]),
        **_truncations(request["statement"]),
    }


def _truncations(statement: str) -> Row:
    """No rehearsal counts what TRUNCATE removes from an unrecorded table, but the text says: every row."""
    try:
        script = read_script(statement)
    except errors.Error:  # such as a tool call
        return {"emptied": [], "only_empties": False, "cascades": False}
    return {
        "emptied": sorted(str(name) for name, op in script.facts.writes if op == "truncate"),
        "only_empties": all(each.command == "TRUNCATE" for each in script.statements),
        "cascades": any(re.search(r"\bcascade\b", each.text, re.IGNORECASE) for each in script.statements),
    }


def inbox(visit: Visit) -> Response:
    page = visit.page_number()
    requests = rows(visit.conn, _PENDING, [(page - 1) * _PAGE])
    if page > 1 and not requests:
        return visit.redirect("/approvals")
    return visit.render(
        "approvals.html",
        requests=list(map(_explained, requests)),
        reviews=rows(visit.conn, _REVIEWS),
        earlier=rows(visit.conn, _EARLIER),
        page=page,
        page_size=_PAGE,
    )


def show(visit: Visit) -> Response:
    found = rows(visit.conn, "SELECT * FROM undodb.requests WHERE id = %s", [visit.given("id")])
    if not found:
        raise NotFound("No request that you may see has this id. It may have been purged. Look in Approvals.")
    return visit.render("request.html", request=_explained(found[0]))


def answer(visit: Visit) -> Response:
    if visit.given("answer") not in ("approve", "deny"):
        raise BadInput("A request is approved or denied. Go back, and use one of its buttons.")
    return _answer(visit, approves=visit.given("answer") == "approve")


def approve(visit: Visit) -> Response:
    return _answer(visit, approves=True)


def deny(visit: Visit) -> Response:
    return _answer(visit, approves=False)


def _answer(visit: Visit, *, approves: bool) -> Response:
    arguments = [visit.person, visit.given("id"), approves, visit.given("reason").strip() or None]
    value(visit.conn, "SELECT undodb._answer_as(%s, %s, %s, %s)", arguments)
    return visit.show_answer(f"/approvals/{visit.given('id')}")
