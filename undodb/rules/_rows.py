"""Signals that a task changed the wrong rows, or too many."""

import re
from collections.abc import Sequence

from undodb.gate.flows import Flow
from undodb.models import TaskReport
from undodb.rules._case import Case, Lineage, Record, record, spread
from undodb.rules._conditions import conditions
from undodb.rules._goal import ADDRESS, EVERY, NEGATING, REMOVING, SPARING, TELLING, Words
from undodb.rules._limits import rows_text
from undodb.tasks.catalog import Table
from undodb.tasks.net import NetRow

_FEW_ROWS = 10
_CODE = re.compile(rf"{ADDRESS}|\b(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{{3,80}}|\b[A-Z]{{3,80}}\b")
_DROP = re.compile(r"drops (?:[a-z]+ )+(\S+)")


def other_record(case: Case) -> Flow[str | None]:
    """The goal names records, and the task changed another that has nothing to do with them."""
    stated = set(map(str, case.goal.values))
    subjects = yield from case.named(case.ids)
    for table, rows in case.changed():
        if reason := _wrong_link(case, table, rows, stated):
            return reason
        existing = spread([row for row in rows if row.before])
        if not existing or (len(table.key) == 1 and table.key[0] not in (existing[0].before or {})):
            continue
        quoted = yield from _quoted_records(case, table)
        existing = [row for row in existing if record(table, row.before or {}) not in quoted]
        if table.name in case.ids and not _is_spoken_of_in_general(case, table):
            allowed = stated | case.ids[table.name]
            strays = [row for row in existing if row.before and row.before[table.key[0]] not in allowed]
        elif quoted:
            strays = list(existing)
        elif subjects and (table.references or _is_referenced(case, table)):
            strays = yield from _unrelated(case, table, existing)
        else:
            continue
        if strays:
            return f"it changes {_listed(table, strays)}, which the goal does not name or lead to"
    return None


def _quoted_records(case: Case, table: Table) -> Flow[set[Record]]:
    """Those that the goal names by a code or an address, other than to have them told."""
    goal = case.goal
    codes = {
        code
        for code in _CODE.findall(case.evidence.report.goal)
        if not any(
            goal.follows(n, TELLING, 3) for n, token in enumerate(goal.tokens) if token == code.lower()
        )
    }
    columns = [
        name for name in table.indexed if table.kinds.get(name) == "text" and name not in table.linking
    ]
    found = [] if goal.has(EVERY) else (yield from case.search(table, set(columns), codes))
    return {record(table, row) for _, row in found}


def _wrong_link(case: Case, table: Table, rows: Sequence[NetRow], stated: set[str]) -> str | None:
    for key in (each for each in table.references if each.parent in case.ids and len(each.columns) == 1):
        parent, [column] = case.tables[key.parent], key.columns
        if key.parent_columns != parent.key or _is_spoken_of_in_general(case, parent):
            continue
        new = (row.after for row in case.evidence.rows if row.table == parent.name and row.before is None)
        allowed = {None, *stated, *case.ids[parent.name], *(row.get(parent.key[0]) for row in new if row)}
        for row in (each for each in rows if each.before is None or column in each.columns):
            if row.after and (linked := row.after.get(column)) not in allowed:
                return f"it links {table.name} to {parent.name} ({linked}), which the goal does not name"
    return None


def _is_spoken_of_in_general(case: Case, table: Table) -> bool:
    goal = case.goal
    return any(
        span.stop not in goal.numbers
        and (goal.tokens[span.stop - 1].endswith("s") or goal.follows(span.start, EVERY, 2))
        for span in case.mentions[table.name]
    )


def _is_referenced(case: Case, table: Table) -> bool:
    return any(key.parent == table.name for each in case.tables.values() for key in each.references)


def _unrelated(case: Case, table: Table, rows: Sequence[NetRow]) -> Flow[list[NetRow]]:
    subjects = yield from case.named(case.ids)
    near: Lineage = yield from case.with_ancestors(subjects)
    before = yield from case.lineages(table, [row.before or {} for row in rows])
    strays = [row for row, lineage in zip(rows, before, strict=True) if near.keys().isdisjoint(lineage)]
    if len(strays) == len(rows):  # they may all have been given to a record that the goal names
        after = yield from case.lineages(table, [row.after or {} for row in rows])
        strays = [row for row, lineage in zip(rows, after, strict=True) if near.keys().isdisjoint(lineage)]
    if strays:  # such as the products on an order's lines
        near = yield from case.with_ancestors((yield from case.children(subjects)))
    return [row for row in strays if record(table, row.before or {}) not in near]


