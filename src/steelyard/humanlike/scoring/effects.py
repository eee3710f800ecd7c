"""Whether a side responds to the manipulation, and to the items, as the other does."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from steelyard.core.intervals import Floats, bootstrap_means
from steelyard.core.result import Score
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.priming import MATCH_CODES, PO_TARGET
from steelyard.humanlike.scoring.pairing import Paired
from steelyard.humanlike.scoring.resampling import mean, sum_of_means
from steelyard.humanlike.scoring.similarity import shares

MAX_CONDITIONS = 12


class Rate(NamedTuple):
    """The share, among replies that are not `Other`, that effects and correlations are taken of."""

    name: str
    codes: list[str]
    """The code that counts in each cell."""
    follows_design: bool

    def of(self, counts: Floats, codes: Sequence[str]) -> Floats:
        """[cells]; NaN where every reply is `Other`."""
        return shares(counts[:, :-1])[np.arange(len(counts)), list(map(codes.index, self.codes))]


def rate_of(paired: Paired) -> Rate:
    first = Rate(f"code {paired.codes[0]}", [paired.codes[0]] * len(paired.cells), False)
    if (design := EXPERIMENTS.get(paired.name)) is None:
        return first._replace(follows_design=True)
    if paired.name == "E5" and paired.codes[:-1] == MATCH_CODES:
        codes = [PO_TARGET.get(condition) for condition in paired.conditions]
    else:
        trials = map(paired.trials.get, paired.cells)
        codes = [design.effect_code(t.stimulus) if t else design.effect.code for t in trials]
    known = [code for code in codes if code is not None]
    return Rate(design.effect.measure, known, True) if len(known) == len(codes) else first


def effect(paired: Paired, rate: Rate, seed: int) -> dict[str, Any] | None:
    """Each side's rate in each condition, and with two conditions the first less the second."""
    conditions: Sequence[str] = sorted(set(paired.conditions) - {""}, key=str.casefold)
    if not (2 <= len(conditions) <= MAX_CONDITIONS and rate.follows_design):
        return None
    published = None
    design = EXPERIMENTS.get(paired.name)
    if design and set(conditions) == set(design.conditions):
        conditions = design.conditions
        if design.effect.human:
            published = {"rates": list(design.effect.human), "source": design.effect.source}

    def side(counts: Floats) -> dict[str, Any]:
        groups = by_item(rate.of(counts, paired.codes), paired.items, paired.conditions, conditions)
        rates = [mean(np.array(list(one.values())), seed) if one else None for one in groups]
        change = difference(groups[0], groups[1], seed) if len(groups) == 2 else None
        return {"rates": list(map(dump, rates)), "difference": dump(change)}

    return {
        "conditions": list(conditions),
        "model": side(paired.model),
        "human": None if paired.human is None else side(paired.human),
        "published": published,
    }


def by_item(
    rates: Floats, items: Sequence[str], conditions: Sequence[str], wanted: Sequence[str]
) -> list[dict[str, float]]:
    """For each wanted condition, each item's mean rate over its cells."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rate, item, condition in zip(rates, items, conditions, strict=True):
        if np.isfinite(rate):
            found[condition][item].append(rate)
    return [{item: sum(r) / len(r) for item, r in found[name].items()} for name in wanted]


def difference(first: dict[str, float], second: dict[str, float], seed: int) -> Score | None:
    """Of the means over items. An item that is in both conditions is resampled as a pair."""
    if not (first and second):
        return None
    strata = []
    for items in (first.keys() & second, first.keys() - second, second.keys() - first):
        parts = [first.get(i, 0) / len(first) - second.get(i, 0) / len(second) for i in items]
        if parts:
            strata.append(np.sort(parts) * len(parts))
    score = sum_of_means(strata, seed)
    return score if min(len(first), len(second)) > 1 else Score(value=score.value)


def correlation(first: Floats, second: Floats, seed: int) -> Score | None:
    """Pearson's, over the cells where both sides have a rate; None if a side does not vary."""
    both = np.isfinite(first) & np.isfinite(second)
    x, y = first[both], second[both]
    if len(x) < 3 or min(np.ptp(x), np.ptp(y)) < 1e-9:
        return None
    x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    return bootstrap_means(np.stack([x, y, x * x, y * y, x * y], axis=1), _pearson, seed=seed)[0]


def dump(score: Score | None) -> dict[str, Any] | None:
    return score.model_dump() if score else None


def _pearson(means: Floats) -> Floats:
    x, y, xx, yy, xy = np.moveaxis(means, -1, 0)
    spread = (xx - x * x) * (yy - y * y)
    r = (xy - x * y) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))
    return np.clip(r, -1, 1)[..., None]
