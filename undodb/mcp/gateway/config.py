"""What the gateway's file may say."""

import difflib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from undodb._shared import times
from undodb._shared.problems import BadInput
from undodb.mcp.gateway.source import Source
from undodb.models import Tier

_FROM_LOOSE_TO_STRICT = ("safe", "compensable", "irreversible")
_WORDS = {
    "missing": "this key is missing. Add it",
    "dict_type": "this must be a table",
    "model_type": "this must be a table",
    "too_short": "this is empty. Add to it",
}


def _expanded(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if found[1] not in os.environ:
            raise ValueError(f"the environment variable {found[1]} is not set. Set it")
        return os.environ[found[1]]

    return re.sub(r"\$\{(\w+)\}", value, text)


def _duration(given: object) -> timedelta:
    """A number is seconds."""
    with suppress(BadInput):
        text = f"{given}s" if isinstance(given, int | float) else str(given)
        if isinstance(span := times.parse(text), timedelta):
            return span
    raise ValueError('this is no length of time. Write one such as "30s", "5m" or "2h"')


def _name(text: str) -> str:
    if not re.fullmatch(r"[\w-]{0,40}", text, re.ASCII):
        raise ValueError("write this name with up to 40 letters, digits, _ or -")
    return text


def _stripped(given: object) -> object:
    return given.strip().lower() if isinstance(given, str) else given


Expanded = Annotated[str, AfterValidator(_expanded)]
Duration = Annotated[timedelta, BeforeValidator(_duration)]
Name = Annotated[str, AfterValidator(_name)]
ToolTier = Annotated[Literal["safe", "compensable", "irreversible"], BeforeValidator(_stripped)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Condition(_Table):
    """On one argument. A value of another type than it tests for does not meet it."""

    one_of: list[JsonValue] | None = None
    pattern: re.Pattern[str] | None = None
    min: float | None = None
    max: float | None = None
    optional: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_values(cls, given: object) -> object:
        return given if isinstance(given, dict) else {"one_of": given if isinstance(given, list) else [given]}

    def is_met(self, value: Any) -> bool:
        if value is None or value == []:
            return self.optional
        if isinstance(value, list):
            return all(map(self.is_met, value))
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        allowed = [each for each in self.one_of or () if isinstance(each, bool) == isinstance(value, bool)]
        return (
            (self.one_of is None or value in allowed)
            and (self.pattern is None or (isinstance(value, str) and bool(self.pattern.fullmatch(value))))
            and (self.min is None or (is_number and value >= self.min))
            and (self.max is None or (is_number and value <= self.max))
        )


class Case(_Table):
    arguments: dict[str, Condition] = Field(min_length=1)
    tier: ToolTier


class Call(_Table):
    """Of another tool of the same server. See `templates` for its arguments."""

    tool: str
    arguments: dict[str, JsonValue] = Field(default={})


class ToolEntry(_Table):
    tier: ToolTier = "irreversible"
    when: list[Case] = Field(default=[])
    hold: Duration | None = None
    compensate: Call | None = None
    save: Call | None = None
    check: str | dict[str, str] | None = None
    idempotent: bool = False
    key_argument: str | None = None
    volatile: list[str] = Field(default=[])
    hidden: bool = False

    def tier_of(self, /, **arguments: Any) -> Tier:
        for case in self.when:
            if all(condition.is_met(arguments.get(name)) for name, condition in case.arguments.items()):
                return Tier(case.tier)
        return Tier(self.tier)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        tiers = {self.tier, *(case.tier for case in self.when)}
        # Arguments that no case foresaw must get the strictest tier.
        if max(tiers, key=_FROM_LOOSE_TO_STRICT.index) != self.tier:
            raise ValueError(
                "a case in `when` is stricter than `tier`. Make `tier` the strictest, and list the exceptions"
            )
        if "compensable" in tiers and self.compensate is None and self.hold is None:
            raise ValueError("nothing would take a compensable call back. Give it `compensate` or `hold`")
        if self.compensate and "compensable" not in tiers:
            raise ValueError('`compensate` would never be used. Set tier = "compensable"')
        if self.tier == "safe" and self.hold is not None:
            raise ValueError('a safe call is never held. Set tier = "compensable"')
        if self.save and self.hold is not None:
            raise ValueError("what `save` reads would be out of date after the `hold`. Leave one out")
        return self


class ServerEntry(_Table):
    command: Expanded | None = None
    args: list[Expanded] = Field(default=[])
    env: dict[str, Expanded] = Field(default={})
    cwd: Expanded = "."
    url: Expanded | None = None
    headers: dict[str, Expanded] = Field(default={})
    trusted: bool = False
    prefix: Name | None = None
    timeout: Duration = Field(default=timedelta(seconds=60), gt=timedelta())
    tools: dict[str, ToolEntry] = Field(default={})

    @model_validator(mode="after")
    def _has_one_way_in(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give a server either `command` or `url`")
        if stray := self.model_fields_set & ({"args", "env", "cwd"} if self.url else {"headers"}):
            raise ValueError(
                f"`{min(stray)}` does not go with `{'url' if self.url else 'command'}`. Leave it out"
            )
        if self.url and not self.url.strip().lower().startswith(("http://", "https://")):
            raise ValueError("start `url` with https:// or http://")
        return self


class _File(_Table):
    servers: dict[Name, ServerEntry] = Field(min_length=1)


_KEYS = {name for table in _Table.__subclasses__() for name in table.model_fields}


def servers_in(source: Source) -> Mapping[str, ServerEntry]:
    try:
        return _File.model_validate(source.data).servers
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and is the better thing to tell.
        fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    keys = [key for key in fault["loc"] if key != "[key]"]
    message = _WORDS.get(fault["type"], fault["msg"].removeprefix("Value error, ").replace("Input", "this"))
    if fault["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(keys[-1]), _KEYS - {keys[-1]}, 1)
        message = f"there is no such key here. {f'Did you mean `{close[0]}`?' if close else 'Leave it out'}"
    raise source.fault(keys, message)
