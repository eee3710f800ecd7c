"""Laying out SCORE's Results as the tables and charts of the terminal, reports and the site."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import Any, Literal

from steelyard.core.axes import same_axes
from steelyard.core.errors import SteelyardError, count
from steelyard.core.gate import with_gate
from steelyard.core.intervals import ROUNDING
from steelyard.core.options import ProtocolName
from steelyard.core.result import Result, ScoreRecord, provenance_grid
from steelyard.core.view import GREY, PALETTE, Chart, Command, Grid, View, data_label
from steelyard.models.generation.spending import usage_grid
from steelyard.models.options import run_title
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.options import DESIGNS, TASKS
from steelyard.robustness.results import (
    CHECKS,
    PROTOCOLS,
    VARIANTS,
    ComparedDataset,
    ComparedPart,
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
    ahead_in,
    kind_of,
    sides,
    to_blame,
    variant_name,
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


def _with_interval(figures: Figures, name: Headline) -> str:
    return _interval(figures[name]) if name in figures else _ABSENT


def _interval(score: ScoreRecord, sign: str = "") -> str:
    ends = score["value"], score["low"], score["high"]
    shown = [f"{100 * x:{sign}z.1f}" for x in ends if x is not None]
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
        "cliponaxis": False,
    }


_AXES = {
    "prompt": "Prompt",
    "choice_order": "Slot of the right option",
    "non_greedy": "Sample",
    "paraphrase": "Paraphrase",
}


def _scores_view(result: RobustnessScores) -> View:
    """Show one model's scores. A redacted Result lacks the parts that are read with `get`."""
    details, source, protocol = result.details, result.provenance, result.provenance.protocol
    datasets = {DESIGNS[name].title: dataset for name, dataset in details["datasets"].items()}
    parts = (
        source.model,
        data_label(source.data),
        f"{protocol} protocol",
        count(sum(dataset["questions"] for dataset in datasets.values()), "question"),
        f"{sum(dataset['responses'] for dataset in datasets.values()):,} responses",
    )
    leads = {
        "Not comparable with published scores": details.get("departures"),
        "Partial": details.get("gaps"),
    }
    caveats = " ".join(f"{lead}: {'; '.join(found)}." for lead, found in leads.items() if found)
    # Upstream's readers look for the form of reply that SCORE's own prompts ask for.
    is_imported = bool(source.settings.get("imported"))
    protocols = (protocol,) if is_imported else PROTOCOLS
    summary = [] if is_imported else [_leaderboard_row(datasets, caveats)]
    summary += [_scores(datasets, protocols, caveats * is_imported), _tasks(datasets, protocol)]
    if usage := details.get("usage"):
        summary.append(usage_grid(usage))
    charts, subjects, unstable = [], [], []
    for title, dataset in datasets.items():
        charts.append(_variant_chart(title, dataset, protocol, protocols))
        if len(dataset[protocol].get("subjects", ())) > 1:
            subjects.append(_subjects(title, dataset[protocol]["subjects"]))
        unstable += [_unstable_question(title, one) for one in dataset.get("least_stable", ())]
    marks = ["partial"] * details["partial"] + ["not official"] * (not details["official"])
    return View(
        "SCORE" + (f" ({', '.join(marks)})" if marks else ""),
        " · ".join(filter(None, parts)),
        summary,
        [*same_axes(charts, "y"), *subjects, *unstable, provenance_grid(source)],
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


def _scores(
    datasets: Mapping[str, DatasetSummary], protocols: Sequence[ProtocolName], caveats: str
) -> Grid:
    rows = []
    for title, dataset in datasets.items():
        both = [dataset[protocol] for protocol in protocols]
        rows += [
            [f"{title}: {label.lower()}", *(_with_interval(figures, name) for figures in both)]
            for name, label in _NAMES.items()
        ]
        rows.append([f"{title}: unreadable", *(_percent(one["unreadable"]) for one in both)])
        if dataset["cut_off"] is not None:
            rows.append([f"{title}: cut off", *[_percent(dataset["cut_off"])] * len(both)])
    caption = (
        "Percentages, with 95% intervals over the questions. Consistency is the share of "
        "pairs of answers to one question that agree."
    )
    header = ["Score", *(protocol.title() for protocol in protocols)]
    title = "Both protocols" if len(protocols) > 1 else "Scores"
    return Grid(title, header, rows, f"{caption} {caveats}".strip())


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


def _variant_chart(
    title: str, dataset: DatasetSummary, chosen: ProtocolName, protocols: Sequence[ProtocolName]
) -> Chart:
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
        for protocol in protocols:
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
            "; ".join(variant_name(task, ", ".join(v)) for task, v in group["variants"].items()),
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

_DIFFERENCES = ["First", "Second", "Second less first", "Ahead"]
_N_FLIPPED, _N_REPORTED = 5, 200


def _comparison_view(result: RobustnessComparison) -> View:
    details, source = result.details, result.provenance
    first, second = (
        run_title(run["model"] or "an unnamed model", run["settings"])
        for run in details["compared"]
    )
    datasets = {DESIGNS[name].title: dataset for name, dataset in details["datasets"].items()}
    wholes = {title: (dataset, None) for title, dataset in datasets.items()}
    tasks = {
        f"{title}, {TASKS[task].lower()}": (dataset, task)
        for title, dataset in datasets.items()
        for task in dataset["difference"]["tasks"]
    }
    parts = (
        f"First: {first}",
        f"Second: {second}",
        data_label(source.data),
        f"{source.protocol} protocol",
        f"{sum(d['questions'] for d in datasets.values()):,} shared questions",
    )
    caption = (
        "Percentage points, with paired 95% intervals over the questions. A model is ahead where "
        "the interval leaves out 0; no allowance is made for the number of rows."
    )
    if "gate" in details:
        caption += " The gate allows for it, and so may pass a score in which the first is ahead."
    worst = min(datasets.values(), key=_shown_change)
    summary = [_differences("Differences", wholes, caption), _largest_drops(datasets)]
    summary += [
        _flipped("Questions that flipped", datasets, slice(_N_FLIPPED)),
        _examples(worst),
    ]
    rest = [_differences("By task", tasks), *_by_part(datasets)]
    rest.append(_flipped("More questions that flipped", datasets, slice(_N_FLIPPED, _N_REPORTED)))
    command = details.get("view_command") if summary[2].rows else None
    purpose = "To read the questions that flipped"
    if part := to_blame(worst):
        purpose += f", run this and filter by {_part_name(part | {'wording': None})}"
    page = View(
        "SCORE: two models" + " (not official)" * (not details["official"]),
        " · ".join(filter(None, parts)),
        [grid for grid in summary if grid.rows],
        [
            _difference_chart({label: sides(*of) for label, of in (wholes | tasks).items()}),
            *(grid for grid in rest if grid.rows),
            provenance_grid(source),
        ],
        details["warnings"],
        command=Command(purpose, command) if command else None,
    )
    return with_gate(page, details.get("gate"))


def _differences(
    title: str, compared: Mapping[str, tuple[ComparedDataset, str | None]], caption: str = ""
) -> Grid:
    """Lay out accuracy and consistency, for each label's whole dataset or one task of it."""
    rows = [
        [f"{label}: {_NAMES[name].lower()}", *_compared_cells(part)]
        for label, (dataset, task) in compared.items()
        for name, part in _averages(dataset, task).items()
    ]
    return Grid(title, ["Score", *_DIFFERENCES], rows, caption)


def _averages(dataset: ComparedDataset, task: str | None) -> dict[Headline, ComparedPart]:
    first, second, difference = sides(dataset, task)
    return {
        name: {
            "task": task,
            "label": name,
            "wording": None,
            "first": first[name]["value"],
            "second": second[name]["value"],
            **difference[name],
            "ahead": ahead_in(dataset, task, name) or _by_interval(difference[name]),
        }
        for name in _NAMES
        if name in difference
    }


def _by_interval(gap: ScoreRecord) -> str:
    """Work out a verdict that release 0.1.0 did not store."""
    if gap["low"] is None or gap["high"] is None or gap["low"] <= 0 <= gap["high"]:
        return "tie"
    return "second" if gap["low"] > 0 else "first"


def _compared_cells(part: ComparedPart) -> list[str]:
    ahead = "unclear" if part["ahead"] == "tie" else part["ahead"]
    return [_percent(part["first"]), _percent(part["second"]), _interval(part, "+"), ahead]


def _parts(dataset: ComparedDataset) -> dict[str, dict[str, ComparedPart]]:
    """Name each variant and subject, by its kind."""
    found: dict[str, dict[str, ComparedPart]] = {}
    for part in (*dataset.get("variants", ()), *dataset.get("subjects", ())):
        found.setdefault(VARIANTS.get(part["task"] or "", "subject"), {})[_part_name(part)] = part
    return found


def _part_name(part: ComparedPart) -> str:
    task, label = part["task"], part["label"]
    return variant_name(task, label, part["wording"]) if task else f"subject {label}"


def _by_part(datasets: Mapping[str, ComparedDataset]) -> Iterator[Grid]:
    for title, dataset in datasets.items():
        for kind, parts in _parts(dataset).items():
            ordered = sorted(parts, key=lambda name: parts[name]["value"])
            rows = [[name, *_compared_cells(parts[name])] for name in ordered]
            yield Grid(f"{title} by {kind}", ["Accuracy", *_DIFFERENCES], rows)


def _largest_drops(datasets: Mapping[str, ComparedDataset]) -> Grid:
    """Show the task, the prompt, the slot and so on that fell most, in each dataset."""
    rows, worst = [], []
    for title, dataset in datasets.items():
        tasks = dataset["difference"]["tasks"]
        of_tasks = {
            f"{TASKS[task].lower()} {name}": part
            for task in (tasks if len(tasks) > 1 else ())
            for name, part in _averages(dataset, task).items()
        }
        for parts in filter(None, (of_tasks, *_parts(dataset).values())):
            name, part = min(parts.items(), key=lambda named: named[1]["value"])
            if part["value"] < -ROUNDING:
                rows.append([f"{title}: {name}", *_compared_cells(part)])
        if (variant := dataset.get("worst_variant")) and variant["task"]:
            named = variant_name(variant["task"], variant["label"])
            worst.append(named + f" of {title}" * (len(datasets) > 1))
    caption = "The largest drop of each kind. The largest of many is often luck."
    caption += f" The worst variant is {', and '.join(worst)}." * bool(worst)
    return Grid("Where the second fell most", ["Fell most", *_DIFFERENCES], rows, caption)


def _flipped(title: str, datasets: Mapping[str, ComparedDataset], shown: slice) -> Grid:
    found = [
        (name, one) for name, dataset in datasets.items() for one in dataset.get("flipped", ())
    ]
    found.sort(key=lambda named: named[1]["second"] - named[1]["first"])
    rows = [
        [
            f"{name}: " * (len(datasets) > 1) + one["id"],
            one["question"] or "",
            f"{one['first']} → {one['second']} of {one['replies']}",
            one["lost_under"],
        ]
        for name, one in found[shown]
    ]
    changes = [one["second"] - one["first"] for _, one in found]
    caption = (
        f"{count(len(found), 'question')} flipped: {sum(n < 0 for n in changes):,} for the worse, "
        f"{sum(n > 0 for n in changes):,} for the better and {changes.count(0):,} both ways alike."
    )
    header = ["Flipped", "Question", "Right replies", "Lost under"]
    return Grid(title, header, rows, caption, numeric=False)


def _shown_change(dataset: ComparedDataset) -> float:
    """Give the upper bound on the change of accuracy, in the part that is to blame or in all."""
    change = to_blame(dataset) or dataset["difference"]["accuracy"]
    return change["value"] if change["high"] is None else change["high"]


def _examples(dataset: ComparedDataset) -> Grid:
    rows = [
        [
            f"{one['id']}, {variant_name(one['task'], one['label'])}",
            *(str(one.get(name, _ABSENT)) for name in ("question", "key", "first", "second")),
        ]
        for one in dataset.get("examples", ())
        if "key" in one
    ]
    header = ["Went wrong", "Question", "Key", "First's reply", "Second's reply"]
    return Grid("Replies that went wrong", header, rows, numeric=False)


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
    summary = [Grid("Requests", ["", *columns], rows, caption)]
    if usage := details.get("usage"):
        summary.append(usage_grid(usage))
    return View(
        "Dry run: nothing was asked",
        f"{source.model} · {data_label(source.data)}",
        summary,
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
