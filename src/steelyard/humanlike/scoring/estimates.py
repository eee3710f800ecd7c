"""A Result's two similarities cell by cell, as `compare` and the board pair them.

The similarity with `Other` mixes two things: how often a model answers in the asked form, and how
like people's its answers are. So a model is called more humanlike only if it leads without `Other`
as well.
"""

from collections.abc import Container, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from steelyard.core.intervals import Estimate, Floats, item_keys, weighted_sum
from steelyard.core.result import Result
from steelyard.humanlike.scoring import baselines
from steelyard.humanlike.scoring.similarity import shares, similarity

OVERALL = "overall"
ANSWERED, WHEN_ANSWERED, COIN_FLIP = "Answered", "When answered", "Coin flip"

Record = Mapping[str, Any]


def answer_rate(records: Sequence[Record]) -> float | None:
    """The share of replies that are not `Other`, as a mean over experiments.

    A next word that is no pronoun may yet lead to one, so that measure has no such rate.
    """
    rates = [one["other_rate"]["model"] for one in records if one["measure"] != "next-word"]
    return 1 - fmean(rates) if rates else None


def beside(result: Result, name: str) -> dict[str, float]:
    """What is shown with an experiment's similarity, or the overall one, by its label."""
    if not (records := result.details.get("experiments")):
        return {}
    record = result.details[OVERALL] if name == OVERALL else records[name]
    figures = {
        ANSWERED: answer_rate(list(records.values()) if name == OVERALL else [record]),
        WHEN_ANSWERED: (record["similarity"]["drop"] or {}).get("value"),
        COIN_FLIP: record["baselines"].get("coin_flip"),
    }
    return {label: value for label, value in figures.items() if value is not None}


def estimates(result: Result, only: Container[str] | None = None) -> dict[str, dict[str, Estimate]]:
    """By experiment and `overall`, then by treatment of `Other` with the Result's own first.

    Args:
        only: the ids of the cells to use, if not all.
    """
    settings, unfinished = result.provenance.settings, result.details.get("unfinished", {})
    treatments = ("keep", "drop") if settings["other"] == "keep" else ("drop", "keep")
    found: dict[str, dict[str, Estimate]] = {}
    counts: dict[str, dict[str, int]] = {}
    for name, record in result.details["experiments"].items():
        cells = [cell for cell in record.get("cells", ()) if only is None or cell["id"] in only]
        if cells and cells[0]["human"]:
            lost = np.array([unfinished.get(cell["id"], 0.0) for cell in cells])
            found[name], counts[name] = {}, {}
            for other in treatments:
                found[name][other], counts[name][other] = _of_cells(
                    cells, lost, record["measure"], other
                )
    if not found:
        return {}
    overall = {
        other: _overall(
            [one[other] for one in found.values()],
            np.array([one[other] for one in counts.values()]),
            by_cells=settings["overall"] == "cells",
        )
        for other in treatments
    }
    return {OVERALL: overall, **found}


def _of_cells(
    cells: Sequence[Record], lost: Floats, measure: str, other: str
) -> tuple[Estimate, int]:
    """The mean similarity, and how many cells have one. `lost` [cells] is the unfinished share."""
    human, model = (np.array([cell[side] for cell in cells], float) for side in ("human", "model"))
    keep_other = other == "keep" and measure != "next-word"
    scores = similarity(human, model, keep_other=keep_other)
    scored, keys = np.isfinite(scores), item_keys(cell["id"] for cell in cells)
    if scored.any():
        estimate = Estimate.of_mean(scores, keys, scored.astype(float))
    else:
        estimate = Estimate.of_mean(np.zeros(len(cells)), keys)
    # Every model must have the same size, whichever cells it answered.
    estimate = estimate.model_copy(update={"size": len(cells), "freedom": len(cells) - 1})

    least, most = _extremes(human, model, lost, keep_other)
    least, most = np.fmin(least, scores), np.fmax(most, scores)
    # A cell that the model never answered could have had any similarity.
    least, most = np.where(scored, least, 0), np.where(scored, most, 1)
    asked = np.isfinite(similarity(human, human, keep_other=keep_other))
    if not asked.any():
        return estimate, 0
    is_sampled = measure == "sampled" and scored.any()
    cost = _cost_of_sampling(human[scored], model[scored], keep_other) if is_sampled else 0
    return estimate.within(least[asked].mean() + cost, most[asked].mean() + cost), int(scored.sum())


def _extremes(
    human: Floats, model: Floats, lost: Floats, keep_other: bool
) -> tuple[Floats, Floats]:
    """Each cell's similarity had its unfinished replies been least and most like people's."""
    settled = shares(model)
    # Those that were cut off are among the Other, and those that failed were never counted.
    settled[:, -1] = (settled[:, -1] - lost).clip(0)
    settled = np.nan_to_num(shares(settled)) * (1 - lost[:, None])  # [cells, codes]
    wanted = shares(human * (keep_other | (np.arange(human.shape[1]) < human.shape[1] - 1)))
    total = 1 if keep_other else 1 - settled[:, -1:]
    lacking = np.nan_to_num(shares((wanted * total - settled).clip(0)))
    most = similarity(human, settled + lost[:, None] * lacking, keep_other=keep_other)
    # Distance grows toward the corners, where they all have one code. [codes, cells, codes]
    corners = settled + lost[:, None] * np.eye(human.shape[1])[:, None]
    return np.fmin.reduce(similarity(human, corners, keep_other=keep_other)), most


def _cost_of_sampling(human: Floats, model: Floats, keep_other: bool) -> float:
    """What a model with people's own distribution would lose by giving only this many replies.

    Without it, a model that answers seldom would look less humanlike for that alone.
    """
    counted = keep_other | (np.arange(human.shape[1]) < human.shape[1] - 1)  # [codes]
    people, given = human * counted, np.ceil((model * counted).sum(axis=1))
    return 1 - (baselines.redrawn(people, people, None, given, keep_other=keep_other, seed=0) or 1)


def _overall(parts: Sequence[Estimate], scored: Floats, *, by_cells: bool) -> Estimate:
    """`scored` [experiments] counts the cells that have a similarity."""
    sizes = np.array([part.size if by_cells else 1 for part in parts])
    mean = weighted_sum(parts, (sizes / sizes.sum()).tolist())
    if not scored.any():
        return mean
    value = np.average([part.value for part in parts], weights=scored if by_cells else scored > 0)
    least, most = mean.value - mean.could_fall, mean.value + mean.could_rise
    return mean.model_copy(update={"value": float(value)}).within(least, most)
