"""Which database a command means. No message here repeats a DSN, since it may hold a password."""

import os
import re
from urllib.parse import quote, urlencode

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from undodb._shared.problems import Unreachable
from undodb._shared.text import sentence

_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(.*)", re.DOTALL)
_CONNECT_SECONDS = 10
_ROUTING = ("sslmode", "sslrootcert", "sslnegotiation", "channel_binding", "options")
_OWN_ROLE = re.compile(r"(?:^|\s)(?:-c\s*|--)(?:role|session[_-]authorization)=(?:\\.|\S)*")


def _source(given: str | None) -> tuple[str, str]:
    if given is not None:
        return "--dsn", given
    for name in ("UNDODB_DSN", "DATABASE_URL"):
        if found := os.environ.get(name):
            return name, found
    return "libpq's PG variables", ""


def conninfo(given: str | None) -> str:
    name, text = _source(given)
    if given is not None and not given.strip():
        # Usually an unset shell variable, and falling back could reach the wrong database.
        raise Unreachable("--dsn is empty.", "Give it a connection string, or leave it out.")
    malformed = Unreachable(
        f"{name} is not a valid connection string.",
        "Write postgresql://user@host:port/database, with special characters percent-encoded, or "
        "key=value pairs.",
    )
    if url := _URL.fullmatch(text.strip()):
        # libpq would take part of a password with a bare @ or / for the host, and print it.
        authority, _, path = url[1].partition("/")
        if authority.count("@") > 1 or "@" in path.partition("?")[0]:
            raise malformed
        text = f"postgresql://{url[1]}"
    try:
        settings = conninfo_to_dict(text)
    except (psycopg.ProgrammingError, UnicodeError):
        raise malformed from None
    if not re.fullmatch(r"[\d, ]*", str(settings.get("port", ""))):
        raise malformed
    if "PGCONNECT_TIMEOUT" not in os.environ:
        settings.setdefault("connect_timeout", _CONNECT_SECONDS)
    settings.update(client_encoding="UTF8", fallback_application_name="undodb")
    return make_conninfo("", **settings)


def unreachable(given: str | None, error: psycopg.Error) -> Unreachable:
    reason = str(error).strip().partition("\n")[0]
    reason = re.sub(r"^connection (failed|is bad): |connection to server (?=at|on)|FATAL: +", "", reason)
    name, text = _source(given)
    step = f"Check {name}, and that the server runs." if text else "Pass --dsn, or set UNDODB_DSN."
    return Unreachable(f"Cannot connect: {sentence(reason)}", step)


def url_for(info: psycopg.ConnectionInfo, user: str, password: str, *, login_role: str) -> str:
    """A URL for another role on this connection's database. It takes none of this role's credentials.

    `login_role` is this role as the server knows it. A pooler may route by what the user's name adds to that,
    as in `postgres.tenant`, or by `options`.
    """
    kept = {name: value for name, value in info.get_parameters().items() if name in _ROUTING}
    if options := _OWN_ROLE.sub("", kept.pop("options", "")).strip():
        kept["options"] = options
    if re.match(f"{re.escape(login_role)}[.@|]", info.user):
        user += info.user.removeprefix(login_role)
    host = f"[{info.host}]" if ":" in info.host else quote(info.host, safe="")
    login = f"{quote(user, safe='')}:{quote(password, safe='')}"
    query = f"?{urlencode(kept, quote_via=quote)}" if kept else ""
    return f"postgresql://{login}@{host}:{info.port}/{quote(info.dbname, safe='')}{query}"
