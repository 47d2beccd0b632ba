"""The tier that a text earns by itself. The gate adds what the catalog and a dry run show."""

import re
from contextlib import suppress

from undodb.classify.facts import Facts, Kind, Script
from undodb.classify.functions import escape_reason
from undodb.classify.grammar import OLDEST
from undodb.classify.protection import SCHEMA, UNDO_FUNCTIONS
from undodb.classify.reading import read_script
from undodb.errors import Unreadable
from undodb.models import Classification, Tier

# Only a forecast for a caller with no database. The gate finds out by rehearsing the undo.
_USUALLY_UNDOABLE = re.compile(
    "(CREATE|ALTER|DROP) (TABLE|INDEX|(MATERIALIZED )?VIEW|SEQUENCE|TYPE|DOMAIN|SCHEMA|FUNCTION|PROCEDURE"
    "|ROUTINE|TRIGGER|RULE|POLICY|STATISTICS|DEFAULT PRIVILEGES)( AS)?"
    "|(CREATE|DROP) EXTENSION|GRANT|REVOKE|COMMENT|CLUSTER|SELECT INTO"
)


def classify(sql: str) -> Classification:
    """Judge SQL without a database. Views, triggers and the application's functions are out of its sight.

    Raises `Unreadable` for bad syntax, and `Refused` for text past the limits.
    """
    script = _read_for_any_server(sql)
    facts = script.facts
    if facts.reads or facts.functions:  # It may use what it defines.
        facts = Facts.merge([facts, *(definition.facts for definition in facts.definitions)])
    reasons = [
        *facts.refusals,
        *facts.escapes,
        *sorted(escape_reason(call.name) for call in facts.escaping_calls),
        *(
            f"{command} changes the schema in a way that undodb does not take back"
            for command in facts.schema_changes
            if not (facts.escapes or _USUALLY_UNDOABLE.fullmatch(command))
        ),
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
    defined_on = {name for definition in facts.definitions for name in definition.facts.reads}
    return Classification(
        tier=tier,
        destructive=any(statement.destructive for statement in script.statements),
        reasons=list(dict.fromkeys(reasons)),
        tables=sorted(map(str, facts.reads | facts.named | defined_on)),
    )


def _read_for_any_server(sql: str) -> Script:
    try:
        return read_script(sql)
    except Unreadable:
        with suppress(Unreadable):
            return read_script(sql, OLDEST)
        raise
