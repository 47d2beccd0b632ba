"""What makes a tool's calls: a Python function here, and another MCP server in `undodb.mcp`."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from inspect import Parameter
from typing import Any, Protocol

from undodb.gate.flows import is_async
from undodb.tasks import values
from undodb.tasks.values import Reader

Arguments = dict[str, Any]

KEY_PARAMETER = "idempotency_key"


class Executor(Protocol):
    is_async: bool
    """Whether `run` returns at once, with something to await."""
    place: str
    """Where it is defined, which tells tools of one name apart."""

    def problem(self, volatile: frozenset[str]) -> str | None:
        """Why it cannot be a tool with these volatile arguments."""

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """A call's arguments by name, as they are journaled. Raises if they do not fit."""

    def run(self, arguments: Arguments, key: str | None) -> Any:
        """Make the call. `key` is the same for every attempt at it, and None for a safe call."""

    def reader(self, name: str) -> Reader:
        """For that argument, or for the result under the name "return"."""


class PythonFunction:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._signature = inspect.signature(function)
        self.is_async = is_async(function)
        self.place = place_of(function)

    def problem(self, volatile: frozenset[str]) -> str | None:
        kinds = {each.kind for each in self._signature.parameters.values()}
        unknown = volatile - self._signature.parameters.keys()
        if inspect.isgeneratorfunction(self._function) or inspect.isasyncgenfunction(self._function):
            return "a generator would run after its call was recorded, so return a list"
        if Parameter.VAR_POSITIONAL in kinds:
            return "arguments are journaled by name, so replace *args with a list"
        if unknown and Parameter.VAR_KEYWORD not in kinds:
            return f"it has no parameter {min(unknown)}, so correct volatile="
        return None

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """With the defaults that can be journaled. Raises TypeError as the function would."""
        given = self._signature.bind_partial(*args, **kwargs).arguments
        bound: Arguments = {}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                bound |= dict(sorted(given.get(name, {}).items()))
            elif name == KEY_PARAMETER and given.get(name) in (None, "", parameter.default):
                continue
            elif name in given:
                bound[name] = given[name]
            elif parameter.default is Parameter.empty:
                raise TypeError(f"{self._name}() is missing its argument {name!r}")
            elif values.tells_apart(parameter.default):
                bound[name] = parameter.default
        return bound

    def run(self, arguments: Arguments, key: str | None) -> Any:
        parameters = self._signature.parameters
        named = {KEY_PARAMETER: key} | arguments if KEY_PARAMETER in parameters else dict(arguments)
        leading = [
            named.pop(name, each.default)
            for name, each in parameters.items()
            if each.kind is Parameter.POSITIONAL_ONLY
        ]
        return self._function(*leading, **named)

    def reader(self, name: str) -> Reader:
        return self._readers.get(name) or Reader()

    @cached_property
    def _readers(self) -> dict[str, Reader]:
        try:
            hints = typing.get_type_hints(self._function, include_extras=True)
        except (NameError, TypeError):  # an annotation names something that is not there at run time
            hints = {}
        return {name: Reader(hint) for name, hint in hints.items()}


def place_of(function: Callable[..., Any]) -> str:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return place_of(function.func)
    if code := getattr(function, "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return getattr(function, "__qualname__", type(function).__qualname__)
