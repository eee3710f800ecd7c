"""A causal Result as tables and charts."""

import re
from collections.abc import Mapping
from typing import Any

from steelyard.causal.submissions.views import submission_view
from steelyard.causal.tables import cell_blocks, published_blocks
from steelyard.core.result import Result
from steelyard.core.view import Grid, View, data_label, provenance_grid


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
    """Aggregated results with a row for each method, as "mean (best)"."""
    cells = result.details["aggregated"]
    keys = ("task_name", "model_name", "target_variables")
    columns = sorted({tuple(cell[key] for key in keys) for cell in cells})
    values = {(cell["method_name"], *(cell[key] for key in keys)): _figures(cell) for cell in cells}
    head = [["Method" * (i == 2), *(column[i] for column in columns)] for i in range(len(keys))]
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
    rows = [[*(cell[key] for key in keys), str(cell["layers"]), _figures(cell)] for cell in cells]
    header = ["Method", "Model", "Task", "Variable", "Layers", "Mean (best)"]
    caption = "IIA in percent; for IOI the MSE, where lower is better."
    return Grid("Scores", header, rows, caption, numeric=False)


def _figures(cell: Mapping[str, Any]) -> str:
    mean, best = cell["average_accuracy"], cell["highest_accuracy"]
    return f"{best:.2f}" if cell["metric"] == "mse" else f"{100 * mean:.1f} ({100 * best:.1f})"


def _latex(text: str) -> str:
    named = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    return re.sub(r"[\\~^&%$#_{}]", lambda found: named.get(found[0], "\\" + found[0]), text)
