"""An undo that a person asks for: what it would do in each mode, and doing just that.

A review carries a digest of its rehearsal. An undo that differs is rolled back and reviewed again.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import psycopg
from psycopg.pq import DiagnosticField

from undodb._shared import any_bytes, exact_json
from undodb._shared.database import Row, value
from undodb._shared.text import counted
from undodb.console import diffs, entries
from undodb.console.definitions import Definition, compared
from undodb.console.visit import Visit
from undodb.errors import Conflict, Expired, NotUndoable
from undodb.models import OnConflict, UndoStatus

_Refusal = Conflict | Expired | NotUndoable

_SAMPLE = 20
_MOST_SAMPLED_ACTIONS = 3
_MOST_DEPENDANTS = 50
_WRITES = {"deleted": "deletes {} from {}", "updated": "updates {} in {}", "inserted": "inserts {} into {}"}
_PARTIAL_MERGES = (OnConflict.MERGE_OR_SKIP, OnConflict.MERGE_BY_COLUMN)
_UNSENT = ("held", "failed")


@dataclass(frozen=True)
class Choice:
    """A mode in which the undo succeeds."""

    result: Row
    digest: str
    steps: list[str]
    """All that it does, in words."""
    sample: list[diffs.Group]
    definitions: list[Definition]
    dependants: list[Row]
    """The first of the later actions that it takes back too."""

    @property
    def skipped(self) -> list[Row]:
        return list(self.result.get("skipped", []))

    def is_like(self, other: "Choice") -> bool:
        return (self.digest, self.steps, self.sample) == (other.digest, other.steps, other.sample)


@dataclass(frozen=True)
class Review:
    choices: dict[OnConflict, Choice]
    conflicts: list[Row]
    refusal: str | None


@dataclass(frozen=True)
class Undo:
    """What to take back, and how the review speaks of it."""

    call: str
    arguments: Sequence[object]
    reach: int
    """How many actions a task or a period holds, which can grow after a review."""
    title: str
    verb: str
    entries: list[Row]
    path: str
    """Its review and its form are under this path, and take `query`."""
    query: dict[str, str]
    back: str
    period: tuple[datetime, datetime] | None = None

    @property
    def standing(self) -> list[Row]:
        """The listed actions that it has yet to take back."""
        return [
            entry
            for entry in self.entries
            if not entry["undone_by"] and not (entry["is_undo"] and self.entries[1:])
        ]

    def review(self, visit: Visit) -> Review:
        """Rehearse it, and if that fails, each way round."""
        whole = self._run(visit, OnConflict.FAIL, dry_run=True)
        if isinstance(whole, dict):
            return Review({OnConflict.FAIL: self._choice(visit, whole)}, [], None)
        choices: dict[OnConflict, Choice] = {}
        for mode in _ways_round(visit, whole):
            if mode in _PARTIAL_MERGES and OnConflict.MERGE in choices:
                continue
            if isinstance(result := self._run(visit, mode, dry_run=True), dict):
                choice = self._choice(visit, result)
                if choice.steps and not any(map(choice.is_like, choices.values())):
                    choices[mode] = choice
        return Review(choices, _conflicts(whole) if isinstance(whole, Conflict) else [], str(whole))

    def carry_out(self, visit: Visit, mode: OnConflict, reviewed: str) -> Row | None:
        """The undo's result, or None if it was refused or would not be what the person saw."""
        with visit.conn.transaction():
            result = self._run(visit, mode, dry_run=False)
            # A second click on the button finds nothing left to do, which needs no new review.
            if isinstance(result, dict) and (
                result["status"] == UndoStatus.ALREADY_UNDONE or self._digest(result) == reviewed
            ):
                return result
            raise psycopg.Rollback
        return None

    def _run(self, visit: Visit, mode: OnConflict, *, dry_run: bool) -> Row | _Refusal:
        try:
            # A rehearsal leaves nothing, not even the empty action that carries the person's name.
            with visit.conn.transaction(force_rollback=dry_run), visit.acting():
                if dry_run:
                    visit.conn.execute(f"SET LOCAL undodb.rehearsed_rows = {_SAMPLE}")
                return dict(value(visit.conn, self.call, [*self.arguments, mode.value, dry_run]))
        except (Conflict, Expired, NotUndoable) as refusal:
            return refusal

    def _digest(self, result: Row) -> str:
        skipped = sorted(
            exact_json.dumps([each.get(name) for name in ("handle", "table_name", "key")])
            for each in result.get("skipped", [])
        )
        outcome = [
            self.reach,
            result["status"],
            result["rows"],
            skipped,
            _dependants(result),
            result.get("taken_from"),
        ]
        return hashlib.sha256(exact_json.dumps(outcome).encode()).hexdigest()

    def _choice(self, visit: Visit, result: Row) -> Choice:
        written = result.get("rehearsed") or {"schema_changes": [], "tables": [], "sample": []}
        steps, sample = list(written["schema_changes"]), list(written["sample"])
        counts = [(table, verb) for table in written["tables"] for verb in _WRITES if table[verb]]
        steps += [_WRITES[verb].format(counted(table[verb], "row"), table["table"]) for table, verb in counts]
        # What a schema change saved comes back with its table, and is not recorded row by row.
        saved = result["rows"] - sum(table[verb] for table, verb in counts)
        if written["schema_changes"] and saved > 0:
            steps.append(f"puts back the saved values of {counted(saved, 'row')}")
            sample += self._saved_rows(visit, {table["table"] for table, _ in counts})
        redefined = [compared(change) for change in written.get("definitions", [])]
        dependants = entries.named(visit.conn, _dependants(result)[:_MOST_DEPENDANTS])
        steps += self._calls(result)
        return Choice(result, self._digest(result), steps, diffs.grouped(sample), redefined, dependants)

    def _saved_rows(self, visit: Visit, rewritten: set[str]) -> Iterator[Row]:
        for entry in [entry for entry in self.standing if entry["schema_changes"]][:_MOST_SAMPLED_ACTIONS]:
            for change in diffs.changes(visit.conn, entry["handle"], _SAMPLE):
                if change["after"] is None and change["table_name"] not in rewritten:
                    is_whole = change["op"] == "delete"
                    yield change | {"before": None, "after": change["before"]} if is_whole else change

    def _calls(self, result: Row) -> Iterator[str]:
        left_out = {each.get("handle") for each in result.get("skipped", [])}
        for entry in self.standing:
            if entry["tool"] and entry["handle"] not in left_out:
                verb = "cancels" if entry["effect_state"] in _UNSENT else "has a worker compensate"
                yield f"{verb} the call of {entry['tool']}"


def _ways_round(visit: Visit, refusal: _Refusal) -> list[OnConflict]:
    """Of two that come to the same, the earlier is offered."""
    if not isinstance(refusal, Conflict):
        return [OnConflict.SKIP] if isinstance(refusal, NotUndoable) else []
    modes = [OnConflict.MERGE, OnConflict.SKIP, *_PARTIAL_MERGES]
    return [*modes, OnConflict.CASCADE] if value(visit.conn, "SELECT undodb._caller_is_operator()") else modes


def _dependants(result: Row) -> list[str]:
    return [action["handle"] for action in result.get("dependants", [])]


def _conflicts(error: Conflict) -> list[Row]:
    """`Conflict.conflicts` would round a key's long decimals, and lose its bytes that are not UTF-8."""
    detail = error.pgresult and error.pgresult.error_field(DiagnosticField.MESSAGE_DETAIL)
    return list(any_bytes.load_json(detail or "[]"))
