"""One pass over a parse tree, for everything that can appear at any depth in it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from undodb.classify import protection
from undodb.classify.commands import is_temporary
from undodb.classify.equality import equality_columns
from undodb.classify.facts import Name
from undodb.classify.findings import Findings
from undodb.classify.functions import QUERY_ARGUMENTS
from undodb.classify.parsers import parse
from undodb.classify.tree import Node, constant, dotted, is_text, relation, strings
from undodb.errors import Unreadable

_MERGE_OPERATIONS = {"CMD_INSERT": "insert", "CMD_UPDATE": "update", "CMD_DELETE": "delete"}
# `FOR UPDATE OF` lists aliases, not relations.
_LEAVES = frozenset({"A_Const", "ColumnRef", "ParamRef", "String", "lockedRels"})


class _Scope(NamedTuple):
    """The names of one WITH clause, of which the first `visible` are in scope."""

    positions: dict[str, int]
    visible: int
    outer: "_Scope | None"


def walk(root: Node | list[Node], found: Findings) -> None:
    """Nodes are told by their fields, since many come without a tag. Trees are too deep for recursion."""
    pending: list[tuple[Any, _Scope | None]] = [(root, None)]
    while pending:
        node, scope = pending.pop()
        if type(node) is list:
            pending += [(item, scope) for item in node]
            continue
        if "relname" in node:
            if "schemaname" in node or not _in_scope(node["relname"], scope):
                found.read(relation(node))
            continue
        if "whereClause" in node and "targetList" in node:
            _name_the_setting(node)
        if "withClause" in node:
            clause = node["withClause"]
            ctes = [item["CommonTableExpr"] for item in clause["ctes"]]
            positions = {cte["ctename"]: position for position, cte in enumerate(ctes)}
            for position, cte in enumerate(ctes):
                pending.append(
                    (cte, _Scope(positions, len(ctes) if clause.get("recursive") else position, scope))
                )
            scope = _Scope(positions, len(ctes), scope)
        if "typemod" in node and "names" in node:
            found.add("types", dotted(node["names"]))
        for key, value in node.items():
            if type(value) in (dict, list) and key != "withClause":
                if visit := _VISITORS.get(key):
                    visit(value, found)
                if key not in _LEAVES:
                    pending.append((value, scope))


def _in_scope(name: str, scope: _Scope | None) -> bool:
    while scope:
        if scope.positions.get(name, scope.visible) < scope.visible:
            return True
        scope = scope.outer
    return False


def _insert(node: Node, found: Findings) -> None:
    found.write(relation(node["relation"]), "insert")
    if node.get("onConflictClause", {}).get("action") == "ONCONFLICT_UPDATE":
        found.write(relation(node["relation"]), "update")


def _update(node: Node, found: Findings) -> None:
    found.write(relation(node["relation"]), "update")
    if not equality_columns(node):
        found.destructive = found.unfiltered = True


def _delete(node: Node, found: Findings) -> None:
    found.write(relation(node["relation"]), "delete")
    found.destructive = True
    found.unfiltered |= not equality_columns(node)


def _merge(node: Node, found: Findings) -> None:
    found.destructive = found.unfiltered = True
    for clause in node["mergeWhenClauses"]:
        if operation := _MERGE_OPERATIONS.get(clause["MergeWhenClause"]["commandType"]):
            found.write(relation(node["relation"]), operation)


def _truncate(node: Node, found: Findings) -> None:
    found.destructive = True
    for item in node["relations"]:
        found.write(relation(item["RangeVar"]), "truncate")


def _copy(node: Node, found: Findings) -> None:
    if node.get("is_from"):
        found.write(relation(node["relation"]), "insert")


def _select_into(node: Node, found: Findings) -> None:
    if is_temporary(node["rel"]):
        found.creates_temporary = True
        found.flag("locks_rows")
    else:
        found.add("schema_changes", "SELECT INTO")
        found.add("refusals", protection.altering("SELECT INTO", "IntoClause", node))


def _execute(node: Node, found: Findings) -> None:
    found.destructive = True
    found.add("prepared", node["name"])
    if facts := found.context.prepared.get(node["name"]):
        found.absorb(facts)


def _call(node: Node, found: Findings) -> None:
    function, arguments = dotted(node["funcname"]), node.get("args", [])
    # Only the two-argument ts_rewrite takes a query.
    may_escape = function.name != "ts_rewrite" or len(arguments) != 3
    if may_escape and (queries := _constant_queries(function, arguments, found.context.server_version)):
        inner = Findings(found.context.inside())
        walk(queries, inner)
        found.absorb(inner.facts())
        found.add("query_runners", function)
        return
    found.call(function, may_escape=may_escape)
    if function.name == "set_config" and function.schema in (None, "pg_catalog") and len(arguments) > 1:
        _set_config(arguments[0], arguments[1], found)


def _constant_queries(function: Name, arguments: list[Node], server_version: int) -> list[Node]:
    """The SELECTs that a function such as `crosstab` is given. None, unless all of them can be read."""
    queries: list[Node] = []
    for position in QUERY_ARGUMENTS.get(function.name, ()):
        # The second argument of crosstab may be absent, or a number.
        if position >= len(arguments) or "ival" in arguments[position].get("A_Const", {}):
            continue
        try:
            statements = list(parse(constant(arguments[position]) or "", server_version))
        except Unreadable:
            return []
        if [each.tag for each in statements] != ["SelectStmt"]:
            return []
        queries.append({"SelectStmt": statements[0].node})
    return queries


def _name_the_setting(select: Node) -> None:
    """In `SELECT set_config(name, ...) FROM pg_settings WHERE name = 'x'`, as pg_dump sends, put in the x."""
    test = select["whereClause"].get("A_Expr", {})
    if (
        test.get("kind") != "AEXPR_OP"
        or strings(test["name"]) != ["="]
        or not _is_name(test.get("lexpr", {}))
    ):
        return
    for target in select["targetList"]:
        call = target["ResTarget"]["val"].get("FuncCall", {})
        if call.get("args") and dotted(call["funcname"]).name == "set_config" and _is_name(call["args"][0]):
            call["args"][0] = test["rexpr"] if constant(test["rexpr"]) is not None else call["args"][0]


def _is_name(node: Node) -> bool:
    return strings(node.get("ColumnRef", {}).get("fields", [])) == ["name"]


def _set_config(name: Node, value: Node, found: Findings) -> None:
    if (setting := constant(name)) is not None:
        found.set(setting, constant(value))
        return
    found.flag("changes_path")
    found.flag("sets_application")
    while "TypeCast" in name and is_text(name["TypeCast"]["typeName"]):
        name = name["TypeCast"]["arg"]
    if found.context.bound and (number := name.get("ParamRef", {}).get("number")):
        found.add("setting_parameters", number)
    elif found.context.own:
        found.add("refusals", protection.COMPUTED_SETTING)


def _set(node: Node, found: Findings) -> None:
    if node["kind"] == "VAR_RESET_ALL":
        found.reset_all()
    elif node["kind"] in ("VAR_RESET", "VAR_SET_DEFAULT"):
        found.reset(node["name"])
    else:
        values = [constant(argument) or "" for argument in node.get("args", ())]
        found.set(node["name"], ",".join(values) if values else None)


def _column(node: Node, found: Findings) -> None:
    if len(node["fields"]) > 1:
        _fields(node["fields"][-1:], found)


def _fields(items: list[Node], found: Findings) -> None:
    for name in strings(items):
        found.select_field(name)


def _expression(node: Node, found: Findings) -> None:
    if "BETWEEN" in node["kind"]:
        found.add("operators", "<", "<=", ">", ">=")
    else:
        _operator(node["name"], found)


def _operator(name: list[Node], found: Findings) -> None:
    found.add("operators", dotted(name).name)


def _implies_equality(test: Callable[[Node], bool]) -> Callable[[Node, Findings], None]:
    return lambda node, found: found.add("operators", "=" if test(node) else None)


_VISITORS: dict[str, Callable[[Any, Findings], None]] = {
    "InsertStmt": _insert,
    "UpdateStmt": _update,
    "DeleteStmt": _delete,
    "MergeStmt": _merge,
    "TruncateStmt": _truncate,
    "CopyStmt": _copy,
    "ExecuteStmt": _execute,
    "intoClause": _select_into,
    "lockingClause": lambda _, found: found.flag("locks_rows"),
    "FuncCall": _call,
    "funccall": _call,
    "NotifyStmt": lambda _, found: found.call(Name("pg_catalog", "pg_notify")),
    "CreateTrigStmt": lambda node, found: found.call(dotted(node["funcname"])),
    "CreateEventTrigStmt": lambda node, found: found.call(dotted(node["funcname"])),
    "RangeTableSample": lambda node, found: found.call(dotted(node["method"])),
    "VariableSetStmt": _set,
    "setstmt": _set,
    "ColumnRef": _column,
    "indirection": _fields,
    "A_Expr": _expression,
    "useOp": _operator,
    "operName": _operator,
    "CaseExpr": _implies_equality(lambda node: "arg" in node),
    "JoinExpr": _implies_equality(lambda node: "usingClause" in node or "isNatural" in node),
    "SubLink": _implies_equality(lambda node: "testexpr" in node and "operName" not in node),
}
