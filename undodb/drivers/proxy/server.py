"""Listens for clients, admits them, and ends their sessions when it stops."""

import ipaddress
import logging
import secrets
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Self
from urllib.parse import quote

from undodb._postgres import AnyError
from undodb.classify import MAX_BYTES
from undodb.drivers.proxy import messages, scram, startup
from undodb.drivers.proxy.backend import Backend
from undodb.drivers.proxy.channels import Channel, Closed
from undodb.drivers.proxy.messages import INT32, Fatal
from undodb.drivers.proxy.runner import Runner
from undodb.drivers.proxy.session import Session
from undodb.drivers.proxy.upstream import Upstream
from undodb.gate import approvals
from undodb.gate.flows import Aside, single
from undodb.gate.guard import Guard
from undodb.gate.journal import Journal
from undodb.models import Request

_LOGIN_SECONDS = 30
_MOST_LOGINS = 128
_GRACE_SECONDS = 10
_STOPPING = Fatal("57P01", "The proxy is stopping. Whatever had not committed was rolled back.")
_LOST = Fatal(
    "08006", "The proxy has lost the database. Connect again, and see undodb.history for what was done."
)
_BUG = Fatal("XX000", "The proxy has failed, and has logged why. Whatever had not committed was rolled back.")

_log = logging.getLogger("undodb")


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 6543
    password: str = field(default="", repr=False)
    """The clients' password. If it is empty, one is drawn."""
    tls: ssl.SSLContext | None = None
    actor: str | None = None
    wait: float = 0
    """The seconds for which a held statement waits for a person."""
    ask: Callable[[Request], bool | None] | None = None
    """Asks a person about a held statement, as `on_approval` does."""
    task: Journal | None = None
    """The task that every write is a step of."""
    max_connections: int = 256
    max_message_bytes: int = MAX_BYTES
    idle_seconds: float = 3600
    """0 sets no limit."""


@dataclass(eq=False)
class _Visit:
    client: Channel
    key: bytes = field(default_factory=lambda: secrets.token_bytes(4))
    """What a cancel request must carry. The server's process id is put before it at login."""
    runner: Runner | None = None
    session: Session | None = None

    def cancel(self) -> None:
        if self.runner and self.session and self.session.is_busy:
            self.runner.is_cancelled = True
            self.runner.backend.upstream.cancel(self.runner.backend.key)

    def end(self, *, by_force: bool) -> None:
        """It takes repeating, since the client may have sent more statements than the one that runs."""
        self.client.shut(socket.SHUT_RDWR if by_force else socket.SHUT_RD)
        if not by_force:
            self.cancel()
        elif self.runner:
            self.runner.backend.server.shut(socket.SHUT_RDWR)


class NeedsTls(Exception):
    """The host is reachable from other machines."""


