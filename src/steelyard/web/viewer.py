"""The pages of `steelyard view`, which shows the transcripts of one run or two on loopback."""

import gc
import os
import re
import signal
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice, pairwise
from string import ascii_uppercase
from typing import Annotated, Any, NamedTuple, cast
from urllib.parse import urlencode

import numpy as np
import uvicorn
from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from markupsafe import Markup
from pydantic import PositiveInt, ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware

from steelyard.core.errors import SteelyardError, count, explain, printable
from steelyard.core.files import StrPath, existing
from steelyard.core.progress import note, say
from steelyard.core.transcripts import NO_RESPONSE, Row
from steelyard.core.view import templates
from steelyard.robustness.options import TranscriptOptions
from steelyard.robustness.results import VARIANTS
from steelyard.web.browsing import Filters, Runs, Selected
from steelyard.web.transcript_index import FACETS, is_humanlike, open_index

HOST = "127.0.0.1"
PAGE_SIZE = 20

_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}
_STYLES = ("core/templates/view.css", "web/static/site.css", "web/static/viewer.css")
_ENDINGS = {"length": "cut off", "stop": "stopped", NO_RESPONSE: "no response"}
_WHAT_DIFFERS = ("question", "prompt", "thinking", "reply", "verdict", "probability", "finish")
_SHOWN_CHARACTERS = 600
_MOST_HITS = 200
_QUICK_RECORD = 2**20  # bytes; a list that quoted from larger items would be slow

router = APIRouter()


def serve_runs(sources: Sequence[StrPath], options: TranscriptOptions, port: int = 0) -> None:
    """Serve one run, or two side by side, until Ctrl-C or SIGTERM."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SteelyardError(f"Cannot listen on port {port}: {cause}. Leave out --port.") from error
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so no half index is left
    with listener, ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, usual)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_viewer(sources, options)
        gc.freeze()  # or a page would now and then wait for a collection of all that was loaded
        say(f"http://{HOST}:{listener.getsockname()[1]}/")
        note("Open that address in a browser. Ctrl-C stops the viewer.")
        config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=2)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def create_viewer(
    sources: Sequence[StrPath], options: TranscriptOptions, *, progress: bool = True
) -> FastAPI:
    """Index the runs, and build the site that shows them."""
    app = FastAPI(openapi_url=None)
    if absent := [os.fspath(source) for source in sources if not existing(source)]:
        raise SteelyardError(f"There is no folder or file {absent[0]!r}.")
    if len(set(map(is_humanlike, sources))) > 1:
        raise SteelyardError(f"{sources[0]} and {sources[1]} are of different benchmarks.")
    if len(sources) > 1 and not is_humanlike(sources[0]):
        # As in `compare`. Under two protocols, equal replies could seem to have flipped.
        options = options.replace(protocol=options.protocol or "corrected")
    runs = app.state.runs = Runs([open_index(source, options, progress) for source in sources])
    pages = app.state.pages = templates("steelyard.web")
    pages.finalize = lambda value: _visible(value) if type(value) is str else value
    pages.filters |= {"counted": count, "marked": _marked, "folded": _folded, "words": _words}
    pages.globals |= {
        "runs": runs,
        "noun": "question" if runs.is_graded else "item",
        "labels": {name: _words(runs.indexes[0].roles.get(name, name)) for name in FACETS},
        "totals": [Counter(index.replies["verdict"].tolist()) for index in runs.indexes],
        "letters": ascii_uppercase,
        "variant_names": VARIANTS,
    }
    app.include_router(router)
    # A site whose name is made to lead here must not be able to read private questions.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    app.middleware("http")(_with_headers)
    for kind in (SteelyardError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


class _ListAddress(Filters, frozen=True):
    page: PositiveInt = 1


class _ItemAddress(Filters, frozen=True):
    key: str


# The routes are coroutines so that they run one at a time, as they share unfinished searches.
@router.get("/")
async def _list(request: Request, asked: Annotated[_ListAddress, Query()]) -> Response:
    runs: Runs = request.app.state.runs
    filters = _filters(asked)
    selected = runs.select(filters)
    selected.search_on()
    pages = max(1, -(-len(selected.items) // PAGE_SIZE))
    page = min(asked.page, pages)
    items = selected.items[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
    lines = [_line(runs, item, selected, filters) for item in items]
    choices = {facet: runs.choices(facet, filters) for facet in FACETS}
    shown = {"lines": lines, "choices": choices, "page": page, "pages": pages}
    return _page(request, "viewer_list", filters, selected=selected, **shown)


@router.get("/item")
async def _item(request: Request, asked: Annotated[_ItemAddress, Query()]) -> Response:
    runs: Runs = request.app.state.runs
    if asked.key not in runs.items.index:
        raise HTTPException(404)
    item, filters = cast(int, runs.items.index.get_loc(asked.key)), _filters(asked)
    if item not in (selected := runs.select(filters)).items:
        selected.search_on()
    place = selected.items.index(item) if item in selected.items else None
    before, after = (
        runs.items.index[selected.items[place + step]]
        if place is not None and 0 <= place + step < len(selected.items)
        else None
        for step in (-1, 1)
    )
    rows = _rows(runs, item, marked=True)
    return _page(
        request,
        "viewer_item",
        filters,
        item=_line(runs, item, selected, filters),
        question=rows[0],
        options=next((row.get("options") for row in rows if _is_in_order(row)), None),
        is_worded_alike=len({row.get("question") for row in rows}) == 1,
        cells=_cells(runs, item, selected, rows),
        place=place,
        page=(place or 0) // PAGE_SIZE + 1,
        before=before,
        after=after,
        selected=selected,
    )


@router.get("/viewer.css")
async def _styles() -> Response:
    text = "".join((files("steelyard") / name).read_text("utf-8") for name in _STYLES)
    return Response(text, media_type="text/css")


@router.get("/icon.svg")
async def _icon() -> Response:
    icon = files("steelyard.web") / "static/icon.svg"
    return Response(icon.read_bytes(), media_type="image/svg+xml")


async def _with_headers(
    request: Request, answer: Callable[[Request], Awaitable[Response]]
) -> Response:
    response = await answer(request)
    response.headers.update(_HEADERS)
    return response


async def _refuse(request: Request, error: Exception) -> Response:
    status, message = 422, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, "There is no such page."
    elif isinstance(error, RequestValidationError):
        message = f"The address is not valid ({explain(cast(ValidationError, error))})."
        if error.errors()[0]["loc"][-1] == "page":
            message = "There is no such page. Pages are numbered from 1."
    return _page(request, "viewer_base", Filters(), status, problem=message)


def _filters(asked: Filters) -> Filters:
    return Filters(**{name: getattr(asked, name) for name in Filters.model_fields})


def _page(
    request: Request, template: str, filters: Filters, status: int = 200, /, **context: Any
) -> Response:
    def link(path: str = "/", **changes: str | int | None) -> str:
        """Write an address that keeps the page's filters."""
        given = {name: value for name, value in (dict(filters) | changes).items() if value}
        return f"{path}?{urlencode(given)}" if given else path

    page = request.app.state.pages.get_template(f"{template}.html")
    return HTMLResponse(page.render(filters=filters, link=link, **context), status)


