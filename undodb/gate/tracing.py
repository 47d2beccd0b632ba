"""Follows names through views, triggers, cascades and function bodies, to a footprint. No I/O."""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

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
from undodb.gate.footprints import FUNCTIONS, RELATIONS, WRITES, Answers, Footprint, Lookup, lookup_for

_UNDOING = protection.UNDO_FUNCTIONS | {"conflicts"}

_definition = lru_cache(maxsize=512)(read_definition)
_routine = lru_cache(maxsize=512)(read_routine)


class Tracer:
    """Traces the code of one call, which it looks for both in the catalog and among what the call defines."""

    def __init__(self, own: Facts, answers: Answers, server_version: int) -> None:
        self.footprint = Footprint()
        self._own, self._answers, self._server_version = own, answers, server_version
        self._pending: deque[Lookup] = deque()
        self._defined: dict[tuple[bool, str], list[Facts]] = defaultdict(list)
        for kind, name, facts in own.definitions:
            self._defined[kind == "function", name].append(facts)
        self._adds_untrusted_code = any(
            not extension["is_trusted"]
            for kind, name in own.installs
            if kind == "extension"
            for extension in answers.get(lookup_for(kind, name, anywhere=False), ())
        )

    def trace(self, facts: Facts) -> Footprint:
        self._follow(facts, anywhere=False)
        self._drain()
        # DDL may route a write to any table that it names. That is only a guess, and so refuses nothing.
        refusals = list(self.footprint.refusals)
        for op in sorted(WRITES & {lookup.kind for lookup in self.footprint.lookups}):
            self._want_all(op, facts.named, facts.changes_path)
        self._drain()
        self.footprint.refusals = refusals
        return self.footprint

    def _drain(self) -> None:
        while self._pending:
            lookup = self._pending.popleft()
            if lookup in self._answers:
                self._take(lookup, self._answers[lookup])

    def _want(self, lookup: Lookup) -> None:
        if lookup in self.footprint.lookups:
            return
        self.footprint.lookups[lookup] = None
        self._pending.append(lookup)

    def _want_all(self, kind: str, names: Iterable[Name], anywhere: bool) -> None:
        for name in sorted(names, key=str):
            self._want(lookup_for(kind, name, anywhere=anywhere))

    def _follow(self, facts: Facts, *, anywhere: bool) -> None:
        footprint = self.footprint
        anywhere = anywhere or facts.changes_path or self._own.changes_path
        footprint.refusals += facts.refusals
        footprint.escapes += facts.escapes
        footprint.commits |= facts.commits
        footprint.sets_application |= facts.sets_application
        footprint.locks |= facts.locks_rows
        footprint.writes |= bool(facts.writes or facts.schema_changes)
        if facts is self._own:
            writes_on_new_path = facts.changes_path and facts.writes and not facts.schema_changes
            footprint.is_open_ended |= facts.dynamic or bool(writes_on_new_path)
        else:
            footprint.is_open_ended |= facts.dynamic or bool(facts.schema_changes)
        for name, op in sorted(facts.writes, key=str):
            self._want(lookup_for(op, name, anywhere=anywhere))
        for kind, name in sorted(facts.uses, key=str):
            self._want(lookup_for(kind, name, anywhere=anywhere))
        self._want_all("read", facts.reads - {name for name, _ in facts.writes}, anywhere)
        self._want_all("switch", {name for name, _ in facts.switches}, anywhere)
        self._want_all("named", facts.named, anywhere)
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

    def _take(self, lookup: Lookup, found: list[dict[str, Any]]) -> None:
        defined = []
        if lookup.kind in RELATIONS | FUNCTIONS:
            defined = self._defined.get((lookup.kind in FUNCTIONS, lookup.name), [])
        for facts in defined:
            self.footprint.calls_code = True
            self._follow(facts, anywhere=False)
            if lookup.kind in WRITES:
                self._want_all(lookup.kind, facts.bases, lookup.anywhere)
        if not found:
            self._take_missing(lookup, is_defined=bool(defined))
        self.footprint.rests_on_session |= lookup.kind == "prepared"
        for thing in found:
            if lookup.kind in RELATIONS:
                self._take_relation(lookup, thing)
            elif lookup.kind in FUNCTIONS:
                self._take_function(lookup, thing)
            elif lookup.kind == "prepared":
                self._take_prepared(lookup, thing)
            elif lookup.kind == "named":
                self.footprint.tables.add(thing["qualified"])
            elif lookup.kind == "switch":
                self.footprint.refusals += [] if thing["keeps_recording"] else [protection.SWITCHES_ALL]
            elif lookup.kind == "language":
                self._take_language(lookup.name, thing["is_trusted"], "a function")
            else:
                self._take_code(thing["dependencies"], thing.get("definitions", ()))

    def _take_missing(self, lookup: Lookup, *, is_defined: bool) -> None:
        """The call may be about to make it."""
        own = self._own
        if lookup.kind in WRITES:
            self.footprint.is_open_ended |= not own.schema_changes
        if lookup.schema and own.schema_changes and own.changes_path:  # It may move things between schemas.
            self._want(Lookup(lookup.kind, None, lookup.name, True))
        if lookup.kind == "function" and own.schema_changes and not is_defined:
            if is_escaping(lookup.name) or self._adds_untrusted_code:
                self.footprint.escapes.append(escape_reason(lookup.name))
        elif lookup.kind == "language":
            self._take_language(lookup.name, not self._adds_untrusted_code, "a function")

    def _take_code(self, dependencies: list[list[str]], definitions: Iterable[str | None] = ()) -> None:
        for kind, schema, name in dependencies:
            self._want(Lookup(kind, schema, name))
        for definition in filter(None, definitions):
            self._follow(_definition(definition, self._server_version), anywhere=False)

    def _take_prepared(self, lookup: Lookup, statement: dict[str, Any]) -> None:
        if not statement["from_sql"]:
            self.footprint.refusals.append(
                f"{lookup.name} was prepared by the driver, for its own use. Send the statement itself."
            )
        self._follow(_definition(statement["definition"], self._server_version), anywhere=True)

    def _take_relation(self, lookup: Lookup, relation: dict[str, Any]) -> None:
        footprint = self.footprint
        if relation.get("is_system"):
            name = Name(relation["schema"], lookup.name)
            if refusal := protection.reading(name) if lookup.kind == "read" else protection.writing(name):
                footprint.refusals.append(refusal)
            elif lookup.kind != "read" and (escape := protection.catalog_escape(name)):
                footprint.escapes.append(escape)
            return
        footprint.tables.add(relation["qualified"])
        if relation["has_parts"]:
            footprint.depth = 2
        self._take_code(relation["dependencies"], [relation["query"], *relation["policies"]])
        if lookup.kind != "read":
            self._take_write(lookup.kind, relation)

    def _take_write(self, op: str, relation: dict[str, Any]) -> None:
        footprint = self.footprint
        footprint.depth = max(footprint.depth, 2 if relation["is_allowed"] else 1)
        footprint.has_deferred |= relation["has_deferred"]
        footprint.needs_action |= relation["needs_action"]
        self._take_code(relation["write_dependencies"], relation["rules"])
        if relation["query"] and not relation["is_replaced"]:
            self._want_all(op, _definition(relation["query"], self._server_version).bases, False)
        if relation["is_allowed"]:
            footprint.has_allowance = True
        elif relation["is_elsewhere"]:
            what = "is a foreign table" if relation["kind"] == "f" else "is kept by an extension"
            footprint.escapes.append(f"{relation['qualified']} {what}, whose rows undodb cannot record")
        elif relation["is_unrecorded"]:
            footprint.unrecorded.add(relation["oid"])
            if relation["is_trackable"]:
                footprint.trackable.add(relation["oid"])
        if op != "insert" and relation["kind"] == "r":
            footprint.overwrites.add(relation["oid"])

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
            footprint.depth = 2
            footprint.calls_code = footprint.leaves_mark = footprint.has_allowance = True
            footprint.is_open_ended |= function["definition"] is not None
            footprint.locks |= function["is_builtin"]
            return
        self._take_code(function["dependencies"])
        if is_compiled:
            may_escape = is_escaping(name) or (function["is_volatile"] and not harmless_builtin(name))
            if may_escape and lookup.kind != "runner":
                footprint.escapes.append(escape_reason(name))
            footprint.locks |= name == "nextval"
            footprint.exports_snapshot |= name == "pg_export_snapshot"
            footprint.leaves_mark |= name in ("nextval", "pg_notify")
        elif function["definition"] is not None:
            facts = _routine(function["definition"], self._server_version)
            self._follow(facts, anywhere=lookup.anywhere or function["has_own_path"])
        else:
            self._take_language(function["language"], function["is_trusted"], f"{name}()")

    def _take_language(self, language: str, is_trusted: bool, function: str) -> None:
        if is_trusted:
            self.footprint.is_open_ended = True
        else:
            self.footprint.escapes.append(
                f"{function} is written in {language}, which can reach outside the database"
            )
