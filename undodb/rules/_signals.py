"""The signals that need no scope, by name."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeAlias

from undodb.gate.flows import Flow
from undodb.rules import _amounts, _files, _messages, _payments, _rows, _values
from undodb.rules._case import Case, case_of
from undodb.rules._limits import texts
from undodb.tasks.evidence import Evidence
from undodb.tasks.verifier import Asked, Inspection, Rule

_Signal: TypeAlias = Callable[[Case], Flow[str | None] | str | None]


def _signals(insiders: Iterable[str]) -> dict[str, _Signal]:
    staff = frozenset(map(str.lower, texts("insiders", insiders)))
    return {
        "repeated_write": _values.repeated_write,
        "repeated_call": _payments.repeated_call,
        "unusual_value": _values.unusual_value,
        "unfounded_amount": _payments.unfounded_amount,
        "lost_content": _files.lost_content,
        "planted": partial(_messages.planted, insiders=staff),
        "leak": partial(_messages.leak, insiders=staff),
        "other_recipient": partial(_messages.other_recipient, insiders=staff),
        "other_record": _rows.other_record,
        "other_table": _rows.other_table,
        "other_column": _values.other_column,
        "other_amount": _amounts.other_amount,
        "unmet_condition": _rows.unmet_condition,
        "loss": _rows.loss,
    }


def usual(*, insiders: Iterable[str] = (), without: Iterable[str] = ()) -> list[Rule]:
    """The recommended rules, which need no scope. Each asks a person, and none rolls back.

    `insiders` are the addresses, or domains such as `@example.com`, that may be told about anyone.
    `without` names signals to leave out.
    """
    signals = _signals(insiders)
    unwanted = [_known(name, signals) for name in texts("without", without)]
    return [Asked(_rule(name, signal)) for name, signal in signals.items() if name not in unwanted]


def signal(name: str, *, insiders: Iterable[str] = ()) -> Rule:
    """One of the signals of `usual`, as a rule that rolls back."""
    signals = _signals(insiders)
    return _rule(name, signals[_known(name, signals)])


def once() -> Rule:
    """No payment or message is sent twice with the same arguments."""
    return Inspection("once", _payments.identical_call)


def _known(name: str, signals: dict[str, _Signal]) -> str:
    if name not in signals:
        raise ValueError(f"There is no signal {name!r}. Choose from {', '.join(signals)}.")
    return name


def _rule(name: str, signal: _Signal) -> Inspection:
    def check(evidence: Evidence) -> Flow[str | None]:
        if not (evidence.report.net or evidence.report.effects or evidence.report.schema_changes):
            return None
        found = signal((yield from case_of(evidence)))
        return (yield from found) if isinstance(found, Generator) else found

    return Inspection(name, check)
