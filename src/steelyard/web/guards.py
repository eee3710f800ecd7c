"""The checks on every request: size limits, security headers and the defence against CSRF."""

import hashlib
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from fastapi import HTTPException, Request
from starlette.datastructures import FormData
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from steelyard.server.accounts import Credential, SignIn

COOKIE = "steelyard_visitor"
SMALL_BODY = 64 * 1024
"""The most bytes in a request without a file, and in the fields beside a file."""

# Plotly writes style elements, and a table's bars are placed by style attributes.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    b"connect-src 'self'; "
    b"img-src 'self' data: blob:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]
_PART_HEADER_BYTES = 256


class RequestGuard:
    """Adds the headers, and stops reading a body at `SMALL_BODY` unless its route allows more."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        announced = dict(scope["headers"]).get(b"content-length", b"")
        state, read = scope.setdefault("state", {}), 0
        # The ASGI server knows the root, and one site has only one.
        scope["app"].state.site.links.root = scope.get("root_path", "")
        if scope["method"] == "HEAD":  # uvicorn drops the body
            scope = {**scope, "method": "GET"}

        async def counted() -> Message:
            nonlocal read
            _check_size(int(announced) if announced.isdigit() else 0, *state.get("limits", ()))
            message = await receive()
            read += len(message.get("body", b""))
            _check_size(read, *state.get("limits", ()))
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        return await self._app(scope, counted, with_headers)


def _check_size(size: int, megabytes: int = 0, files: int = 0) -> None:
    if size > megabytes * 2**20 + files * _PART_HEADER_BYTES + SMALL_BODY:
        limit = f"{megabytes:,} MB" if megabytes else f"{SMALL_BODY // 1024} kB"
        raise HTTPException(413, f"The upload is larger than the limit of {limit}.")


def visitor(request: Request) -> str:
    """Give the browser's secret, which its forms must repeat. A new browser gets a new one."""
    known = request.cookies.get(COOKIE, "")
    if not re.fullmatch(r"[\w-]{43}", known, re.ASCII):
        known = request.scope["state"].setdefault("visitor", secrets.token_urlsafe(32))
    return known


def browser_sign_in(request: Request) -> SignIn | None:
    """Give the sign-in that the browser holds. Only a route that changes nothing may act on it."""
    secret = request.cookies.get(request.app.state.site.sign_in_cookie)
    return SignIn(secret) if secret else None


def csrf_token(request: Request) -> str:
    """Write what a form must repeat: the browser's secret, and a proof of its sign-in if any."""
    if (browser := browser_sign_in(request)) is None:
        return visitor(request)
    # A neighbouring site can plant a secret that it knows, but cannot make this proof.
    proof = hashlib.sha256(f"form {browser.secret}".encode(errors="replace"))
    return f"{visitor(request)}.{proof.hexdigest()}"


def form_sign_in(request: Request, form: FormData) -> SignIn | None:
    """Give the browser's sign-in, if the form was drawn under it."""
    sent = str(form.get("csrf", "")).encode(errors="replace")
    is_proved = secrets.compare_digest(sent, csrf_token(request).encode())
    return browser_sign_in(request) if is_proved else None


def credential(request: Request, form: FormData) -> Credential:
    """Give what a form was sent with: a token that was typed, or else the browser's sign-in."""
    return str(form.get("token", "")).strip() or form_sign_in(request, form)


@asynccontextmanager
async def read_form(
    request: Request,
    megabytes: int = 0,
    files: int = 0,
    *,
    fields: int = 200,
    check_csrf: bool = True,
) -> AsyncIterator[FormData]:
    """Read a form within these limits, and delete its files afterwards.

    The form must come from one of our pages. Only a route that reads no cookie may skip that check.
    """
    forged = HTTPException(
        403,
        "The form lacks this site's CSRF token, so nothing was done. "
        "Allow cookies, load the page again, and send the form from there.",
    )
    # A page on another port or subdomain can set our cookie, but not this header.
    foreign = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    if check_csrf and (foreign or COOKIE not in request.cookies):
        raise forged
    request.state.limits = megabytes, files
    async with AsyncExitStack() as stack:
        with request.app.state.site.server.disks.writing("an upload") if files else nullcontext():
            form = await stack.enter_async_context(request.form(max_files=files, max_fields=fields))
        sent = str(form.get("csrf", "")).partition(".")[0].encode(errors="replace")
        if check_csrf and not secrets.compare_digest(sent, visitor(request).encode()):
            raise forged
        yield form
