"""The agreement board."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData

from steelyard.agreement import ScoreTable, board
from steelyard.agreement.charts import analysis_charts
from steelyard.agreement.views import CORRELATIONS
from steelyard.app.agreement_board import AgreementBoard, Choice, Setup, Tested, usual_order
from steelyard.core.errors import SteelyardError
from steelyard.core.result import Result
from steelyard.server.refusals import BadInput
from steelyard.web.guards import read_form, read_own_form, visitor
from steelyard.web.routes.api import FILE, uploads_of
from steelyard.web.site import Here, Prepared, Site

router = APIRouter()

_BODY = {"schema": {"type": "object", "properties": {"file": FILE}, "required": ["file"]}}


class Pair(Choice, frozen=True):
    row: tuple[str, ...] = ()


async def _agreement(site: Here) -> AsyncIterator[AgreementBoard]:
    assert site.agreement, "these routes are left out without the board"
    async with site.agreement_turns:
        yield site.agreement


Agreement = Annotated[AgreementBoard, Depends(_agreement)]
Asked = Annotated[Choice, Query()]


@router.get("/agreement", include_in_schema=False)
def table(site: Here, agreement: Agreement, request: Request, choice: Asked) -> Response:
    return _page(site, agreement, request, choice)


@router.post("/agreement", include_in_schema=False)
async def upload(site: Here, agreement: Agreement, request: Request, choice: Asked) -> Response:
    choice = choice.but(upload="", benchmark="")
    async with read_own_form(request, board.MAX_UPLOAD_MB, 1) as form:
        try:
            scores = await run_in_threadpool(_read, agreement, form)
            await run_in_threadpool(agreement.test, choice, scores)
        except SteelyardError as error:
            return await run_in_threadpool(_page, site, agreement, request, choice, error)
    kept = await run_in_threadpool(agreement.keep, visitor(request), scores)
    return RedirectResponse(site.links("/agreement", **choice.query(upload=kept)), 303)


@router.post(
    "/api/agreement", openapi_extra={"requestBody": {"content": {"multipart/form-data": _BODY}}}
)
async def test_a_table(
    agreement: Agreement, request: Request, setup: Annotated[Setup, Query()]
) -> Result:
    """Test a table of scores, as CSV or xlsx, against the aggregate. Needs no token."""
    async with read_form(request, board.MAX_UPLOAD_MB, 1) as form:
        scores = await run_in_threadpool(_read, agreement, form)
    return (await run_in_threadpool(agreement.test, setup, scores)).result


@router.get("/agreement.json", response_model=Result)
def agreement_as_json(agreement: Agreement, request: Request, choice: Asked) -> Response:
    """The agreement board as the Result of `steelyard agreement rank`."""
    text = _tested(agreement, request, choice).result.to_json()
    return _private(Prepared.of(text, "application/json").reply(request))


@router.get("/agreement.csv", response_class=Response)
def agreement_as_csv(agreement: Agreement, request: Request, choice: Asked) -> Response:
    """Its table as CSV."""
    text = _tested(agreement, request, choice).csv(choice)
    return _private(Prepared.of(text, "text/csv").reply(request))


@router.get("/agreement/example.csv", response_class=Response)
def example(agreement: Agreement, request: Request, catalog: str = "") -> Response:
    """A table to upload: a simulated benchmark on the catalog's models."""
    text = board.example(agreement.test(Setup(catalog=catalog)).result)
    return Prepared.of(text, "text/csv").reply(request)


@router.get("/agreement/about", include_in_schema=False)
def about(site: Here, agreement: Agreement) -> Response:
    result = agreement.analyses()
    return site.page(
        "agreement_about",
        board=board,
        charts=analysis_charts(result.details["analyses"]),
        catalog=result.provenance.settings["catalog"],
    )


@router.get("/agreement/benchmark", include_in_schema=False)
def benchmark(site: Here, agreement: Agreement, request: Request, choice: Asked) -> Response:
    tested = _tested(agreement, request, choice)
    views = [board.benchmark_view(tested.result, tested.marked(choice))]
    return _private(site.page("benchmarks", board=board, choice=choice, views=views, pair=None))


@router.get("/agreement/compare", include_in_schema=False)
def side_by_side(
    site: Here, agreement: Agreement, request: Request, choice: Annotated[Pair, Query()]
) -> Response:
    if len(set(choice.row)) != 2:
        raise BadInput("Go back, and tick exactly two benchmarks to compare.")
    tested = _tested(agreement, request, choice)
    views = [board.benchmark_view(tested.result, name) for name in choice.row]
    pair = agreement.pair(tested, choice.row)
    back = choice.but(row=())
    return _private(site.page("benchmarks", board=board, choice=back, views=views, pair=pair))


def _read(agreement: AgreementBoard, form: FormData) -> ScoreTable:
    for sent in uploads_of(form):
        return agreement.read(sent.name, sent.file)
    raise BadInput("Choose a file of scores to upload.")


def _tested(agreement: AgreementBoard, request: Request, choice: Choice) -> Tested:
    return agreement.test(choice, agreement.upload(visitor(request), choice.upload))


def _private(response: Response) -> Response:
    response.headers["cache-control"] = "private, no-cache"
    return response


def _page(
    site: Site,
    agreement: AgreementBoard,
    request: Request,
    choice: Choice,
    error: SteelyardError | None = None,
) -> Response:
    """If the choice cannot be tested, the page says why above the usual table."""
    try:
        tested = _tested(agreement, request, choice)
        histogram = board.histogram(tested.result, tested.marked(choice))
    except SteelyardError as found:
        usual = Choice(catalog=choice.catalog if choice.catalog in agreement.catalogs() else "")
        if choice == usual:
            raise
        return _page(site, agreement, request, usual, error or found)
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
        correlations=CORRELATIONS,
        has_own_columns=agreement.own_columns() is not None,
        usual_order=usual_order,
    )
