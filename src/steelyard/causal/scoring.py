"""Turns each pair's score at each site into the leaderboard's figures, with intervals.

A site's score is the unweighted mean over the counterfactual sets, and a layer's that of its best
position. `selected` is the score of a site that was chosen on other pairs. MIB's own figures are
`best`, the best layer's on the scored pairs, and `average`, the mean over layers.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat, ValidationError

from steelyard.causal.cells import MODEL_CLASSES
from steelyard.causal.results import Coefficients
from steelyard.causal.tasks.task import Setting
from steelyard.core.errors import SteelyardError, explain, quote
from steelyard.core.files import StrPath, as_path, read_json
from steelyard.core.intervals import (
    Estimate,
    Floats,
    bootstrap_means,
    difference,
    item_keys,
    proportion,
)
from steelyard.core.result import Score, ScoreRecord

Ints = NDArray[np.int64]


def aggregate(sites: Floats, layers: Sequence[Hashable], metric: str) -> tuple[Floats, Floats]:
    """Compute `best` and `average` from `sites` [..., sites], given the layer of each site."""
    better = np.min if metric == "mse" else np.max
    by_layer = np.stack(
        [better(sites[..., [at == layer for at in layers]], -1) for layer in dict.fromkeys(layers)]
    )
    return better(by_layer, 0), by_layer.mean(0)


def best_index(sites: Floats, metric: str) -> int:
    """Find the site with the highest accuracy or the lowest error."""
    return int(_best_indices(sites, metric))


def _best_indices(sites: Floats, metric: str) -> Ints:
    """Choose along the last axis. Rounding gives a tie to the first, however it was summed."""
    return np.argmax((-sites if metric == "mse" else sites).round(12), -1)


@dataclass(frozen=True)
class ScoredPairs:
    """Records the row and the set of each scored pair, by which scores are averaged."""

    rows: Ints
    sets: Ints

    def set_means(self, scores: Floats) -> Floats:
        """Average [pairs, sites] into [sets that have a pair, sites]."""
        return np.stack([scores[self.sets == index].mean(0) for index in np.unique(self.sets)])

    def means(self, scores: Floats) -> Floats:
        """Average [pairs, sites] into [sites], with the same weight for every set."""
        return self.set_means(scores).mean(0)

    @cached_property
    def clusters(self) -> Ints:
        """Renumber each pair's row from 0."""
        return np.unique(self.rows, return_inverse=True)[1]

    def halves(self, seed: int) -> Ints:
        """Split the rows in two at random, and give each pair's half as 0 or 1."""
        n_rows = int(self.clusters.max()) + 1
        return (np.random.default_rng(seed).permutation(n_rows) % 2)[self.clusters]

    def cross_selected(self, scores: Floats, metric: str, seed: int) -> Ints:
        """Choose for each pair the best site on the half of the rows that it is not in."""
        second = self.halves(seed) == 1
        on_first, on_second = (
            best_index(ScoredPairs(self.rows[half], self.sets[half]).means(scores[half]), metric)
            for half in (~second, second)
        )
        return np.where(second, on_first, on_second)

    def estimate(self, scores: Floats, metric: str, task: str = "") -> Estimate:
        """Estimate the mean of `scores` [pairs] for a paired test, with each row as one item."""
        _, sets, sizes = np.unique(self.sets, return_inverse=True, return_counts=True)
        shares = 1 / sizes[sets]  # the score is a mean over the sets
        weights = np.bincount(self.clusters, shares).astype(float)
        return Estimate.of_mean(
            np.bincount(self.clusters, shares * scores) / weights,
            item_keys((task, row) for row in np.unique(self.rows).tolist()),
            weights,
            is_rate=metric != "mse",
        )

    def sums(self, scores: Floats) -> Floats:
        """Sum [pairs, columns] into [rows, sets, columns + 1]. The last column counts the pairs."""
        table = np.zeros((self.clusters.max() + 1, self.sets.max() + 1, scores.shape[1] + 1))
        np.add.at(table, (self.clusters, self.sets), np.hstack([scores, np.ones((len(scores), 1))]))
        return table


def packed(scores: Floats, metric: str) -> str | list[float]:
    """Write one site's scores [pairs] for a Result. As a list, accuracies would take megabytes."""
    values: list[float] = scores.tolist()
    return values if metric == "mse" else "".join("01"[value > 0] for value in values)


