"""Puts charts that a reader compares on the same axes, so that equal heights mean equal values."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from steelyard.core.view import Chart, View

_PADDING = 0.06  # of the range, at each end, so that no marker is cut


def side_by_side(views: Sequence[View]) -> list[View]:
    """Give the views again, with each chart on the same axes as its namesakes in the others."""
    blocks = [list(view.details) for view in views]
    namesakes: dict[str, list[tuple[int, int, Chart]]] = {}
    for side, details in enumerate(blocks):
        for place, block in enumerate(details):
            if isinstance(block, Chart):
                namesakes.setdefault(block.kind, []).append((side, place, block))
    for found in namesakes.values():
        shared = same_axes([chart for *_, chart in found])
        for (side, place, _), chart in zip(found, shared, strict=True):
            blocks[side][place] = chart
    return [replace(view, details=details) for view, details in zip(views, blocks, strict=True)]


def same_axes(charts: Sequence[Chart], directions: str = "xy") -> list[Chart]:
    """Stretch the charts' axes to one range that shows all their values and intervals.

    Axes are shared only if they have the same title and ticks, and so measure the same thing.
    """
    alike: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for index, chart in enumerate(charts):
        for key, spec in chart.layout.items():
            is_axis = key[0] in directions and key[1:5] == "axis" and spec.get("visible", True)
            # A menu swaps the values, so a fixed range could hide them.
            if is_axis and "updatemenus" not in chart.layout:
                kind = [spec.get(part) for part in ("title", "type", "ticktext")]
                alike.setdefault((key[0], repr(kind)), []).append((index, key))
    layouts = [dict(chart.layout) for chart in charts]
    for axes in (axes for axes in alike.values() if len(axes) > 1):
        if shared := _covering([(charts[index], key) for index, key in axes]):
            for index, key in axes:
                layouts[index][key] = layouts[index][key] | shared
    return [replace(chart, layout=layout) for chart, layout in zip(charts, layouts, strict=True)]


def _covering(axes: Sequence[tuple[Chart, str]]) -> dict[str, Any]:
    """Find the settings with which one axis shows all that these axes show."""
    specs = [chart.layout[key] for chart, key in axes]
    values = [value for chart, key in axes for value in _values(chart, key)]
    shared: dict[str, Any] = {"autorange": False}
    start, end = specs[0].get("range", (0, 1))
    is_reversed = start > end or specs[0].get("autorange") == "reversed"
    if specs[0].get("type") == "category" or any(isinstance(value, str) for value in values):
        names = list(dict.fromkeys(map(str, values)))
        if all(name.isdecimal() for name in names):  # such as layers
            names.sort(key=int)
        shared |= {"categoryorder": "array", "categoryarray": names}
        ends = [-0.5, len(names) - 0.5]
    elif all("range" in spec for spec in specs):
        ends = [end for spec in specs for end in spec["range"]]
    else:
        if specs[0].get("type") == "log":
            values = [math.log10(value) for value in values if value > 0]
        elif specs[0].get("rangemode") == "tozero":
            values.append(0)
        if not (values := list(filter(math.isfinite, values))):
            return {}
        padding = _PADDING * (max(values) - min(values) or 1)
        ends = [min(values) - padding, max(values) + padding]
    return shared | {"range": sorted([min(ends), max(ends)], reverse=is_reversed)}


def _values(chart: Chart, key: str) -> Iterator[Any]:
    """Yield all that an axis must show: points, the ends of intervals, and lines that mark."""
    direction, name = key[0], key.replace("axis", "")
    yield from chart.layout[key].get("categoryarray", ())
    for trace in chart.traces:
        if trace.get(f"{direction}axis", direction) == name:
            yield from _trace_values(trace, direction)
    for shape in chart.layout.get("shapes", ()):
        if shape.get(f"{direction}ref", direction) == name:
            yield from (shape[f"{direction}0"], shape[f"{direction}1"])


def _trace_values(trace: Mapping[str, Any], direction: str) -> Iterator[Any]:
    kind, points = trace.get("type", "scatter"), trace.get(direction)
    if points is None and kind == "scatter":  # Plotly counts them off
        first = trace.get(f"{direction}0", 0)
        points = range(first, first + len(trace["y" if direction == "x" else "x"]))
    if bins := trace.get("xbins"):  # of a histogram
        counts = Counter((at - bins["start"]) // bins["size"] for at in trace["x"])
        yield from (bins["start"], bins["end"]) if direction == "x" else (0, *counts.values())
    if kind == "bar" and direction == ("x" if trace.get("orientation") == "h" else "y"):
        yield 0
    yield from (point for point in points or () if point is not None)
    if arms := trace.get(f"error_{direction}"):
        below = arms.get("arrayminus", arms["array"])
        for point, down, up in zip(points or (), below, arms["array"], strict=True):
            if point is not None:
                yield from (point - (down or 0), point + (up or 0))
