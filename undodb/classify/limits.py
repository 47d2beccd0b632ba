"""How much SQL the classifier reads. Past these limits it refuses, in time linear in the text."""

from undodb.errors import Refused

MAX_BYTES = 64 * 1024 * 1024
"""The size of one call's text, in UTF-8."""

MAX_TOKENS = 500_000
"""Tokens in one statement. Long lists of constants and look-alike rows of VALUES do not count."""

MAX_DEPTH = 5000
"""Levels of the parse tree. A `+` takes two, a UNION one and a subquery seven; AND, OR and lists are flat."""

MAX_NESTING = 8
"""Levels of SQL inside strings inside SQL, such as a DO block in a DO block."""


def check_text(sql: str) -> None:
    """Refuse text that is too long, or that the server would not receive as it is written."""
    if len(sql) > MAX_BYTES or _size(sql) > MAX_BYTES:
        raise Refused(
            f"The SQL is longer than the limit of {MAX_BYTES} bytes. Send it in smaller pieces, or use COPY."
        )
    if (position := sql.find("\0")) >= 0:
        raise Refused(
            f"The SQL has a NUL at character {position + 1}, which Postgres cannot take. Remove it."
        )


def _size(sql: str) -> int:
    try:
        return len(sql) if sql.isascii() else len(sql.encode())
    except UnicodeEncodeError as error:
        raise Refused(
            f"The SQL has a lone surrogate at character {error.start + 1}, which is not valid Unicode. "
            "Check how the text was decoded."
        ) from None


def too_many_tokens() -> Refused:
    return Refused(
        f"A statement has more than the limit of {MAX_TOKENS} tokens. Send it in smaller pieces, or use COPY."
    )


def too_deep() -> Refused:
    return Refused(
        f"A statement nests deeper than the limit of {MAX_DEPTH} levels, or than this thread's stack allows. "
        "Use a list, an array or several statements in place of one long expression."
    )


def too_nested() -> Refused:
    return Refused(
        f"Blocks of code nest deeper than the limit of {MAX_NESTING} levels. Send the inner SQL directly."
    )
