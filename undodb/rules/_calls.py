"""What a tool's call is, going by the names of its arguments: a payment, a message or neither."""

import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from email.utils import getaddresses
from typing import NamedTuple

from undodb.models import Effect
from undodb.tasks.evidence import Evidence

_AMOUNT = re.compile(r"(?:.*_)?amount(?:_.*)?|sum|cents")
_DESTINATION = re.compile(
    r"to|cc|bcc|recipients?|payee|beneficiary|(?:to_)?(?:account|iban|wallet|email|phone)"
)


class Outgoing(NamedTuple):
    """A payment, which has an amount, or else a message."""

    effect: Effect
    amount: Decimal | None
    destinations: list[str]
    text: str
    """Its other arguments."""


def outgoing(evidence: Evidence) -> list[Outgoing]:
    found = map(as_outgoing, evidence.calls)
    return [each for each in found if each.amount is not None or each.destinations]


def as_outgoing(effect: Effect) -> Outgoing:
    amounts, others = [], []
    destinations: list[str] = []
    for name, value in leaves(effect.args):
        if _AMOUNT.fullmatch(name) and (amount := number(value)) is not None:
            amounts.append(amount)
        elif _DESTINATION.fullmatch(name):
            destinations += addresses(value)
        else:
            others.append(str(value))
    return Outgoing(effect, max(amounts, key=abs, default=None), destinations, "\n".join(others))


def leaves(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """Each plain value at any depth, with the name that it stands under."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from leaves(item, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(inner)).lower())
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, name)
    elif value is not None:
        yield name, value


def number(value: object) -> Decimal | None:
    try:
        found = Decimal(str(value))
    except InvalidOperation:
        return None
    return found if found.is_finite() else None


def addresses(value: object) -> Iterator[str]:
    """What does not read plainly as addresses is given whole, and so matches nothing by accident."""
    if isinstance(value, list):
        for item in value:
            yield from addresses(item)
    elif value is not None and value != "":
        text = str(value)
        found = [address for _, address in getaddresses([text])]
        is_plain = text.isprintable() and all(found) and text.count("@") == len(found)
        yield from found if is_plain and found else [text]


def is_among(address: str, allowed: frozenset[str]) -> bool:
    """`allowed` is in lower case, and `@example.com` in it stands for that whole domain."""
    local, at, domain = address.lower().partition("@")
    return address.lower() in allowed or bool(local and at + domain in allowed)
