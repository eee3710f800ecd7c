"""From each pair's score at each site to the leaderboard's figures, with intervals.

A site's score is the unweighted mean over the counterfactual sets, and a layer's that of its best
position. `selected` is the score of a site that was chosen on other pairs. MIB's own figures are
`best`, the best layer's on the scored pairs, and `average`, the mean over layers.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steelyard.core.intervals import Floats, bootstrap_means, proportion
from steelyard.core.result import Score

Ints = NDArray[np.int64]


def aggregate(sites: Floats, layers: Sequence[Hashable], metric: str) -> tuple[Floats, Floats]:
    """`best` and `average` of `sites` [..., sites], given the layer of each."""
    better = np.min if metric == "mse" else np.max
    by_layer = np.stack(
        [
            better(sites[..., [own == layer for own in layers]], -1)
            for layer in dict.fromkeys(layers)
        ]
    )
    return better(by_layer, 0), by_layer.mean(0)


def best_index(sites: Floats, metric: str) -> int:
    return int(np.argmin(sites) if metric == "mse" else np.argmax(sites))


@dataclass(frozen=True)
class Items:
    """The scored pairs: each one's row and the index of its set."""

    rows: Ints
    sets: Ints

    def set_means(self, scores: Floats) -> Floats:
        """From [pairs, sites] to [sets that have a pair, sites]."""
        return np.stack([scores[self.sets == own].mean(0) for own in np.unique(self.sets)])

    def means(self, scores: Floats) -> Floats:
        return self.set_means(scores).mean(0)

    @cached_property
    def clusters(self) -> Ints:
        """Each pair's row, renumbered from 0."""
        return np.unique(self.rows, return_inverse=True)[1]

    def cross_selected(self, scores: Floats, metric: str, seed: int) -> Ints:
        """For each pair, the best site on the half of the rows that it is not in."""
        n_rows = int(self.clusters.max()) + 1
        second = (np.random.default_rng(seed).permutation(n_rows) % 2 == 1)[self.clusters]
        on_first, on_second = (
            best_index(Items(self.rows[half], self.sets[half]).means(scores[half]), metric)
            for half in (~second, second)
        )
        return np.where(second, on_first, on_second)


class Summary(NamedTuple):
    scores: dict[str, Score]
    sites: list[Score]


def summarise(
    items: Items,
    scores: Floats,
    layers: Sequence[Hashable],
    metric: str,
    *,
    selected: Mapping[str, Floats] | None = None,
    baselines: Mapping[str, Floats] | None = None,
    seed: int = 0,
) -> Summary:
    """`scores` and each baseline are [pairs, sites].

    `selected` has each pair's score at a site that was chosen without it: under "" the method's,
    and under its name each baseline's. Whole rows are resampled, since a row's pairs share their
    base, and for `best` the position and the layer are chosen again in each resample.
    """
    baselines, selected = baselines or {}, selected or {}
    n_sites, n_sets = scores.shape[1], int(items.sets.max()) + 1
    columns = np.column_stack(
        [scores, *baselines.values(), *selected.values(), np.ones(len(scores))]
    )
    table = np.zeros((items.clusters.max() + 1, n_sets, columns.shape[1]))
    np.add.at(table, (items.clusters, items.sets), columns)

    def named(means: Floats) -> tuple[dict[str, Floats], Floats]:
        sums = means.reshape(*means.shape[:-1], n_sets, -1)
        # A resample may miss a small set altogether, and is then the mean of the others.
        present = sums[..., -1:] > 0
        by_set = sums[..., :-1] / np.where(present, sums[..., -1:], 1)
        sites = by_set.sum(-2) / present.sum(-2)
        chosen = {name: sites[..., i] for i, name in enumerate(selected, -len(selected))}
        best, average = aggregate(sites[..., :n_sites], layers, metric)
        found = ({"selected": chosen[""]} if chosen else {}) | {"best": best, "average": average}
        for number, name in enumerate(baselines, 1):
            if chosen:
                found[f"{name}/selected"] = chosen[name]
                found[f"selected_minus_{name}"] = chosen[""] - chosen[name]
            theirs = aggregate(sites[..., number * n_sites :][..., :n_sites], layers, metric)
            found |= {f"{name}/best": theirs[0], f"{name}/average": theirs[1]}
            found[f"best_minus_{name}"] = best - theirs[0]
        return found, sites[..., :n_sites]

    def statistic(means: Floats) -> Floats:
        found, sites = named(means)
        return np.concatenate([np.stack(list(found.values()), -1), sites], -1)

    values = table.reshape(len(table), -1)
    names = list(named(values.mean(0))[0])
    found = bootstrap_means(values, statistic, seed=seed)
    if metric == "iia" and len(table) > 1:
        is_rate = ["_minus_" not in name for name in names] + [True] * n_sites
        found = [
            _widened(s, len(table)) if rate else s for s, rate in zip(found, is_rate, strict=True)
        ]
    return Summary(dict(zip(names, found, strict=False)), found[len(names) :])


def _widened(rate: Score, n_rows: int) -> Score:
    """Resampling finds no doubt where every pair agrees, so Wilson's interval stands in."""
    unanimous = min(rate.value, 1 - rate.value) < 1e-12
    return proportion(round(rate.value) * n_rows, n_rows) if unanimous else rate
