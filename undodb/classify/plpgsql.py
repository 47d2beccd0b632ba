"""Takes a PL/pgSQL body apart into the SQL that it runs.

pglast's PL/pgSQL parser has no catalog: it rejects bodies that use the application's types, and drops the
types of variables. It also overflows the stack on deep blocks. Only the thin layer of control words is read
here. Everything between them goes to the real SQL grammar, so a misreading ends in an error, not in a gap.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from undodb.classify.bulk import pieces
from undodb.classify.lexer import Token, tokens
from undodb.classify.limits import MAX_TOKENS, too_many_tokens
from undodb.errors import Unreadable

_END = Token("mark", "", 0, 0)
_NESTING = {"(": 1, "[": 1, ")": -1, "]": -1}
_LEVELS = ("debug", "log", "info", "notice", "warning", "exception")
_DIRECTIONS = ("next", "prior", "first", "last", "absolute", "relative", "all", "forward", "backward")
_QUERY_STARTS = frozenset(
    {"select", "with", "values", "table", "insert", "update", "delete", "merge", "explain", "show", "fetch"}
)


class Fragment(NamedTuple):
    role: Literal["static", "executed"]
    """An executed fragment selects a string, which is then run."""
    sql: str


def fragments(body: str) -> list[Fragment]:
    """Each statement and expression of the body, as SQL. Raises `Unreadable` if it is not understood."""
    return list(_Reader(body).body())


class _Reader:
    def __init__(self, body: str) -> None:
        self.text = "".join(pieces(body))
        self.tokens = list(islice(tokens(self.text), MAX_TOKENS + 1))
        if len(self.tokens) > MAX_TOKENS:
            raise too_many_tokens()
        self.position = 0

    def peek(self, ahead: int = 0) -> Token:
        position = self.position + ahead
        return self.tokens[position] if position < len(self.tokens) else _END

    def take(self) -> str:
        self.position += 1
        return self.peek(-1).text

    def accept(self, *words: str) -> bool:
        if found := self.peek().text in words:
            self.position += 1
        return found

    def expect(self, *words: str) -> None:
        if not self.accept(*words):
            raise Unreadable(f"The block is not valid: {words[0]} is missing.")

    def until(self, *stops: str) -> str:
        """The text up to the first of `stops` outside brackets. A semicolon always stops it."""
        first, depth = self.position, 0
        while (token := self.peek()) is not _END:
            if depth == 0 and (token.text == ";" or token.text in stops):
                break
            depth += _NESTING.get(token.text, 0)
            self.position += 1
        return self.text[self.tokens[first].start : self.peek(-1).end] if self.position > first else ""

    def expression(self, *stops: str) -> Iterator[Fragment]:
        if text := self.until(*stops):
            yield Fragment("static", f"SELECT {text}")

    def body(self) -> Iterator[Fragment]:
        while self.accept("#"):  # A compiler option, such as `#variable_conflict use_column`.
            self.position += 2
        declaring = False
        while self.peek() is not _END:
            if self.accept("<<"):
                self.take()
                self.expect(">>")
            elif self.accept("declare", "begin"):
                declaring = self.peek(-1).text == "declare"
            elif declaring:
                yield from self.declaration()
                self.expect(";")
            elif self.peek(1).text in (":=", "=", "[", ".") and self.peek().text != "execute":
                yield from self.expression(":=")
                if self.accept(":="):
                    yield from self.expression()
                self.expect(";")
            else:
                yield from self.control()

    def declaration(self) -> Iterator[Fragment]:
        self.take()
        if self.accept("alias"):
            self.expect("for")
            self.variable()
        elif self.peek().text in ("no", "scroll", "cursor"):
            self.accept("no")
            self.accept("scroll")
            self.expect("cursor")
            if self.accept("("):
                while self.peek(-1).text != ")":
                    self.take()
                    yield from self.data_type(",", ")")
                    self.expect(",", ")")
            self.expect("for", "is")
            yield Fragment("static", self.until())
        else:
            self.accept("constant")
            yield from self.data_type("not", ":=", "=", "default")
            if self.accept("not"):
                self.expect("null")
            if self.accept(":=", "=", "default"):
                yield from self.expression()

    def data_type(self, *stops: str) -> Iterator[Fragment]:
        name = self.until("%", *stops)
        if self.accept("%"):
            if self.take() == "type":
                # A column's type is out of sight, so its table stands for it.
                name = name.rpartition(".")[0]
            self.until(*stops)
        if name:
            yield Fragment("static", f"SELECT NULL::{name}")

    def variable(self) -> None:
        self.take()
        while self.accept("."):
            self.take()

    def targets(self) -> None:
        self.accept("strict")
        self.variable()
        while self.accept(","):
            self.variable()

    def control(self) -> Iterator[Fragment]:
        """The words that open, divide and close a block, or else one simple statement."""
        if self.accept("else", "loop", "exception"):
            return
        if self.accept("if", "elsif", "elseif", "when"):
            # An exception's condition reads as an expression too, even `SQLSTATE '22012'`.
            yield from self.expression("then")
            self.expect("then")
        elif self.accept("case"):
            yield from self.expression("when")
        elif self.accept("while"):
            yield from self.expression("loop")
        elif self.accept("for", "foreach"):
            yield from self.loop_source()
        elif self.accept("end"):
            self.accept("if", "loop", "case")
            if self.peek().name is not None:
                self.take()
            self.expect(";", _END.text)
        else:
            yield from self.statement()
            self.expect(";")

    def loop_source(self) -> Iterator[Fragment]:
        self.targets()
        if self.accept("slice"):
            self.take()
        self.expect("in")
        if self.accept("array"):
            yield from self.expression("loop")
            return
        self.accept("reverse")
        first = self.position
        self.until("..", "loop")
        counted = self.peek().text == ".."
        self.position = first
        if counted:
            yield from self.expression("..")
            self.expect("..")
            yield from self.expression("by", "loop")
            if self.accept("by"):
                yield from self.expression("loop")
        else:
            yield from self.query("loop")

    def query(self, *stops: str) -> Iterator[Fragment]:
        """A query, an EXECUTE, or a cursor with its arguments."""
        word = self.peek().text
        if self.accept("execute"):
            yield Fragment("executed", "SELECT " + self.until("into", "using", *stops))
            while self.accept("into", "using"):
                if self.peek(-1).text == "into":
                    self.targets()
                else:
                    yield from self.expression("into", *stops)
        elif word in _QUERY_STARTS or word == "(":
            yield Fragment("static", self.until(*stops))
        else:
            yield from self.expression(*stops)

    def statement(self) -> Iterator[Fragment]:
        if self.peek().text == "execute":
            yield from self.query()
        elif self.accept("return"):
            if self.accept("query"):
                yield from self.query()
            else:
                self.accept("next")
                yield from self.expression()
        elif self.accept("perform", "assert"):
            yield from self.expression()
        elif self.accept("exit", "continue"):
            if self.peek().text not in ("when", ";"):
                self.take()
            if self.accept("when"):
                yield from self.expression()
        elif self.accept("raise"):
            self.accept(*_LEVELS)
            yield from self.expression("using")
            while self.accept("using", ","):
                self.take()
                self.expect("=", ":=")
                yield from self.expression(",")
        elif self.accept("open"):
            self.variable()
            self.accept("no")
            self.accept("scroll")
            if self.accept("for"):
                yield from self.query()
            elif arguments := self.until():
                # Only a call's syntax takes `name := value`.
                yield Fragment("static", f"SELECT cursor{arguments}")
        elif self.accept("fetch", "move"):
            self.accept(*_DIRECTIONS)
            self.accept("all")
            yield from self.expression("from", "in", "into")
            if self.accept("from", "in"):
                self.variable()
            if self.accept("into"):
                self.targets()
        elif self.accept("get", "null", "close"):  # These take variables, never expressions.
            self.until()
        else:
            yield Fragment("static", self.plain_sql())

    def plain_sql(self) -> str:
        """A statement of SQL, without the INTO clause that names variables."""
        first = self.position
        text, last = self.until(), self.position
        for index in range(first + 1, last):
            is_into = self.tokens[index].text == "into" and self.tokens[first].text != "import"
            if is_into and self.tokens[index - 1].text not in ("insert", "merge"):
                self.position = index + 1
                self.targets()
                start, resume = self.tokens[first].start, self.peek(-1).end
                self.position = last
                return f"{text[: self.tokens[index].start - start]} {text[resume - start :]}"
        return text
