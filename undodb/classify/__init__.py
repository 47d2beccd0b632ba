"""What SQL text says about itself. Nothing here touches a database."""

from undodb.classify.facts import Definition, Facts, Kind, Name, Script, Statement
from undodb.classify.functions import escape_reason, harmless_builtin, is_escaping
from undodb.classify.limits import MAX_BYTES, MAX_DEPTH, MAX_NESTING, MAX_TOKENS
from undodb.classify.protection import protected_setting
from undodb.classify.reading import read_definition, read_routine, read_script
from undodb.classify.verdict import classify

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "MAX_NESTING",
    "MAX_TOKENS",
    "Definition",
    "Facts",
    "Kind",
    "Name",
    "Script",
    "Statement",
    "classify",
    "escape_reason",
    "harmless_builtin",
    "is_escaping",
    "protected_setting",
    "read_definition",
    "read_routine",
    "read_script",
]
