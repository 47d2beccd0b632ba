"""The command that `undodb run` starts: its environment, its signals and its exit status."""

import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from psycopg import pq

from undodb.drivers.proxy.upstream import Upstream

_KEPT_OPTIONS = (b"options", b"application_name", b"client_encoding", b"connect_timeout")
_OWN_SECRETS = ("UNDODB_DSN", "UNDODB_APPROVER_DSN", "UNDODB_PROXY_PASSWORD", "PGSERVICEFILE")
_URL = re.compile(r"\s*(postgres(?:ql)?(?:\+\w+)?)://")
_NAMES_SOMETHING = re.compile(r"(USER|NAME|DB|DATABASE|HOST|SCHEMA)$", re.IGNORECASE)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_TYPED = (signal.SIGINT, signal.SIGQUIT)


def environment(inherited: Mapping[str, str], url: str, real: Upstream) -> dict[str, str]:
    """Every URL of the real database becomes the proxy's, and whatever else has its password is left out."""
    of_libpq = (each for each in pq.Conninfo.get_defaults() if each.keyword not in _KEPT_OPTIONS)
    dropped = {*_OWN_SECRETS, *(each.envvar.decode() for each in of_libpq if each.envvar)}
    given = {"DATABASE_URL": url}
    for name, value in inherited.items():
        scheme = _URL.match(value)
        if scheme and name not in dropped and (name == "DATABASE_URL" or _leads_to(value, real)):
            given[name] = scheme[1] + url.removeprefix("postgresql")  # It may name the driver to use.
        elif name not in dropped and name not in given and not _reveals(name, value, real):
            given[name] = value
    parts = urlsplit(url)
    return given | {
        "PGHOST": str(parts.hostname),
        "PGPORT": str(parts.port),
        "PGUSER": real.user,
        "PGPASSWORD": str(parts.password),
        "PGDATABASE": real.database,
        "PGSSLMODE": "disable",
    }


def _leads_to(url: str, real: Upstream) -> bool:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        hosts = _LOOPBACK if real.host in _LOOPBACK else (real.host.lower(),)
        is_same_server = parts.hostname in hosts and (parts.port or 5432) == real.port
        return is_same_server and unquote(parts.path[1:]) == real.database
    return False


def _reveals(name: str, value: str, real: Upstream) -> bool:
    """A weak password may also be a role's name or part of a path, so its place counts too."""
    if not (password := os.fsdecode(real.password)):
        return False
    if value.strip() == password:
        return not _NAMES_SOMETHING.search(name)
    secret = re.escape(password)
    in_place = re.compile(rf":{secret}@|(?i:password|pwd)[\"']?\s*[=:]\s*[\"']?{secret}")
    return bool(in_place.search(value) or in_place.search(unquote(value)))


def run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the status as a shell would give it."""
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _TYPED and _is_in_foreground()):  # The terminal sends those to both of us.
            child.send_signal(number)

    heeded = (number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN)
    handlers = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        child = subprocess.Popen(command, env=variables, close_fds=False)
        for number in early:
            child.send_signal(number)
        status = child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
