"""Turns whatever went wrong into a page with the cause and the next step."""

from http import HTTPStatus

import psycopg
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from undodb import errors
from undodb._shared.problems import BadInput, NotFound, Problem, Unreachable, explain
from undodb.console.responses import page

_ROUTING = {
    404: "There is no such page.",
    405: "This address is for one of the console's forms. Go back, and use its button.",
}


def explained(request: Request, person: str, error: Problem | psycopg.Error) -> Response:
    status, title = _kind(error)
    return page(request, "failure.html", status, title=title, message=message(error), person=person)


def message(error: Problem | psycopg.Error) -> str:
    if isinstance(error, Unreachable):
        return f"{error.cause} Check the console's DSN and that the server runs, then reload this page."
    return explain(error) if isinstance(error, psycopg.Error) else str(error)


def _kind(error: Exception) -> tuple[int, str]:
    match error:
        case NotFound() | errors.UnknownHandle():
            return 404, "Not found"
        case BadInput() | psycopg.DataError():
            return 400, "That cannot be read"
        case errors.NotInstalled():
            return 503, "undodb is not ready"
        case errors.Refused() | psycopg.errors.InsufficientPrivilege():
            return 403, "Nothing was done"
        case errors.Error() | psycopg.IntegrityError():
            return 409, "Nothing was done"
        case Unreachable():
            return 503, "The database cannot be reached"
        case psycopg.OperationalError():
            return 503, "The database did not finish that"
    return 500, "The database refused that"


def refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = error.status_code
    title = HTTPStatus(status).phrase.capitalize()
    detail = _ROUTING.get(status, title) if error.detail == HTTPStatus(status).phrase else str(error.detail)
    response = page(request, "failure.html", status, title=title, message=detail)
    response.headers.update(error.headers or {})
    return response


def bug(request: Request, _error: Exception) -> Response:
    detail = "The console failed. The server's log has the cause."
    return page(request, "failure.html", 500, title="Something went wrong", message=detail)
