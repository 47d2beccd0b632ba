"""Shows a task's rules and its judge what it did, and collects their objections."""

from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import psycopg
from psycopg.abc import Params, Query
from psycopg.rows import tuple_row

from undodb.drivers.psycopg import cursors
from undodb.drivers.psycopg.driver import AsyncDriver, Driver
from undodb.gate.flows import Flow, Work, is_async
from undodb.gate.journal import Journal
from undodb.models import TaskReport, Verdict
from undodb.tasks.evidence import Evidence, gather
from undodb.tasks.reading import Reading
from undodb.tasks.running import described


@dataclass(frozen=True)
class Invariant:
    """A rule that is a query. It runs on the task's connection, which alone sees a staged task's changes."""

    query: Query
    params: Params | None
    reason: str


@dataclass(frozen=True)
class Inspection:
    """One of undodb's own rules. It is given more than the report, and may be a flow that looks things up."""

    name: str
    check: Callable[[Evidence], Flow[str | None] | str | None]


@dataclass(frozen=True)
class Asked:
    """A rule whose objection goes to a person."""

    rule: "Rule"


Rule: TypeAlias = Callable[[TaskReport], object] | Invariant | Inspection | Asked | Sequence["Rule"]
Judge: TypeAlias = Callable[[TaskReport], Verdict | bool | Awaitable[Verdict | bool]]
AnyDriver: TypeAlias = Driver[Any] | AsyncDriver[Any]

_KEEP = Verdict(keep=True)


class Objections(NamedTuple):
    rejections: list[str]
    questions: list[str]
    """For a person, if there are no rejections."""


def flattened(rules: Iterable[Rule]) -> list[Rule]:
    return [
        each for rule in rules for each in (flattened(rule) if isinstance(rule, list | tuple) else [rule])
    ]


def is_rule(given: Any) -> bool:
    kinds = Invariant | Inspection | Asked
    return all(callable(each) or isinstance(each, kinds) for each in flattened([given]))


def objections(
    conn: AnyDriver, task: Journal, reading: Reading, rules: Sequence[Rule], judge: Judge | None
) -> Flow[Objections]:
    """The rules that only ask, and then the judge, are spared if another has rejected the task."""
    found = Objections([], [])
    if not rules and judge is None:
        return found
    evidence = yield from gather(conn, task, reading)

    def note(verdict: Verdict) -> None:
        reasons = found.questions if verdict.ask else found.rejections
        if not verdict.keep and verdict.reason not in reasons:
            reasons.append(verdict.reason)

    for rule in sorted(rules, key=lambda rule: isinstance(rule, Asked)):
        if not (found.rejections and isinstance(rule, Asked)):
            note((yield from _check(conn, rule, evidence)))
    if judge is not None and not found.rejections:
        note((yield from _ask_judge(judge, evidence.report)))
    return found


def _check(conn: AnyDriver, rule: Any, evidence: Evidence) -> Flow[Verdict]:
    if isinstance(rule, Asked):
        return (yield from _check(conn, rule.rule, evidence)).model_copy(update={"ask": True})
    if isinstance(rule, Inspection):
        return _objection((yield from _inspect(conn, rule, evidence)))
    if isinstance(rule, Invariant):
        return _objection((yield from _check_invariant(conn, rule)))
    return (yield from _check_function(rule, evidence.report))


def _objection(reason: str | None, *, ask: bool = False) -> Verdict:
    return Verdict(keep=False, reason=reason, ask=ask) if reason else _KEEP


def _inspect(conn: AnyDriver, rule: Inspection, evidence: Evidence) -> Flow[str | None]:
    try:
        found = rule.check(evidence)
        return (yield from found) if isinstance(found, Generator) else found
    except Exception as error:
        if conn.closed and isinstance(error, psycopg.Error):
            raise
        return f"the rule {rule.name} could not be checked: {described(error)}"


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


def _check_function(rule: Callable[[TaskReport], object], report: TaskReport) -> Flow[Verdict]:
    name = getattr(rule, "__name__", type(rule).__name__)
    answer, error = yield from _answer(rule, report)
    if error:
        return _objection(f"the rule {name} raised {described(error)}")
    ask = isinstance(answer, Verdict) and answer.ask
    if isinstance(answer, Verdict):
        answer = answer.keep or answer.reason
    if answer is None or answer is True:
        return _KEEP
    reason = answer if answer and isinstance(answer, str) else f"the rule {name} gave {answer!r:.80}"
    return _objection(reason, ask=ask)


def _ask_judge(judge: Judge, report: TaskReport) -> Flow[Verdict]:
    answer, error = yield from _answer(judge, report)
    if error:
        return _objection(f"the judge failed: {described(error)}")
    verdict = Verdict(keep=answer) if isinstance(answer, bool) else answer
    if not isinstance(verdict, Verdict):
        return _objection(f"the judge gave {answer!r:.80}, which is no Verdict")
    reason = (
        f"the judge {'has doubts' if verdict.ask else 'rejected it'}: {verdict.reason or 'it gave no reason'}"
    )
    return _KEEP if verdict.keep else _objection(reason, ask=verdict.ask)
