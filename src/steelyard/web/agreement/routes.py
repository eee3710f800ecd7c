"""The agreement board's pages, forms, exports and API."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, RedirectResponse

from steelyard.agreement import board
from steelyard.agreement.advice import NothingToTest
from steelyard.agreement.charts import analysis_charts
from steelyard.agreement.cures import for_visitors
from steelyard.agreement.tables.values import AmbiguousTableError
from steelyard.core.errors import SteelyardError
from steelyard.core.result import Result
from steelyard.server.records import BadInput, NotFound, TooLarge
from steelyard.web.agreement.address import AgreementQuery, AgreementSetup
from steelyard.web.agreement.page import Refused, board_page, tidied
from steelyard.web.agreement.rankings import AgreementBoard, TestedCatalog
from steelyard.web.agreement.uploads import Upload, UploadAnswers, UploadedFile
from steelyard.web.api import FILE_SCHEMA
from steelyard.web.guards import read_form, visitor
from steelyard.web.rendering import PackedReply, ThisSite, WebSite

router = APIRouter()
_page = partial(router.get, include_in_schema=False)
_form = partial(router.post, include_in_schema=False)

_SCHEMA = {"type": "object", "properties": {"file": FILE_SCHEMA}, "required": ["file"]}
_UPLOAD = {"requestBody": {"content": {"multipart/form-data": {"schema": _SCHEMA}}}}
_MOST_ANSWERS = 3 * board.MAX_UPLOAD_MODELS + 1  # three fields for each model, and the CSRF token


class _TwoBenchmarks(AgreementQuery, frozen=True):
    row: tuple[str, ...] = ()


class _SetupAndAnswers(AgreementSetup, UploadAnswers, frozen=True):
    """The API's query, which has no page to take the answers."""


async def _take_slot(request: Request) -> AsyncIterator[AgreementBoard]:
    agreement: AgreementBoard = request.app.state.agreement
    async with agreement.slots:
        try:
            yield agreement
        except SteelyardError as error:
            error.args = (for_visitors(error),)
            raise


_Board = Annotated[AgreementBoard, Depends(_take_slot)]
_Asked = Annotated[AgreementQuery, Query()]


