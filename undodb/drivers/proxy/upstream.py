"""Logs in to the database.

libpq works out what the DSN means, with its service and password files. The login is then repeated here,
because libpq does not hand over a connection's messages.
"""

import hashlib
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psycopg

from undodb.admin.install import check_format, installed_format
from undodb.drivers.proxy import messages, scram
from undodb.drivers.proxy.channels import Channel, Closed
from undodb.drivers.proxy.messages import INT32, Fatal, message

_LOGIN_SECONDS = 30
_LONGEST_MESSAGE = 1 << 20
_OK, _CLEARTEXT, _MD5, _SASL = 0, 3, 5, 10
_METHODS = {_OK: "none", _CLEARTEXT: "password", _MD5: "md5", _SASL: "scram-sha-256"}
# Channel binding hashes a certificate as its signature does, and with SHA-256 at least. These are the
# identifiers of the stronger signatures by RSA, ECDSA and RSA-PSS.
_STRONGER_HASHES = {
    "sha384": ("06092a864886f70d01010c", "06082a8648ce3d040303", "0609608648016503040202"),
    "sha512": ("06092a864886f70d01010d", "06082a8648ce3d040304", "0609608648016503040203"),
}


class Rejected(Fatal):
    """The server has ended the connection, in its own words."""

    def __init__(self, fields: messages.Fields) -> None:
        super().__init__("08006", fields.get(messages.TEXT, b"").decode(errors="replace"))
        self.fields = fields


@dataclass(frozen=True)
class Upstream:
    host: str
    port: int
    user: str
    database: str
    password: bytes = field(repr=False)
    options: Mapping[str, str] = field(repr=False)
    """All of libpq's, from the DSN, the environment and its defaults."""
    tls: ssl.SSLContext | None

    @classmethod
    def find(cls, conninfo: str) -> Self:
        """The server that the DSN leads to now. Raises unless undodb is installed there."""
        with psycopg.connect(conninfo, autocommit=True) as conn:
            check_format(installed_format(conn))
            info, pgconn = conn.info, conn.pgconn
            options = {each.keyword.decode(): each.val.decode() for each in pgconn.info if each.val}
            options["hostaddr"] = info.hostaddr
            tls = _tls_context(options) if pgconn.ssl_in_use else None
            return cls(info.host, info.port, info.user, info.dbname, pgconn.password, options, tls)

    def log_in(self, settings: Mapping[bytes, bytes]) -> Channel:
        """Returns once the server has accepted the login. Its greeting is still to be read."""
        startup = {b"user": self.user.encode(), b"database": self.database.encode()}
        if options := self.options.get("options"):
            startup[b"options"] = options.encode()
        pairs = b"".join(b"%b\0%b\0" % each for each in {**settings, **startup}.items())
        server = None
        try:
            server = self._connect()
            server.start_sending(message(b"", INT32.pack(messages.VERSION) + pairs + b"\0"))
            self._authenticate(server)
        except (OSError, Closed, ValueError, Fatal) as error:
            if server:
                server.socket.close()
            if isinstance(error, Rejected):
                raise
            reason = "it closed the connection" if isinstance(error, Closed) else error
            raise Fatal(
                "08001", f"The proxy cannot log in to the database: {reason}. Check its DSN."
            ) from None
        return server

    def cancel(self, key: bytes) -> None:
        """Returns once the server has acted on it, so that it cannot hit a later statement."""
        with suppress(OSError, Closed, ValueError, Fatal), closing((server := self._connect()).socket):
            server.start_sending(message(b"", INT32.pack(messages.CANCEL_REQUEST) + key))
            server.receive()

    def _connect(self) -> Channel:
        if self.host.startswith(("/", "@")):
            sock = socket.socket(socket.AF_UNIX)
            sock.connect(f"{self.host}/.s.PGSQL.{self.port}".replace("@", "\0", self.host[0] == "@"))
        else:
            sock = socket.create_connection((self.options["hostaddr"], self.port), _LOGIN_SECONDS)
        server = Channel(sock)
        server.deadline = time.monotonic() + _LOGIN_SECONDS
        if self.tls:
            server.start_sending(message(b"", INT32.pack(messages.TLS_REQUEST)))
            if server.read(1) != b"S":
                raise ValueError("it no longer offers TLS")
            server.start_tls(self.tls, self.host)
        return server

    def _authenticate(self, server: Channel) -> None:
        method, offer = _request(server)
        self._check_allowed(method, offer)
        if method == _OK:
            return
        if method == _CLEARTEXT:
            server.start_sending(message(b"p", self.password + b"\0"))
        elif method == _MD5:
            stored = hashlib.md5(self.password + self.user.encode()).hexdigest().encode()
            server.start_sending(message(b"p", b"md5%b\0" % hashlib.md5(stored + offer).hexdigest().encode()))
        else:
            self._prove(server, offer)
        if _request(server)[0] != _OK:
            raise ValueError("it asks for a second login")

    def _binds(self, method: int, offer: bytes) -> bool:
        is_offered = method == _SASL and scram.WITH_BINDING in offer.split(b"\0")
        return bool(self.tls and is_offered and self.options.get("channel_binding") != "disable")

    def _check_allowed(self, method: int, offer: bytes) -> None:
        if method not in _METHODS or (method == _SASL and scram.MECHANISM not in offer):
            raise ValueError("it asks for a way of logging in other than a password or a certificate")
        if required := self.options.get("require_auth"):
            is_listed = _METHODS[method] in required.replace("!", "").split(",")
            if is_listed == required.startswith("!"):
                raise ValueError(f"it asks for {_METHODS[method]}, which require_auth rules out")
        if self.options.get("channel_binding") == "require" and not self._binds(method, offer):
            raise ValueError("it offers no channel binding")

    def _prove(self, server: Channel, offer: bytes) -> None:
        mechanism, hashed = scram.MECHANISM, None
        if isinstance(server.socket, ssl.SSLSocket) and self._binds(_SASL, offer):
            mechanism, hashed = scram.WITH_BINDING, _hashed(server.socket.getpeercert(True) or b"")
        conversation = scram.as_client(self.password, hashed)
        first = next(conversation)
        server.start_sending(message(b"p", mechanism + b"\0" + INT32.pack(len(first)) + first))
        server.start_sending(message(b"p", conversation.send(_request(server)[1])))
        with suppress(StopIteration):
            conversation.send(_request(server)[1])


