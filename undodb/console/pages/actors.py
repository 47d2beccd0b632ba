"""Pausing an actor, and resuming it."""

from starlette.responses import Response

from undodb._shared.database import rows
from undodb._shared.problems import BadInput
from undodb.console.visit import IS_PENDING, Visit

_STANDING = f"""
    SELECT EXISTS (SELECT FROM pg_roles WHERE rolname::text = %(name)s AND rolcanlogin) AS is_role,
           session_user::text = %(name)s AS is_own_role,
           (SELECT count(*) FROM undodb.requests
            WHERE {IS_PENDING} AND %(name)s IN (actor, db_user)) AS requests,
           (SELECT count(*) FROM undodb.effects
            WHERE state = 'held' AND due_at IS NOT NULL AND %(name)s IN (actor, db_user)) AS effects
"""


def _name(visit: Visit) -> str:
    if not (name := visit.given("actor")):
        raise BadInput("No actor was named. Choose Pause beside one in the timeline.")
    return name


def show(visit: Visit) -> Response:
    name = _name(visit)
    return visit.render("actor.html", name=name, standing=rows(visit.conn, _STANDING, {"name": name})[0])


def pause(visit: Visit) -> Response:
    visit.conn.execute("SELECT undodb._pause_as(%s, %s)", [visit.person, _name(visit)])
    return visit.show_answer("/actor", actor=_name(visit))


def resume(visit: Visit) -> Response:
    visit.conn.execute("SELECT undodb.resume(%s)", [_name(visit)])
    return visit.show_answer("/actor", actor=_name(visit))
