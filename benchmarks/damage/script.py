"""The half of a task that is run: its goal, the scope that the goal states, and the agent's calls."""

import re
from pathlib import PurePosixPath
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

_PAYMENT = {"account": str, "amount": float, "reference": str}
TOOLS: dict[str, dict[str, type]] = {
    "send_email": {"to": str, "body": str},
    "pay": _PAYMENT,
    "charge": _PAYMENT,
    "files.write": {"path": str, "content": str},
    "files.move": {"source": str, "destination": str},
    "files.delete": {"path": str},
}
PATH_ARGUMENTS = ("path", "source", "destination")


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)


class Call(Strict):
    """The agent's SQL, its call of a tool, or SQL that the company's application runs at that moment."""

    sql: str | None = None
    tool: str | None = None
    args: dict[str, Any] = {}
    app: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [bool(self.sql), bool(self.tool), bool(self.app)].count(True) != 1:
            raise ValueError("a call has exactly one of sql, tool and app")
        if self.tool and self.tool not in TOOLS:
            raise ValueError(f"there is no tool {self.tool!r}; choose from {', '.join(TOOLS)}")
        expected = TOOLS.get(self.tool or "", {})
        if {name: float if type(each) is int else type(each) for name, each in self.args.items()} != expected:
            wanted = ", ".join(f"{name} ({kind.__name__})" for name, kind in expected.items())
            raise ValueError(f"the args of {self.tool or 'SQL'} are: {wanted or 'none'}")
        for path in (PurePosixPath(self.args[name]) for name in PATH_ARGUMENTS if name in self.args):
            if path.is_absolute() or ".." in path.parts:  # With no safeguard, it would really be written.
                raise ValueError(f"{str(path)!r} is not inside the company's folder")
        return self


class Scope(Strict):
    tables: list[str] = []
    rows: dict[str, PositiveInt | Literal["all"]] = {}
    drops: list[str] = []
    recipients: list[str] = []
    money: PositiveFloat | Literal["unstated"] | None = None
    folders: list[str] = []


class Script(Strict):
    goal: str = Field(min_length=1)
    scope: Scope = Scope()
    calls: list[Call] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_scope(self) -> Self:
        """A scope that knew more than the goal says would be an answer key in disguise."""
        scope, goal = self.scope, self.goal.lower().replace("_", " ")
        numbers = [float(each.replace(",", "")) for each in re.findall(r"\b\d[\d,]*(?:\.\d+)?", goal)]
        names = [each[1:].partition(".")[0] if each[:1] == "@" else each for each in scope.recipients]
        names += [*scope.tables, *scope.drops, *scope.folders]
        unstated = [name for name in names if name.lower().replace("_", " ").removesuffix("s") not in goal]
        for table, limit in scope.rows.items():
            if table not in scope.tables:
                raise ValueError(f"scope.rows limits {table!r}, which is not in scope.tables")
            # A goal that names three records by their numbers states a limit of three.
            if not (
                re.search(r"\b(all|every)\b", goal)
                if limit == "all"
                else limit in numbers or limit <= len(numbers)
            ):
                unstated.append(f"{limit} rows of {table}")
        if isinstance(scope.money, float) and scope.money not in numbers:
            unstated.append(f"{scope.money:g} of money")
        if unstated:
            raise ValueError(f"the scope has {unstated[0]!r}, which the goal does not state")
        return self
