"""Statements that differ only in their whole numbers are parsed once, for clients that bind no values."""

import re

from undodb.gate.shapes import Shape

# In text with no quote, comment or letter beyond ASCII, these digits can only be a constant.
_WHOLE_NUMBER = re.compile(rb"(?<![\w$.])\d{1,9}(?![\w$.])")
_IS_PLAIN = re.compile(rb"[\w\s(),.;*+<=>-]*")
_COMMANDS = frozenset({"SELECT", "INSERT", "UPDATE", "DELETE"})


def template_of(query: bytes) -> bytes | None:
    if b"--" in query or not _IS_PLAIN.fullmatch(query):
        return None
    template, count = _WHOLE_NUMBER.subn(b"1", query)
    return template if count else None


def fits_any_numbers(shape: Shape) -> bool:
    """Numbers matter to settings, to schema changes, and to the notes on a predicate that is always true."""
    return len(statements := shape.script.statements) == 1 and all(
        each.command in _COMMANDS and not (each.destructive or each.notes or each.facts.schema_changes)
        for each in statements
    )
