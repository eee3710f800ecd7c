"""What a benchmark has to show, apart from where it is shown."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steelyard.core.result import Provenance, Score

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


def format_score(score: Score, digits: int = 3) -> str:
    value = f"{score.value:z.{digits}f}"
    if score.low is None or score.high is None:
        return value
    return f"{value} [{score.low:z.{digits}f}, {score.high:z.{digits}f}]"


def provenance_grid(provenance: Provenance) -> Grid:
    def lines(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in record.items():
            if key == "versions":
                yield key, ", ".join(f"{name} {number}" for name, number in value.items())
            elif isinstance(value, dict):
                yield from lines(value)
            elif value is not None:
                yield key.replace("_", " "), str(value)

    return Grid("Provenance", (), list(lines(provenance.model_dump())), numeric=False)
