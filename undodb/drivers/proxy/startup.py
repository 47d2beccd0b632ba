"""A client's first messages: TLS, the password, and the settings that it asks for."""

import re
import ssl
from typing import NamedTuple

from undodb.classify import protected_setting
from undodb.drivers.proxy import messages, scram
from undodb.drivers.proxy.channels import Channel
from undodb.drivers.proxy.messages import INT32, Fatal, Violation, message

_LONGEST_MESSAGE = 10_000  # as in Postgres
_NOT_SETTINGS = ("user", "database", "options", "replication")
# These work only at the start, where the gate would never see a SET.
_ONLY_AT_START = re.compile(r"\w+_preload_libraries|ignore_system_indexes")
_OPTION = re.compile(rb"\s*(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)\s*", re.DOTALL)


class Cancel(NamedTuple):
    key: bytes


class Greeting(NamedTuple):
    user: bytes
    database: bytes
    parameters: dict[bytes, bytes]


def read_greeting(client: Channel, tls: ssl.SSLContext | None, *, needs_tls: bool) -> Greeting | Cancel:
    asked: set[int] = set()
    while True:
        (length,) = INT32.unpack(client.read(4))
        if not 8 <= length <= _LONGEST_MESSAGE:
            raise Violation("no Postgres start-up message")
        (code,), body = INT32.unpack(client.read(4)), client.read(length - 8)
        if code == messages.CANCEL_REQUEST:
            return Cancel(body)
        if code not in (messages.TLS_REQUEST, messages.GSS_REQUEST) or code in asked:
            break
        asked.add(code)
        accepted = tls if code == messages.TLS_REQUEST else None
        client.write(b"S" if accepted else b"N")
        client.flush()
        if accepted:
            client.start_tls(accepted, None)
    if code >> 16 != 3:
        raise Violation(f"a start-up message of version {code >> 16}")
    if needs_tls and not isinstance(client.socket, ssl.SSLSocket):
        raise Fatal("28000", "This proxy takes only TLS connections. Add sslmode=require to the DSN.")
    words = body.split(b"\0")
    if len(words) % 2 or words[-2:] != [b"", b""] or not all(words[:-2:2]):
        raise Violation("a malformed start-up message")
    parameters = dict(zip(words[:-2:2], words[1:-2:2], strict=True))
    extensions = [name for name in parameters if name.startswith(b"_pq_.")]
    if extensions or code != messages.VERSION:
        declined = INT32.pack(len(extensions)) + b"".join(name + b"\0" for name in extensions)
        client.write(message(b"v", INT32.pack(messages.VERSION) + declined))
    user = parameters.pop(b"user", b"")
    database = parameters.pop(b"database", b"") or user
    return Greeting(user, database, {name: parameters[name] for name in parameters if name not in extensions})


def authenticate(client: Channel, keys: scram.Keys) -> None:
    def reply_to(step: int, text: bytes) -> bytes:
        client.write(message(b"R", INT32.pack(step) + text))
        client.flush()
        kind, body = client.message(_LONGEST_MESSAGE)
        if kind != ord("p"):
            raise Violation("another message in place of the password")
        return body

    mechanism, first = messages.strings(reply_to(10, scram.MECHANISM + b"\0\0"), 1)
    if mechanism != scram.MECHANISM:
        raise Violation(f"a login other than {scram.MECHANISM.decode()}")
    conversation = scram.as_server(keys, first[4:])
    try:
        conversation.send(reply_to(11, next(conversation)))
    except StopIteration as proved:
        client.write(message(b"R", INT32.pack(12) + proved.value))
    except ValueError:
        raise Fatal(
            "28P01", "password authentication failed. Use the proxy's own password, not the database's."
        ) from None


def checked_settings(parameters: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """The session's settings, those in `options` included. It refuses what the gate would refuse a SET."""
    given = dict(parameters)
    if given.pop(b"replication", b"off").lower() not in (b"off", b"false", b"no", b"0"):
        raise Fatal(
            "UD005", "A replication connection would get round the gate. Make it to the database itself."
        )
    settings = _in_options(given.pop(b"options", b"").strip()) | given
    for encoded, value in settings.items():
        name = encoded.decode("latin-1").lower()
        if name in _NOT_SETTINGS or _ONLY_AT_START.fullmatch(name):
            raise Fatal("UD005", f"A client of the proxy may not set {name}. Leave it out.")
        if refusal := protected_setting(name, value.decode("latin-1")):
            raise Fatal("UD005", refusal)
    return settings


def _in_options(options: bytes) -> dict[bytes, bytes]:
    settings, at = {}, 0
    while at < len(options):
        if not (found := _OPTION.match(options, at)):
            raise Fatal("UD005", "The proxy takes only settings in options. Write each as -c name=value.")
        settings[found[1].replace(b"-", b"_")] = re.sub(rb"\\(.)", rb"\1", found[2], flags=re.DOTALL)
        at = found.end()
    return settings
