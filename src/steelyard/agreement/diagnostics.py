"""What lies behind a correlation: the models that disagree, and the make-up of a suite."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steelyard.agreement.inputs import Inputs
from steelyard.agreement.stats import suites
from steelyard.agreement.stats.pairs import MIN_SHARED
from steelyard.agreement.stats.ranks import Floats, midranks

OUTLIERS = 5


def compare_ranks(inputs: Inputs, place: int, reference: Floats, *, every: bool) -> dict[str, Any]:
    """The shared models whose two ranks differ most and, with `every`, all of them. 1 is best."""
    models = np.flatnonzero(~np.isnan(inputs.scores[place] + reference))
    own, theirs = midranks(-np.stack([inputs.scores[place, models], reference[models]]))
    gaps = np.abs(own - theirs)
    names, written = inputs.table.models, inputs.table.scores[:, place]
    record: dict[str, Any] = {
        "disagreements": [
            {
                "model": names[models[i]],
                "score": float(written[models[i]]),
                "rank": float(own[i]),
                "aggregate_rank": float(theirs[i]),
            }
            for i in np.argsort(-gaps, kind="stable")[:OUTLIERS]
            if gaps[i] > 0
        ]
    }
    if every:
        record["ranks"] = {
            "models": [names[model] for model in models.tolist()],
            "own": own.tolist(),
            "aggregate": theirs.tolist(),
        }
    return record


def account_for_models(
    inputs: Inputs, references: Floats, tested: Sequence[int]
) -> dict[str, list[str]]:
    """Each of the user's models, under the one word that says what became of it."""
    scored = ~np.isnan(inputs.scores)
    shared = scored & ~np.isnan(references) & inputs.yours[:, None]  # [benchmarks, models]
    used, in_aggregate = shared[list(tested)].sum(axis=0), shared.sum(axis=0)
    unmatched = inputs.joined.unmatched
    found: dict[str, list[str]] = {"used": [], "untested": [], "outside": [], "unknown": []}
    for model in np.flatnonzero(scored[inputs.yours].any(axis=0)).tolist():
        name = inputs.table.models[model]
        if in_aggregate[model]:
            found["used" if used[model] else "untested"].append(name)
        else:
            found["unknown" if name in unmatched else "outside"].append(name)
    return found


def diversity(inputs: Inputs, places: Sequence[int]) -> dict[str, Any] | None:
    """On the models that all these benchmarks score."""
    scores = inputs.scores[list(places)]
    complete = scores[:, ~np.isnan(scores).any(0)]
    if len(places) < 2 or complete.shape[1] < MIN_SHARED:
        return None
    complete = complete[np.ptp(complete, axis=1) > 0]
    score = suites.diversity(complete) if len(complete) > 1 else None
    sizes = {"benchmarks": len(complete), "models": complete.shape[1]}
    return None if score is None else {**score.model_dump(), **sizes}


def separability(inputs: Inputs) -> dict[str, dict[str, Any]]:
    """For each benchmark that gives standard errors."""
    errors, found = inputs.table.errors, {}
    for place, name in enumerate(inputs.table.benchmarks if errors is not None else ()):
        assert errors is not None
        given = ~np.isnan(inputs.scores[place] + errors[:, place])
        if given.sum() >= MIN_SHARED:
            score = suites.separability(inputs.scores[place, given], errors[given, place])
            found[name] = {**score.model_dump(), "models": int(given.sum())}
    return found
