"""A tool with effects outside the database, as the model sees it: its definition, and its results."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from mcp import types
from referencing import Registry
from referencing.exceptions import Unresolvable

from undodb._shared.problems import BadInput
from undodb._shared.text import sentence, shortened
from undodb.mcp import replies
from undodb.mcp.links import Connection
from undodb.mcp.replies import Called
from undodb.models import Tier, ToolResult
from undodb.tasks import calling
from undodb.tasks.tools import Tool


class ToolFailedError(Exception):
    """The tool's server has said that the call failed."""

    def __init__(self, result: types.CallToolResult) -> None:
        super().__init__(shortened(text_of(result), 500))
        self.result = result


def text_of(result: types.CallToolResult) -> str:
    return "\n".join(each.text for each in result.content if isinstance(each, types.TextContent))


@dataclass(frozen=True)
class Offer:
    definition: types.Tool
    tool: Tool
    shown: Callable[[Any], types.CallToolResult]
    """The tool's value as a result."""
    has_lost_its_undo: Callable[[types.CallToolResult], bool] = lambda _: False

    @property
    def listing(self) -> types.Tool:
        """The hints are what the gateway knows, and not what the tool's server claims."""
        is_safe = self.tool.tier == Tier.SAFE
        return types.Tool(
            name=self.definition.name,
            title=self.definition.title,
            description=self.definition.description,
            input_schema=self.definition.input_schema,
            # A call that is held has no result to fit a schema.
            output_schema=self.definition.output_schema if is_safe else None,
            annotations=types.ToolAnnotations(read_only_hint=is_safe, destructive_hint=not is_safe),
            _meta=None if is_safe else replies.TAKES_PART,
        )

    def check(self, arguments: dict[str, Any]) -> None:
        """Nobody should be asked to approve, and no worker left to send, a call that cannot work."""
        with suppress(Unresolvable):
            if self._validator and (fault := best_match(self._validator.iter_errors(arguments))):
                where = f" at {fault.json_path}" if fault.path else ""
                raise BadInput(
                    f"The arguments do not fit {self.definition.name}{where}: {sentence(fault.message)} "
                    "Nothing was run. Correct them, and call again."
                )

    @cached_property
    def _validator(self) -> Validator | None:
        """None for a schema that Python cannot read. With an empty registry, no reference is fetched."""
        schema = self.definition.input_schema
        kind = validator_for(schema, Draft202012Validator)
        try:
            kind.check_schema(schema)
        except SchemaError:
            return None
        return kind(schema, registry=Registry())

    def call(self, conn: Connection, arguments: dict[str, Any], task: str | None) -> types.CallToolResult:
        try:
            return self._reply(conn._run(calling.call(conn, self.tool, (), arguments)), task)
        except ToolFailedError as error:
            return error.result.model_copy(update={"meta": None})

    def _reply(self, done: ToolResult, task: str | None) -> types.CallToolResult:
        """The tool's own result, and then undodb's word on it, which a model sees only if it is text."""
        result = types.CallToolResult(content=[]) if done.value is None else self.shown(done.value)
        facts = replies.reversibility(done.action)
        if done.action is None:
            return result.model_copy(update={"meta": None})
        if self.tool.hold is not None:
            called = Called(status="scheduled", message=self._scheduled(task), task=task, **facts)
            return replies.result(called)
        if self.has_lost_its_undo(result):
            facts |= {"tier": Tier.IRREVERSIBLE, "undo_until": None}
        way_back = "The undo tool takes it back." if facts["undo_until"] else "It cannot be undone."
        ours = replies.result(
            Called(status="done", message=f"The call was made. {way_back}", task=task, **facts)
        )
        return result.model_copy(update={"content": [*result.content, *ours.content], "meta": ours.meta})

    def _scheduled(self, task: str | None) -> str:
        kept = ", and only if its task is kept" if task else ""
        return (
            f"Not sent yet: it goes out after {self.tool.hold}{kept}. "
            "Until then the undo tool cancels it. Do not send it again."
        )
