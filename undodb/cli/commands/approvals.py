"""pending, approve and deny."""

from typing import Annotated

import typer

from undodb._shared import times
from undodb._shared.database import Row, connect, full_request_id, rows
from undodb.cli import render
from undodb.cli.jsonio import answer, emit
from undodb.cli.options import Dsn, Json
from undodb.cli.terminal import say
from undodb.models import Request

RequestId = Annotated[str, typer.Argument(metavar="ID", help="A request's id, or its start.")]


def pending(dsn: Dsn = None, as_json: Json = False) -> None:
    """Show the requests that wait for a person, oldest first."""
    with connect(dsn) as conn:
        found = rows(conn, "SELECT * FROM undodb.requests WHERE status = 'pending' ORDER BY created_at")
    if as_json:
        emit(found)
        return
    for request in found:
        render.request(Request(**request))
        say()
    say("To answer: undodb approve ID, or undodb deny ID --reason TEXT" if found else "Nothing is pending.")


def approve(
    request_id: RequestId,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Kept with the answer.")] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Let a held call run, once."""
    request = _decide(dsn, request_id, reason, approves=True)
    if as_json:
        emit(request)
        return
    say(("Approved ", "green"), (request["id"], "cyan"))
    say(f"{request['actor']} may send the call again, once, until {times.shown(request['expires_at'])}.")


def deny(
    request_id: RequestId,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="What the agent is told.")] = None,
    dsn: Dsn = None,
    as_json: Json = False,
) -> None:
    """Refuse a held call, or take back an unused approval."""
    request = _decide(dsn, request_id, reason, approves=False)
    answer(as_json, request, ("Denied ", "red"), (request["id"], "cyan"))


def _decide(dsn: str | None, prefix: str, reason: str | None, *, approves: bool) -> Row:
    with connect(dsn) as conn, conn.transaction():
        request_id = full_request_id(conn, prefix)
        conn.execute(
            "SELECT undodb._answer_as(session_user::text, %s, %s, %s)", [request_id, approves, reason]
        )
        return rows(conn, "SELECT * FROM undodb.requests WHERE id = %s", [request_id])[0]