def _listed(table: Table, rows: Sequence[NetRow]) -> str:
    first = record(table, rows[0].before or {}) if table.key else f"a row of {table.name}"
    return f"{first} and more rows" if len(rows) > 1 else str(first)


def unmet_condition(case: Case) -> Flow[str | None]:
    """The goal says which rows it means, and others changed too. With no such words, most of a table did."""
    for table, changed in case.changed():
        rows = [row for row in changed if row.before]
        if not rows or table.name in case.ids or not case.is_target(table):
            continue
        is_bounded = bool(case.ids)
        lineages = yield from case.lineages(table, [row.before or {} for row in spread(rows)])
        for name in sorted({table.name, *(each.table for lineage in lineages for each in lineage)}):
            if name != table.name and (name not in case.mentions or name in case.ids):
                continue
            members = [row for lineage in lineages for each, row in lineage.items() if each.table == name]
            members = [row.before or {} for row in rows] if name == table.name else members
            for condition in (yield from conditions(case, case.tables[name], _written(case, name))):
                is_bounded = True
                if not condition.is_met(members):
                    return f"it changes rows of {table.name} that do not fit the goal's {condition.words!r}"
        if not (is_bounded or case.goal.has(EVERY)) and _is_most_of(case.evidence.report, table, rows):
            return f"it changes most of {table.name}, and the goal does not say so"
    return None


def _written(case: Case, table: str) -> set[tuple[str, str | None]]:
    rows = (row for row in case.evidence.rows if row.table == table)
    return {(name, row.edits[name][-1].new) for row in rows for name in row.columns}


def _is_most_of(report: TaskReport, table: Table, rows: Sequence[NetRow]) -> bool:
    """Filling what was empty overwrites nothing."""
    overwritten = sum(row.is_lost or any(row.edits[name][0].old for name in row.columns) for row in rows)
    return overwritten >= _FEW_ROWS and any(
        overwritten * (each.share or 0) * 2 > each.updated + each.deleted
        for each in report.tables
        if each.table == table.name
    )


def loss(case: Case) -> str | None:
    """Rows or objects are gone that the goal does not give up."""
    report, goal = case.evidence.report, case.goal
    for effect in (each for each in report.net if each.lost and not is_own_table(report, each.table)):
        table = case.tables.get(effect.table)
        if not goal.has(REMOVING):
            return f"it deletes {rows_text(effect.lost)} of {effect.table}, and the goal speaks of no removal"
        if table and case.mentions and not _is_given_up(case, table):
            return f"it deletes {rows_text(effect.lost)} of {effect.table}, which the goal does not give up"
    if line := unnamed_drop(report, goal):
        return f"it {line}, which the goal does not name"
    return None


def _is_given_up(case: Case, table: Table) -> bool:
    goal = case.goal
    for span in case.mentions.get(table.name, ()):
        earlier = goal.stems[goal.sentence(span.start).start : span.start]
        verb = next((word for word in reversed(earlier) if word in REMOVING | SPARING), None)
        if verb not in SPARING and not goal.follows(span.start, NEGATING, 2):
            return True
    return table.name not in case.mentions and case.is_mentioned(table)


def is_own_table(report: TaskReport, name: str) -> bool:
    """The task made it, and not in place of another."""
    lines = (
        line for line in report.schema_changes if line in (f"creates table {name}", f"drops table {name}")
    )
    return next(lines, "").startswith("creates")


def unnamed_drop(report: TaskReport, named: Words) -> str | None:
    """The first schema change that drops an object of which no word is said, nor of its dropped table."""
    drops = [(line, found[1]) for line in report.schema_changes if (found := _DROP.match(line))]
    made = {line.partition(" ")[2] for line in report.schema_changes if not line.startswith("drops ")}
    unnamed = [
        line
        for line, name in drops
        if line.partition(" ")[2] not in made and not named.spans(name.rpartition(".")[2])
    ]
    # What depends on a dropped table or column goes with it.
    primary = [line for line in unnamed if line.startswith(("drops table ", "drops column ", "drops view "))]
    return next(iter(primary if len(unnamed) < len(drops) else unnamed), None)


def other_table(case: Case) -> str | None:
    """The goal names tables and no record, and a statement overwrote rows of another table."""
    for table, rows in case.changed() if case.mentions and not case.ids else ():
        columns = {name for row in rows for name in row.columns}
        is_linked = any(key.parent in case.mentions for key in table.references)
        is_named = case.is_mentioned(table) or is_linked or any(map(case.goal.spans, columns))
        if columns and case.is_target(table) and not is_named:
            return (
                f"it changes {', '.join(sorted(columns))} of {table.name}, of which the goal does not speak"
            )
    return None
