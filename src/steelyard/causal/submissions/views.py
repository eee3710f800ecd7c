"""A submission's verdict and its scores as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from steelyard.causal.charts import leading_sites
from steelyard.causal.tables import cell_blocks, trained_on_mark
from steelyard.core.errors import count
from steelyard.core.result import Result, format_score, provenance_grid
from steelyard.core.view import Chart, Grid, View, data_label

_LEADING = {
    "selected": "Selected site",
    "control/selected": "Random subspace",
    "full_vector/selected": "Full vector",
}
_OTHERS = {"best": "Best (biased upward)", "average": "Mean over layers"}
_COEFFICIENTS = ("bias", "token_coeff", "position_coeff", "score")

Cells = Sequence[Mapping[str, Any]]


def submission_view(result: Result) -> View:
    return _verdict(result) if "problems" in result.details else _scores(result)


def _scores(result: Result) -> View:
    details, source = result.details, result.provenance
    scored = {name: Result.model_validate(record) for name, record in details["cells"].items()}
    cells = [cell for cell in details["submission"]["cells"] if cell["name"] in scored]
    summary = [_selected_sites(cells, scored), _coverage(cells, scored)]
    fits = [
        [cell["name"], origin, *(_number(values[key]) for key in _COEFFICIENTS)]
        for cell in cells
        if cell["coefficients"]
        for origin, values in _linear_models(cell, scored[cell["name"]]).items()
    ]
    if fits:
        header = ["Cell", "IOI's target", "Bias", "Token", "Position", "R²"]
        summary.append(Grid("Linear models", header, fits))

    blocks: list[Chart | Grid] = []
    if failures := details["failures"]:
        rows = list(failures.items())
        blocks.append(Grid("Cells that failed", ["Cell", "Reason"], rows, numeric=False))
    for name, own in scored.items():
        top, rest = cell_blocks(own)
        shown: list[Chart | Grid] = [*top, *rest]
        blocks += [replace(block, title=f"{name}: {block.title}") for block in shown]
    parts = (
        details["submission"]["source"],
        source.model,
        data_label(source.data),
        source.split and f"{source.split} split",
        f"{source.protocol} protocol",
        None if source.settings["filter"] else "unfiltered",
    )
    subtitle = " · ".join(filter(None, parts))
    blocks.append(provenance_grid(source))
    return View("Causal variable submission", subtitle, summary, blocks, details["warnings"])


def _selected_sites(cells: Cells, scored: Mapping[str, Result]) -> Grid:
    titles, values = _columns(_LEADING, scored)
    rows = []
    for name in (cell["name"] for cell in cells):
        details = scored[name].details
        size = details["sites"][leading_sites(details)[0]]["parameters"]
        rows.append(
            [name + trained_on_mark(details), details["metric"].upper(), *values[name], f"{size:,}"]
        )
    caption = (
        "IIA: higher is better. MSE: lower is better. In brackets: 95% intervals over the rows."
    )
    return Grid("Scores", ["Cell", "Metric", *titles, "Parameters"], rows, caption)


def _coverage(cells: Cells, scored: Mapping[str, Result]) -> Grid:
    titles, values = _columns(_OTHERS, scored)
    rows = []
    for cell in cells:
        sets = scored[cell["name"]].details["sets"].values()
        kept, total = (sum(counts[key] for counts in sets) for key in ("kept", "total"))
        rows.append([cell["name"], _layers(cell), *values[cell["name"]], f"{kept:,} of {total:,}"])
    return Grid("Coverage", ["Cell", "Layers", *titles, "Pairs kept"], rows)


def _columns(
    titles: Mapping[str, str], scored: Mapping[str, Result]
) -> tuple[list[str], dict[str, list[str]]]:
    """The titles of the scores that some cell has, and each cell's values under them."""
    keys = [key for key in titles if any(key in own.scores for own in scored.values())]
    values = {
        name: [format_score(own.scores[key]) if key in own.scores else "" for key in keys]
        for name, own in scored.items()
    }
    return [titles[key] for key in keys], values


def _linear_models(cell: Mapping[str, Any], result: Result) -> dict[str, Mapping[str, Any]]:
    if result.provenance.protocol == "upstream":
        return {"submitted, used": cell["coefficients"]}
    return {"fitted, used": result.details["linear_model"], "submitted": cell["coefficients"]}


def _verdict(result: Result) -> View:
    submission, problems = result.details["submission"], result.details["problems"]
    cells = [
        [
            cell["name"],
            cell["model"],
            cell["method"],
            f"{len(cell['sites']):,}",
            _layers(cell),
            f"{cell['n_parameters']:,}",
            "yes" if cell["official"] else "no",
        ]
        for cell in submission["cells"]
    ]
    header = ["Valid cell", "Model", "Method", "Sites", "Layers", "Parameters", "On MIB's board"]
    caption = "Only a cell that covers every layer may be ranked on the mean over layers."
    # A terminal gets the problems as the command's error.
    rows = [[problem["file"], problem["expected"], problem["found"]] for problem in problems]
    wrong = [Grid("Problems", ["File", "Expected", "Found"], rows, numeric=False)] if rows else []
    return View(
        f"Not a valid submission: {count(len(rows), 'problem')}" if rows else "A valid submission",
        " · ".join([submission["source"], *submission["scripts"]]),
        [Grid("Valid cells", header, cells, caption, numeric=False)] if cells else [],
        [*wrong, provenance_grid(result.provenance)],
        result.details["warnings"],
    )


def _layers(cell: Mapping[str, Any]) -> str:
    if cell["sites"][0].startswith("AttentionHead"):
        return count(len(cell["sites"]), "head")
    return f"{len(cell['layers'])} of {cell['n_layers']}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:z.3f}"
