"""A tool's checks against the database, and the read-only queries that they and the verifier make."""

import json
import re
from collections.abc import Mapping
from typing import Any

import psycopg

from undodb.errors import Refused
from undodb.gate import scopes, wire
from undodb.gate.flows import AnyConnection, Flow
from undodb.gate.wire import Command, Result

Check = str | Mapping[str, str]
"""A query that gives one boolean, or several under the words for what each ensures."""

_PLACEHOLDER = re.compile(r"%%|%\((\w+)\)s")
_BOOLEAN = 16
_READ_ONLY = Command(
    b"""SELECT pg_catalog.set_config('transaction_read_only', 'on', true),
               pg_catalog.set_config('statement_timeout', '10s', true)""",
    is_own=True,
)


def read_only(conn: AnyConnection, *commands: Command) -> Flow[Result]:
    """The last command's result. Nothing lasts, and an error leaves the caller's transaction usable."""
    yield wire.settle(conn)
    scope = scopes.TRANSACTION if conn._is_idle else scopes.SAVEPOINT
    was_aborted = conn._is_aborted
    try:
        results = yield wire.exchange(conn, [scope.opening, _READ_ONLY, *commands], prepare=False)
    except psycopg.Error:
        if not was_aborted:
            yield scopes.discard(conn, scope)
        raise
    yield scopes.discard(conn, scope)
    last: Result = results[-1]
    return last


def problem(check: object) -> str | None:
    """Why this cannot be a tool's `check`."""
    queries = list(check.values()) if isinstance(check, Mapping) else [check]
    if not all(isinstance(each, str) and each.strip() for each in queries):
        return "give check= an SQL query that gives one boolean, or a dict of them under their meanings"
    if any("%s" in _PLACEHOLDER.sub("", str(each)) for each in queries):
        return "its check names an argument as %(name)s, and a percent sign as %%"
    return None


def require(conn: AnyConnection, tool: str, check: Check | None, arguments: Mapping[str, Any]) -> Flow[None]:
    """Raise `Refused` unless each query gives true. A time-out or a lost connection raises as it is."""
    named = {" ".join(check.split())[:200]: check} if isinstance(check, str) else check or {}
    for meaning, query in named.items():
        text, names = _numbered(query)
        command = wire.own(conn, text.encode(conn._encoding), *(_parameter(arguments.get(n)) for n in names))
        try:
            result = yield from read_only(conn, command._replace(is_own=False))
        except psycopg.OperationalError:
            raise
        except psycopg.Error as error:
            raise Refused(
                f"{tool} was not called, since its check failed ({error.diag.message_primary}): {meaning}"
            ) from error
        if result.nfields != 1 or result.ftype(0) != _BOOLEAN or result.ntuples > 1:
            raise Refused(f"{tool} was not called, since its check must give one boolean: {meaning}")
        if not result.ntuples or result.get_value(0, 0) != b"t":
            raise Refused(f"{tool} was not called, since its check does not hold: {meaning}")


def _numbered(query: str) -> tuple[str, list[str]]:
    """Each use gets a parameter of its own, so that Postgres infers its type from where it stands."""
    names: list[str] = []

    def number(found: re.Match[str]) -> str:
        if found[1] is None:
            return "%"
        names.append(found[1])
        return f"${len(names)}"

    return _PLACEHOLDER.sub(number, query), names


def _parameter(value: object) -> object:
    if isinstance(value, list | tuple):
        return wire.array(value)
    return json.dumps(value, default=str) if isinstance(value, dict) else value
