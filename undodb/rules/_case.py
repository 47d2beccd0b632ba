"""A task's goal beside the database: the records that the goal names, and how other rows relate to them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import psycopg

from undodb.gate import wire
from undodb.gate.flows import Flow
from undodb.rules._goal import Words, stems
from undodb.tasks import catalog
from undodb.tasks.catalog import Row, Table
from undodb.tasks.evidence import Evidence
from undodb.tasks.net import NetRow
from undodb.tasks.reading import KEPT_FOR_IT

Values = tuple[str | None, ...]

_MOST_ROWS = 2000
_MOST_FOLLOWED = 500
_LARGEST_SCAN = 200_000
_GENERATIONS = 3


class Record(NamedTuple):
    table: str
    key: Values

    def __str__(self) -> str:
        return f"{self.table} ({', '.join(map(str, self.key))})"


Lineage = dict[Record, Row]
"""A row, and the rows that its foreign keys lead to."""


def record(table: Table, row: Row) -> Record:
    return Record(table.name, tuple(row.get(name) for name in table.key or table.kinds))


def spread(rows: Sequence[NetRow]) -> Sequence[NetRow]:
    """As many as it is worth following foreign keys for, taken evenly."""
    return rows[:: len(rows) // _MOST_FOLLOWED + 1]


def cells(rows: Sequence[NetRow], column: str) -> list[tuple[str | None, str | None]]:
    """The old and new values of what the task inserted or changed."""
    return [
        (row.edits[column][0].old if row.before is not None else None, row.after[column])
        for row in rows
        if row.after and column in row.after and (row.before is None or column in row.columns)
    ]


def case_of(evidence: Evidence) -> Flow["Case"]:
    if "case" not in evidence.shared:
        evidence.shared["case"] = Case(evidence, (yield from catalog.tables(evidence.conn)))
    case: Case = evidence.shared["case"]
    return case


class Case:
    def __init__(self, evidence: Evidence, tables: dict[str, Table]) -> None:
        self.evidence, self.tables = evidence, tables
        self.goal = Words(evidence.report.goal)
        self.mentions = {name: spans for name, t in tables.items() if (spans := self.goal.spans(t.bare_name))}
        self.ids = self.numbered(self.goal)
        """The keys that the goal gives for each table, as in "order 7"."""
        taken = {position for name in self.ids for position in self.goal.ids(tables[name].bare_name)[1]}
        self.quantities = {at: number for at, number in self.goal.numbers.items() if at not in taken}
        """The goal's other numbers, by position."""
        self._written: dict[str, list[NetRow]] = defaultdict(list)
        for row in evidence.rows:
            self._written[row.table].append(row)
        self._answers: dict[tuple[str, ...], list[str]] = {}

    def numbered(self, words: Words) -> dict[str, set[str]]:
        keyed = (t for t in self.tables.values() if [t.kinds.get(name) for name in t.key] == ["number"])
        return {table.name: ids for table in keyed if (ids := words.ids(table.bare_name)[0])}

    def changed(self) -> list[tuple[Table, list[NetRow]]]:
        """Of the tables that are still there."""
        found = ((name, [row for row in rows if row.is_changed]) for name, rows in self._written.items())
        return [(self.tables[name], rows) for name, rows in found if rows and name in self.tables]

    def is_target(self, table: Table) -> bool:
        """A statement names it, so not only cascades and triggers have reached it."""
        return any(each.table == table.name and not each.cascade for each in self.evidence.report.tables)

    def is_mentioned(self, table: Table) -> bool:
        """Itself, or as a part of a table that is, as order_lines are of orders."""
        parents = (self.tables[each.parent] for each in table.references if each.parent in self.mentions)
        return table.name in self.mentions or any(
            stems(table.bare_name)[:1] == stems(parent.bare_name) for parent in parents
        )

    def find(
        self, table: Table, columns: Sequence[str], wanted: Collection[Values], *, as_before: bool = False
    ) -> Flow[list[Row]]:
        """The rows with these values, as the task found them and, unless `as_before`, as it left them."""
        present: list[Row] = []
        if wanted and table.kinds.keys() >= set(columns):
            condition = " AND ".join(
                f"{_comparable(table, name)} = ANY (${n})" for n, name in enumerate(columns, 1)
            )
            lists = (wire.array([each[n] for each in wanted]) for n in range(len(columns)))
            present = yield from self._select(table, f"WHERE {condition}", *lists)
        rows = self._as_before(table, present) + ([] if as_before else self._as_after(table))
        return [row for row in rows if tuple(map(row.get, columns)) in wanted]

    def search(self, table: Table, columns: Iterable[str], values: set[str]) -> Flow[list[tuple[str, Row]]]:
        """The rows that held one of the values before the task, each with that column."""
        found: list[tuple[str, Row]] = []
        wanted = {(value,) for value in values if value.isprintable()}
        for name in (each for each in columns if table.size <= _LARGEST_SCAN or each in table.indexed):
            found += ((name, row) for row in (yield from self.find(table, [name], wanted, as_before=True)))
        return found

    def sample(self, table: Table) -> Flow[list[Row]]:
        """Some of its rows as they were before the task."""
        share = 100 * _MOST_ROWS / max(table.size, 1)
        rows = yield from self._select(table, f"TABLESAMPLE SYSTEM ({share:f})" if share < 50 else "")
        return self._as_before(table, rows)

    def lineages(self, table: Table, rows: Sequence[Row]) -> Flow[list[Lineage]]:
        found: list[Lineage] = [{record(table, row): row} for row in rows]
        reached = {table.name: list(zip(found, rows, strict=True))}
        for _ in range(_GENERATIONS):
            children, reached = reached, defaultdict(list)
            for name, members in children.items():
                for key in (each for each in self.tables[name].references if each.parent in self.tables):
                    waiting: dict[Values, dict[int, Lineage]] = defaultdict(dict)
                    for lineage, row in members:
                        if None not in (values := tuple(map(row.get, key.columns))):
                            waiting[values][id(lineage)] = lineage
                    parent = self.tables[key.parent]
                    for row in (yield from self.find(parent, key.parent_columns, waiting)):
                        for lineage in waiting[tuple(map(row.get, key.parent_columns))].values():
                            lineage.setdefault(record(parent, row), row)
                            reached[parent.name].append((lineage, row))
        return found

    def named(self, ids: dict[str, set[str]]) -> Flow[list[tuple[Table, Row]]]:
        found: list[tuple[Table, Row]] = []
        for table in map(self.tables.__getitem__, ids):
            rows = yield from self.find(table, table.key, {(each,) for each in ids[table.name]})
            found += ((table, row) for row in rows)
        return found

    def children(self, parents: Sequence[tuple[Table, Row]]) -> Flow[list[tuple[Table, Row]]]:
        found: list[tuple[Table, Row]] = []
        for table in self.tables.values():
            for key in table.references:
                wanted = {tuple(map(r.get, key.parent_columns)) for t, r in parents if t.name == key.parent}
                if wanted and (table.size <= _LARGEST_SCAN or key.columns[0] in table.indexed):
                    found += (
                        (table, row)
                        for row in (yield from self.find(table, key.columns, wanted, as_before=True))
                    )
        return found

    def with_ancestors(self, rows: Sequence[tuple[Table, Row]]) -> Flow[Lineage]:
        found: Lineage = {}
        for name in {table.name for table, _ in rows}:
            own = [row for table, row in rows if table.name == name]
            for lineage in (yield from self.lineages(self.tables[name], own)):
                found |= lineage
        return found

    def focus(self) -> Flow[Lineage]:
        """What the task is about: the records that its goal names or that it changed, and their ancestors."""
        if "focus" not in self.evidence.shared:
            rows = yield from self.named(self.ids)
            for table, changed in self.changed():
                rows += ((table, side) for row in spread(changed) for side in (row.before, row.after) if side)
            self.evidence.shared["focus"] = yield from self.with_ancestors(rows)
        return dict(self.evidence.shared["focus"])

    def owners(self, values: Collection[str]) -> Flow[dict[str, list[tuple[Table, Row]]]]:
        """The rows that had each address, account or link on file, in a column that is kept for such."""
        found: dict[str, list[tuple[Table, Row]]] = defaultdict(list)
        for table in self.tables.values() if values else ():
            columns = filter(KEPT_FOR_IT.search, (n for n, kind in table.kinds.items() if kind == "text"))
            for name, row in (yield from self.search(table, columns, {*values, *map(str.lower, values)})):
                found[str(row[name]).lower()].append((table, row))
        return {value: found[value.lower()] for value in values}

    def _select(self, table: Table, clause: str, *values: str) -> Flow[list[Row]]:
        cells = ", ".join(
            f"left({_quoted(name)}::text, 300)" if kind == "text" else _quoted(name)
            for name, kind in table.kinds.items()
        )
        query = (
            f"SELECT to_json(ARRAY(SELECT ROW({cells})::text FROM {table.name} {clause} LIMIT {_MOST_ROWS}))"
        )
        if cells and (query, *values) not in self._answers:
            with suppress(psycopg.DataError):  # such as a number that is too large for the column
                self._answers[query, *values] = yield from catalog.look(self.evidence.conn, query, *values)
        images = self._answers.get((query, *values), [])
        return [dict(zip(table.kinds, catalog.fields(image), strict=True)) for image in images]

    def _as_before(self, table: Table, present: list[Row]) -> list[Row]:
        written = {record(table, row) for row in self._as_after(table)}
        untouched = [row for row in present if record(table, row) not in written]
        return untouched + [row.before for row in self._written.get(table.name, ()) if row.before]

    def _as_after(self, table: Table) -> list[Row]:
        return [row.after for row in self._written.get(table.name, ()) if row.after]


def _comparable(table: Table, name: str) -> str:
    """An enum takes only its own labels. A column with an index keeps its type, so that the index is used."""
    return _quoted(name) + ("::text" if table.kinds[name] == "text" and name not in table.indexed else "")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
