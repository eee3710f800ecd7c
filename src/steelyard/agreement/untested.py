"""Why a benchmark has no correlation, and what would give it one."""

from typing import Any

import numpy as np

from steelyard.agreement.data import ScoreInputs
from steelyard.agreement.stats.aggregates import ENOUGH, pick_models
from steelyard.agreement.stats.correlation import Floats
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import quote

_RECENT = ("livebench", "epoch")


def explain(inputs: ScoreInputs, place: int, reference: Floats, *, advise: bool) -> dict[str, Any]:
    own, needed = inputs.scores[place], inputs.settings.measure.needed
    scored, held = ~np.isnan(own), ~np.isnan(reference)
    both = scored & held
    n, add = int(both.sum()), []
    if scored.sum() > 1 and np.ptp(own[scored]) == 0:
        reason = f"is constant: all its {scored.sum()} models have the same score"
    elif not held.any():
        reason = "has no other benchmark to be tested against"
    elif n < needed:
        reason = f"shares {n} model{'s' * (n != 1)} with the aggregate, and {needed} are needed"
        if advise and inputs.yours[place] and not _are_mostly_unknown(inputs):
            add = to_add(inputs, place, reference, max(needed, ENOUGH) - n)
    elif np.ptp(own[both]) == 0:
        reason = f"is constant on the {n} models that it shares with the aggregate"
    elif np.ptp(reference[both]) == 0:
        reason = f"shares {n} models with the aggregate, which is constant on them"
    else:
        reason = "or the aggregate is constant on the models that this strategy takes"
    return {**inputs.describe(place), "shared": n, "reason": reason, "add": add}


def message(row: dict[str, Any]) -> str:
    text = f"{quote(row['name'])} {row['reason']}."
    if row["add"]:
        return f"{text} Add scores for {listing(row['add'], ENOUGH)}."
    return text


def _are_mostly_unknown(inputs: ScoreInputs) -> bool:
    """Then the catalog is of another time or kind, and running its models is poor advice."""
    yours = (~np.isnan(inputs.scores[inputs.yours])).any(axis=0).sum()
    return bool(2 * len(inputs.joined.unmatched) > yours)


def catalog_hint(inputs: ScoreInputs, models: dict[str, list[str]]) -> str:
    """What became of the user's `models`, where too few of them are in the aggregate."""
    text = ""
    if outside := models["outside"]:
        text += f" Known, but scored by too few of the aggregate's members: {listing(outside)}."
    if unknown := models["unknown"]:
        text += f" Unknown to the catalog {inputs.catalog.name}: {listing(unknown, 12)}."
    if _are_mostly_unknown(inputs) and inputs.catalog.name not in _RECENT:
        text += f" Newer models are in the catalogs {' and '.join(_RECENT)}: see --catalog."
    return text


def spelling_hint(unmatched: dict[str, list[str]]) -> str:
    near = [f"{quote(name)} may be {quote(known[0])}" for name, known in unmatched.items() if known]
    return f" Among the unmatched names, {'; '.join(near[:3])}: see --aliases." if near else ""


def to_add(inputs: ScoreInputs, place: int, reference: Floats, count: int) -> list[str]:
    present = ~np.isnan(inputs.scores)
    everyone = np.ones_like(present[place])
    picks = pick_models(np.delete(present, place, 0), reference, present[place], everyone, count)
    return [inputs.table.models[pick] for pick in picks]
