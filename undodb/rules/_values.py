"""Signals that a task wrote the wrong value into the right row."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import pairwise

from undodb.gate.flows import Flow
from undodb.rules._amounts import is_stated, numbers
from undodb.rules._calls import number
from undodb.rules._case import Case, cells
from undodb.rules._conditions import categories
from undodb.rules._goal import REMOVING, Words, stem, stems, vocabulary
from undodb.rules._limits import rows_text
from undodb.tasks.catalog import Table
from undodb.tasks.net import Edit, NetRow

_FEW_VALUES = 10
_ZERO = vocabulary("zero free sold none nothing") | REMOVING
_FOLLOWS_THE_WORK = re.compile("status|state|stage|version|total|updated|modified", re.IGNORECASE)


def is_far_outside(value: Decimal, seen: Sequence[Decimal]) -> bool:
    low, high = min(seen), max(seen)
    reach = max(2 * (high - low), abs(high) / 2)
    return not low - reach <= value <= high + reach or value < 0 <= low


def unusual_value(case: Case) -> Flow[str | None]:
    """A value is far outside what its column has held, or is emptied, and the goal does not state it."""
    goal = case.goal
    for table, rows in case.changed():
        sample = yield from case.sample(table)
        for column in table.holding("number"):
            seen = [value for row in sample if (value := number(row.get(column))) is not None]
            if len(seen) < _FEW_VALUES:
                continue
            ends = min(seen), max(seen)
            for cell in numbers(rows, column):
                has_collapsed = 0 <= cell.new * 20 < min(cell.old or 0, ends[0] * 5) and not goal.has(_ZERO)
                is_odd = is_far_outside(cell.new, ends) or has_collapsed
                if is_odd and (cell.new < 0 or not is_stated(goal, cell, column)):
                    return (
                        f"it sets {column} of {table.name} to {cell.new}, far outside what that column holds"
                    )
        for column in () if goal.has(REMOVING) else table.kinds:
            if emptied := sum(bool(old) and not new for old, new in cells(rows, column)):
                return f"it empties {column} in {rows_text(emptied)} of {table.name}, unasked"
        for column in table.holding("text"):
            if reason := _odd_category(goal, categories(sample, column), cells(rows, column)):
                return f"it sets {column} of {table.name} to {reason}"
    return None


def _odd_category(goal: Words, known: set[str], written: list[tuple[str | None, str | None]]) -> str | None:
    earlier = {old for old, _ in written}
    for value in sorted({new for _, new in written if new} if len(known) > 1 else ()):
        if value not in known and value.lower().strip() in map(str.lower, known):
            return f"{value[:80]!r}, which that column spells differently"
        if goal.spans(value):
            continue
        if value not in known and len(written) > 1:
            return f"{value[:80]!r}, which neither that column nor the goal has"
        for other in sorted(known - earlier - {new for _, new in written}):
            if any(span.start == 0 or goal.at(span.start - 1) in ("as", "to") for span in goal.spans(other)):
                return f"{value[:80]!r}, and the goal says {other!r}"
    return None


def other_column(case: Case) -> str | None:
    """The goal points at a table's columns, and the task overwrote another one too, or instead."""
    goal = case.goal
    for table, changed in case.changed():
        rows = [row for row in changed if row.columns]
        columns = {name for row in rows for name in row.columns if table.kinds.get(name, "time") != "time"}
        asked_for = {name for name in columns if _is_asked_for(case, table, name, rows)}
        unasked = (name for name in columns - asked_for if not _FOLLOWS_THE_WORK.search(name))
        others = sorted(name for name in unasked if any(old for old, _ in cells(rows, name)))
        named = [name for name in table.holding("number") + table.holding("text") if goal.spans(name)]
        is_pointed = asked_for or any(
            table.kinds[name] == table.kinds[each] for name in named for each in others
        )
        if others and is_pointed:
            return f"it overwrites {', '.join(others)} of {table.name}, of which the goal does not speak"
    return None


def _is_asked_for(case: Case, table: Table, column: str, rows: Sequence[NetRow]) -> bool:
    goal = case.goal
    texts = [new for _, new in cells(rows[:100], column) if new and table.kinds[column] == "text"]
    parents = (case.tables.get(key.parent) for key in table.references if column in key.columns)
    changed = {name for row in rows for name in row.columns}
    # "Set the price to 14" does not ask for a stock of 14.
    is_for_another = any(goal.spans(name) for name in table.holding("number") if name not in changed)
    return (
        any(len(word) > 2 and word in goal.text + " ".join(goal.stems) for word in stems(column))
        or any(parent and parent.name in case.mentions for parent in parents)
        or any(goal.spans(new) or stem(new) in goal.text for new in texts)
        or (not is_for_another and any(is_stated(goal, cell, column) for cell in numbers(rows[:100], column)))
    )


def repeated_write(case: Case) -> str | None:
    """Two statements made the same relative change to one value, or inserted the same row."""
    for table, rows in case.changed():
        for row in rows:
            for column in (name for name in row.columns if name in (row.after or {})):
                if any(_is_repeat(*pair) for pair in pairwise(row.edits[column])):
                    return f"it makes the same change to {column} of {table.name} twice"
        data = [name for name, kind in table.kinds.items() if kind != "time" and name not in table.key]
        steps: dict[tuple[str | None, ...], int] = {}
        for row in rows:
            values = tuple(map((row.after or {}).get, data))
            if row.before is None and any(values) and steps.setdefault(values, row.step) != row.step:
                return f"it inserts the same row into {table.name} twice"
    return None


def _is_repeat(first: Edit, second: Edit) -> bool:
    return first.step != second.step and not set(_changes(first)).isdisjoint(_changes(second))


def _changes(edit: Edit) -> Iterator[tuple[str, object]]:
    """The ways in which a statement could have made the new value from the old."""
    if edit.old is None or edit.new is None:
        return
    old, new = number(edit.old), number(edit.new)
    if old is not None and new is not None:
        yield "added", new - old
        if old:
            yield "multiplied", f"{new / old - 1:.2g}"
    elif all(days := [_day(edit.old), _day(edit.new)]):
        yield from [("put off", days[1] - days[0])] if days[1] != days[0] else []
    elif edit.old and edit.old in edit.new:
        yield "wrapped", tuple(edit.new.split(edit.old, 1))


def _day(text: str) -> int:
    """0 for what is no date."""
    try:
        return date.fromisoformat(text[:10]).toordinal()
    except ValueError:
        return 0
