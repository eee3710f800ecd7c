"""Laying out SCORE's Results as the tables and charts of the terminal, reports and the site."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import Any, Literal

from steelyard.core.errors import SteelyardError
from steelyard.core.options import ProtocolName
from steelyard.core.result import Result, ScoreRecord, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Grid, View, data_label
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.options import DESIGNS, TASKS
from steelyard.robustness.results import (
    CHECKS,
    PROTOCOLS,
    DatasetSummary,
    DryRun,
    Figures,
    Headline,
    Precheck,
    PublishedRobustness,
    RedactedRobustness,
    RobustnessComparison,
    RobustnessScores,
    UnstableQuestion,
    kind_of,
    sides,
)


def view(result: Result) -> View:
    """Lay out any Result of `run`, `rescore`, `compare` or `check_model` as tables and charts."""
    # The details are not validated here, so that a board can still show an old row.
    if (kind := kind_of(result)) is None:
        raise SteelyardError("That is not a Result of `steelyard robustness`.")
    return _VIEWS[kind](result)


_ABSENT = "n/a"
_NAMES: dict[Headline, str] = {
    "accuracy": "Accuracy",
    "min": "Lowest variant",
    "max": "Highest variant",
    "consistency": "Consistency",
}


def _percent(share: float | None) -> str:
    return _ABSENT if share is None else f"{100 * share:.1f}"


def _bare(figures: Figures, name: Headline) -> str:
    return _percent(figures[name]["value"] if name in figures else None)


def _with_interval(figures: Figures, name: Headline, sign: str = "") -> str:
    if name not in figures:
        return _ABSENT
    value, low, high = figures[name]["value"], figures[name]["low"], figures[name]["high"]
    shown = [f"{100 * x:{sign}z.1f}" for x in (value, low, high) if x is not None]
    return "{} [{}, {}]".format(*shown) if len(shown) == 3 else shown[0]


def _extremes(figures: Figures) -> str:
    return f"({_bare(figures, 'min')}, {_bare(figures, 'max')})"


def _points(scores: Sequence[ScoreRecord], axis: str, colour: str) -> dict[str, Any]:
    """Make the part of a trace that draws scores along `axis`, with their intervals."""

    def arms(bound: Literal["low", "high"]) -> list[float]:
        return [0 if (end := s[bound]) is None else 100 * abs(end - s["value"]) for s in scores]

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


_AXES = {
    "prompt": "Prompt",
    "choice_order": "Slot of the right option",
    "non_greedy": "Sample",
    "paraphrase": "Paraphrase",
}
_VARIANTS = {
    "prompt": "prompt",
    "choice_order": "slot",
    "non_greedy": "sample",
    "paraphrase": "paraphrase",
}


def _scores_view(result: RobustnessScores) -> View:
    """Show one model's scores. A redacted Result lacks the parts that are read with `get`."""
    details, source, protocol = result.details, result.provenance, result.provenance.protocol
    datasets = {DESIGNS[name].title: dataset for name, dataset in details["datasets"].items()}
    parts = (
        source.model,
        data_label(source.data),
        f"{protocol} protocol",
        f"{sum(dataset['questions'] for dataset in datasets.values()):,} questions",
        f"{sum(dataset['responses'] for dataset in datasets.values()):,} responses",
    )
    leads = {
        "Not comparable with published scores": details.get("departures"),
        "Partial": details.get("gaps"),
    }
    caveats = " ".join(f"{lead}: {'; '.join(found)}." for lead, found in leads.items() if found)
    charts, subjects, unstable = [], [], []
    for title, dataset in datasets.items():
        charts.append(_variant_chart(title, dataset, protocol))
        if len(dataset[protocol].get("subjects", ())) > 1:
            subjects.append(_subjects(title, dataset[protocol]["subjects"]))
        unstable += [_unstable_question(title, one) for one in dataset.get("least_stable", ())]
    marks = ["partial"] * details["partial"] + ["not official"] * (not details["official"])
    return View(
        "SCORE" + (f" ({', '.join(marks)})" if marks else ""),
        " · ".join(filter(None, parts)),
        [_leaderboard_row(datasets, caveats), _scores(datasets), _tasks(datasets, protocol)],
        [*charts, *subjects, *unstable, provenance_grid(source)],
        details["warnings"],
    )


