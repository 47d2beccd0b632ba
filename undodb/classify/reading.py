"""The ways in: the agent's text, and the application's routines and definitions."""

from collections.abc import Callable
from functools import lru_cache
from itertools import chain, islice

from undodb.classify import commands, protection
from undodb.classify.equality import equality_columns
from undodb.classify.facts import Facts, Kind, Script, Statement
from undodb.classify.findings import Context, Findings
from undodb.classify.grammar import NEWEST
from undodb.classify.lexer import tokens
from undodb.classify.limits import check_text
from undodb.classify.parsers import Parsed, parse, predicate_notes
from undodb.classify.scan import scan
from undodb.classify.statements import read_statement, routine_facts
from undodb.classify.tree import from_items, relation
from undodb.classify.walk import walk
from undodb.errors import Error

_MAX_CACHED_LENGTH = 8192
# sqlglot takes about a millisecond a statement, and nobody reads more notes than this.
_MAX_CONSULTATIONS = 20
_COUNTING = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_WHITE_SPACE = " \t\n\r\f\v"


def read_script(sql: str, server_version: int = NEWEST) -> Script:
    """Read the text of one call. Raises `Unreadable` for bad syntax, and `Refused` past a limit."""
    return (_read_cached if len(sql) <= _MAX_CACHED_LENGTH else _read_script)(sql, server_version)


def _read_script(sql: str, server_version: int) -> Script:
    check_text(sql)
    stream = parse(sql, server_version)
    first = list(islice(stream, 2))
    context = Context(own=True, server_version=server_version, alone=len(first) == 1, bound=True)
    statements = []
    distinct: dict[Facts, Facts] = {}  # A dump repeats the same facts thousands of times.
    consultations = 0
    for parsed in chain(first, stream):
        found = Findings(context)
        kind, command = read_statement(parsed.tag, parsed.node, found)
        facts = found.facts()
        text = sql[parsed.start : parsed.end].strip(_WHITE_SPACE)
        consultations += found.unfiltered
        statements.append(
            Statement(
                text=text,
                kind=_settle(kind, facts, found),
                facts=distinct.setdefault(facts, facts),
                command=command,
                destructive=found.destructive,
                target=relation(parsed.node["relation"]) if parsed.tag in _COUNTING else None,
                filter_columns=_filter_columns(parsed),
                outside_transaction=commands.outside_transaction(command, parsed.tag, parsed.node),
                ddl=tuple(found.inner_ddl or [text]) if facts.schema_changes else (),
                notes=predicate_notes(text)
                if found.unfiltered and consultations <= _MAX_CONSULTATIONS
                else (),
            )
        )
    facts = Facts.merge(dict.fromkeys(each.facts for each in statements))
    if refusals := protection.leaving_switched(facts.switches):
        facts = Facts.merge([facts, Facts(refusals=refusals)])
    return Script(tuple(statements), facts, sql, server_version)


_read_cached = lru_cache(maxsize=1024)(_read_script)


def _settle(kind: Kind, facts: Facts, found: Findings) -> Kind:
    """A query is only a read if nothing inside it writes."""
    if kind not in (Kind.READ, Kind.CURSOR):
        return kind
    if facts.schema_changes:
        return Kind.SCHEMA
    # A MERGE that does nothing names no write, but is still marked destructive.
    return Kind.WRITE if facts.writes or found.creates_temporary or found.destructive else kind


def _filter_columns(parsed: Parsed) -> frozenset[str] | None:
    if parsed.tag != "UpdateStmt" or "fromClause" in parsed.node or "withClause" in parsed.node:
        return None
    return equality_columns(parsed.node)


def read_routine(definition: str, server_version: int = NEWEST) -> Facts:
    """What a call does, from `pg_get_functiondef` of a SQL or PL/pgSQL routine. Never raises."""

    def read(parsed: Parsed, found: Findings) -> None:
        if parsed.tag == "CreateFunctionStmt":
            found.absorb(routine_facts(parsed.node, found.context))
        else:
            read_statement(parsed.tag, parsed.node, found)

    return _read_trusted(definition, read, server_version, bodies=True)


def read_definition(sql: str, server_version: int = NEWEST) -> Facts:
    """What a view's query, a rule, `SELECT <expression>` or a PREPARE does when it is used. Never raises."""

    def read(parsed: Parsed, found: Findings) -> None:
        if parsed.tag == "RuleStmt":
            walk([parsed.node.get("whereClause", {}), *parsed.node.get("actions", ())], found)
        elif parsed.tag == "PrepareStmt":
            walk(parsed.node, found)
        else:
            read_statement(parsed.tag, parsed.node, found)
            found.add("bases", *from_items({parsed.tag: parsed.node}))

    return _read_trusted(sql, read, server_version, bodies=False)


def _read_trusted(
    sql: str, read: Callable[[Parsed, Findings], None], server_version: int, *, bodies: bool
) -> Facts:
    found = Findings(Context(own=False, server_version=server_version))
    try:
        check_text(sql)
        for parsed in parse(sql, server_version):
            read(parsed, found)
    except Error:
        if bodies:
            # The head is scanned without its CREATE, which a call does not run, and each body as code.
            for token in tokens(sql):
                if token.kind == "string" and token.text.startswith("$"):
                    scan(token.text[token.text.index("$", 1) + 1 :], found)
            sql = sql.lstrip().removeprefix("CREATE")
        scan(sql, found)
    return found.facts()
