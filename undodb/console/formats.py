"""The templates, and how values are written in them. Whatever they print is escaped, and made visible."""

import re
from collections.abc import Container
from datetime import datetime
from pathlib import Path

import jinja2
from markupsafe import Markup, escape
from rich.filesize import decimal

from undodb._shared import exact_json, text, times
from undodb._shared.database import Row
from undodb.admin.scripts import VERSION


def _readable(value: object) -> object:
    """Writes control and bidi characters as escapes, so that no text can pass for another."""
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return "" if value is None else value
    # A lone CR ends a SQL comment, so what follows it starts a line.
    lines = re.split(r"\r?\n|(?<=\r)(?!\n)", value)
    return "\n".join("\t".join(map(text.visible, line.split("\t"))) for line in lines)


def _relative(moment: datetime, now: datetime) -> str:
    seconds = (moment - now).total_seconds()
    return (
        f"in {times.span(seconds)}"
        if seconds >= 1
        else f"{times.span(-seconds)} ago"
        if seconds <= -5
        else "just now"
    )


def _local(moment: datetime | str, form: str) -> str:
    return (datetime.fromisoformat(moment) if isinstance(moment, str) else moment).astimezone().strftime(form)


def _local_times(message: str) -> str:
    """The database writes "at" and a time in UTC into its messages. Other times on a page are local."""
    return re.sub(r"(?<=\bat )\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[+-]\d\d(:\d\d)?", _local_match, message)


def _local_match(found: re.Match[str]) -> str:
    try:
        return times.shown(datetime.fromisoformat(found[0]))
    except (ValueError, OverflowError):
        return found[0]


def _paused_as(row: Row, pauses: Container[str]) -> str | None:
    return next((name for name in (row["actor"], row["db_user"]) if name in pauses), None)


def _sentence(words: str) -> str:
    """A name at the start, such as send_email or public.orders, keeps its case."""
    starts_with_name = re.match(r"\w*(_|\.\w)", words)
    return text.sentence(_local_times(words if starts_with_name else words[:1].upper() + words[1:]))


TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    finalize=_readable,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals |= {"version": VERSION, "zone": lambda: datetime.now().astimezone().tzname()}
TEMPLATES.filters |= {
    "counted": text.counted,
    "extent": text.extent,
    "gravest": text.gravest,
    "json": lambda value: exact_json.dumps(value, only_ascii=False),
    "local": _local,
    "local_times": _local_times,
    "number": "{:,}".format,
    "paused_as": _paused_as,
    "percentage": text.percentage,
    "relative": _relative,
    "sentence": _sentence,
    "shortened": text.shortened,
    "size": decimal,
    "timestamp": times.shown,
    "verbatim": escape,  # For a form's field, which must come back as it was.
}
