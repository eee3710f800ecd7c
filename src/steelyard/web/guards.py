"""What every request passes: size limits, security headers and the check against forged forms."""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

from fastapi import HTTPException, Request, Response
from starlette.datastructures import FormData
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# Plotly writes style elements, and a table's bars are placed by style attributes.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
COOKIE = "steelyard_visitor"
SMALL_BODY = 64 * 1024
"""Bytes of a request without a file, and of the fields beside a file."""

_HEADERS = [
    (b"content-security-policy", POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]
_PART_HEADER = 256
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)


class Guard:
    """Adds the headers, and stops reading a body at `SMALL_BODY` unless its route allows more."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        announced = dict(scope["headers"]).get(b"content-length", b"")
        state, read = scope.setdefault("state", {}), 0
        if scope["method"] == "HEAD":  # the server drops the body
            scope = {**scope, "method": "GET"}

        async def counted() -> Message:
            nonlocal read
            _require_room(int(announced) if announced.isdigit() else 0, *state.get("room", ()))
            message = await receive()
            read += len(message.get("body", b""))
            _require_room(read, *state.get("room", ()))
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        await self._app(scope, counted, with_headers)


def _require_room(size: int, megabytes: int = 0, files: int = 0) -> None:
    if size > megabytes * 2**20 + files * _PART_HEADER + SMALL_BODY:
        limit = f"{megabytes:,} MB" if megabytes else f"{SMALL_BODY // 1024} kB"
        raise HTTPException(413, f"The upload is larger than the limit of {limit}.")


@asynccontextmanager
async def read_form(
    request: Request, megabytes: int = 0, files: int = 0
) -> AsyncIterator[FormData]:
    """The form, within these limits. Its files are deleted afterwards."""
    request.state.room = megabytes, files
    async with AsyncExitStack() as stack:
        with request.app.state.site.server.room.writing("an upload") if files else nullcontext():
            form = await stack.enter_async_context(request.form(max_files=files, max_fields=200))
        yield form


def visitor(request: Request) -> str:
    """The browser's secret, which its forms must repeat. A new browser gets a new one."""
    known = request.cookies.get(COOKIE, "")
    if not _TOKEN.fullmatch(known):
        known = request.scope["state"].setdefault("visitor", secrets.token_urlsafe(32))
    return known


def for_visitor(request: Request, response: Response) -> Response:
    """A page that holds the visitor's secret, and so is for no cache."""
    secure = request.url.scheme == "https"
    response.set_cookie(COOKIE, visitor(request), httponly=True, samesite="lax", secure=secure)
    response.headers["cache-control"] = "no-store"
    return response


@asynccontextmanager
async def read_own_form(
    request: Request, megabytes: int = 0, files: int = 0
) -> AsyncIterator[FormData]:
    """As `read_form`, for a form that must come from one of our pages."""
    forged = HTTPException(
        403,
        "The form lacks this site's CSRF token, so nothing was done. "
        "Allow cookies, load the page again, and send the form from there.",
    )
    # A page on another port or subdomain can set our cookie, but not this header.
    foreign = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    if foreign or COOKIE not in request.cookies:
        raise forged
    async with read_form(request, megabytes, files) as form:
        sent = str(form.get("csrf", "")).encode(errors="replace")
        if not secrets.compare_digest(sent, visitor(request).encode()):
            raise forged
        yield form
