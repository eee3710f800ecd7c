"""A circuit Result as tables and charts."""

from collections.abc import Mapping
from html import escape
from typing import Any

from steelyard.circuits.picture import circuit_picture
from steelyard.core.result import Result, Score
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, format_score, provenance_grid

_DATA = {"starter": "starter data (model-written)", "official": "official data"}
_LABELS = {
    "cpr": "CPR (higher is better)",
    "cmd": "CMD (lower is better)",
    "cpr_log": "CPR, log axis",
    "cmd_log": "CMD, log axis",
}
_CHARTS = {
    "cpr": (
        "Faithfulness, edges ranked by signed score",
        "CPR is the area under this curve on a linear axis. It passes 1 when a circuit leaves out "
        "edges that hurt the task, and so outdoes the full model.",
    ),
    "cmd": (
        "Faithfulness, edges ranked by magnitude",
        "CMD is the area between this curve and 1 on a linear axis: how far the circuits are from "
        "behaving like the full model.",
    ),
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
    charts = [_curve_chart(ranking, runs) for ranking in _CHARTS]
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
    rows = [[_percent(size)] for size in curves["cpr"]["sizes"]]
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


def _curve_chart(ranking: str, runs: Mapping[str, Result]) -> Chart:
    traces: list[dict[str, Any]] = []
    for index, (name, run) in enumerate(runs.items()):
        curve, colour = run.details["curves"][ranking], PALETTE[index % len(PALETTE)]
        sizes = curve["sizes"]
        if None not in curve["low"]:
            traces.append(
                {
                    "x": sizes + sizes[::-1],
                    "y": curve["high"] + curve["low"][::-1],
                    "fill": "toself",
                    "fillcolor": colour,
                    "opacity": 0.18,
                    "mode": "none",
                    "hoverinfo": "skip",
                    "legendgroup": index,
                    "showlegend": False,
                }
            )
        traces.append(
            {
                "x": sizes,
                "y": curve["faithfulness"],
                "customdata": curve["edges"],
                "name": escape(name, quote=False),
                "legendgroup": index,
                "mode": "lines+markers",
                "line": {"color": colour},
                "hovertemplate": "%{y:.3f} with %{customdata:,} edges",
            }
        )
    full_model = {
        "type": "line",
        "xref": "paper",
        "x0": 0,
        "x1": 1,
        "y0": 1,
        "y1": 1,
        "line": {"color": GREY, "width": 1, "dash": "dot"},
        "label": {"text": "full model", "textposition": "start", "font": {"color": GREY}},
    }
    layout = {
        "height": 380,
        "shapes": [full_model],
        "xaxis": {
            "type": "log",
            "title": {"text": "Share of all edges"},
            "tickvals": sizes,
            "ticktext": list(map(_percent, sizes)),
        },
        "yaxis": {"title": {"text": "Faithfulness"}, "rangemode": "tozero"},
    }
    title, caption = _CHARTS[ranking]
    return Chart(title, traces, layout, f"{caption} Bands are 95% intervals.")


def _percent(size: float) -> str:
    return f"{100 * size:g}%"
