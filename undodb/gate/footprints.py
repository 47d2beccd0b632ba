"""Follows a statement's names through views, triggers, cascades and function bodies. No I/O."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from undodb.classify import (
    Facts,
    Name,
    escape_reason,
    harmless_builtin,
    is_escaping,
    protection,
    read_definition,
    read_routine,
)

WRITES = frozenset({"insert", "update", "delete", "truncate"})
RELATIONS = WRITES | {"read"}
FUNCTIONS = frozenset({"function", "field", "planned", "runner"})
_UNDOING = protection.UNDO_FUNCTIONS | {"conflicts"}

_definition = lru_cache(maxsize=512)(read_definition)
_routine = lru_cache(maxsize=512)(read_routine)


class Lookup(NamedTuple):
    """A question for `undodb._describe`."""

    kind: str
    schema: str | None
    name: str
    anywhere: bool = False


Answers = Mapping[Lookup, list[dict[str, Any]]]


@dataclass
class Footprint:
    """All that a call can touch, as far as the catalog tells."""

    lookups: dict[Lookup, None] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    escapes: list[str] = field(default_factory=list)
    """Effects that a rollback does not take back."""
    commits: bool = False
    writes: bool = False
    locks: bool = False
    """It does something harmless that a read-only transaction rejects."""
    leaves_mark: bool = False
    """It does something that asks nobody, but that a second run would do again: `nextval`, say."""
    exports_snapshot: bool = False
    undoes: bool = False
    calls_code: bool = False
    is_open_ended: bool = False
    """Some of it is known only as it runs."""
    has_deferred: bool = False
    unrecorded: set[int] = field(default_factory=set)
    trackable: set[int] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)
    depth: int = 0
    """How much of the catalog went into it: see `undodb._stamp`."""
    rests_on_session: bool = False


def trace(facts: Facts, answers: Answers) -> Footprint:
    """The footprint, given these answers. It is complete once every one of its `lookups` has an answer."""
    tracer = _Tracer(facts)
    while tracer.pending:
        lookup = tracer.pending.popleft()
        if lookup in answers:
            tracer.take(lookup, answers[lookup])
    return tracer.footprint


def lookup_for(kind: str, name: Name, *, anywhere: bool) -> Lookup:
    return Lookup(kind, name.schema, name.name, anywhere and name.schema is None)


class _Tracer:
    def __init__(self, facts: Facts) -> None:
        self.footprint = Footprint()
        self.pending: deque[Lookup] = deque()
        self._own = facts
        self._follow(facts, anywhere=False)
        if facts.schema_changes:
            # By the time of a write, its target's name may have passed to another table in the call.
            self.footprint.rests_on_session = self.footprint.calls_code = True
            for op in sorted({op for _, op in facts.writes}):
                self._want_all(op, facts.reads, facts.changes_path)

    def _want(self, lookup: Lookup) -> None:
        if lookup not in self.footprint.lookups:
            self.footprint.lookups[lookup] = None
            self.pending.append(lookup)

    def _want_all(self, kind: str, names: Iterable[Name], anywhere: bool) -> None:
        for name in sorted(names, key=str):
            self._want(lookup_for(kind, name, anywhere=anywhere))

    def _follow(self, facts: Facts, *, anywhere: bool) -> None:
        footprint = self.footprint
        anywhere = anywhere or facts.changes_path or self._own.changes_path
        footprint.refusals += facts.refusals
        footprint.escapes += facts.escapes
        footprint.commits |= facts.commits
        footprint.locks |= facts.locks_rows
        footprint.writes |= bool(facts.writes or facts.schema_changes)
        if facts is self._own:
            footprint.is_open_ended |= facts.dynamic or bool(
                facts.changes_path and facts.writes and not facts.schema_changes
            )
        else:
            footprint.is_open_ended |= facts.dynamic or bool(facts.schema_changes)
        for name, op in sorted(facts.writes, key=str):
            self._want(lookup_for(op, name, anywhere=anywhere))
        self._want_all("read", facts.reads - {name for name, _ in facts.writes}, anywhere)
        self._want_all("function", facts.functions | facts.escaping_calls, anywhere)
        self._want_all("planned", facts.planned_functions, anywhere)
        self._want_all("runner", facts.query_runners, anywhere)
        self._want_all("type", (name for name in facts.types if name.schema != "pg_catalog"), False)
        for kind, names in (
            ("field", facts.fields),
            ("operator", facts.operators),
            ("prepared", facts.prepared),
        ):
            self._want_all(kind, (Name(None, name) for name in names), anywhere)

    def take(self, lookup: Lookup, found: list[dict[str, Any]]) -> None:
        if lookup.kind in WRITES and not found:
            # The call may create it as it runs, perhaps as a view on anything else that it names.
            self.footprint.is_open_ended |= not self._own.schema_changes
            if Name(lookup.schema, lookup.name) in self._own.reads:
                self._want_all(lookup.kind, self._own.reads, lookup.anywhere)
        self.footprint.rests_on_session |= lookup.kind == "prepared"
        for thing in found:
            if lookup.kind in RELATIONS:
                self._take_relation(lookup, thing)
            elif lookup.kind in FUNCTIONS:
                self._take_function(lookup, thing)
            elif lookup.kind == "prepared":
                self._take_prepared(lookup, thing)
            else:
                self._take_steps(thing["steps"])

    def _take_steps(self, steps: list[list[str]]) -> None:
        for kind, schema, name in steps:
            self._want(Lookup(kind, schema, name))

    def _take_prepared(self, lookup: Lookup, statement: dict[str, Any]) -> None:
        if not statement["from_sql"]:
            self.footprint.refusals.append(
                f"{lookup.name} was prepared by the driver, for its own use. Send the statement itself."
            )
        self._follow(_definition(statement["definition"]), anywhere=True)

    def _take_relation(self, lookup: Lookup, relation: dict[str, Any]) -> None:
        footprint = self.footprint
        if relation.get("is_system"):
            name = Name(relation["schema"], lookup.name)
            if refusal := protection.reading(name) if lookup.kind == "read" else protection.writing(name):
                footprint.refusals.append(refusal)
            return
        footprint.tables.add(relation["qualified"])
        if relation["has_parts"]:
            footprint.depth = 2
        self._take_steps(relation["steps"])
        for definition in filter(
            None, [relation["query"], *relation["policies"], *relation.get("rules", ())]
        ):
            self._follow(_definition(definition), anywhere=False)
        if lookup.kind != "read":
            self._take_write(lookup.kind, relation)

    def _take_write(self, op: str, relation: dict[str, Any]) -> None:
        footprint = self.footprint
        footprint.depth = max(footprint.depth, 2 if relation["is_allowed"] else 1)
        footprint.has_deferred |= relation["has_deferred"]
        self._take_steps(relation["write_steps"])
        if relation["query"] and not relation["is_replaced"]:
            self._want_all(op, _definition(relation["query"]).reads, False)
        if relation["is_allowed"]:
            return
        if relation["kind"] == "f":
            footprint.escapes.append(
                f"{relation['qualified']} is a foreign table, whose rows undodb cannot record"
            )
        elif relation["is_unrecorded"]:
            footprint.unrecorded.add(relation["oid"])
            if relation["is_trackable"]:
                footprint.trackable.add(relation["oid"])

    def _take_function(self, lookup: Lookup, function: dict[str, Any]) -> None:
        footprint, name = self.footprint, lookup.name
        if function["schema"] == protection.SCHEMA:
            footprint.undoes |= name in _UNDOING
            if refusal := protection.calling(Name(protection.SCHEMA, name)):
                footprint.refusals.append(refusal)
            return
        is_compiled = function["is_builtin"] or function["language"] in ("c", "internal")
        if not function["is_builtin"]:
            footprint.calls_code |= function["is_volatile"] or not is_compiled
        if function["is_allowed"]:
            # Its calls ask nobody, but what it writes to tables is still recorded and judged.
            footprint.depth, footprint.calls_code, footprint.leaves_mark = 2, True, True
            footprint.is_open_ended |= function["definition"] is not None
            footprint.locks |= function["is_builtin"]
            return
        self._take_steps(function["steps"])
        if is_compiled:
            may_escape = is_escaping(name) or (function["is_volatile"] and not harmless_builtin(name))
            if may_escape and lookup.kind != "runner":
                footprint.escapes.append(escape_reason(name))
            footprint.locks |= name == "nextval"
            footprint.exports_snapshot |= name == "pg_export_snapshot"
            footprint.leaves_mark |= name in ("nextval", "pg_notify")
        elif function["definition"] is not None:
            self._follow(
                _routine(function["definition"]), anywhere=lookup.anywhere or function["has_own_path"]
            )
        elif function["is_trusted"]:
            footprint.is_open_ended = True
        else:
            footprint.escapes.append(
                f"{name}() is written in {function['language']}, which can reach outside the database"
            )
