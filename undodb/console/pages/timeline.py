"""The timeline: actions by value, actor, table, column, size, task and time."""

import re
from dataclasses import replace
from datetime import datetime, timedelta

import psycopg
from starlette.responses import Response

from undodb._shared import times
from undodb._shared.database import Row, value
from undodb._shared.problems import BadInput, Problem
from undodb._shared.text import shortened
from undodb._shared.timeline import Search, table_id
from undodb.console import chart, entries, failures
from undodb.console.pages.tasks import find_task
from undodb.console.visit import Visit

PAGE = 50
MOST_SEARCHED = 5000

_FILTERS = ("text", "actor", "table", "column", "min_rows", "task", "since", "until", "not_actor")
_SHORTEST_CHART = timedelta(minutes=10)


def show(visit: Visit) -> Response:
    filters = {name: visit.given(name) for name in _FILTERS}
    searches_all = visit.given("search") == "all"
    try:
        with visit.conn.transaction():
            search = _search(visit, filters)
    except (Problem, psycopg.DataError, psycopg.ProgrammingError, psycopg.NotSupportedError) as error:
        return visit.render("timeline.html", 400, filters=filters, problem=failures.message(error))
    # A task lists its actions, so no bound is needed to find them.
    most = None if searches_all or search.handles is not None else MOST_SEARCHED
    return visit.render(
        "timeline.html",
        filters=filters | {"actor": search.actor or ""},
        problem=None,
        why_not_recorded=value(visit.conn, "SELECT undodb._why_not_recorded(%s::oid)", [search.table]),
        searches_all=searches_all,
        most_searched=MOST_SEARCHED,
        is_first=not visit.given("before"),
        **_activity(visit, search, most),
        **_listing(visit, search, most),
    )


def _search(visit: Visit, filters: Row) -> Search:
    since, until = (visit.moment(name, or_yesterday=True) for name in ("since", "until"))
    if since and until and since > until:
        raise BadInput("The period ends before it starts. Make Since the earlier time.")
    if any("\0" in typed for typed in filters.values()):
        raise BadInput("No name or value has a NUL character. Take it out.")
    not_actor = visit.actor("not_actor")
    search = Search(
        actor=visit.actor(),
        since=since,
        until=until,
        not_actors=[not_actor] if not_actor else None,
        column=filters["column"].strip() or None,
        min_rows=_count(filters["min_rows"]),
        text=filters["text"].strip() or None,
    )
    if filters["table"].strip():
        search = replace(search, table=table_id(visit.conn, filters["table"].strip()))
    if filters["task"].strip():
        task = find_task(visit.conn, filters["task"])
        search = replace(
            search, handles=task["actions"], since=max(since or task["created_at"], task["created_at"])
        )
    return search


def _count(typed: str) -> int | None:
    digits = re.sub(r"[\s,_]", "", typed)
    if digits and not re.fullmatch(r"[0-9]{1,18}", digits):
        raise BadInput(f"'{shortened(typed, 40)}' is not a number of rows. Give a whole number, such as 100.")
    return int(digits) if digits else None


def _activity(visit: Visit, search: Search, most: int | None) -> Row:
    start, is_bounded = search.start(visit.conn, most)
    if start is None:
        return {"chart": None, "chart_start": None}
    now = value(visit.conn, "SELECT clock_timestamp()")
    end = max(start, min(search.until or now, now))
    drawn_from = start if is_bounded or search.until else min(start, end - _SHORTEST_CHART)
    drawn = chart.draw(visit.conn, replace(search, since=start), drawn_from, end)
    return {"chart": drawn, "chart_start": start if is_bounded else None}


def _listing(visit: Visit, search: Search, most: int | None) -> Row:
    if before := visit.given("before"):
        moment, _, handle = before.partition("_")
        until = times.parse(moment)
        if not isinstance(until, datetime):
            raise BadInput("That is no place in the timeline. Open the timeline again.")
        search = replace(search, until=until, until_handle=handle)
    start, is_bounded = search.start(visit.conn, most)
    found = replace(search, since=start).newest(visit.conn, PAGE + 1) if start else []
    older = stopped_at = None
    if len(found) > PAGE:
        last = found[PAGE - 1]
        older = f"{last['created_at'].isoformat()}_{last['handle']}"
    elif start and is_bounded:
        older, stopped_at = f"{start.isoformat()}_", start
    return {"entries": entries.described(visit.conn, found[:PAGE]), "older": older, "stopped_at": stopped_at}
