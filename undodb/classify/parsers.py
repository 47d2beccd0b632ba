"""The only module that imports a parser: pglast, the server's own grammar, and sqlglot for its notes."""

import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from pglast import parser as pglast

from undodb.classify.bulk import pieces
from undodb.classify.grammar import disguise
from undodb.classify.limits import too_deep
from undodb.classify.tree import Node, decode, unwrap
from undodb.errors import Error, Unreadable

_OUT_OF_STACK = ("stack depth limit exceeded", "memory exhausted")
_BLOCK_OPENER = re.compile(r"\b(?:begin|if|loop|case)\b", re.IGNORECASE)
_MAX_BLOCK_OPENERS = 100
_MAX_CAUSE_LENGTH = 160
_MAX_SQLGLOT_LENGTH = 4000
_MAX_SQLGLOT_PARENTHESES = 40


class Parsed(NamedTuple):
    tag: str
    node: Node
    start: int
    end: int


def parse(sql: str, server_version: int) -> Iterator[Parsed]:
    """Each statement, with its place in the text in characters."""
    offset = 0
    for plain in pieces(sql):
        piece, real_names = disguise(plain, server_version)
        try:
            # `parse_sql` builds its objects recursively, and crashes on a deep tree.
            document = pglast.parse_sql_json(piece)
        except pglast.ParseError as error:
            raise _explain(error, sql, offset, real_names) from None
        except UnicodeError:
            raise Unreadable("The SQL is not valid: an escape in it does not spell valid UTF-8.") from None
        encoded = piece.encode()
        byte, end = 0, offset
        for raw in decode(document.translate(real_names) if real_names else document).get("stmts", ()):
            first = raw.get("stmt_location", 0)
            start = end + len(encoded[byte:first].decode())
            byte = first + raw["stmt_len"] if "stmt_len" in raw else len(encoded)
            end = start + len(encoded[first:byte].decode())
            yield Parsed(*unwrap(raw["stmt"]), start, end)
        offset += len(piece)


def _explain(error: Exception, sql: str, offset: int, real_names: dict[int, str]) -> Error:
    cause, index = str(error.args[0]).translate(real_names), (*error.args, None)[1]
    if cause.startswith(_OUT_OF_STACK):
        return too_deep()
    if index is None and not cause.endswith("at end of input"):
        return Unreadable(f"The SQL is not valid: {_brief(cause)}.")
    position = len(sql) if index is None else offset + index
    line, column = sql.count("\n", 0, position) + 1, position - sql.rfind("\n", 0, position)
    return Unreadable(f"The SQL is not valid at line {line}, column {column}: {_brief(cause)}.")


def _brief(cause: str) -> str:
    # An unclosed quote makes the parser cite the whole rest of the text.
    # Only ASCII space is collapsed, since a pasted no-break space may be the very cause.
    start = re.sub(r"\s+", " ", cause[:_MAX_CAUSE_LENGTH], flags=re.ASCII).strip(" ")
    return start + ("..." if len(cause) > _MAX_CAUSE_LENGTH else "")


def check_block(body: str) -> None:
    """Raise if PL/pgSQL's grammar finds a syntax error. Its other complaints come from having no catalog."""
    # This parser does not watch its stack.
    if len(_BLOCK_OPENER.findall(body)) > _MAX_BLOCK_OPENERS:
        return
    try:
        pglast.parse_plpgsql_json("DO '" + body.replace("'", "''") + "'")
    except pglast.ParseError as error:
        if (cause := error.args[0]).startswith(("syntax error", "unterminated", "missing", "unexpected end")):
            raise Unreadable(f"The body of the DO block is not valid: {_brief(cause)}.") from None
    except UnicodeError:
        return


_consulting = ContextVar("consulting_sqlglot", default=False)
# A filter rather than a level, so that the application's own use of sqlglot still logs.
logging.getLogger("sqlglot").addFilter(lambda _: not _consulting.get())


def predicate_notes(sql: str) -> tuple[str, ...]:
    """The predicates that sqlglot finds missing or always true. Nothing, where it cannot read the text."""
    if len(sql) > _MAX_SQLGLOT_LENGTH or sql.count("(") > _MAX_SQLGLOT_PARENTHESES:
        return ()
    consulting = _consulting.set(True)
    try:
        return tuple(dict.fromkeys(_predicate_notes(sql)))
    except Exception:  # Its findings only add words, so no failure of it may stop a statement.
        return ()
    finally:
        _consulting.reset(consulting)


def _predicate_notes(sql: str) -> Iterator[str]:
    # Importing sqlglot takes longer than most scripts run.
    from sqlglot import exp, parse_one
    from sqlglot.optimizer.simplify import simplify

    def tautology(node: Any) -> Any:
        same = isinstance(node, exp.EQ) and isinstance(node.left, exp.Column) and node.left == node.right
        return exp.true() if same else node

    def always_true(predicate: Any) -> bool:
        return bool(simplify(predicate.transform(tautology), dialect="postgres") == exp.true())

    for write in parse_one(sql, dialect="postgres").find_all(exp.Update, exp.Delete, exp.Merge):
        verb = write.key.upper()
        if isinstance(write, exp.Merge):
            if always_true(write.args["on"]):
                yield "the ON condition of the MERGE is always true, so it matches every row"
        elif isinstance(write.parent, exp.When):
            continue
        elif (where := write.args.get("where")) is None:
            yield f"the {verb} has no WHERE clause, so it reaches every row"
        elif always_true(where.this):
            yield f"the WHERE clause of the {verb} is always true, so it reaches every row"
