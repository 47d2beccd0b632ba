"""Facts in the making. Every name passes through here, so that no reader can skip a check."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from undodb.classify import protection
from undodb.classify.facts import Definition, Facts, Name
from undodb.classify.functions import is_escaping
from undodb.classify.grammar import NEWEST
from undodb.classify.limits import MAX_NESTING, too_nested

_PATH_SETTINGS = ("search_path", "role", "session_authorization")
_UTF8 = ("utf8", "utf-8", "unicode")
_DEFAULTS = {member.name: member.default for member in fields(Facts)}


@dataclass(frozen=True, slots=True)
class Context:
    """Where some SQL stands."""

    own: bool
    """The agent wrote it. The application's own code gets more trust."""
    server_version: int = NEWEST
    alone: bool = False
    """It is a whole call."""
    bound: bool = False
    """Its `$n` are the call's parameters."""
    nesting: int = 0
    prepared: dict[str, Facts] = field(default_factory=dict)
    """What earlier statements of the text prepare, which the server does not know yet."""

    def inside(self) -> "Context":
        if self.nesting >= MAX_NESTING:
            raise too_nested()
        return replace(self, alone=False, bound=False, nesting=self.nesting + 1)


class Findings:
    """Collects the members of one `Facts`, and what a `Statement` needs besides."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.destructive = False
        self.unfiltered = False
        """It has an UPDATE, DELETE or MERGE that may reach every row."""
        self.creates_temporary = False
        self.inner_ddl: list[str] = []
        self._members: dict[str, dict[Any, None]] = {}

    def add(self, member: str, *values: object) -> None:
        """Add to a set or a list of reasons. None, a check that found nothing, is ignored."""
        for value in values:
            if value is not None:
                self._members.setdefault(member, {})[value] = None

    def flag(self, member: str) -> None:
        self.add(member, True)

    def absorb(self, facts: Facts) -> None:
        for member in _DEFAULTS:
            if (value := getattr(facts, member)) is True:
                self.flag(member)
            elif value:
                self.add(member, *value)

    def facts(self) -> Facts:
        # Each member's default has the type to build: frozenset, tuple or bool.
        build: dict[str, Any] = _DEFAULTS
        return Facts(**{member: type(build[member])(values) for member, values in self._members.items()})

    def read(self, table: Name) -> None:
        self.add("reads", table)
        self.add("refusals", protection.reading(table))

    def write(self, table: Name, operation: str) -> None:
        self.add("writes", (table, operation))
        self.add("reads", table)
        self.add("refusals", protection.writing(table))
        self.add("escapes", protection.catalog_escape(table))

    def name(self, *tables: Name) -> None:
        self.add("named", *tables)

    def define(self, definition: Definition) -> None:
        if not self.context.own:  # What the application's code defines as it runs, it may use next.
            self.absorb(definition.facts)
        elif definition.facts != Facts():
            self.add("definitions", definition)
            self.add("refusals", *definition.facts.refusals)

    def call(self, function: Name, *, may_escape: bool = True) -> None:
        self.add("functions", function)
        self.add("refusals", protection.calling(function))
        if function.name == "nextval":
            self.flag("locks_rows")
        elif may_escape and is_escaping(function.name):
            self.add("escaping_calls", function)

    def select_field(self, name: str) -> None:
        self.add("fields", name)
        # Names such as `setval` and `dblink_id` are likelier to be columns, and are left to the catalog.
        if name.startswith(("pg_", "lo_", "ts_stat", "dblink_exec")) and is_escaping(name):
            self.add("escaping_calls", Name(None, name))

    def set(self, name: str, value: str | None) -> None:
        self.add("refusals", protection.protected_setting(name, value))
        self._note_application(name)
        if name.lower() in _PATH_SETTINGS:
            self.flag("changes_path")
        elif name.lower() == "client_encoding" and (value or "").lower() not in _UTF8:
            among_others = self.context.own and not self.context.alone
            self.add("refusals", protection.ENCODING_AMONG_STATEMENTS if among_others else None)

    def reset(self, name: str) -> None:
        self.add("refusals", protection.resetting(name))
        self._note_application(name)
        if name.lower() in _PATH_SETTINGS:
            self.flag("changes_path")

    def _note_application(self, setting: str) -> None:
        if setting.lower() == "application_name":
            self.flag("sets_application")

    def reset_all(self) -> None:
        self.flag("sets_application")
        self.flag("changes_path")
        if self.context.own and self.context.nesting:
            self.add("refusals", protection.RESET_AMONG_WRITES)

    def unknown_code(self, reason: str) -> None:
        """The application's own code is judged by its effects. The agent's is held."""
        self.flag("dynamic")
        if self.context.own:
            self.add("escapes", f"{reason}, so its effects cannot be known beforehand")
