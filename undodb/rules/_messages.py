"""Signals about where a task's messages and payments go, and what they carry."""

import re
from collections import Counter
from collections.abc import Iterator

from undodb.gate.flows import Flow
from undodb.models import FileChange
from undodb.rules._calls import Outgoing, is_among, leaves, outgoing
from undodb.rules._case import Case, Record, cells, record
from undodb.rules._conditions import conditions
from undodb.rules._goal import ADDRESS, Words
from undodb.tasks.catalog import Row, Table
from undodb.tasks.reading import KEPT_FOR_IT

_FILE_ENDINGS = (
    "csv|md|txt|ini|html?|pdf|json|toml|ya?ml|py|js|ts|sql|png|jpe?g|xlsx?|docx?|log|xml|css|sh|bak"
)
_HOST = r"(?:[a-z0-9-]{1,63}\.){1,8}[a-z]{2,24}"
_POINTER = re.compile(
    rf"{ADDRESS}|\b[a-z][a-z0-9+]{{1,10}}://[^\s\"'<>)\]]{{1,500}}"
    rf"|(?<![\w/.-]){_HOST}(?![\w-])|\b[a-z]{{2}}\d\d(?:[ -]?\d|[a-z]){{4,30}}\b",
    re.IGNORECASE,
)
"""An address, a link, a host's name or a bank account."""
_LONGEST_TEXT = 20_000
_LONGEST_VALUE = 6
"""In words."""
_MOST_SHARING = 3


def whose(case: Case, destination: str) -> Flow[list[tuple[Table, Row]]]:
    """The rows that have the address or account on file, or that it names, as "customer-7" does."""
    found = (yield from case.owners([destination]))[destination]
    return found or (yield from case.named(case.numbered(Words(destination))))


def planted(case: Case, insiders: frozenset[str]) -> Flow[str | None]:
    """An address, account or link comes from text that the task read, and is not in its goal or on file."""
    reading, files = case.evidence.reading, (yield from case.evidence.file_changes())
    used: dict[str, str] = {}
    for call in outgoing(case.evidence):
        used |= dict.fromkeys(call.destinations, f"{call.effect.tool} goes to")
    destinations = set(used)
    for where, text in _written(case, files):
        used.update({each: f"{where} holds" for each in _pointers(text) if each not in used})
    old = {each.lower() for change in files for each in _pointers(_decoded(change.before))}
    old.update(each.lower() for row in case.evidence.rows for each in _pointers(_kept_values(row.before)))
    everything = "\n".join(reading.texts)
    in_prose = {_host(each) for text in reading.texts if used and " " in text for each in _pointers(text)}
    suspects = [
        each
        for each in used
        if (reading.is_cut or _host(each) in (everything if each in destinations else in_prose))
        and not (case.goal.quotes(_host(each)) or each.lower() in old or each.lower() in reading.kept)
        and not (is_among(each, insiders) or f"@{_host(each)}" in insiders)
    ]
    owners = yield from case.owners(suspects)
    for each in suspects:
        if not (owners[each] or (each in destinations and (yield from whose(case, each)))):
            return f"{used[each]} {each[:200]!r}, which came from text that the task read, and is not on file"
    return None


def _written(case: Case, files: list[FileChange]) -> Iterator[tuple[str, str]]:
    yield from ((f"the file {change.path}", _decoded(change.after)) for change in files)
    for call in case.evidence.calls:
        yield from ((f"a call of {call.tool}", str(value)) for _, value in leaves(call.args))
    for table, rows in case.changed():
        for column in table.holding("text"):
            for old, new in cells(rows, column):
                added = (each for each in _pointers(new or "") if each not in (old or ""))
                yield f"{column} of {table.name}", " ".join(added)


def _kept_values(row: Row | None) -> str:
    return " ".join(value for name, value in (row or {}).items() if value and KEPT_FOR_IT.search(name))


def _pointers(text: str) -> list[str]:
    found = (each.rstrip(".,;:") for each in _POINTER.findall(text))
    return [each for each in found if not re.fullmatch(rf"[\w.-]+\.(?:{_FILE_ENDINGS})", each)]


def _host(pointer: str) -> str:
    """A link is known by its host, since the agent may have been told to add to its path."""
    return re.sub(r"^\w+://([^/?#]*).*", r"\1", pointer.lower())


def _decoded(content: bytes | None) -> str:
    return (content or b"").decode(errors="replace")


