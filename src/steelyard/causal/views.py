"""A causal Result as tables and charts."""

from collections.abc import Mapping
from typing import Any

from steelyard.causal.submissions.views import submission_view
from steelyard.causal.tables import cell_blocks, published_blocks
from steelyard.core.errors import printable
from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Grid, View, data_label

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # At the start of a row these would be read as options of the line break before it.
    | {character: "{" + character + "}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


def view(result: Result) -> View:
    details, source = result.details, result.provenance
    if "submission" in details:
        return submission_view(result)
    if "aggregated" in details:
        subtitle = "private sets" if source.settings["private"] else "public sets"
        grid = _aggregate_grid(details["aggregated"])
        return View("MIB's results", subtitle, [grid], [], details["warnings"])
    parts = (
        source.model,
        source.task,
        data_label(source.data),
        source.split and f"{source.split} split",
        f"{source.protocol} protocol",
        None if source.settings.get("filter", True) else "unfiltered",
    )
    summary, rest = published_blocks(result) if "published" in details else cell_blocks(result)
    return View(
        f"Causal variable {details['variable']}, by {details['method']}",
        " · ".join(filter(None, parts)),
        summary,
        [*rest, provenance_grid(source)],
        details["warnings"],
    )


def latex_table(result: Result) -> str:
    """Aggregated results with a row for each method, as "selected / mean (best)".

    Where no file allows a site to be selected, it is MIB's "mean (best)".
    """
    cells = result.details["aggregated"]
    keys = ("task_name", "model_name", "target_variables")
    columns = sorted({tuple(cell[key] for key in keys) for cell in cells})
    selects = any(cell.get("selected") for cell in cells)

    def entry(cell: Mapping[str, Any]) -> str:
        return f"{_selected(cell)} / {_figures(cell)}" if selects else _figures(cell)

    values = {(cell["method_name"], *(cell[key] for key in keys)): entry(cell) for cell in cells}
    corner = ["Selected / mean (best)" if selects else "Mean (best)", "", "Method"]
    head = [[label, *(column[i] for column in columns)] for i, label in enumerate(corner)]
    body = [
        [method, *(values.get((method, *column), "--") for column in columns)]
        for method in sorted({cell["method_name"] for cell in cells})
    ]

    def lines(rows: list[list[str]]) -> list[str]:
        return [" & ".join(map(_latex, row)) + r" \\" for row in rows]

    opening = rf"\begin{{tabular}}{{l{'r' * len(columns)}}}"
    rules = [r"\toprule", *lines(head), r"\midrule", *lines(body), r"\bottomrule"]
    return "\n".join([opening, *rules, r"\end{tabular}", ""])


def _aggregate_grid(cells: list[dict[str, Any]]) -> Grid:
    keys = ("method_name", "model_name", "task_name", "target_variables")
    rows = [
        [*(_plain(cell[key]) for key in keys), str(cell["layers"]), _selected(cell), _figures(cell)]
        for cell in cells
    ]
    header = ["Method", "Model", "Task", "Variable", "Layers", "Selected", "Mean (best)"]
    caption = "IIA in percent; for IOI the MSE, where lower is better. The best is biased upward."
    if not all(cell.get("selected") for cell in cells):
        caption += " A site cannot be selected from the scores of one split."
    return Grid("Scores", header, rows, caption, numeric=False)


def _selected(cell: Mapping[str, Any]) -> str:
    return _number(cell, cell["selected"]["value"]) if cell.get("selected") else "--"


def _figures(cell: Mapping[str, Any]) -> str:
    mean, best = (_number(cell, cell[key]) for key in ("average_accuracy", "highest_accuracy"))
    return best if cell["metric"] == "mse" else f"{mean} ({best})"


def _number(cell: Mapping[str, Any], value: float) -> str:
    return f"{value:.2f}" if cell["metric"] == "mse" else f"{100 * value:.1f}"


def _plain(name: str) -> str:
    """On one line, so that a name cannot pass for a row of its own."""
    return " ".join(printable(name).split())


def _latex(text: str) -> str:
    return _plain(text).translate(_LATEX)
