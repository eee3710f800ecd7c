"""Where to put the nodes and the lines of a layered graph, after Sugiyama et al. (1981).

A line gets a lane of its own in every row that it crosses, so it never runs behind a node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

_SWEEPS = 12
_MOST_STRETCH = 1.5
_LANE_WEIGHT = 3  # a long line is easier to follow if it bends at its ends
_GRAVITY = 0.04  # towards the middle, or unconnected parts would stay wherever they began


class Line(NamedTuple):
    start: str
    end: str
    """A node in a later row than `start`."""
    offset: float | None
    """Where it arrives, from the middle of `end`; None if `end` spans its row."""
    width: float
    weight: float = 1.0
    """A heavier line is kept straighter, and crossed less."""


class Layout(NamedTuple):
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
    rows: Sequence[Sequence[str]], lines: Sequence[Line], node_width: float, width: float
) -> Layout:
    """Within `width`, unless the fullest row needs more. Widths include the gap to a neighbour."""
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
    return Layout({node: slot.x for node, slot in nodes.items()}, xs, width)


def _join(lower: _Slot, upper: _Slot, offset: float, weight: float) -> None:
    lower.above.append(_Link(upper, offset, weight))
    upper.below.append(_Link(lower, -offset, weight))


def _fill(slots: list[_Slot], width: float) -> None:
    """Centres the drawing, and spreads it a little if there is room."""
    left = min(slot.x - slot.width / 2 for slot in slots)
    right = max(slot.x + slot.width / 2 for slot in slots)
    stretch = min(_MOST_STRETCH, width / (right - left))
    for slot in slots:
        slot.x = width / 2 + stretch * (slot.x - (left + right) / 2)


def _untangle(rows: list[list[_Slot]], width: float) -> None:
    """Sorts each row by where its neighbours are, upwards and downwards, and keeps the best."""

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
    """Among the lines that leave this row, each counted by the product of the two weights."""
    ends = [(slot.x, link.x, link.weight) for slot in row for link in slot.above]
    lower, upper, weights = np.reshape(ends, (-1, 3)).T
    return float(weights @ ((lower[:, None] < lower) & (upper[:, None] > upper)) @ weights)


def _place(row: list[_Slot], wanted: list[float], width: float) -> None:
    """As near to `wanted` as the slots can be in their order, side by side and within `width`."""
    widths = np.array([slot.width for slot in row])
    packed = widths.cumsum() - widths / 2
    slack = isotonic_regression(np.array(wanted) - packed).x.clip(0, width - widths.sum())
    for slot, x in zip(row, (packed + slack).tolist(), strict=True):
        slot.x = x
