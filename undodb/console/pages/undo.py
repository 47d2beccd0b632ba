"""Undoing, by handle or by actor and time. A review rehearses it first, and a second form does it.

The review is a POST too, because a rehearsal takes the undo's locks. The second form carries a digest of the
rehearsal, and an undo that turns out otherwise is rolled back and reviewed again.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import psycopg
from psycopg.pq import DiagnosticField
from starlette.responses import Response

from undodb._shared import any_bytes, exact_json, times
from undodb._shared.database import Row, rows, value
from undodb._shared.problems import BadInput
from undodb._shared.timeline import Search
from undodb.console import entries
from undodb.console.pages import actions
from undodb.console.responses import redirect
from undodb.console.visit import Visit
from undodb.errors import Conflict, Expired, NotUndoable, UnknownHandle
from undodb.models import OnConflict, UndoStatus

_Refusal = Conflict | Expired | NotUndoable


@dataclass(frozen=True)
class _Undo:
    """What to take back, and how the review speaks of it."""

    call: str
    arguments: Sequence[object]
    reach: int
    """How many actions a task or a period holds, which can grow after a review."""
    title: str
    verb: str
    entries: list[Row]
    form: str
    back: str
    period: tuple[datetime, datetime] | None = None

    def digest(self, result: Row) -> str:
        skipped = sorted(
            exact_json.dumps([each.get(name) for name in ("handle", "table_name", "key")])
            for each in result.get("skipped", [])
        )
        outcome = [self.reach, result["status"], result["rows"], skipped]
        return hashlib.sha256(exact_json.dumps(outcome).encode()).hexdigest()

    def run(self, visit: Visit, mode: OnConflict, *, dry_run: bool = False) -> Row | _Refusal:
        try:
            # A rehearsal leaves nothing, not even the empty action that carries the person's name.
            with visit.conn.transaction(force_rollback=dry_run), visit.acting():
                return dict(value(visit.conn, self.call, [*self.arguments, mode.value, dry_run]))
        except (Conflict, Expired, NotUndoable) as refusal:
            return refusal


def review_handle(visit: Visit) -> Response:
    return _review(visit, _by_handle(visit))


def undo_handle(visit: Visit) -> Response:
    return _carry_out(visit, _by_handle(visit))


def ask_period(visit: Visit, problem: str | None = None) -> Response:
    typed = {name: visit.given(name) for name in ("actor", "since", "until")}
    return visit.render("period.html", 400 if problem else 200, typed=typed, problem=problem)


def review_period(visit: Visit) -> Response:
    try:
        return _review(visit, _by_period(visit))
    except BadInput as error:
        return ask_period(visit, str(error))
    except UnknownHandle:
        return ask_period(
            visit, f"{visit.given('actor')} did nothing in that time. Check the name and the time."
        )


def undo_period(visit: Visit) -> Response:
    return _carry_out(visit, _by_period(visit))


def _by_handle(visit: Visit) -> _Undo:
    handle = visit.given("handle")
    tasks = rows(visit.conn, "SELECT actions FROM undodb.tasks WHERE handle = %s", [handle])
    if tasks:
        listed = entries.named(visit.conn, tasks[0]["actions"][: actions.MOST_LISTED])
        verb, noun, back = "Undo", "this task", f"/tasks/{handle}"
    else:
        listed = actions.under(visit.conn, handle)
        is_action = bool(listed) and listed[0]["handle"] == handle
        verb, noun, back = "Undo", "this action" if is_action else "this transaction", f"/actions/{handle}"
        if is_action and listed[0]["is_undo"] and not listed[0]["is_redo"]:
            verb, noun = "Redo", "what this took back"
    call = "SELECT undodb.undo(%s::text, %s, %s)"
    reach = len(tasks[0]["actions"]) if tasks else 0
    return _Undo(
        call,
        [handle],
        reach,
        f"{verb} {noun}?",
        verb,
        listed,
        visit.url(f"/actions/{handle}/undo"),
        visit.url(back),
    )


def _by_period(visit: Visit) -> _Undo:
    actor, since = visit.given("actor"), visit.moment("since")
    if not actor or not since:
        raise BadInput("Give both an actor and the time since which to undo.")
    now = value(visit.conn, "SELECT clock_timestamp()")
    until = min(now, visit.moment("until") or now)
    if since > until:
        raise BadInput(
            f"{times.shown(since)} is after the period's end. For an earlier day, give the date too."
        )
    search = Search(actor=actor, since=since, until=until)
    reach = search.count(visit.conn)  # First, so that it counts nothing that the list lacks.
    listed = search.newest(visit.conn, actions.MOST_LISTED)
    return _Undo(
        "SELECT undodb.undo_since(%s, %s, %s, %s, %s)",
        [actor, since, until],
        reach,
        f"Undo what {actor} did in this period?",
        "Undo",
        entries.described(visit.conn, listed),
        # Both ends are fixed here, so that the undo takes what was reviewed and nothing that came since.
        visit.url("/undo-since/undo", actor=actor, since=since.isoformat(), until=until.isoformat()),
        visit.url("/", actor=actor),
        (since, until),
    )


def _review(visit: Visit, undo: _Undo, *, was_refused: bool = False) -> Response:
    """Rehearse it, and if that fails, each way round."""
    whole = undo.run(visit, OnConflict.FAIL, dry_run=True)
    choices = {OnConflict.FAIL: whole}
    if isinstance(whole, Conflict):
        choices[OnConflict.MERGE] = undo.run(visit, OnConflict.MERGE, dry_run=True)
    if isinstance(whole, Conflict | NotUndoable):
        choices[OnConflict.SKIP] = undo.run(visit, OnConflict.SKIP, dry_run=True)
    return visit.render(
        "review.html",
        409 if was_refused else 200,
        undo=undo,
        was_refused=was_refused,
        most_listed=actions.MOST_LISTED,
        conflicts=_conflicts(whole) if isinstance(whole, Conflict) else [],
        refusal=None if isinstance(whole, dict) else str(whole),
        choices={mode.value: result for mode, result in choices.items() if isinstance(result, dict)},
    )


def _conflicts(error: Conflict) -> list[Row]:
    """`Conflict.conflicts` would round a key's long decimals, and lose its bytes that are not UTF-8."""
    detail = error.pgresult and error.pgresult.error_field(DiagnosticField.MESSAGE_DETAIL)
    return list(any_bytes.load_json(detail or "[]"))


def _as_reviewed(visit: Visit, undo: _Undo, mode: OnConflict) -> Row | None:
    """The undo's result, or None if it was refused or would not be what the person saw."""
    with visit.conn.transaction():
        result = undo.run(visit, mode)
        # A second click on the button finds nothing left to do, which needs no new review.
        if isinstance(result, dict) and (
            result["status"] == UndoStatus.ALREADY_UNDONE or undo.digest(result) == visit.given("reviewed")
        ):
            return result
        raise psycopg.Rollback
    return None


def _carry_out(visit: Visit, undo: _Undo) -> Response:
    if (mode := visit.given("on_conflict") or OnConflict.FAIL) not in list(OnConflict):
        raise BadInput("An undo fails, skips or merges when it meets a conflict. There is no force.")
    if (result := _as_reviewed(visit, undo, OnConflict(mode))) is None:
        return _review(visit, undo, was_refused=True)
    if result.get("skipped"):  # Nothing keeps this list, so it cannot wait for a redirect.
        return visit.render("partial.html", result=result, undo=undo)
    if undo.verb == "Undo" and not undo.period:
        return redirect(undo.back)
    return visit.redirect(f"/actions/{result['handle']}") if result["handle"] else _review(visit, undo)
