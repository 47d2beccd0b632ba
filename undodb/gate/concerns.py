"""What a call's DDL would leave behind that a person must approve: untrusted code, and outside effects.

Rows that it opens to a role are found by trying it: see sql/gate/access/.
"""

from collections.abc import Iterator

from undodb.classify import Definition, Facts
from undodb.gate.footprints import Answers, Footprint, Lookup, lookup_for
from undodb.gate.tracing import Tracer


def trace(facts: Facts, answers: Answers, server_version: int) -> Footprint:
    """The call's footprint, with its concerns, as far as these answers go."""
    footprint = Tracer(facts, answers, server_version).trace(facts)
    if facts.schema_changes or facts.definitions:
        footprint.rests_on_session = footprint.calls_code = True
    footprint.concerns += (*facts.concerns, *_untrusted(facts, answers, footprint))
    for definition in facts.definitions:
        if definition.kind != "view":
            later = Tracer(facts, answers, server_version).trace(definition.facts)
            footprint.lookups |= later.lookups
            footprint.concerns += _attached(definition, later.escapes, answers, footprint)
    return footprint


def _untrusted(facts: Facts, answers: Answers, footprint: Footprint) -> Iterator[str]:
    for kind, name in sorted(facts.installs, key=str):
        footprint.lookups[lookup := lookup_for(kind, name, anywhere=False)] = None
        for each in answers.get(lookup, ()):
            if not each["is_trusted"]:
                verb = "installs" if kind == "extension" else "defines a function in"
                yield f"it {verb} the untrusted {kind} {each['name']}"


def _attached(
    definition: Definition, escapes: list[str], answers: Answers, footprint: Footprint
) -> list[str]:
    if not escapes:
        return []
    tables = [definition.name]
    if definition.kind == "function":
        footprint.lookups[lookup := Lookup("callers", None, definition.name)] = None
        tables = [each["qualified"] for each in answers.get(lookup, ())]
    return [
        f"it attaches an outside effect to other people's writes to {each}: {escapes[0]}" for each in tables
    ]
