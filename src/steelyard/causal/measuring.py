"""Running a study's interventions on its test pairs, and setting out the scores for a Result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steelyard.causal.featurizers.featurizer import Intervention
from steelyard.causal.scoring import Ints, Items, best_index, summarise
from steelyard.causal.study import Split, Study
from steelyard.core.intervals import Floats
from steelyard.core.result import Score

Run = tuple[Intervention, ...]
"""What is patched at once."""


def measure(
    study: Study, runs: Sequence[Run], baselines: Mapping[str, Sequence[Run]]
) -> tuple[dict[str, Score], dict[str, Any]]:
    """A Result's scores and details. Each baseline has a run for each of `runs`."""
    metric, items = study.task.metric, _items(study.test)
    every = [*runs, *(run for own in baselines.values() for run in own)]
    scores, *others = np.hsplit(_scores(study, study.test, every), 1 + len(baselines))
    theirs = dict(zip(baselines, others, strict=True))
    layers = [run[0].site.layer if run[0].site.head is None else None for run in runs]
    selected, selection = _select(study, runs, items, scores)
    summary = summarise(
        items,
        scores,
        layers,
        metric,
        selected=selected,
        baselines=theirs,
        seed=study.experiment.seed,
    )

    by_set, means = items.set_means(scores), items.means(scores)
    baseline_means = {name: items.means(own) for name, own in theirs.items()}
    sites = [
        {
            "sites": [str(own.site) for own in run],
            "layer": layers[index],
            "position": run[0].site.position,
            **summary.sites[index].model_dump(),
            "sets": dict(zip(study.test.pairs.totals, by_set[:, index].tolist(), strict=True)),
            "features": sum(own.n_swapped(study.probe(own.site)) for own in run),
            "parameters": sum(own.n_parameters for own in run),
            **{name: float(own[index]) for name, own in baseline_means.items()},
        }
        for index, run in enumerate(runs)
    ]
    winners = [
        own[best_index(means[own], metric)]
        for own in ([i for i, at in enumerate(layers) if at == layer] for layer in set(layers))
    ]
    best = best_index(means, metric)
    return summary.scores, {
        "variable": study.variable,
        "metric": metric,
        "model_class": study.model_class,
        "sets": study.test.counts(),
        "rows_outside_the_task": study.test.pairs.outside,
        "sites": sites,
        "best": best,
        "selection": selection,
        "covers_every_layer": layers[0] is None or len(winners) == study.model.decoder.n_layers,
        "linear_model": study.linear_model and study.linear_model.model_dump(),
        "items": {
            "row": items.rows.tolist(),
            "set": items.sets.tolist(),
            "best": scores[:, best].tolist(),
            "average": scores[:, winners].mean(1).tolist(),
        },
    }


def _scores(study: Study, split: Split, runs: Sequence[Run]) -> Floats:
    branches = [{own.site: own for own in run} for run in runs]
    return study.objective.scores(f"Scoring {split.pairs.origin}", split.examples, branches)


def _items(split: Split) -> Items:
    names, pairs = list(split.pairs.totals), [example.pair for example in split.examples]
    return Items(np.array([p.row for p in pairs]), np.array([names.index(p.set) for p in pairs]))


def _select(
    study: Study, runs: Sequence[Run], items: Items, scores: Floats
) -> tuple[Ints | None, dict[str, Any] | None]:
    """For each test pair a site that was chosen without it, and how they were chosen."""
    metric = study.task.metric
    if len(runs) == 1:
        return np.zeros(len(scores), dtype=np.int64), {"on": None, "sites": [0]}
    if study.validation is None:
        chosen = items.cross_selected(scores, metric, study.experiment.seed)
        if chosen is None:
            return None, None
        return chosen, {"on": "other half", "sites": np.unique(chosen).tolist()}
    means = _items(study.validation).means(_scores(study, study.validation, runs))
    site = best_index(means, metric)
    record = {"on": "validation", "sites": [site], "sets": study.validation.counts()}
    return np.full(len(scores), site), record | {"scores": means.tolist()}
