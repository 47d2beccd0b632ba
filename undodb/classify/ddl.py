"""What DDL runs now, and what it only stores for later."""

from dataclasses import replace

from undodb.classify.commands import is_temporary, outside_transaction
from undodb.classify.facts import Definition, Facts, Name
from undodb.classify.findings import Findings
from undodb.classify.tree import ROUTINES, Node, dotted, from_items, object_type, objects, relation, unwrap
from undodb.classify.walk import walk

_RELATIONS = ("TABLE", "VIEW", "MATVIEW", "FOREIGN_TABLE", "SEQUENCE")
# The field that names the table whose reads or writes will run the code.
_HOOKS = {
    "CreateTrigStmt": "relation",
    "RuleStmt": "relation",
    "CreatePolicyStmt": "table",
    "AlterPolicyStmt": "table",
}


def read_ddl(tag: str, node: Node, found: Findings) -> None:
    """For DDL that has no code in strings."""
    if tag == "CreateTableAsStmt":
        walk(node, found)
    elif tag == "ViewStmt":
        facts = replace(_facts_of(node["query"], found), bases=from_items(node["query"]))
        found.name(relation(node["view"]))
        found.define(Definition("view", node["view"]["relname"], facts))
    elif field := _HOOKS.get(tag):
        rest = {key: value for key, value in node.items() if key != field}
        _hook(relation(node[field]), _facts_of({tag: rest}, found), found)
    else:
        facts = _facts_of({tag: node}, found)
        found.name(*facts.reads)
        facts = replace(facts, reads=frozenset())
        if _only_stores_expressions(tag, node):
            _hook(relation(node["relation"]), facts, found)
        else:
            found.absorb(facts)
        _read_particulars(tag, node, found)


def _facts_of(node: Node, found: Findings) -> Facts:
    inner = Findings(found.context)
    walk(node, inner)
    return inner.facts()


def _hook(table: Name, facts: Facts, found: Findings) -> None:
    found.name(table)
    found.define(Definition("hook", table.name, facts))


def _changes(node: Node) -> set[str]:
    return {item["AlterTableCmd"]["subtype"] for item in node.get("cmds", ())}


def _only_stores_expressions(tag: str, node: Node) -> bool:
    if tag == "CreateStmt":
        return "partbound" not in node and not is_temporary(node["relation"])
    return _changes(node) == {"AT_ColumnDefault"}


def _read_particulars(tag: str, node: Node, found: Findings) -> None:
    match tag:
        case "DropStmt" if object_type(node) in _RELATIONS:
            found.name(*(dotted(item["List"]["items"]) for item in node["objects"]))
        case "AlterTableStmt" if outside_transaction("ALTER TABLE", tag, node):
            found.add("escapes", "DETACH PARTITION CONCURRENTLY commits halfway, so its undo cannot be tried")
        case "AlterTableStmt":
            _switch(relation(node["relation"]), _changes(node), found)
        case "RefreshMatViewStmt":
            found.add("escapes", "REFRESH MATERIALIZED VIEW replaces rows that undodb does not record")
        case "CreateExtensionStmt":
            found.add("installs", ("extension", Name(None, node["extname"])))
        case "CreatePLangStmt" if not node.get("pltrusted"):
            found.add("concerns", f"it installs the untrusted language {node['plname']}")
        case "CreateStmt" if is_temporary(node["relation"]) and "inhRelations" in node:
            found.add("escapes", "a temporary child table hides some of its parent's writes from undodb")
        case "RenameStmt":
            _rename(node, found)
        case "AlterObjectSchemaStmt":
            found.flag("changes_path")
        case "CreateCastStmt" if "func" in node:
            found.call(dotted(node["func"]["objname"]))
        case "DefineStmt":  # An operator's, aggregate's or type's functions are parsed as names of types.
            for item in node.get("definition", ()):
                kind, value = unwrap(item["DefElem"].get("arg", {"": {}}))
                if kind == "TypeName":
                    found.call(dotted(value["names"]))


def _switch(table: Name, changes: set[str], found: Findings) -> None:
    for change in changes:
        if is_on := change.startswith("AT_Enable"):
            _hook(table, Facts(uses=frozenset({("dormant", table)})), found)
        if change.endswith(("TrigAll", "TrigUser")):
            found.add("switches", (table, is_on))


def _rename(node: Node, found: Findings) -> None:
    """Later statements of the call reach the object by a name that the catalog does not have yet."""
    if object_type(node) in _RELATIONS:
        old = frozenset({relation(node["relation"])})
        found.define(Definition("view", node["newname"], Facts(reads=old, bases=old)))
    elif object_type(node) in ROUTINES:
        *schemas, name = objects(node)[0]
        called = frozenset({Name(schemas[-1] if schemas else None, name)})
        found.define(Definition("function", node["newname"], Facts(functions=called)))
    elif object_type(node) == "SCHEMA":
        found.flag("changes_path")
