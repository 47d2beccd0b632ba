"""What lets a write be sent twice and run once: see sql/gate/idempotency.sql."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from undodb._postgres import (
    RECORD_TYPES,
)
from undodb.gate import scopes, wire
from undodb.gate.calls import Call
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.journal import Journal
from undodb.gate.wire import Command, Dialogue, Exchange, Result

_KEYED_OUTCOME = b"SELECT undodb._keyed_outcome($1, $2)"
_TASK_OUTCOME = b"SELECT undodb._task_outcome($1, $2)"
_NOTE_FAILURE = b"SELECT NULL FROM undodb._note_failed_write($1, $2, $3)"
_NOTHING = Command(b"", prepare=False)

# Stored rows are sent back as parameters, so that the server gives them their types again.
_MAX_STORED_VALUES = 20_000
_MAX_STORED_BYTES = 1_000_000

Outcome = dict[str, Any]


@dataclass
class IdempotencyRecord:
    digest: str
    key: str | None
    task: Journal | None
    is_new: bool = True
    """The task has not tried this call before."""
    was_admitted: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """For `undodb._begin_write`."""
        keyed = {"key": self.key} if self.key else {}
        return {"digest": self.digest} | keyed | (self.task.options if self.task else {})

    @property
    def can_be_replayed(self) -> bool:
        return bool(self.key or (self.task and self.task.has_key))

    def admit(self) -> None:
        if self.task:
            self.task.admit(None, is_new=self.is_new)
        self.was_admitted = True

    def noting(self, conn: AnyConnection, call: Call, results: Sequence[Result]) -> dict[str, Any]:
        """For `undodb._finish_write`."""
        counts = [result.command_tuples for result in (results if len(call.sent) > 1 else results[:1])]
        noted: dict[str, Any] = {"row_count": -1 if None in counts else sum(filter(None, counts))}
        if self.task and self.task.has_key and _can_store(results):
            noted["results"] = [_stored(conn, result) for result in results]
        return noted


def digest(call: Call) -> str:
    hashed = hashlib.sha256()
    for command in call.commands:
        values = [None if value is None else bytes(value) for value in command.params or ()]
        forms = [int(form) for form in command.formats or ()]
        hashed.update(repr((command.query.strip(), tuple(command.types), forms, values)).encode())
    return hashed.hexdigest()


def recall(conn: AnyConnection, record: IdempotencyRecord) -> Flow[Outcome | None]:
    """The outcome of the same call, if it has been made."""
    outcome: Outcome | None = None
    if record.task and (entry := record.task.take(None, record.digest)):
        record.is_new = False
        if not entry.has_failed:
            outcome = yield wire.ask(conn, _TASK_OUTCOME, record.task.handle, entry.id)
    if outcome is None and record.key:
        outcome = yield scopes.ask(conn, _KEYED_OUTCOME, record.key, record.digest)
    return outcome


def note_failure(conn: AnyConnection, record: IdempotencyRecord) -> Flow[None]:
    assert record.task
    yield wire.ask(conn, _NOTE_FAILURE, record.task.handle, record.task.lease, record.digest)


def _can_store(results: Sequence[Result]) -> bool:
    if not any(result.nfields for result in results):
        return False
    if sum(max(result.ntuples, 1) * result.nfields for result in results) > _MAX_STORED_VALUES:
        return False
    if any(result.ftype(n) in RECORD_TYPES for result in results for n in range(result.nfields)):
        return False
    return sum(len(value or b"") for result in results for value in _values(result)) <= _MAX_STORED_BYTES


def _values(result: Result) -> list[bytes | None]:
    return [result.get_value(row, n) for row in range(result.ntuples) for n in range(result.nfields)]


def _stored(conn: AnyConnection, result: Result) -> dict[str, Any]:
    columns = range(result.nfields)
    return {
        "names": [(result.fname(n) or b"").decode(conn._encoding) for n in columns],
        "types": [result.ftype(n) for n in columns],
        "format": result.fformat(0) if columns else 0,
        "values": [None if value is None else value.hex() for value in _values(result)],
    }


def replayed_results(conn: AnyConnection, outcome: Outcome) -> Dialogue[list[Result]]:
    """The results as they were, or one with no rows where they were not stored."""
    results = []
    for stored in outcome.get("results") or [{"names": []}]:
        results += yield Exchange([_giving_back(conn, stored) if stored["names"] else _NOTHING])
    return results


def _giving_back(conn: AnyConnection, stored: dict[str, Any]) -> Command:
    width = len(stored["names"])
    values = [None if value is None else bytes.fromhex(value) for value in stored["values"]] or [None] * width
    rows = ", ".join(
        f"({', '.join(f'${start + n + 1}' for n in range(width))})" for start in range(0, len(values), width)
    )
    names = ", ".join(f'column{n} AS "{_doubled(name)}"' for n, name in enumerate(stored["names"], 1))
    query = f"SELECT {names} FROM (VALUES {rows}) stored WHERE {bool(stored['values'])}"
    types = tuple(stored["types"]) * (len(values) // width)
    form = stored["format"]
    return Command(query.encode(conn._encoding), values, types, [form] * len(values), form, False)


def _doubled(name: str) -> str:
    return name.replace('"', '""')
