"""What a benchmark reports, and the Markdown table that shows it."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One quantity, measured once in each round."""

    samples: Sequence[float]
    unit: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def __truediv__(self, other: "Figure") -> "Figure":
        """Divides round by round, which cancels whatever slowed the whole machine in that round.

        Only the rounds that both took part in count.
        """
        return Figure([ours / theirs for ours, theirs in zip(self.samples, other.samples, strict=False)])

    def __str__(self) -> str:
        text = f"{_number(self.median)} {self.unit}".rstrip()
        if len(self.samples) < 2:
            return text
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return f"{text} ({_number(low)} to {_number(high)})"


@dataclass(frozen=True)
class Row:
    """A line of the table. Its target, if it has one, bounds the figure's median."""

    measure: str
    figure: Figure | None  # None where this machine cannot measure it
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self) -> str:
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return ", ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)

    @property
    def verdict(self) -> str:
        if self.figure is None or not self.target:
            return ""
        too_low = self.at_least is not None and self.figure.median < self.at_least
        too_high = self.at_most is not None and self.figure.median > self.at_most
        return "**missed**" if too_low or too_high else "held"


def table(rows: Iterable[Row], *, verdicts: bool) -> str:
    lines = [["measure", "median (quartiles)", "target", "verdict"], ["---"] * 4]
    lines += [
        [row.measure, str(row.figure or "not measured"), row.target, row.verdict if verdicts else ""]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
