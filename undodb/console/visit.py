"""One request by a person who has been let in, with a connection of its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from undodb._shared import times
from undodb._shared.database import Connection, rows
from undodb._shared.problems import BadInput
from undodb._shared.text import shortened
from undodb._shared.timeline import Search
from undodb.console import responses
from undodb.console.access import csrf_token

# The view of requests is a security barrier, which a condition on the status would not pass.
IS_PENDING = "decided_at IS NULL AND expires_at > now()"
IN_REVIEW = "ended_at IS NULL AND review_until IS NOT NULL AND state = 'in_review'"
_FRAME = f"""
    SELECT clock_timestamp() AS now, current_database() AS database,
           (SELECT count(*) FROM undodb.requests WHERE {IS_PENDING}) AS pending,
           (SELECT count(*) FROM undodb.tasks WHERE {IN_REVIEW}) AS in_review,
           (SELECT count(*) FROM undodb.effects
            WHERE (state = 'held' AND due_at IS NOT NULL) OR state = 'unknown') AS unsettled,
           undodb._caller_is_operator() AS is_operator
"""


@dataclass(frozen=True)
class Visit:
    request: Request
    conn: Connection
    person: str
    form: Mapping[str, str]

    def given(self, name: str) -> str:
        """A part of the path, a field of the form or a parameter of the query. Empty if there is none."""
        return str({**self.request.query_params, **self.form, **self.request.path_params}.get(name, ""))

    def moment(self, name: str, *, or_yesterday: bool = False) -> datetime | None:
        if not (typed := self.given(name).strip()):
            return None
        return times.resolve(self.conn, times.parse(typed, or_yesterday=or_yesterday, is_end=name == "until"))

    def actor(self, name: str = "actor") -> str | None:
        """Without stray spaces, unless an actor has them: none may hide behind its name."""
        typed = self.given(name)
        if "\0" in typed:
            raise BadInput("No actor's name has a NUL character. Check the name.")
        is_exact = typed == typed.strip() or Search(actor=typed).newest(self.conn, 1)
        return (typed if is_exact else typed.strip()) or None

    def page_number(self) -> int:
        text = self.given("page").strip() or "1"
        if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) > 0):
            raise BadInput(f"'{shortened(text, 40)}' is not a page. Give a number from 1.")
        return int(text)

    @contextmanager
    def acting(self) -> Iterator[None]:
        """A transaction that is recorded under the person's name."""
        with self.conn.transaction():
            self.conn.execute("SELECT undodb.begin_action(%s)", [self.person])
            yield

    def url(self, path: str, /, **query: object) -> str:
        return responses.url(self.request, path, **query)

    def redirect(self, path: str, /, **query: object) -> Response:
        return responses.redirect(self.url(path, **query))

    def show_answer(self, path: str, /, **query: object) -> Response:
        """Show what was answered. That page has no button that a double click's second half could press."""
        return self.redirect(path, **query, answered=1)

    def render(self, template: str, status: int = 200, /, **context: Any) -> Response:
        [frame] = rows(self.conn, _FRAME)
        frame |= {
            "person": self.person,
            "csrf": csrf_token(self.request),
            "pauses": {
                pause["actor"]: pause for pause in rows(self.conn, "SELECT * FROM undodb._shown_pauses()")
            },
            "is_answer": bool(self.given("answered")),
        }
        return responses.page(self.request, template, status, **frame, **context)
