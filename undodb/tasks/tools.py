"""A tool is a description and an executor. Also the tools that this process has defined, by name."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from inspect import Parameter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from undodb.models import FileChange, Tier, ToolCall
from undodb.tasks import checks, values
from undodb.tasks.executors import Arguments, Executor, place_of

MARK = "_undodb_tool"
_TIERS = (Tier.SAFE, Tier.COMPENSABLE, Tier.IRREVERSIBLE)
_LONGEST_HOLD = timedelta(days=3650)

_defined: dict[str, "Tool"] = {}
_places: dict[str, set[str]] = {}
asked: "WeakValueDictionary[str, Tool]" = WeakValueDictionary()
"""The tool behind each request for approval that this process has made and not yet used."""


class Packed(NamedTuple):
    """Arguments as JSON. The volatile ones play no part in which call it is."""

    args: Arguments
    volatile: Arguments


@dataclass(eq=False)
class Tool:
    """How its calls are judged, held and taken back. Only the executor knows how to make one."""

    executor: Executor
    name: str
    tier: Tier | str | Callable[..., Tier | str]
    compensate: Callable[[ToolCall], object] | None = None
    hold: timedelta | None = None
    volatile: frozenset[str] = frozenset()
    cache: bool = False
    save: Callable[..., object] | None = None
    check: checks.Check | None = None
    file_changes: Callable[[ToolCall], Iterable[FileChange]] | None = None
    """Tells the verifier what a call did to files."""
    compensates_at_once: bool = False
    """`conn.undo` runs its compensation there and then."""
    is_repeatable: bool = True
    """Whether a call whose answer was lost may be made again. If not, a person must say how it went."""
    why_irreversible: Callable[..., str | None] | None = None
    """A function of the arguments, which tells the person who is asked more than the tier does."""

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(f"{self.name} cannot be a tool: {problem}.")

    def _problem(self) -> str | None:
        if not (0 < len(self.name) <= 200 and self.name.isprintable()):
            return "give it a name of 1 to 200 printable characters"
        if problem := self.executor.problem(self.volatile):
            return problem
        if not callable(self.tier) and self.tier not in _TIERS:
            return f"its tier is safe, compensable, irreversible or a function, not {self.tier!r}"
        if self.hold is not None and not (
            isinstance(self.hold, timedelta) and timedelta() <= self.hold <= _LONGEST_HOLD
        ):
            return "give hold= a timedelta from zero to ten years"
        if not all(each is None or callable(each) for each in (self.compensate, self.save)):
            return "give compensate= and save= functions"
        if self.check is not None and (problem := checks.problem(self.check)):
            return problem
        if self.tier == Tier.COMPENSABLE and not self._can_be_taken_back:
            return "nothing would take it back, so give it compensate= or hold=, or call it irreversible"
        if self.tier == Tier.SAFE and self._can_be_taken_back:
            return "a safe call changes nothing, so leave out compensate= and hold=, or call it compensable"
        return None

    @property
    def _can_be_taken_back(self) -> bool:
        return self.compensate is not None or self.hold is not None

    def tier_of(self, arguments: Arguments) -> tuple[Tier, str]:
        """The tier, and why a person is asked if it is irreversible. In any doubt, it is."""
        try:
            tier = with_its_arguments(self.tier, arguments) if callable(self.tier) else self.tier
        except Exception as error:
            return (
                Tier.IRREVERSIBLE,
                f"the tier of {self.name} could not be worked out ({type(error).__name__})",
            )
        if tier not in _TIERS:
            return Tier.IRREVERSIBLE, f"the tier of {self.name} came out as {tier!r:.40}, which is no tool's"
        if tier == Tier.COMPENSABLE and not self._can_be_taken_back:
            return Tier.IRREVERSIBLE, f"{self.name} has neither a compensation nor a hold"
        why = self.why_irreversible and with_its_arguments(self.why_irreversible, arguments)
        return Tier(tier), why or f"this call of {self.name} cannot be taken back"

    def pack(self, arguments: Arguments) -> Packed:
        packed = Packed({}, {})
        for name, value in arguments.items():
            if not values.tells_apart(value):
                raise TypeError(
                    f"The argument {name!r} of {self.name} cannot be journaled as JSON. Nothing was run. "
                    "Pass plain data, and let the tool find its clients and secrets itself."
                )
            if (
                name not in self.volatile
                and self.hold is not None
                and not self.executor.reader(name).survives(value)
            ):
                raise TypeError(
                    f"The argument {name!r} of {self.name} would reach the worker as another value. "
                    f"Nothing was run. Annotate it as {type(value).__name__}, or pass plain data."
                )
            (packed.volatile if name in self.volatile else packed.args)[name] = values.to_json(value)
        return packed

    def unpack(self, args: Arguments, volatile: Arguments) -> Arguments:
        """Nothing passes as volatile but what the tool declares: an approval is bound to all the rest."""
        declared = {name: plain for name, plain in volatile.items() if name in self.volatile}
        return {name: self.executor.reader(name).read(plain) for name, plain in (declared | args).items()}

    def read_result(self, plain: Any) -> Any:
        return self.executor.reader("return").read(plain)


def with_its_arguments(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Call a function with those of the arguments that it takes."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    return function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})


def register(tool: Tool) -> None:
    _defined[tool.name] = tool
    _places.setdefault(tool.name, set()).add(_place(tool))


def unregister(tool: Tool) -> None:
    """For a tool that can no longer be called, so that it is no later one's namesake."""
    if _defined.get(tool.name) is tool:
        del _defined[tool.name]
    _places[tool.name].discard(_place(tool))


def _place(tool: Tool) -> str:
    compensation = f" (compensated by {place_of(tool.compensate)})" if tool.compensate else ""
    return tool.executor.place + compensation


def defined() -> dict[str, Tool]:
    """Without namesakes, since the journal does not say which of them made a call."""
    shared = namesakes()
    return {name: tool for name, tool in _defined.copy().items() if name not in shared}


def why_not_defined(name: str) -> str:
    if places := namesakes().get(name):
        return f"Several tools are named {name}: at {' and '.join(places)}. Give each its own name=."
    return f"No tool named {name} is defined here. Import its module."


def by_name(functions: Iterable[object]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in map(tool_of, functions):
        if found.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"Several tools are named {tool.name}. Give each its own name=.")
    return found


def namesakes() -> dict[str, list[str]]:
    """The names that several tools have, with where each is defined."""
    return {name: sorted(places) for name, places in _places.copy().items() if len(places) > 1}


def tool_of(function: object) -> Tool:
    found = getattr(function, MARK, function)
    if not isinstance(found, Tool):
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(f"{name} is not a tool. Decorate it with @undodb.tool(tier=...).")
    return found
