"""Postgres's parse tree as JSON: decoding it at any depth, and reading its common nodes.

A node is wrapped as `{"Tag": {...}}`, except in a field that holds only one type.
Zero and false are omitted.
"""

import json
import re
from itertools import accumulate
from typing import Any

from undodb.classify.facts import Name
from undodb.classify.limits import MAX_DEPTH, too_deep

Node = dict[str, Any]
ROUTINES = ("FUNCTION", "PROCEDURE", "ROUTINE", "AGGREGATE")

# `json.loads` recurses on the C stack, which may be small in a thread.
_SAFE_DEPTH = 150
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_QUOTED = re.compile(rb'"[^"]*"')
_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(strict=False)


def decode(document: str) -> Any:
    if document.count("{") + document.count("[") > _SAFE_DEPTH:
        depth = _depth(document)
        if depth > MAX_DEPTH:
            raise too_deep()
        if depth > _SAFE_DEPTH:
            return _decode_iteratively(document)
    try:
        return _DECODER.decode(document)
    except RecursionError:
        return _decode_iteratively(document)


def _depth(document: str) -> int:
    unescaped = document.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = _QUOTED.sub(b"", unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b""))
    return max(accumulate(map(_STEP.__getitem__, brackets)))


def _decode_iteratively(document: str) -> Any:
    levels: list[list[Any]] = [[]]
    position = 0
    while (gap := _SEPARATORS.match(document, position)) and gap.end() < len(document):
        mark, position = document[gap.end()], gap.end() + 1
        if mark in "[{":
            levels.append([])
        elif mark in "]}":
            items = levels.pop()
            levels[-1].append(items if mark == "]" else dict(zip(items[::2], items[1::2], strict=True)))
        else:
            value, position = _DECODER.raw_decode(document, gap.end())
            levels[-1].append(value)
    return levels[0][0]


def unwrap(wrapped: Node) -> tuple[str, Node]:
    return next(iter(wrapped.items()))


def strings(items: list[Node]) -> list[str]:
    return [item["String"].get("sval", "") for item in items if "String" in item]


def dotted(items: list[Node]) -> Name:
    """A dotted name, without its database."""
    parts = strings(items)
    return Name(parts[-2] if len(parts) > 1 else None, parts[-1])


def relation(range_var: Node) -> Name:
    return Name(range_var.get("schemaname"), range_var["relname"])


def from_items(query: Node) -> frozenset[Name]:
    """The relations that stand by themselves in a SELECT's FROM. A write through a view goes to these."""
    items = query.get("SelectStmt", {}).get("fromClause", ())
    return frozenset(relation(item["RangeVar"]) for item in items if "RangeVar" in item)


def options(items: list[Node] | None) -> dict[str, Node | None]:
    """A list of options by name. As in Postgres, the last of a name wins."""
    return {item["DefElem"]["defname"]: item["DefElem"].get("arg") for item in items or ()}


def enabled(items: list[Node] | None, name: str) -> bool:
    """Whether a boolean option is given, and not plainly switched off."""
    given = options(items)
    return name in given and (constant(given[name] or {}) or "").lower() not in ("false", "off", "0")


def constant(node: Node) -> str | None:
    """The text of a constant or of an option's value. None for NULL, and for anything computed."""
    # Other casts could alter the text: varchar(n) cuts it short.
    while (cast := node.get("TypeCast")) and is_text(cast["typeName"]):
        node = cast["arg"]
    value = node.get("A_Const", node)
    for bare, tag, zero in (("sval", "String", ""), ("ival", "Integer", 0), ("boolval", "Boolean", False)):
        if (inner := value.get(bare, value.get(tag))) is not None:
            return str(inner.get(bare, zero))
    return None


def is_text(type_name: Node) -> bool:
    schema, name = dotted(type_name["names"])
    plain = "typmods" not in type_name and "arrayBounds" not in type_name
    return plain and schema in (None, "pg_catalog") and name in ("text", "varchar")


def object_type(node: Node) -> str:
    """What a DROP, ALTER, GRANT or COMMENT is about, such as "TABLE" or "EVENT_TRIGGER"."""
    for key in ("removeType", "renameType", "objectType", "objtype", "kind"):
        if key in node:
            return str(node[key]).removeprefix("OBJECT_")
    return ""


def objects(node: Node) -> list[list[str]]:
    """The dotted names that such a statement lists, leaving out those given as relations."""
    found = []
    for item in node.get("objects") or ([node["object"]] if "object" in node else []):
        tag, inner = unwrap(item)
        found.append(strings([item] if tag == "String" else inner.get("items") or inner.get("objname", [])))
    return [parts for parts in found if parts]
