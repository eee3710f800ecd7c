"""The JSON API of `steelyard.server.api`. It reads no cookie, so no other site can forge a call."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import ValidationError
from starlette.datastructures import FormData, UploadFile

from steelyard.server import api, records
from steelyard.server.content.archives import Upload
from steelyard.web.guards import read_form
from steelyard.web.site import Here

router = APIRouter()

FILE = {"type": "string", "format": "binary"}

_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
_DRAFT = records.Draft.model_json_schema()
_FILES = {api.FILES_FIELD: {"type": "array", "items": FILE}}
_BODIES = {
    "multipart/form-data": {"schema": _DRAFT | {"properties": _DRAFT["properties"] | _FILES}},
    "application/json": {"schema": _DRAFT},
}


async def _token(credentials: _Credentials) -> str | None:
    return credentials.credentials if credentials else None


Token = Annotated[str | None, Depends(_token)]


@router.get("/health", include_in_schema=False)
@router.get(api.HEALTH)
def health(site: Here, response: Response) -> records.Health:
    """Whether the database answers and the disks have room (503 if not), and a worker is alive."""
    found = site.server.health()
    response.status_code = 200 if found.ok else 503
    return found


@router.get(api.BOARDS)
def boards(site: Here) -> list[records.BoardInfo]:
    """What each board takes, its quota and its rules."""
    return list(map(site.server.board_info, site.server.boards))


@router.get(api.ACCOUNT)
def account(site: Here, token: Token) -> records.Account:
    """The token's account, and what is left of its quotas."""
    return site.server.authenticate(token)


@router.get(api.QUEUE)
def queue(
    site: Here, board: str = "", owner: str = "", offset: int = 0, limit: int = 50
) -> records.Queue:
    """Every open submission, and a page of the closed ones."""
    return site.server.queue(board=board, owner=owner, offset=offset, limit=limit)


@router.post(api.SUBMISSIONS, status_code=201, openapi_extra={"requestBody": {"content": _BODIES}})
async def submit(
    site: Here, request: Request, response: Response, token: Token
) -> records.Admitted:
    """Send files or a hub address. Content that was sent before gets 200 and no receipt."""
    server, limits = site.server, site.server.config.limits
    await run_in_threadpool(server.authenticate, token)  # before a byte of the upload is taken
    if request.headers.get("content-type", "").startswith("application/json"):
        admitted = await run_in_threadpool(server.submit, token, draft_of(await request.body()))
    else:
        async with read_form(request, limits.upload_mb, limits.files) as form:
            admitted = await run_in_threadpool(
                server.submit, token, draft_of(dict(form)), uploads_of(form)
            )
    response.status_code = 201 if admitted.receipt else 200
    response.headers["cache-control"] = "no-store"
    return admitted


@router.get(api.SUBMISSION)
def submission(site: Here, id: str) -> records.Submission:
    """A submission's state, problems, jobs and history."""
    return site.server.submission(id)


@router.post(api.WITHDRAW)
def withdraw(
    site: Here, id: str, token: Token, withdrawal: api.Withdrawal | None = None
) -> records.Submission:
    """Withdraw an open submission, with its owner's token or with its receipt."""
    return site.server.withdraw(id, token=token, receipt=withdrawal.receipt if withdrawal else None)


def draft_of(fields: Mapping[str, Any] | bytes) -> records.Draft:
    try:
        if isinstance(fields, bytes):
            return records.Draft.model_validate_json(fields)
        return records.Draft.model_validate(fields)
    except ValidationError as error:
        faults = [fault | {"loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from error


def uploads_of(form: FormData) -> list[Upload]:
    parts = (part for _, part in form.multi_items() if isinstance(part, UploadFile))
    return [Upload(part.filename, part.file) for part in parts if part.filename]
