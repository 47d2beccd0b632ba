"""The tier that a text earns by itself. The guard adds what the catalog and a dry run show."""

from undodb.classify.facts import Kind
from undodb.classify.functions import escape_reason
from undodb.classify.protection import SCHEMA, UNDO_FUNCTIONS
from undodb.classify.reading import read_script
from undodb.models import Classification, Tier


def classify(sql: str) -> Classification:
    """Judge SQL without a database. Views, triggers and the application's functions are out of its sight.

    Raises `Unreadable` for bad syntax, and `Refused` for text past the limits.
    """
    script = read_script(sql)
    facts = script.facts
    reasons = [
        *facts.refusals,
        *facts.escapes,
        *sorted(escape_reason(call.name) for call in facts.escaping_calls),
        *script.lasting_schema_changes(),
        *(f"EXECUTE {name} runs a statement that only the server knows" for name in sorted(facts.prepared)),
    ]
    undoes = any(
        name in UNDO_FUNCTIONS and schema in (None, "public", SCHEMA) for schema, name in facts.functions
    )
    if reasons:
        tier = Tier.IRREVERSIBLE
    elif undoes or any(statement.kind in (Kind.WRITE, Kind.SCHEMA) for statement in script.statements):
        tier = Tier.REVERSIBLE
    else:
        tier = Tier.SAFE
    reasons += (note for statement in script.statements for note in statement.notes)
    return Classification(
        tier=tier,
        destructive=any(statement.destructive for statement in script.statements),
        reasons=list(dict.fromkeys(reasons)),
        tables=sorted(map(str, facts.reads)),
    )