def _leaderboard_row(datasets: Mapping[str, DatasetSummary], caveats: str) -> Grid:
    header = [name for title in datasets for name in (f"{title} mean", f"{title} CR")]

    def cells(protocol: ProtocolName) -> Iterator[str]:
        for figures in (dataset[protocol] for dataset in datasets.values()):
            yield f"{_bare(figures, 'accuracy')} {_extremes(figures)}"
            yield _bare(figures, "consistency")

    rows = [[protocol, *cells(protocol)] for protocol in PROTOCOLS]
    caption = f"Mean (Min, Max) accuracy and consistency rate (CR), in percent. {caveats}"
    return Grid("Leaderboard row", ["Protocol", *header], rows, caption.strip())


def _scores(datasets: Mapping[str, DatasetSummary]) -> Grid:
    rows = []
    for title, dataset in datasets.items():
        both = [dataset[protocol] for protocol in PROTOCOLS]
        rows += [
            [f"{title}: {label.lower()}", *(_with_interval(figures, name) for figures in both)]
            for name, label in _NAMES.items()
        ]
        rows.append([f"{title}: unreadable", *(_percent(one["unreadable"]) for one in both)])
        if dataset["cut_off"] is not None:
            rows.append([f"{title}: cut off", *[_percent(dataset["cut_off"])] * 2])
    caption = (
        "Percentages, with 95% intervals over the questions. Consistency is the share of "
        "pairs of answers to one question that agree."
    )
    return Grid("Both protocols", ["Score", "Corrected", "Upstream"], rows, caption)


def _tasks(datasets: Mapping[str, DatasetSummary], protocol: ProtocolName) -> Grid:
    rows = [
        [f"{title}: {TASKS[task].lower()}", *_cells(figures)]
        for title, dataset in datasets.items()
        for task, figures in dataset[protocol]["tasks"].items()
    ]
    header = [f"Task ({protocol})", "Accuracy", "(Min, Max)", "Consistency"]
    return Grid("By task", header, rows)


def _subjects(title: str, subjects: Mapping[str, Figures]) -> Grid:
    rows = [[name, f"{one['questions']:,}", *_cells(one)] for name, one in subjects.items()]
    header = ["Subject", "Questions", "Accuracy", "(Min, Max)", "Consistency"]
    return Grid(f"{title} by subject", header, rows)


def _cells(figures: Figures) -> list[str]:
    accuracy = _with_interval(figures, "accuracy")
    return [accuracy, _extremes(figures), _with_interval(figures, "consistency")]


def _variant_chart(title: str, dataset: DatasetSummary, chosen: ProtocolName) -> Chart:
    """Chart the accuracy of each variant, with a panel for each task on one scale."""
    tasks = dataset[chosen]["tasks"]
    total = sum(len(figures["variants"]) + 1 for figures in tasks.values())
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
            "title": {"text": _AXES[task]},
            "showgrid": False,
        }
        start += width + 1
        for protocol in PROTOCOLS:
            variants = dataset[protocol]["tasks"][task]["variants"]
            traces.append(
                _points(list(variants.values()), "y", PALETTE[0] if protocol == chosen else GREY)
                | {"x": list(map(escape, variants)), "xaxis": f"x{suffix}", "name": protocol}
                | {"legendgroup": protocol, "showlegend": panel == 1, "offsetgroup": protocol}
            )
    caption = "Every variant asks the same questions. The lines are 95% intervals."
    return Chart(f"{title}: accuracy by variant", traces, layout, caption, name=title)


def _unstable_question(title: str, question: UnstableQuestion) -> Grid:
    options = dict(zip(LETTERS, question["options"], strict=False))

    def shown(answer: str | None) -> str:
        # An option has its original letter here, which may differ from the one in the response.
        if answer is None:
            return "(unreadable)"
        return f"{answer}: {options[answer]}" if answer in options else answer

    rows = [
        [
            f"{group['count']}",
            shown(group["answer"]),
            "; ".join(f"{_VARIANTS[task]} {', '.join(v)}" for task, v in group["variants"].items()),
            group["response"],
        ]
        for group in question["answers"]
    ]
    return Grid(
        f"Least stable in {title}: question {question['id']}, "
        f"{question['consistency']:.0%} consistent",
        ["Times", "Answer", "Under", "The first such response"],
        rows,
        f"{question['question']} (Right answer: {shown(question['gold'])})",
        numeric=False,
    )


_Compared = Mapping[str, list[Figures]]
"""For each label, the first model's figures, the second's and their difference."""


