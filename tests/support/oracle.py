"""What undos must do, worked out one action at a time on dictionaries. It shares no code with the product.

The table item is {id: (a, b, counter, bookkeeping)}. The table tag has no key, and is a Counter.
"""

from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import dataclass, field

COLUMNS = ("a", "b", "total", "revision")
MERGING = ("merge", "merge_or_skip", "merge_by_column")
SKIPPING = ("skip", "merge_or_skip", "merge_by_column")


class InTheWay(Exception):
    """A later change keeps the undo from being exact."""


@dataclass
class Tables:
    item: dict
    tag: Counter


@dataclass
class Action:
    """`rows` and `tags` are what is still in effect of it."""

    actor: str
    rows: dict
    tags: Counter
    state: str = "in_effect"
    deleted: frozenset = frozenset()
    """The keys whose row one of its statements deleted, also if it inserted another."""

    @classmethod
    def between(cls, actor, before, after, deleted):
        keys = before.item.keys() | after.item.keys()
        pairs = {key: (before.item.get(key), after.item.get(key)) for key in keys}
        tags = Counter(after.tag)
        tags.subtract(before.tag)
        rows = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
        return cls(actor, rows, _without_zeros(tags), deleted=deleted)


@dataclass
class World:
    tables: Tables
    actions: dict = field(default_factory=dict)
    """By handle, oldest first."""

    def undone(self, handles, mode, *, table=None, key=None, column=None):
        """The world after taking these actions back, newest first."""
        world, skipped, yielded = deepcopy(self), set(), defaultdict(set)
        for handle in reversed([handle for handle in world.actions if handle in handles]):
            action = world.actions[handle]
            if action.state == "undone":
                continue
            earlier = (dict(action.rows), Counter(action.tags))
            for each in [each for each in action.rows if table != "tag" and key in (None, each)]:
                is_another = self._is_replaced(each, handle, handles)
                if each in skipped or not _undo_row(
                    world.tables, action, each, mode, column, yielded[each], is_another
                ):
                    skipped.add(each)
            if table != "item" and not _undo_tags(world.tables, action):
                skipped.add("tag")
            if skipped and mode not in SKIPPING:
                raise InTheWay
            if not action.rows and not action.tags:
                action.state = "undone"
            elif (action.rows, action.tags) != earlier:
                action.state = "partly_undone"
        return world

    def _is_replaced(self, key, handle, undone):
        order = list(self.actions)
        later = [self.actions[each] for each in order[order.index(handle) + 1 :] if each not in undone]
        return any(
            key in each.deleted if each.state == "in_effect" else each.rows.get(key, (0, 0))[1] is None
            for each in later
        )


def _without_zeros(counts):
    return Counter({value: count for value, count in counts.items() if count})


def _undo_row(tables, action, key, mode, column, yielded, is_another):
    """`yielded` has the columns that a newer action's undo has left to later work."""
    before, after = action.rows[key]
    present, rest = tables.item.get(key), None
    if None in (before, after):
        if column is not None:
            return True
        if present != after or yielded:
            return False
        restored = before
    else:
        unasked = {name for name in COLUMNS if column not in (None, name)}
        if _blend(before, after, unasked) == after:
            return True
        if present is None or (present != after and (is_another or (mode not in MERGING and column is None))):
            return False
        kinds = COLUMNS if mode in MERGING else ["plain"] * len(COLUMNS)
        merged = tuple(map(_merged, kinds, _blend(before, after, unasked), after, present))
        clashing = {name for name, value in zip(COLUMNS, merged, strict=True) if value is None}
        if clashing and mode != "merge_by_column":
            return False
        yielded |= clashing
        restored = _blend(merged, present, yielded | unasked)
        values = zip(COLUMNS, before, after, present, strict=True)
        left = {name for name, old, new, now in values if name in yielded and old not in (new, now)}
        rest = _blend(before, after, unasked | left | ({"revision"} if left else set()))
    tables.item.pop(key, None)
    del action.rows[key]
    if restored is not None:
        tables.item[key] = restored
    if rest not in (None, before):
        action.rows[key] = (before, rest)
    return True


def _blend(row, other, columns):
    """The row, with the other's values in those columns."""
    return tuple(
        theirs if name in columns else own for name, own, theirs in zip(COLUMNS, row, other, strict=True)
    )


def _merged(kind, before, after, present):
    if present == after:
        return before
    if before == after or kind == "revision":
        return present
    return present - after + before if kind == "total" else None


def _undo_tags(tables, action):
    for tag, added in list(action.tags.items()):
        taken = min(added, tables.tag[tag])
        tables.tag[tag] -= taken
        action.tags[tag] -= taken
    tables.tag, action.tags = _without_zeros(tables.tag), _without_zeros(action.tags)
    return not action.tags
