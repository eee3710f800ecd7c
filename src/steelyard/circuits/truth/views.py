"""The Result of `auroc` as tables and a chart."""

from typing import Any

from steelyard.circuits.curves import percent
from steelyard.core.result import Result, format_score, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View

_LABELS = {"auroc": "AUROC (MIB's ten circuits)", "rank_auroc": "Rank AUROC (every edge)"}


def auroc_view(result: Result) -> View:
    details, source = result.details, result.provenance
    parts = (
        "InterpBench" if source.data == "official" or "cell" in details else source.data,
        f"{details['n_true_edges']:,} true edges of {details['n_edges']:,}",
        f"ranked by the magnitude of {source.settings['level']} scores",
    )
    scores = Grid(
        "Scores",
        ["Score", "Circuit"],
        [
            [label, format_score(result.scores[name], details.get("digits", 4))]
            for name, label in _LABELS.items()
        ],
        "In brackets: 95% intervals over the edges, taken as independent.",
    )
    return View(
        "Recovery of a known circuit",
        " · ".join(filter(None, parts)),
        [scores, _point_grid(details["roc"])],
        [_chart(details["roc"], details["rank_roc"]), provenance_grid(source)],
        details["warnings"],
    )


def _point_grid(roc: dict[str, Any]) -> Grid:
    columns = (roc[key] for key in ("sizes", "edges", "tpr", "fpr", "precision"))
    rows = [
        [percent(size), f"{edges:,}", *("-" if rate is None else f"{rate:.3f}" for rate in rates)]
        for size, edges, *rates in zip(*columns, strict=True)
    ]
    header = ["Size", "Edges", "TPR (recall)", "FPR", "Precision"]
    return Grid("Circuits", header, rows, "Edges are counted after pruning.")


def _chart(roc: dict[str, Any], ranking: dict[str, Any]) -> Chart:
    traces = [
        {
            "x": roc["fpr"],
            "y": roc["tpr"],
            "customdata": roc["edges"],
            "name": "Ten greedy circuits",
            "mode": "lines+markers",
            "line": {"color": PALETTE[0]},
            "hovertemplate": "TPR %{y:.3f}, FPR %{x:.3f} with %{customdata:,} edges",
        },
        {
            "x": ranking["fpr"],
            "y": ranking["tpr"],
            "name": "Every edge by rank",
            "mode": "lines",
            "line": {"color": PALETTE[1]},
            "hovertemplate": "TPR %{y:.3f}, FPR %{x:.3f}",
        },
        {
            "x": [0, 1],
            "y": [0, 1],
            "name": "Chance",
            "mode": "lines",
            "line": {"color": GREY, "width": 1, "dash": "dot"},
            "hoverinfo": "skip",
        },
    ]
    layout = {
        "height": 460,
        "xaxis": {"title": {"text": "False positive rate"}},
        "yaxis": {"title": {"text": "True positive rate"}},
    }
    caption = "AUROC is the area under the ten circuits, and rank AUROC under the whole ranking."
    return Chart("ROC curves", traces, layout, caption)
