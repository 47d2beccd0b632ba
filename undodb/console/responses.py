"""Addresses under the console's prefix, and pages with the headers that confine them."""

from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from undodb.console.formats import TEMPLATES

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, a form's Origin would be "null".
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def url(request: Request, path: str, /, **query: object) -> str:
    """Leaves out empty parameters. It has no host, which a proxy in front may know better."""
    given = urlencode({name: item for name, item in query.items() if item})
    return quote(request.scope.get("root_path", "").rstrip("/") + path) + (f"?{given}" if given else "")


def page(request: Request, template: str, status: int = 200, /, **context: Any) -> Response:
    html = TEMPLATES.get_template(template).render(url=partial(url, request), **context)
    # JSON can hold half of a surrogate pair.
    return HTMLResponse(html.encode(errors="backslashreplace"), status, _HEADERS)


def redirect(address: str) -> Response:
    return RedirectResponse(address, 303, _HEADERS)
