"""The conditions that a goal puts on a table's rows, such as "draft", "before 2026" or "under 20"."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from undodb.gate.flows import Flow
from undodb.rules._calls import number
from undodb.rules._case import Case
from undodb.rules._goal import NEGATING, SPARING, TELLING, UNITS, Period, Words, stems, vocabulary
from undodb.tasks.catalog import Row, Table

_MOST_CATEGORIES = 20
_EXCEPTING = NEGATING | SPARING
_NO_CONDITION = TELLING | vocabulary("to as into")
_COMPARISONS: dict[frozenset[str], Callable[[Decimal, Decimal], bool]] = {
    vocabulary("under below less fewer cheaper"): operator.lt,
    vocabulary("over above more greater"): operator.gt,
    vocabulary("least"): operator.ge,
    vocabulary("most"): operator.le,
}


class Condition(NamedTuple):
    words: str
    columns: list[str]
    """It is met if it holds for any one of these."""
    holds: Callable[[list[str | None]], bool]

    def is_met(self, rows: Sequence[Row]) -> bool:
        return any(self.holds([row[name] for row in rows if name in row]) for name in self.columns)


def categories(sample: Sequence[Row], column: str) -> set[str]:
    """The column's values, if it has few and each comes often."""
    values = [value for row in sample if (value := row.get(column))]
    found = set(values)
    return found if len(found) <= min(_MOST_CATEGORIES, len(values) / 4) else set()


def comparison(goal: Words, position: int) -> Callable[[Decimal, Decimal], bool] | None:
    """What the number at this position is a bound for, if it is one."""
    word = goal.at(position - 1) if goal.at(position - 1) != "than" else goal.at(position - 2)
    return next((compare for words, compare in _COMPARISONS.items() if word in words), None)


def conditions(
    case: Case, table: Table, written: Collection[tuple[str, str | None]] = ()
) -> Flow[list[Condition]]:
    """`written` has the columns and values that the task set. A word for those is no condition."""
    goal, sample = case.goal, (yield from case.sample(table))

    def concerns(position: int, *, backwards: bool = False) -> bool:
        """A word is about the nearest table in its sentence. With none there, it may be about any."""
        sentence = goal.sentence(position)
        near = [
            (abs(span.start - position), -len(span), span.start < position, name)
            for name, spans in case.mentions.items()
            for span in spans
            if span.start in sentence and not (backwards and span.start > position)
        ]
        return min(near)[-1] == table.name if near else case.mentions.keys() <= {table.name}

    found: list[Condition] = []
    for column in table.holding("text"):
        values = {each for each in categories(sample, column) if (column, each) not in written}
        found += _of_categories(case, column, values, concerns)
    for column in set(table.holding("boolean")).difference(name for name, _ in written):
        name = " ".join(word for word in stems(column) if word not in ("is", "has"))
        for span in (each for each in goal.spans(name)[:1] if concerns(each.start)):
            found.append(_one_of(column, column, {"t"}, goal.follows(span.start, _EXCEPTING, 4)))
    for period in (each for each in goal.periods if concerns(each.position, backwards=True)):
        found += _of_period(goal, period, table.holding("time"))
    for position in (each for each in goal.numbers if concerns(each, backwards=True)):
        found += _of_bound(case, position, table)
    # "Gold or new customers" are not all gold.
    has_choice = any(word == "or" and goal.at(n - 1) != "on" for n, word in enumerate(goal.stems))
    return [] if has_choice and (len(found) > 1 or "never" in goal.tokens) else found


def _of_categories(
    case: Case, column: str, values: set[str], concerns: Callable[[int], bool]
) -> Iterator[Condition]:
    goal = case.goal
    named: dict[bool, set[str]] = {False: set(), True: set()}
    for value in (each for each in values if len(each) > 2 or each in case.evidence.report.goal):
        for span in goal.spans(value):
            if concerns(span.start) and goal.at(span.start - 1) not in _NO_CONDITION:
                named[goal.follows(span.start, _EXCEPTING, 4)].add(value)
    for is_negated, its in named.items():
        if its:
            yield _one_of(" or ".join(sorted(its)), column, its, is_negated)


def _one_of(words: str, column: str, values: set[str], is_negated: bool) -> Condition:
    return Condition(
        f"not {words}" if is_negated else words,
        [column],
        lambda found: all((value in values) != is_negated for value in found),
    )


def _of_period(goal: Words, period: Period, columns: list[str]) -> Iterator[Condition]:
    word, start, end = goal.tokens[period.position - 1], period.start.isoformat(), period.end.isoformat()
    if goal.at(period.position - 2) == "or":  # "on or before", "on or after"
        start, end = end, start
    bounds = {
        "before": ("", start),
        "by": ("", end),
        "after": (end, "~"),
        "since": (start, "~"),
        "in": (start, end),
    }
    if word not in bounds or not columns:
        return
    low, high = bounds[word]
    is_negated = goal.follows(period.position, _EXCEPTING, 7)

    def holds(found: list[str | None]) -> bool:
        inside = {value is not None and low <= value < high for value in found}
        # Whether "not" turns this condition round is left open.
        return len(inside) < 2 if is_negated else inside <= {True}

    yield Condition(f"{word} {period.start}", columns, holds)


def _of_bound(case: Case, position: int, table: Table) -> Iterator[Condition]:
    goal, compare = case.goal, comparison(case.goal, position)
    sentence, bound = goal.sentence(position), goal.numbers[position]
    counted = {span.start for spans in case.mentions.values() for span in spans}
    columns = [name for name in table.holding("number") if any(s.start in sentence for s in goal.spans(name))]
    is_plain = goal.at(position + 1) not in UNITS and position + 1 not in counted
    if compare and columns and is_plain and not goal.follows(position, _EXCEPTING, 7):
        yield Condition(
            " ".join(goal.tokens[position - 2 : position + 1]),
            table.holding("number"),
            lambda found: all(each is not None and compare(each, bound) for each in map(number, found)),
        )
