"""The front page, the models' pages, and each board's tables, rows, cells and comparisons."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.resources import files
from itertools import chain
from typing import Annotated
from urllib import parse

from fastapi import APIRouter, HTTPException, Query, Request, Response

from steelyard.agreement import board as agreement
from steelyard.agreement.names import match_names
from steelyard.core.axes import side_by_side
from steelyard.core.board import Column
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.result import Result
from steelyard.models.names import hub_id
from steelyard.server.exports import Export, as_csv, as_json
from steelyard.server.ranking import compare
from steelyard.server.records import NotFound
from steelyard.server.service import Server
from steelyard.server.standings import (
    FACTS,
    Boards,
    Listing,
    Selection,
    Standings,
    fact,
    select,
    usual_order,
)
from steelyard.web.rendering import PackedReply, ThisSite, WebSite

router = APIRouter()
_page = partial(router.get, include_in_schema=False)

PAGE_SIZE = 100
METHODS_SHOWN = 10
_LONGEST_NAME = 300
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATIC, _SHARED = files("steelyard.web") / "static", files("steelyard.core") / "templates"
_ASSETS = {
    "site.css": (_SHARED / "view.css", _STATIC / "site.css"),
    "charts.js": (_SHARED / "charts.js",),
    "follow.js": (_STATIC / "follow.js",),
    "submit.js": (_STATIC / "submit.js",),
    "icon.svg": (_STATIC / "icon.svg",),
}

_Asked = Annotated[Selection, Query()]


class _PagedSelection(Selection, frozen=True):
    page: str = ""


@_page("/")
def _front(site: ThisSite, request: Request) -> Response:
    listings = [select(standings, Selection()) for standings in site.boards.every()]
    return site.page("front", listings=listings, agreement=agreement, catalogs=_catalogs(request))


@_page("/models")
def _models(site: ThisSite, request: Request, name: str = "") -> Response:
    models: KnownModels = request.app.state.models
    # The name is in the query, since a browser would tidy the slashes and dots of a path.
    if not name:
        return site.page("models", models=models.every())
    name, listings = models.listings(name)
    grids = agreement.model_scores(name, _catalogs(request))
    return site.page("model", name=name, listings=listings, grids=grids)


def _catalogs(request: Request) -> list[str]:
    board = request.app.state.agreement
    return board.catalogs() if board else []


@_page("/api")
def _api_routes(site: ThisSite, request: Request) -> Response:
    return site.page("api", paths=request.app.openapi()["paths"])


@_page("/static/{name}")
def _static(request: Request, name: str) -> Response:
    return _asset(name).answer(request)


@cache
def _asset(name: str) -> PackedReply:
    if name == "plotly.js":
        from plotly.offline import get_plotlyjs

        return PackedReply(get_plotlyjs(), _MEDIA_TYPES["js"])
    if name not in _ASSETS:
        raise HTTPException(404)
    text = "".join(part.read_text("utf-8") for part in _ASSETS[name])
    return PackedReply(text, _MEDIA_TYPES[name.rpartition(".")[2]])


@router.get("/{board}.json", response_model=Export)
def table_as_json(site: ThisSite, request: Request, board: str, asked: _Asked) -> Response:
    """Give a board's tables as JSON. It takes the same filters as the board's page."""
    return _export(site, request, site.boards[board], asked, as_json, "application/json")


@router.get("/{board}.csv", response_class=Response)
def table_as_csv(site: ThisSite, request: Request, board: str, asked: _Asked) -> Response:
    """Give a board's tables as CSV. It takes the same filters as the board's page."""
    return _export(site, request, site.boards[board], asked, as_csv, "text/csv")


def _export(
    site: WebSite,
    request: Request,
    standings: Standings,
    asked: Selection,
    write: Callable[[Listing], str],
    media_type: str,
) -> Response:
    """Answer with a table, under a name such as circuits-cpr.csv."""
    key, suffix = (standings, asked, media_type), media_type.rpartition("/")[2]
    reply = site.cached(key, media_type, lambda: write(select(standings, asked))).answer(request)
    name = parse.quote(f"{standings.board.name}-{standings.metric(asked.view).key}.{suffix}", "")
    manner = "attachment" if suffix == "csv" else "inline"
    reply.headers["content-disposition"] = f'{manner}; filename="{name}"'
    return reply


@router.get("/{board}/cells/{id}.json")
def cell_as_json(site: ThisSite, board: str, id: str) -> Result:
    """Give the Result behind a cell. On private data it holds only rounded aggregates."""
    site.boards[board].row_with(id)
    return site.server.result(id)


@_page("/{board}")
def _table(
    site: ThisSite, request: Request, board: str, asked: Annotated[_PagedSelection, Query()]
) -> Response:
    standings = site.boards[board]
    if not re.fullmatch(r"([1-9][0-9]{0,8}|all)?", asked.page):
        raise SteelyardError(
            f"There is no page {quote(asked.page)}. Pages are numbered from 1, and the page 'all' "
            "has every row."
        )

    def draw() -> str:
        listing, info = select(standings, asked.but(page="")), site.server.board_info(board)
        total, page, pages = len(listing), 0, -(-len(listing) // PAGE_SIZE)
        if asked.page != "all" and site.links.live and pages > 1:
            page = min(int(asked.page or 1), pages)
            listing = listing.keeping(listing.lines[(page - 1) * PAGE_SIZE :][:PAGE_SIZE])
        paging = {"total": total, "page": page, "pages": pages}
        return site.render("board", listing=listing, info=info, usual_order=usual_order, **paging)

    return site.cached((standings, asked), "text/html", draw).answer(request)


@_page("/{board}/about")
def _about(site: ThisSite, board: str) -> Response:
    return site.page("about", standings=site.boards[board], info=site.server.board_info(board))


@_page("/{board}/rows/{id}")
def _row(site: ThisSite, board: str, id: str) -> Response:
    standings = site.boards[board]
    row = standings.row(id)
    whole = (select(standings, Selection(view=metric.key)) for metric in standings.board.metrics)
    alone = (listing.keeping(x for x in listing.lines if x.row == id) for listing in whole)
    return site.page("row", standings=standings, row=row, listings=list(filter(None, alone)))


@_page("/{board}/cells/{id}")
def _cell(site: ThisSite, board: str, id: str, view: str = "") -> Response:
    standings = site.boards[board]
    row = standings.row_with(id)
    cell = next(cell for cell in row.cells if cell.id == id)
    keys = {measure.column.metric for measure in cell.measures}
    metrics = [metric for metric in standings.board.metrics if metric.key in keys]
    asked = standings.metric(view) if view else None
    metric = asked if asked in metrics else next(iter(metrics), standings.metric())
    scores = [
        one for one in standings.cells[metric.key].get(row.id, {}).values() if one.result == id
    ]
    return site.page(
        "cell",
        standings=standings,
        row=row,
        cell=cell,
        metrics=metrics,
        metric=metric,
        scores=[one for one in scores if one.measure.column.role == "overall"] or scores,
        view=standings.board.view(site.server.result(id)),
    )


@_page("/{board}/compare")
def _compare(
    site: ThisSite,
    board: str,
    row: Annotated[tuple[str, ...], Query()] = (),
    cell: str = "",
    view: str = "",
) -> Response:
    standings = site.boards[board]
    rows, differences, asked = [standings.row(id) for id in row], [], standings.metric(view)
    shared: dict[tuple[str, str], Column] = {}  # one column for each pair of Results
    metrics = sorted(standings.board.metrics, key=lambda metric: metric != asked)
    for metric in metrics if len(rows) == len(set(row)) == 2 else ():
        first, second = (standings.cells[metric.key].get(id, {}) for id in row)
        if lines := compare(metric, first, second):
            differences.append((metric, lines))
        for key in (key for key in first if key in second):
            shared.setdefault((first[key].result, second[key].result), first[key].measure.column)
    chosen = next((pair for pair in shared if shared[pair].key == cell), next(iter(shared), ()))
    return site.page(
        "compare",
        standings=standings,
        rows=rows,
        differences=differences,
        shared=list({column.key: column for column in shared.values()}.values()),
        cell=cell,
        view=view,
        chart=asked.chart or asked.key,
        views=side_by_side([standings.board.view(site.server.result(id)) for id in chosen]),
    )


@dataclass(frozen=True)
class ModelOnBoard:
    """One board on which a model appears."""

    standings: Standings
    label: str
    """The model's name in that board's filter."""
    model: str
    """Its hub id, or else its name, as that board spells it."""


class KnownModels:
    """Gathers each model's results across the boards, for the site's model pages."""

    def __init__(self, server: Server, boards: Boards) -> None:
        self._server, self._boards = server, boards
        self._on = lru_cache(2 * len(server.boards))(lambda one: dict(self._find(one)))

    def every(self) -> dict[str, list[ModelOnBoard]]:
        """Map each model to its boards, under the shortest hub id among its spellings."""
        seen = [
            ModelOnBoard(standings, label, model)
            for standings in self._boards.every()
            for label, model in self._on(standings).items()
        ]
        keys = match_names(place.model for place in seen)
        shortest_last = sorted(keys, key=lambda name: ("/" in name, -len(name), name))
        names = {keys[name]: name for name in shortest_last}
        found: dict[str, list[ModelOnBoard]] = {}
        for place in seen:
            found.setdefault(names[keys[place.model]], []).append(place)
        return dict(sorted(found.items(), key=lambda item: item[0].casefold()))

    def listings(self, model: str) -> tuple[str, list[Listing]]:
        """Give a model's name, and tables of its rows and of the best methods on it."""
        known, wanted = self.every(), hub_id(model[:_LONGEST_NAME])
        keys = match_names([*known, wanted])
        places = [(name, place) for name in known for place in known[name]]
        for name in chain(
            (name for name, place in places if place.model == model),
            (name for name in known if keys[name] == keys[wanted]),
            (name for name, place in places if place.label.casefold() == model.casefold()),
        ):
            return name, list(_listings(known[name]))
        raise NotFound(f"No board has a result for the model {quote(model)}.")

    def _find(self, standings: Standings) -> Iterator[tuple[str, str]]:
        if standings.board.subject == "model":
            for label in standings.models(standings.metric()):
                yield label, hub_id(label)
            return
        cells = (cell for row in standings.published for cell in row.cells)
        examples = {m.column.model: cell.id for cell in cells for m in cell.measures}
        track = "causal" if standings.board.name == "causal" else "circuits"
        for title, cell in examples.items():
            if title:
                yield title, hub_id(self._server.result(cell).provenance.model or title, track)


def _listings(places: list[ModelOnBoard]) -> Iterator[Listing]:
    for standings in dict.fromkeys(one.standings for one in places):
        for metric in standings.board.metrics:
            offered = standings.models(metric)
            labels = [s.label for s in places if s.standings is standings and s.label in offered]
            if not labels:
                continue
            rows = [row for row in standings.published if row.model in labels]
            facts = tuple(name for name in FACTS if any(fact(row, name) for row in rows))
            listing = select(standings, Selection(view=metric.key, model=tuple(labels), show=facts))
            most = METHODS_SHOWN if standings.board.subject == "method" else None
            scored = [
                [line for line in lines if line.average or any(line.figures)][:most]
                for _, lines in listing.parts
            ]
            if listing := listing.keeping(line for lines in scored for line in lines):
                yield listing
