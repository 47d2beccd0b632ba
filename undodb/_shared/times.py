"""Times as people type them: `2h`, `14:00`, `yesterday` or ISO 8601."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from undodb._shared.database import Connection, value
from undodb._shared.problems import BadInput
from undodb._shared.text import counted

Moment = datetime | timedelta
"""A time, or how long ago it was."""

_SECONDS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_SPAN = r"(\d+(?:\.\d+)?) *([a-z]+) *"
_DAYS_AGO = {"today": 0, "yesterday": 1}
_LONGEST = timedelta(days=36500)


def parse(text: str, *, or_yesterday: bool = False, is_end: bool = False) -> Moment:
    """Read a time. One without a zone is local. A time of day is today's, unless that is still to come.

    A day stands for its first moment, or for its last if it `is_end` of a period.
    """
    cleaned = text.strip()
    try:
        if day := _day(cleaned):
            return datetime.combine(day, time.max if is_end else time.min).astimezone()
        if span := re.fullmatch(f"((?:{_SPAN})+)", cleaned.lower().removesuffix(" ago")):
            seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_SPAN, span[1]))
            return min(timedelta(seconds=seconds), _LONGEST)
        if clock := re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", cleaned):
            now = datetime.now().astimezone()
            today = datetime.combine(now.date(), time(int(clock[1]), int(clock[2]), int(clock[3] or 0)))
            is_ahead = today.astimezone() > now
            return (today - timedelta(days=1) if is_ahead and or_yesterday else today).astimezone()
        return datetime.fromisoformat(cleaned.upper()).astimezone()
    except (ValueError, KeyError, OverflowError):
        raise BadInput(
            f"'{text}' is not a time. Write 2h, 14:00, yesterday or ISO 8601, such as 2030-01-31T14:00."
        ) from None


def _day(text: str) -> date | None:
    if text.lower() in _DAYS_AGO:
        return datetime.now().astimezone().date() - timedelta(days=_DAYS_AGO[text.lower()])
    with suppress(ValueError):
        return date.fromisoformat(text)
    return None


def resolve(conn: Connection, moment: Moment) -> datetime:
    """Count back from the server's clock, which is the one that stamped the history."""
    if isinstance(moment, datetime):
        return moment
    return datetime.fromtimestamp(
        value(conn, "SELECT extract(epoch FROM now())::float8") - moment.total_seconds()
    ).astimezone()


def shown(moment: datetime) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def span(seconds: float) -> str:
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= size * (2 if unit == "day" else 1):
            return counted(round(seconds / size), unit)
    return counted(int(seconds), "second")
