"""A circuit's edges as a layered drawing: the input at the bottom, the logits at the top."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import groupby, pairwise
from typing import Any

from steelyard.circuits.pictures.layout import Line, lay_out
from steelyard.core.view import GREY, PALETTE, RED, Chart

Edge = Mapping[str, Any]  # source, receiver, score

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
_WIDTH, _ROW, _BOX_WIDTH, _BOX_HEIGHT, _PORT = 860, 74, 58, 20, 14
_MARGIN = {"l": 76, "r": 10, "t": 40, "b": 10}


def edge_picture(edges: Sequence[Edge]) -> Chart:
    """The input is at the bottom and the logits at the top, with a row for each sublayer in use."""
    strongest = max(abs(edge["score"]) for edge in edges)
    ports = [edge["receiver"].removesuffix(">").partition("<")[::2] for edge in edges]
    widths = [1 + 7 * abs(edge["score"]) / strongest if strongest else 2 for edge in edges]
    gap = min(14, 2 + 300 / len(edges))
    lines = [
        Line(edge["source"], node, None if node == "logits" else _PORTS[port][2], w + gap, w)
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
        + (f" The widest line has a score of magnitude {strongest:.3g}." if strongest else "")
        + " Point at a line for its name, and click the legend to hide a kind of edge.",
    )


def _depth(node: str) -> float:
    """The layer for a head, and half a layer more for an MLP."""
    if match := re.match(r"([am])(\d+)", node):
        return int(match[2]) + 0.5 * (match[1] == "m")
    return -1 if node == "input" else math.inf


def _layers(rows: Sequence[Sequence[str]]) -> tuple[list[dict[str, Any]], dict[str, float]]:
    """A shaded band behind every other layer, and the height of each layer's label."""
    heights: dict[str, list[float]] = {}
    for index, (node, *_) in enumerate(rows):
        if node not in ("input", "logits"):
            heights.setdefault(f"layer {int(_depth(node))}", []).append(index * _ROW)
    band = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "layer": "below"}
    band |= {"fillcolor": "#f3f4f6", "line": {"width": 0}}
    bands = [band | {"y0": ys[0] - _ROW / 2, "y1": ys[-1] + _ROW / 2} for ys in heights.values()]
    return bands[::2], {label: (ys[0] + ys[-1]) / 2 for label, ys in heights.items()}


def _style(edge: Edge, port: str) -> tuple[str, dict[str, Any]]:
    """Its entry in the legend, and its line."""
    if edge["score"] < 0:
        return _NEGATIVE, {"color": RED, "dash": "7px,3px"}
    return _PORTS[port][0], {"color": _PORTS[port][1]}


def _legend(edges: Sequence[Edge], ports: Sequence[str]) -> list[dict[str, Any]]:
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
    edge: Edge, port: str, width: float, xs: Sequence[float], bottom: float
) -> dict[str, Any]:
    """Upright beside the boxes of each row, with an S-bend between rows."""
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
