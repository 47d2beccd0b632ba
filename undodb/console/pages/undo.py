"""Undoing, by handle or by actor and time. A review rehearses it first, and a second form does it.

A review is a GET, so that the browser can go back to it. It takes the undo's locks, though, so its address
holds a key that only the person's own form leads to.
"""

from starlette.responses import Response

from undodb._shared import times
from undodb._shared.database import rows, value
from undodb._shared.problems import BadInput
from undodb._shared.timeline import Search
from undodb.console import access, entries
from undodb.console.pages import actions
from undodb.console.rehearsals import Undo
from undodb.console.visit import Visit
from undodb.errors import UnknownHandle
from undodb.models import OnConflict

_PERIOD = "/undo-since"


def open_handle_review(visit: Visit) -> Response:
    return _to_review(visit, f"/actions/{visit.given('handle')}", {})


def review_handle(visit: Visit) -> Response:
    path = f"/actions/{visit.given('handle')}"
    return _review(visit, _by_handle(visit)) if _has_key(visit, path) else visit.redirect(path)


def undo_handle(visit: Visit) -> Response:
    return _carry_out(visit, _by_handle(visit))


def ask_period(visit: Visit, problem: str | None = None) -> Response:
    return visit.render("period.html", 400 if problem else 200, typed=_typed_period(visit), problem=problem)


def open_period_review(visit: Visit) -> Response:
    return _to_review(visit, _PERIOD, _typed_period(visit))


def review_period(visit: Visit) -> Response:
    try:
        return _review(visit, _by_period(visit)) if _has_key(visit, _PERIOD) else ask_period(visit)
    except BadInput as error:
        return ask_period(visit, str(error))
    except UnknownHandle:
        return ask_period(
            visit, f"{visit.given('actor')} did nothing in that time. Check the name and the time."
        )


def undo_period(visit: Visit) -> Response:
    return _carry_out(visit, _by_period(visit))


def _typed_period(visit: Visit) -> dict[str, str]:
    return {name: visit.given(name) for name in ("actor", "since", "until")}


def _to_review(visit: Visit, path: str, query: dict[str, str]) -> Response:
    return visit.redirect(f"{path}/review", **query, key=access.key_to(visit.request, path))


def _has_key(visit: Visit, path: str) -> bool:
    return access.is_same(visit.given("key"), access.key_to(visit.request, path))


def _by_handle(visit: Visit) -> Undo:
    handle = visit.given("handle")
    path = f"/actions/{handle}"
    tasks = rows(visit.conn, "SELECT actions FROM undodb.tasks WHERE handle = %s", [handle])
    if tasks:
        listed = entries.named(visit.conn, tasks[0]["actions"][: actions.MOST_LISTED])
        verb, noun, back = "Undo", "this task", f"/tasks/{handle}"
    else:
        listed = actions.under(visit.conn, handle)
        is_action = bool(listed) and listed[0]["handle"] == handle
        verb, noun, back = "Undo", "this action" if is_action else "this transaction", path
        if is_action and listed[0]["is_undo"] and not listed[0]["is_redo"]:
            verb, noun = "Redo", "what this took back"
    return Undo(
        call="SELECT undodb.undo(%s::text, %s, %s)",
        arguments=[handle],
        reach=len(tasks[0]["actions"]) if tasks else 0,
        title=f"{verb} {noun}?",
        verb=verb,
        entries=listed,
        path=path,
        query={},
        back=back,
    )


def _by_period(visit: Visit) -> Undo:
    actor, since = visit.actor(), visit.moment("since")
    if not actor or not since:
        raise BadInput("Give both an actor and the time since which to undo.")
    now = value(visit.conn, "SELECT clock_timestamp()")
    until = min(now, visit.moment("until") or now)
    if since > until:
        raise BadInput(
            f"{times.shown(since)} is after the period's end. For an earlier day, give the date too."
        )
    search = Search(actor=actor, since=since, until=until)
    return Undo(
        call="SELECT undodb.undo_since(%s, %s, %s, %s, %s)",
        arguments=[actor, since, until],
        reach=search.count(visit.conn),  # Before the list, so that it counts nothing that the list lacks.
        title=f"Undo what {actor} did in this period?",
        verb="Undo",
        entries=entries.described(visit.conn, search.newest(visit.conn, actions.MOST_LISTED)),
        path=_PERIOD,
        # Both ends are fixed here, so that the undo takes what was reviewed and nothing that came since.
        query={"actor": actor, "since": since.isoformat(), "until": until.isoformat()},
        back=_PERIOD,
        period=(since, until),
    )


def _review(visit: Visit, undo: Undo) -> Response:
    was_refused = bool(visit.given("changed"))
    return visit.render(
        "review.html",
        409 if was_refused else 200,
        undo=undo,
        review=undo.review(visit),
        was_refused=was_refused,
        most_listed=actions.MOST_LISTED,
    )


def _carry_out(visit: Visit, undo: Undo) -> Response:
    if (mode := visit.given("on_conflict") or OnConflict.FAIL) not in list(OnConflict):
        raise BadInput(f"On a conflict, an undo does one of: {', '.join(OnConflict)}. There is no force.")
    if (result := undo.carry_out(visit, OnConflict(mode), visit.given("reviewed"))) is None:
        return _to_review(visit, undo.path, undo.query | {"changed": "1"})
    if undo.verb == "Undo" and not undo.period:
        return visit.redirect(undo.back)
    if result["handle"]:
        return visit.redirect(f"/actions/{result['handle']}")
    return _to_review(visit, undo.path, undo.query)
