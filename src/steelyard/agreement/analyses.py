"""What a report shows beyond the ranking: all against all, and the paper's three analyses."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.agreement.inputs import Inputs
from steelyard.agreement.pairwise import tabulate
from steelyard.agreement.records import nulls
from steelyard.agreement.stats import analyses
from steelyard.agreement.stats.ranks import Floats, Ints

MAPPED = 80
"""More benchmarks than this cannot be read on a heat map."""
SINGLED_OUT = 6
POOLED = 16
POOLED_MODELS = 200


def analyse(
    inputs: Inputs, ranked: list[int], references: Floats, members: Collection[int]
) -> dict[str, Any]:
    present = ~np.isnan(inputs.scores)
    first = _by_priority(inputs, ranked, (present & ~np.isnan(references)).sum(1), members)
    mapped = [place for place in ranked if place in first[:MAPPED]]
    names, seed = inputs.table.benchmarks, inputs.settings.seed

    pooled = sorted(first[:POOLED])
    counts = present[pooled].sum(0)
    models = np.sort(np.argsort(-counts, kind="stable")[: min(POOLED_MODELS, (counts > 0).sum())])
    scores, aggregates = (array[pooled][:, models] for array in (inputs.scores, references))
    granularity = analyses.granularity(scores)
    ablation = analyses.ablation(scores, aggregates, seed)
    tops = {
        names[place]: analyses.top_models(inputs.scores[place], references[place], seed)
        for place in first[:SINGLED_OUT]
    }
    return {
        "matrix": tabulate(inputs, mapped, replace(inputs.settings.measure, k=0)),
        "top": {name: nulls(top._asdict()) for name, top in tops.items() if top.sizes},
        "pooled": {"benchmarks": [names[place] for place in pooled], "models": len(models)},
        "granularity": granularity and nulls(granularity._asdict()),
        "ablation": ablation and ablation._asdict(),
    }


def _by_priority(
    inputs: Inputs, places: list[int], shared: Ints, members: Collection[int]
) -> list[int]:
    """The user's, the members, and then each source's largest, so that no sub-scores crowd in."""
    seen: Counter[str] = Counter()
    turn = {}
    for place in sorted(places, key=lambda place: (-shared[place], place)):
        source = inputs.table.columns[place].source
        turn[place] = seen[source]
        seen[source] += 1
    return sorted(turn, key=lambda i: (not inputs.yours[i], i not in members, turn[i]))
