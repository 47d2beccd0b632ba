"""The last resort for code that does not parse: every name in it may be a relation or a call."""

import re

from undodb.classify.facts import Name
from undodb.classify.findings import Findings
from undodb.classify.functions import is_escaping
from undodb.classify.lexer import Token, tokens

_CALL = re.compile(r'(?<![\w$])(\w++)"?\s*+\(')
_SETS_REPLICATION_ROLE = re.compile(r'\bset\s++(?:(?:local|session)\s++)?"?(session_replication_role)\b')
_WRITES = {
    "insert": ("insert", "update"),
    "update": ("update",),
    "delete": ("delete",),
    "truncate": ("truncate",),
    "merge": ("insert", "update", "delete"),
    "copy": ("insert",),
}
_BEFORE_TARGET = ("into", "from", "only", "table")
_DDL = ("create", "alter", "drop", "grant", "revoke")
_OPERATOR = re.compile(r"[-+*/<>=~!@#%^&|`?]+")


def scan(sql: str, found: Findings) -> None:
    found.unknown_code("Part of the code could not be read")
    found.add("operators", *_OPERATOR.findall(sql))
    scan_strings(sql, found)
    parts: list[str] = []
    before = previous = ""
    verb = ""
    for token in (*tokens(sql), Token("mark", ";", 0, 0)):
        if token.name is not None and previous == "." and parts:
            parts.append(token.name)
            found.select_field(token.name)
        elif token.text != ".":
            if parts:
                name = Name(parts[-2] if len(parts) > 1 else None, parts[-1])
                verb = _take_name(name, before, token.text, verb, found)
            parts, before = [] if token.name is None else [token.name], previous
            if token.text == ";":
                verb = ""
            elif token.text in _DDL:
                found.add("schema_changes", token.text.upper())
            elif token.text in ("commit", "rollback"):
                found.flag("commits")
            elif token.kind == "string" and before == "(":
                found.set(token.text.strip("'"), None)
        previous = token.text


def _take_name(name: Name, before: str, after: str, verb: str, found: Findings) -> str:
    """Record all that the name may be. Returns the verb that still waits for a target."""
    found.add("types", name)
    if after == "(":
        found.call(name)
        found.add("reads", name)
    else:
        found.read(name)
    if before in ("set", "local", "session"):
        found.set(str(name), None)
    if name.name == "set_config":
        found.flag("changes_path")
    if name.schema is None and name.name in _WRITES:
        return name.name
    if name.name in _BEFORE_TARGET:
        return verb
    for operation in _WRITES.get(verb, ()):
        found.write(name, operation)
    return verb if verb == "truncate" else ""


def scan_strings(sql: str, found: Findings) -> None:
    """Take in the dangers that string constants spell, since dynamic SQL may be built from them."""
    for token in tokens(sql):
        if token.kind == "string":
            for name in _CALL.findall(token.text.lower()):
                if is_escaping(name):
                    found.call(Name(None, name))
            for name in _SETS_REPLICATION_ROLE.findall(token.text.lower()):
                found.set(name, None)
