"""Draws a circuit: its edges as a layered graph, and its heads and MLPs as a heat map.

The layout follows Sugiyama et al. (1981). A line gets a lane in every row that it crosses, so it
never runs behind a node.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import groupby, pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads `optimize` on first use

from steelyard.circuits.results import ScoredEdge, ScoredNode
from steelyard.core.view import GREY, PALETTE, RED, Chart

_INK = "#374151"
# By what an edge feeds: its label, its colour, and where under the node it arrives.
_PORTS = {
    "q": ("into a query", PALETTE[0], -19),
    "k": ("into a key", PALETTE[2], 0),
    "v": ("into a value", PALETTE[4], 19),
    "": ("into an MLP or the logits", GREY, 0),
}
_NEGATIVE = "negative score"

# In pixels, which are the axes' units too, so that the boxes and the lanes fit what is in them.
_WIDTH, _ROW, _BOX_WIDTH, _BOX_HEIGHT, _PORT = 720, 74, 58, 20, 14
_MARGIN = {"l": 76, "r": 10, "t": 40, "b": 10}


def edge_picture(edges: Sequence[ScoredEdge]) -> Chart:
    """Draw edges upwards from the input to the logits, with a row for each sublayer in use."""
    strongest = max(abs(edge["score"]) for edge in edges)
    ports = [edge["receiver"].removesuffix(">").partition("<")[::2] for edge in edges]
    widths = [1 + 7 * abs(edge["score"]) / strongest if strongest else 2 for edge in edges]
    gap = min(14, 2 + 300 / len(edges))
    lines = [
        Wire(edge["source"], node, None if node == "logits" else _PORTS[port][2], w + gap, w)
        for edge, (node, port), w in zip(edges, ports, widths, strict=True)
    ]
    nodes = sorted(dict.fromkeys(node for line in lines for node in line[:2]), key=_depth)
    rows = [list(row) for _, row in groupby(nodes, _depth)]
    layout = lay_out(rows, lines, _BOX_WIDTH + 2 * gap + 8, _WIDTH)
    y = {node: index * _ROW for index, row in enumerate(rows) for node in row}

    traces = _legend(edges, [port for _, port in ports])
    drawn = zip(edges, ports, widths, layout.lines, strict=True)
    # The strongest go last, and so on top.
    for edge, (_, port), width, xs in sorted(drawn, key=lambda item: item[2]):
        traces.append(_edge_trace(edge, port, width, xs, y[edge["source"]]))
    traces.append(_port_trace(dict.fromkeys(ports), layout.nodes, y))

    bands, ticks = _layers(rows)
    boxes = [_box(node, x, y[node]) for node, x in layout.nodes.items() if node != "logits"]
    if "logits" in y:  # as a bar, so that the many lines into it stay apart
        boxes.append(_box("logits", layout.width / 2, y["logits"]) | {"width": layout.width - 2})
    return Chart(
        f"The {len(edges)} {'strongest ' if strongest else ''}edges",
        traces,
        {
            "annotations": boxes,
            "shapes": bands,
            "width": layout.width + _MARGIN["l"] + _MARGIN["r"],
            "height": len(rows) * _ROW + _MARGIN["t"] + _MARGIN["b"],
            "hovermode": "closest",
            "margin": _MARGIN,
            "xaxis": {"visible": False, "range": [0, layout.width]},
            "yaxis": {
                "range": [-_ROW / 2, (len(rows) - 0.5) * _ROW],
                "tickvals": list(ticks.values()),
                "ticktext": list(ticks),
                "ticklabelstandoff": 6,
                "showgrid": False,
                "zeroline": False,
            },
        },
        "Information flows upwards. a9.h6 is head 6 of layer 9, and reads through its "
        "query (q), key (k) and value (v); m0 is the MLP of layer 0."
        + (f" The widest line has a score of magnitude {strongest:.3g}." if strongest else ""),
        name="edges",
        hint="Point at a line for its name, and click the legend to hide a kind of edge.",
    )


def _depth(node: str) -> float:
    """Give a head its layer's number, and an MLP half a layer more."""
    if match := re.match(r"([am])(\d+)", node):
        return int(match[2]) + 0.5 * (match[1] == "m")
    return -1 if node == "input" else math.inf


def _layers(rows: Sequence[Sequence[str]]) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Make a shaded band behind every other layer, and find the height of each layer's label."""
    heights: dict[str, list[float]] = {}
    for index, (node, *_) in enumerate(rows):
        if node not in ("input", "logits"):
            heights.setdefault(f"layer {int(_depth(node))}", []).append(index * _ROW)
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "layer": "below"}
    band |= {"fillcolor": "#f3f4f6", "line": {"width": 0}}
    bands = [band | {"y0": ys[0] - _ROW / 2, "y1": ys[-1] + _ROW / 2} for ys in heights.values()]
    return bands[::2], {label: (ys[0] + ys[-1]) / 2 for label, ys in heights.items()}


def _style(edge: ScoredEdge, port: str) -> tuple[str, dict[str, Any]]:
    """Choose an edge's legend entry and line style."""
    if edge["score"] < 0:
        return _NEGATIVE, {"color": RED, "dash": "7px,3px"}
    return _PORTS[port][0], {"color": _PORTS[port][1]}


