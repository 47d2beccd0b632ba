"""Divides a script into its body, which is judged as one action, and what stands around it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from undodb.classify import Facts, Kind, Script, Statement, read_definition
from undodb.errors import Refused

ENDS_TRANSACTION = frozenset({"COMMIT", "ROLLBACK", "PREPARE TRANSACTION"})

_NEEDS_NO_JUDGING = (Kind.CONTROL, Kind.SESSION, Kind.MAINTENANCE)
_WRITES = (Kind.WRITE, Kind.SCHEMA, Kind.SERVER)
# Inside a body, these would clear the settings by which undodb follows it.
_RESETS = ("RESET ALL", "DISCARD ALL")
# A rollback does not take these back, so a second run would not be like the first.
_UNREPEATABLE = frozenset({"PREPARE", "DEALLOCATE", "DEALLOCATE ALL", "FETCH", "MOVE", "CLOSE"})
_SESSION_LOCK = re.compile(r"pg_(try_)?advisory_(un)?lock(_shared|_all)?")


@dataclass(frozen=True, slots=True)
class Shape:
    """The statements before `start` lead up to the first body, and those from `end` follow it."""

    script: Script
    start: int
    end: int
    rest: int
    """Where the part with the next body begins."""
    body: tuple[Statement, ...]
    facts: Facts
    """The body's."""
    is_write: bool
    changes_schema: bool
    is_repeatable: bool
    declares_cursor: bool
    copies_with_client: bool
    controls: tuple[str, ...]
    """The script's commands that begin, end or divide a transaction."""
    key: object
    """Equal for calls that get the same assessment, whatever their literals."""
    encoding: str

    @classmethod
    def of(cls, script: Script, encoding: str) -> Self:
        if script.facts.refusals:
            raise Refused(script.facts.refusals[0])
        start, end, rest = _bounds(script.statements)
        body = script.statements[start:end]
        is_whole = len(body) == len(script.statements)
        facts = script.facts if is_whole else Facts.merge(each.facts for each in body)
        if facts.prepared:
            prepared = (each.text for each in body if each.command == "PREPARE")
            facts = Facts.merge([facts, *(read_definition(text, script.server_version) for text in prepared)])
        judged_by = (
            (each.kind, each.command, each.facts, each.destructive, each.filter_columns) for each in body
        )
        return cls(
            script,
            start,
            end,
            rest,
            body,
            facts,
            # What an EXECUTE does is found in the statement that it names.
            is_write=any(each.kind in _WRITES and each.command != "EXECUTE" for each in body),
            changes_schema=any(each.ddl for each in body),
            is_repeatable=not any(each.command in _UNREPEATABLE for each in body)
            and not any(_SESSION_LOCK.fullmatch(function.name) for function in facts.functions),
            declares_cursor=any(each.kind is Kind.CURSOR for each in body),
            copies_with_client=any(
                each.command.startswith("COPY") and not each.facts.escapes for each in body
            ),
            controls=tuple(each.command for each in script.statements if each.kind is Kind.CONTROL),
            key=frozenset([encoding, *judged_by]),
            encoding=encoding,
        )

    @property
    def has_more(self) -> bool:
        return self.rest < len(self.script.statements)

    def picking(self, positions: Sequence[int]) -> Self:
        """The shape of the script that these statements make."""
        statements = tuple(self.script.statements[position] for position in positions)
        facts = Facts.merge(dict.fromkeys(each.facts for each in statements))
        text = ";\n".join(each.text for each in statements)
        return self.of(replace(self.script, statements=statements, facts=facts, text=text), self.encoding)

    def order_as_one_transaction(self) -> list[int]:
        """Positions, with the inner commits moved to the end. Empty if the result would differ."""
        statements = self.script.statements
        later = [n for n in range(self.end, len(statements)) if _is_boundary(statements[n])]
        commands = [statements[n].command for n in later]
        if not {*commands} <= {"BEGIN", "COMMIT"} or commands[-1] != "COMMIT":
            return []
        return sorted(range(len(statements)), key=set(later).__contains__)


def _is_boundary(statement: Statement) -> bool:
    return statement.kind is Kind.CONTROL or statement.command in _RESETS


def _bounds(statements: Sequence[Statement]) -> tuple[int, int, int]:
    count = len(statements)
    judged = [
        n for n, each in enumerate(statements) if each.kind not in _NEEDS_NO_JUDGING or each.facts.escapes
    ]
    # A NOTIFY needs no judging, but only a body can use up an idempotency key.
    judged = judged or [n for n, each in enumerate(statements) if each.command == "NOTIFY"][-1:]
    if not judged:
        return count, count, count
    boundaries = [n for n, each in enumerate(statements) if _is_boundary(each)]
    start = judged[0] if boundaries and boundaries[0] < judged[0] else 0
    end = next((n for n in boundaries if n > judged[0]), count)
    if (following := next((n for n in judged if n > end), None)) is None:
        return start, end, count
    commits = [n for n in range(end, following) if statements[n].command in ENDS_TRANSACTION]
    return start, end, max(commits, default=end) + 1
