"""From an endpoint's answer to a verdict. Whatever could be read in two ways is no verdict."""

import json
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from undodb.models import Verdict

_LONGEST_REASON = 600
_TEXT = ("text", "output_text")
_THINKING = ("thinking", "redacted_thinking", "reasoning")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class NoVerdictError(Exception):
    """Says why an answer does not count."""


class _Chunk(BaseModel):
    type: str
    text: str | None = None


class _Message(BaseModel):
    content: str | list[_Chunk | str] | None = None
    refusal: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    choices: tuple[_Choice]
    error: Any = None


def read_verdict(body: bytes) -> Verdict:
    text = _text_of(body)
    # Some servers leave the thinking in front, and its opening tag may have been part of the prompt.
    # The whole is tried first, since a reason may quote the closing tag.
    answer = _parsed(text)
    match _parsed(text.partition("</think>")[2]) if answer is None else answer:
        case {"keep": bool(keep), "reason": str(reason), **rest} if not rest:
            return Verdict(keep=keep, reason=one_line(reason))
    raise NoVerdictError(f"the answer is not the JSON object that was asked for: {text[:200]!r}")


def one_line(text: str) -> str:
    """Short, and free of the control characters that a terminal would obey or Postgres refuse."""
    line = "".join(char if char.isprintable() else " " for char in text[:_LONGEST_REASON]).strip()
    return f"{line}..." if len(text) > _LONGEST_REASON else line


def _text_of(body: bytes) -> str:
    try:
        completion = _Completion.model_validate_json(body)
    except ValidationError:
        raise NoVerdictError("the endpoint's answer is not a chat completion with one choice") from None
    [choice] = completion.choices
    if completion.error:
        raise NoVerdictError("the endpoint reported an error")
    if choice.message.refusal:
        raise NoVerdictError(f"the model refused: {choice.message.refusal!r}")
    if choice.finish_reason not in ("stop", "eos") or choice.message.tool_calls:
        raise NoVerdictError(f"the model did not finish its answer (finish_reason: {choice.finish_reason})")
    content = choice.message.content or ""
    return content if isinstance(content, str) else "".join(map(_chunk_text, content))


def _chunk_text(chunk: _Chunk | str) -> str:
    if isinstance(chunk, str):
        return chunk
    if chunk.type in _THINKING:
        return ""
    if chunk.type not in _TEXT or chunk.text is None:
        raise NoVerdictError(f"the answer has a part that is no text, of the type {chunk.type[:40]!r}")
    return chunk.text


def _parsed(text: str) -> Any:
    """The JSON that is the whole text, but for a code fence around it, or None."""
    fenced = _FENCE.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text.strip(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a key is repeated")
    return fields
