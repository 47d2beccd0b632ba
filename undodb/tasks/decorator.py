"""`@undodb.tool`."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast

from undodb.errors import Refused
from undodb.gate.flows import is_async
from undodb.gate.journal import current_call, entered
from undodb.models import Tier, ToolCall
from undodb.tasks import tools
from undodb.tasks.executors import KEY_PARAMETER, PythonFunction
from undodb.tasks.tools import Tool

F = TypeVar("F", bound=Callable[..., Any])


def tool(
    function: None = None,
    /,
    *,
    tier: Tier | str | Callable[..., Tier | str] = Tier.IRREVERSIBLE,
    compensate: Callable[[ToolCall], object] | None = None,
    hold: timedelta | None = None,
    volatile: Iterable[str] = (),
    cache: bool = False,
    save: Callable[..., object] | None = None,
    name: str | None = None,
    check: str | Mapping[str, str] | None = None,
) -> Callable[[F], F]:
    """Make a function a tool. It keeps its signature and its docstring.

    `tier` may be a function of the arguments. `compensate` takes a call back. `hold` keeps a call waiting,
    cancellable, before a worker makes it. `volatile` names arguments that differ between tries of one call.
    `cache` lets a task reuse a safe call's result. `save` first notes what a call's compensation will need.
    `check` is SQL that must give true before a call, and again before a held call is sent.
    """
    names = frozenset([volatile] if isinstance(volatile, str) else volatile)

    def decorate(function: F) -> F:
        called = getattr(function, "__name__", "") if name is None else name
        defined = Tool(
            PythonFunction(function, called), called, tier, compensate, hold, names, cache, save, check
        )
        wrapper = functools.wraps(function)(
            _async_wrapper(defined) if is_async(function) else _wrapper(defined)
        )
        _hide_key_parameter(wrapper)
        setattr(wrapper, tools.MARK, defined)
        tools.register(defined)
        return cast(F, wrapper)

    return decorate if function is None else decorate(function)


def _hide_key_parameter(wrapper: Any) -> None:
    """A framework would show it to the model, which must not choose the key."""
    signature = inspect.signature(wrapper)
    if KEY_PARAMETER in signature.parameters:
        shown = [each for each in signature.parameters.values() if each.name != KEY_PARAMETER]
        wrapper.__signature__ = signature.replace(parameters=shown)
        wrapper.__annotations__ = dict(wrapper.__annotations__)
        wrapper.__annotations__.pop(KEY_PARAMETER, None)


def _wrapper(defined: Tool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if running := entered.get():
            return running.task._call(defined, args, kwargs)
        return _outside_a_task(defined, args, kwargs)

    return call


def _async_wrapper(defined: Tool) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        if running := entered.get():
            return await running.task._call_async(defined, args, kwargs)
        return await _outside_a_task(defined, args, kwargs)

    return call


def _outside_a_task(defined: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    arguments = defined.executor.bind(args, kwargs)
    if defined.tier_of(arguments)[0] is Tier.SAFE:
        return defined.executor.run(arguments, None)
    name = defined.name
    way = f"Call it inside `with conn.task(...)`, or, in a thread too, as conn.call({name}, ...)."
    if current_call.get():
        way = f"To make it a part of the present call or compensation, call {name}.__wrapped__(...)."
    raise Refused(
        f"{name} was called outside a task, where nothing would journal it, so it did not run. {way}"
    )
