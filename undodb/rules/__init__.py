"""Rules for `conn.task(rules=...)`. Any function of a `TaskReport` is one too: None or True passes."""

from undodb.rules._limits import invariant, max_rows, only_columns, only_tables, only_tools, recipients
from undodb.rules._scope import scope
from undodb.rules._signals import once, signal, usual
from undodb.tasks.verifier import Asked, Rule, flattened, is_rule

__all__ = [
    "ask",
    "invariant",
    "max_rows",
    "once",
    "only_columns",
    "only_tables",
    "only_tools",
    "recipients",
    "scope",
    "signal",
    "usual",
]


def ask(rule: Rule) -> Rule:
    """The rule's objection goes to a person, and is no rollback. A judge or a list of rules will do too."""
    if not is_rule(rule):
        raise TypeError("ask takes a rule, such as max_rows(10) or a function of a TaskReport.")
    return [Asked(each) for each in flattened(rule)] if isinstance(rule, list | tuple) else Asked(rule)
