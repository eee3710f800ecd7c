"""What a Result shows, as tables and charts, and how that becomes HTML, LaTeX and figures.

One View serves the terminal, the report, a notebook and the leaderboard's site.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

from steelyard.core.errors import SteelyardError, choose, printable
from steelyard.core.files import StrPath, check_writable, figure_format, write_atomically

if TYPE_CHECKING:
    from jinja2 import Environment
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#6b7280"
RED = "#d92b2b"
_OPEN_CHARTS = 4

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # At the start of a row, these would be read as options of the line break before it.
    | {character: "{" + character + "}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


@dataclass(frozen=True)
class Grid:
    """A table of plain text. The first column is a label; the rest align right if `numeric`."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    numeric: bool = True
    marked: Collection[int] = ()
    """The indices of the rows to highlight."""
    urgent: bool = False
    """Whether a page must show it, even among details that it folds."""

    @property
    def kind(self) -> str:
        """What this table has in common with its like in another View."""
        return self.title


@dataclass(frozen=True)
class Chart:
    """A Plotly figure. Plotly reads tags in its labels, so users' text must come escaped."""

    title: str
    traces: Sequence[Mapping[str, Any]]
    layout: Mapping[str, Any]
    caption: str = ""
    name: str = ""
    """A short word by which users ask for this figure. By default it is made from the title."""
    hint: str = ""
    """What a reader can do with the chart in a browser. A saved figure leaves this out."""

    @property
    def kind(self) -> str:
        """What this chart has in common with its like in another View."""
        return self.name or self.title

    def save(self, path: StrPath, *, bare: bool = False) -> None:
        """Write the chart as SVG, PDF or PNG, by the suffix. `bare` omits title and caption."""
        format_ = figure_format(path)
        check_writable(path)
        from steelyard.core.figures import render

        write_atomically(path, render(self._bare() if bare else self, format_))

    def to_matplotlib(self, *, bare: bool = False) -> "Figure":
        """Draw the chart as a matplotlib Figure, to restyle. `bare` omits title and caption."""
        from steelyard.core.figures import draw

        return draw(self._bare() if bare else self)

    def _bare(self) -> "Chart":
        return replace(self, title="", caption="")

    def __repr__(self) -> str:
        return f"<Chart: {self.title}>"


class Command(NamedTuple):
    """A command that a reader may want to run next."""

    purpose: str
    text: str


@dataclass(frozen=True)
class View:
    """A page of tables and charts."""

    title: str
    subtitle: str
    summary: Sequence[Grid]
    """The tables that the terminal prints, and that a report begins with."""
    details: Sequence[Chart | Grid] = ()
    """The tables and charts that the terminal leaves out."""
    warnings: Sequence[str] = ()
    sections: Sequence["View"] = ()
    """Whole views that follow this one in a report."""
    verdict: Grid | None = None
    """A gate's verdict, which comes first. Its caption is the sentence, and its rows the scores."""
    command: Command | None = None
    """What to run next. It follows the summary."""
    background: Sequence[Grid] = ()
    """Long tables. The terminal prints them before the summary, and a report after it."""
    findings: Sequence[tuple[str, str]] = ()
    """What the results show, each as a heading and a sentence. A report begins with them."""

    def blocks(self, lead: str | None = None) -> tuple[list[Chart | Grid], list[Chart | Grid]]:
        """Give the blocks that a page shows at once, and those that it folds.

        With a `lead`, the page begins with the chart of that name, or else with its main chart.
        """
        charts = [block for block in self.details if isinstance(block, Chart)]
        charts = sorted(charts, key=lambda chart: not lead or chart.name != lead)[:_OPEN_CHARTS]
        first = 0 if lead is None else 1
        urgent = [block for block in self.details if isinstance(block, Grid) and block.urgent]
        shown: list[Chart | Grid] = [*charts[:first], *self.summary, *urgent, *charts[first:]]
        rest = [block for block in self.details if not any(block is one for one in shown)]
        return shown, [*self.background, *rest]

    def figures(self) -> dict[str, Chart]:
        """Give every chart by its name, with the main one first.

        A figure travels without its page, so its caption also says what it was measured on.
        """
        found = [
            (_slug(block.kind), part, block)
            for part in (self, *self.sections)
            for block in part.details
            if isinstance(block, Chart)
        ]
        uses, figures = Counter(name for name, _, _ in found), dict[str, Chart]()
        for name, part, chart in found:
            if uses[name] > 1:  # as in a grid, where each title begins with its cell
                cell = chart.title.rpartition(": ")[0] if chart.name else ""
                name = _slug(f"{'' if part is self else part.title} {cell} {name}")
            free = next(n for i in count(1) if (n := name + f"-{i}" * (i > 1)) not in figures)
            figures[free] = replace(chart, caption=f"{chart.caption}\n{part.subtitle}".strip())
        return figures

    def figure(self, name: str | None = None) -> Chart:
        """Give the chart of this name, or the main one."""
        if not (figures := self.figures()):
            raise SteelyardError("This result has only tables, so there is no figure to save.")
        return figures[next(iter(figures)) if name is None else choose("figure", name, figures)]

    def _repr_html_(self) -> str:
        return notebook_html(self)


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[^\W_]+", text.lower())) or "figure"


