"""Shows a task's rules and its judge what it did, and collects their objections."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from psycopg.abc import Params, Query
from psycopg.rows import tuple_row

from undodb.drivers.psycopg import cursors
from undodb.drivers.psycopg.driver import AsyncDriver, Driver
from undodb.gate import scopes, wire
from undodb.gate.flows import Flow, Work, is_async
from undodb.gate.journal import Journal
from undodb.models import Effect, TaskReport, Verdict
from undodb.tasks.running import described

_REPORT = b"SELECT undodb._task_report($1, $2)"
_TABLES = b"SELECT pg_catalog.to_jsonb(undodb._tables_meant($1, $2))"
_EFFECTS = b"""SELECT coalesce(pg_catalog.json_agg(e), '[]') FROM undodb.effects e
    WHERE handle OPERATOR(pg_catalog.=) ANY ($2::pg_catalog.text[]) OR task OPERATOR(pg_catalog.=) $1
      AND state OPERATOR(pg_catalog.=) ANY ('{held,running,done,unknown,compensating}')"""


class BeyondRows(NamedTuple):
    """What a task did that no count of rows shows: see `undodb._beyond_rows`."""

    reshaped: list[str]
    uncounted: list[str]
    unplaced: list[str]

    def changed_tables(self, report: TaskReport) -> list[str]:
        return sorted({*(each.table for each in report.tables), *self.reshaped, *self.uncounted})


@dataclass(frozen=True)
class Invariant:
    """A rule that is a query. It runs on the task's connection, which alone sees a staged task's changes."""

    query: Query
    params: Params | None
    reason: str


@dataclass(frozen=True)
class TableRule:
    """A rule that is also given the tables that its names mean: in any schema, with partitions."""

    names: Sequence[str]
    check: Callable[[TaskReport, BeyondRows, set[str]], str | None]


Rule: TypeAlias = Callable[[TaskReport], object] | Invariant | TableRule
Judge: TypeAlias = Callable[[TaskReport], Verdict | bool | Awaitable[Verdict | bool]]
AnyDriver: TypeAlias = Driver[Any] | AsyncDriver[Any]


def is_rule(given: object) -> bool:
    return callable(given) or isinstance(given, Invariant | TableRule)


def objections(conn: AnyDriver, task: Journal, rules: Sequence[Rule], judge: Judge | None) -> Flow[list[str]]:
    """Why the task may not be kept. The judge is asked only if every rule has passed."""
    if not rules and judge is None:
        return []
    facts = yield scopes.ask(conn, _REPORT, task.handle, task.lease)
    beyond = BeyondRows(**facts.pop("beyond_rows"))
    effects = yield from _effects(conn, task, facts.pop("undone"))
    report = TaskReport(**facts, rows=sum(table["rows"] for table in facts["tables"]), effects=effects)
    found = []
    for rule in rules:
        if isinstance(rule, TableRule):
            changed = wire.array(beyond.changed_tables(report))
            tables = yield scopes.ask(conn, _TABLES, wire.array(rule.names), changed)
            found.append(rule.check(report, beyond, set(tables)))
        elif isinstance(rule, Invariant):
            found.append((yield from _check_invariant(conn, rule)))
        else:
            found.append((yield from _check_rule(rule, report)))
    if judge is not None and not any(found):
        found.append((yield from _ask_judge(judge, report)))
    return [reason for reason in found if reason]


def _effects(conn: AnyDriver, task: Journal, undone: list[str]) -> Flow[list[Effect]]:
    query = (_EFFECTS, task.handle, wire.array(undone))
    # A staged task's snapshot may be older than the calls that it journaled on the side.
    rows = (yield scopes.aside(*query)) if task.is_staged else []
    effects = {row["handle"]: Effect(**row) for row in [*rows, *(yield scopes.ask(conn, *query))]}
    return sorted(effects.values(), key=lambda effect: effect.created_at)


def _check_invariant(conn: AnyDriver, rule: Invariant) -> Flow[str | None]:
    cursor = conn.cursor(row_factory=tuple_row)
    try:
        yield from cursors.execute(cursor, rule.query, rule.params, False, False)
    except Exception as error:
        return f"an invariant could not be checked: {described(error)}"
    result = cursor.pgresult
    is_boolean = result and result.nfields == 1 and result.ftype(0) == conn.adapters.types["bool"].oid
    if not (result and is_boolean and result.ntuples == 1):
        return f"an invariant must give one boolean: {rule.reason}"
    return None if result.get_value(0, 0) == b"t" else f"an invariant does not hold: {rule.reason}"


def _answer(function: Callable[[TaskReport], Any], report: TaskReport) -> Flow[tuple[Any, Exception | None]]:
    answer, error = yield Work(partial(function, report), is_async(function))
    if error and not isinstance(error, Exception):
        raise error
    return answer, error


def _check_rule(rule: Callable[[TaskReport], object], report: TaskReport) -> Flow[str | None]:
    name = getattr(rule, "__name__", type(rule).__name__)
    answer, error = yield from _answer(rule, report)
    if error:
        return f"the rule {name} raised {described(error)}"
    if isinstance(answer, Verdict):
        answer = answer.keep or answer.reason
    if answer is None or answer is True:
        return None
    return answer if answer and isinstance(answer, str) else f"the rule {name} gave {answer!r:.80}"


def _ask_judge(judge: Judge, report: TaskReport) -> Flow[str | None]:
    answer, error = yield from _answer(judge, report)
    if error:
        return f"the judge failed: {described(error)}"
    verdict = Verdict(keep=answer) if isinstance(answer, bool) else answer
    if not isinstance(verdict, Verdict):
        return f"the judge gave {answer!r:.80}, which is no Verdict"
    return None if verdict.keep else f"the judge rejected it: {verdict.reason or 'it gave no reason'}"
