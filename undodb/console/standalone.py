"""The console on its own: on loopback, behind a token."""

import errno
import secrets
import socket
from collections.abc import Callable

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from undodb._shared.problems import Problem
from undodb.console.access import is_same
from undodb.console.app import create_app
from undodb.console.responses import page, redirect, url

_HOST = "127.0.0.1"
_USUAL_PORT = 8636


def behind_token(dsn: str | None, token: str, actor: str) -> ASGIApp:
    # Browsers share cookies between ports, so each console has a name of its own for its cookie.
    cookie, session = f"undodb_{secrets.token_hex(4)}", secrets.token_urlsafe(32)

    def user(request: Request) -> str | Response:
        query = dict(request.query_params)
        given = query.pop("token", None)
        if given is not None and request.method != "POST" and is_same(given.strip(), token):
            # The token leaves the address bar, and so the browser's history and anything copied from it.
            response = redirect(url(request, request.scope["path"], **query))
            response.set_cookie(cookie, session, httponly=True)
            return response
        if is_same(request.cookies.get(cookie, ""), session):
            return actor
        # A notification's link leads on to its page once the token is given.
        path = "/" if request.method == "POST" else request.scope["path"]
        return page(request, "token.html", 403, was_wrong=given is not None, path=path)

    # Any other name could be one that a web page has pointed at this machine.
    return TrustedHostMiddleware(create_app(dsn, user=user), [_HOST, "localhost", "[::1]"])


def listen(port: int | None) -> socket.socket:
    """With no port given, the usual one, or any if that is taken."""
    try:
        return socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return listen(0)
        why = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise Problem(f"Port {port} {why}. Choose another with --port.") from None


def serve(dsn: str | None, listener: socket.socket, actor: str, announce: Callable[[str], None]) -> None:
    """Run until a signal stops it. `announce` gets the address, with the token in it."""
    token = secrets.token_urlsafe(32)
    config = uvicorn.Config(
        behind_token(dsn, token, actor),
        log_level="warning",  # An access log would hold the token.
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        ws="none",
    )
    announce(f"http://{_HOST}:{listener.getsockname()[1]}/?token={token}")
    uvicorn.Server(config).run([listener])
