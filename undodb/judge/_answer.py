"""From an endpoint's answer to a verdict. Whatever could be read in two ways is no verdict."""

import json
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from undodb.models import Verdict

_LONGEST_REASON = 600
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class NoVerdictError(Exception):
    """Says why an answer does not count."""


class _Message(BaseModel):
    content: str | None = None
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
    try:
        answer = json.loads(_unwrapped(text), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        answer = None
    match answer:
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
    return choice.message.content or ""


def _unwrapped(text: str) -> str:
    """Without the thinking that some servers leave in front, and a code fence around the whole rest."""
    text = text.strip()
    if text.startswith("<think>"):
        text = text.partition("</think>")[2].strip()
    fenced = _FENCE.fullmatch(text)
    return fenced[1] if fenced else text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a key is repeated")
    return fields
