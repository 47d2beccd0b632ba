"""One tool of another server, as a tool of undodb's: its executor, and its description from the file."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import types

from undodb.errors import Conflict, Refused
from undodb.mcp.gateway import templates
from undodb.mcp.gateway.config import Call, ToolEntry
from undodb.mcp.gateway.upstream import Upstream
from undodb.mcp.offers import ToolFailedError, text_of
from undodb.mcp.replies import FORMAT_VERSION, REVERSIBILITY
from undodb.models import Tier, ToolCall
from undodb.tasks.executors import Arguments
from undodb.tasks.tools import Tool
from undodb.tasks.values import Reader


class _Verbatim(Reader):
    """The arguments were JSON from the start."""

    def read(self, plain: Any) -> Any:
        return plain


class RemoteExecutor:
    is_async = False

    def __init__(self, upstream: Upstream, tool: str, key_argument: str | None) -> None:
        self._upstream, self._tool, self._key_argument = upstream, tool, key_argument
        self._reader = _Verbatim()
        self.place = f"the gateway's server {upstream.name}"

    def problem(self, volatile: frozenset[str]) -> str | None:
        return None

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Sorted, since an approval is bound to their text, and a model may send them in another order."""
        given = {name: value for name, value in kwargs.items() if name != self._key_argument}
        return dict(json.loads(json.dumps(given, sort_keys=True)))

    def run(self, arguments: Arguments, key: str | None) -> dict[str, Any]:
        keyed = {self._key_argument: key} if self._key_argument and key else {}
        result = self._upstream.call(self._tool, arguments | keyed)
        return result.model_dump(mode="json", by_alias=True, exclude_none=True)

    def reader(self, name: str) -> Reader:
        return self._reader


def listed(upstream: Upstream, definition: types.Tool, entry: ToolEntry) -> Tool:
    declared = definition.input_schema.get("properties", {}).keys()

    def tier(**arguments: Any) -> Tier:
        """No case can name an argument that the schema lacks, and the server may still act on it."""
        return entry.tier_of(**arguments) if arguments.keys() <= declared else Tier(entry.tier)

    return Tool(
        RemoteExecutor(upstream, definition.name, entry.key_argument),
        f"{upstream.name}.{definition.name}",
        tier if entry.when else entry.tier,
        compensate=partial(_compensate, upstream, entry.compensate) if entry.compensate else None,
        hold=entry.hold,
        volatile=frozenset(entry.volatile),
        save=partial(_save, upstream, entry.save) if entry.save else None,
        check=entry.check,
        is_repeatable=entry.idempotent or entry.key_argument is not None,
    )


def unlisted(upstream: Upstream, definition: types.Tool) -> Tool:
    """What a server says of its own tool counts only if the file trusts it."""
    tool = listed(upstream, definition, ToolEntry())
    hints = definition.annotations or types.ToolAnnotations()
    if upstream.entry.trusted and hints.read_only_hint:
        tool.tier = Tier.SAFE
    elif upstream.entry.trusted and stated(definition.meta).get("undo_tool"):
        tool.tier, tool.compensate = Tier.COMPENSABLE, partial(_undo_as_stated, upstream)
    return tool


def stated(meta: Mapping[str, Any] | None) -> dict[str, Any]:
    """Our reversibility object in a `_meta`, or an empty one."""
    found = (meta or {}).get(REVERSIBILITY)
    return found if isinstance(found, dict) and found.get("version") == FORMAT_VERSION else {}


def stated_undo(result: types.CallToolResult) -> Call | None:
    """The call that takes a result back, by its server's word."""
    said = stated(result.meta)
    with suppress(ValueError, KeyError, TypeError):
        if said["tier"] in (Tier.REVERSIBLE, Tier.COMPENSABLE):
            return Call(tool=said["undo"]["tool"], arguments=said["undo"].get("arguments", {}))
    return None


def has_lost_its_undo(tool: Tool, result: types.CallToolResult) -> bool:
    """Whether a call that was expected to bring its own undo has changed something, and brought none."""
    relies_on_it = isinstance(tool.compensate, partial) and tool.compensate.func is _undo_as_stated
    return relies_on_it and stated(result.meta).get("tier") != Tier.SAFE and not stated_undo(result)


def _undo_as_stated(upstream: Upstream, call: ToolCall) -> None:
    result = types.CallToolResult.model_validate(call.result or {"content": []})
    if stated(result.meta).get("tier") == Tier.SAFE:
        return
    if (undo := stated_undo(result)) is None:
        raise Conflict(f"The server {upstream.name} gave no undo for this call. Take it back by hand.")
    try:
        upstream.call(undo.tool, undo.arguments)
    except ToolFailedError as error:  # The format promises that such an undo has changed nothing.
        raise Conflict(f"The server {upstream.name} did not undo it: {error}") from None


def _save(upstream: Upstream, reading: Call, /, **arguments: Any) -> Any:
    try:
        return _value(upstream.call(reading.tool, templates.filled(reading.arguments, {"args": arguments})))
    except (LookupError, ToolFailedError, TimeoutError) as error:
        why = f"it lacks {error}" if isinstance(error, LookupError) else str(error)
        raise Refused(
            f"The call was not made, since {reading.tool} could not first save what an undo needs: {why}"
        ) from None


def _compensate(upstream: Upstream, undoing: Call, call: ToolCall) -> None:
    known = {"args": call.args, "saved": call.saved, "key": call.idempotency_key}
    if call.result is not None:
        known["result"] = _value(types.CallToolResult.model_validate(call.result))
    try:
        arguments = templates.filled(undoing.arguments, known)
    except LookupError as error:
        raise Conflict(
            f"Its compensation needs {error}, which the call lacks. Take it back by hand."
        ) from None
    upstream.call(undoing.tool, arguments)


def _value(result: types.CallToolResult) -> Any:
    """Its structured content, or else its text: parsed if that is a JSON object or array."""
    if result.structured_content is not None:
        return result.structured_content
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text_of(result)), dict | list):
            return parsed
    return text_of(result)
