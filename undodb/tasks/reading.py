"""What a task has read, so that its verifier can tell where an address or a sum came from."""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

from pydantic import BaseModel

from undodb.gate.wire import TEXT, Result

KEPT_FOR_IT = re.compile(r"mail|account|iban|wallet|phone|url|link|website|homepage", re.IGNORECASE)
"""The names of columns and fields whose job is to hold an address, an account or a link."""

_NUMBER_TYPES = frozenset({20, 21, 23, 700, 701, 1700})
_MOST_VALUES = 200_000
_MOST_CHARACTERS = 8_000_000
_DEEPEST = 30


class Reading:
    """It stays in the process's memory, and goes with the task."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        """In lower case."""
        self.kept: set[str] = set()
        """What tools gave in a field that is kept for an address or the like."""
        self.numbers: set[Decimal] = set()
        self.is_cut = False
        """It read more than is noted here."""
        self._values = self._characters = 0

    def note_results(self, results: Sequence[Result], encoding: str) -> None:
        for result in results:
            for column in range(result.nfields):
                cells = [
                    bytes(cell).decode(encoding, "replace")
                    for row in range(min(result.ntuples, _MOST_VALUES))
                    if not self.is_cut and (cell := result.get_value(row, column)) and self._fits(len(cell))
                ]
                if result.ftype(column) not in _NUMBER_TYPES:
                    self.texts.update(map(str.lower, cells))
                elif result.fformat(column) == TEXT:
                    numbers = [number for number in map(Decimal, cells) if number.is_finite()]
                    self.numbers.update([*numbers, sum(numbers, Decimal())])

    def note(self, value: object, field: str = "", depth: int = 0) -> None:
        if isinstance(value, BaseModel) or hasattr(value, "__dataclass_fields__"):
            value = getattr(value, "__dict__", None) or repr(value)
        if isinstance(value, bytes):
            value = value[: _MOST_CHARACTERS + 1].decode(errors="replace")
        if depth > _DEEPEST or not self._fits(len(value) if isinstance(value, str) else 0):
            self.is_cut = True
        elif isinstance(value, str):
            is_kept = KEPT_FOR_IT.search(field) and len(value.split()) == 1
            (self.kept if is_kept else self.texts).add(value.lower())
        elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            self.numbers.update(filter(Decimal.is_finite, [Decimal(str(value))]))
        elif isinstance(value, Mapping):
            for name, item in value.items():
                self.note(item, str(name), depth + 1)
        elif isinstance(value, list | tuple | set):
            for item in value:
                self.note(item, field, depth + 1)

    def _fits(self, characters: int) -> bool:
        self._values += 1
        self._characters += characters
        self.is_cut |= self._values > _MOST_VALUES or self._characters > _MOST_CHARACTERS
        return not self.is_cut
