"""The site as one ASGI application, and its reply to every error."""

from typing import cast

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from steelyard.core.errors import SteelyardError, explain
from steelyard.core.files import ran_out_of_room
from steelyard.core.result import __version__
from steelyard.server.client import ErrorBody
from steelyard.server.config import NO_SPACE
from steelyard.server.records import QuotaExceeded, Refusal
from steelyard.server.service import Server
from steelyard.web import agreement, api, boards, submissions
from steelyard.web.guards import RequestGuard
from steelyard.web.rendering import Links, WebSite


def create_app(server: Server, links: Links | None = None) -> FastAPI:
    """Build a server's site. It runs no jobs: the caller starts and stops the server."""
    app = FastAPI(
        title=server.config.title,
        version=__version__,
        docs_url=None,  # FastAPI's pages load their scripts from another host
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}},
    )
    site = app.state.site = WebSite(server, links or Links())
    app.add_middleware(RequestGuard)
    # A board can have any name, so its routes come last.
    for part in (api, *[agreement] * server.config.agreement, submissions, boards):
        app.include_router(part.router)

    def refuse(request: Request, error: Exception) -> Response:
        status, message, headers = _describe(error)
        path, message = request.url.path, server.pathless(message)
        if path.startswith("/api/") or path.endswith(".json"):
            body = ErrorBody(error=message, next_slot=getattr(error, "next_slot", None))
            return JSONResponse(body.model_dump(mode="json"), status, headers)
        page = site.page("error", status, status_code=status, message=message)
        page.headers.update(headers)
        return page

    for kind in (SteelyardError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _describe(error: Exception) -> tuple[int, str, dict[str, str]]:
    """Choose an error's status, its public message and its headers."""
    match error:
        case QuotaExceeded():
            return error.status, str(error), {"retry-after": str(error.retry_after)}
        case Refusal(status=401):
            return error.status, str(error), {"www-authenticate": "Bearer"}
        case SteelyardError():
            return getattr(error, "status", 422), str(error), {}
        case HTTPException():
            message = "There is no such page." if error.status_code == 404 else error.detail
            return error.status_code, message, dict(error.headers or {})
        case RequestValidationError():
            return 422, f"The request is not valid ({explain(cast(ValidationError, error))}).", {}
    if ran_out_of_room(error):
        return 503, NO_SPACE, {}
    # The cause may hold private items, so only the log has it.
    return 500, "The server failed on this request. Its operator's log says why.", {}