@dataclass
class _Cell:
    """One variant of an item."""

    number: int
    task: str
    variant: str
    drop: float
    is_flipped: bool
    is_found: bool = False
    """Whether a reply of its own passes the page's filters."""
    verdicts: tuple[Counter[str], ...] = field(default_factory=lambda: (Counter(), Counter()))
    """For each run, the weight of each verdict."""
    replies: tuple[dict[Any, Row], ...] = field(default_factory=lambda: ({}, {}))
    """For each run, the different replies. Each has the number of its `copies`."""

    @property
    def wordings(self) -> set[str]:
        """Its questions. There are several where a condition is counterbalanced."""
        return {row.get("question", "") for of_run in self.replies for row in of_run.values()}


def _cells(runs: Runs, item: int, selected: Selected, rows: Sequence[Row] = ()) -> list[_Cell]:
    """Sort an item's replies by variant. Without `rows`, only their verdicts are counted."""
    positions, found = runs.replies_of(item), set(selected.replies_of(item))
    columns = ["cell", "run", "task", "variant", "verdict", "weight"]
    replies = runs.replies.iloc[positions.start : positions.stop]
    cells: dict[int, _Cell] = {}
    facts = zip(positions, *(replies[name].tolist() for name in columns), strict=True)
    for at, (position, key, run, task, variant, verdict, weight) in enumerate(facts):
        if key not in cells:
            cells[key] = _Cell(len(cells), task, variant, runs.drop[key], runs.moved[key] > 1e-9)
        cell = cells[key]
        cell.is_found |= position in found
        cell.verdicts[run][verdict or "missing"] += weight
        if rows:
            same = tuple(rows[at].get(name) for name in _WHAT_DIFFERS)
            first = {**rows[at], "copies": 0, "is_found": position in found}
            cell.replies[run].setdefault(same, first)["copies"] += 1
    return list(cells.values())


