"""The pages of accounts: signing up, signing in and out, and an entrant's own page."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from pydantic import ValidationError
from sqlalchemy.exc import SQLAlchemyError

from steelyard.server.accounts import SIGN_IN_LASTS, SignIn
from steelyard.server.records import Forbidden, QuotaExceeded, Refusal
from steelyard.server.signup import Application
from steelyard.web.guards import browser_sign_in, form_sign_in, read_form
from steelyard.web.rendering import ThisSite, WebSite

router = APIRouter(include_in_schema=False)

ACCOUNT = "/account"
CLOSED_SHOWN = 50

NextPage = Annotated[str, Query(alias="next")]


@router.get("/signup")
def _offer_signup(site: ThisSite, request: Request) -> Response:
    return _signup_form(site, request, Application())


@router.post("/signup")
async def _take_signup(site: ThisSite, request: Request) -> Response:
    async with read_form(request) as form:
        try:
            application = Application.model_validate(dict(form))
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from error
    return await run_in_threadpool(_sign_up, site, request, application)


@router.get("/signin")
def _offer_sign_in(site: ThisSite, request: Request, then: NextPage = ACCOUNT) -> Response:
    return _sign_in_form(site, request, then)


@router.post("/signin")
async def _take_sign_in(site: ThisSite, request: Request, then: NextPage = ACCOUNT) -> Response:
    async with read_form(request) as form:
        token = str(form.get("token", "")).strip()
    try:
        browser = await run_in_threadpool(site.server.accounts.sign_in, token)
    except Refusal as refusal:
        return await run_in_threadpool(_sign_in_form, site, request, then, refusal)
    reply = RedirectResponse(site.links(_own_page(then)), 303)
    return await run_in_threadpool(_replace_sign_in, site, request, reply, browser)


@router.post("/signout")
async def _sign_out(site: ThisSite, request: Request) -> Response:
    async with read_form(request) as form:
        if form_sign_in(request, form) != browser_sign_in(request):
            raise Forbidden("That page is older than your sign-in. Load it again, and sign out.")
    reply = RedirectResponse(site.links(ACCOUNT), 303)
    return await run_in_threadpool(_replace_sign_in, site, request, reply, None)


@router.get(ACCOUNT)
def _account(site: ThisSite, request: Request) -> Response:
    if (entrant := site.entrant(request)) is None:
        return _sign_in_form(site, request, ACCOUNT)
    quotas = {} if entrant.waiting else site.server.authenticate(browser_sign_in(request)).quotas
    queue = site.server.queue(owner=entrant.name, limit=CLOSED_SHOWN)
    return site.form(request, "account", 200, entrant=entrant, quotas=quotas, queue=queue)


def _sign_up(site: WebSite, request: Request, application: Application) -> Response:
    try:
        token = site.server.sign_up(application, request.client.host if request.client else "")
    except Refusal as refusal:
        return _signup_form(site, request, application, refusal)
    accounts = site.server.accounts
    page = site.form(request, "welcome", 201, token=token, entrant=accounts.entrant(token))
    try:
        return _replace_sign_in(site, request, page, accounts.sign_in(token))
    except SQLAlchemyError:  # the account is made, and this page is the token's only copy
        return page


def _signup_form(
    site: WebSite, request: Request, form: Application, error: Refusal | None = None
) -> Response:
    taking = [name for name, table in site.server.config.boards.items() if table.quota]
    status = error.status if error else 200
    page = site.form(request, "signup", status, form=form, error=error, boards=taking)
    if isinstance(error, QuotaExceeded):
        page.headers["retry-after"] = str(error.retry_after)
    return page


def _sign_in_form(
    site: WebSite, request: Request, then: str, error: Refusal | None = None
) -> Response:
    status, then = error.status if error else 200, _own_page(then)
    has_ended = browser_sign_in(request) and not site.entrant(request)
    return site.form(request, "signin", status, then=then, error=error, has_ended=has_ended)


def _replace_sign_in(
    site: WebSite, request: Request, reply: Response, browser: SignIn | None
) -> Response:
    """End the browser's sign-in, and give it this one instead, or none."""
    if earlier := browser_sign_in(request):
        site.server.accounts.sign_out(earlier)
    secret, seconds = (browser.secret, int(SIGN_IN_LASTS.total_seconds())) if browser else ("", 0)
    site.set_cookie(request, reply, site.sign_in_cookie, secret, seconds)
    return reply


def _own_page(path: str) -> str:
    """Keep a path on this site, so that no link can send a visitor elsewhere after signing in."""
    return path if re.fullmatch(r"(/\w[\w .-]*)+", path) else ACCOUNT