@_page("/agreement")
def _table(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    if (tidy := tidied(agreement, choice)) != choice:
        return _go_to(site, tidy)
    return board_page(site, agreement, request, choice)


@_form("/agreement")
async def _upload(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    try:
        file = await _sent_file(request)
    except SteelyardError as error:
        refused = Refused(error, is_upload=True)
        return await run_in_threadpool(board_page, site, agreement, request, choice, refused)
    return await run_in_threadpool(_take_upload, site, agreement, request, choice, Upload(file))


def _take_upload(
    site: WebSite,
    agreement: AgreementBoard,
    request: Request,
    choice: AgreementQuery,
    upload: Upload,
) -> Response:
    """Go on with a new upload, unless it gives no result and would take the place of another."""
    keep = partial(agreement.uploads.keep, visitor(request), upload)
    try:
        agreement.test(choice, upload)
    except SteelyardError as error:
        choices = agreement.read(upload).choices
        if not (choices.headings or choices.sheets[1:]):  # no answer could save it
            return board_page(site, agreement, request, choice, Refused(error, is_upload=True))
        with suppress(NotFound):
            if _upload_of(agreement, request, choice):
                address = site.links("/agreement", **choice.with_upload(keep()).query())
                return board_page(site, agreement, request, choice, Refused(error, True, address))
    return _go_to(site, choice.with_upload(keep()))


@_form("/agreement/answers")
async def _answer(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    async with read_form(request, board.MAX_UPLOAD_MB, fields=_MOST_ANSWERS) as form:
        try:
            with suppress(NotFound):  # the page will say that the upload is gone
                if upload := _upload_of(agreement, request, choice):
                    upload = upload._replace(answers=upload.answers.answered(form))
                    choice = choice.with_upload(agreement.uploads.keep(visitor(request), upload))
            return _go_to(site, choice)
        except BadInput as error:
            refused = Refused(error)
    return await run_in_threadpool(board_page, site, agreement, request, choice, refused)


@_form("/agreement/remove")
async def _remove(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    async with read_form(request):
        await run_in_threadpool(agreement.remove, visitor(request))
    return _go_to(site, choice.with_upload())


@router.post("/api/agreement", openapi_extra=_UPLOAD, response_model=Result)
async def test_a_table(
    agreement: _Board, request: Request, setup: Annotated[_SetupAndAnswers, Query()]
) -> Result | Response:
    """Test a table of scores, as CSV or xlsx, against the aggregate. It needs no token."""
    upload = Upload(await _sent_file(request, check_csrf=False), setup)
    try:
        return (await run_in_threadpool(agreement.test, setup, upload)).result
    except (AmbiguousTableError, NothingToTest) as error:
        facts = {name: fact for name, fact in vars(error).items() if fact}
        return JSONResponse({"error": for_visitors(error), **facts}, BadInput.status)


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
    return PackedReply(board.example(agreement.usual(catalog).result), "text/csv").answer(request)


@_page("/agreement/about")
def _about(site: ThisSite, agreement: _Board) -> Response:
    tested = agreement.usual("", analyses=True)
    charts = analysis_charts(tested.result.details["analyses"])
    return site.page("agreement_about", board=board, charts=charts, catalog=tested.catalog)


@_page("/agreement/benchmark")
def _benchmark(site: ThisSite, agreement: _Board, request: Request, choice: _Asked) -> Response:
    if not _has_result(agreement, request, choice):
        return board_page(site, agreement, request, choice)
    tested = _test(agreement, request, choice)
    views = [board.benchmark_view(tested.result, choice.benchmark or tested.marked(choice))]
    return _private(site.page("benchmarks", board=board, choice=choice, views=views, pair=None))


@_page("/agreement/compare")
def _compare(
    site: ThisSite, agreement: _Board, request: Request, choice: Annotated[_TwoBenchmarks, Query()]
) -> Response:
    back = AgreementQuery.model_validate(dict(choice))
    if not _has_result(agreement, request, back):
        return board_page(site, agreement, request, back)
    if len(set(choice.row)) != 2:
        refused = Refused(BadInput("Tick exactly two benchmarks to compare."))
        return board_page(site, agreement, request, back, refused)
    tested = _test(agreement, request, back)
    views = [board.benchmark_view(tested.result, name) for name in choice.row]
    pair = agreement.pair(tested, choice.row)
    return _private(site.page("benchmarks", board=board, choice=back, views=views, pair=pair))


async def _sent_file(request: Request, *, check_csrf: bool = True) -> UploadedFile:
    try:
        async with read_form(request, board.MAX_UPLOAD_MB, 1, check_csrf=check_csrf) as form:
            return await run_in_threadpool(UploadedFile.of, form)
    except HTTPException as error:
        if error.status_code != TooLarge.status:
            raise
        raise TooLarge(error.detail) from None


def _upload_of(agreement: AgreementBoard, request: Request, asked: AgreementQuery) -> Upload | None:
    return agreement.uploads.find(visitor(request), asked.upload)


def _test(agreement: AgreementBoard, request: Request, choice: AgreementQuery) -> TestedCatalog:
    return agreement.test(choice, _upload_of(agreement, request, choice))


def _has_result(agreement: AgreementBoard, request: Request, choice: AgreementQuery) -> bool:
    with suppress(SteelyardError):
        return bool(_test(agreement, request, choice))
    return False


def _go_to(site: WebSite, choice: AgreementQuery) -> Response:
    return RedirectResponse(site.links("/agreement", **choice.query()), 303)


def _private(response: Response) -> Response:
    response.headers["cache-control"] = "private, no-cache"  # it may show the visitor's upload
    return response
