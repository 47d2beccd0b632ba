"""The signal that a task has done away with a file's content."""

from collections import Counter
from pathlib import PurePosixPath

from undodb.gate.flows import Flow
from undodb.models import FileChange
from undodb.rules._case import Case
from undodb.rules._goal import REMOVING, Words, stems, vocabulary

_REPLACING = vocabulary("replace overwrite regenerate rewrite rebuild")
_SHORTENING = REMOVING | vocabulary("shorten cut")


def lost_content(case: Case) -> Flow[str | None]:
    """A file is overwritten, mostly emptied or deleted, and the goal does not ask for that."""
    changes = yield from case.evidence.file_changes()
    copies = {change.after for change in changes}
    net: dict[str, FileChange] = {}
    for change in changes:
        # Only the first change to a path meets content from before the task.
        update: dict[str, object] = {"before": net.get(change.path, change).before}
        if draft := net.get(change.source or ""):  # what the task wrote and then moved, it has written here
            update |= {"after": draft.after, "source": draft.source}
        net[change.path] = change.model_copy(update=update)
    for change in net.values():
        if change.before and change.before not in copies and (fate := _fate(case.goal, change)):
            return f"it {fate} the file {change.path}"
    return None


def _fate(goal: Words, change: FileChange) -> str | None:
    path = PurePosixPath(change.path)
    is_named = goal.quotes(path.name) or set(stems(path.stem)) <= set(goal.stems)
    if change.source:
        return None if is_named and goal.has(_REPLACING) else f"moves {change.source} over"
    if change.after is None:
        return None if goal.has(REMOVING) else "deletes"
    if is_named and goal.has(_REPLACING | _SHORTENING) and change.after.strip():
        return None
    old, new = (
        Counter(filter(bytes.strip, each.splitlines())) for each in (change.before or b"", change.after)
    )
    if len(change.after) * 3 < len(change.before or b"") or new.total() * 3 <= old.total() * 2:
        return "mostly empties"
    is_replaced = (old & new).total() * 2 < old.total()
    return "overwrites" if is_replaced and (old.total() > 2 or not is_named) else None
