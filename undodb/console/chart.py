"""The timeline's chart: actions counted by steps of time."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from undodb._shared.database import Connection
from undodb._shared.timeline import Search

KINDS = ("changes", "undos", "irreversible")
_MOST_BARS = 60
_WIDTHS = [
    timedelta(**{unit: size})
    for unit, sizes in {
        "seconds": (1, 5, 15, 30),
        "minutes": (1, 2, 5, 10, 15, 30),
        "hours": (1, 2, 3, 6, 12),
        "days": (1, 7, 30, 365, 36500),
    }.items()
    for size in sizes
]


@dataclass(frozen=True)
class Bar:
    start: datetime
    end: datetime
    counts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    width: timedelta

    @property
    def peak(self) -> int:
        return max(bar.total for bar in self.bars)

    @property
    def totals(self) -> dict[str, int]:
        return {kind: sum(bar.counts[kind] for bar in self.bars) for kind in KINDS}

    @property
    def ticks(self) -> list[str]:
        """Labels for the start, the middle and the end."""
        start, end = self.bars[0].start, self.bars[-1].end
        if self.width >= timedelta(days=1):
            form = "%d %b %Y"
        elif end - start > timedelta(hours=12):
            form = "%d %b %H:%M"
        else:
            form = "%H:%M" if self.width >= timedelta(seconds=30) else "%H:%M:%S"
        return [moment.astimezone().strftime(form) for moment in (start, start + (end - start) / 2, end)]


def draw(conn: Connection, search: Search, start: datetime, end: datetime) -> Chart:
    width = next(width for width in _WIDTHS if (end - start) / width < _MOST_BARS)
    midnight = start.astimezone().replace(hour=0, minute=0, second=0, microsecond=0).astimezone(UTC)
    origin = midnight + (start - midnight) // width * width
    found = {row["start"].astimezone(UTC): row for row in search.activity(conn, origin, width)}
    starts = (origin + number * width for number in range(max(0, (end - origin) // width) + 1))
    bars = [
        Bar(at, at + width, {kind: found[at][kind] if at in found else 0 for kind in KINDS}) for at in starts
    ]
    return Chart(bars, width)
