"""A tool call, from its arguments to its result: replayed, held for a person or for its window, or run."""

import copy
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from undodb.drivers.psycopg.driver import Guarded
from undodb.errors import Mismatch, Refused
from undodb.gate import approvals, scopes
from undodb.gate.attempts import Spent
from undodb.gate.flows import FAILURES, AnyConnection, Aside, Flow, Work, is_async
from undodb.gate.journal import Entry
from undodb.models import Action, EffectState, Preview, Request, Tier, ToolResult
from undodb.tasks import checks, compensating, running, tools, values
from undodb.tasks.compensating import Toolbox
from undodb.tasks.executors import Arguments
from undodb.tasks.leases import Lease
from undodb.tasks.running import Attempt, Journaled, Made
from undodb.tasks.tools import Tool

_START = b"SELECT undodb._start_effect($1, $2, $3, $4, $5, $6)"
_RESTART = b"SELECT undodb._restart_effect($1, $2)"
_LOOK_UP = b"SELECT undodb._own_effect($1)"
_REQUEST = b"SELECT pg_catalog.to_jsonb(undodb._request_tool_approval($1, $2, $3, $4, $5, $6))"
_UNANSWERED = (EffectState.RUNNING, EffectState.UNKNOWN)


def call(conn: Guarded[Any], tool: Tool, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Flow[ToolResult]:
    arguments = tool.executor.bind(args, kwargs)
    tier, why = tool.tier_of(arguments)
    if tier is Tier.SAFE:
        yield from checks.require(conn, tool.name, tool.check, arguments)
        result = ToolResult(value=(yield from _call_safely(conn, tool, arguments)), action=None)
    else:
        conn._check_connection_ok()
        result = yield from _Call(conn, tool, arguments, tier, why).make()
    if journal := conn._guard.journal():
        journal.task.note_read(result.value)
    return result


def call_approved(conn: Guarded[Any], request_id: str, identity: dict[str, Any]) -> Flow[ToolResult]:
    if (tool := tools.asked.get(request_id) or tools.defined().get(identity["tool"])) is None:
        raise Refused(f"{tools.why_not_defined(identity['tool'])} Then try again.")
    arguments = tool.unpack(json.loads(identity["args"]), json.loads(identity.get("volatile_args", "{}")))
    approved = _Call(conn, tool, arguments, Tier.IRREVERSIBLE, "", demanded=request_id)
    approved.args = identity["args"]
    return (yield from approved.make())


def _value_of(work: Work) -> Flow[Any]:
    value, error = yield work
    if error:
        raise error
    return value


def _call_safely(conn: Guarded[Any], tool: Tool, arguments: Arguments) -> Flow[Any]:
    work = Work(partial(tool.executor.run, arguments, None), tool.executor.is_async)
    task = conn._guard.journal()
    stable = {name: value for name, value in arguments.items() if name not in tool.volatile}
    if not (tool.cache and task and values.tells_apart(stable)):
        return (yield from _value_of(work))
    # A change meanwhile gives the task a new cache, so what this call read before it is not kept.
    cache, key = task.cache, (tool, _digest(values.to_json(stable)))
    if key in cache:
        return copy.deepcopy(cache[key])
    value = yield from _value_of(work)
    with suppress(TypeError, copy.Error):  # what cannot be copied is read again
        cache[key] = copy.deepcopy(value)
    return value


def _digest(args: Arguments) -> str:
    return hashlib.sha256(json.dumps(args, sort_keys=True).encode()).hexdigest()


@dataclass
class _Call:
    conn: Guarded[Any]
    tool: Tool
    arguments: Arguments
    tier: Tier
    why: str
    demanded: str | None = None
    """The one approval under which it may run."""

    def __post_init__(self) -> None:
        packed, encoding = self.tool.pack(self.arguments), self.conn.pgconn._encoding
        self.args, self._volatile = (values.text(part, encoding) for part in packed)
        self._digest = _digest(packed.args)
        self._guard, self._task = self.conn._guard, self.conn._guard.journal()
        self._is_new = True
        self._check_size("")

    def _check_size(self, saved: str) -> None:
        if len(f"{self.args}{self._volatile}{saved}".encode()) > running.MAX_JSON_BYTES:
            raise Refused(
                f"This call of {self.tool.name} would journal more than 32 MB. Nothing was run. "
                "Pass a reference to the data instead."
            )

    def make(self) -> Flow[ToolResult]:
        if self._task:  # even a call that is refused tells a rollback which tool has this name
            self._task.made.setdefault(self.tool.name, Made(self.tool))
        if self._task and (entry := self._task.take(self.tool.name, self._digest)):
            self._is_new = False
            effect = yield scopes.aside(_LOOK_UP, entry.action)
            if effect and not _came_to_nothing(effect):
                return (yield from self._repeat(effect))
        if self.tier is Tier.IRREVERSIBLE:  # nobody should be asked about a call that cannot be made
            yield from self._check()
        if self.tool.hold is None:
            return (yield from self._run(self._start))
        effect = yield from self._approved(partial(self._start, None))
        yield from self._guard.announce(action := _action(effect))
        return ToolResult(value=None, action=action)

    def _repeat(self, effect: Journaled) -> Flow[ToolResult]:
        assert self._task
        self._task.made.setdefault(effect["handle"], Made(self.tool))
        if effect["state"] not in _UNANSWERED or effect["is_undone"] or self._task.is_kept:
            if self.tool.hold is None and values.is_lossy(effect["result"]):
                raise Mismatch(
                    f"{self.tool.name} has been called, but its result could not be journaled, so it "
                    "cannot be replayed. Have the tool return plain data."
                )
            self._task.skip_calls_within(effect["handle"])
            value = None if self.tool.hold is not None else self.tool.read_result(effect["result"])
            return ToolResult(value=value, action=_action(effect))
        if not self.tool.is_repeatable:
            self._note_unanswered(effect["handle"])
            raise Refused(
                f"This call of {self.tool.name} may have gone through, and a repeat could make it twice. "
                f"Nothing was run. Ask a person to look, and to run: undodb effect resolve {effect['handle']}"
            )
        # The same key must go with the same arguments.
        self.arguments |= self.tool.unpack({}, effect["volatile_args"])
        self.tier = Tier(effect["tier"])
        try:
            return (yield from self._run(partial(self._restart, effect["handle"])))
        except FAILURES:
            self._note_unanswered(effect["handle"])
            raise

    def _note_unanswered(self, handle: str) -> None:
        """So that the task's own retry goes out under the same key."""
        entry = Entry(None, self.tool.name, self._digest, handle, has_failed=True)
        if self._task and entry not in self._task.earlier:
            self._task.earlier.insert(0, entry)

    def _run(self, journal: Callable[[str, str | None], Flow[Journaled]]) -> Flow[ToolResult]:
        lease = Lease(self.conn)
        effect, attempt = yield from lease.held_for(partial(self._attempt, lease, journal))
        if attempt.error and attempt.state is EffectState.UNKNOWN:
            self._note_unanswered(attempt.handle)
            attempt.error.add_note(f"The call may have gone through. Its handle is {attempt.handle}.")
        if attempt.error:
            raise attempt.error
        yield from self._guard.announce(action := _action(effect))
        return ToolResult(value=attempt.value, action=action)

    def _attempt(
        self, lease: Lease, journal: Callable[[str, str | None], Flow[Journaled]]
    ) -> Flow[tuple[Journaled, Attempt]]:
        effect = yield from self._approved(partial(journal, lease.id))
        if self._task:
            self._task.made[effect["handle"]] = Made(self.tool)
        attempt = yield from running.first_attempt(lease, self.tool, effect, self.arguments)
        if self._task:
            self._task.cache, self._task.made[attempt.handle] = {}, Made(self.tool, attempt.value)
            if attempt.state is EffectState.COMPENSATING:  # the task was rolled back while this ran
                yield from compensating.compensate_all(lease, Toolbox.of(self._task), self._task.handle)
        return effect, attempt

    def _approved(self, journal: Callable[[str | None], Flow[Journaled]]) -> Flow[Journaled]:
        """Journal the call, once a person has approved it if one must."""
        approval = self.demanded
        while True:
            self._admit()
            if self.tier is Tier.IRREVERSIBLE and not self.demanded:
                request = yield Aside(partial(self._request, outgrown=approval))
                tools.asked[request.id] = self.tool
                approval = yield from self._guard.require_approval(request)
            try:
                effect = yield from journal(approval)
            except Spent:
                if self.demanded:
                    spent = yield Aside(partial(approvals.fetch, request_id=self.demanded))
                    raise approvals.why_not_approved(spent) from None
            else:
                tools.asked.pop(approval or "", None)
                return effect

    def _check(self) -> Flow[None]:
        return checks.require(self.conn, self.tool.name, self.tool.check, self.arguments)

    def _admit(self) -> None:
        if self._task:
            self._task.admit(self.tool.name, is_new=self._is_new)

    def _request(self, conn: AnyConnection, outgrown: str | None) -> Flow[Request]:
        call = (self._guard.actor, self.tool.name, self.args, self._volatile)
        return (
            yield from approvals.fetch(conn, (yield scopes.ask(conn, _REQUEST, *call, self.why, outgrown)))
        )

    def _options(self, lease_id: str | None, approval: str | None) -> dict[str, Any]:
        return {"lease": lease_id, "approval": approval} | (self._task.options if self._task else {})

    def _start(self, lease_id: str | None, approval: str | None) -> Flow[Journaled]:
        yield from self._check()
        tool, saved = self.tool, None
        if tool.save:
            saving = Work(partial(tools.with_its_arguments, tool.save, self.arguments), is_async(tool.save))
            saved = json.dumps(values.to_json((yield from _value_of(saving))))
            self._check_size(saved)
        self._admit()  # other code has run since
        options = self._options(lease_id, approval)
        options |= {"tier": self.tier, "can_compensate": tool.compensate is not None, "digest": self._digest}
        call = (self._guard.actor, tool.name, self.args, self._volatile, saved)
        if tool.hold is None:
            effect: Journaled = yield scopes.aside(_START, *call, options)
        else:  # nothing has happened yet, so it commits or rolls back with the caller's transaction
            yield from self.conn._start_call()
            effect = yield scopes.ask(self.conn, _START, *call, options | {"hold": tool.hold.total_seconds()})
        return effect

    def _restart(self, handle: str, lease_id: str, approval: str | None) -> Flow[Journaled]:
        effect: Journaled = yield scopes.aside(_RESTART, handle, self._options(lease_id, approval))
        return effect


def _came_to_nothing(effect: Journaled) -> bool:
    """One that a person cancelled is not made again."""
    return effect["state"] in (EffectState.FAILED, EffectState.CANCELLED) and not effect["is_undone"]


def _action(effect: Journaled) -> Action:
    return Action(
        handle=effect["handle"],
        transaction=effect["transaction"],
        tier=effect["tier"],
        rows=0,
        preview=Preview(tier=effect["tier"], rows=0),
        undo_until=effect["undo_until"],
    )
