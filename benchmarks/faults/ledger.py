"""The clients' own record of what they tried and what they were told. It owes nothing to undodb.

All processes append to one file, so its order is the order of events, and it outlives a killed writer.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import psycopg


class Transfer(NamedTuple):
    reference: str
    source: int
    target: int
    amount: int


TASK = "task"
KEYED = "statement with a key"


class Outcome(StrEnum):
    ACKNOWLEDGED = "acknowledged"
    FAILED = "failed"
    IN_DOUBT = "in doubt"


@dataclass
class Attempt:
    """One try at making transfers or, with `removes`, at taking them back. In doubt until it is answered."""

    client: str
    kind: str
    transfers: Sequence[Transfer]
    removes: bool
    outcome: Outcome = Outcome.IN_DOUBT
    handle: str | None = None
    error: str | None = None
    is_inside_undodb: bool = False
    """The error arose in one of undodb's functions."""


@dataclass
class Strike:
    fault: str
    aim: str
    exposed: list[Attempt] = field(default_factory=list)
    """What was under way at some time while it lasted."""


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.attempts: list[Attempt] = []
        self.strikes: list[Strike] = []
        self._open: dict[str, Attempt] = {}
        self._striking: Strike | None = None
        self._read_to = 0
        path.touch()

    @contextmanager
    def attempt(
        self, client: str, kind: str, transfers: Sequence[Transfer], *, removes: bool = False
    ) -> Iterator[Attempt]:
        """Note the work before it is sent, and how it ended after. The block may amend the attempt."""
        attempt = Attempt(client, kind, transfers, removes, Outcome.ACKNOWLEDGED)
        name = uuid4().hex
        self._write("begin", id=name, client=client, kind=kind, transfers=transfers, removes=removes)
        try:
            yield attempt
        except psycopg.Error as error:
            is_unsure = attempt.outcome is Outcome.IN_DOUBT or _is_lost_connection(error)
            attempt.outcome = Outcome.IN_DOUBT if is_unsure else Outcome.FAILED
            attempt.error = error.sqlstate or type(error).__name__
            attempt.is_inside_undodb = "undodb." in (error.diag.context or "")
            self._end(name, attempt)
            raise
        self._end(name, attempt)

    @contextmanager
    def strike(self, fault: str, aim: str) -> Iterator[Strike]:
        self._write("strike", fault=fault, aim=aim)
        self.read()
        yield self.strikes[-1]
        self._write("calm")

    def note_death(self, client: str) -> Attempt | None:
        """Returns what it was in the middle of."""
        self.read()
        self._write("death", client=client)
        return next((attempt for attempt in self._open.values() if attempt.client == client), None)

    def read(self) -> None:
        """Take in what has been written since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._read_to)
            text = file.read()
        whole = text[: text.rfind(b"}\n") + 1]
        self._read_to += len(whole)
        # A kill can tear a line. Then the work was not yet sent, or stays in doubt.
        for line in whole.splitlines():
            if line.endswith(b"}"):
                self._take(**json.loads(line))

    def _take(self, event: str, **fields: Any) -> None:
        match event:
            case "begin":
                transfers = [Transfer(*each) for each in fields["transfers"]]
                attempt = Attempt(fields["client"], fields["kind"], transfers, fields["removes"])
                self._open[fields["id"]] = attempt
                self.attempts.append(attempt)
                if self._striking:
                    self._striking.exposed.append(attempt)
            case "end":
                attempt = self._open.pop(fields["id"])
                attempt.outcome, attempt.handle = Outcome(fields["outcome"]), fields["handle"]
                attempt.error, attempt.is_inside_undodb = fields["error"], fields["is_inside_undodb"]
            case "death":
                self._open = {name: a for name, a in self._open.items() if a.client != fields["client"]}
            case "strike":
                self._striking = Strike(fields["fault"], fields["aim"], list(self._open.values()))
                self.strikes.append(self._striking)
            case "calm":
                self._striking = None

    def _end(self, name: str, attempt: Attempt) -> None:
        told = {key: getattr(attempt, key) for key in ("outcome", "handle", "error", "is_inside_undodb")}
        self._write("end", id=name, **told)

    def _write(self, event: str, **fields: Any) -> None:
        with self.path.open("ab", buffering=0) as file:
            file.write(f"\n{json.dumps({'event': event, **fields})}\n".encode())


def _is_lost_connection(error: psycopg.Error) -> bool:
    """Any other error is the server's word that the work did not commit, and the audit holds it to that."""
    if error.diag.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.diag.severity_nonlocalized != "ERROR" or error.diag.sqlstate.startswith("08")
