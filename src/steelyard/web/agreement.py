"""The agreement board, which tests catalogs, the server's columns and visitors' own scores."""

import asyncio
import secrets
import shutil
import threading
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from pydantic import Field
from starlette.datastructures import FormData

from steelyard.agreement import Column, ScoreTable, board, matrix, rank
from steelyard.agreement import views as agreement_views
from steelyard.agreement.charts import analysis_charts
from steelyard.core.downloads import UNPRINTABLE
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.hosting import quietly
from steelyard.core.result import Result
from steelyard.core.tables import to_csv
from steelyard.core.view import Grid
from steelyard.server.records import BadInput, NotFound
from steelyard.server.standings import Address, Boards, Order, Standings, in_order, matching
from steelyard.web.api import FILE_SCHEMA, uploads_of
from steelyard.web.guards import read_form, visitor
from steelyard.web.rendering import PackedReply, ThisSite, WebSite

router = APIRouter()
_page = partial(router.get, include_in_schema=False)

UPLOADS_KEPT = 64
_LOOK_AGAIN_SECONDS = 30
_FIELDS = {
    "Rank": "rank",
    "Benchmark": "name",
    "Z score": "z",
    "Correlation": "value",
    "Correlation low": "low",
    "Correlation high": "high",
    "p value": "p",
    "Models": "shared",
    "Verdict": "verdict",
    "Firm": "firm",
    "Member": "member",
    "Tag": "tag",
    "Source": "source",
}


class AgreementSetup(Address, frozen=True):
    """The part of the page's address that decides what is computed."""

    catalog: str = Field(default="", description="By default the first that the server has.")
    members: tuple[str, ...] = Field(default=(), description="Benchmarks' names, or `all`.")
    correlation: str = Field(default="kendall", description="kendall, pearson or spearman.")
    strategy: str = Field(default="random", description="random, top, middle, bottom, adjacent.")
    k: int = Field(default=0, description="Models in one correlation. 0: all, or 5 if not random.")
    ours: bool = Field(default=False, description="Test the columns of the server's model boards.")


class AgreementQuery(AgreementSetup, frozen=True):
    """The page's whole address: the setup, and how its table is filtered and sorted."""

    upload: str = Field(default="", description="A table that this browser has uploaded.")
    benchmark: str = Field(default="", description="The one that the histogram marks.")
    q: str = Field(default="", max_length=200)
    tag: tuple[str, ...] = ()
    sort: Literal["", "rank", "name", "z", "value", "p", "shared", "source"] = ""
    order: Order = ""

    def query(self, **changes: Any) -> dict[str, Any]:
        """Give the query of a link to the same page, leaving out what has its default."""
        given = super().query(**changes)
        return {k: v for k, v in given.items() if k not in _DEFAULTS or v != _DEFAULTS[k]}


_DEFAULTS = dict(AgreementQuery())


@dataclass(frozen=True, eq=False)
class TestedCatalog:
    """A ranking of benchmarks, with the tables and settings that gave it."""

    result: Result
    tables: Sequence[ScoreTable]
    settings: dict[str, Any]

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The table's rows, one for each tested benchmark."""
        return board.standings(self.result)

    @cached_property
    def summary(self) -> str:
        """The sentence that says what was tested."""
        return agreement_views.view(self.result).subtitle

    @property
    def candidates(self) -> list[str]:
        """The benchmarks that a visitor can put in the aggregate, its present members first."""
        every = [*self.rows, *self.result.details["untested"]]
        names = [row["name"] for row in every if not row["yours"]]
        members = self.result.details["aggregate"]["members"]
        return sorted(names, key=lambda name: (name not in members, name.casefold()))

    def marked(self, choice: AgreementQuery) -> str:
        """Name the benchmark to highlight: the chosen one, the visitor's, or the Arena."""
        rows = sorted(self.rows, key=lambda row: (not row["yours"], row["name"] != "LMSys Arena"))
        return choice.benchmark or rows[0]["name"]

    def shown(self, choice: AgreementQuery) -> list[dict[str, Any]]:
        """Filter and sort the rows as the address asks."""
        texts = {i: f"{row['name']} {row['source']}".casefold() for i, row in enumerate(self.rows)}
        found = (self.rows[i] for i in matching(choice.q, texts))
        rows = [row for row in found if not choice.tag or row["tag"] in choice.tag or row["yours"]]
        sort = choice.sort or "z"

        def key(row: dict[str, Any]) -> Any:
            return row[sort].casefold() if isinstance(row[sort], str) else row[sort]

        return in_order(rows, key, choice.order or usual_order(sort))

    def csv(self, choice: AgreementQuery) -> str:
        """Write the rows that the address leaves as CSV."""
        lines = ([row[key] for key in _FIELDS.values()] for row in self.shown(choice))
        return to_csv([_FIELDS, *lines])


def usual_order(sort: str) -> Order:
    """Give the direction in which a column sorts unless the visitor says otherwise."""
    return "desc" if sort in ("z", "value", "shared") else "asc"


