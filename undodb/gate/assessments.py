"""From a call and its footprint to how it will be run, and the cache of those decisions."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from undodb.classify import Kind, Name, Statement
from undodb.errors import Refused
from undodb.gate import wire
from undodb.gate.concerns import trace
from undodb.gate.flows import AnyConnection
from undodb.gate.footprints import FUNCTIONS, RELATIONS, Answers, Footprint, Lookup, lookup_for
from undodb.gate.shapes import Shape
from undodb.gate.wire import Dialogue

_MAX_KEPT = 512
_PROBES = (None, "named", "locks", "all", "catalog")

# One statement, so that the answers and the fingerprints come from one snapshot.
_DESCRIBE = b"""SELECT pg_catalog.jsonb_build_array(
    undodb._describe($1, pg_catalog.current_schemas(true)), undodb._fingerprint($2, $3, 2),
    ARRAY[undodb._fingerprint($4, $5, 0), undodb._fingerprint($4, $5, 1), undodb._fingerprint($4, $5, 2)],
    pg_catalog.jsonb_build_array(pg_catalog.current_schemas(false), current_user))"""
_COVER = b"SELECT NULL FROM undodb._cover_new($1)"


@dataclass(frozen=True)
class Assessment:
    footprint: Footprint
    irreversible: tuple[str, ...]
    """Why it is known beforehand that it cannot be taken back."""
    is_write: bool
    is_destructive: bool
    probe: str | None
    """How hard to look for unrecorded writes: see sql/gate/probes.sql."""
    targets: frozenset[str]
    """The tables that the call itself writes to."""
    doubted: Mapping[Name, int]
    """Targets and their OIDs. The rows that a statement reports of one must show in the counters."""
    context: object
    """The search path and role, to which an approval is bound."""
    encoding: str
    watch: tuple[str, str, int]
    fingerprint: int | None = None
    """What the fingerprint of `watch` must still be. None for an assessment that was made just now."""

    @cached_property
    def check(self) -> tuple[bytes | None, ...]:
        """The arguments of `undodb._is_fresh`."""
        return tuple(
            None if value is None else str(value).encode(self.encoding)
            for value in (*self.watch, self.fingerprint)
        )

    @cached_property
    def is_held(self) -> bool:
        """A person must approve before it runs at all, even as a dry run."""
        return bool(self.irreversible or self.footprint.concerns)

    @cached_property
    def runs_in_batches(self) -> bool:
        return self.footprint.commits and not self.irreversible

    @cached_property
    def checked_at(self) -> list[bytes | None]:
        """Holds the moment at which a lone read last checked the fingerprint. A copy starts afresh."""
        return [None]

    @cached_property
    def is_plain_read(self) -> bool:
        """It runs none of the application's code, so nothing can come of it but rows."""
        return not (
            self.is_write or self.irreversible or self.footprint.calls_code or self.footprint.is_open_ended
        )

    @cached_property
    def is_read(self) -> bool:
        """Whether to try it as a read. Row locks bar read-only mode, which only a plain read may skip."""
        return self.is_plain_read if self.footprint.locks else not self.is_write

    @cached_property
    def is_plain_write(self) -> bool:
        """Everything that it can change is recorded, and it needs no dry run."""
        footprint = self.footprint
        return not (self.is_destructive or self.probe or footprint.undoes or footprint.has_deferred)

    def beside(self, deferring: "Assessment") -> Self:
        """The same, in a transaction where an earlier call's deferred triggers have yet to see its writes."""
        unrecorded = self.footprint.unrecorded | deferring.footprint.unrecorded
        probe = max(self.probe, deferring.probe, key=_PROBES.index)
        return replace(
            self, footprint=replace(self.footprint, has_deferred=True, unrecorded=unrecorded), probe=probe
        )

    def with_digest(self) -> Self:
        return replace(self, probe="catalog") if self.probe == "all" else self


class Assessments:
    """One connection's. A kept assessment is checked against the catalog each time that it is used."""

    def __init__(self) -> None:
        self._kept: OrderedDict[object, Assessment] = OrderedDict()

    def kept(self, shape: Shape) -> Assessment | None:
        if assessment := self._kept.get(shape.key):
            self._kept.move_to_end(shape.key)
        return assessment

    def make(self, conn: AnyConnection, shape: Shape) -> Dialogue[Assessment]:
        self._kept.pop(shape.key, None)
        footprint, answers, fingerprint, context = yield from _explore(conn, shape)
        if footprint.trackable and not footprint.refusals:
            yield from wire.ask(conn, _COVER, wire.array(sorted(footprint.trackable)))
            footprint, answers, fingerprint, context = yield from _explore(conn, shape)
        assessment = _decide(shape, footprint, answers, context, conn._encoding)
        # A hold is never kept, so an allowance or a mended function counts at once.
        is_passing = (
            assessment.is_held or footprint.commits or footprint.rests_on_session or footprint.trackable
        )
        if fingerprint is not None and not is_passing:
            self._kept[shape.key] = replace(assessment, fingerprint=fingerprint)
            if len(self._kept) > _MAX_KEPT:
                self._kept.popitem(last=False)
        return assessment

    def needs_digest(self, shape: Shape) -> None:
        if assessment := self._kept.get(shape.key):
            self._kept[shape.key] = assessment.with_digest()


