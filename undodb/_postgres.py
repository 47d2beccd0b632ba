"""Postgres's own errors and types. Every driver uses psycopg's public classes for them, as `errors` does."""

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer

AnyError = psycopg.Error
"""The base of all errors, the server's and undodb's."""
ProgrammingError = psycopg.ProgrammingError
ActiveSqlTransaction = psycopg.errors.ActiveSqlTransaction
ReadOnlySqlTransaction = psycopg.errors.ReadOnlySqlTransaction
SqlSyntaxError = psycopg.errors.SyntaxError

_TYPES = psycopg.postgres.types
TEXT_TYPES = frozenset(_TYPES[name].oid for name in ("text", "varchar", "name"))
RECORD_TYPES = frozenset({_TYPES["record"].oid, _TYPES["record"].array_oid})


def binary_as_text(oid: int, value: bytes) -> str:
    """For a person. What is no valid value of its type is shown as bytes."""
    try:
        return str(Transformer().get_loader(oid, pq.Format.BINARY).load(value))
    except Exception:
        return str(value)
