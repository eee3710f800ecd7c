"""One model's scores."""

from collections.abc import Iterator, Mapping
from html import escape
from typing import Any, get_args

from steelyard.core.result import ProtocolName, Result, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, data_label
from steelyard.robustness.benchmark import DESIGNS, TASKS
from steelyard.robustness.views.figures import (
    NAMES,
    bare,
    extremes,
    percent,
    points,
    with_interval,
)
from steelyard.robustness.views.unstable import unstable_grids

_Dataset = Mapping[str, Any]

_PROTOCOLS = get_args(ProtocolName)
_GROUPS = {"prompt": "Prompt", "choice_order": "Slot of the right option", "non_greedy": "Sample"}


def scores_view(result: Result) -> View:
    details, source = result.details, result.provenance
    datasets = {DESIGNS[name].title: dataset for name, dataset in details["datasets"].items()}
    parts = (
        source.model,
        data_label(source.data),
        f"{source.protocol} protocol",
        f"{sum(dataset['questions'] for dataset in datasets.values()):,} questions",
        f"{sum(dataset['responses'] for dataset in datasets.values()):,} responses",
    )
    marks = ["partial"] * details["partial"] + ["not official"] * (not details["official"])
    return View(
        "SCORE" + (f" ({', '.join(marks)})" if marks else ""),
        " · ".join(filter(None, parts)),
        [_row(datasets, _standing(details)), _scores(datasets), _tasks(datasets, source.protocol)],
        [
            *(_variants(title, dataset, source.protocol) for title, dataset in datasets.items()),
            *(
                _subjects(title, dataset[source.protocol]["subjects"])
                for title, dataset in datasets.items()
                if len(dataset[source.protocol].get("subjects", ())) > 1
            ),
            *(grid for title, own in datasets.items() for grid in unstable_grids(title, own)),
            provenance_grid(source),
        ],
        details["warnings"],
    )


def _standing(details: Mapping[str, Any]) -> str:
    leads = {"departures": "Not comparable with published scores", "gaps": "Partial"}
    return " ".join(
        f"{lead}: {'; '.join(details[name])}." for name, lead in leads.items() if details.get(name)
    )


def _row(datasets: Mapping[str, _Dataset], standing: str) -> Grid:
    header = [name for title in datasets for name in (f"{title} mean", f"{title} CR")]

    def cells(protocol: str) -> Iterator[str]:
        for figures in (dataset[protocol] for dataset in datasets.values()):
            yield f"{bare(figures, 'accuracy')} {extremes(figures)}"
            yield bare(figures, "consistency")

    rows = [[protocol, *cells(protocol)] for protocol in _PROTOCOLS]
    caption = f"Mean (Min, Max) accuracy and consistency rate (CR), in percent. {standing}"
    return Grid("Leaderboard row", ["Protocol", *header], rows, caption.strip())


def _scores(datasets: Mapping[str, _Dataset]) -> Grid:
    rows = []
    for title, dataset in datasets.items():
        both = [dataset[protocol] for protocol in _PROTOCOLS]
        rows += [
            [f"{title}: {label.lower()}", *(with_interval(figures, name) for figures in both)]
            for name, label in NAMES.items()
        ]
        rows.append([f"{title}: unreadable", *(percent(own["unreadable"]) for own in both)])
        if dataset["cut_off"] is not None:
            rows.append([f"{title}: cut off", *[percent(dataset["cut_off"])] * 2])
    caption = (
        "Percentages, with 95% intervals over the questions. Consistency is the share of "
        "pairs of answers to one question that agree."
    )
    return Grid("Both protocols", ["Score", "Corrected", "Upstream"], rows, caption)


def _tasks(datasets: Mapping[str, _Dataset], protocol: str) -> Grid:
    rows = [
        [f"{title}: {TASKS[task].lower()}", *_cells(figures)]
        for title, dataset in datasets.items()
        for task, figures in dataset[protocol]["tasks"].items()
    ]
    header = [f"Task ({protocol})", "Accuracy", "(Min, Max)", "Consistency"]
    return Grid("By task", header, rows)


def _subjects(title: str, subjects: Mapping[str, Any]) -> Grid:
    rows = [[name, f"{own['questions']:,}", *_cells(own)] for name, own in subjects.items()]
    header = ["Subject", "Questions", "Accuracy", "(Min, Max)", "Consistency"]
    return Grid(f"{title} by subject", header, rows)


def _cells(figures: Mapping[str, Any]) -> list[str]:
    accuracy, consistency = (with_interval(figures, name) for name in ("accuracy", "consistency"))
    return [accuracy, extremes(figures), consistency]


def _variants(title: str, dataset: _Dataset, chosen: str) -> Chart:
    """A panel for each task, on one scale."""
    tasks = dataset[chosen]["tasks"]
    total = sum(len(own["variants"]) + 1 for own in tasks.values())
    layout: dict[str, Any] = {
        "height": 340,
        "scattermode": "group",
        "scattergap": 0.55,
        "yaxis": {"title": {"text": "Accuracy (%)"}, "zeroline": False},
    }
    traces, start = [], 0
    for panel, task in enumerate(tasks, 1):
        suffix, width = str(panel) * (panel > 1), len(tasks[task]["variants"])
        layout[f"xaxis{suffix}"] = {
            "domain": [start / total, (start + width + 0.4) / total],
            "type": "category",
            "title": {"text": _GROUPS[task]},
            "showgrid": False,
        }
        start += width + 1
        for protocol in _PROTOCOLS:
            variants = dataset[protocol]["tasks"][task]["variants"]
            traces.append(
                points(list(variants.values()), "y", PALETTE[0] if protocol == chosen else GREY)
                | {"x": list(map(escape, variants)), "xaxis": f"x{suffix}", "name": protocol}
                | {"legendgroup": protocol, "showlegend": panel == 1, "offsetgroup": protocol}
            )
    caption = "Every variant asks the same questions. The lines are 95% intervals."
    return Chart(f"{title}: accuracy by variant", traces, layout, caption)
