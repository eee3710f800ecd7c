"""What every route needs to draw a page: links, templates, their filters and cached replies."""

import gzip
import hashlib
import re
import shlex
from collections.abc import Callable, Hashable, Iterable
from threading import Lock
from typing import Annotated, Any
from urllib.parse import quote, urlencode
from weakref import WeakKeyDictionary

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from steelyard.agreement import board as agreement
from steelyard.agreement.wording import p_value, verdict
from steelyard.core.errors import count
from steelyard.core.result import __version__
from steelyard.core.view import templates
from steelyard.server.accounts import Entrant
from steelyard.server.service import Server
from steelyard.server.standings import Boards
from steelyard.web import tables
from steelyard.web.guards import COOKIE, browser_sign_in, csrf_token, visitor

_CACHE_BYTES = 64 * 2**20


class Links:
    """Writes a page's links as addresses on the server."""

    live = True
    """Whether there is a server behind the pages to take forms and filters."""
    root = ""
    """The path under which a proxy shows the site, such as /mib."""

    def __call__(self, path: str, **query: str | int | Iterable[str] | None) -> str:
        given = [(name, value) for name, value in query.items() if value]
        ending = f"?{urlencode(given, doseq=True, safe='/')}" if given else ""
        return quote(self.root + path) + ending


class PackedReply:
    """A reply that is compressed and given its ETag once, however often it is sent."""

    def __init__(self, text: str, media_type: str) -> None:
        # Without a byte order mark, Excel takes a CSV for Windows-1252.
        marked = media_type == "text/csv" and not text.isascii()
        self.body, self._type = (
            text.encode("utf-8-sig" if marked else "utf-8", "replace"),
            media_type,
        )
        self._packed = gzip.compress(self.body, 3)
        self._tag = f'W/"{hashlib.sha256(self.body).hexdigest()[:24]}"'

    def answer(self, request: Request) -> Response:
        """Send the body in the form that the request accepts, unless the browser has it."""
        headers = {"etag": self._tag, "cache-control": "no-cache", "vary": "accept-encoding"}
        if request.headers.get("if-none-match") == self._tag:
            return Response(None, 304, headers)
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(self.body, 200, headers, self._type)
        return Response(self._packed, 200, headers | {"content-encoding": "gzip"}, self._type)


class WebSite:
    """A server with its standings, its templates and a cache of the replies drawn from them."""

    def __init__(self, server: Server, links: Links) -> None:
        self.server, self.links, self.boards = server, links, Boards(server)
        # Browsers share cookies between the ports of a host, where another board may run.
        self.sign_in_cookie = f"steelyard_session_{server.key('cookie name')[:4].hex()}"
        self._replies: dict[Hashable, PackedReply] = {}
        self._lock = Lock()
        self._fragments: WeakKeyDictionary[object, dict[Hashable, Markup]] = WeakKeyDictionary()
        menu = {name: board.title for name, board in server.boards.items()}
        self.templates = templates("steelyard.web")
        self.templates.filters |= _FILTERS | tables.FILTERS
        self.templates.globals |= {
            "link": links,
            "live": links.live,
            "menu": menu | ({agreement.NAME: agreement.TITLE} if server.config.agreement else {}),
            "site_title": server.config.title,
            "contact": _with_links(server.config.contact.strip()),
            "notices": server.config.notices,
            "signup": server.config.signup,
            "version": __version__,
            "once": self._once,
        }

    def render(self, template: str, /, **context: Any) -> str:
        """Fill in a template."""
        return self.templates.get_template(f"{template}.html").render(context)

    def page(self, template: str, status: int = 200, /, **context: Any) -> Response:
        """Answer with a page."""
        return HTMLResponse(self.render(template, **context).encode(errors="replace"), status)

    def form(self, request: Request, template: str, status: int, /, **context: Any) -> Response:
        """Answer with a page that holds the visitor's CSRF token, and so is never cached."""
        personal = {
            "csrf": csrf_token(request),
            "entrant": self.entrant(request),
            "site_address": self.address(request),
            "here": self.path(request),
        }
        page = self.page(template, status, **personal | context)
        self.set_cookie(request, page, COOKIE, visitor(request))
        return page

    def set_cookie(
        self, request: Request, reply: Response, name: str, value: str, seconds: int | None = None
    ) -> None:
        """Set a cookie that only this site's server gets, in a reply that nobody keeps."""
        path, secure = self.links.root or "/", request.url.scheme == "https"
        reply.set_cookie(
            name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax"
        )
        reply.headers["cache-control"] = "no-store"

    def entrant(self, request: Request) -> Entrant | None:
        """Give the account that the browser is signed in to."""
        browser = browser_sign_in(request)
        return self.server.accounts.entrant(browser) if browser else None

    def address(self, request: Request) -> str:
        """Give the site's address as the visitor knows it, without a final slash."""
        return f"{request.url.scheme}://{request.url.netloc}{self.links.root}"

    def path(self, request: Request) -> str:
        """Give a request's path below the root, as `links` takes it."""
        return request.scope["path"].removeprefix(self.links.root)

    def cached(self, key: Hashable, media_type: str, make: Callable[[], str]) -> PackedReply:
        """Make a reply once for its key, which must hold all that the text depends on."""
        with self._lock:
            if key in self._replies:
                found = self._replies[key] = self._replies.pop(key)  # now the last to be dropped
                return found
        made = PackedReply(make(), media_type)
        with self._lock:
            self._replies[key] = made
            while sum(len(kept.body) for kept in self._replies.values()) > _CACHE_BYTES:
                del self._replies[next(iter(self._replies))]
        return made

    def _once(self, subject: object, variant: Hashable, caller: Callable[[], Markup]) -> Markup:
        """Draw a fragment, such as a table's line, once for all the pages that show it."""
        drawn = self._fragments.setdefault(subject, {})
        if variant not in drawn:
            drawn[variant] = caller()
        return drawn[variant]


async def _site_of(request: Request) -> WebSite:
    return request.app.state.site


ThisSite = Annotated[WebSite, Depends(_site_of)]


def _with_code(text: str) -> Markup:
    """Set the text between backticks as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if i % 2 else part for i, part in parts)


def _with_links(text: str) -> Markup:
    """Make links of the web and e-mail addresses in a text."""
    pattern = r"(https?://[^\s<>]*[^\s<>.,;:)]|[\w.+-]+@[\w-]+(?:\.[\w-]+)+)"
    link = Markup('<a href="{0}{1}">{1}</a>').format
    return Markup().join(
        link("" if "://" in part else "mailto:", part) if i % 2 else part
        for i, part in enumerate(re.split(pattern, text))
    )


def _paragraphs(text: str) -> Markup:
    return Markup().join(Markup("<p>%s</p>") % _with_code(part) for part in text.split("\n\n"))


_FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__.lstrip("_"): function
    for function in (_with_code, _paragraphs, p_value, verdict)
} | {
    "counted": count,
    "shell": shlex.quote,
    "twice": lambda value: (value, value),
    "size": lambda n: f"{n / 1e9:.3g}B" if n >= 999.5e6 else f"{n / 1e6:.3g}M",
    "when": lambda moment: f"{moment:%Y-%m-%d %H:%M} UTC",
}
