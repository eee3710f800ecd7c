"""A circuit Result as tables and charts."""

from collections.abc import Mapping
from typing import Any

from steelyard.circuits.comparing.views import comparison_view
from steelyard.circuits.curves import curve_chart, percent
from steelyard.circuits.grid.views import run_view
from steelyard.circuits.pictures.views import drawing_view, ensemble_view, pictures, strongest_grids
from steelyard.circuits.scoring import SIZES, marked, seen_sentence
from steelyard.circuits.submissions.views import submission_view
from steelyard.circuits.truth.views import auroc_view
from steelyard.core.result import Result, Score, format_score, provenance_grid
from steelyard.core.view import Grid, View, data_label

_LABELS = {
    "faithfulness": "Faithfulness",
    "cpr": "CPR (higher is better)",
    "cmd": "CMD (lower is better)",
    "cpr_log": "CPR, log axis",
    "cmd_log": "CMD, log axis",
}
_RANKINGS = {"cpr": "By sign (CPR)", "cmd": "By magnitude (CMD)"}


def view(result: Result) -> View:
    """For the Result of a function here, a circuit's `discovery` or an ablation's `training`."""
    details, source = result.details, result.provenance
    if "methods" in details:
        return run_view(result)
    if "roc" in details:
        return auroc_view(result)
    if "ranked" in details:
        return drawing_view(result)
    if "members" in details:
        return ensemble_view(result)
    if "differences" in details:
        return comparison_view(result)
    if "submission" in details and "curves" not in details:
        return submission_view(result)
    parts = (
        source.model,
        source.task,
        data_label(source.data),
        source.split and f"{source.split} split",
        details.get("pairs") and "{kept:,} of {total:,} pairs used".format_map(details["pairs"]),
    )
    subtitle, warnings = " · ".join(filter(None, parts)), details["warnings"]
    if "losses" in details:
        losses = [_loss_grid(details["losses"])]
        return View("Optimal ablation", subtitle, losses, [provenance_grid(source)], warnings)

    task = [_task_grid(details["task"])] if "task" in details else []
    rest = [*(pictures(result) if "strongest_edges" in details else ()), provenance_grid(source)]
    if "curves" not in details and not result.scores:
        title = f"{source.settings['level'].capitalize()} scores by {source.settings['method']}"
        return View(title, subtitle, [*task, *strongest_grids(details)], rest, warnings)

    runs = {details.get("label", "Circuit"): result}
    charts = [curve_chart(ranking, runs) for ranking in details.get("curves", ())]
    sizes = _curve_grid(result) if charts else _size_grid(details)
    return View(
        "Circuit faithfulness",
        subtitle,
        [*task, _score_grid(result), sizes],
        [*charts, *rest],
        warnings,
    )


def _task_grid(task: Mapping[str, Any]) -> Grid:
    row = [
        "Correct answer ranked first",
        format_score(Score(**task["accuracy"]), 2),
        f"{task['chance']:.2f}",
        f"{task['pairs']:,}",
    ]
    return Grid("The model on the task", ["The whole model", "Share", "Guessing", "Pairs"], [row])


def _loss_grid(losses: list[dict[str, Any]]) -> Grid:
    rows = [[row["sublayer"], f"{row['mean']:.3f}", f"{row['optimal']:.3f}"] for row in losses]
    caption = "Next-token cross-entropy with that sublayer alone ablated."
    return Grid("Losses", ["Sublayer", "Mean ablation", "Optimal ablation"], rows, caption)


def _score_grid(result: Result) -> Grid:
    details, scores = result.details, result.scores
    digits = details.get("digits")  # those that a redacted Result keeps; CMD has one more
    rows = [
        [label, format_score(scores[name], 4 if digits is None else digits + (name == "cmd"))]
        for name, label in _LABELS.items()
        if name in scores
    ]
    notes = []
    if any(score.low is not None for score in scores.values()):
        notes.append("In brackets: 95% intervals over the pairs.")
    if n_seen := details.get("seen_pairs"):
        notes.append(seen_sentence(n_seen, details["pairs"]["kept"]))
    header = ["Score", marked(details.get("label", "Circuit"), details)]
    return Grid("Scores", header, rows, " ".join(notes))


def _size_grid(details: Mapping[str, Any]) -> Grid:
    """For one circuit that was run by its flags."""
    counts = [f"{round(details[key], 1):,}" for key in ("flagged_edges", "edges", "n_edges")]
    return Grid(
        "Size",
        ["", "Flagged", "After pruning", "In the model"],
        [["Edges", *counts]],
        "A faithfulness of 1 is the full model, and 0 is the empty circuit.",
    )


def _curve_grid(result: Result) -> Grid:
    curves = result.details["curves"]
    rows = [[percent(size)] for size in SIZES]
    for curve in curves.values():
        for i, row in enumerate(rows):
            point = Score(
                value=curve["faithfulness"][i], low=curve["low"][i], high=curve["high"][i]
            )
            row += [f"{round(curve['edges'][i], 1):,}", format_score(point, 2)]
    header = ["Size", *(name for ranking in curves for name in ("Edges", _RANKINGS[ranking]))]
    if "metric" not in result.details:
        return Grid("Faithfulness", header, rows, "1 is the full model and 0 the empty circuit.")
    full, empty = (result.details["metric"][end]["value"] for end in ("full", "empty"))
    settings = result.provenance.settings
    metric = settings["metric"].replace("-", " ").replace("kl", "KL")
    weighted = ", by the share of neurons that they carry" * (settings["level"] == "neuron")
    return Grid(
        "Faithfulness",
        header,
        rows,
        f"1 is the full model ({metric} {full:z.2f}) and 0 is the empty circuit ({empty:z.2f}, "
        f"under {settings['ablation']}). Edges are counted after pruning{weighted}.",
    )
