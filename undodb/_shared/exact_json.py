"""JSON that keeps every digit of a number, which a float would not."""

import json
import re
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

_DEEPEST = 100
_STRINGS_AND_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"|[][{}]')


def loads(data: str | bytes) -> Any:
    text = data if isinstance(data, str) else data.decode()
    return json.loads(_flattened(text), parse_float=Decimal, parse_int=_integer)


def _flattened(text: str) -> str:
    """Turn what nests very deep into a string. Postgres takes depths that overflow Python's stack."""
    if text.count("[") + text.count("{") <= _DEEPEST:
        return text
    pieces, depth, start = [], 0, 0
    for token in _STRINGS_AND_BRACKETS.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == _DEEPEST + 1:
                pieces.append(text[start : token.start()])
                start = token.start()
        elif token[0] in "]}":
            depth -= 1
            if depth == _DEEPEST:
                pieces.append(json.dumps(text[start : token.end()]))
                start = token.end()
    return "".join([*pieces, text[start:]])


def _integer(digits: str) -> int | Decimal:
    return int(digits) if len(digits) < 20 else Decimal(digits)  # int() refuses thousands of digits.


def dumps(value: object, *, only_ascii: bool = True) -> str:
    try:
        return _dumps(value, only_ascii)
    except RecursionError:
        return json.dumps(value, ensure_ascii=only_ascii, default=str)


def _dumps(value: object, only_ascii: bool) -> str:
    match value:
        case BaseModel():
            return _dumps(dict(value), only_ascii)
        case dict():
            pairs = [f"{_dumps(key, only_ascii)}: {_dumps(item, only_ascii)}" for key, item in value.items()]
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join([_dumps(item, only_ascii) for item in value])}]"
        case Decimal():
            return str(value) if value.is_finite() else f'"{value}"'
        case datetime():
            return f'"{value.isoformat()}"'
    return json.dumps(value, ensure_ascii=only_ascii)
