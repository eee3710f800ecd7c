"""The site as one ASGI application."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from steelyard.core.errors import SteelyardError
from steelyard.core.files import ran_out_of_room
from steelyard.core.hashing import __version__
from steelyard.server.api import ErrorBody
from steelyard.server.home import no_room
from steelyard.server.refusals import QuotaExceeded, Refusal
from steelyard.server.service import Server
from steelyard.web.guards import Guard
from steelyard.web.links import Links
from steelyard.web.routes import agreement, api, boards, front, submissions
from steelyard.web.site import Site


def create_app(server: Server, links: Links | None = None) -> FastAPI:
    """It runs no jobs: `server.start` and `server.stop` are the caller's."""
    app = FastAPI(
        title=server.config.title,
        version=__version__,
        docs_url=None,  # FastAPI's pages load their scripts from another host
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}},
    )
    site = app.state.site = Site(server, links or Links())
    app.add_middleware(Guard)
    # Any name can be a board's, so those routes come last.
    routers = [api.router, front.router, *[agreement.router] * server.config.agreement]
    for router in (*routers, submissions.router, boards.router):
        app.include_router(router)

    def refuse(request: Request, error: Exception) -> Response:
        status, message, headers = _explain(error)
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


def _explain(error: Exception) -> tuple[int, str, dict[str, str]]:
    match error:
        case QuotaExceeded():
            return error.status, str(error), {"retry-after": str(error.retry_after)}
        case Refusal(status=401):
            return error.status, str(error), {"www-authenticate": "Bearer"}
        case Refusal():
            return error.status, str(error), {}
        case SteelyardError():
            return 422, str(error), {}
        case HTTPException():
            message = "There is no such page." if error.status_code == 404 else error.detail
            return error.status_code, message, dict(error.headers or {})
        case RequestValidationError():
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}." for e in error.errors())
            return 422, " ".join(faults), {}
    if ran_out_of_room(error):
        return _explain(no_room())
    # The cause may hold private items. The server logs it.
    return 500, "The server failed on this request. Its operator's log says why.", {}
