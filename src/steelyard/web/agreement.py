"""The pages of the agreement board, which also tests a visitor's own table of scores."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData

from steelyard.agreement import ScoreTable, board
from steelyard.agreement import views as agreement_views
from steelyard.agreement.charts import analysis_charts
from steelyard.app.agreement_board import (
    AgreementBoard,
    AgreementQuery,
    AgreementSetup,
    TestedCatalog,
    usual_order,
)
from steelyard.core.errors import SteelyardError
from steelyard.core.result import Result
from steelyard.server.records import BadInput
from steelyard.web.api import FILE_SCHEMA, uploads_of
from steelyard.web.guards import read_form, visitor
from steelyard.web.rendering import PackedReply, ThisSite, WebSite

router = APIRouter()
_page = partial(router.get, include_in_schema=False)

_SCHEMA = {"type": "object", "properties": {"file": FILE_SCHEMA}, "required": ["file"]}
_UPLOAD = {"requestBody": {"content": {"multipart/form-data": {"schema": _SCHEMA}}}}


class _TwoBenchmarks(AgreementQuery, frozen=True):
    row: tuple[str, ...] = ()


async def _take_slot(site: ThisSite) -> AsyncIterator[AgreementBoard]:
    assert site.agreement, "these routes are left out without the board"
    async with site.agreement_slots:
        yield site.agreement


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
        has_own_columns=agreement.own_columns() is not None,
        usual_order=usual_order,
    )
