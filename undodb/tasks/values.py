"""A tool's arguments and result as JSON, and back."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, SecretStr, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

_BYTES = "$bytes"
_REPR = "$repr"
_HIDDEN = json.dumps(to_jsonable_python(SecretStr("?")))


def to_json(value: object) -> Any:
    """Raises ValueError for what JSON cannot hold."""
    plain = to_jsonable_python(_marked(value))
    json.dumps(plain, allow_nan=False)
    return plain


def tells_apart(value: object) -> bool:
    """Whether its JSON stands for it alone. Every secret has the same."""
    try:
        return _HIDDEN not in json.dumps(to_json(value)) or Reader().survives(value)
    except (ValueError, RecursionError):
        return False


def is_lossy(plain: object) -> bool:
    return f'{{"{_REPR}": ' in json.dumps(plain)


def to_json_anyhow(value: object) -> Any:
    """For a result, which is there whether or not it fits."""
    try:
        return to_jsonable_python(
            _marked(value), fallback=lambda odd: {_REPR: repr(odd)}, inf_nan_mode="strings"
        )
    except (ValueError, RecursionError):
        return {_REPR: type(value).__name__}


def text(plain: object, encoding: str) -> str:
    """Readable where the connection can send it so."""
    readable = json.dumps(plain, ensure_ascii=False)
    try:
        readable.encode(encoding)
    except UnicodeEncodeError:
        return json.dumps(plain)
    return readable


def _marked(value: object) -> object:
    match value:
        case bytes() | bytearray():
            return {_BYTES: base64.b64encode(value).decode()}
        case dict():
            return {key: _marked(item) for key, item in value.items()}
        case list() | tuple():
            return [_marked(item) for item in value]
        case set() | frozenset():  # whose own order differs from one process to the next
            return [_marked(item) for item in sorted(value, key=repr)]
        case Iterator():
            raise ValueError("reading an iterator would use it up")
    return value


def _unmarked(plain: Any) -> Any:
    if isinstance(plain, list):
        return [_unmarked(item) for item in plain]
    if not isinstance(plain, dict):
        return plain
    if plain.keys() == {_BYTES}:
        with suppress(ValueError, TypeError):
            return base64.b64decode(plain[_BYTES], validate=True)
    return {key: _unmarked(item) for key, item in plain.items()}


class Reader:
    """Gives a value from JSON the type of its annotation, where it fits that."""

    def __init__(self, annotation: Any = Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        except PydanticUserError:
            self._adapter = TypeAdapter(Any)

    def read(self, plain: Any) -> Any:
        return self._typed(_unmarked(plain))

    def survives(self, value: Any) -> bool:
        """Whether another process would get the same value."""
        return bool(_marked(self.read(to_json(value))) == _marked(self._typed(value)))

    def _typed(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value)
        except (ValidationError, PydanticUserError):
            return value
