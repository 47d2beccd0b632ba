"""What the writing tools answer, and how an answer or an error is put to the client."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

import psycopg
from mcp.types import CallToolResult, TextContent
from pydantic import BaseModel, Field

from undodb import errors
from undodb._shared.problems import BadInput, Problem, Unreachable, explain
from undodb._shared.text import LONGEST_MESSAGE, sentence, shortened
from undodb.mcp.pages import Page, sample_row
from undodb.models import Action, Preview, RowChange, RowConflict, TaskState, Tier, UndoStatus

REVERSIBILITY = "undodb/reversibility"
FORMAT_VERSION = 1
TAKES_PART = {REVERSIBILITY: {"version": FORMAT_VERSION, "undo_tool": "undo"}}
"""The `_meta` of a tool whose results state their reversibility."""
MAX_LISTED = 50
NO_DDL = "This server changes rows, and not the schema. Nothing was changed. Tell the person what you need."

_MAX_ERROR_LENGTH = 5000
# In place of the advice that suits a person at a terminal.
_NEXT_STEPS = {
    "3F000": "The schema tool lists the tables.",
    "42P01": "The schema tool lists the tables.",
    "42703": "The schema tool lists each table's columns.",
    "42501": "This server's role may not do that. Tell the person, rather than looking for another way.",
    "57014": "Ask for less, or in a cheaper way.",
    "25006": "query only reads. Use the execute tool for it.",
}
_MAX_CONFLICTS = 3
_AFTER_A_CONFLICT = {
    "merge": "on_conflict 'merge' restores only the columns that you changed, and keeps that work.",
    "merge_or_skip": "on_conflict 'merge_or_skip' undoes all that it can, and lists the rest.",
    "cascade": "Undo the later `action` first if it is yours. If not, tell the person: an operator can undo "
    "both, with on_conflict 'cascade'.",
}
_ONLY_A_PERSON = "Tell the person: an operator can copy the old rows out with undodb salvage."
_LOST = (
    "A write may or may not have been committed. Look in the history tool before you repeat it, "
    "or repeat it under the same idempotency_key. The next call reconnects."
)


class Reply(BaseModel):
    message: str = Field(description="What happened, and what to do next.")
    handle: str | None = Field(description="Give this to the undo tool. Null if nothing changed.")
    tier: Tier
    undo_until: datetime | None = Field(description="When the handle ends. Null if there is no undo.")


class Written(Reply):
    status: Literal["done", "unchanged", "replayed", "held"]
    rows: int = Field(default=0, description="Rows changed, with those of cascades and triggers.")
    effects: Preview | None = Field(default=None, description="What it did or, if it is held, would do.")
    returned: Page | None = Field(
        default=None, description="The rows of the last statement that returned any."
    )
    task: str | None = None
    request_id: str | None = None
    tell_the_person: str | None = None


class Called(Reply):
    status: Literal["done", "scheduled"]
    task: str | None


class Undone(Reply):
    status: UndoStatus
    dry_run: bool
    rows: int
    effects: Preview | None
    skipped: list[RowConflict]


class TaskReply(BaseModel):
    message: str
    handle: str = Field(description="The task's. Once it is kept, the undo tool takes back all of it.")
    state: TaskState
    reasons: list[str]
    remaining: list[str]
    tier: Tier | None = Field(default=None, description="Of a task that is kept.")
    undo_until: datetime | None = None


def reversibility(action: Action | None) -> dict[str, Any]:
    """The fields that every `Reply` has, but for its message."""
    if action is None:
        return {"handle": None, "tier": Tier.SAFE, "undo_until": None}
    return {"handle": action.handle, "tier": action.tier, "undo_until": action.undo_until}


def listed(lines: Sequence[str]) -> list[str]:
    shown = [shortened(line, LONGEST_MESSAGE) for line in lines[:MAX_LISTED]]
    return [*shown, f"and {len(lines) - len(shown):,} more"] if len(lines) > len(shown) else shown


def glanced(row: RowChange) -> RowChange:
    return row.model_copy(
        update={side: sample_row(getattr(row, side)) for side in ("key", "before", "after")}
    )


def glanced_conflict(conflict: RowConflict) -> RowConflict:
    values = conflict.model_dump(include={"before", "after", "present"}, exclude_unset=True)
    return conflict.model_copy(update={"key": sample_row(conflict.key)} | (sample_row(values) or {}))


def trimmed(preview: Preview) -> Preview:
    """A drop of a whole schema can reach thousands of objects, and a sample can hold a large document."""
    more = len(preview.tables) - MAX_LISTED
    return preview.model_copy(
        update={
            "reasons": listed(preview.reasons) + ([f"it changes {more:,} more tables"] if more > 0 else []),
            "tables": preview.tables[:MAX_LISTED],
            "schema_changes": listed(preview.schema_changes),
            "sample": list(map(glanced, preview.sample)),
        }
    )


def result(answer: BaseModel, *, is_error: bool = False) -> CallToolResult:
    """The text repeats the structured content, since many clients show the model only that."""
    content = answer.model_dump(mode="json")
    reply = CallToolResult(
        content=[TextContent(text=answer.model_dump_json())], structured_content=content, is_error=is_error
    )
    if isinstance(answer, Reply | TaskReply) and answer.tier and not is_error:
        stated = {"version": FORMAT_VERSION} | {key: content[key] for key in ("tier", "handle", "undo_until")}
        if answer.undo_until:
            stated["undo"] = {"tool": "undo", "arguments": {"handle": answer.handle}}
        reply.meta = {REVERSIBILITY: stated}
    return reply


def failure(error: psycopg.Error | Problem | OSError) -> CallToolResult:
    """Text alone: some clients check even an error's structured content against the tool's schema."""
    text = shortened(" ".join([_for_a_model(error), *getattr(error, "__notes__", ())]), _MAX_ERROR_LENGTH)
    return CallToolResult(content=[TextContent(text=text)], is_error=True)


def _for_a_model(error: psycopg.Error | Problem | OSError) -> str:
    if isinstance(error, Unreachable):
        return f"{error.cause} Nothing was run. Try again shortly, and tell the person if it lasts."
    if isinstance(error, Problem | OSError):
        return str(error)
    state, cause = error.sqlstate or "", sentence(error.diag.message_primary or str(error).partition("\n")[0])
    if isinstance(error, psycopg.OperationalError) and state[:3] in ("", "57P", "080"):
        return f"The connection was lost: {cause} {_LOST}"
    advice = (
        f"{cause} {error.diag.message_hint or _NEXT_STEPS[state]}" if state in _NEXT_STEPS else explain(error)
    )
    if isinstance(error, errors.Conflict) and (conflicts := error.conflicts) and conflicts[0].next:
        shown = [
            glanced_conflict(each).model_dump_json(exclude_unset=True) for each in conflicts[:_MAX_CONFLICTS]
        ]
        which = "The first conflicts" if len(conflicts) > len(shown) else "In the way"
        step = _AFTER_A_CONFLICT.get(conflicts[0].next, _ONLY_A_PERSON)
        advice = "\n".join(
            [f"Nothing was changed, since later work is in the undo's way. {step} {which}:", *shown]
        )
    return f"{type(error).__name__} ({state}): {advice}" if state else advice


def unknown_arguments(tool: str, given: Sequence[str], known: Sequence[str]) -> BadInput:
    return BadInput(
        f"{tool} has no argument {shortened(', '.join(given), 200)}. Nothing was run. "
        f"Its arguments are: {', '.join(known)}."
    )
