"""The table of pages, and what every request goes through."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import psycopg
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from undodb._shared import any_bytes
from undodb._shared.database import connect
from undodb._shared.problems import Problem
from undodb.console import access, failures
from undodb.console.pages import actions, actors, approvals, coverage, effects, rows, tasks, timeline, undo
from undodb.console.visit import Visit

_Page = Callable[[Visit], Response]

_PAGES: list[tuple[str, str, _Page]] = [
    ("GET", "/", timeline.show),
    ("GET", "/actions", actions.find),
    ("GET", "/actions/{handle}", actions.show),
    ("POST", "/actions/{handle}/review", undo.open_handle_review),
    ("GET", "/actions/{handle}/review", undo.review_handle),
    ("POST", "/actions/{handle}/undo", undo.undo_handle),
    ("GET", "/undo-since", undo.ask_period),
    ("POST", "/undo-since/review", undo.open_period_review),
    ("GET", "/undo-since/review", undo.review_period),
    ("POST", "/undo-since/undo", undo.undo_period),
    ("GET", "/row", rows.show),
    ("GET", "/actor", actors.show),
    ("POST", "/actor/pause", actors.pause),
    ("POST", "/actor/resume", actors.resume),
    ("GET", "/approvals", approvals.inbox),
    ("GET", "/approvals/{id}", approvals.show),
    ("POST", "/approvals/{id}/answer", approvals.answer),
    ("POST", "/approvals/{id}/approve", approvals.approve),
    ("POST", "/approvals/{id}/deny", approvals.deny),
    ("GET", "/effects", effects.show),
    ("POST", "/effects/{handle}/cancel", effects.cancel),
    ("POST", "/effects/{handle}/resolve", effects.resolve),
    ("GET", "/tasks", tasks.listing),
    ("GET", "/tasks/{handle}", tasks.show),
    ("POST", "/tasks/{handle}/resolve", tasks.resolve),
    ("POST", "/tasks/{handle}/answer", tasks.answer),
    ("GET", "/coverage", coverage.show),
]
# A review writes and rolls back, and a row's page brings undodb's index of rows up to date.
_NOT_READ_ONLY = (undo.review_handle, undo.review_period, rows.show)
_LARGEST_FORM = 64 * 1024


def create_app(dsn: str | None = None, *, user: access.SignIn, login_url: str | None = None) -> Starlette:
    """Return the console as an ASGI app, to mount under any prefix.

    `user(request)`, sync or async, is asked on every request. It returns the name of a person who may use the
    console, None for anyone else, or a Response to send instead. Those who get None are sent to `login_url`.
    Whoever is let in has all the rights of the role in `dsn`, which defaults as on the command line.
    """
    if not callable(user):
        raise TypeError(
            "The console is never open to all. Pass user=, a function that takes the request and returns the "
            "signed-in person's name, or None."
        )

    def endpoint(page: _Page) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            person = await access.sign_in(request, user, login_url)
            if isinstance(person, Response):
                return person
            form = await access.checked_form(request) if request.method == "POST" else {}
            response = await run_in_threadpool(_visit, page, dsn, request, person, form)
            access.keep_csrf_token(request, response)
            return response

        return respond

    routes = [Route(path, endpoint(page), methods=[method]) for method, path, page in _PAGES]
    return Starlette(
        routes=[*routes, Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))],
        exception_handlers={HTTPException: failures.refusal, Exception: failures.bug},
        max_body_size=_LARGEST_FORM,
    )


def _visit(page: _Page, dsn: str | None, request: Request, person: str, form: dict[str, str]) -> Response:
    # A connection for each request needs no lifespan, which a mounted app never gets, and survives restarts.
    try:
        with connect(dsn) as conn:
            any_bytes.accept(conn)
            visit = Visit(request, conn, person, form)
            if request.method == "POST" or page in _NOT_READ_ONLY:
                return page(visit)
            with conn.transaction():
                conn.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
                return page(visit)
    except (Problem, psycopg.Error) as error:
        return failures.explained(request, person, error)
