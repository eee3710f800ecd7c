"""From each pair's score at each site to the leaderboard's figures, with intervals.

A site's score is the unweighted mean over the counterfactual sets, and a layer's that of its best
position. `selected` is the score of a site that was chosen on other pairs. MIB's own figures are
`best`, the best layer's on the scored pairs, and `average`, the mean over layers.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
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
    return int(_best_indices(sites, metric))


def _best_indices(sites: Floats, metric: str) -> Ints:
    """Along the last axis. A tie goes to the first, in whatever order its means were summed."""
    return np.argmax((-sites if metric == "mse" else sites).round(12), -1)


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

    def halves(self, seed: int) -> Ints:
        """For each pair, 0 or 1: the half of the rows that it is in."""
        n_rows = int(self.clusters.max()) + 1
        return (np.random.default_rng(seed).permutation(n_rows) % 2)[self.clusters]

    def cross_selected(self, scores: Floats, metric: str, seed: int) -> Ints:
        """For each pair, the best site on the half of the rows that it is not in."""
        second = self.halves(seed) == 1
        on_first, on_second = (
            best_index(Items(self.rows[half], self.sets[half]).means(scores[half]), metric)
            for half in (~second, second)
        )
        return np.where(second, on_first, on_second)

    def sums(self, scores: Floats) -> Floats:
        """From [pairs, columns] to [rows, sets, columns and then the number of pairs]."""
        table = np.zeros((self.clusters.max() + 1, self.sets.max() + 1, scores.shape[1] + 1))
        np.add.at(table, (self.clusters, self.sets), np.hstack([scores, np.ones((len(scores), 1))]))
        return table


class Summary(NamedTuple):
    scores: dict[str, Score]
    sites: list[Score]


def summarise(
    items: Items,
    scores: Floats,
    layers: Sequence[Hashable],
    metric: str,
    *,
    baselines: Mapping[str, Floats] | None = None,
    seed: int = 0,
) -> Summary:
    """`best`, `average` and each site's score. `scores` and each baseline are [pairs, sites].

    Whole rows are resampled, since a row's pairs share their base, and the best position and layer
    are chosen again in each resample.
    """
    baselines, n_sites = baselines or {}, scores.shape[1]

    def statistics(sums: Floats) -> dict[str, Floats]:
        sites, *others = np.split(_mean_of_sets(sums), 1 + len(baselines), -1)
        best, average = aggregate(sites, layers, metric)
        found = {"best": best, "average": average}
        for name, other in zip(baselines, others, strict=True):
            theirs = aggregate(other, layers, metric)
            found |= {f"{name}/best": theirs[0], f"{name}/average": theirs[1]}
            found[f"best_minus_{name}"] = best - theirs[0]
        return found | {str(site): sites[..., site] for site in range(n_sites)}

    table = items.sums(np.hstack([scores, *baselines.values()]))
    found = _with_intervals(table, statistics, metric, seed)
    return Summary(found, [found.pop(str(site)) for site in range(n_sites)])


def selected_scores(
    items: Items, scores: Floats, metric: str, *, baselines: Mapping[str, Floats], seed: int
) -> dict[str, Score]:
    """`selected`, where each half of the rows is scored at the other half's best site.

    `scores` and each baseline are [pairs, sites]; a site that is already chosen is given alone.
    The sites are chosen again in each resample, since the luck of the choice moves both halves.
    """
    columns, halves = np.hstack([scores, *baselines.values()]), items.halves(seed)
    whole = items.sums(columns)
    in_second = np.bincount(items.clusters, halves)[:, None, None] > 0
    table = np.stack([whole * ~in_second, whole * in_second], 1)  # [rows, halves, sets, columns]

    def statistics(sums: Floats) -> dict[str, Floats]:
        values = []
        for part in np.split(sums[..., :-1], 1 + len(baselines), -1):
            counts = sums[..., -1:]
            best = _best_indices(_mean_of_sets(np.concatenate([part, counts], -1)), metric)
            crossed = np.take_along_axis(part, best[..., ::-1, None, None], -1)
            values.append(_mean_of_sets(np.concatenate([crossed, counts], -1).sum(-3))[..., 0])
        found = {"selected": values[0]}
        for name, theirs in zip(baselines, values[1:], strict=True):
            found |= {f"{name}/selected": theirs, f"selected_minus_{name}": values[0] - theirs}
        return found

    return _with_intervals(table, statistics, metric, seed)


def _mean_of_sets(sums: Floats) -> Floats:
    """From [..., sets, columns and then the number of pairs] to [..., columns].

    A resample may miss a small set altogether, and is then the mean of the others.
    """
    present = sums[..., -1:] > 0
    by_set = sums[..., :-1] / np.where(present, sums[..., -1:], 1)
    return by_set.sum(-2) / np.maximum(present.sum(-2), 1)


def _with_intervals(
    table: Floats, statistics: Callable[[Floats], dict[str, Floats]], metric: str, seed: int
) -> dict[str, Score]:
    """The statistics of the mean of `table` [rows, ...], with its rows resampled."""

    def stacked(means: Floats) -> Floats:
        sums = means.reshape(*means.shape[:-1], *table.shape[1:])
        return np.stack(list(statistics(sums).values()), -1)

    scores = bootstrap_means(table.reshape(len(table), -1), stacked, seed=seed)
    has_rates = metric == "iia" and len(table) > 1
    return {
        name: _widened(score, len(table)) if has_rates and "_minus_" not in name else score
        for name, score in zip(statistics(table.mean(0)), scores, strict=True)
    }


def _widened(rate: Score, n_rows: int) -> Score:
    """Resampling finds no doubt where every pair agrees, so Wilson's interval stands in."""
    unanimous = min(rate.value, 1 - rate.value) < 1e-12
    return proportion(round(rate.value) * n_rows, n_rows) if unanimous else rate
