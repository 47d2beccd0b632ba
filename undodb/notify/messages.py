"""Events in words: who, what, how much, and where to look."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote

from rich.filesize import decimal

from undodb._shared.database import Row
from undodb._shared.text import counted, shortened, visible, who

_MOST_EVENTS = 8
_MOST_TABLES = 4
_VERBS = ("inserted", "updated", "deleted")
# Chat services make mentions, links and markup of these, some of them in plain text too. Their full-width
# forms read the same, and mean nothing.
_LOOKALIKES = {ord(char): ord(char) + 0xFEE0 for char in "@<>[]&`*#\\"}


@dataclass(frozen=True)
class Message:
    title: str
    body: str


def _inert(text: str, length: int = 200) -> str:
    """Text that an agent may have chosen, on one line."""
    line = shortened(visible(" ".join(text.split())), length)
    return line.translate(_LOOKALIKES).replace("://", "\N{FULLWIDTH COLON}//")


def _who(facts: Row) -> str:
    return _inert(who(shortened(facts["actor"], 100), facts["db_user"]))


def _when(moment: str) -> str:
    return datetime.fromisoformat(moment).astimezone().strftime("%Y-%m-%d %H:%M %Z")


def _work(facts: Row, tense: str = "") -> list[str]:
    lines = [f"What: {_inert(facts['statement'])}"] if facts["statement"] else []
    tables = [table for table in facts["tables"] if any(table[verb] for verb in _VERBS)]
    for table in tables[:_MOST_TABLES]:
        counts = ", ".join(f"{counted(table[verb], 'row')} {tense}{verb}" for verb in _VERBS if table[verb])
        lines.append(f"In {_inert(table['table'], 130)}: {counts}")
    if others := tables[_MOST_TABLES:]:
        rows = sum(table[verb] for table in others for verb in _VERBS)
        lines.append(f"In {counted(len(others), 'more table')}: {counted(rows, 'row')}")
    return lines


def _request(facts: Row) -> list[str]:
    call = "a call that cannot be undone" if facts["tier"] == "irreversible" else "a call that can be undone"
    expiry = f"It expires at {_when(facts['expires_at'])}."
    size = ["How much it would change could not be counted."] if facts.get("is_uncounted") else []
    return [f"{_who(facts)} asks for approval of {call}.", *_work(facts, "to be "), *size, expiry]


def _irreversible(facts: Row) -> list[str]:
    approval = f", approved by {_inert(facts['approved_by'])}" if facts["approved_by"] else ""
    return [f"{_who(facts)} made a change that cannot be undone{approval}.", *_work(facts)]


def _large(facts: Row) -> list[str]:
    return [f"{_who(facts)} changed more rows than max_rows. It can be undone.", *_work(facts)]


def _effect(facts: Row) -> list[str]:
    troubles = {"unknown": "may or may not have happened", "failed": "could not be sent"}
    trouble = troubles.get(facts["state"], "could not be compensated")
    return [f"A call of {_inert(facts['tool'])} by {_who(facts)} {trouble}."]


def _task(facts: Row) -> list[str]:
    left = counted(facts["steps"], "step")
    return [f"A task of {_who(facts)} has left {left} to a person.", f"Goal: {_inert(facts['goal'])}"]


def _review(facts: Row) -> list[str]:
    lines = [
        f"A task of {_who(facts)} with {counted(facts['actions'], 'action')} was flagged for review.",
        f"Goal: {_inert(facts['goal'])}",
        f"With no answer it is rolled back at {_when(facts['until'])}.",
    ]
    if facts["held"]:
        held = counted(facts["held"], "held effect")
        lines.append(f"If it is kept, its {held} will still wait {facts['hold']} before going out.")
    return lines


def _kept(facts: Row) -> list[str]:
    return [
        f"{_inert(facts['reviewed_by'])} kept a flagged task of {_who(facts)}.",
        f"Goal: {_inert(facts['goal'])}",
        f"Its {counted(facts['held'], 'held effect')} will still wait until {_when(facts['due_at'])}. "
        "Until then, each can be cancelled on the task's page.",
    ]


def _history(facts: Row) -> list[str]:
    size, limit = decimal(facts["bytes"]), decimal(facts["max_bytes"])
    return [
        f"The history takes {size}, and max_history_size is {limit}.",
        "Raise that policy, or shorten the retention.",
    ]


@dataclass(frozen=True)
class _Kind:
    one: str
    several: str
    path: str
    """Its page in the console, with {} for the event's subject."""
    describe: Callable[[Row], list[str]]


# A digest lists them in this order: first what a person can still decide.
_KINDS = {
    "request": _Kind("1 request waits", "requests wait", "/approvals/{}", _request),
    "review": _Kind("1 task waits for review", "tasks wait for review", "/tasks/{}", _review),
    "kept": _Kind("1 flagged task was kept", "flagged tasks were kept", "/tasks/{}", _kept),
    "task": _Kind("1 task needs attention", "tasks need attention", "/tasks/{}", _task),
    "effect": _Kind("1 effect needs attention", "effects need attention", "/actions/{}", _effect),
    "history": _Kind("the history nears its limit", "", "/coverage", _history),
    "irreversible": _Kind("1 irreversible action", "irreversible actions", "/actions/{}", _irreversible),
    "large": _Kind("1 large action", "large actions", "/actions/{}", _large),
}


def compose(events: Sequence[Row], database: str, console: str) -> Message:
    """One message for all the events. Its title counts them, and holds no text of an agent's."""
    ordered = sorted(events, key=lambda event: list(_KINDS).index(event["kind"]))
    counts = Counter(_KINDS[event["kind"]] for event in ordered)
    summary = ", ".join(
        kind.one if count == 1 else f"{count:,} {kind.several}" for kind, count in counts.items()
    )
    paragraphs = []
    for event in ordered[:_MOST_EVENTS]:
        kind = _KINDS[event["kind"]]
        link = console + kind.path.format(quote(event["subject"]))
        paragraphs.append("\n".join([*kind.describe(event["facts"]), link]))
    if others := ordered[_MOST_EVENTS:]:
        paragraphs.append(f"And {len(others):,} more.\n{console}/")
    return Message(f"undodb in {_inert(database)}: {summary}", "\n\n".join(paragraphs))