def _request(server: Channel) -> tuple[int, bytes]:
    kind, body = server.message(_LONGEST_MESSAGE)
    if kind == ord("E"):
        raise Rejected(messages.read_fields(body))
    if kind != ord("R") or len(body) < 4:
        raise ValueError("it does not speak the Postgres protocol")
    return INT32.unpack_from(body)[0], body[4:]


def _hashed(certificate: bytes) -> bytes:
    stronger = (
        name
        for name, identifiers in _STRONGER_HASHES.items()
        if any(bytes.fromhex(each) in certificate for each in identifiers)
    )
    return hashlib.new(next(stronger, "sha256"), certificate).digest()


def _tls_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """Checks the server's certificate as libpq does under the same options."""

    def file(option: str, default: str) -> Path | None:
        path = Path(options.get(option) or f"~/.postgresql/{default}").expanduser()
        return path if path.is_file() else None

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = options.get("sslmode") == "verify-full"
    if options.get("sslrootcert") == "system":
        context.load_default_certs()
    elif authorities := file("sslrootcert", "root.crt"):
        context.load_verify_locations(authorities)
        revoked, folder = file("sslcrl", "root.crl"), options.get("sslcrldir")
        if revoked or folder:
            context.load_verify_locations(revoked, folder)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    elif not options.get("sslmode", "").startswith("verify"):
        context.verify_mode = ssl.CERT_NONE
    if (certificate := file("sslcert", "postgresql.crt")) and options.get("sslcertmode") != "disable":
        context.load_cert_chain(certificate, file("sslkey", "postgresql.key"), options.get("sslpassword", ""))
    return context