def estimates(
    details: Mapping[str, Any], estimate: Callable[[Sequence[float]], Estimate]
) -> dict[str, Estimate]:
    """Apply `estimate` to the pairs' parts in each held-out one of a run's overall scores."""
    pairs, selection = dict(details.get("items", {})), details.get("selection") or {}
    # Release 0.1.0 lists only the best site's pairs, which serve if that site was also selected.
    if "best" in pairs and selection.get("sites") == [details.get("best")]:
        pairs.setdefault("selected", pairs["best"])
    # Where training saw the scored pairs, `selected` alone is cross-validated.
    names = ["selected"] if details.get("unseen") else ["selected", "average", "best"]
    found = {name: estimate(pairs[name]) for name in names if name in pairs}
    if "selected" in found and selection.get("on") == "other half":
        sites = details.get("unseen") or details["sites"]
        found["selected"] = _cross_selected(found["selected"], sites, details["metric"])
    return found


def _cross_selected(estimate: Estimate, sites: Sequence[ScoreRecord], metric: str) -> Estimate:
    """Allow for the choice of a site, if another's interval overlaps the best one's."""
    ends = np.array([[site["low"], site["high"]] for site in sites], float)
    low, high = ends[best_index(np.array([site["value"] for site in sites]), metric)]
    if np.count_nonzero(~((ends[:, 1] < low) | (ends[:, 0] > high))) < 2:
        return estimate
    # Each half's luck also picks the other's site, which at worst doubles the variance.
    return estimate.model_copy(update={"residuals": estimate.residuals * 2**0.5})


def deciding(name: str, found: Mapping[str, Estimate]) -> list[Estimate]:
    """List the estimates that must all show a lead in the score `name`.

    The best of many sites is lucky on the pairs that chose it, so `selected` must bear it out.
    """
    own = found[name]
    return [own, found.get("selected", own)] if name == "best" else [own]


class ScoreSummary(NamedTuple):
    """Holds the overall scores by name, and each site's score."""

    scores: dict[str, Score]
    sites: list[Score]


def summarise(
    scored: ScoredPairs, scores: Floats, layers: Sequence[Hashable], metric: str, *, seed: int = 0
) -> ScoreSummary:
    """Compute `best`, `average` and each site's score from `scores` [pairs, sites].

    Whole rows are resampled, since a row's pairs share their base, and the best position and layer
    are chosen again in each resample.
    """

    def statistics(sums: Floats) -> Floats:
        sites = _mean_of_sets(sums)
        return np.concatenate([np.stack(aggregate(sites, layers, metric), -1), sites], -1)

    best, average, *sites = _with_intervals(scored.sums(scores), statistics, metric, seed)
    return ScoreSummary({"best": best, "average": average}, sites)


def selected_score(scored: ScoredPairs, scores: Floats, metric: str, *, seed: int) -> Score:
    """Compute `selected`, by scoring each half of the rows at the other half's best site.

    `scores` is [pairs, sites]; a site that is already chosen is given alone. The sites are chosen
    again in each resample, since the luck of the choice moves both halves.
    """
    whole = scored.sums(scores)
    in_second = np.bincount(scored.clusters, scored.halves(seed))[:, None, None] > 0
    table = np.stack([whole * ~in_second, whole * in_second], 1)  # [rows, halves, sets, columns]

    def statistics(sums: Floats) -> Floats:
        best = _best_indices(_mean_of_sets(sums), metric)
        crossed = np.take_along_axis(sums[..., :-1], best[..., ::-1, None, None], -1)
        return _mean_of_sets(np.concatenate([crossed, sums[..., -1:]], -1).sum(-3))

    return _with_intervals(table, statistics, metric, seed)[0]


class MethodFigures(NamedTuple):
    """Holds the figures of a method, or of one of its baselines."""

    scores: dict[str, Score]
    sites: list[Score]
    unseen: list[Score] | None
    """Each site's cross-validated score, if training saw the scored pairs."""
    pairs: dict[str, Floats]
    """Each pair's part in each of the `scores`."""
    estimates: dict[str, Estimate]

    @classmethod
    def of(
        cls,
        scored: ScoredPairs,
        scores: Floats,
        candidates: Floats | None,
        unseen: Floats | None = None,
        *,
        layers: Sequence[Hashable],
        metric: str,
        seed: int,
    ) -> Self:
        """Summarise `scores` [pairs, sites]. `selected` comes from a column of `candidates`."""
        overall, sites = summarise(scored, scores, layers, metric, seed=seed)
        crossed = None
        if unseen is not None:
            crossed = summarise(scored, unseen, layers, metric, seed=seed).sites
        means, pairs = scored.means(scores), {}
        if candidates is not None:
            is_best = len(sites) == 1 and unseen is None  # there is nothing to choose
            selected = (
                overall["best"]
                if is_best
                else selected_score(scored, candidates, metric, seed=seed)
            )
            overall = {"selected": selected} | overall
            is_open = candidates.shape[1] > 1
            chosen = scored.cross_selected(candidates, metric, seed) if is_open else 0
            pairs["selected"] = candidates[np.arange(len(candidates)), chosen]
        by_layer = ([i for i, at in enumerate(layers) if at == layer] for layer in set(layers))
        winners = [indices[best_index(means[indices], metric)] for indices in by_layer]
        pairs["best"] = scores[:, best_index(means, metric)]
        pairs["average"] = scores[:, winners].mean(1)
        found = {name: scored.estimate(values, metric) for name, values in pairs.items()}
        if candidates is not None and candidates.shape[1] > 1:
            records = [site.record() for site in crossed or sites]
            found["selected"] = _cross_selected(found["selected"], records, metric)
        return cls(overall, sites, crossed, pairs, found)

    def beside(self, baselines: Mapping[str, Self]) -> dict[str, Score]:
        """Name every score. A difference from a baseline gets the interval of `compare`."""
        found = {}
        for key, score in self.scores.items():
            found[key] = score
            for name, other in baselines.items():
                found[f"{name}/{key}"] = other.scores[key]
                if key != "average":
                    gap = difference(other.estimates[key], self.estimates[key])
                    found[f"{key}_minus_{name}"] = gap
        return found


