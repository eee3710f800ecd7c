"""Two models side by side."""

from collections.abc import Mapping
from typing import Any

from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, data_label
from steelyard.robustness.benchmark import DESIGNS, TASKS
from steelyard.robustness.views.figures import NAMES, Figures, bare, points, with_interval

_SIDES = ("first", "second", "difference")

_Rows = Mapping[str, list[Figures]]
"""By label, the figures of each of the sides."""


def comparison_view(result: Result) -> View:
    details, source = result.details, result.provenance
    first, second = (run["model"] or "an unnamed model" for run in details["compared"])
    datasets, tasks = {}, {}
    for name, dataset in details["datasets"].items():
        title = DESIGNS[name].title
        datasets[title] = [dataset[side] for side in _SIDES]
        for task in dataset["difference"]["tasks"]:
            tasks[f"{title}, {TASKS[task].lower()}"] = [dataset[s]["tasks"][task] for s in _SIDES]
    parts = (
        f"First: {first}",
        f"Second: {second}",
        data_label(source.data),
        f"{source.protocol} protocol",
        f"{sum(own['questions'] for own in details['datasets'].values()):,} shared questions",
    )
    caption = (
        "Percentage points, with paired 95% intervals over the questions. A model is ahead where "
        "the interval leaves out 0; no allowance is made for the number of rows."
    )
    return View(
        "SCORE: two models" + " (not official)" * (not details["official"]),
        " · ".join(filter(None, parts)),
        [_grid("Differences", datasets, caption)],
        [
            _chart({**datasets, **tasks}),
            _grid("By task", tasks),
            provenance_grid(source),
        ],
        details["warnings"],
    )


def _grid(title: str, sides: _Rows, caption: str = "") -> Grid:
    rows = [
        [
            f"{label}: {NAMES[name].lower()}",
            bare(first, name),
            bare(second, name),
            with_interval(difference, name, "+"),
            _ahead(difference[name]),
        ]
        for label, (first, second, difference) in sides.items()
        for name in NAMES
        if name in difference
    ]
    return Grid(title, ["Score", "First", "Second", "Second less first", "Ahead"], rows, caption)


def _ahead(difference: Mapping[str, Any]) -> str:
    if difference["low"] is None or difference["low"] <= 0 <= difference["high"]:
        return "unclear"
    return "second" if difference["low"] > 0 else "first"


def _chart(sides: _Rows) -> Chart:
    traces = []
    for name, colour in zip(("accuracy", "consistency"), PALETTE, strict=False):
        found = {label: own[-1][name] for label, own in sides.items() if name in own[-1]}
        trace = {"y": list(found), "name": NAMES[name], "orientation": "h"}
        traces.append(points(list(found.values()), "x", colour) | trace)
    layout = {
        "height": 130 + 34 * len(sides),
        "scattermode": "group",
        "scattergap": 0.5,
        "xaxis": {
            "title": {"text": "Second less first (percentage points)"},
            "zerolinecolor": GREY,
            "rangemode": "tozero",
        },
        "yaxis": {"autorange": "reversed", "automargin": True},
    }
    return Chart("Where they differ", traces, layout, "The lines are paired 95% intervals.")
