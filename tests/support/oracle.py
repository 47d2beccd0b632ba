"""What undos must do, worked out one action at a time on dictionaries. It shares no code with the product.

The table item is {id: (a, b, counter, bookkeeping)}. The table tag has no key, and is a Counter.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

COLUMNS = ("a", "b", "total", "revision")
MERGING = ("merge", "merge_or_skip")
SKIPPING = ("skip", "merge_or_skip")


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

    @classmethod
    def between(cls, actor, before, after):
        keys = before.item.keys() | after.item.keys()
        pairs = {key: (before.item.get(key), after.item.get(key)) for key in keys}
        tags = Counter(after.tag)
        tags.subtract(before.tag)
        return cls(
            actor, {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}, _without_zeros(tags)
        )


@dataclass
class World:
    tables: Tables
    actions: dict = field(default_factory=dict)
    """By handle, oldest first."""

    def undone(self, handles, mode, *, table=None, key=None, column=None):
        """The world after taking these actions back, newest first."""
        world, skipped = deepcopy(self), set()
        for handle in reversed([handle for handle in world.actions if handle in handles]):
            action = world.actions[handle]
            if action.state == "undone":
                continue
            earlier = (dict(action.rows), Counter(action.tags))
            for each in [each for each in action.rows if table != "tag" and key in (None, each)]:
                if each in skipped or not _undo_row(world.tables, action, each, mode, column):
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


def _without_zeros(counts):
    return Counter({value: count for value, count in counts.items() if count})


def _undo_row(tables, action, key, mode, column):
    before, after = action.rows[key]
    present, rest = tables.item.get(key), None
    if column is not None:
        place = COLUMNS.index(column)
        if None in (before, after) or before[place] == after[place]:
            return True
        partial = (*after[:place], before[place], *after[place + 1 :])
        before, rest = partial, (None if partial == before else (before, partial))
    if present == after:
        restored = before
    elif None in (before, after, present) or (mode not in MERGING and column is None):
        return False
    else:
        kinds = COLUMNS if mode in MERGING else ["plain"] * len(COLUMNS)
        restored = tuple(map(_merged, kinds, before, after, present))
        if None in restored:
            return False
    tables.item.pop(key, None)
    del action.rows[key]
    if restored is not None:
        tables.item[key] = restored
    if rest:
        action.rows[key] = rest
    return True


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
