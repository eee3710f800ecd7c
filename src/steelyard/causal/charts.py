"""Scores by layer and position, and the course of training."""

from collections.abc import Mapping
from html import escape
from typing import Any

from steelyard.causal.sites import Site
from steelyard.core.view import GREY, PALETTE, Chart

Details = Mapping[str, Any]


def run_label(run: Mapping[str, Any]) -> str:
    if run["layer"] is not None:
        return f"layer {run['layer']}, {run['position']}"
    heads = (f"{site.layer}.{site.head}" for site in map(Site.parse, run["sites"]))
    return f"head{'s' * (len(run['sites']) > 1)} {', '.join(heads)}"


def leading_sites(details: Details) -> list[int]:
    """The indices of the selected sites: one, or one for each half of the rows."""
    return details["selection"]["sites"] if details["selection"] else [details["best"]]


def heat_map(details: Details) -> Chart | None:
    runs = details["sites"]
    if runs[0]["layer"] is None:
        return None
    values = {(run["position"], run["layer"]): run["value"] for run in runs}
    positions = list(dict.fromkeys(run["position"] for run in runs))
    layers = sorted({run["layer"] for run in runs})
    trace = {
        "type": "heatmap",
        "x": list(map(str, layers)),
        "y": [escape(position, quote=False) for position in positions],
        "z": [[values.get((position, layer)) for layer in layers] for position in positions],
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#f3f6fa"], [1, "#08467a"]],
        "colorbar": {"title": {"text": "IIA"}, "thickness": 12},
        "xgap": 2,
        "ygap": 2,
        "texttemplate": "%{z:.2f}" if len(layers) <= 16 else "",
        "hoverongaps": False,
        "hovertemplate": "layer %{x}, %{y}: %{z:.3f}<extra></extra>",
    }
    layout = {
        "height": 130 + 55 * len(positions),
        "xaxis": {"title": {"text": "Layer"}, "type": "category", "showgrid": False},
        "yaxis": {"type": "category", "automargin": True, "showgrid": False},
    }
    caption = "Each cell is an intervention on the output of that block, at that token."
    return Chart(f"Where the model holds {details['variable']}", [trace], layout, caption)


def profile(details: Details) -> Chart | None:
    """Each position's score by layer with its interval, and its random control."""
    runs = sorted(details["sites"], key=lambda run: run["layer"] or 0)
    if len({run["layer"] for run in runs}) < 2:
        return None
    traces: list[dict[str, Any]] = []
    for index, position in enumerate(dict.fromkeys(run["position"] for run in runs)):
        own = [run for run in runs if run["position"] == position]
        name, colour = escape(position, quote=False), PALETTE[index % len(PALETTE)]
        shared = {"x": [run["layer"] for run in own], "legendgroup": index}
        bars = {
            key: [None if run[end] is None else abs(run[end] - run["value"]) for run in own]
            for key, end in (("array", "high"), ("arrayminus", "low"))
        }
        traces.append(
            shared
            | {"y": [run["value"] for run in own], "name": name, "line": {"color": colour}}
            | {"mode": "lines+markers", "error_y": bars | {"thickness": 1, "width": 2}}
        )
        if "control" in own[0]:
            traces.append(
                shared
                | {"y": [run["control"] for run in own], "name": f"{name}, random subspace"}
                | {"mode": "lines", "line": {"color": colour, "dash": "dot", "width": 1.5}}
            )
    layout = {
        "height": 360,
        "xaxis": {"title": {"text": "Layer"}, "tickformat": "d", "zeroline": False},
        "yaxis": {"title": {"text": "IIA"}, "range": [-0.02, 1.02]},
    }
    return Chart("By layer", traces, layout, "Bars are 95% intervals.")


def losses(details: Details) -> Chart | None:
    if not (training := details.get("training")):
        return None
    leading = leading_sites(details)[0]
    curves = list(enumerate(zip(details["sites"], training["losses"], strict=True)))
    traces = [
        {
            "y": curve,
            "x0": 1,
            "name": escape(run_label(run), quote=False),
            "mode": "lines",
            "line": {"color": PALETTE[0], "width": 2.5} if leads else {"color": GREY, "width": 1},
            "opacity": 1 if leads else 0.35,
            "showlegend": leads,
        }
        for index, (run, curve) in curves
        for leads in [index == leading]
    ]
    caption = "On each step's batch."
    if (checks := training.get("held_out_losses")) and checks[leading]:
        steps, held_out = zip(*checks[leading], strict=True)
        traces.append(
            {"x": steps, "y": held_out, "name": "held out", "line": {"color": PALETTE[1]}}
        )
        caption += " The held-out loss is that of the trial run which set the number of steps."
    loss = "Squared error" if details["metric"] == "mse" else "Cross-entropy"
    layout = {
        "height": 320,
        "xaxis": {"title": {"text": "Step"}},
        "yaxis": {"title": {"text": loss}, "rangemode": "tozero"},
    }
    return Chart("Training loss", traces, layout, caption)