def _legend(edges: Sequence[ScoredEdge], ports: Sequence[str]) -> list[dict[str, Any]]:
    used = dict(map(_style, edges, ports))
    return [
        {
            "x": [None],
            "y": [None],
            "mode": "lines",
            "name": label,
            "legendgroup": label,
            "line": used[label] | {"width": 3},
        }
        for label in (*(label for label, _, _ in _PORTS.values()), _NEGATIVE)
        if label in used
    ]


def _edge_trace(
    edge: ScoredEdge, port: str, width: float, xs: Sequence[float], bottom: float
) -> dict[str, Any]:
    """Draw one edge: upright beside the boxes of each row, with an S-bend between rows."""
    points = [(xs[0], bottom)]
    for index, (start, end) in enumerate(pairwise(xs)):
        low = bottom + index * _ROW + _BOX_HEIGHT / 2
        rise = _ROW - _BOX_HEIGHT - _PORT
        for t in (step / 10 for step in range(11)):
            points.append((start + (end - start) * t * t * (3 - 2 * t), low + rise * t))
    points.append((xs[-1], points[-1][1] + _PORT))
    label, line = _style(edge, port)
    score = f": {edge['score']:+.3g}" if edge["score"] else ""
    return {
        "x": [round(x, 1) for x, _ in points],
        "y": [round(y, 1) for _, y in points],
        "mode": "lines",
        "opacity": 0.8,
        "legendgroup": label,
        "showlegend": False,
        "hoverinfo": "text",
        "text": escape(f"{edge['source']} → {edge['receiver']}{score}"),
        "line": line | {"width": width, "simplify": False},
    }