def data_label(data: str | None) -> str | None:
    """Say for a reader what kind of data a provenance names. A user's path stays as it is."""
    labels = {
        "starter": "starter data (model-written)",
        "official": "official data",
        "generated": "generated private data",
        "private": "private data",
        "published": "as published",
    }
    return labels.get(data or "", data)


def templates(*packages: str) -> "Environment":
    """Load the Jinja templates of `packages`, which may use the templates that draw a View."""
    from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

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


def report_html(view: View) -> str:
    """Render a View as a whole page, with Plotly inside so that it needs no network."""
    return _render("report.html", view)


def notebook_html(view: View) -> str:
    """Render a View for a notebook's cell.

    The tables are plain HTML, which every notebook viewer shows. The charts need a script, so they
    share one sandboxed frame.
    """
    return _render("notebook.html", view)


def _render(template: str, view: View) -> str:
    """Fill a template. Plotly takes megabytes, so it goes only with charts."""
    from plotly.offline import get_plotlyjs

    summary = [*filter(None, [view.verdict]), *view.summary]
    if view.command:
        summary.append(Grid(view.command.purpose, (), [[view.command.text]], numeric=False))
    view = replace(view, summary=summary)
    views = [view, *view.sections]
    charts = [block for part in views for block in part.details if isinstance(block, Chart)]
    plotly = get_plotlyjs() if charts else ""
    contents: dict[str, list[tuple[int, str]]] = {}
    for number, section in enumerate(view.sections, 1):
        group, colon, label = section.title.partition(": ")
        contents.setdefault(group if colon else "Parts", []).append((number, label or group))
    page = templates().get_template(template)
    return page.render(view=view, views=views, charts=charts, plotly=plotly, contents=contents)


def latex_text(text: str) -> str:
    """Escape text so that LaTeX prints it as it is, on one line."""
    return printable(" ".join(text.split())).translate(_LATEX)


def latex_tabular(header: Sequence[str], rows: Sequence[Sequence[Any]], *, digits: int = 3) -> str:
    """Write a table for LaTeX's booktabs package. Columns of numbers align right."""

    def cell(value: Any) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if not _is_number(value):
            return latex_text(str(value))
        return f"${value:z.{digits}f}$" if isinstance(value, float) else f"${value}$"

    def line(values: Sequence[Any]) -> str:
        return " & ".join(map(cell, values)) + r" \\"

    columns = ([row[index] for row in rows] for index in range(len(header)))
    alignment = "".join("r" if any(map(_is_number, column)) else "l" for column in columns)
    alignment = alignment or "l"  # LaTeX refuses a table without columns
    top = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", line(header), r"\midrule"]
    return "\n".join([*top, *map(line, rows), r"\bottomrule", r"\end{tabular}", ""])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
