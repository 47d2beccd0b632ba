"""Reads whole statements, and the code that they carry in strings."""

from dataclasses import replace

from undodb.classify import commands, protection
from undodb.classify.ddl import read_ddl
from undodb.classify.facts import Definition, Facts, Kind, Name
from undodb.classify.findings import Context, Findings
from undodb.classify.functions import escapes_when_planned
from undodb.classify.parsers import check_block, parse
from undodb.classify.plpgsql import fragments
from undodb.classify.scan import scan, scan_strings
from undodb.classify.tree import Node, constant, dotted, enabled, options, relation, strings, unwrap
from undodb.classify.walk import walk
from undodb.errors import Unreadable


def read_statement(tag: str, node: Node, found: Findings) -> tuple[Kind, str]:
    """Add the statement's facts to `found`. The kind does not yet count writes nested in a query."""
    kind, command = commands.identify(tag, node)
    match tag:
        case "ExplainStmt":
            return _explain(node, found), command
        case "PrepareStmt":
            _prepare(node, found)
        case "DoStmt":
            _do(node, found)
        case "CreateFunctionStmt":
            _create_routine(node, found)
        case "TransactionStmt" if found.context.nesting:
            found.flag("commits")
        case "DiscardStmt" if command == "DISCARD ALL":
            found.reset_all()
        case "CreateSchemaStmt":
            for element in node.get("schemaElts", ()):
                read_statement(*unwrap(element), found)
        case _ if protection.is_dumping(tag, node):
            tables = [item["RangeVar"] for item in node.get("relations", ())] or [node["relation"]]
            found.name(*map(relation, tables))
        case _ if kind is Kind.SCHEMA:
            read_ddl(tag, node, found)
        case _:
            walk({tag: node}, found)
    if kind in (Kind.SCHEMA, Kind.SERVER):
        kind = _definition(kind, command, tag, node, found)
    found.destructive |= tag in ("CallStmt", "DoStmt")
    return kind, command


def _definition(kind: Kind, command: str, tag: str, node: Node, found: Findings) -> Kind:
    found.add("refusals", protection.altering(command, tag, node))
    found.destructive |= commands.is_lossy(command, node)
    if kind is Kind.SERVER:
        found.add("escapes", commands.server_escape(command, node))
    elif commands.only_temporary(tag, node):
        found.flag("locks_rows")
        return Kind.WRITE
    else:
        found.add("schema_changes", command)
    return kind


def _apart(statement: Node, context: Context) -> Facts:
    found = Findings(context)
    read_statement(*unwrap(statement), found)
    return found.facts()


def _explain(node: Node, found: Findings) -> Kind:
    if enabled(node.get("options"), "analyze"):
        kind, _ = read_statement(*unwrap(node["query"]), found)
        return Kind.READ if kind is Kind.CURSOR else kind
    inner = _apart(node["query"], found.context)
    found.absorb(
        Facts(
            reads=inner.reads | inner.named,
            planned_functions=inner.functions | inner.query_runners,
            fields=inner.fields,
            operators=inner.operators,
            types=inner.types,
            refusals=inner.refusals,
            escaping_calls=frozenset(
                call for call in inner.escaping_calls | inner.query_runners if escapes_when_planned(call.name)
            ),
        )
    )
    # The arguments of EXECUTE are evaluated even when the statement is only planned.
    query: Node = node["query"].get("CreateTableAsStmt", node)["query"]
    walk(query.get("ExecuteStmt", {}).get("params", []), found)
    return Kind.READ


def _prepare(node: Node, found: Findings) -> None:
    context = found.context
    found.add("refusals", protection.preparing(node["name"]))
    inner = Findings(replace(context, bound=False))
    walk(node, inner)
    facts = inner.facts()
    context.prepared[node["name"]] = facts
    found.absorb(facts if context.nesting else Facts(refusals=facts.refusals))


def _do(node: Node, found: Findings) -> None:
    given = options(node["args"])
    language, body = constant(given.get("language") or {}) or "plpgsql", constant(given.get("as") or {}) or ""
    if language != "plpgsql":
        found.flag("dynamic")
        found.add("escapes", f"DO in the language {language} can do what a rollback does not take back")
        return
    inner = Findings(found.context.inside())
    if not _read_plpgsql(body, inner) and found.context.own and not found.context.nesting:
        # A typing mistake should go back to the agent, not on to a person.
        check_block(body)
    found.absorb(inner.facts())
    found.inner_ddl += inner.inner_ddl


def _create_routine(node: Node, found: Findings) -> None:
    # Once it exists it is the application's code, and a call in the same text is judged no differently.
    facts = routine_facts(node, replace(found.context, own=False))
    found.define(Definition("function", dotted(node["funcname"]).name, facts))
    found.add("installs", *(use for use in facts.uses if use[0] == "language"))


def routine_facts(node: Node, context: Context) -> Facts:
    """What a call of the function or procedure that `node` creates would do."""
    found = Findings(context.inside())
    walk(node, found)
    given = options(node.get("options"))
    if source := given.get("as"):
        body = strings(source["List"]["items"])[0]
        match (constant(given.get("language") or {}) or "sql").lower():
            case "sql":
                read_code(body, found)
            case "plpgsql":
                _read_plpgsql(body, found)
            case language:
                found.flag("dynamic")
                found.add("uses", ("language", Name(None, language)))
    return found.facts()


def read_code(sql: str, found: Findings) -> bool:
    """Read SQL that stands inside something else. Returns whether it parsed."""
    try:
        for parsed in parse(sql, found.context.server_version):
            read_statement(parsed.tag, parsed.node, found)
    except Unreadable:
        scan(sql, found)
        return False
    return True


def _read_plpgsql(body: str, found: Findings) -> bool:
    """Returns whether all of it was understood."""
    try:
        parts = fragments(body)
        for role, sql in parts:
            for parsed in parse(sql, found.context.server_version):
                kind, _ = read_statement(parsed.tag, parsed.node, found)
                if kind is Kind.SCHEMA:
                    found.inner_ddl.append(sql)
                if role == "executed":
                    _read_executed(parsed.node, found)
    except Unreadable:
        scan(body, found)
        return False
    if any(role == "executed" for role, _ in parts):
        scan_strings(body, found)
    return True


def _read_executed(select: Node, found: Findings) -> None:
    found.unknown_code("EXECUTE runs SQL that is put together while the block runs")
    for target in select.get("targetList", ()):
        if (sql := constant(target["ResTarget"]["val"])) is not None:
            inner = Findings(found.context.inside())
            read_code(sql, inner)
            found.absorb(inner.facts())
