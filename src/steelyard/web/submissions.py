"""The pages of submissions: the form and its downloads, the receipt, the queue and withdrawal."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, RedirectResponse

from steelyard.server import handouts
from steelyard.server.records import OPEN, Draft, NotFound, QuotaExceeded, Refusal, Unauthorised
from steelyard.web.api import draft_of, uploads_of
from steelyard.web.guards import browser_sign_in, credential, read_form
from steelyard.web.rendering import ThisSite, WebSite

router = APIRouter(include_in_schema=False)

PAGE_SIZE = 50

# Anyone may ask for an example, so they are made one at a time, and hold up no page.
_EXAMPLES = ThreadPoolExecutor(1, "examples")


@router.get("/queue")
def _queue(
    site: ThisSite, board: str = "", owner: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    offset, offered = (page - 1) * PAGE_SIZE, site.server.boards
    queue = site.server.queue(board=board, owner=owner, offset=offset, limit=PAGE_SIZE)
    if page > (pages := max(1, -(-queue.closed_total // PAGE_SIZE))):
        return _queue(site, board, owner, pages)
    paging = {"page": page, "pages": pages}
    return site.page("queue", queue=queue, boards=offered, board=board, owner=owner, **paging)


@router.get("/submissions/{id}")
def _submission(site: ThisSite, id: str) -> Response:
    found = site.server.submission(id)
    return site.page("submission", submission=found, is_open=found.state in OPEN)


@router.get("/submissions/{id}/withdraw")
def _offer_withdrawal(site: ThisSite, request: Request, id: str) -> Response:
    return _withdrawal_form(site, request, id)


@router.post("/submissions/{id}/withdraw")
async def _withdraw(site: ThisSite, request: Request, id: str) -> Response:
    async with read_form(request) as form:
        token, receipt = credential(request, form), str(form.get("receipt", ""))
    try:
        found = await run_in_threadpool(site.server.withdraw, id, token=token, receipt=receipt)
    except Refusal as refusal:
        return await run_in_threadpool(_withdrawal_form, site, request, id, refusal)
    return RedirectResponse(site.links(f"/submissions/{found.id}"), 303)


@router.get("/install/{name}")
def _wheel(name: str) -> Response:
    if name != handouts.WHEEL:
        raise NotFound(f"This server hands out only the version that it runs, {handouts.WHEEL}.")
    return Response(handouts.wheel(), media_type="application/zip")


@router.get("/{board}/example.zip")
async def _example(site: ThisSite, board: str) -> Response:
    found = site.server.board(board)
    table, home = site.server.config.boards[found.name], site.server.home
    file = await asyncio.wrap_future(_EXAMPLES.submit(handouts.example_of, found, table, home))
    return FileResponse(file, filename=f"{found.name}-example.zip")


@router.get("/{board}/submit")
def _offer_submission(site: ThisSite, request: Request, board: str) -> Response:
    return _submission_form(site, request, Draft(board=board))


@router.post("/{board}/submit")
async def _submit(site: ThisSite, request: Request, board: str) -> Response:
    limits = site.server.config.limits
    async with read_form(request, limits.upload_mb, limits.files) as form:
        token, draft = credential(request, form), draft_of({**form, "board": board})
        try:
            admitted = await run_in_threadpool(site.server.submit, token, draft, uploads_of(form))
        except Refusal as refusal:
            typed = token if isinstance(token, str) else ""
            return await run_in_threadpool(_submission_form, site, request, draft, refusal, typed)
    status = 201 if admitted.receipt else 200
    return await run_in_threadpool(site.form, request, "receipt", status, **dict(admitted))


def _submission_form(
    site: WebSite, request: Request, draft: Draft, error: Refusal | None = None, token: str = ""
) -> Response:
    server, standings, quota = site.server, site.boards[draft.board], None
    if (entrant := site.entrant(request)) and not entrant.waiting:
        quota = server.authenticate(browser_sign_in(request)).quotas[draft.board]
    page = site.form(
        request,
        "submit",
        error.status if error else 200,
        draft=draft,
        nonce=draft.nonce or secrets.token_urlsafe(),
        token="" if isinstance(error, Unauthorised) else token,
        error=error,
        quota=quota,
        standings=standings,
        info=server.board_info(draft.board),
        guide=handouts.guide_to(standings.board, server.config.boards[draft.board]),
        limits=server.config.limits,
        wheel=handouts.WHEEL,
    )
    if isinstance(error, QuotaExceeded):
        page.headers["retry-after"] = str(error.retry_after)
    return page


def _withdrawal_form(
    site: WebSite, request: Request, id: str, error: Refusal | None = None
) -> Response:
    found, status = site.server.submission(id), error.status if error else 200
    is_open = found.state in OPEN
    return site.form(request, "withdraw", status, submission=found, is_open=is_open, error=error)
