"""A board's tables, its About page, a row, a cell, and two rows side by side."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from steelyard.core.board import Column
from steelyard.core.result import Result
from steelyard.server import exports
from steelyard.server.ranking import compare
from steelyard.server.selection import Selection, select, usual_order
from steelyard.web.site import Here

router = APIRouter()

PAGE = 100


class Paged(Selection, frozen=True):
    page: str = Field(default="", pattern=r"^([1-9][0-9]{0,5}|all)?$")


@router.get("/{board}.json", response_model=exports.Export)
def table_as_json(
    site: Here, request: Request, board: str, asked: Annotated[Selection, Query()]
) -> Response:
    """A board's tables, with the page's filters."""
    standings = site.boards[board]
    return site.prepared(
        (standings, asked, "json"),
        "application/json",
        lambda: exports.as_json(select(standings, asked)),
    ).reply(request)


@router.get("/{board}.csv", response_class=Response)
def table_as_csv(
    site: Here, request: Request, board: str, asked: Annotated[Selection, Query()]
) -> Response:
    """The same as CSV."""
    standings = site.boards[board]
    return site.prepared(
        (standings, asked, "csv"), "text/csv", lambda: exports.as_csv(select(standings, asked))
    ).reply(request)


@router.get("/{board}/cells/{id}.json")
def cell_as_json(site: Here, board: str, id: str) -> Result:
    """The Result behind a cell. On private data it holds only rounded aggregates."""
    site.boards[board].row_with(id)
    return site.server.result(id)


@router.get("/{board}", include_in_schema=False)
def table(site: Here, request: Request, board: str, asked: Annotated[Paged, Query()]) -> Response:
    standings = site.boards[board]

    def draw() -> str:
        listing = select(standings, asked.but(page=""))
        total, page = len(listing), 0
        pages = -(-total // PAGE)
        if asked.page != "all" and site.links.live and pages > 1:
            page = min(int(asked.page or 1), pages)
            listing = listing.keeping(listing.lines[(page - 1) * PAGE :][:PAGE])
        return site.render(
            "board",
            listing=listing,
            info=site.server.board_info(board),
            total=total,
            page=page,
            pages=pages,
            usual_order=usual_order,
        )

    return site.prepared((standings, asked), "text/html", draw).reply(request)


@router.get("/{board}/about", include_in_schema=False)
def about(site: Here, board: str) -> Response:
    standings = site.boards[board]
    return site.page("about", standings=standings, info=site.server.board_info(board))


@router.get("/{board}/rows/{id}", include_in_schema=False)
def row(site: Here, board: str, id: str) -> Response:
    standings = site.boards[board]
    found = standings.row(id)
    listings = (select(standings, Selection(view=metric.key)) for metric in standings.board.metrics)
    own = [one.keeping(line for line in one.lines if line.row == id) for one in listings]
    return site.page("row", board=standings.board, row=found, listings=list(filter(None, own)))


@router.get("/{board}/cells/{id}", include_in_schema=False)
def cell(site: Here, board: str, id: str) -> Response:
    standings = site.boards[board]
    found = standings.row_with(id)
    return site.page(
        "cell",
        board=standings.board,
        row=found,
        cell=next(cell for cell in found.cells if cell.id == id),
        view=standings.board.view(site.server.result(id)),
    )


@router.get("/{board}/compare", include_in_schema=False)
def side_by_side(
    site: Here, board: str, row: Annotated[tuple[str, ...], Query()] = (), cell: str = ""
) -> Response:
    standings = site.boards[board]
    rows = [standings.row(id) for id in row]
    differences, views = [], []
    shared: dict[tuple[str, str], Column] = {}
    if len(rows) == 2:
        for metric in standings.board.metrics:
            first, second = (standings.cells[metric.key].get(id, {}) for id in row)
            differences.append((metric, compare(metric, first, second)))
            for key in (key for key in first if key in second):
                results = (first[key].result, second[key].result)
                shared.setdefault(results, first[key].column)
        chosen = next((r for r, column in shared.items() if column.key == cell), None)
        views = [
            standings.board.view(site.server.result(id)) for id in chosen or next(iter(shared), ())
        ]
    return site.page(
        "compare",
        standings=standings,
        rows=rows,
        differences=differences,
        shared=list({column.key: column for column in shared.values()}.values()),
        cell=cell,
        views=views,
    )
