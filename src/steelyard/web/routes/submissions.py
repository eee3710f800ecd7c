"""The form, the receipt, the queue, a submission's page and its withdrawal."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from steelyard.server.records import OPEN, Draft
from steelyard.server.refusals import QuotaExceeded, Refusal
from steelyard.web.guards import read_own_form
from steelyard.web.routes.api import draft_of, uploads_of
from steelyard.web.site import Here, Site

router = APIRouter(include_in_schema=False)

PAGE = 50


@router.get("/queue")
def queue(
    site: Here, board: str = "", owner: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    found = site.server.queue(board=board, owner=owner, offset=(page - 1) * PAGE, limit=PAGE)
    return site.page(
        "queue",
        queue=found,
        boards=site.server.boards,
        board=board,
        owner=owner,
        page=page,
        pages=-(-found.closed_total // PAGE),
    )


@router.get("/submissions/{id}")
def submission(site: Here, id: str) -> Response:
    found = site.server.submission(id)
    return site.page("submission", submission=found, is_open=found.state in OPEN)


@router.get("/submissions/{id}/withdraw")
def withdrawal_form(site: Here, request: Request, id: str) -> Response:
    return _withdrawal_form(site, request, id)


@router.post("/submissions/{id}/withdraw")
async def withdraw(site: Here, request: Request, id: str) -> Response:
    async with read_own_form(request) as form:
        token, receipt = (str(form.get(name, "")) for name in ("token", "receipt"))
    try:
        found = await run_in_threadpool(site.server.withdraw, id, token=token, receipt=receipt)
    except Refusal as refusal:
        return await run_in_threadpool(_withdrawal_form, site, request, id, refusal)
    return RedirectResponse(site.links(f"/submissions/{found.id}"), 303)


@router.get("/{board}/submit")
def submission_form(site: Here, request: Request, board: str) -> Response:
    return _submission_form(site, request, Draft(board=board))


@router.post("/{board}/submit")
async def submit(site: Here, request: Request, board: str) -> Response:
    limits = site.server.config.limits
    async with read_own_form(request, limits.upload_mb, limits.files) as form:
        token, draft = str(form.get("token", "")), draft_of({**form, "board": board})
        try:
            admitted = await run_in_threadpool(site.server.submit, token, draft, uploads_of(form))
        except Refusal as refusal:
            return await run_in_threadpool(_submission_form, site, request, draft, refusal)
    return site.form(request, "receipt", 201 if admitted.receipt else 200, **dict(admitted))


def _submission_form(
    site: Site, request: Request, draft: Draft, refusal: Refusal | None = None
) -> Response:
    page = site.form(
        request,
        "submit",
        refusal.status if refusal else 200,
        standings=site.boards[draft.board],
        info=site.server.board_info(draft.board),
        limits=site.server.config.limits,
        draft=draft,
        error=refusal,
    )
    if isinstance(refusal, QuotaExceeded):
        page.headers["retry-after"] = str(refusal.retry_after)
    return page


def _withdrawal_form(
    site: Site, request: Request, id: str, refusal: Refusal | None = None
) -> Response:
    found, status = site.server.submission(id), refusal.status if refusal else 200
    return site.form(
        request, "withdraw", status, submission=found, is_open=found.state in OPEN, error=refusal
    )
