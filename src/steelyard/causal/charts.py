"""Draws the causal track's charts, and labels patched runs for them and for tables."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from steelyard.causal.results import CausalComparison, CausalResult, PatchedRun, sites_of
from steelyard.causal.sites import RESIDUAL, span, spell
from steelyard.core.view import GREY, PALETTE, Chart


def run_label(run: PatchedRun) -> str:
    """Name one of MIB's runs in words, and any other as `--sites` writes it."""
    sites = sites_of(run)
    if sites[0].is_mibs_head:
        return f"head{'s' * (len(sites) > 1)} {', '.join(f'{s.layer}.{s.head}' for s in sites)}"
    return f"layer {run['layer']}, {run['position']}" if sites[0].is_mibs else spell(sites)


def _place(run: Any) -> tuple[str, str, str] | None:
    """Give the component, position and layers of a run that has one place in a grid of them."""
    if "sites" not in run:  # from one of MIB's files
        return None if run["layer"] is None else (RESIDUAL, run["position"], str(run["layer"]))
    sites = sites_of(run)
    layers, (kind, *others) = {s.layer for s in sites}, {(s.kind, s.position) for s in sites}
    if others or kind[0] == "head" or len(layers) <= max(layers) - min(layers):
        return None
    return *kind, span(layers)


def _grid(runs: Sequence[Any]) -> dict[str, dict[str, Any]]:
    """Arrange runs by their line's name and their layers. It is empty if some run has no place."""
    places = [place for run in runs if (place := _place(run))]
    if len(places) < len(runs):
        return {}
    lines: dict[str, dict[str, Any]] = {}
    is_plain = all(component == RESIDUAL for component, _, _ in places)
    for (component, position, layers), run in zip(places, runs, strict=True):
        name = position if is_plain else f"{component}, {position}"
        lines.setdefault(escape(name, quote=False), {})[layers] = run
    return lines


def heat_map(runs: Sequence[Any], variable: str, metric: str) -> Chart | None:
    """Draw each run's accuracy by layer, component and position."""
    if metric != "iia" or not (lines := _grid(runs)):
        return None
    spans = {layers for line in lines.values() for layers in line}
    columns = sorted(spans, key=lambda layers: list(map(int, layers.split("-"))))
    is_joint = any("-" in layers for layers in columns)
    trace = {
        "type": "heatmap",
        "x": columns,
        "y": list(lines),
        "z": [
            [line[at]["value"] if at in line else None for at in columns] for line in lines.values()
        ],
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#f3f6fa"], [1, "#08467a"]],
        "colorbar": {"title": {"text": "IIA", "side": "right"}, "thickness": 12},
        "xgap": 2,
        "ygap": 2,
        "texttemplate": "%{z:.2f}" if len(columns) <= 16 else "",
        "hoverongaps": False,
        "hovertemplate": "layer %{x}, %{y}: %{z:.3f}<extra></extra>",
    }
    axis = "Layers patched together" if is_joint else "Layer"
    layout = {
        "height": 130 + 55 * len(lines),
        "xaxis": {"title": {"text": axis}, "type": "category", "showgrid": False},
        "yaxis": {"type": "category", "automargin": True, "showgrid": False},
    }
    blocks = "those blocks" if is_joint else "that block"
    caption = f"Each cell is an intervention on an output of {blocks}, at that token."
    return Chart(f"Where the model holds {variable}", [trace], layout, caption, name="sites")


def profile(runs: Sequence[PatchedRun], metric: str) -> Chart | None:
    """Plot each line of the heat map with its intervals, or each run if there is no such map."""
    if not (lines := _grid(runs)):
        if not runs[1:] or runs[0]["layer"] is None:
            return None
        by_patch = {spell(sites_of(run)): run for run in runs}
        return _forest("By patch", {"": by_patch}, metric.upper(), "patches")
    if len({run["layer"] for run in runs}) < 2:
        return None
    traces: list[dict[str, Any]] = []
    for index, (name, by_layers) in enumerate(lines.items()):
        line = sorted(by_layers.values(), key=lambda run: run["layer"])
        colour = PALETTE[index % len(PALETTE)]
        shared = {"x": [run["layer"] for run in line], "legendgroup": index}
        traces.append(
            shared
            | {"y": [run["value"] for run in line], "name": name, "line": {"color": colour}}
            | {"mode": "lines+markers", "error_y": _bars(line)}
        )
        if "control" in line[0]:
            traces.append(
                shared
                | {"y": [run["control"] for run in line], "name": f"{name}, random subspace"}
                | {"mode": "lines", "line": {"color": colour, "dash": "dot", "width": 1.5}}
            )
    axis = "First of the layers patched together" if any(r["sites"][1:] for r in runs) else "Layer"
    layout = {
        "height": 360,
        "xaxis": {"title": {"text": axis}, "tickformat": "d", "zeroline": False},
        "yaxis": {"title": {"text": "IIA"}, "range": [-0.02, 1.02]},
    }
    return Chart("By layer", traces, layout, "Bars are 95% intervals.", name="layers")


def differences(result: CausalComparison) -> Chart:
    """Plot each difference with its paired interval, overall and at each shared site."""
    details = result.details
    series: dict[str, dict[str, Any]] = {}
    for gap in (*details["differences"], *details["site_differences"]):
        series.setdefault(f"{gap['second']} less {gap['first']}", {})[gap["score"]] = gap
    better = "lower" if details["metric"] == "mse" else "higher"
    axis = f"Difference in {details['metric'].upper()} ({better} is better)"
    return _forest("Where they differ", series, axis, "differences")


def _forest(title: str, series: Mapping[str, Mapping[str, Any]], axis: str, name: str) -> Chart:
    """Plot scores with their intervals, a line for each label and a colour for each series."""
    traces = [
        {
            "x": [score["value"] for score in scores.values()],
            "y": [escape(label, quote=False) for label in scores],
            "name": escape(legend, quote=False),
            "showlegend": bool(legend),
            "mode": "markers",
            "orientation": "h",
            "marker": {"color": PALETTE[index % len(PALETTE)]},
            "error_x": _bars(list(scores.values())),
        }
        for index, (legend, scores) in enumerate(series.items())
    ]
    n_lines = len({label for scores in series.values() for label in scores})
    layout = {
        "height": 150 + (14 + 8 * len(series)) * n_lines,
        "scattermode": "group",
        "xaxis": {"title": {"text": axis}, "zerolinecolor": GREY, "rangemode": "tozero"},
        "yaxis": {"type": "category", "autorange": "reversed", "automargin": True},
    }
    return Chart(title, traces, layout, "Bars are 95% intervals.", name=name)


def _bars(scores: Sequence[Any]) -> dict[str, Any]:
    return {
        key: [None if score[end] is None else abs(score[end] - score["value"]) for score in scores]
        for key, end in (("array", "high"), ("arrayminus", "low"))
    } | {"thickness": 1, "width": 2}


def losses(result: CausalResult) -> Chart | None:
    """Plot each run's training loss, with the selected run in colour."""
    details = result.details
    if not (training := details.get("training")):
        return None
    selected = result.selected_indices[0]
    curves = enumerate(zip(details["sites"], training["losses"], strict=True))
    traces: list[dict[str, Any]] = [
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
        for leads in [index == selected]
    ]
    caption = "On each step's batch."
    if (checks := training.get("held_out_losses")) and checks[selected]:
        steps, held_out = zip(*checks[selected], strict=True)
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
    return Chart("Training loss", traces, layout, caption, name="loss")
