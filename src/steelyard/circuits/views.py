"""A circuit Result as tables and charts."""

from collections.abc import Mapping
from typing import Any

from steelyard.circuits.curves import curve_chart, percent
from steelyard.circuits.picture import circuit_picture
from steelyard.core.result import Result, Score
from steelyard.core.view import Chart, Grid, View, format_score, provenance_grid

_DATA = {"starter": "starter data (model-written)", "official": "official data"}
_LABELS = {
    "cpr": "CPR (higher is better)",
    "cmd": "CMD (lower is better)",
    "cpr_log": "CPR, log axis",
    "cmd_log": "CMD, log axis",
}


def view(result: Result) -> View:
    """For the Result of `evaluate`, or for a circuit's `discovery`."""
    details, source = result.details, result.provenance
    edges = details["strongest_edges"]
    parts = (
        source.model,
        source.task,
        _DATA.get(source.data or "", source.data),
        source.split and f"{source.split} split",
        "{kept:,} of {total:,} pairs used".format_map(details["pairs"]),
    )
    subtitle = " · ".join(filter(None, parts))
    picture = [circuit_picture(edges)] if edges else []
    if "curves" not in details:
        title = f"Edge scores by {source.settings['method']}"
        rest: list[Chart | Grid] = [*picture, provenance_grid(source)]
        return View(title, subtitle, [_edge_grid(edges[:10])], rest, details["warnings"])

    runs = {details.get("label", "Circuit"): result}
    runs |= {name: Result(**record) for name, record in details.get("baselines", {}).items()}
    charts = [curve_chart(ranking, runs) for ranking in ("cpr", "cmd")]
    return View(
        "Circuit faithfulness",
        subtitle,
        [_score_grid(runs), _curve_grid(result)],
        [*charts, *picture, _edge_grid(edges), provenance_grid(source)],
        details["warnings"],
    )


def _score_grid(runs: Mapping[str, Result]) -> Grid:
    rows = [
        [label, *(format_score(run.scores[name], 4) for run in runs.values())]
        for name, label in _LABELS.items()
    ]
    return Grid("Scores", ["Score", *runs], rows, "In brackets: 95% intervals over the pairs.")


def _curve_grid(result: Result) -> Grid:
    curves = result.details["curves"]
    rows = [[percent(size)] for size in curves["cpr"]["sizes"]]
    for curve in (curves["cpr"], curves["cmd"]):
        for i, row in enumerate(rows):
            point = Score(
                value=curve["faithfulness"][i], low=curve["low"][i], high=curve["high"][i]
            )
            row += [f"{curve['edges'][i]:,}", format_score(point, 2)]
    full, empty = (result.details["logit_difference"][end]["value"] for end in ("full", "empty"))
    return Grid(
        "Faithfulness",
        ["Size", "Edges", "By sign (CPR)", "Edges", "By magnitude (CMD)"],
        rows,
        f"1 is the full model (logit difference {full:.2f}) and 0 is the empty circuit "
        f"({empty:.2f}). Edges are counted after pruning.",
    )


def _edge_grid(edges: list[dict[str, Any]]) -> Grid:
    rows = [[f"{edge['source']}->{edge['receiver']}", f"{edge['score']:+.4g}"] for edge in edges]
    return Grid("Strongest edges", ["Edge", "Score"], rows)
