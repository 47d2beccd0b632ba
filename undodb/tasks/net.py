"""From a task's row changes, in the order in which it made them, to what they leave changed."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from undodb.models import NetEffect, TableEffect
from undodb.tasks.catalog import Row, Table, fields

_Identity = tuple[str | None, ...]


class Edit(NamedTuple):
    step: int
    old: str | None
    new: str | None


@dataclass(eq=False)
class NetRow:
    """One row through the whole task. `before` and `after` lack what is masked or hidden."""

    table: str
    before: Row | None
    after: Row | None = None
    step: int = 0
    """The last that wrote it."""
    edits: dict[str, list[Edit]] = field(default_factory=dict)
    is_moved: bool = False

    @cached_property
    def columns(self) -> list[str]:
        """Those whose edits do not cancel out. What others wrote between two steps plays no part."""
        return [
            name
            for name, edits in self.edits.items()
            if Counter(each.old for each in edits) != Counter(each.new for each in edits)
            and self.before is not None
            and self.after is not None
        ]

    @property
    def is_lost(self) -> bool:
        return self.after is None and not self.is_moved

    @property
    def is_changed(self) -> bool:
        return self.before is None or self.after is None or bool(self.columns)


class _Change(NamedTuple):
    step: int
    position: int
    key: list[str]
    before: Row | None
    after: Row | None


def net_rows(images: Sequence[Mapping[str, Any]]) -> list[NetRow]:
    """`images` are those of `undodb._task_images`."""
    changes: dict[str, list[_Change]] = defaultdict(list)
    unseen: dict[str, set[str]] = defaultdict(set)
    for group in images:
        table, columns = group["table"], group["columns"]
        names, key = [each["name"] for each in columns], [each["name"] for each in columns if each["is_key"]]
        unseen[table].update(each["name"] for each in columns if each["shown"] != "plain")
        for position, *sides in group["rows"]:
            before, after = (side and dict(zip(names, fields(side), strict=False)) for side in sides)
            changes[table].append(_Change(group["step"], position, key, before, after))
    rows = [row for table, its in changes.items() for row in _follow(table, sorted(its, key=lambda c: c[:2]))]
    for row in rows:
        for side in filter(None, (row.before, row.after)):
            for name in unseen[row.table] & side.keys():
                del side[name]
    _mark_moves(rows, {table: its[0].key for table, its in changes.items()})
    return rows


def _follow(table: str, changes: Iterable[_Change]) -> list[NetRow]:
    """A row is known by its key, or by all its values if it has none."""
    rows: list[NetRow] = []
    present: dict[_Identity, list[NetRow]] = defaultdict(list)
    deleted: dict[_Identity, list[tuple[NetRow, Row]]] = defaultdict(list)
    for change in changes:
        step, _, key, old, new = change
        was, now = (tuple(side[name] for name in key or side) if side else () for side in (old, new))
        # Where one statement shifts keys, the row that has just taken this key is another one.
        row = next((each for each in present[was] if each.after == old or not each.is_moved), None)
        if row:
            present[was].remove(row)
        elif old is None and deleted[now]:
            row, old = deleted[now].pop()
        else:
            rows.append(row := NetRow(table, old and dict(old)))
        if old and new:
            for name in (name for name in new if name in old and old[name] != new[name]):
                row.edits.setdefault(name, []).append(Edit(step, old[name], new[name]))
            row.before = row.before and old | row.before
            row.is_moved = bool(key and row.before and any(row.before[name] != new[name] for name in key))
        row.after, row.step = new, step
        if new:
            present[now].append(row)
        elif old:
            row.is_moved = False
            deleted[was].append((row, old))
    return [row for row in rows if row.before is not None or row.after is not None]


def _mark_moves(rows: list[NetRow], keys: Mapping[str, list[str]]) -> None:
    """A deleted row has moved if an inserted one has its values, in at least half of its columns."""
    gone: dict[str, list[tuple[NetRow, Row]]] = defaultdict(list)
    new: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row.before and row.after is None:
            gone[row.table].append((row, row.before))
        elif row.after and row.before is None:
            new[row.table].append(row.after)
    for source, left in gone.items():
        data = [name for name in left[0][1] if name not in keys[source]]
        for arrived in new.values():
            shared = [name for name in data if name in arrived[0]]
            if not shared or len(shared) * 2 < len(data):
                continue
            copies = Counter(tuple(map(each.get, shared)) for each in arrived)
            for row, values in left:
                if not row.is_moved and copies[copy := tuple(map(values.get, shared))]:
                    row.is_moved = True
                    copies[copy] -= 1


def net_effects(
    rows: Sequence[NetRow],
    images: Sequence[Mapping[str, Any]],
    gross: Sequence[TableEffect],
    tables: Mapping[str, Table],
) -> Iterator[NetEffect]:
    """A table whose rows were not compared keeps its gross counts."""
    compared = {group["table"] for group in images}
    for each in (each for each in gross if each.table not in compared):
        yield NetEffect(
            table=each.table, inserted=each.inserted, updated=each.updated, lost=each.deleted, columns=None
        )
    for name in sorted(compared):
        table, groups = tables.get(name), [group for group in images if group["table"] == name]
        changed = [row for row in rows if row.table == name and row.is_changed]
        altered = {
            column["name"] for group in groups if "alter" in group["ops"] for column in group["columns"]
        }
        dropped = sorted(altered.difference(table.columns)) if table else []
        fates = Counter(_fate(row, table) for row in changed)
        if changed or dropped:
            yield NetEffect(
                table=name,
                inserted=fates["inserted"],
                updated=fates["updated"],
                repointed=fates["repointed"],
                moved=fates["moved"],
                lost=fates["lost"],
                columns=sorted({column for row in changed for column in row.columns}),
                dropped_columns=dropped,
                is_dropped=any("drop" in group["ops"] for group in groups),
            )


def _fate(row: NetRow, table: Table | None) -> str:
    if row.before is None:
        return "inserted"
    if row.is_moved or row.after is None:
        return "moved" if row.is_moved else "lost"
    links = table.linking if table else set()
    return (
        "repointed" if all(name in links and row.edits[name][-1].new for name in row.columns) else "updated"
    )
