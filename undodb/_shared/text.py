"""Words for people, whatever shows them."""

import unicodedata
from collections.abc import Sequence
from itertools import takewhile

LONGEST_MESSAGE = 1000

_INVISIBLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelled with these.


def visible(text: str) -> str:
    """The text with control, bidi and other invisible characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _INVISIBLE and char not in _JOINERS else char
        for char in text
    )


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


def sentence(text: str) -> str:
    text = shortened(text.strip(), LONGEST_MESSAGE)
    return text if text.endswith((".", "?", "!")) else f"{text}."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def who(actor: str, db_user: str) -> str:
    """The declared name beside the login role, which alone is trusted."""
    return actor if actor == db_user else f"{actor} (role {db_user})"


def common_length(one: str, other: str) -> int:
    """For how many characters they start alike."""
    return sum(1 for _ in takewhile(bool, map(str.__eq__, one, other)))


def where_they_differ(before: str, after: str, length: int) -> tuple[str, str]:
    """Shorten two long values without cutting away the change itself."""
    same = common_length(before, after)
    if max(len(before), len(after)) > length and (start := same - 20) > 0:
        before, after = f"...{before[start:]}", f"...{after[start:]}"
    return shortened(before, length), shortened(after, length)


def percentage(share: float | None) -> str:
    if not share:
        return ""
    # Rounding must not turn a few rows into none, or most of them into all.
    return "<1%" if share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def extent(rows: int, changes: Sequence[str]) -> str:
    if not changes:
        return counted(rows, "row")
    return f"the schema and {counted(rows, 'row')}" if rows else "the schema"


def gravest(changes: Sequence[str]) -> str:
    """A migration's first statement says little of it, so name what it dropped."""
    first = min(changes, key=lambda change: not change.startswith(("drops table ", "drops column ")))
    return f"{first}, and {counted(len(changes) - 1, 'more change')}" if changes[1:] else first
