"""The signal that a task wrote another number or date than its goal gives."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from undodb.gate.flows import Flow
from undodb.rules._calls import leaves, number
from undodb.rules._case import Case, cells, spread
from undodb.rules._conditions import comparison
from undodb.rules._goal import Words, vocabulary
from undodb.tasks.net import NetRow

_ADDING = vocabulary("add extra additional another further more delivery arrived received returned goodwill")
_SETTING = vocabulary("set to at is now counted")
_RAISING = vocabulary("raise increase")
_LOWERING = vocabulary("lower reduce cut decrease discount")
_MOVING = vocabulary("move transfer")
_PERCENT = ("%", "percent", "per")
_ENOUGH_ROWS = 100


class Cell(NamedTuple):
    old: Decimal | None
    new: Decimal


def numbers(rows: Sequence[NetRow], column: str) -> list[Cell]:
    return [
        Cell(number(old), value) for old, new in cells(rows, column) if (value := number(new)) is not None
    ]


def is_stated(goal: Words, cell: Cell, column: str) -> bool:
    spelled = goal.values.difference(goal.numbers.values())
    return not spelled.isdisjoint([cell.new, abs(cell.new - (cell.old or 0))]) or any(
        _gives(goal, position, cell, column) for position in goal.numbers
    )


def _gives(goal: Words, position: int, cell: Cell, column: str) -> bool:
    """Whether the number at this position is the cell's value, or its change, plain or in percent."""
    stated, word, (old, new) = goal.numbers[position], goal.at(position - 1), cell
    if goal.at(position + 1) in _PERCENT and not re.search("percent|pct|rate|discount", column):
        if old is None or new * 100 == stated:
            return True
        factors = (
            [100 - stated]
            if goal.tokens[position + 2 : position + 3] == ["off"]
            else [100 - stated, 100 + stated]
        )
        factors += [stated] if word == "to" or goal.tokens[position + 2 : position + 3] == ["of"] else []
        slack = 1 if "round" in goal.stems else Decimal(10) ** int(new.as_tuple().exponent)
        return any(abs(old * factor / 100 - new) <= slack for factor in factors)
    is_added = not _ADDING.isdisjoint(goal.at(each) for each in goal.sentence(position))
    is_change = word == "by" or (is_added and not goal.follows(position, _SETTING, 3))
    if new in (stated, -stated, stated / 100) and not (is_change and old):
        return True
    return old is not None and word != "to" and abs(new - old) == stated


def other_amount(case: Case) -> Flow[str | None]:
    """The goal gives a number that the task never used, and the task wrote one that it does not give."""
    goal = case.goal
    written = {
        (table.name, column): found
        for table, rows in case.changed()
        for column in table.holding("number")
        if (found := numbers(spread(rows), column))
    }
    in_files = {
        change.path: _numbers_in(change.after) - _numbers_in(change.before)
        for change in (yield from case.evidence.file_changes())
        if change.before and change.after
    }
    if unused := next(_unused(case, written, set().union(*in_files.values())), None):
        for (name, column), its in written.items():
            if not all(is_stated(goal, cell, column) for cell in its):
                return f"the goal says {unused}, which does not give the new {column} of {name}"
        for path, new in in_files.items():
            if new - goal.values and goal.has(_SETTING) and not goal.has(frozenset(_PERCENT)):
                return f"the goal says {unused}, and the file {path} has another number"
    changes = [cell.new - cell.old for its in written.values() for cell in its if cell.old is not None]
    return _wrong_way(goal, changes) or _other_date(case)


def _numbers_in(content: bytes | None) -> set[Decimal]:
    return Words((content or b"").decode(errors="replace")).values


def _unused(
    case: Case, written: dict[tuple[str, str], list[Cell]], in_files: set[Decimal]
) -> Iterator[Decimal]:
    goal, evidence = case.goal, case.evidence
    texts = [str(value) for call in evidence.calls for _, value in leaves(call.args) if number(value)]
    for table, changed in case.changed():
        rows, others = changed[:_ENOUGH_ROWS], table.kinds.keys() - set(table.holding("number"))
        texts += (new or "" for column in others for _, new in cells(rows, column))
        texts += (str((row.before or {}).get(name)) for row in rows for name in table.key)
    elsewhere = (
        Words(" ".join(texts)).values | in_files | {Decimal(each.rows) for each in evidence.report.net}
    )
    for position, stated in case.quantities.items():
        is_percent = goal.at(position + 1) in _PERCENT
        if (
            comparison(goal, position)
            or goal.at(position - 1) == "from"
            or (stated in elsewhere and not is_percent)
        ):
            continue
        # Among many small numbers, some are within rounding of any percentage.
        if not any(
            sum(_gives(goal, position, cell, column) for cell in its) > len(its) / 4 * is_percent
            for (_, column), its in written.items()
        ):
            yield stated


def _wrong_way(goal: Words, changes: list[Decimal]) -> str | None:
    ways = {"up" if change > 0 else "down" for change in changes}
    if goal.has(_RAISING) != goal.has(_LOWERING):
        is_wrong = ways == {"down" if goal.has(_RAISING) else "up"}
    else:
        is_wrong = len(ways) == 1 and len(changes) == 2 and goal.has(_MOVING) and "from" in goal.tokens
    return (
        f"all the numbers that it changes go {ways.pop()}, which is not what the goal says"
        if is_wrong
        else None
    )


def _other_date(case: Case) -> str | None:
    goal = case.goal
    days = [each for each in goal.periods if goal.tokens[each.position - 1] in ("to", "until", "till")]
    written = [
        (table.name, column, new[:10])
        for table, rows in case.changed()
        for column in table.holding("time")
        for _, new in cells(rows, column)
        if new
    ]
    if days and written and not any(str(d.start) <= new <= str(d.end) for d in days for *_, new in written):
        return f"the goal says {days[0].start}, which is not the new {written[0][1]} of {written[0][0]}"
    return None
