"""The server over Streamable HTTP, behind a bearer token."""

import asyncio
import ipaddress
import secrets
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio
import uvicorn
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from undodb._shared.problems import BadInput, Problem
from undodb.mcp import callers, server
from undodb.mcp.settings import Settings
from undodb.mcp.tools import Tools

SHORTEST_TOKEN = 16

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_SECONDS_TO_FINISH = 2


@dataclass(frozen=True)
class Door:
    """Where it listens, and whom it lets in."""

    token: str
    host: str
    port: int
    origins: Sequence[str] = ()
    public_hosts: Sequence[str] = ()
    certificate: Path | None = None
    key: Path | None = None
    idle_seconds: float = 1800

    def __post_init__(self) -> None:
        if len(self.token) < SHORTEST_TOKEN or not all("!" <= char <= "~" for char in self.token):
            raise BadInput(
                f"A token is {SHORTEST_TOKEN} or more ASCII characters with no space. "
                "Make one with: openssl rand -hex 32"
            )
        if self.key and not self.certificate:
            raise BadInput("--tls-key goes with --tls-cert. Give both.")
        if not (self.is_loopback or self.certificate):
            raise BadInput(
                f"On {self.host} the token would cross the network in the clear. "
                "Give --tls-cert and --tls-key, or stay on 127.0.0.1 behind a reverse proxy that has TLS."
            )
        for origin in self.origins:
            if "*" in origin or origin.count("/") != 2:
                raise BadInput(
                    f"--allow-origin takes one origin, such as https://app.example.com, not '{origin}'."
                )

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def host_in_url(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def security(self) -> TransportSecuritySettings:
        """Against a web page that has pointed its own name at this machine. With TLS, the certificate is."""
        local = [f"{scheme}://{host}" for scheme in ("http", "https") for host in _LOOPBACK]
        return TransportSecuritySettings(
            allowed_hosts=_on_any_port([*_LOOPBACK, self.host_in_url, *self.public_hosts]),
            allowed_origins=[*_on_any_port(local if self.is_loopback else []), *self.origins],
            validate_host=self.is_loopback or bool(self.public_hosts),
        )


def _on_any_port(names: Sequence[str]) -> list[str]:
    return [*names, *(f"{name}:*" for name in names)]


def _app(tools: Tools, door: Door) -> ASGIApp:
    security = TransportSecurityMiddleware(door.security)
    inner = server.build(tools).streamable_http_app(
        transport_security=door.security, session_idle_timeout=door.idle_seconds
    )

    async def with_token(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        if refusal := _refusal(request, door.token):
            await refusal(scope, receive, send)
            return
        if request.method == "DELETE" and (name := callers.name_of(request)).startswith(callers.SESSION):
            await tools.callers.dismiss(name)
        await inner(scope, receive, send)

    # A browser asks first, and without the token.
    for_browsers = CORSMiddleware(
        with_token, door.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["Mcp-Session-Id"]
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await inner(scope, receive, send)
        else:
            await (await security.validate_request(Request(scope)) or for_browsers)(scope, receive, send)

    return app


def _refusal(request: Request, token: str) -> Response | None:
    scheme, _, given = request.headers.get("authorization", "").strip().partition(" ")
    if scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), token.encode()):
        return None
    return PlainTextResponse(
        "Send the server's token in the header Authorization: Bearer TOKEN.\n",
        401,
        {"WWW-Authenticate": "Bearer"},
    )


def _listen(door: Door) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in door.host else socket.AF_INET
        return socket.create_server((door.host, door.port), family=family)
    except OSError as error:
        raise Problem(
            f"Cannot listen on {door.host_in_url}:{door.port}: {error.strerror}. Change --port or --host."
        ) from None


def serve(settings: Settings, door: Door, announce: Callable[[str], None]) -> None:
    """Run until a signal stops it. `announce` gets the URL, once the server can be called."""
    with _listen(door) as listener:
        asyncio.run(_serve(Tools(settings), door, listener, announce))


async def _serve(tools: Tools, door: Door, listener: socket.socket, announce: Callable[[str], None]) -> None:
    config = uvicorn.Config(
        _app(tools, door),
        ssl_certfile=door.certificate,
        ssl_keyfile=door.key,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    try:
        config.load()
    except OSError as error:
        raise BadInput(
            f"The certificate cannot be used: {error}. Give --tls-cert and --tls-key PEM files."
        ) from None
    scheme = "https" if door.certificate else "http"
    web = uvicorn.Server(config)
    async with tools.opened():
        # uvicorn raises its signal again as it ends, which must not keep open tasks from being rolled back.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, web.handle_exit)
        announce(f"{scheme}://{door.host_in_url}:{listener.getsockname()[1]}/mcp")
        async with anyio.create_task_group() as group:
            group.start_soon(_dismiss_idle_clients, tools, door.idle_seconds)
            await web.serve([listener])
            group.cancel_scope.cancel()


async def _dismiss_idle_clients(tools: Tools, seconds: float) -> None:
    while True:
        await anyio.sleep(min(seconds / 4, 10))
        await tools.callers.dismiss_idle(seconds)
