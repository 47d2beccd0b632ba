"""Makes very long text cheap to parse. A parse tree takes some hundred times the memory of its text."""

import re
from collections.abc import Iterator

from undodb.classify.functions import QUERY_ARGUMENTS
from undodb.classify.lexer import LETTER, NUMBER, SPACE, STRING, WORD_PART, many, next_token
from undodb.classify.limits import MAX_TOKENS, too_many_tokens

PIECE_LENGTH = 64 * 1024

_GAP = f"{SPACE}*+"
_VALUE = rf"(?:{STRING}|(?>{NUMBER}|\$[0-9]++)(?!{WORD_PART}))"
_CONSTANT = rf"{_GAP}(?:-?{_VALUE}|(?ai:null|true|false|default)){_GAP}"

# The first constants of a list stay, since a function's arguments may matter.
_LIST = re.compile(rf"(?:{_CONSTANT},){{8}}({many(_CONSTANT + ',')})")
_CONSTANT_ROWS = re.compile(many(rf"{_GAP}\({many(_CONSTANT + ',')}{_CONSTANT}\){_GAP},"))

# Whatever could hide a quote or a bracket (comments, dollar quotes, unusual names) fails to match, and stays.
_ROW_PART = (
    rf'{SPACE}++|{_VALUE}|{LETTER}{WORD_PART}*+|"[A-Za-z_][A-Za-z0-9_]*+"'
    r"|[,:\[\]+*|=<>]|\.(?![0-9])|-(?!-)|/(?!\*)"
)
_LITERAL = re.compile(rf"(?<!{WORD_PART}){_VALUE}|(?='){STRING}")
# The functions whose verdict depends on the constants that they are given.
_JUDGED_BY_CONSTANTS = re.compile("|".join(("set_config", *QUERY_ARGUMENTS)), re.IGNORECASE)


def _parenthesized(levels: int) -> str:
    return r"\(" + many(_ROW_PART + (f"|{_parenthesized(levels - 1)}" if levels > 1 else "")) + r"\)"


_ROW = re.compile(f"{_GAP}{_parenthesized(4)}{_GAP},")


def pieces(sql: str) -> Iterator[str]:
    """Cut the text between statements, and blank out the list items that could tell nothing new.

    The pieces add up to the length of the text, so that positions in them are positions in it.
    """
    if len(sql) <= PIECE_LENGTH:
        yield sql
        return
    kept: list[str] = []
    start = copied = position = depth = count = 0
    rows_depth: int | None = None
    shapes: set[str] = set()
    atomic = False
    previous = ("", "")
    while token := next_token(sql, position):
        position, text = token.end, token.text
        count += 1
        if count > MAX_TOKENS:
            raise too_many_tokens()
        if text == ",":
            blank, end = (
                _repeated_rows(sql, position, shapes) if depth == rows_depth else _list(sql, position)
            )
            if end > blank:
                kept += sql[copied:blank], " " * (end - blank)
                copied = position = end
        elif text == "(":
            depth += 1
        elif text == ")":
            if depth == rows_depth:
                rows_depth = None
            depth -= 1
        elif text == "values" and rows_depth is None:
            rows_depth, shapes = depth, set()
        elif text == "atomic" and previous[1] == "begin":
            atomic = True
        elif text == ";":
            rows_depth = None
            atomic = atomic and previous not in ((";", "end"), ("atomic", "end"))
            if depth == 0 and not atomic:
                count = 0
                if position - start > PIECE_LENGTH:
                    yield "".join([*kept, sql[copied:position]])
                    kept, start, copied = [], position, position
        previous = (previous[1], text)
    yield "".join([*kept, sql[copied:]])


def _list(sql: str, position: int) -> tuple[int, int]:
    match = _LIST.match(sql, position)
    return match.span(1) if match else (position, position)


def _repeated_rows(sql: str, start: int, shapes: set[str]) -> tuple[int, int]:
    """The run of rows at `start` that hold only constants, or differ from an earlier row only in those."""
    end = start
    while True:
        if constants := _CONSTANT_ROWS.match(sql, end):
            end = constants.end()
        if not (row := _ROW.match(sql, end)):
            return start, end
        shape = _LITERAL.sub("\0", row[0])
        if shape not in shapes:
            if not _JUDGED_BY_CONSTANTS.search(shape):
                shapes.add(shape)
            return start, end
        end = row.end()
