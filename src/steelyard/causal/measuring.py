"""Running a study's interventions on its test pairs, and setting out the scores for a Result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steelyard.causal.featurizers.featurizer import Intervention
from steelyard.causal.scoring import Items, best_index, selected_scores, summarise
from steelyard.causal.study import Split, Study
from steelyard.core.intervals import Floats
from steelyard.core.result import Score

Run = tuple[Intervention, ...]
"""What is patched at once."""


def measure(
    study: Study,
    runs: Sequence[Run],
    baselines: Mapping[str, Sequence[Run]],
    unseen: Sequence[Sequence[float]] = (),
) -> tuple[dict[str, Score], dict[str, Any]]:
    """A Result's scores and details. Each baseline has a run for each of `runs`.

    If the runs were trained on the scored pairs, `unseen` [runs, pairs] has their cross-validated
    scores, from which `selected` is then taken.
    """
    metric, items, seed = study.task.metric, _items(study.test), study.experiment.seed
    every = [*runs, *(run for others in baselines.values() for run in others)]
    scores, *others = np.hsplit(_scores(study, study.test, every), 1 + len(baselines))
    theirs = dict(zip(baselines, others, strict=True))
    layers = [run[0].site.layer if run[0].site.head is None else None for run in runs]
    fair = np.transpose(unseen) if unseen else scores
    candidates, selection = _select(study, every, items, [fair, *others])
    summary = summarise(items, scores, layers, metric, baselines=theirs, seed=seed)
    leading, by_pair = {}, {}
    if len(runs) == 1 and not unseen:  # with nothing to choose, the two are one score
        names = [name for name in summary.scores if "best" in name]
        leading = {name.replace("best", "selected"): summary.scores[name] for name in names}
        by_pair = {"selected": scores[:, 0].tolist()}
    elif candidates:
        first, *rest = candidates
        rivals = dict(zip(baselines, rest, strict=True))
        leading = selected_scores(items, first, metric, baselines=rivals, seed=seed)
        chosen = items.cross_selected(first, metric, seed) if first.shape[1] > 1 else 0
        by_pair = {"selected": first[np.arange(len(first)), chosen].tolist()}

    def figures(table: Floats, overall: Sequence[Score]) -> list[dict[str, Any]]:
        by_set = items.set_means(table).T.tolist()
        return [
            score.model_dump() | {"sets": dict(zip(study.test.pairs.totals, sets, strict=True))}
            for score, sets in zip(overall, by_set, strict=True)
        ]

    each, means = figures(scores, summary.sites), items.means(scores)
    crossed = unseen and figures(fair, summarise(items, fair, layers, metric, seed=seed).sites)
    baseline_means = {name: items.means(own) for name, own in theirs.items()}
    sites = [
        {
            "sites": [str(own.site) for own in run],
            "layer": layers[index],
            "position": run[0].site.position,
            **each[index],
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
    return leading | summary.scores, {
        "variable": study.variable,
        "metric": metric,
        "model_class": study.model_class,
        "sets": study.test.counts(),
        "rows_outside_the_task": study.test.pairs.outside,
        "sites": sites,
        "best": best,
        "selection": selection,
        "unseen": crossed or None,
        "covers_every_layer": layers[0] is None or len(winners) == study.model.decoder.n_layers,
        "linear_model": study.linear_model and study.linear_model.model_dump(),
        "items": {
            "row": items.rows.tolist(),
            "set": items.sets.tolist(),
            **by_pair,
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
    study: Study, runs: Sequence[Run], items: Items, tables: Sequence[Floats]
) -> tuple[list[Floats], dict[str, Any] | None]:
    """The columns that `selected` may come from, and how the method's site is chosen.

    The method and each baseline have a table [pairs, sites], and choose for themselves.
    """
    metric, n_sites = study.task.metric, tables[0].shape[1]
    if n_sites == 1:
        return list(tables), {"on": None, "sites": [0]}
    if study.validation is None:
        if not items.clusters.any():  # a single row has no other half
            return [], None
        chosen = items.cross_selected(tables[0], metric, study.experiment.seed)
        return list(tables), {"on": "other half", "sites": np.unique(chosen).tolist()}
    means = _items(study.validation).means(_scores(study, study.validation, runs))
    sites = [best_index(part, metric) for part in np.split(means, len(tables))]
    record = {"on": "validation", "sites": sites[:1], "sets": study.validation.counts()}
    columns = [table[:, [site]] for table, site in zip(tables, sites, strict=True)]
    return columns, record | {"scores": means[:n_sites].tolist()}
