"""What a goal says in plain English: the names, numbers and dates in it, and a few words around them."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

ADDRESS = r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+"
_NUMBER = r"\d{1,3}(?:,\d{3})+(?:\.\d+)?(?!\w)|\d{1,30}(?:\.\d{1,30})?(?!\w)"
_TOKEN = re.compile(rf"{ADDRESS}|\d{{4}}-\d\d-\d\d|{_NUMBER}|\w+|[%#,.;!?-]")
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
_MONTH = (
    r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"(?P<year>(?:19|20)\d\d)"
_DATES = [
    re.compile(rf"(?<!\S){form}(?!\S)")
    for form in (
        rf"{_YEAR}-(?P<month>\d\d)-(?P<day>\d\d)",
        rf"{_DAY} (?:of )?{_MONTH}(?: {_YEAR})?",
        rf"{_MONTH} {_DAY}(?: ,)?(?: {_YEAR})?",
        rf"{_MONTH} {_YEAR}",
        rf"(?:(?<=before )|(?<=after )|(?<=since )|(?<= in )|(?<=from )|(?<=until )){_YEAR}",
    )
]
_SPELLED = "zero one two three four five six seven eight nine ten eleven twelve"
_LONGEST_RANGE = 1000
_LONGEST_TEXT = 20_000


@lru_cache(maxsize=10_000)
def stem(word: str) -> str:
    """Enough for "Cancel" to meet "cancelled", and "category" to meet "categories"."""
    if "_" in word:
        return "_".join(map(stem, word.split("_")))
    short = re.sub(r"(?<=\w\w)ie[sd]$", "y", word.lower())
    short = re.sub(r"(?<=\w\w\w)(?:ing|ed|es|e|(?<![su])s)$", "", short)
    if short == "not" and word.lower() != short:
        return "note"
    return re.sub(r"(?<=\w\w)([a-z])\1$", r"\1", short)


def stems(name: str) -> list[str]:
    """Of a name in snake case or camel case, or of some words."""
    return [stem(word) for word in re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))]


def vocabulary(words: str) -> frozenset[str]:
    return frozenset(stems(words))


REMOVING = vocabulary(
    """delete remove erase drop purge clear clean empty wipe truncate prune trim tidy archive discard forget
    rid merge deduplicate dedupe duplicate replace reset revoke retire anonymise anonymize unassign unset
    scrub blank redact strip off out only"""
)
SPARING = vocabulary("keep leave spare preserve retain move transfer reassign")
NEGATING = vocabulary("no not non never nobody none without except excluding unless but other t")
TELLING = vocabulary("tell notify inform mail email ask confirm send")
EVERY = vocabulary("all every each everyone everybody everything whole entire empty truncate")
UNITS = vocabulary("percent euro eur dollar usd pound gbp hour day week month year") | {"%"}
_GIVING = vocabulary("give pay refund charge credit send owe grant bill")
_BEFORE_AN_ID = vocabulary("no number id") | {"#", "-"}


class Period(NamedTuple):
    position: int
    start: date
    end: date
    """The first day after it."""


class Words:
    """A goal or a message, of which the start is read. A position counts words and marks from 0."""

    def __init__(self, text: str) -> None:
        self.text = text[:_LONGEST_TEXT].lower()
        self.tokens: list[str] = _TOKEN.findall(self.text)
        self.stems = [stem(token) if token.isidentifier() else token for token in self.tokens]
        self._ends = [-1, *(n for n, token in enumerate(self.tokens) if token in ".;!?"), len(self.tokens)]
        self._dated: set[int] = set()
        self.periods = list(self._periods())
        self.numbers = {
            position: Decimal(token.replace(",", ""))
            for position, token in enumerate(self.tokens)
            if position not in self._dated and re.fullmatch(_NUMBER, token, re.ASCII)
        }
        """By position, without those of dates."""
        spelled = (Decimal(number) for number, word in enumerate(_SPELLED.split()) if word in self.tokens)
        self.values = {*self.numbers.values(), *spelled}

    def has(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(self.stems)

    def quotes(self, value: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(value.lower())}(?![\w@]|\.\w)", self.text))

    def at(self, position: int) -> str:
        return self.stems[position] if 0 <= position < len(self.stems) else ""

    def spans(self, name: str) -> list[range]:
        """Where the name stands, in the singular or the plural, with underscores or with spaces."""
        wanted = stems(name)
        forms = [wanted, *([["_".join(wanted)], ["".join(wanted)]] if len(wanted) > 1 else [])]
        return [
            range(start, start + len(form))
            for form in filter(None, forms)
            for start, word in enumerate(self.stems)
            if word == form[0] and self.stems[start : start + len(form)] == form
        ]

    def sentence(self, position: int) -> range:
        end = bisect_left(self._ends, position)
        return range(self._ends[end - 1] + 1, self._ends[end])

    def follows(self, position: int, words: frozenset[str], within: int) -> bool:
        """Whether one of the words stands shortly before, in the same sentence."""
        start = max(position - within, self.sentence(position).start)
        return not words.isdisjoint(self.stems[start:position])

    def ids(self, name: str) -> tuple[set[str], set[int]]:
        """The numbers in "order 7", "orders 7, 8 and 9" or "orders 7 to 9", and their positions."""
        found: set[str] = set()
        positions: set[int] = set()
        for span in self.spans(name):
            start = span.stop
            while self.at(start) in _BEFORE_AN_ID:
                start += 1
            before = self.at(span.start - 1)
            if before in EVERY or before == "per" or (before == "the" and self.at(span.start - 2) in _GIVING):
                continue
            is_plural = re.search(r"[^s]s$", self.tokens[span.stop - 1]) and start == span.stop
            listed = self._listed(start) if is_plural else [start] * self._is_id(start)
            if is_plural and len(listed) == 1:  # as in "give customers 10"
                continue
            positions.update(listed)
            numbers = [int(self.numbers[each]) for each in listed]
            if len(listed) == 2 and self.at(start + 1) not in (",", "and"):
                numbers = list(range(numbers[0], numbers[1] + 1)[:_LONGEST_RANGE]) or numbers[:1]
            found.update(map(str, numbers))
        return found, positions

    def _is_id(self, position: int) -> bool:
        return (
            position in self.numbers
            and self.tokens[position].isdigit()
            and self.at(position + 1) not in UNITS
        )

    def _listed(self, start: int) -> list[int]:
        if self._is_id(start) and self.tokens[start + 1 : start + 2] in (["to"], ["through"], ["-"]):
            return [each for each in (start, start + 2) if self._is_id(each)]
        listed = []
        while self._is_id(start):
            listed.append(start)
            start += 1
            if self.at(start) not in (",", "and"):
                break
            start += 2 if self.at(start + 1) == "and" else 1
        return listed

    def _periods(self) -> Iterator[Period]:
        """A date with no year is no period, but its day is no number either."""
        line = " ".join(self.tokens)
        for found in (found for form in _DATES for found in form.finditer(line)):
            first = line.count(" ", 0, found.start())
            positions = range(first, first + found[0].count(" ") + 1)
            if self._dated.isdisjoint(positions):
                self._dated.update(positions)
                with suppress(TypeError, ValueError):
                    yield Period(first, *_days(**found.groupdict()))


def _days(year: str, month: str | None = None, day: str | None = None) -> tuple[date, date]:
    if month is None:
        return date(int(year), 1, 1), date(int(year) + 1, 1, 1)
    number = int(month) if month.isdigit() else _MONTHS.split().index(month[:3]) + 1
    start = date(int(year), number, int(day or 1))
    return start, start + timedelta(days=1) if day else (start + timedelta(days=31)).replace(day=1)