class Proxy:
    """Serves from when it is entered. Leaving it rolls back whatever its clients have left open."""

    def __init__(self, conninfo: str, settings: Settings) -> None:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        self._is_exposed = not ipaddress.ip_address(address[0]).is_loopback
        if self._is_exposed and not settings.tls:
            raise NeedsTls
        self._conninfo, self._settings = conninfo, settings
        self.upstream = Upstream.find(conninfo)
        Backend(self.upstream, {}, None).close()
        self._password = settings.password or secrets.token_hex(16)
        self._keys = scram.Keys.of(self._password.encode(errors="surrogateescape"))
        self._visits: dict[_Visit, threading.Thread] = {}
        self._logins = threading.Semaphore(_MOST_LOGINS)
        self._seats = threading.Semaphore(settings.max_connections)
        self._is_stopping = False
        self._listener = socket.create_server(address[:2], family=family, backlog=1024)
        self.host, self.port = self._listener.getsockname()[:2]
        self._accepting = threading.Thread(target=self._accept, name="undodb-proxy", daemon=True)

    @property
    def url(self) -> str:
        """The DSN for clients."""
        is_anywhere = ipaddress.ip_address(self.host).is_unspecified
        host = socket.gethostname() if is_anywhere else self._settings.host if self._is_exposed else self.host
        user, password, database = (
            quote(each, safe="", errors="surrogateescape")
            for each in (self.upstream.user, self._password, self.upstream.database)
        )
        address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        return f"postgresql://{user}:{password}@{address}/{database}" + "?sslmode=require" * self._is_exposed

    def __enter__(self) -> Self:
        self._listener.settimeout(0.2)  # Not every system ends an accept when its socket is shut.
        self._accepting.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join()
        self._listener.close()
        impatient_at = time.monotonic() + _GRACE_SECONDS
        while visits := self._visits.copy():
            for visit in visits:
                visit.end(by_force=time.monotonic() > impatient_at)
            next(iter(visits.values())).join(0.2)

    def _accept(self) -> None:
        while not self._is_stopping:
            if not self._logins.acquire(timeout=0.2):
                continue
            try:
                visit = _Visit(Channel(self._listener.accept()[0]))
            except OSError as error:
                self._logins.release()
                if not (isinstance(error, TimeoutError) or self._is_stopping):
                    _log.warning("The proxy could not take a connection: %s", error)
                    time.sleep(0.2)
                continue
            self._visits[visit] = threading.Thread(target=self._attend, args=[visit], daemon=True)
            self._visits[visit].start()

    def _attend(self, visit: _Visit) -> None:
        farewell = None
        try:
            self._serve(visit)
        except Fatal as fatal:
            farewell = fatal
        except Closed as closed:
            farewell = _STOPPING if self._is_stopping else None if closed.channel is visit.client else _LOST
        except OSError:  # in the TLS handshake
            pass
        except Exception:
            _log.exception("A session of the proxy has failed.")
            farewell = _BUG
        finally:
            visit.client.close(messages.report(b"E", farewell.fields) if farewell else b"")
            del self._visits[visit]

    def _serve(self, visit: _Visit) -> None:
        try:
            settings = self._admit(visit.client)
        finally:
            self._logins.release()
        if settings is None:
            return
        if not self._seats.acquire(blocking=False):
            most = self._settings.max_connections
            raise Fatal("53300", f"The proxy has its limit of {most} connections. Close one, and try again.")
        try:
            self._converse(visit, settings)
        finally:
            self._seats.release()

    def _admit(self, client: Channel) -> dict[bytes, bytes] | None:
        """The settings of a client that has logged in. None for one that came only to cancel."""
        client.deadline = time.monotonic() + _LOGIN_SECONDS
        greeting = startup.read_greeting(client, self._settings.tls, needs_tls=self._is_exposed)
        if isinstance(greeting, startup.Cancel):
            for visit in self._visits.copy():
                if secrets.compare_digest(visit.key, greeting.key):
                    visit.cancel()
            return None
        startup.authenticate(client, self._keys)
        client.write(messages.message(b"R", INT32.pack(0)))
        user, database = self.upstream.user, self.upstream.database
        if greeting.user != user.encode():
            raise Fatal("28000", f'This proxy serves only the role "{user}". Use the DSN that it printed.')
        if greeting.database != database.encode():
            raise Fatal(
                "3D000", f'This proxy serves only the database "{database}". Use the DSN that it printed.'
            )
        client.deadline, client.patience = None, self._settings.idle_seconds or None
        return startup.checked_settings(greeting.parameters)

    def _converse(self, visit: _Visit, settings: dict[bytes, bytes]) -> None:
        backend = self._connect(settings, visit.client)
        try:
            visit.key = backend.key[:4] + visit.key
            visit.client.write(messages.message(b"K", visit.key))
            visit.runner = Runner(backend, visit.client)
            guard = Guard(self._settings.actor, None, partial(self._consult, visit.runner, visit.client))
            guard.task = self._settings.task
            visit.session = Session(visit.client, visit.runner, guard, self._settings.max_message_bytes)
            visit.session.serve()
        finally:
            visit.session = None
            backend.close()

    def _connect(self, settings: dict[bytes, bytes], client: Channel) -> Backend:
        try:
            return Backend(self.upstream, settings, client)
        except Fatal as refusal:
            if refusal.fields[messages.CODE] not in (b"08001", b"28P01"):
                raise
            # After a failover or a new password, the DSN may lead elsewhere.
            try:
                self.upstream = Upstream.find(self._conninfo)
            except AnyError:
                raise refusal from None
        return Backend(self.upstream, settings, client)

    def _consult(self, runner: Runner, client: Channel, request: Request) -> bool | None:
        answer = self._settings.ask(request) if self._settings.ask else None
        if answer is None and (seconds := self._settings.wait):
            text = (
                f"undodb waits up to {seconds:g} s for an approval: {'; '.join(request.reasons)}. "
                f"Ask them to run `undodb approve {request.id}`."
            )
            client.write(messages.notice(text, runner.backend._encoding))
            client.flush()
            runner.run(single(Aside(lambda side: approvals.wait(side, request.id, seconds))))
        if self._settings.ask or self._settings.wait:
            runner.check_still_wanted()
        return answer