def _names(footprint: Footprint) -> tuple[str, str]:
    relations, functions = (
        wire.array(sorted({lookup.name for lookup in footprint.lookups if lookup.kind in kinds}))
        for kinds in (RELATIONS, FUNCTIONS)
    )
    return relations, functions


def _explore(conn: AnyConnection, shape: Shape) -> Dialogue[tuple[Footprint, Answers, int | None, object]]:
    """Ask until nothing new turns up. No fingerprint is given if the catalog changed meanwhile."""
    answers: dict[Lookup, list[dict[str, Any]]] = {}
    footprint = trace(shape.facts, answers, conn._server_version)
    earlier_names, earlier_fingerprint, is_steady = ("{}", "{}"), None, True
    while True:
        missing = [lookup for lookup in footprint.lookups if lookup not in answers]
        names = _names(footprint)
        found, again, fingerprints, context = yield from wire.ask(
            conn, _DESCRIBE, missing, *earlier_names, *names
        )
        is_steady &= earlier_fingerprint in (None, again)
        earlier_names, earlier_fingerprint = names, fingerprints[2]
        answers.update(zip(missing, found, strict=True))
        footprint = trace(shape.facts, answers, conn._server_version)
        if footprint.lookups.keys() <= answers.keys():
            return footprint, answers, fingerprints[footprint.depth] if is_steady else None, context


def _decide(
    shape: Shape,
    footprint: Footprint,
    answers: Answers,
    context: object,
    encoding: str,
) -> Assessment:
    if footprint.refusals:
        raise Refused(footprint.refusals[0])
    if footprint.commits and not _can_follow_batches(shape, footprint):
        footprint.escapes.append("COMMIT or ROLLBACK inside it ends the transaction that undodb relies on")
    is_write = shape.is_write or footprint.writes or footprint.undoes
    if footprint.undoes and (footprint.writes or footprint.escapes or footprint.is_open_ended):
        raise Refused("An undo is an action of its own. Send it as a call with no other writes.")
    if shape.declares_cursor and (is_write or footprint.escapes or footprint.is_open_ended):
        raise Refused(
            "A cursor's query runs later, as it is fetched, where its writes could not be judged. "
            "Run it with an ordinary execute()."
        )

    def found(kind: str, name: Name) -> list[dict[str, Any]]:
        return answers.get(lookup_for(kind, name, anywhere=shape.facts.changes_path), [])

    irreversible = list(footprint.escapes)
    if shape.facts.dynamic and not irreversible:
        irreversible.append("it builds SQL as it runs, so its effects cannot be known beforehand")
    is_destructive, doubted = False, {}
    for statement in shape.body:
        for name, op in statement.facts.writes:
            relations = found(op, name)
            is_destructive |= not all(_is_keyed(statement, each) for each in relations)
            if len(relations) == 1 and _is_doubted(relations[0], footprint):
                doubted[name] = relations[0]["oid"]
            if op == "insert" and len(relations) == 1 and _cannot_be_tried(statement, relations[0]):
                irreversible.append(f"it changes rows of {relations[0]['qualified']}, which is not recorded")
        # A schema change is rehearsed as part of its one run, since saving a table twice would be slow.
        is_destructive |= statement.destructive and not statement.ddl
    return Assessment(
        footprint,
        irreversible=tuple(dict.fromkeys(irreversible)),
        is_write=is_write,
        is_destructive=is_destructive,
        probe=_probe(footprint) or ("named" if doubted else None),
        doubted=doubted,
        targets=frozenset(each["qualified"] for name, op in shape.facts.writes for each in found(op, name)),
        context=context,
        encoding=encoding,
        watch=(*_names(footprint), footprint.depth),
    )


def _can_follow_batches(shape: Shape, footprint: Footprint) -> bool:
    """Whether all that it commits is sure to be recorded, although no action is open when it starts."""
    is_unknown = footprint.is_open_ended or footprint.unrecorded or footprint.undoes or shape.changes_schema
    return len(shape.body) == 1 and not (is_unknown or footprint.needs_action or footprint.sets_application)


def _is_keyed(statement: Statement, relation: dict[str, Any]) -> bool:
    held = statement.filter_columns
    return held is None or any(held.issuperset(key) for key in relation.get("keys", ()))


def _is_doubted(relation: dict[str, Any], footprint: Footprint) -> bool:
    if relation["kind"] == "v":
        return bool(relation["is_replaced"] or footprint.unrecorded) and not footprint.has_allowance
    return relation["oid"] in footprint.unrecorded


def _cannot_be_tried(statement: Statement, relation: dict[str, Any]) -> bool:
    """An insert that would be held anyway, and whose trial would use up a sequence or a COPY's data."""
    is_held = relation.get("is_unrecorded") and not relation["is_allowed"] and statement.kind is Kind.WRITE
    return bool(
        is_held
        and (
            statement.command == "COPY FROM" or (statement.command == "INSERT" and relation["draws_sequence"])
        )
    )


def _probe(footprint: Footprint) -> str | None:
    if footprint.undoes:
        return None
    if footprint.is_open_ended:
        return "all"
    if footprint.calls_code:
        return "locks"
    return "named" if footprint.unrecorded else None
