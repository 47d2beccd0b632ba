"""Postgres's own errors and types. Every driver uses psycopg's public classes for them, as `errors` does."""

from contextlib import suppress
from typing import Any, cast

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


def error_for(sqlstate: str, text: str) -> AnyError:
    """An error that a driver raises in the server's place."""
    return psycopg.errors.lookup(sqlstate)(text)


def error_from_fields(fields: dict[int, bytes], encoding: str) -> AnyError:
    """The server's error, with its `fields` kept so that it can be passed on unchanged."""
    kind: type[Any] = psycopg.DatabaseError
    with suppress(KeyError):
        kind = psycopg.errors.lookup(fields[pq.DiagnosticField.SQLSTATE].decode())
    text = fields[pq.DiagnosticField.MESSAGE_PRIMARY].decode(encoding, "replace")
    error = kind(text, info=fields, encoding=encoding)
    error.fields = fields
    return cast(AnyError, error)
