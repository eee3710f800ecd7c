"""What every route needs to draw a page: links, templates, their filters and cached replies."""

import gzip
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from threading import Lock
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote, urlencode
from weakref import WeakKeyDictionary

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from steelyard.agreement import board as agreement
from steelyard.agreement.wording import p_value, verdict
from steelyard.core.board import Column, Metric
from steelyard.core.errors import count
from steelyard.core.result import __version__
from steelyard.core.view import templates
from steelyard.server.ranking import BoardTable
from steelyard.server.service import Server
from steelyard.server.standings import Boards
from steelyard.web.guards import COOKIE, visitor

_CACHE_BYTES = 64 * 2**20


class Links:
    """Writes a page's links as addresses on the server."""

    live = True
    """Whether there is a server behind the pages to take forms and filters."""

    def __call__(self, path: str, **query: str | int | Iterable[str] | None) -> str:
        given = [(name, value) for name, value in query.items() if value]
        return quote(path) + (f"?{urlencode(given, doseq=True, safe='/')}" if given else "")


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
        self._replies: dict[Hashable, PackedReply] = {}
        self._lock = Lock()
        self._fragments: WeakKeyDictionary[object, dict[Hashable, Markup]] = WeakKeyDictionary()
        menu = {name: board.title for name, board in server.boards.items()}
        self.templates = templates("steelyard.web")
        self.templates.filters |= _FILTERS
        self.templates.globals |= {
            "link": links,
            "live": links.live,
            "menu": menu | ({agreement.NAME: agreement.TITLE} if server.config.agreement else {}),
            "site_title": server.config.title,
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
        secret, secure = visitor(request), request.url.scheme == "https"
        page = self.page(template, status, csrf=secret, **context)
        page.set_cookie(COOKIE, secret, httponly=True, samesite="lax", secure=secure)
        page.headers["cache-control"] = "no-store"
        return page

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


class _TableScale(NamedTuple):
    best: Sequence[float | None]
    """The best value of each column that has more than one."""
    ends: tuple[float, float]
    """The range that the averages' intervals cover."""


@lru_cache(64)
def _scale(table: BoardTable) -> _TableScale:
    best = []
    for place, column in enumerate(table.columns):
        values = [figure.value for line in table.lines if (figure := line.figures[place])]
        best.append((max if column.better == "higher" else min)(values) if values[1:] else None)
    ends = [n for line in table.lines if line.average for n in line.average[:3] if n is not None]
    return _TableScale(best, (min(ends, default=0), max(ends, default=0)))


def _span(figure: Sequence[Any], ends: tuple[float, float]) -> str:
    """Write the style that places a value and its interval on a bar between two ends."""
    (value, low, high), (least, most) = figure[:3], ends

    def place(number: float | None) -> str:
        number = value if number is None else number
        return f"{(number - least) / (most - least) if most > least else 0.5:.1%}"

    return f"--low:{place(low)};--at:{place(value)};--high:{place(high)}"


def _number(value: float, metric: Metric, sign: str = "") -> str:
    return f"{value * (100 if metric.percent else 1):{sign}z.{metric.digits}f}"


def _two_lines(column: Column) -> tuple[str, str]:
    """Split a heading below its task, which keeps the column narrow."""
    above, _, below = column.label.partition(" - ")
    if not below and column.task and above.startswith(f"{column.task} "):
        return column.task, above.removeprefix(f"{column.task} ")
    return above, below


def _with_code(text: str) -> Markup:
    """Set the text between backticks as code."""
    parts = enumerate(text.split("`"))
    return Markup().join(Markup("<code>%s</code>") % part if i % 2 else part for i, part in parts)


def _paragraphs(text: str) -> Markup:
    return Markup().join(Markup("<p>%s</p>") % _with_code(part) for part in text.split("\n\n"))


_FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__.lstrip("_"): function
    for function in (_scale, _span, _number, _two_lines, _with_code, _paragraphs, p_value, verdict)
} | {
    "counted": count,
    "twice": lambda value: (value, value),
    "size": lambda n: f"{n / 1e9:.3g}B" if n >= 999.5e6 else f"{n / 1e6:.3g}M",
    "when": lambda moment: f"{moment:%Y-%m-%d %H:%M} UTC",
}