def _rows(runs: Runs, item: int, *, marked: bool) -> list[Row]:
    """Read an item's rows, in the order of `Runs.replies_of`."""
    held = zip(runs.indexes, runs.places[:, item].tolist(), strict=True)
    return [row for index, at in held if at >= 0 for row in index.rows(at, marked=marked)]


def _is_in_order(row: Row) -> bool:
    return row.get("answer") == row.get("original_answer") and "original_options" not in row


def _line(runs: Runs, item: int, selected: Selected, filters: Filters) -> Row:
    """Sum an item up for the list, with the words around the first thing that a search found."""
    cells = _cells(runs, item, selected)
    line: Row = {"key": runs.items.index[item], **runs.items.iloc[item], "cells": cells}
    line["totals"] = [sum((cell.verdicts[run] for cell in cells), Counter()) for run in (0, 1)]
    for name in ("consistency", "score"):
        line[name] = [None if np.isnan(n) else n for n in getattr(runs, name)[:, item]]
    held = zip(runs.indexes, runs.places[:, item], strict=True)
    size = sum(index.items["size"].iat[at] for index, at in held if at >= 0)
    fields = [name for name in ("reply", "thinking") if filters.within in ("", name)]
    line["quote"] = None
    if filters.search and size < _QUICK_RECORD:
        rows, first = _rows(runs, item, marked=False), runs.replies_of(item)[0]
        texts = (rows[at - first].get(n, "") for at in selected.replies_of(item) for n in fields)
        if hit := next(filter(None, map(_pattern(filters.search).search, texts)), None):
            text, start, end = hit.string, max(hit.start() - 70, 0), hit.end() + 90
            line["quote"] = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    return line


def _pattern(search: str) -> re.Pattern[str]:
    return re.compile(re.escape(search) or "(?!)", re.IGNORECASE)


def _visible(text: str) -> str:
    """Spell out the characters that would not show, or would turn the text around."""
    return printable(text.replace("\r\n", "\n"))


def _words(name: str) -> str:
    return _ENDINGS.get(name, name.replace("_", " "))


def _marked(text: str, search: str, answer: Sequence[int] | None = None) -> Markup:
    """Escape a text, and mark the answer and what was searched for."""
    hits = [hit.span() for hit in islice(_pattern(search).finditer(text), _MOST_HITS)]
    edges = sorted({0, len(text), *(answer or ()), *(edge for hit in hits for edge in hit)})
    parts = []
    for start, end in pairwise(edges):
        part: str = Markup.escape(_visible(text[start:end]))
        if any(low <= start < high for low, high in hits):
            part = Markup('<mark class="hit">%s</mark>') % part
        if answer and answer[0] <= start < answer[1]:
            part = Markup('<mark class="answer">%s</mark>') % part
        parts.append(part)
    return Markup().join(parts)


class _Folded(NamedTuple):
    """A long reply in three parts, of which the outer two are folded away."""

    before: str
    shown: str
    after: str
    answer: tuple[int, int] | None
    """The answer's place in `shown`."""


def _folded(text: str, answer: Sequence[int] | None) -> _Folded:
    """Keep in sight the lines around the answer, or else the end. No word is cut in two."""
    blank, text = len(text) - len(text.lstrip("\n")), text.lstrip("\n")
    low, high = (max(edge - blank, 0) for edge in answer) if answer else (len(text), len(text))
    end = high + _SHOWN_CHARACTERS // 4
    start = min(low, min(end, len(text)) - _SHOWN_CHARACTERS)
    if start < _SHOWN_CHARACTERS // 4:
        start = 0
    else:
        breaks = (text.find(gap, start, min(low, start + 200)) + 1 for gap in "\n ")
        start = next(filter(None, breaks), start)
    if len(text) - end < _SHOWN_CHARACTERS // 4:
        end = len(text)
    else:
        end = next(filter(None, (text.find(gap, end, end + 200) + 1 for gap in "\n ")), end)
    return _Folded(
        text[:start], text[start:end], text[end:], (low - start, high - start) if answer else None
    )
