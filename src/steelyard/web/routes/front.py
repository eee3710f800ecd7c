"""The front page, the models' pages, and the files that pages load."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Request, Response
from plotly.offline import get_plotlyjs

from steelyard.agreement import board as agreement
from steelyard.server.selection import Selection, select
from steelyard.web.site import Here, Prepared

router = APIRouter(include_in_schema=False)

_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_OURS, _SHARED = files("steelyard.web") / "static", files("steelyard.core") / "templates"
_ASSETS = {
    "site.css": (_SHARED / "view.css", _OURS / "site.css"),
    "charts.js": (_SHARED / "charts.js",),
    "icon.svg": (_OURS / "icon.svg",),
}


@router.get("/")
def front(site: Here) -> Response:
    listings = [select(standings, Selection()) for standings in site.boards.every()]
    catalogs = site.agreement and site.agreement.catalogs()
    return site.page("front", listings=listings, agreement=agreement, catalogs=catalogs)


@router.get("/models")
def models(site: Here, name: str = "") -> Response:
    """A name is not part of the path, where a browser would tidy its slashes and dots."""
    if not name:
        return site.page("models", models=site.models.every())
    name, listings = site.models.listings(name)
    catalogs = site.agreement.catalogs() if site.agreement else []
    grids = [grid for one in catalogs if (grid := agreement.model_scores(name, one)).rows]
    return site.page("model", name=name, listings=listings, grids=grids)


@router.get("/api")
def api(site: Here, request: Request) -> Response:
    return site.page("api", paths=request.app.openapi()["paths"])


@router.get("/static/{name}")
def static(request: Request, name: str) -> Response:
    return _asset(name).reply(request)


@cache
def _asset(name: str) -> Prepared:
    if name == "plotly.js":
        text = get_plotlyjs()
    elif name in _ASSETS:
        text = "".join(part.read_text("utf-8") for part in _ASSETS[name])
    else:
        raise HTTPException(404)
    return Prepared.of(text, _TYPES[name.rpartition(".")[2]])
