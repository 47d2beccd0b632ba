"""One attempt at a journaled call or at its compensation, and the record of how it went."""

import inspect
import json
import sys
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import psycopg

from undodb.errors import Conflict, Refused
from undodb.gate import journal, scopes
from undodb.gate.flows import Aside, Flow, Sleep, Work, Worked, is_async
from undodb.models import EffectState, Tier, ToolCall
from undodb.tasks import checks, doubts, values
from undodb.tasks.executors import Arguments
from undodb.tasks.leases import Lease
from undodb.tasks.tools import Tool

Journaled = dict[str, Any]
"""What `undodb._effect_json` gives."""

MAX_JSON_BYTES = 32 * 1024 * 1024
_FINISH = b"SELECT pg_catalog.to_jsonb(undodb._finish_effect($1, $2, $3, $4, $5))"
_WAITS_TO_RECORD = (0, 0.5, 1, 2, 4, 8)


class Attempt(NamedTuple):
    handle: str
    tool: str
    state: EffectState | None
    """None if another process has taken the call over."""
    value: Any
    error: BaseException | None
    unrecorded: tuple[str | None, dict[str, Any] | None] | None = None
    """Its result and its failure, as they are sent, until `record` has got through."""


class Made(NamedTuple):
    tool: Tool
    result: Any = None
    """The very object that it returned, if that was in this process."""


def current_call() -> ToolCall | None:
    """Inside a tool or a compensation, its call. None in a safe call, which is not journaled."""
    return journal.current_call.get()


def first_attempt(lease: Lease, tool: Tool, effect: Journaled, arguments: Arguments) -> Flow[Attempt]:
    """By the process that made the call, which gets any error, and decides itself whether to try again."""
    with lease.in_a_call():
        worked = yield _sending(tool, effect, arguments)
        return (yield from record(lease, _outcome(effect, worked, may_retry=False)))


def later_attempt(lease: Lease, made: Made, effect: Journaled, *, waits: bool) -> Flow[Attempt]:
    """From the journal. It is no part of whatever task the calling code is in."""
    try:
        arguments = made.tool.unpack(effect["args"], effect["volatile_args"])
        step = _step_for(made, effect, arguments)
        # A call that may have gone through is carried through, whatever the database now says.
        if effect["state"] == EffectState.RUNNING and not effect["is_uncertain"] and made.tool.check:
            yield Aside(lambda side: checks.require(side, made.tool.name, made.tool.check, arguments))
    except Exception as error:
        failure = {
            "error": described(error),
            "is_conflict": isinstance(error, Conflict),
            "may_retry": isinstance(error, psycopg.OperationalError),
        }
        unmade = Attempt(effect["handle"], effect["tool"], None, None, error, (None, failure))
        return (yield from record(lease, unmade, waits=waits))
    with lease.in_a_call():
        outer = journal.entered.set(None)
        worked = yield step
        journal.entered.reset(outer)
        interruption = None if isinstance(worked.error, Exception) else worked.error
        attempt = _outcome(effect, worked, may_retry=True)
        attempt = yield from record(lease, attempt, waits=waits or interruption is not None)
    if interruption:
        raise interruption
    return attempt


def _step_for(made: Made, effect: Journaled, arguments: Arguments) -> Work:
    tool = made.tool
    if effect["state"] == EffectState.COMPENSATING:
        if tool.compensate is None:
            raise Refused(f"{tool.name} has no compensation here. Run a worker with the code that has one.")
        key = str(uuid.uuid5(uuid.UUID(effect["handle"]), "compensation"))
        call = _tool_call(
            effect, arguments, key, tool.read_result(effect["result"]) if made.result is None else made.result
        )
        return Work(partial(_within, call, partial(tool.compensate, call)), is_async(tool.compensate))
    if effect["is_uncertain"] and not tool.is_repeatable:
        raise Conflict("It may have gone through, and a repeat could make it twice. Look, and resolve it.")
    # The journal's tier is its writer's word, and an agent role could have written it by hand.
    tier, why = tool.tier_of(arguments)
    if tier is Tier.IRREVERSIBLE and effect["tier"] != tier:
        raise Refused(f"Nobody has approved it, and {why}. Make the call again to ask a person.")
    return _sending(tool, effect, arguments)


def _sending(tool: Tool, effect: Journaled, arguments: Arguments) -> Work:
    call = _tool_call(effect, arguments, effect["handle"], None)
    return Work(
        partial(_within, call, partial(tool.executor.run, arguments, effect["handle"])),
        tool.executor.is_async,
    )


def as_tool_call(tool: Tool, effect: Journaled) -> ToolCall:
    arguments = tool.unpack(effect["args"], effect["volatile_args"])
    return _tool_call(effect, arguments, effect["handle"], tool.read_result(effect["result"]))


def _tool_call(effect: Journaled, arguments: Arguments, key: str, result: Any) -> ToolCall:
    return ToolCall(
        tool=effect["tool"],
        args=arguments,
        result=result,
        idempotency_key=key,
        handle=effect["handle"],
        saved=values.Reader().read(effect["saved"]),
    )


@contextmanager
def _as_current(call: ToolCall) -> Iterator[None]:
    token = journal.current_call.set(call)
    try:
        yield
    finally:
        journal.current_call.reset(token)


def _within(call: ToolCall, function: Callable[[], Any]) -> Any:
    with _as_current(call):
        reply = function()
    return _awaited_within(call, reply) if inspect.isawaitable(reply) else reply


async def _awaited_within(call: ToolCall, reply: Awaitable[Any]) -> Any:
    with _as_current(call):
        return await reply


def described(error: BaseException) -> str:
    """One line that any connection can send."""
    line = next(iter(str(error).splitlines()), "")[:500].encode("ascii", "backslashreplace").decode()
    return ": ".join(filter(None, [type(error).__name__, line.replace("\0", "")]))


def _outcome(effect: Journaled, worked: Worked, *, may_retry: bool) -> Attempt:
    result, failure = None, None
    if (error := worked.error) is None:
        result = json.dumps(values.to_json_anyhow(worked.value))
    else:
        ambient = sys.exception()
        is_repeatable = effect["tier"] != Tier.IRREVERSIBLE or doubts.never_connected(error, ambient)
        failure = {
            "error": described(error),
            "is_uncertain": doubts.may_have_gone_through(error, ambient),
            "is_conflict": isinstance(error, Conflict),
            "may_retry": may_retry and is_repeatable and not isinstance(error, Conflict),
        }
    if result and len(result) > MAX_JSON_BYTES:
        result = None
    return Attempt(effect["handle"], effect["tool"], None, worked.value, error, (result, failure))


def record(lease: Lease, attempt: Attempt, *, waits: bool = True) -> Flow[Attempt]:
    """Unless it `waits`, an attempt that an uncommitted undo has locked comes back still unrecorded."""
    assert attempt.unrecorded
    state = yield from _persistently(
        scopes.aside(_FINISH, attempt.handle, lease.id, *attempt.unrecorded, waits)
    )
    return (
        attempt
        if state == "locked"
        else attempt._replace(state=state and EffectState(state), unrecorded=None)
    )


def _persistently(step: Aside) -> Flow[Any]:
    """What has happened outside is known only here, so it is worth waiting for a lost database."""
    for seconds in _WAITS_TO_RECORD:
        try:
            return (yield step)
        except psycopg.OperationalError:
            yield Sleep(seconds)
    return (yield step)
