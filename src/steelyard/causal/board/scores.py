"""What one cell's Result puts on the board, and what of it may be published."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steelyard.causal.offered import OfferedCell
from steelyard.causal.tasks.registry import TASKS, load_task
from steelyard.core.board import Column, Measure, Metric
from steelyard.core.hosting import offers, redaction
from steelyard.core.hosting.draws import items_hash, paired_draws
from steelyard.core.hosting.redaction import EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.intervals import Floats
from steelyard.core.result import Result
from steelyard.models.names import model_title
from steelyard.tasks.titles import task_title

_DIGITS = 3
_APART = "IOI's columns are errors, where lower is better, and stay out of the average."

METRICS = (
    Metric(
        "average",
        "Averaged over layers",
        f"Interchange intervention accuracy, for cells that cover every layer. {_APART}",
        digits=_DIGITS,
    ),
    Metric(
        "best",
        "Best layer",
        f"Interchange intervention accuracy at the best layer and position. {_APART}",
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
    return [
        Measure(
            column=column(view.key, cell, details["metric"]),
            score=result.scores[view.key],
            items=items,
            draws=_draws(pairs, view.key, cell.task) if pairs and items else None,
        )
        for view in METRICS
        if view.key == "best" or details["covers_every_layer"]
    ]


def conditions(result: Result) -> str:
    source = result.provenance
    settings = source.settings
    return offers.conditions(
        source.protocol,
        source.data,
        source.split,
        settings.get("limit"),
        None if settings.get("filter", True) else "unfiltered",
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
        "sets": {name: dict.fromkeys(("total", "kept", "used"), EXACT) for name in sets},
        "selection": {"on": WORDS, "sites": EXACT},
        "linear_model": dict.fromkeys(("bias", "token_coeff", "position_coeff", "score"), ROUNDED),
    }


def _draws(pairs: Mapping[str, Any], view: str, task: str) -> list[float] | None:
    """Whole rows are resampled. The sites stay those that won on all of them."""
    numbers, rows = np.unique(pairs["row"], return_inverse=True)
    sets, keys = np.array(pairs["set"]), [items_hash(task, row) for row in numbers.tolist()]
    table = np.zeros((rows.max() + 1, sets.max() + 1, 2))  # [rows, sets, sum and count]
    np.add.at(table, (rows, sets), np.column_stack([pairs[view], np.ones(len(rows))]))
    return paired_draws(table.reshape(len(table), -1), _mean_of_sets, keys)


def _mean_of_sets(means: Floats) -> Floats:
    """A resample may miss a small set altogether, and is then the mean of the others."""
    return np.nanmean(means[:, ::2] / means[:, 1::2], axis=1)