def _mean_of_sets(sums: Floats) -> Floats:
    """Turn sums and counts [..., sets, columns + 1] into means [..., columns].

    A resample may miss a small set altogether, and is then the mean of the others.
    """
    present = sums[..., -1:] > 0
    by_set = sums[..., :-1] / np.where(present, sums[..., -1:], 1)
    return by_set.sum(-2) / np.maximum(present.sum(-2), 1)


def _with_intervals(
    table: Floats, statistics: Callable[[Floats], Floats], metric: str, seed: int
) -> list[Score]:
    """Compute statistics of the mean of `table` [rows, ...], resampling its rows for intervals."""

    def of_flat(means: Floats) -> Floats:
        return statistics(means.reshape(*means.shape[:-1], *table.shape[1:]))

    scores = bootstrap_means(table.reshape(len(table), -1), of_flat, seed=seed)
    has_rates = metric == "iia" and len(table) > 1
    return [_widened(score, len(table)) if has_rates else score for score in scores]


def _widened(rate: Score, n_rows: int) -> Score:
    """Use Wilson's interval where every pair agrees, since resampling would show no doubt."""
    unanimous = min(rate.value, 1 - rate.value) < 1e-12
    return proportion(round(rate.value) * n_rows, n_rows) if unanimous else rate


COEFFICIENTS_FILE = "ioi_linear_params.json"
_SHORT_KEYS = dict(zip(MODEL_CLASSES.values(), ("gpt2", "qwen", "gemma", "llama"), strict=True))


class LinearModel(BaseModel, frozen=True):
    """Predicts IOI's logit difference from a token signal and a position signal, each +1 or -1."""

    bias: FiniteFloat
    token_coeff: FiniteFloat
    position_coeff: FiniteFloat
    score: FiniteFloat | None = None
    """R² on the pairs that it was fitted to."""

    def __call__(self, label: Setting) -> float:
        token, position = label["token_signal"], label["position_signal"]
        return self.bias + self.token_coeff * token + self.position_coeff * position

    def record(self) -> Coefficients:
        """Give the coefficients as a Result stores them."""
        return cast(Coefficients, self.model_dump())

    @classmethod
    def fit(cls, labels: Sequence[Setting], observed: Sequence[float]) -> Self:
        """Fit the coefficients to observed logit differences by least squares."""
        design = np.array([[1, run["token_signal"], run["position_signal"]] for run in labels])
        values = np.asarray(observed, dtype=np.float64)
        weights, _, rank, _ = np.linalg.lstsq(design, values)
        if rank < 3:
            raise SteelyardError(
                "IOI's linear model cannot be fitted, because these counterfactual sets do not "
                "vary the token and the position separately. Add a set, or give --coefficients."
            )
        spread = values.var()
        score = 1 - np.mean((values - design @ weights) ** 2) / spread if spread else None
        return cls(bias=weights[0], token_coeff=weights[1], position_coeff=weights[2], score=score)

    @classmethod
    def load(cls, path: StrPath, model_class: str) -> Self:
        """Read the entry of MIB's file for a transformers class, such as `GPT2LMHeadModel`."""
        file = as_path(path)
        record = read_json(file, limit_mb=1)
        entries = record if isinstance(record, dict) else {}
        keys = list(filter(None, (model_class, _SHORT_KEYS.get(model_class), "default")))
        by_key = {key.casefold(): entry for key, entry in entries.items()}
        entry = next((by_key[key.casefold()] for key in keys if key.casefold() in by_key), None)
        if entry is None:
            raise SteelyardError(
                f"{file} has no IOI coefficients for this model. They go under one of "
                f"{', '.join(keys)}; found {quote(', '.join(entries), 200)}."
            )
        try:
            return cls.model_validate(entry)
        except ValidationError as error:
            raise SteelyardError(f"{file}, {explain(error)}.") from error
