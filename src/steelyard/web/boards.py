"""The front page, the models' pages, and each board's tables, rows, cells and comparisons."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import Field

from steelyard.agreement import board as agreement
from steelyard.core.board import Column
from steelyard.core.errors import quote
from steelyard.core.result import Result
from steelyard.models.names import hub_id
from steelyard.server.ranking import compare
from steelyard.server.records import NotFound
from steelyard.server.service import Server
from steelyard.server.standings import (
    FACTS,
    Boards,
    Export,
    Listing,
    Selection,
    Standings,
    fact,
    select,
    usual_order,
)
from steelyard.web.rendering import PackedReply, ThisSite

router = APIRouter()
_page = partial(router.get, include_in_schema=False)

PAGE_SIZE = 100
METHODS_SHOWN = 10
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_STATIC, _SHARED = files("steelyard.web") / "static", files("steelyard.core") / "templates"
_ASSETS = {
    "site.css": (_SHARED / "view.css", _STATIC / "site.css"),
    "charts.js": (_SHARED / "charts.js",),
    "icon.svg": (_STATIC / "icon.svg",),
}

_Asked = Annotated[Selection, Query()]


class _PagedSelection(Selection, frozen=True):
    page: str = Field(default="", pattern=r"^([1-9][0-9]{0,5}|all)?$")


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
    standings = site.boards[board]
    return site.cached(
        (standings, asked, "json"), "application/json", lambda: select(standings, asked).to_json()
    ).answer(request)


@router.get("/{board}.csv", response_class=Response)
def table_as_csv(site: ThisSite, request: Request, board: str, asked: _Asked) -> Response:
    """Give a board's tables as CSV. It takes the same filters as the board's page."""
    standings = site.boards[board]
    return site.cached(
        (standings, asked, "csv"), "text/csv", lambda: select(standings, asked).to_csv()
    ).answer(request)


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
    return site.page("row", board=standings.board, row=row, listings=list(filter(None, alone)))


@_page("/{board}/cells/{id}")
def _cell(site: ThisSite, board: str, id: str) -> Response:
    standings = site.boards[board]
    row, view = standings.row_with(id), standings.board.view(site.server.result(id))
    cell = next(cell for cell in row.cells if cell.id == id)
    return site.page("cell", board=standings.board, row=row, cell=cell, view=view)


@_page("/{board}/compare")
def _compare(
    site: ThisSite, board: str, row: Annotated[tuple[str, ...], Query()] = (), cell: str = ""
) -> Response:
    standings = site.boards[board]
    rows, differences = [standings.row(id) for id in row], []
    shared: dict[tuple[str, str], Column] = {}  # one column for each pair of Results
    for metric in standings.board.metrics if len(rows) == 2 else ():
        first, second = (standings.cells[metric.key].get(id, {}) for id in row)
        differences.append((metric, compare(metric, first, second)))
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
        views=[standings.board.view(site.server.result(id)) for id in chosen],
    )


@dataclass(frozen=True)
class ModelOnBoard:
    """One board on which a model appears."""

    standings: Standings
    label: str
    """The model's name in that board's filter."""


class KnownModels:
    """Gathers each model's results across the boards, for the site's model pages."""

    def __init__(self, server: Server, boards: Boards) -> None:
        self._server, self._boards = server, boards
        self._on = lru_cache(2 * len(server.boards))(lambda one: dict(self._find(one)))

    def every(self) -> dict[str, list[ModelOnBoard]]:
        """Map each hub id to its boards. A bare name joins the only hub id that ends in it."""
        seen = [
            (model, ModelOnBoard(standings, label))
            for standings in self._boards.every()
            for label, model in self._on(standings).items()
        ]
        names = {model.casefold(): model for model, _ in reversed(seen)}
        owned: dict[str, set[str]] = {}
        for key in (key for key in names if "/" in key):
            owned.setdefault(key.rpartition("/")[2], set()).add(key)
        found: dict[str, list[ModelOnBoard]] = {}
        for model, place in seen:
            keys = owned.get(model.casefold(), set())
            name = names[min(keys) if len(keys) == 1 else model.casefold()]
            found.setdefault(name, []).append(place)
        return dict(sorted(found.items(), key=lambda item: item[0].casefold()))

    def listings(self, model: str) -> tuple[str, list[Listing]]:
        """Give a model's name, and tables of its rows and of the best methods on it."""
        known = self.every()
        wanted = {model.casefold(), hub_id(model).casefold()}
        for name, places in known.items():
            if wanted & {name.casefold(), *(one.label.casefold() for one in places)}:
                return name, list(_listings(places))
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
            scored = [
                [line for line in lines if line.average or any(line.figures)][:METHODS_SHOWN]
                for _, lines in listing.parts
            ]
            if listing := listing.keeping(line for lines in scored for line in lines):
                yield listing
