"""The site as one ASGI application, and as a folder of files that any host can serve."""

import asyncio
import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import cast

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from steelyard.core.errors import SteelyardError, explain
from steelyard.core.files import StrPath, as_path, make_folder, ran_out_of_room, write_atomically
from steelyard.core.result import __version__
from steelyard.server.accounts import NotApproved
from steelyard.server.client import ErrorBody
from steelyard.server.config import NO_SPACE, Config
from steelyard.server.records import QuotaExceeded, Refusal
from steelyard.server.service import Server
from steelyard.web import accounts, api, boards, submissions
from steelyard.web.agreement import routes as agreement
from steelyard.web.agreement.rankings import AgreementBoard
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
    app.state.models = boards.KnownModels(server, site.boards)
    app.state.agreement = AgreementBoard(site.boards) if server.config.agreement else None
    app.add_middleware(RequestGuard)
    # A board can have any name, so its routes come last.
    for part in (api, *[agreement] * server.config.agreement, accounts, submissions, boards):
        app.include_router(part.router)

    def refuse(request: Request, error: Exception) -> Response:
        status, message, headers = _describe(error)
        path, message = site.path(request), server.pathless(message)
        if status == 401 or isinstance(error, NotApproved):
            message += _how_to_join(server.config, site.address(request), has_account=status != 401)
        if path.startswith("/api/") or path.endswith(".json"):
            body = ErrorBody(error=message, next_slot=getattr(error, "next_slot", None))
            return JSONResponse(body.model_dump(mode="json"), status, headers)
        page = site.page("error", status, status_code=status, message=message)
        page.headers.update(headers)
        return page

    for kind in (SteelyardError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _how_to_join(config: Config, address: str, *, has_account: bool) -> str:
    """Tell a caller who may not submit where to turn."""
    contact = f" Contact: {config.contact.strip()}" if config.contact.strip() else ""
    if has_account:
        return contact
    if config.signup == "closed":
        return f" The server's operator issues tokens.{contact}"
    return f" Sign up at {address}/signup to get a token.{contact}"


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
        case RequestValidationError() if error.errors()[0]["loc"] == ("query", "page"):
            return 422, "There is no such page. Pages are numbered from 1.", {}
        case RequestValidationError():
            return 422, f"The request is not valid ({explain(cast(ValidationError, error))}).", {}
    if ran_out_of_room(error):
        return 503, NO_SPACE, {}
    # The cause may hold private items, so only the log has it.
    return 500, "The server failed on this request. Its operator's log says why.", {}


MANIFEST = ".steelyard-export"
"""Lists an export's files, so that the next one can remove the pages of rows since hidden."""


class FileLinks(Links):
    """Writes links as the names of files in one folder, and remembers each address's file."""

    live = False

    def __init__(self) -> None:
        self.files = {"/": "index.html"}

    def __call__(self, path: str, **query: str | int | Iterable[str] | None) -> str:
        address = super().__call__(path, **query)
        if address not in self.files:
            suffix = PurePosixPath(path).suffix
            suffix = suffix if suffix in (".css", ".js", ".svg", ".csv", ".json") else ".html"
            plain = address.removesuffix(suffix)
            # People link to these names, so they must not change. `safe_name` would give others.
            stem = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:80]
            if not re.fullmatch(r"(/[a-z0-9]+){1,3}", plain) or plain == "/index":
                stem += "-" + hashlib.sha256(address.encode()).hexdigest()[:10]
            self.files[address] = stem + suffix
        return self.files[address]


def export_site(server: Server, folder: StrPath) -> Path:
    """Write all that a visitor can reach without a form, and give the path of `index.html`."""
    target, links = as_path(folder), FileLinks()
    make_folder(target)
    manifest = target / MANIFEST
    if not manifest.is_file() and any(not path.name.startswith(".") for path in target.iterdir()):
        raise SteelyardError(f"{folder} holds files that are not an export. Give an empty folder.")
    before = set(manifest.read_text().split()) if manifest.is_file() else set()
    write_atomically(manifest, "\n".join(before))
    try:
        with ThreadPoolExecutor(1) as thread:  # this thread may have a loop, as in a notebook
            thread.submit(asyncio.run, _crawl(server, links, target)).result()
        for name in (before - {*links.files.values()}) & {path.name for path in target.iterdir()}:
            (target / name).unlink()
        before.clear()
    finally:
        write_atomically(manifest, "\n".join(sorted(before.union(links.files.values()))))
    return target / links("/")


async def _crawl(server: Server, links: FileLinks, target: Path) -> None:
    transport, done = httpx.ASGITransport(create_app(server, links)), set[str]()
    async with httpx.AsyncClient(transport=transport, base_url="http://export") as client:
        while waiting := links.files.keys() - done:
            for address in waiting:
                reply = await client.get(address)
                if reply.status_code not in (200, 404):  # a row can be hidden meanwhile
                    raise SteelyardError(f"Cannot export {address}: status {reply.status_code}.")
                write_atomically(target / links.files[address], reply.content)
            done |= waiting
