"""What a result shows, as tables and charts, and how that becomes HTML."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from steelyard.core.files import StrPath, check_name, write_atomically

# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#6b7280"
RED = "#d92b2b"


@dataclass(frozen=True)
class Grid:
    """A table of plain text. The first column is a label; the rest align right if `numeric`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    numeric: bool = True
    marked: Collection[int] = ()
    """The rows that stand out."""


@dataclass(frozen=True)
class Chart:
    title: str
    traces: Sequence[Mapping[str, Any]]
    """Plotly traces. Plotly reads tags in its labels, so users' text must come escaped."""
    layout: Mapping[str, Any]
    caption: str = ""


@dataclass(frozen=True)
class View:
    title: str
    subtitle: str
    summary: Sequence[Grid]
    """Shown in the terminal and at the top of a report."""
    details: Sequence[Chart | Grid] = ()
    """Shown only in a report."""
    warnings: Sequence[str] = ()
    sections: Sequence["View"] = ()
    """Whole views that follow it in a report."""


def data_label(data: str | None) -> str | None:
    labels = {
        "starter": "starter data (model-written)",
        "official": "official data",
        "generated": "generated private data",
        "private": "private data",
        "published": "as published",
    }
    return labels.get(data or "", data)


def templates(*packages: str) -> Environment:
    """The templates of `packages`, which may use those that draw a View."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name) for name in (*packages, "steelyard.core")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.tests["chart"] = lambda block: isinstance(block, Chart)
    return environment


def write_report(view: View, path: StrPath) -> None:
    check_name(path, "HTML")
    page = templates().get_template("report.html").render(view=view, plotly=get_plotlyjs())
    write_atomically(path, page)
