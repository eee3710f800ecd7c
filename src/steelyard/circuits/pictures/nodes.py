"""A circuit's heads and MLPs as a heat map."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from steelyard.core.view import PALETTE, RED, Chart

Node = Mapping[str, Any]  # node, score

_LABELLED_CELLS = 16
_MOST_HEADS_FOR_SCORES = 14  # with more, a cell is narrower than a score


def node_map(nodes: Sequence[Node], title: str) -> Chart:
    """Layers by heads, with the MLPs in a last column. A score of None leaves a blank."""
    scores = {node["node"]: node["score"] for node in nodes if node["score"] is not None}
    numbers = [[int(number) for number in re.findall(r"\d+", node["node"])] for node in nodes]
    n_layers = 1 + max((found[0] for found in numbers if found), default=0)
    n_heads = 1 + max((found[1] for found in numbers if len(found) > 1), default=0)
    names = [
        [*(f"a{layer}.h{head}" for head in range(n_heads)), f"m{layer}"]
        for layer in range(n_layers)
    ]
    cells = {n: (x, y) for y, row in enumerate(names) for x, n in enumerate(row) if n in scores}
    ranked = sorted((name for name in cells if scores[name]), key=lambda n: -abs(scores[n]))
    strongest = abs(scores[ranked[0]]) if ranked else 1.0
    # Of nodes that tie, as kept ones do, none should be singled out.
    cutoff = abs(scores[ranked[_LABELLED_CELLS]]) if len(ranked) > _LABELLED_CELLS else 0
    labelled = [name for name in ranked if abs(scores[name]) > cutoff]
    is_roomy = n_heads <= _MOST_HEADS_FOR_SCORES

    def shade(score: float) -> float:
        # A few nodes hold most of the effect; on a linear scale the rest would all be white.
        return math.copysign(math.sqrt(abs(score) / strongest), score)

    stops = [-1, -0.5, 0, 0.5, 1]
    heatmap = {
        "type": "heatmap",
        "z": [[shade(scores[n]) if n in scores else None for n in row] for row in names],
        "text": [[f"{n}: {scores[n]:+.3g}" if n in scores else n for n in row] for row in names],
        "hoverinfo": "text",
        "zmin": -1,
        "zmax": 1,
        "xgap": 1,
        "ygap": 1,
        "colorscale": [[0, RED], [0.5, "#ffffff"], [1, PALETTE[0]]],
        "colorbar": {
            "thickness": 14,
            "tickvals": stops,
            "ticktext": [f"{stop * abs(stop) * strongest:.2g}" for stop in stops],
        },
    }
    labels = [
        {
            "x": cells[name][0],
            "y": cells[name][1],
            "text": f"{scores[name]:.2g}" if is_roomy else str(rank),
            "showarrow": False,
            "font": {"size": 11, "color": "#fff" if abs(shade(scores[name])) > 0.7 else "#000"},
        }
        for rank, name in enumerate(labelled, 1)
    ]
    axis = {"showgrid": False, "zeroline": False, "ticks": ""}
    layout = {
        "annotations": labels,
        "height": 110 + (30 if is_roomy else 22) * n_layers,
        "plot_bgcolor": "#e5e7eb",
        "xaxis": axis
        | {
            "title": {"text": "Head"},
            "range": [-0.5, n_heads + 0.5],
            "tickvals": list(range(n_heads + 1)),
            "ticktext": [*map(str, range(n_heads)), "MLP"],
        },
        "yaxis": axis | {"title": {"text": "Layer"}, "dtick": 1, "range": [-0.5, n_layers - 0.5]},
    }
    caption = "Blue is positive and red is negative, on a square-root scale."
    if labelled and not is_roomy:
        caption += " The largest magnitudes are numbered in order."
    if "input" in scores:
        caption += f" The input has {scores['input']:+.3g}."
    if len(cells) < n_layers * (n_heads + 1):
        caption += " A grey cell has no score."
    return Chart(title, [heatmap], layout, caption)