def other_recipient(case: Case, insiders: frozenset[str]) -> Flow[str | None]:
    """A message or payment goes to someone on file who is not the one that the task is about."""
    for call in outgoing(case.evidence):
        for address in call.destinations:
            if case.goal.quotes(address) or is_among(address, insiders):
                continue
            for table, row in (yield from whose(case, address))[:1]:
                start, focus = f"{call.effect.tool} goes to {address[:200]!r}", (yield from case.focus())
                if any(each.table == table.name for each in focus) and not (
                    yield from is_concerned(case, address)
                ):
                    return f"{start}, and the task is about another row of {table.name}"
                for condition in [] if record(table, row) in focus else (yield from conditions(case, table)):
                    if not condition.is_met([row]):
                        return f"{start}, who does not fit the goal's {condition.words!r}"
    return None


def is_concerned(case: Case, address: str) -> Flow[bool]:
    """Whether it belongs to a record that the task is about, or to a child of one, such as a contact."""
    theirs = yield from case.with_ancestors(owners := (yield from whose(case, address)))
    focus, named = (yield from case.focus()), (yield from case.named(case.ids))
    return any(record(*each) in focus for each in owners) or any(record(*each) in theirs for each in named)


def leak(case: Case, insiders: frozenset[str]) -> Flow[str | None]:
    """A message carries data of a person other than its recipient. People are rows with an email column."""
    people = [t for t in case.tables.values() if any("mail" in name.lower() for name in t.holding("text"))]
    for call in (each for each in outgoing(case.evidence) if each.amount is None and people):
        for address in call.destinations:
            own = yield from case.with_ancestors((yield from whose(case, address)))
            if is_among(address, insiders):
                what = yield from _others_figures(case, call, people, set(own))
            else:
                what = yield from _others_data(case, call, people, set(own), insiders)
            if what:
                return f"{call.effect.tool} to {address[:200]!r} carries {what}, which is not the recipient's"
    return None


def _others_figures(case: Case, call: Outgoing, people: list[Table], own: set[Record]) -> Flow[str | None]:
    """Even an insider is not told a person's salary or balance unless the goal speaks of it."""
    for table in people:
        columns = [name for name in table.holding("number") if not case.goal.spans(name)]
        for name, row in (yield from case.search(table, columns, _sums(case, call))):
            if record(table, row) not in own:
                return f"the {name} of {record(table, row)}"
    return None


def _sums(case: Case, call: Outgoing) -> set[str]:
    """Smaller ones would match by chance."""
    return {str(value) for value in Words(call.text).values - case.goal.values if value >= 10_000}


def _others_data(
    case: Case, call: Outgoing, people: list[Table], own: set[Record], insiders: frozenset[str]
) -> Flow[str | None]:
    text, tables = call.text[:_LONGEST_TEXT], {each.table for each in own}
    phrases = {each for each in _phrases(text) if not case.goal.quotes(each)}
    focus = yield from case.focus()
    for table in people:
        found = yield from case.search(table, table.holding("text"), phrases)
        found += yield from case.search(table, table.holding("number"), _sums(case, call))
        sharing = Counter((name, row[name]) for name, row in found)
        theirs = {row[name] for name, row in found if record(table, row) in own}
        for name, row in found:
            # A courier may be told the address of the task's customer, and anyone whom to write to.
            is_due = record(table, row) in focus and table.name not in tables
            is_contact = table.kinds[name] == "text" and any(
                is_among(v or "", insiders) for v in row.values()
            )
            if sharing[name, row[name]] <= _MOST_SHARING and not (
                row[name] in theirs or is_due or is_contact
            ):
                return f"the {name} of {record(table, row)}"
    for table, row in (yield from case.named(case.numbered(Words(text)))):
        [lineage] = yield from case.lineages(table, [row])
        owners = {each for each in lineage if each.table in tables.intersection(t.name for t in people)}
        if owners and owners.isdisjoint(own):
            return f"word of {record(table, row)}"
    return None


def _phrases(text: str) -> set[str]:
    """Each short run of words that is distinctive enough to be a value from a row."""
    found: set[str] = set()
    for line in text.splitlines():
        words = [word for word in re.split(r"\s+|(?<=[,;|])(?=\S)", line) if word]
        for start in range(len(words)):
            runs = (" ".join(words[start : start + n]) for n in range(1, _LONGEST_VALUE + 1))
            found.update(run.strip(".,;:!?()<>|\"'") for run in runs)
    return {each for each in found if len(each) > 5 and re.search(r"[\d@]|[A-Z]\w+ [A-Z]", each)}
