"""Which columns an UPDATE's WHERE clause holds to a single value."""

from undodb.classify.tree import Node, strings


def equality_columns(update: Node) -> frozenset[str]:
    """The target's columns in `column = value` terms that are joined by AND alone."""
    target = update["relation"]
    qualifiers = [[target["alias"]["aliasname"] if "alias" in target else target["relname"]]]
    if "schemaname" in target and "alias" not in target:
        qualifiers.append([target["schemaname"], target["relname"]])
    if "fromClause" not in update:  # With other tables about, a bare column may be theirs.
        qualifiers.append([])
    held = set()
    terms = [update.get("whereClause", {})]
    while terms:
        term = terms.pop()
        if term.get("BoolExpr", {}).get("boolop") == "AND_EXPR":
            terms += term["BoolExpr"]["args"]
        elif (column := _compared_column(term.get("A_Expr", {}))) and column[:-1] in qualifiers:
            held.add(column[-1])
    return frozenset(held)


def _compared_column(comparison: Node) -> list[str] | None:
    if comparison.get("kind") not in ("AEXPR_OP", "AEXPR_IN") or strings(comparison["name"]) != ["="]:
        return None
    left, right = comparison.get("lexpr", {}), comparison["rexpr"]
    if "List" in right and len(right["List"]["items"]) == 1:
        right = right["List"]["items"][0]
    for column, value in ((left, right), (right, left)):
        if "ColumnRef" in column and _is_value(value):
            parts = column["ColumnRef"]["fields"]
            return strings(parts) if "String" in parts[-1] else None
    return None


def _is_value(node: Node) -> bool:
    while "TypeCast" in node:
        node = node["TypeCast"]["arg"]
    return "A_Const" in node or "ParamRef" in node
