"""Postgres's regression SQL: each statement runs with and without undodb, and its undo is tried at once."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psycopg
from pglast import parser

from benchmarks.conformance.findings import Findings, differing
from benchmarks.conformance.snapshot import snapshot, view_trees
from benchmarks.lab import Connection

# The files about writing rows and changing schemas.
FILES = [
    "alter_table",
    "constraints",
    "create_index",
    "create_table",
    "create_table_like",
    "create_view",
    "domain",
    "drop_if_exists",
    "enum",
    "fast_default",
    "foreign_key",
    "generated",
    "identity",
    "index_including",
    "indexing",
    "inherit",
    "insert",
    "insert_conflict",
    "matview",
    "merge",
    "delete",
    "replica_identity",
    "returning",
    "rowtypes",
    "select_into",
    "sequence",
    "triggers",
    "truncate",
    "typed_table",
    "updatable_views",
    "update",
    "create_function_sql",
    "create_procedure",
    "reloptions",
]

# Queries and psql's commands are left out, with whatever would reach beyond the one database.
_RUNS = re.compile(
    r"(insert|update|delete|merge|truncate|with|create|alter|drop|comment|grant|revoke|do|call|refresh|"
    r"begin|start|commit|end|rollback|abort|savepoint|release|set\s+(search_path|constraints))\b",
    re.IGNORECASE,
)
_REACHES_OUT = re.compile(
    r"\b(database|tablespace|system|subscription|event\s+trigger|language\s+c|pg_depend|pg_index|pg_class)\b",
    re.IGNORECASE,
)
_PSQL = re.compile(
    r"^\s*copy\b[^;]*from\s+stdin[^;]*;.*?^\\\.$|^\s*\\[^\n]*$", re.IGNORECASE | re.MULTILINE | re.DOTALL
)
_LEADING_COMMENTS = re.compile(r"(?:\s|--[^\n]*|/\*.*?\*/)*", re.DOTALL)
_LATEST = "SELECT transaction, tier, reasons FROM undodb.history ORDER BY created_at DESC LIMIT 1"


class _State(NamedTuple):
    lines: frozenset[str]
    trees: frozenset[tuple[str, str]]


def _state(conn: Connection) -> _State:
    return _State(snapshot(conn), view_trees(conn))


def statements(path: Path) -> Iterator[str]:
    pending = ""
    for line in _PSQL.sub("", path.read_text(encoding="utf-8", errors="replace")).splitlines(keepends=True):
        pending += line
        if ";" not in line:
            continue
        try:
            found = parser.split(pending, with_parser=False)
            tokens = [t.name for t in parser.scan(pending) if not t.name.endswith("_COMMENT")]
        except parser.ParseError:  # The semicolon is inside a string.
            continue
        if tokens[-1:] != ["ASCII_59"] or ("ATOMIC" in tokens and tokens[-2] != "END_P"):
            continue
        for each in [pending] if "ATOMIC" in tokens else found:
            text = _LEADING_COMMENTS.sub("", each, count=1)
            if _RUNS.match(text) and not _REACHES_OUT.search(text):
                yield text
        pending = ""


def _outcome(conn: Connection, statement: str) -> str:
    try:
        conn.execute(statement.encode())
    except psycopg.Error as error:
        return f"{error.sqlstate}: {error.diag.message_primary}"
    return "done"


def _try_undo(conn: Connection, handle: str, before: _State, where: str, found: Findings) -> None:
    found.counts["undos"] += 1
    try:
        with conn.transaction(force_rollback=True):
            conn.execute("SELECT undodb.undo(%s::text)", [handle])
            after = _state(conn)
    except psycopg.Error as error:
        found.fault("reversible, but refused at once", where, error.diag.message_primary)
        return
    untouched = tuple(start for start, _ in before.trees & after.trees)
    if any(not line.startswith(untouched) for line in before.lines ^ after.lines):
        found.fault("undone, but different", where, differing(before.lines, after.lines))
    elif after.lines != before.lines:
        found.note("undone, and an untouched view prints the new column order", where, "")


def run(path: Path, plain: Connection, tracked: Connection, observer: Connection, found: Findings) -> None:
    """`observer` is a second connection to the tracked database, whose settings the file cannot change."""
    before, latest = _state(observer), None
    for statement in statements(path):
        where = f"{path.name}: {statement}"
        found.counts["statements"] += 1
        expected, outcome = _outcome(plain, statement), _outcome(tracked, statement)
        if outcome[:5] != expected[:5]:
            found.fault("ended otherwise than without undodb", where, f"{outcome}, and not {expected}")
        if outcome != "done" and "concurrently" in statement.lower():
            before = _state(observer)  # It may have left an invalid index.
        if outcome != "done" or tracked.info.transaction_status != psycopg.pq.TransactionStatus.IDLE:
            continue
        action = observer.execute(_LATEST).fetchone()
        after = _state(observer)
        if action is None or action == latest:
            if statement.lower().startswith("refresh"):
                found.counts["refreshes of a filled view, which are not recorded"] += 1
            elif after.lines != before.lines:
                found.fault("changed with no handle", where, differing(before.lines, after.lines))
        elif action[1] == "reversible":
            _try_undo(observer, action[0], before, where, found)
        else:
            found.note("irreversible", where, action[2])
        before, latest = after, action
