"""Undo for what AI agents write to Postgres."""

from undodb.errors import Error

__all__ = ["Error"]
