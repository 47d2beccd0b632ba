"""Who is let in, and whether a form really came from them."""

import hmac
import inspect
import re
import secrets
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from undodb.console.responses import page, url

_Answer = str | Response | None
SignIn = Callable[[Request], _Answer | Awaitable[_Answer]]

_CSRF_COOKIE = "undodb_csrf"
_CSRF_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)
_LONGEST_NAME = 200  # An actor's.


async def sign_in(request: Request, user: SignIn, login_url: str | None) -> str | Response:
    """The person's name, or what to send to someone who is not let in."""
    answer: object = await run_in_threadpool(user, request)
    if inspect.isawaitable(answer):
        answer = await answer
    if isinstance(answer, Response):
        return answer
    if isinstance(answer, str) and answer.strip():
        return answer.strip()[:_LONGEST_NAME]
    if answer and not isinstance(answer, str):
        # Such as Starlette's UnauthenticatedUser, which is true like any other object.
        raise TypeError(f"user() returned {type(answer).__name__}. Return the person's name, or None.")
    if login_url and request.method != "POST":
        return RedirectResponse(login_url, 303)
    message = "You are not signed in, or your account may not use this console."
    return page(request, "failure.html", 403, title="Sign in first", message=message, login_url=login_url)


def csrf_token(request: Request) -> str:
    """The secret that forms must repeat. A cookie keeps it, so that any of the app's processes knows it."""
    if "undodb.csrf" not in request.scope:
        kept = request.cookies.get(_CSRF_COOKIE, "")
        request.scope["undodb.csrf"] = kept if _CSRF_TOKEN.fullmatch(kept) else secrets.token_urlsafe(32)
    return str(request.scope["undodb.csrf"])


def keep_csrf_token(request: Request, response: Response) -> None:
    if (token := csrf_token(request)) != request.cookies.get(_CSRF_COOKIE):
        is_secure = request.scope["scheme"] == "https"
        response.set_cookie(_CSRF_COOKIE, token, path=url(request, "/"), httponly=True, secure=is_secure)


def key_to(request: Request, path: str) -> str:
    """A secret that may go in one address, since it tells nothing of the forms' own."""
    return hmac.digest(csrf_token(request).encode(), path.encode(errors="replace"), "sha256")[:16].hex()


def is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_from_here(request: Request) -> bool:
    """A cookie is not enough: another port or a sibling domain can set one."""
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin = request.headers.get("origin")
    try:
        return origin is None or urlsplit(origin).netloc == request.headers.get("host")
    except ValueError:
        return False


async def checked_form(request: Request) -> dict[str, str]:
    if not _is_from_here(request):
        raise HTTPException(403, "This form was sent from another site, so nothing was done.")
    async with request.form(max_files=0) as form:
        fields = {name: text for name, text in form.items() if isinstance(text, str)}
    if not is_same(fields.get("csrf", ""), csrf_token(request)):
        raise HTTPException(
            403, "This form is out of date, so nothing was done. Go back, reload, and try again."
        )
    return fields
