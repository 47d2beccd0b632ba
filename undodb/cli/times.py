"""Moved to undodb._shared.times."""

from undodb._shared.times import Moment, parse, resolve, shown

__all__ = ["Moment", "parse", "resolve", "shown"]
