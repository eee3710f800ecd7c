"""Faithfulness curves as a chart, for one circuit or several."""

from collections.abc import Mapping
from html import escape
from typing import Any

from steelyard.core.result import Result
from steelyard.core.view import GREY, PALETTE, Chart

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


def curve_chart(ranking: str, runs: Mapping[str, Result]) -> Chart:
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
            "title": {"text": f"Share of all {run.provenance.settings['level']}s"},
            "tickvals": sizes,
            "ticktext": list(map(percent, sizes)),
        },
        "yaxis": {"title": {"text": "Faithfulness"}, "rangemode": "tozero"},
    }
    title, caption = _CHARTS[ranking]
    return Chart(title, traces, layout, f"{caption} Bands are 95% intervals.")


def percent(size: float) -> str:
    return f"{100 * size:g}%"
