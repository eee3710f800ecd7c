"""What every request passes: size limits, security headers and the check against forged forms."""

import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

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
_TOKEN = re.compile(r"[\w-]{43}", re.ASCII)


class Guard:
    """Adds the headers, and stops reading a body at `SMALL_BODY` unless its route allows more."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        announced = dict(scope["headers"]).get(b"content-length", b"")
        state, read = scope.setdefault("state", {}), 0

        async def counted() -> Message:
            nonlocal read
            _require_room(int(announced) if announced.isdigit() else 0, state.get("upload", 0))
            message = await receive()
            read += len(message.get("body", b""))
            _require_room(read, state.get("upload", 0))
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        await self._app(scope, counted, with_headers)


def _require_room(size: int, upload: int) -> None:
    if size > upload + SMALL_BODY:
        limit = f"{upload / 2**20:,g} MB" if upload else f"{SMALL_BODY // 1024} kB"
        raise HTTPException(413, f"The upload is larger than the limit of {limit}.")


@asynccontextmanager
async def read_form(request: Request, upload: int = 0, files: int = 1) -> AsyncIterator[FormData]:
    """The form, with up to `upload` bytes in up to `files` files, which are deleted afterwards."""
    request.state.upload = upload
    async with request.form(max_files=files, max_fields=200) as form:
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


def require_own_page(request: Request, form: FormData | None = None) -> None:
    """Refuse a forged form. Before `form` is read, only where it came from can be checked."""
    foreign = request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
    sent = visitor(request) if form is None else str(form.get("csrf", ""))
    known = request.cookies.get(COOKIE, "")
    if foreign or not known or not secrets.compare_digest(sent.encode(), visitor(request).encode()):
        raise HTTPException(
            403,
            "The form lacks this site's CSRF token, so nothing was done. "
            "Allow cookies, load the page again, and send the form from there.",
        )
