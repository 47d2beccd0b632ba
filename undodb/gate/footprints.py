"""All that a call can touch, and the questions to the catalog by which that is found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from undodb.classify import Name

WRITES = frozenset({"insert", "update", "delete", "truncate"})
RELATIONS = WRITES | {"read"}
FUNCTIONS = frozenset({"function", "field", "planned", "runner"})


class Lookup(NamedTuple):
    """A question for `undodb._describe`."""

    kind: str
    schema: str | None
    name: str
    anywhere: bool = False


Answers = Mapping[Lookup, list[dict[str, Any]]]


def lookup_for(kind: str, name: Name, *, anywhere: bool) -> Lookup:
    return Lookup(kind, name.schema, name.name, anywhere and name.schema is None)


@dataclass
class Footprint:
    """It is complete once every one of its `lookups` has an answer."""

    lookups: dict[Lookup, None] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    escapes: list[str] = field(default_factory=list)
    """Effects that a rollback does not take back."""
    concerns: list[str] = field(default_factory=list)
    """What its DDL leaves behind that a person must approve, although it can be undone."""
    commits: bool = False
    sets_application: bool = False
    needs_action: bool = False
    """Some of its writes are recorded only in a transaction that has begun an action."""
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
    has_allowance: bool = False
    """It reaches a table or function that an operator has declared harmless."""
    unrecorded: set[int] = field(default_factory=set)
    trackable: set[int] = field(default_factory=set)
    overwrites: set[int] = field(default_factory=set)
    """The relations whose rows it may update or delete."""
    tables: set[str] = field(default_factory=set)
    depth: int = 0
    """How much of the catalog went into it: see `undodb._fingerprint`."""
    rests_on_session: bool = False
