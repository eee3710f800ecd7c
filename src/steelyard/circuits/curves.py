"""Faithfulness curves as a chart, for one circuit or several."""

from collections.abc import Mapping
from html import escape
from typing import Any

from steelyard.circuits.scoring import SIZES, marked
from steelyard.core.result import Result
from steelyard.core.view import GREY, PALETTE, Chart

_DASHES = ("solid", "dash", "dashdot")
_CHARTS = {
    "cpr": (
        "Faithfulness, ranked by signed score",
        "CPR is the area under this curve on a linear axis. It passes 1 when a circuit leaves out "
        "edges that hurt the task, and so outdoes the full model.",
    ),
    "cmd": (
        "Faithfulness, ranked by magnitude",
        "CMD is the area between this curve and 1 on a linear axis: how far the circuits are from "
        "behaving like the full model.",
    ),
}


def curve_chart(ranking: str, runs: Mapping[str, Result]) -> Chart:
    traces: list[dict[str, Any]] = []
    for index, (name, run) in enumerate(runs.items()):
        curve, line = run.details["curves"][ranking], line_style(index)
        sizes = curve["sizes"]
        if None not in curve["low"] + curve["high"]:
            traces.append(
                {
                    "x": sizes + sizes[::-1],
                    "y": curve["high"] + curve["low"][::-1],
                    "fill": "toself",
                    "fillcolor": line["color"],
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
                "name": escape(marked(name, run.details), quote=False),
                "legendgroup": index,
                "mode": "lines+markers",
                "line": line,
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
    levels = dict.fromkeys(
        f"{run.provenance.settings.get('level', 'edge')}s" for run in runs.values()
    )
    layout = {
        "height": 380,
        "shapes": [full_model],
        "xaxis": size_axis(f"Share of all {' or '.join(levels)}"),
        "yaxis": {"title": {"text": "Faithfulness"}, "rangemode": "tozero"},
    }
    title, caption = _CHARTS[ranking]
    has_bands = len(traces) > len(runs)
    if len(runs) == 1:  # which may have no legend
        title = marked(title, next(iter(runs.values())).details)
    return Chart(title, traces, layout, caption + " Bands are 95% intervals." * has_bands)


def line_style(index: int) -> dict[str, str]:
    """Once the colours run out, they come round again with other dashes."""
    lap, colour = divmod(index, len(PALETTE))
    return {"color": PALETTE[colour], "dash": _DASHES[lap % len(_DASHES)]}


def size_axis(title: str) -> dict[str, Any]:
    labels = list(map(percent, SIZES))
    return {"type": "log", "title": {"text": title}, "tickvals": SIZES, "ticktext": labels}


def percent(size: float) -> str:
    return f"{100 * size:g}%"
