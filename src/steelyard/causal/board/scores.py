"""What one cell's Result puts on the board, and what of it may be published."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steelyard.causal.cells import OfferedCell
from steelyard.causal.tasks.registry import TASKS, load_task
from steelyard.core import hosting, redaction
from steelyard.core.board import Column, Measure, Metric
from steelyard.core.intervals import Estimate, item_keys, items_hash
from steelyard.core.redaction import EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import Result, Score
from steelyard.models.names import model_title
from steelyard.tasks.mib import task_title

_DIGITS = 3
_APART = "IOI's columns are errors, where lower is better, and stay out of the average."

METRICS = (
    Metric(
        "selected",
        "Selected site",
        "Interchange intervention accuracy at a layer and position that were chosen on other "
        f"rows. {_APART}",
        digits=_DIGITS,
    ),
    Metric(
        "average",
        "Averaged over layers",
        f"Interchange intervention accuracy, for cells that cover every layer. {_APART}",
        digits=_DIGITS,
    ),
    Metric(
        "best",
        "Best layer",
        "Interchange intervention accuracy at the best layer and position. They are chosen on "
        f"the scored rows, which flatters a method with many sites. {_APART}",
        digits=_DIGITS,
    ),
)

_BASELINES = ("control", "full_vector")
_SETTINGS: dict[str, Shape] = {"variable": WORDS, "limit": EXACT, "filter": EXACT, "balance": EXACT}


def column(view: str, cell: OfferedCell, metric: str) -> Column:
    task, model, is_error = task_title(cell.task), model_title(cell.label), metric == "mse"
    return Column(
        metric=view,
        key=str(cell),
        label=f"{task} - {model} - {cell.variable.replace('_', ' ')}" + " (MSE)" * is_error,
        task=task,
        model=model,
        better="lower" if is_error else "higher",
        role="apart" if is_error else "averaged",
    )


def measures(result: Result) -> list[Measure]:
    details, source = result.details, result.provenance
    cell = OfferedCell(str(source.task), details["variable"], str(source.model))
    pairs = details.get("items", {})
    # Which pairs are scored depends on the model, through the filter.
    kept = pairs.get("row"), pairs.get("set")
    items = source.data_hash and items_hash(source.data_hash, cell.label, kept)
    # Where training saw the scored pairs, `selected` alone is cross-validated.
    held_out = not details.get("unseen")
    is_ranked = {
        "selected": True,
        "best": held_out,
        "average": held_out and details["covers_every_layer"],
    }
    return [
        Measure(
            column=column(view.key, cell, details["metric"]),
            score=result.scores[view.key],
            items=items,
            estimates=_by_row(details, view.key, cell.task, result.scores[view.key])
            if items
            else [],
        )
        for view in METRICS
        if view.key in result.scores and is_ranked[view.key]
    ]


def conditions(result: Result) -> str:
    source = result.provenance
    settings = source.settings
    return hosting.conditions(
        source.protocol,
        source.data,
        source.split,
        settings.get("limit"),
        None if settings.get("filter", True) else "unfiltered",
        "not held out" if result.details.get("trained_on") else None,
    )


def redact(result: Result) -> Result:
    task = result.provenance.task or ""
    # Another task's sets are named by the columns of its rows.
    sets = load_task(task).sets if task in TASKS else ()
    scores = dict.fromkeys(result.scores, _DIGITS)
    return redaction.redact(result, scores, _details(sets), _SETTINGS, _DIGITS)


def _details(sets: Sequence[str]) -> dict[str, Shape]:
    site: dict[str, Shape] = {
        **SCORE,
        **dict.fromkeys(_BASELINES, ROUNDED),
        **dict.fromkeys(("layer", "features", "parameters"), EXACT),
        "sites": WORDS,
        "position": WORDS,
        "sets": dict.fromkeys(sets, ROUNDED),
    }
    return {
        **dict.fromkeys(("method", "variable", "metric"), WORDS),
        **dict.fromkeys(
            ("best", "covers_every_layer", "rows_outside_the_task", "published"), EXACT
        ),
        "sites": site,
        "trained_on": ROUNDED,
        "sets": {name: dict.fromkeys(("total", "kept", "used"), EXACT) for name in sets},
        "selection": {"on": WORDS, "sites": EXACT},
        "linear_model": dict.fromkeys(("bias", "token_coeff", "position_coeff", "score"), ROUNDED),
    }


def _by_row(details: Mapping[str, Any], view: str, task: str, score: Score) -> list[Estimate]:
    """A row's pairs count as one item. The sites stay those that were chosen."""
    pairs = details.get("items", {})
    if view == "selected" and view not in pairs and _selects_the_best(details):
        view = "best"
    if view not in pairs:
        return []
    numbers, rows = np.unique(pairs["row"], return_inverse=True)
    _, sets, sizes = np.unique(pairs["set"], return_inverse=True, return_counts=True)
    shares = 1 / sizes[sets]  # the score is a mean over the sets
    weights = np.bincount(rows, shares).astype(float)
    estimate = Estimate.of_mean(
        np.bincount(rows, shares * np.array(pairs[view])) / weights,
        item_keys((task, row) for row in numbers.tolist()),
        weights,
        is_rate=details["metric"] != "mse",
    )
    return [estimate.model_copy(update={"value": score.value})]


def _selects_the_best(details: Mapping[str, Any]) -> bool:
    """Then a Result that lists only the best site's pairs has the selected one's too."""
    return bool((details.get("selection") or {}).get("sites") == [details.get("best")])