class AgreementBoard:
    """Runs and caches the page's tests, one at a time so that they cannot slow other pages."""

    def __init__(self, boards: Boards) -> None:
        self._boards, self._lock = boards, threading.Lock()
        self.slots = asyncio.Semaphore(8)
        """Requests that wait for this board must not take the threads that other pages need."""
        self._uploads: dict[tuple[str, str], ScoreTable] = {}
        self._catalogs = lru_cache(1)(lambda period: board.catalogs_here())
        self._ours = lru_cache(1)(_columns_of)
        self._tested = lru_cache(32)(_tested)
        self._analysed = lru_cache(None)(
            lambda name: _tested(AgreementSetup(catalog=name), (), True)
        )

    def catalogs(self) -> list[str]:
        """Name the catalogs that are on this machine."""
        return self._catalogs(time.monotonic() // _LOOK_AGAIN_SECONDS)

    def server_columns(self) -> ScoreTable | None:
        """Give the columns of the server's model boards as a table, if there are any."""
        return self._ours(*(one for one in self._boards.every() if one.board.subject == "model"))

    def read(self, name: str, file: IO[bytes]) -> ScoreTable:
        """Read an upload. Its file name is its source, and names a column that has no name."""
        name = UNPRINTABLE.sub("", name.replace("\\", "/").rpartition("/")[2])[-60:].lstrip(". ")
        with self._lock, TemporaryDirectory() as folder:
            with (path := Path(folder, name or "upload")).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            return board.read_upload(path)

    def keep(self, visitor: str, table: ScoreTable) -> str:
        """Keep an upload in memory until newer ones push it out, and give its id."""
        name = secrets.token_hex(8)
        with self._lock:
            self._uploads[visitor, name] = table
            if len(self._uploads) > UPLOADS_KEPT:
                del self._uploads[next(iter(self._uploads))]
        return name

    def upload(self, visitor: str, name: str) -> ScoreTable | None:
        """Find the table that this visitor uploaded under an id."""
        found = self._uploads.get((visitor, name))
        if name and found is None:
            raise NotFound(
                "This address names an upload of another browser, or one that is no longer kept. "
                "Upload the table again."
            )
        return found

    def test(self, asked: AgreementSetup, upload: ScoreTable | None = None) -> TestedCatalog:
        """Rank the benchmarks of a catalog, with those of the server or an upload."""
        ours = self.server_columns() if asked.ours else None
        if asked.ours and ours is None:
            raise SteelyardError("No model has finished on this server's boards yet.")
        here = self.catalogs()
        name = choose("catalog", asked.catalog, here) if asked.catalog else here[0]
        setup = AgreementSetup.model_validate(dict(asked) | {"catalog": name})
        with self._lock:
            return self._tested(setup, tuple(filter(None, (upload, ours))))

    def analyses(self) -> Result:
        """Run the paper's analyses on the default catalog."""
        with self._lock:
            return self._analysed(self.catalogs()[0]).result

    def pair(self, tested: TestedCatalog, names: Sequence[str]) -> Grid | str:
        """Compare two benchmarks in a table, or say why they cannot be compared."""
        try:
            with self._lock, quietly():
                found = matrix(tested.tables, only=names, **tested.settings)
        except SteelyardError as error:
            return str(error)
        return board.pair_grid(found)


def _tested(
    setup: AgreementSetup, tables: tuple[ScoreTable, ...], analyses: bool = False
) -> TestedCatalog:
    catalog = board.catalog_for(tables, setup.catalog)
    settings = setup.model_dump(include={"correlation", "strategy"})
    settings |= {"catalog": catalog, "k": setup.k or None}
    members = ("all",) if "all" in setup.members or not catalog.tables else setup.members
    with quietly():  # the log should not name visitors' columns
        result = rank(tables, members=members, analyses=analyses, **settings)
    return TestedCatalog(result, tables, settings)


def _columns_of(*boards: Standings) -> ScoreTable | None:
    """Make a benchmark of each published column that has two models or more."""
    found: dict[Column, dict[str, float]] = {}
    for standings in boards:
        for metric in standings.board.metrics:
            for number, table in enumerate(standings.tables(metric), 1):
                suffix, source = f" ({number})" * (number > 1), f"this server: {table.conditions}"
                for place, column in enumerate([table.overall, *table.columns]):
                    scores: dict[str, float] = {}
                    for line in table.lines:
                        row = standings.rows[line.row]
                        if figure := [line.average, *line.figures][place]:
                            scores.setdefault(row.model or row.name, figure.value)
                    if column and len(scores) > 1:
                        name = f"{standings.board.title}: {column.label}{suffix}"
                        lower = column.better == "lower"
                        found[Column(name, source, lower_is_better=lower, from_user=True)] = scores
    return board.table_of(found) if found else None


_SCHEMA = {"type": "object", "properties": {"file": FILE_SCHEMA}, "required": ["file"]}
_UPLOAD = {"requestBody": {"content": {"multipart/form-data": {"schema": _SCHEMA}}}}


class _TwoBenchmarks(AgreementQuery, frozen=True):
    row: tuple[str, ...] = ()


async def _take_slot(request: Request) -> AsyncIterator[AgreementBoard]:
    agreement: AgreementBoard = request.app.state.agreement
    async with agreement.slots:
        yield agreement


_Board = Annotated[AgreementBoard, Depends(_take_slot)]
_Asked = Annotated[AgreementQuery, Query()]


@_page("/agreement")
def _table(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    return _table_page(site, agreement, request, choice)


@router.post("/agreement", include_in_schema=False)
async def _upload(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    choice = choice.but(upload="", benchmark="")
    async with read_form(request, board.MAX_UPLOAD_MB, 1) as form:
        try:
            scores = await run_in_threadpool(_read_scores, agreement, form)
            await run_in_threadpool(agreement.test, choice, scores)
        except SteelyardError as error:
            return await run_in_threadpool(_table_page, site, agreement, request, choice, error)
    kept = await run_in_threadpool(agreement.keep, visitor(request), scores)
    return RedirectResponse(site.links("/agreement", **choice.query(upload=kept)), 303)


@router.post("/api/agreement", openapi_extra=_UPLOAD)
async def test_a_table(
    agreement: _Board, request: Request, setup: Annotated[AgreementSetup, Query()]
) -> Result:
    """Test a table of scores, as CSV or xlsx, against the aggregate. It needs no token."""
    async with read_form(request, board.MAX_UPLOAD_MB, 1, check_csrf=False) as form:
        scores = await run_in_threadpool(_read_scores, agreement, form)
    return (await run_in_threadpool(agreement.test, setup, scores)).result


@router.get("/agreement.json", response_model=Result)
def agreement_as_json(agreement: _Board, request: Request, choice: _Asked) -> Response:
    """Give the agreement board as the Result of `steelyard agreement rank`."""
    text = _test(agreement, request, choice).result.to_json()
    return _private(PackedReply(text, "application/json").answer(request))


@router.get("/agreement.csv", response_class=Response)
def agreement_as_csv(agreement: _Board, request: Request, choice: _Asked) -> Response:
    """Give the agreement board's table as CSV."""
    text = _test(agreement, request, choice).csv(choice)
    return _private(PackedReply(text, "text/csv").answer(request))


@router.get("/agreement/example.csv", response_class=Response)
def example(agreement: _Board, request: Request, catalog: str = "") -> Response:
    """Give a table to try the upload with: a simulated benchmark on the catalog's models."""
    text = board.example(agreement.test(AgreementSetup(catalog=catalog)).result)
    return PackedReply(text, "text/csv").answer(request)


@_page("/agreement/about")
def _about(site: ThisSite, agreement: _Board) -> Response:
    result = agreement.analyses()
    charts, settings = analysis_charts(result.details["analyses"]), result.provenance.settings
    return site.page("agreement_about", board=board, charts=charts, catalog=settings["catalog"])


@_page("/agreement/benchmark")
def _benchmark(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    tested = _test(agreement, request, choice)
    views = [board.benchmark_view(tested.result, tested.marked(choice))]
    return _private(site.page("benchmarks", board=board, choice=choice, views=views, pair=None))


@_page("/agreement/compare")
def _compare(
    site: ThisSite, agreement: _Board, request: Request, choice: Annotated[_TwoBenchmarks, Query()]
) -> Response:
    if len(set(choice.row)) != 2:
        raise BadInput("Go back, and tick exactly two benchmarks to compare.")
    tested = _test(agreement, request, choice)
    views = [board.benchmark_view(tested.result, name) for name in choice.row]
    pair, back = agreement.pair(tested, choice.row), choice.but(row=())
    return _private(site.page("benchmarks", board=board, choice=back, views=views, pair=pair))


def _read_scores(agreement: AgreementBoard, form: FormData) -> ScoreTable:
    for sent in uploads_of(form):
        return agreement.read(sent.name, sent.file)
    raise BadInput("Choose a file of scores to upload.")


def _test(agreement: AgreementBoard, request: Request, choice: AgreementQuery) -> TestedCatalog:
    return agreement.test(choice, agreement.upload(visitor(request), choice.upload))


def _private(response: Response) -> Response:
    response.headers["cache-control"] = "private, no-cache"  # it may show the visitor's upload
    return response


def _table_page(
    site: WebSite,
    agreement: AgreementBoard,
    request: Request,
    choice: AgreementQuery,
    error: SteelyardError | None = None,
) -> Response:
    """Draw the board. If the choice cannot be tested, say why above the default table."""
    try:
        tested = _test(agreement, request, choice)
        histogram = board.histogram(tested.result, tested.marked(choice))
    except SteelyardError as found:
        default = AgreementQuery(
            catalog=choice.catalog if choice.catalog in agreement.catalogs() else ""
        )
        if choice == default:
            raise
        return _table_page(site, agreement, request, default, error or found)
    return site.form(
        request,
        "agreement",
        200 if error is None else getattr(error, "status", BadInput.status),
        board=board,
        choice=choice,
        error=error and site.server.pathless(str(error)),
        tested=tested,
        histogram=histogram,
        catalogs=agreement.catalogs(),
        views=agreement_views,
        has_server_columns=agreement.server_columns() is not None,
        usual_order=usual_order,
    )
