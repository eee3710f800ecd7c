"""The agreement of many pairs of benchmarks, each on the models that it shares."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steelyard.agreement.stats import intervals, subsets
from steelyard.agreement.stats.concordance import concordance, subset_variance
from steelyard.agreement.stats.correlation import Method, correlate
from steelyard.agreement.stats.ranks import Floats, Ints
from steelyard.agreement.stats.subsets import Strategy

MIN_SHARED = 5


@dataclass(frozen=True)
class Measure:
    method: Method = "kendall"
    strategy: Strategy = "random"
    k: int = 0
    """How many models enter one correlation; 0 for all that are shared."""
    min_shared: int = MIN_SHARED
    permute: bool = True
    seed: int = 0

    @property
    def needed(self) -> int:
        return max(self.k, self.min_shared)

    @property
    def ordered(self) -> bool:
        """Whether it matters which of the two is the reference."""
        return self.k > 0 and self.strategy != "random"


class Agreement(NamedTuple):
    """One entry a pair; NaN where there is none."""

    shared: Ints
    value: Floats
    low: Floats
    high: Floats
    p: Floats
    """Always of one test on all the shared models."""
    subset_sd: Floats
    """Over the subsets whose mean `value` is."""
    sampling_error: Floats
    """The standard error of `value` where subsets had to be drawn."""


def overlaps(scores: Floats) -> Ints:
    """[benchmarks, benchmarks] from scores [benchmarks, models]."""
    present = (~np.isnan(scores)).astype(np.float32)
    return (present @ present.T).astype(np.int64)


def batches(
    scores: Floats, pairs: Ints, least: int, *, best_first: bool
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """Pairs with equally many shared models: which they are, and both sides' [pairs, shared].

    `pairs` [pairs, 2] holds the rows in `scores` [benchmarks, models] of a benchmark and of its
    reference. With `best_first`, models that tie in the reference stay in their order.
    """
    shared = overlaps(scores)[pairs[:, 0], pairs[:, 1]]
    present = ~np.isnan(scores)
    size = max(1, subsets.CELLS // max(1, scores.shape[1]))
    for n in sorted(set(shared[shared >= least].tolist())):
        alike = np.flatnonzero(shared == n)
        for start in range(0, len(alike), size):
            which = alike[start : start + size]
            own, reference = pairs[which].T
            both = present[own] & present[reference]
            x, y = scores[own][both].reshape(-1, n), scores[reference][both].reshape(-1, n)
            if best_first:
                order = np.argsort(-y, axis=1, kind="stable")
                x, y = np.take_along_axis(x, order, 1), np.take_along_axis(y, order, 1)
            yield which, x, y


def agree(
    scores: Floats,
    pairs: Ints,
    measure: Measure,
    advance: Callable[[float], None] = lambda pairs: None,
) -> Agreement:
    """See `batches` for the arrays."""
    found = np.full((6, len(pairs)), np.nan)
    for which, x, y in batches(scores, pairs, measure.needed, best_first=measure.ordered):
        found[:, which] = _measure(x, y, measure)
        advance(len(which))
    found[:, np.isnan(found[0])] = np.nan
    return Agreement(overlaps(scores)[pairs[:, 0], pairs[:, 1]], *found)


def agree_both_ways(
    scores: Floats,
    pairs: Ints,
    measure: Measure,
    advance: Callable[[float], None] = lambda pairs: None,
) -> Agreement:
    """With neither as the reference: the mean of the two orders, where the order matters."""
    if not measure.ordered:
        return agree(scores, pairs, measure, advance)
    both = agree(scores, np.concatenate([pairs, pairs[:, ::-1]]), measure, lambda n: advance(n / 2))
    means = (subsets.spread(field.reshape(2, -1).T).mean for field in both[1:])
    return Agreement(both.shared[: len(pairs)], *means)


def _measure(x: Floats, y: Floats, measure: Measure) -> tuple[Floats, ...]:
    n, k, method = x.shape[1], measure.k, measure.method
    whole = correlate(x, y, method, permute=measure.permute)
    none = np.full(len(x), np.nan)
    if k in (0, n):
        return *whole, none, none
    if measure.strategy == "random" and method == "kendall":
        # Every pair of models is as likely as any other to be drawn, so k leaves the mean alone.
        return *whole, np.sqrt(subset_variance(concordance(x, y), k)), none
    if measure.strategy not in ("random", "adjacent"):
        start = subsets.window_start(measure.strategy, n, k)
        part = correlate(x[:, start : start + k], y[:, start : start + k], method, permute=False)
        return *part[:3], whole.p, none, none

    at_random = measure.strategy == "random"
    chosen = subsets.random_subsets(n, k, measure.seed) if at_random else subsets.windows(n, k)
    mean, sd, defined = subsets.spread(subsets.on_subsets(x, y, chosen, method))
    # The mean over all subsets varies no more than one over n / k that share no model.
    sets = np.maximum(1, n / k * defined / len(chosen))
    if method == "kendall":
        low, high = intervals.kendall(mean, k, sets=sets)
    else:
        low, high = intervals.fisher(mean, k, sets=sets, ranked=method == "spearman")
    drawn = at_random and len(chosen) < math.comb(n, k)
    return mean, low, high, whole.p, sd, sd / np.sqrt(np.maximum(defined, 1)) if drawn else none