def _port_trace(
    ports: Iterable[tuple[str, str]], x: Mapping[str, float], y: Mapping[str, float]
) -> dict[str, Any]:
    used = [(node, port) for node, port in ports if port]
    return {
        "x": [x[node] + _PORTS[port][2] for node, port in used],
        "y": [y[node] - (_BOX_HEIGHT + _PORT) / 2 for node, _ in used],
        "text": [port for _, port in used],
        "mode": "markers+text",
        "marker": {
            "symbol": "square",
            "size": _PORT,
            "color": "#ffffff",
            "line": {"width": 1.5, "color": [_PORTS[port][1] for _, port in used]},
        },
        "textfont": {"size": 11, "color": "#000000"},
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _box(node: str, x: float, y: float) -> dict[str, Any]:
    fill = {"a": "#ffffff", "m": "#d1d5db"}.get(node[0], _INK)
    return {
        "x": x,
        "y": y,
        "text": escape(node),
        "showarrow": False,
        "width": _BOX_WIDTH - 2,
        "height": _BOX_HEIGHT - 2,
        "borderpad": 0,
        "bgcolor": fill,
        "bordercolor": _INK,
        "font": {"size": 12, "color": "#ffffff" if fill == _INK else "#000000"},
    }


_LABELLED_CELLS = 16
_MOST_HEADS_FOR_SCORES = 14  # with more, a cell is narrower than a score
_ROW_ROOM = 900  # the characters across a map, times their size in pixels


def signed_map(
    scores: Sequence[Sequence[float | None]], names: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """Make the trace of a heat map that is blue where positive, and red where negative."""
    strongest = max((abs(score) for row in scores for score in row if score), default=1.0)

    def shade(score: float | None) -> float | None:
        # A few nodes hold most of the effect; on a linear scale the rest would all be white.
        return score and math.copysign(math.sqrt(abs(score) / strongest), score)

    def label(name: str, score: float | None) -> str:
        return name if score is None else f"{name}: {score:+.3g}"

    stops = [-1, -0.5, 0, 0.5, 1]
    return {
        "type": "heatmap",
        "z": [list(map(shade, row)) for row in scores],
        "text": [list(map(label, *row)) for row in zip(names, scores, strict=True)],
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


def node_map(nodes: Sequence[ScoredNode], title: str) -> Chart:
    """Draw layers by heads, with the MLPs in a last column. A score of None leaves a blank."""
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

    heatmap = signed_map([[scores.get(name) for name in row] for row in names], names)
    texts = [f"{scores[n]:.2g}" if is_roomy else str(rank) for rank, n in enumerate(labelled, 1)]
    # In a saved figure, a score as long as -0.00012 would not fit its cell at the usual size.
    size = max(7, min(11, _ROW_ROOM // (n_heads + 1) // max(map(len, texts), default=1)))
    labels = [
        {
            "x": cells[name][0],
            "y": cells[name][1],
            "text": text,
            "showarrow": False,
            "font": {
                "size": size,
                "color": "#fff" if abs(scores[name]) > strongest / 2 else "#000",
            },
        }
        for name, text in zip(labelled, texts, strict=True)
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
    return Chart(title, [heatmap], layout, caption, name="nodes")


_SWEEPS = 12
_MOST_STRETCH = 1.5
_LANE_WEIGHT = 3  # a long line is easier to follow if it bends at its ends
_GRAVITY = 0.04  # towards the middle, or unconnected parts would stay wherever they began


class Wire(NamedTuple):
    """An edge to lay out, between two nodes in different rows."""

    start: str
    end: str
    """A node in a later row than `start`."""
    offset: float | None
    """Where it arrives, from the middle of `end`; None if `end` spans its row."""
    width: float
    weight: float = 1.0
    """A heavier line is kept straighter, and crossed less."""


class Placement(NamedTuple):
    """The horizontal positions of a drawing's nodes and lines."""

    nodes: dict[str, float]
    """The x of each node's middle."""
    lines: list[list[float]]
    """The x of each line in every row from its start's to its end's."""
    width: float


@dataclass(eq=False)
class _Slot:
    """A node, or a line's lane in one row."""

    width: float
    x: float = 0.0
    below: list["_Link"] = field(default_factory=list)
    above: list["_Link"] = field(default_factory=list)


class _Link(NamedTuple):
    to: _Slot
    offset: float
    weight: float

    @property
    def x(self) -> float:
        """Where the slot that holds this link would make it upright."""
        return self.to.x + self.offset


def lay_out(
    rows: Sequence[Sequence[str]], lines: Sequence[Wire], node_width: float, width: float
) -> Placement:
    """Place nodes and lines within `width`, unless the fullest row needs more.

    The widths of nodes and lines include the gap to a neighbour.
    """
    row_of = {node: index for index, row in enumerate(rows) for node in row}
    nodes = {node: _Slot(node_width) for node in row_of}
    slots = [[nodes[node] for node in row] for row in rows]
    paths = []
    for line in lines:
        path = [nodes[line.start]]
        for row in slots[row_of[line.start] + 1 : row_of[line.end]]:
            row.append(_Slot(line.width))
            path.append(row[-1])
        for lower, upper in pairwise(path):
            _join(lower, upper, 0.0, line.weight * (1 if lower is path[0] else _LANE_WEIGHT))
        if line.offset is not None:
            _join(path[-1], nodes[line.end], line.offset, line.weight)
        paths.append(path)

    width = max(width, *(sum(slot.width for slot in row) for row in slots))
    _untangle(slots, width)
    for _ in range(4 * _SWEEPS):
        for row in slots + slots[::-1]:
            pulls = [_pull(slot, slot.below + slot.above) for slot in row]
            _place(row, [x + _GRAVITY * (width / 2 - x) for x in pulls], width)
    _fill([slot for row in slots for slot in row], width)
    xs = [[slot.x for slot in path] for path in paths]
    for line, x in zip(lines, xs, strict=True):
        x.append(x[-1] if line.offset is None else nodes[line.end].x + line.offset)
    return Placement({node: slot.x for node, slot in nodes.items()}, xs, width)


def _join(lower: _Slot, upper: _Slot, offset: float, weight: float) -> None:
    lower.above.append(_Link(upper, offset, weight))
    upper.below.append(_Link(lower, -offset, weight))


def _fill(slots: list[_Slot], width: float) -> None:
    """Centre the drawing, and spread it a little if there is room."""
    left = min(slot.x - slot.width / 2 for slot in slots)
    right = max(slot.x + slot.width / 2 for slot in slots)
    stretch = min(_MOST_STRETCH, width / (right - left))
    for slot in slots:
        slot.x = width / 2 + stretch * (slot.x - (left + right) / 2)


def _untangle(rows: list[list[_Slot]], width: float) -> None:
    """Sort each row by its neighbours, upwards and downwards, and keep the fewest crossings."""

    def spread(row: list[_Slot]) -> None:
        for index, slot in enumerate(row):
            slot.x = (index + 0.5) / len(row) * width

    for row in rows:
        spread(row)
    tries = []
    for sweep in range(2 * _SWEEPS):
        upwards = sweep % 2 == 0
        for row in rows if upwards else rows[::-1]:
            row.sort(key=lambda slot: _pull(slot, slot.below if upwards else slot.above))
            spread(row)
        tries.append((sum(map(_crossings, rows)), [list(row) for row in rows]))
    rows[:] = min(tries, key=lambda attempt: attempt[0])[1]
    for row in rows:
        spread(row)


def _pull(slot: _Slot, links: list[_Link]) -> float:
    return fmean([link.x for link in links], [link.weight for link in links]) if links else slot.x


def _crossings(row: list[_Slot]) -> float:
    """Count crossings among the lines that leave a row, weighted by both lines' weights."""
    ends = [(slot.x, link.x, link.weight) for slot in row for link in slot.above]
    lower, upper, weights = np.reshape(ends, (-1, 3)).T
    return float(weights @ ((lower[:, None] < lower) & (upper[:, None] > upper)) @ weights)


def _place(row: list[_Slot], wanted: list[float], width: float) -> None:
    """Put the slots as near to `wanted` as they can be, in order and within `width`."""
    widths = np.array([slot.width for slot in row])
    packed = widths.cumsum() - widths / 2
    slack = scipy.optimize.isotonic_regression(np.array(wanted) - packed).x.clip(
        0, width - widths.sum()
    )
    for slot, x in zip(row, (packed + slack).tolist(), strict=True):
        slot.x = x
