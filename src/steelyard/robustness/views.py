"""A robustness Result as tables and charts."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any, get_args

from steelyard.core.result import ProtocolName, Result, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, data_label
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.options import DESIGNS, TASKS
from steelyard.robustness.precheck import TITLES


def view(result: Result) -> View:
    """For the Result of `run`, `rescore` or `compare`."""
    if "published" in result.details:
        return published_view(result)
    if "estimate" in result.details:
        return estimate_view(result)
    return comparison_view(result) if "compared" in result.details else scores_view(result)


Figures = Mapping[str, Any]
"""Scores by name, each as a Result's JSON holds it."""

ABSENT = "n/a"
NAMES = {
    "accuracy": "Accuracy",
    "min": "Lowest variant",
    "max": "Highest variant",
    "consistency": "Consistency",
}


def percent(share: float | None) -> str:
    return ABSENT if share is None else f"{100 * share:.1f}"


def bare(figures: Figures, name: str) -> str:
    return percent(figures[name]["value"] if name in figures else None)


def with_interval(figures: Figures, name: str, sign: str = "") -> str:
    if name not in figures:
        return ABSENT
    value, low, high = (figures[name][part] for part in ("value", "low", "high"))
    bounds = "" if low is None else f" [{100 * low:{sign}z.1f}, {100 * high:{sign}z.1f}]"
    return f"{100 * value:{sign}z.1f}{bounds}"


def extremes(figures: Figures) -> str:
    return f"({bare(figures, 'min')}, {bare(figures, 'max')})"


def points(scores: Sequence[Mapping[str, Any]], axis: str, colour: str) -> dict[str, Any]:
    """The part of a trace that draws scores along `axis`, with their intervals."""

    def arms(bound: str) -> list[float]:
        return [0 if s[bound] is None else 100 * abs(s[bound] - s["value"]) for s in scores]

    return {
        axis: [100 * score["value"] for score in scores],
        f"error_{axis}": {
            "array": arms("high"),
            "arrayminus": arms("low"),
            "thickness": 1.2,
            "width": 0,
            "color": colour,
        },
        "mode": "markers",
        "marker": {"color": colour, "size": 8},
    }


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


_VARIANTS = {"prompt": "prompt", "choice_order": "slot", "non_greedy": "sample"}


def unstable_grids(title: str, dataset: Mapping[str, Any]) -> Iterator[Grid]:
    for question in dataset.get("least_stable", ()):
        options = dict(zip(LETTERS, question["options"], strict=False))
        rows = [
            [
                f"{group['count']}",
                _answer(group["answer"], options),
                "; ".join(
                    f"{_VARIANTS[task]} {', '.join(labels)}"
                    for task, labels in group["variants"].items()
                ),
                group["response"],
            ]
            for group in question["answers"]
        ]
        yield Grid(
            f"Least stable in {title}: question {question['id']}, "
            f"{question['consistency']:.0%} consistent",
            ["Times", "Answer", "Under", "The first such response"],
            rows,
            f"{question['question']} (Right answer: {_answer(question['gold'], options)})",
            numeric=False,
        )


def _answer(answer: str | None, options: Mapping[str, str]) -> str:
    """An option has the letter of its own place, which under a slot may not be the response's."""
    if answer is None:
        return "(unreadable)"
    return f"{answer}: {options[answer]}" if answer in options else answer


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


_ROWS = {
    "questions": "Questions",
    "requests": "Requests",
    "distinct": "Distinct requests",
    "stored": "Already stored",
    "to_ask": "To ask",
    "prompt_tokens": "Prompt tokens",
    "max_new_tokens": "New tokens, at most, before thinking",
}


def estimate_view(result: Result) -> View:
    details, source = result.details, result.provenance
    columns = {DESIGNS[name].title: own for name, own in details["datasets"].items()}
    is_exact = all(own["exact"] for own in columns.values())
    if len(columns) > 1:
        columns["Total"] = details["estimate"]
    rows = [
        [label, *(f"{own[name]:,}" for own in columns.values())] for name, label in _ROWS.items()
    ]
    counted = "by the model's tokenizer" if is_exact else "at four characters each"
    caption = f"Tokens are those of the requests to ask, counted {counted}."
    if source.settings["margin"]:
        caption += " The margin takes about this many questions at worst, and often fewer."
    return View(
        "Dry run: nothing was asked",
        f"{source.model} · {data_label(source.data)}",
        [Grid("Cost", ["", *columns], rows, caption)],
        [provenance_grid(source)],
        details["warnings"],
    )


def published_view(result: Result) -> View:
    source = result.provenance
    rows = [
        [f"{DESIGNS[dataset].title}: {NAMES[figure].lower()}", percent(score.value)]
        for key, score in result.scores.items()
        for dataset, figure in [key.split("/")]
    ]
    grid = Grid("Scores", ["Score", "Percent"], rows, "As the file gives them, with no interval.")
    return View(
        "SCORE", f"{source.model} · {data_label(source.data)}", [grid], [provenance_grid(source)]
    )


def check_view(result: Result) -> View:
    checks, provenance = result.details["checks"], result.provenance
    rows = [[TITLES[name], check["status"], check["message"]] for name, check in checks.items()]
    if not result.details["passed"]:
        title = "Not ready for SCORE's leaderboard"
    elif all(check["status"] == "passed" for check in checks.values()):
        title = "Ready for SCORE's leaderboard"
    else:
        title = "No check failed, but some are left to you"
    return View(
        title,
        " · ".join(filter(None, [provenance.model, provenance.model_commit])),
        [Grid("Checks", ["Check", "Status", "Found"], rows, numeric=False)],
        [provenance_grid(provenance)],
    )
