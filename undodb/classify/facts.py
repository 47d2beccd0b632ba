"""What the classifier reports about SQL text. Names are as written: only a catalog can resolve them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from undodb.classify.grammar import NEWEST
from undodb.classify.lexer import redact


class Name(NamedTuple):
    """An object's name, as the parser folded it."""

    schema: str | None
    name: str

    def __str__(self) -> str:
        return self.name if self.schema is None else f"{self.schema}.{self.name}"


class Kind(Enum):
    """How a statement has to be run."""

    CONTROL = auto()
    """Transactions and savepoints."""
    SESSION = auto()
    """SET, SHOW, LISTEN, PREPARE, LOCK and the like, which change no data."""
    MAINTENANCE = auto()
    """VACUUM, ANALYZE, REINDEX, CHECKPOINT, and a CLUSTER that names no index."""
    READ = auto()
    """Queries, EXPLAIN, COPY TO STDOUT, FETCH and MOVE. The functions that they call may still write."""
    CURSOR = auto()
    """DECLARE."""
    WRITE = auto()
    """Whatever changes rows or runs a block of code, and the creation of temporary objects."""
    SCHEMA = auto()
    """DDL in this database."""
    SERVER = auto()
    """Whatever reaches beyond this database, and every kind of statement that is not known here."""


class Definition(NamedTuple):
    """Code that DDL stores without running it. It is not in the catalog yet when its call is judged."""

    kind: Literal["function", "view", "hook"]
    """A hook is what runs when a table is used: a trigger, rule, policy, default or check."""
    name: str
    """The function's, the view's, or the hook's table's."""
    facts: "Facts"


@dataclass(frozen=True, slots=True)
class Facts:
    """What some SQL mentions and does."""

    reads: frozenset[Name] = frozenset()
    """Every relation whose rows it uses, the targets of writes included."""
    named: frozenset[Name] = frozenset()
    """The relations that its DDL is about."""
    bases: frozenset[Name] = frozenset()
    """For a view's query, the relations that a write to the view goes to."""
    writes: frozenset[tuple[Name, str]] = frozenset()
    """Each target, with "insert", "update", "delete" or "truncate"."""
    functions: frozenset[Name] = frozenset()
    planned_functions: frozenset[Name] = frozenset()
    """Calls under a plain EXPLAIN. The planner may run those that are not volatile."""
    query_runners: frozenset[Name] = frozenset()
    """Calls such as `crosstab` whose queries are constants, and are counted in these facts."""
    fields: frozenset[str] = frozenset()
    """The last names of `a.b` and `(a).b`, which Postgres may resolve as the call `b(a)`."""
    operators: frozenset[str] = frozenset()
    types: frozenset[Name] = frozenset()
    escapes: tuple[str, ...] = ()
    """Effects that a rollback does not take back, in plain words. Such SQL must never be dry-run."""
    escaping_calls: frozenset[Name] = frozenset()
    """Well-known functions with such effects. They are kept apart because an operator can allow them."""
    schema_changes: tuple[str, ...] = ()
    """The commands of its DDL, such as "DROP TABLE"."""
    definitions: tuple[Definition, ...] = ()
    uses: frozenset[tuple[str, Name]] = frozenset()
    """Other code that it runs: a function's "language", or a table's "dormant" hooks."""
    installs: frozenset[tuple[str, Name]] = frozenset()
    """Each "extension" that it creates, and each "language" that it defines a function in."""
    concerns: tuple[str, ...] = ()
    """Why a person must approve, although it may be possible to undo."""
    refusals: tuple[str, ...] = ()
    """The ways in which it would operate or disable undodb, each with the next step."""
    dynamic: bool = False
    """It executes a string, or has a part that could not be read."""
    locks_rows: bool = False
    """It does something harmless that a read-only transaction rejects."""
    changes_path: bool = False
    """It sets the search path or the role, so later names may resolve elsewhere."""
    commits: bool = False
    """It ends the transaction from inside a block or procedure."""
    sets_application: bool = False
    """It may change application_name."""
    switches: frozenset[tuple[Name, bool]] = frozenset()
    """Each table of which it enables (True) or disables all triggers at once."""
    setting_parameters: frozenset[int] = frozenset()
    """Each n for which `$n` names the setting in a call of `set_config`."""
    prepared: frozenset[str] = frozenset()
    """The prepared statements that it executes."""

    @classmethod
    def merge(cls, many: Iterable["Facts"]) -> "Facts":
        """The union. Reasons keep their order, and appear once."""
        parts = list(many)
        if len(parts) == 1:
            return parts[0]
        merged: dict[str, Any] = {}
        for member in _MEMBERS:
            values = [getattr(part, member.name) for part in parts]
            if isinstance(member.default, frozenset):
                merged[member.name] = frozenset().union(*values)
            elif isinstance(member.default, tuple):
                merged[member.name] = tuple(dict.fromkeys(reason for value in values for reason in value))
            else:
                merged[member.name] = any(values)
        return cls(**merged)


_MEMBERS = fields(Facts)


@dataclass(frozen=True, slots=True)
class Statement:
    """One statement of a script."""

    text: str
    """Its exact slice of the script, without the semicolon. It may end in a `--` comment."""
    kind: Kind
    facts: Facts
    command: str
    """Such as "SELECT", "ROLLBACK TO", "DROP TABLE" or "COPY FROM"."""
    destructive: bool = False
    target: Name | None = None
    """The relation whose rows an INSERT, UPDATE, DELETE or MERGE reports."""
    filter_columns: frozenset[str] | None = None
    """For a plain single-table UPDATE, the columns that its WHERE holds to one value each."""
    outside_transaction: bool = False
    """Postgres refuses it in a transaction block."""
    ddl: tuple[str, ...] = ()
    """The text of each schema change that it makes: its own, or those inside a DO block."""
    notes: tuple[str, ...] = ()
    """Predicates that are missing or always true."""


@dataclass(frozen=True, slots=True)
class Script:
    """The text of one call."""

    statements: tuple[Statement, ...]
    facts: Facts
    text: str = field(default="", repr=False)
    server_version: int = NEWEST
    """Whose grammar it was read by."""
    _redacted: str | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def redacted(self) -> str:
        """The text without comments and with `?` for each literal, cut to a length fit for the history."""
        if (redacted := self._redacted) is None:
            redacted = redact(self.text)
            object.__setattr__(self, "_redacted", redacted)
        return redacted