def _comparison_view(result: RobustnessComparison) -> View:
    details, source = result.details, result.provenance
    first, second = (run["model"] or "an unnamed model" for run in details["compared"])
    datasets, tasks = {}, {}
    for name, dataset in details["datasets"].items():
        title = DESIGNS[name].title
        datasets[title] = sides(dataset)
        for task in dataset["difference"]["tasks"]:
            tasks[f"{title}, {TASKS[task].lower()}"] = sides(dataset, task)
    parts = (
        f"First: {first}",
        f"Second: {second}",
        data_label(source.data),
        f"{source.protocol} protocol",
        f"{sum(d['questions'] for d in details['datasets'].values()):,} shared questions",
    )
    caption = (
        "Percentage points, with paired 95% intervals over the questions. A model is ahead where "
        "the interval leaves out 0; no allowance is made for the number of rows."
    )
    return View(
        "SCORE: two models" + " (not official)" * (not details["official"]),
        " · ".join(filter(None, parts)),
        [_differences("Differences", datasets, caption)],
        [
            _difference_chart(datasets | tasks),
            _differences("By task", tasks),
            provenance_grid(source),
        ],
        details["warnings"],
    )


def _differences(title: str, compared: _Compared, caption: str = "") -> Grid:
    rows = [
        [
            f"{label}: {_NAMES[name].lower()}",
            _bare(first, name),
            _bare(second, name),
            _with_interval(difference, name, "+"),
            _ahead(difference[name]),
        ]
        for label, (first, second, difference) in compared.items()
        for name in _NAMES
        if name in difference
    ]
    return Grid(title, ["Score", "First", "Second", "Second less first", "Ahead"], rows, caption)


def _ahead(difference: ScoreRecord) -> str:
    low, high = difference["low"], difference["high"]
    if low is None or high is None or low <= 0 <= high:
        return "unclear"
    return "second" if low > 0 else "first"


def _difference_chart(compared: _Compared) -> Chart:
    traces = []
    names: list[Headline] = ["accuracy", "consistency"]
    for name, colour in zip(names, PALETTE, strict=False):
        found = {label: gap[name] for label, (*_, gap) in compared.items() if name in gap}
        trace = {"y": list(found), "name": _NAMES[name], "orientation": "h"}
        traces.append(_points(list(found.values()), "x", colour) | trace)
    layout = {
        "height": 130 + 34 * len(compared),
        "scattermode": "group",
        "scattergap": 0.5,
        "xaxis": {
            "title": {"text": "Second less first (percentage points)"},
            "zerolinecolor": GREY,
            "rangemode": "tozero",
        },
        "yaxis": {"autorange": "reversed", "automargin": True},
    }
    caption = "The lines are paired 95% intervals."
    return Chart("Where they differ", traces, layout, caption, name="differences")


_COSTS = {
    "questions": "Questions",
    "requests": "Requests",
    "distinct": "Distinct requests",
    "stored": "Already stored",
    "to_ask": "To ask",
    "prompt_tokens": "Prompt tokens",
    "max_new_tokens": "New tokens, at most, before thinking",
}


def _estimate_view(result: DryRun) -> View:
    details, source = result.details, result.provenance
    columns: dict[str, Any] = {DESIGNS[name].title: c for name, c in details["datasets"].items()}
    is_exact = all(cost["exact"] for cost in columns.values())
    if len(columns) > 1:
        columns["Total"] = details["estimate"]
    rows = [
        [label, *(f"{cost[name]:,}" for cost in columns.values())] for name, label in _COSTS.items()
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


def _published_view(result: PublishedRobustness) -> View:
    source = result.provenance
    rows = [
        [f"{DESIGNS[dataset].title}: {_NAMES[figure].lower()}", _percent(score.value)]
        for dataset in DESIGNS
        for figure in _NAMES
        if (score := result.scores.get(f"{dataset}/{figure}"))
    ]
    grid = Grid("Scores", ["Score", "Percent"], rows, "As the file gives them, with no interval.")
    return View(
        "SCORE", f"{source.model} · {data_label(source.data)}", [grid], [provenance_grid(source)]
    )


def _check_view(result: Precheck) -> View:
    checks, provenance = result.details["checks"], result.provenance
    rows = [[CHECKS[name], check["status"], check["message"]] for name, check in checks.items()]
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


_VIEWS: dict[type[Result], Callable[[Any], View]] = {
    RobustnessScores: _scores_view,
    RedactedRobustness: _scores_view,
    RobustnessComparison: _comparison_view,
    DryRun: _estimate_view,
    PublishedRobustness: _published_view,
    Precheck: _check_view,
}
