"""The JSON API. It reads no cookie, so no other site can forge a call to it.

The docstring of each route is published, at /api and in /openapi.json.
"""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile

from steelyard.server import client
from steelyard.server.records import Account, Admitted, BoardInfo, Draft, Health, Queue, Submission
from steelyard.server.uploads import Upload
from steelyard.web.guards import read_form
from steelyard.web.rendering import ThisSite

router = APIRouter()

FILE_SCHEMA = {"type": "string", "format": "binary"}
_DRAFT = Draft.model_json_schema()
_FILES = {"files": {"type": "array", "items": FILE_SCHEMA}}
_BODIES = {
    "multipart/form-data": {"schema": _DRAFT | {"properties": _DRAFT["properties"] | _FILES}},
    "application/json": {"schema": _DRAFT},
}
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def _token(credentials: _Credentials) -> str | None:
    return credentials.credentials if credentials else None


Token = Annotated[str | None, Depends(_token)]


class Withdrawal(BaseModel):
    """The body of a withdrawal. It needs no receipt if the owner's token comes with it."""

    receipt: str | None = None


@router.get("/health", include_in_schema=False)
@router.get(client.HEALTH)
def health(site: ThisSite, response: Response) -> Health:
    """Say whether a worker is alive. The status is 503 if the database or a disk has a problem."""
    found = site.server.health()
    response.status_code = 200 if found.ok else 503
    return found


@router.get(client.BOARDS)
def boards(site: ThisSite) -> list[BoardInfo]:
    """List what each board takes, its quota and its rules."""
    return list(map(site.server.board_info, site.server.boards))


@router.get(client.ACCOUNT)
def account(site: ThisSite, token: Token) -> Account:
    """Give the token's account, and what is left of its quotas."""
    return site.server.authenticate(token)


@router.get(client.QUEUE)
def queue(
    site: ThisSite, board: str = "", owner: str = "", offset: int = 0, limit: int = 50
) -> Queue:
    """List every open submission, and a page of the closed ones."""
    return site.server.queue(board=board, owner=owner, offset=offset, limit=limit)


@router.post(
    client.SUBMISSIONS, status_code=201, openapi_extra={"requestBody": {"content": _BODIES}}
)
async def submit(site: ThisSite, request: Request, response: Response, token: Token) -> Admitted:
    """Send files or a hub address. Content sent before gets 200, unless with the same nonce."""
    server, limits = site.server, site.server.config.limits
    await run_in_threadpool(server.authenticate, token)  # before a byte of the upload is taken
    if request.headers.get("content-type", "").startswith("application/json"):
        admitted = await run_in_threadpool(server.submit, token, draft_of(await request.body()))
    else:
        async with read_form(request, limits.upload_mb, limits.files, check_csrf=False) as form:
            draft, uploads = draft_of(dict(form)), uploads_of(form)
            admitted = await run_in_threadpool(server.submit, token, draft, uploads)
    response.status_code = 201 if admitted.receipt else 200
    response.headers["cache-control"] = "no-store"
    return admitted


@router.get(client.SUBMISSION)
def submission(site: ThisSite, id: str) -> Submission:
    """Give a submission's state, problems, jobs and history."""
    return site.server.submission(id)


@router.post(client.WITHDRAW)
def withdraw(site: ThisSite, id: str, token: Token, body: Withdrawal | None = None) -> Submission:
    """Withdraw an open submission, with its owner's token or with its receipt."""
    return site.server.withdraw(id, token=token, receipt=body.receipt if body else None)


def draft_of(fields: Mapping[str, Any] | bytes) -> Draft:
    """Read a draft from a form's fields or from JSON, and refuse it as FastAPI would."""
    try:
        if isinstance(fields, bytes):
            return Draft.model_validate_json(fields)
        return Draft.model_validate(fields)
    except ValidationError as error:
        faults = [fault | {"loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from error


def uploads_of(form: FormData) -> list[Upload]:
    """List the files of a form, leaving out the file fields in which nothing was chosen."""
    parts = (part for _, part in form.multi_items() if isinstance(part, UploadFile))
    return [Upload(part.filename, part.file) for part in parts if part.filename]
