"""What one cell's Result puts on the board, and what of it may be published."""

from collections.abc import Sequence

import numpy as np

from steelyard.circuits.cells import INTERPBENCH, OBJECTIVES, Cell, cell_of_result
from steelyard.circuits.comparing.paired import estimates
from steelyard.circuits.scoring import AREAS
from steelyard.core import hosting, redaction
from steelyard.core.board import Column, Measure, Metric
from steelyard.core.intervals import Estimate, item_keys, items_hash
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import Result
from steelyard.models.names import model_title, short_name
from steelyard.tasks.mib import task_title

METRICS = (
    Metric(
        "cpr",
        "CPR",
        "The area under the faithfulness curve, ranked by signed score. Higher is better.",
        squashed=True,
    ),
    Metric(
        "cmd",
        "CMD",
        "The area between the faithfulness curve and 1, ranked by magnitude. Lower is better.",
        digits=3,
        squashed=True,
    ),
    Metric("auroc", "AUROC", "How well InterpBench's known edges are found. Higher is better."),
)

_DIGITS = {metric.key: metric.digits for metric in METRICS} | {"rank_auroc": 2}
_DETAILS: dict[str, Shape] = {
    "cell": WORDS,
    "conditions": WORDS,
    "curves": {
        ANY: {"sizes": EXACT, "edges": EXACT, "faithfulness": ROUNDED}
        | {"low": ROUNDED, "high": ROUNDED}
    },
    "task": {"accuracy": SCORE, "chance": ROUNDED, "pairs": EXACT},
    "pairs": {"kept": EXACT, "total": EXACT},
    "whole": EXACT,
    "seen_pairs": EXACT,
    "n_edges": EXACT,
    "n_true_edges": EXACT,
    "rank_roc": {"tpr": ROUNDED, "fpr": ROUNDED},
    "roc": {"sizes": EXACT, "edges": EXACT} | dict.fromkeys(("tpr", "fpr", "precision"), ROUNDED),
}
_SETTINGS: dict[str, Shape] = dict.fromkeys(("level", "ablation", "metric", "selection"), WORDS)
_SETTINGS |= {"limit": EXACT}


def metrics_of(cell: Cell) -> Sequence[str]:
    return ("auroc",) if cell.model == INTERPBENCH else OBJECTIVES


def column(metric: str, cell: Cell) -> Column:
    task, model = task_title(cell.task), model_title(cell.model)
    return Column(
        metric=metric,
        key=str(cell),
        label=f"{task} - {model}",
        task=task,
        model=model,
        better="lower" if metric == "cmd" else "higher",
    )


def measures(result: Result) -> list[Measure]:
    cell, source = cell_of_result(result), result.provenance
    # Two models can share a tokenizer, and one can stand in for another.
    model = short_name(source.model or "") or redaction.public_name(source.model or "")
    items = source.data_hash and items_hash(source.data_hash, model.rpartition("/")[2])
    return [
        Measure(
            column=column(name, cell),
            score=result.scores[name],
            items=items,
            estimates=_by_pair(result, name) if items else [],
        )
        for name in metrics_of(cell)
        if name in result.scores
    ]


def conditions(result: Result) -> str:
    """A cell of a whole row has that row's, since InterpBench's is scored on no prompts."""
    if stated := result.details.get("conditions"):
        return str(stated)
    source, settings = result.provenance, result.provenance.settings
    limit = None if result.details.get("whole") else settings.get("limit")
    ablation = settings.get("ablation", "patching")
    metric = settings.get("metric", "logit-difference")
    return hosting.conditions(
        source.protocol,
        source.data,
        source.split,
        limit,
        None if ablation == "patching" else f"{ablation} ablation",
        None if metric == "logit-difference" else f"metric {metric}",
    )


def redact(result: Result) -> Result:
    named = result.details | {"cell": str(cell_of_result(result))}
    whole = result.model_copy(update={"details": named})
    return redaction.redact(whole, _DIGITS, _DETAILS, _SETTINGS, digits=2)


def _by_pair(result: Result, name: str) -> list[Estimate]:
    values = result.details.get("per_example", {})
    if name not in values:
        return []
    # A cell may have one ranking alone, which then stands in for both.
    table = np.column_stack([values["empty"], values["full"], *values[name], *values[name]])
    return [estimates(table, item_keys(result.details["pairs"]["keys"]))[AREAS.index(name)]]
