"""A drawing of a circuit's strongest edges: the input at the bottom, the logits at the top."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape
from statistics import mean
from typing import Any

from steelyard.core.view import GREY, PALETTE, Chart

Edge = Mapping[str, Any]  # source, receiver, score
Point = tuple[float, float]

# By what an edge feeds: its label, its colour, and how far it bows, so that q, k and v stay apart.
_KINDS = {
    "q": ("into a query", PALETTE[0], -0.045),
    "k": ("into a key", PALETTE[2], 0.015),
    "v": ("into a value", PALETTE[1], 0.045),
    "": ("into an MLP or the logits", GREY, -0.015),
}


def circuit_picture(edges: Sequence[Edge]) -> Chart:
    ends = [(edge["source"], *_node_and_kind(edge["receiver"])) for edge in edges]
    places = _layout([(source, target) for source, target, _ in ends])
    strongest = max(abs(edge["score"]) for edge in edges)
    traces: list[dict[str, Any]] = [
        {
            "x": [None],
            "y": [None],
            "mode": "lines",
            "name": label,
            "legendgroup": label,
            "line": {"color": colour, "width": 3},
        }
        for label, colour, _ in _KINDS.values()
    ]
    for edge, (source, target, kind) in zip(edges, ends, strict=True):
        label, colour, bow = _KINDS[kind]
        others = [place for node, place in places.items() if node not in (source, target)]
        x, y = _route(places[source], places[target], bow, others)
        traces.append(
            {
                "x": x,
                "y": y,
                "mode": "lines",
                "opacity": 0.75,
                "legendgroup": label,
                "showlegend": False,
                "hoverinfo": "text",
                "text": escape(f"{edge['source']} → {edge['receiver']}: {edge['score']:+.3g}"),
                "line": {
                    "color": colour,
                    "width": 0.8 + 7 * abs(edge["score"]) / strongest,
                    "dash": "solid" if edge["score"] > 0 else "6px,4px",
                },
            }
        )
    labels = [
        {
            "x": x,
            "y": y,
            "text": escape(node),
            "showarrow": False,
            "bgcolor": "#ffffff" if node.startswith("a") else "#e5e7eb",
            "bordercolor": "#374151",
            "borderpad": 3,
        }
        for node, (x, y) in places.items()
    ]
    n_rows = 1 + max(y for _, y in places.values())
    return Chart(
        f"The {len(edges)} strongest edges",
        traces,
        {
            "annotations": labels,
            "height": 120 + 52 * n_rows,
            "hovermode": "closest",
            "margin": {"l": 10, "r": 10, "t": 40, "b": 10},
            "xaxis": {"visible": False, "range": [-0.03, 1.03]},
            "yaxis": {"visible": False, "range": [-0.5, n_rows - 0.5]},
        },
        "Information flows upwards. a9.h6 is head 6 of layer 9, and m0 is the first MLP. A wider "
        "line has a larger score; a dashed one has a negative score.",
    )


def _node_and_kind(receiver: str) -> tuple[str, str]:
    node, _, kind = receiver.removesuffix(">").partition("<")
    return node, kind


def _depth(node: str) -> float:
    if match := re.match(r"([am])(\d+)", node):
        return 2 * int(match[2]) + (match[1] == "m")
    return -1 if node == "input" else float("inf")


def _layout(links: Sequence[tuple[str, str]]) -> dict[str, Point]:
    """A row for each sublayer in use, with its nodes ordered by where their neighbours are."""
    neighbours = defaultdict(list)
    for a, b in links:
        neighbours[a].append(b)
        neighbours[b].append(a)
    depths = sorted(set(map(_depth, neighbours)))
    rows = [sorted(node for node in neighbours if _depth(node) == depth) for depth in depths]
    x = dict.fromkeys(neighbours, 0.5)
    for _ in range(4):
        for index, row in enumerate(rows):
            row.sort(key=lambda node: mean(x[other] for other in neighbours[node]))
            # Rows are staggered, or an edge that skips a row would run behind that row's node.
            shift = 0 if index in (0, len(rows) - 1) else 0.3 * ((index * 0.618) % 1 * 2 - 1)
            x |= {node: (i + 0.5 + shift) / len(row) for i, node in enumerate(row)}
    return {node: (x[node], y) for y, row in enumerate(rows) for node in row}


def _route(start: Point, end: Point, bow: float, others: Sequence[Point]) -> list[list[float]]:
    """The x and the y of the flattest arc that passes behind the fewest other nodes."""

    def arc(extra: float) -> list[Point]:
        return [
            (
                start[0] + t * (end[0] - start[0]) + 4 * t * (1 - t) * (bow + extra),
                start[1] + t * (end[1] - start[1]),
            )
            for t in (step / 40 for step in range(41))
        ]

    def collisions(points: Sequence[Point]) -> int:
        hidden = sum(
            any(abs(x - a) < 0.045 and abs(y - b) < 0.3 for x, y in points) for a, b in others
        )
        return hidden + any(not 0 < x < 1 for x, _ in points)

    best = min((arc(0.02 * k) for k in sorted(range(-8, 9), key=abs)), key=collisions)
    return [[round(value, 4) for value in axis] for axis in zip(*best, strict=True)]
