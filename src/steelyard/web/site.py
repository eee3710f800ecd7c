"""What every route needs: the server, its standings, the templates and prepared replies."""

import asyncio
import gzip
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import Lock
from typing import Annotated, Any, Self
from weakref import WeakKeyDictionary

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse
from markupsafe import Markup

from steelyard.agreement import board as agreement
from steelyard.app.agreement_board import AgreementBoard
from steelyard.app.known_models import KnownModels
from steelyard.core.hashing import __version__
from steelyard.core.view import templates
from steelyard.server.service import Server
from steelyard.server.standings import Boards
from steelyard.web import wording
from steelyard.web.guards import for_visitor, visitor
from steelyard.web.links import Links

_KEPT_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Prepared:
    """A reply that is the same for everyone, compressed once."""

    body: bytes
    packed: bytes
    tag: str
    media_type: str

    @classmethod
    def of(cls, text: str, media_type: str) -> Self:
        # Without its mark, Excel takes a CSV for Windows-1252.
        marked = media_type == "text/csv" and not text.isascii()
        body = text.encode("utf-8-sig" if marked else "utf-8", "replace")
        tag = f'W/"{hashlib.sha256(body).hexdigest()[:24]}"'
        return cls(body, gzip.compress(body, 3), tag, media_type)

    def reply(self, request: Request) -> Response:
        headers = {"etag": self.tag, "cache-control": "no-cache", "vary": "accept-encoding"}
        if request.headers.get("if-none-match") == self.tag:
            return Response(None, 304, headers)
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(self.body, 200, headers, self.media_type)
        return Response(self.packed, 200, headers | {"content-encoding": "gzip"}, self.media_type)


class Site:
    def __init__(self, server: Server, links: Links) -> None:
        self.server, self.links, self.boards = server, links, Boards(server)
        self.models = KnownModels(server, self.boards)
        self.agreement = AgreementBoard(self.boards) if server.config.agreement else None
        self.agreement_turns = asyncio.Semaphore(8)
        """Requests that wait for that board must not take the threads that the others need."""
        self._prepared: dict[Hashable, Prepared] = {}
        self._lock = Lock()
        self._drawn: WeakKeyDictionary[object, dict[Hashable, Markup]] = WeakKeyDictionary()

        menu = {name: board.title for name, board in server.boards.items()}
        self._templates = templates("steelyard.web")
        self._templates.filters |= wording.FILTERS
        self._templates.globals |= {
            "link": links,
            "live": links.live,
            "menu": menu | ({agreement.NAME: agreement.TITLE} if self.agreement else {}),
            "site_title": server.config.title,
            "version": __version__,
            "once": self._once,
        }

    def render(self, template: str, /, **context: Any) -> str:
        return self._templates.get_template(f"{template}.html").render(context)

    def page(self, template: str, status: int = 200, /, **context: Any) -> Response:
        return HTMLResponse(self.render(template, **context).encode(errors="replace"), status)

    def form(
        self, request: Request, template: str, status: int = 200, /, **context: Any
    ) -> Response:
        """A page with a form that changes something."""
        csrf = visitor(request)
        return for_visitor(request, self.page(template, status, csrf=csrf, **context))

    def prepared(self, key: Hashable, media_type: str, make: Callable[[], str]) -> Prepared:
        """Made once for a key, which must hold all that the text depends on."""
        with self._lock:
            if key in self._prepared:
                found = self._prepared[key] = self._prepared.pop(key)
                return found
        made = Prepared.of(make(), media_type)
        with self._lock:
            self._prepared[key] = made
            while sum(len(kept.body) for kept in self._prepared.values()) > _KEPT_BYTES:
                del self._prepared[next(iter(self._prepared))]
        return made

    def _once(self, subject: object, variant: Hashable, caller: Callable[[], Markup]) -> Markup:
        """A piece, such as a table's line, is drawn once, whatever order or page shows it."""
        drawn = self._drawn.setdefault(subject, {})
        if variant not in drawn:
            drawn[variant] = caller()
        return drawn[variant]


async def _site(request: Request) -> Site:
    return request.app.state.site


Here = Annotated[Site, Depends(_site)]
