"""Postgres's lexical rules, for the jobs that come before parsing or that must work without it.

pglast's scanner builds every token at once and rejects broken text. This one streams, and never fails.
"""

import re
from collections.abc import Iterator
from string import ascii_letters, digits
from typing import NamedTuple

REDACTED_LENGTH = 2000


def many(pattern: str) -> str:
    """`pattern*` with no backtracking, so in constant memory."""
    # Before Python 3.11.5 a possessive group keeps part of a failed round, unless a last branch fails.
    return rf"(?:{pattern}|(?!))*+"


SPACE = r"[ \t\n\r\f\v]"


def _beyond_ascii_or(members: str) -> str:
    """A class of these characters and all beyond ASCII. Written as a range, it would be slow to compile."""
    return "[^" + re.escape("".join(chr(code) for code in range(128) if chr(code) not in members)) + "]"


LETTER = _beyond_ascii_or(ascii_letters + "_")
WORD_PART = _beyond_ascii_or(ascii_letters + digits + "_$")
_TAG_PART = _beyond_ascii_or(ascii_letters + digits + "_")
NUMBER = r"(?:[0-9][0-9_]*+(?:\.(?!\.)[0-9_]*+)?|\.[0-9][0-9_]*+)(?:[eE][-+]?[0-9][0-9_]*+)?"

# Two strings with a newline between them are one, and the second inherits the backslash rules of the first.
_LINE_COMMENT = r"--[^\n\r]*+"
_CONTINUATION = "'" + many(rf"[ \t\f\v]|{_LINE_COMMENT}") + r"[\n\r]" + many(f"{SPACE}|{_LINE_COMMENT}") + "'"
_ESCAPE_STRING = "[eE]'" + many(rf"[^'\\]++|\\[\s\S]|''|{_CONTINUATION}")
_PLAIN_STRING = "(?:[bBxXnN]|[uU]&)?'" + many("[^']++|''")
_QUOTED_NAME = '(?:[uU]&)?"' + many('[^"]++|""')
STRING = f"(?:{_ESCAPE_STRING}'|{_PLAIN_STRING}')"

_TOKEN = re.compile(
    rf"""{SPACE}*+(?:
        (?P<string>{_ESCAPE_STRING}'?|{_PLAIN_STRING}'?)
      | (?P<quoted>{_QUOTED_NAME}"?)
      | (?P<word>{LETTER}{WORD_PART}*+)
      | (?P<number>0[xXoObB][0-9A-Fa-f_]++|{NUMBER})
      | (?P<parameter>\$[0-9]++)
      | (?P<dollar>\$(?:{LETTER}{_TAG_PART}*+)?\$)
      | (?P<comment>{_LINE_COMMENT}|/\*)
      | (?P<mark>::|:=|\.\.|<<|>>|[\s\S])
    )""",
    re.VERBOSE,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_FOLD = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


class Token(NamedTuple):
    kind: str
    """One of string, quoted, word, number, parameter and mark."""
    text: str
    """As written, except that a word is folded to lower case."""
    start: int
    end: int

    @property
    def name(self) -> str | None:
        """The identifier that it spells, if any."""
        if self.kind == "quoted":
            return self.text[1:-1].replace('""', '"')
        return self.text if self.kind == "word" else None


def next_token(sql: str, position: int) -> Token | None:
    """The first token at or after `position`. Comments are skipped; an unclosed quote runs to the end."""
    while match := _TOKEN.match(sql, position):
        kind = match.lastgroup or ""
        text, (start, position) = match[kind], match.span(kind)
        if kind == "word":
            return Token(kind, text.lower() if text.isascii() else text.translate(_FOLD), start, position)
        if kind == "dollar":
            close = sql.find(text, position)
            end = len(sql) if close < 0 else close + len(text)
            return Token("string", sql[start:end], start, end)
        if kind != "comment":
            return Token(kind, text, start, position)
        if text == "/*":
            position = _comment_end(sql, position)
    return None


def _comment_end(sql: str, position: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, position):
        depth += 1 if edge[0] == "/*" else -1
        if depth == 0:
            return edge.end()
    return len(sql)


def tokens(sql: str) -> Iterator[Token]:
    position = 0
    while token := next_token(sql, position):
        yield token
        position = token.end


def redact(sql: str) -> str:
    """The start of the text, without its comments and with `?` for each literal."""
    redacted = ""
    previous = Token("mark", "", 0, 0)
    for token in tokens(sql):
        if gap := sql[previous.end : token.start]:
            redacted += gap if gap.isspace() else " "
        boolean = token.text in ("true", "false") and previous.text not in ("is", "not")
        redacted += "?" if boolean or token.kind in ("string", "number") else sql[token.start : token.end]
        redacted = redacted.lstrip()
        if len(redacted) > REDACTED_LENGTH:
            return redacted[: REDACTED_LENGTH - 3] + "..."
        previous = token
    return redacted
