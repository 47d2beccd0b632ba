"""Moved to undodb._shared.dsn."""

from undodb._shared.dsn import conninfo, unreachable, url_for

__all__ = ["conninfo", "unreachable", "url_for"]
