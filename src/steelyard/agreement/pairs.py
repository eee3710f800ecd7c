"""Correlate pairs of benchmarks on the models that they share, or on subsets of those."""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from steelyard.agreement.correlation import (
    Floats,
    Ints,
    coefficient,
    concordance,
    correlate,
    fisher_interval,
    kendall_interval,
    subset_variance,
)
from steelyard.agreement.options import CorrelationName, CorrelationOptions, Strategy

DRAWS = 5000
"""If there are more subsets than this, this many are drawn at random."""
CELLS = 2**16
"""How many scores are worked on at once."""


class SubsetMoments(NamedTuple):
    """A correlation's mean and deviation [batch] over the subsets in which it is defined."""

    mean: Floats
    sd: Floats
    defined: Ints


def window_start(strategy: Strategy, n: int, k: int) -> int:
    """Find where the top, middle or bottom k start, among n models sorted best first."""
    return {"top": 0, "middle": n // 2 - k // 2, "bottom": n - k}[strategy]


def windows(n: int, k: int) -> Ints:
    """List every run of k neighbours among n models, as [subsets, k]."""
    return np.arange(n - k + 1)[:, None] + np.arange(k)


def random_subsets(n: int, k: int, seed: int, draws: int = DRAWS) -> Ints:
    """List every subset of k models if there are at most `draws`, or else draw that many."""
    if math.comb(n, k) <= draws:
        return np.array(list(combinations(range(n), k)))
    generator = np.random.default_rng([seed, n, k])
    # Floyd's sampling, for all draws at once.
    picked = np.empty((k, draws), dtype=np.int64)
    for step, last in enumerate(range(n - k, n)):
        pick = generator.integers(last + 1, size=draws)
        picked[step] = np.where((picked[:step] == pick).any(0), last, pick)
    return picked.T


def on_subsets(x: Floats, y: Floats, subsets: Ints, method: CorrelationName) -> Floats:
    """Correlate scores [batch, models] on each subset, to give [batch, subsets]."""
    size = max(1, CELLS // (len(x) * subsets.shape[1]))
    parts = (subsets[start : start + size] for start in range(0, len(subsets), size))
    return np.concatenate([coefficient(x[:, part], y[:, part], method) for part in parts], axis=1)


def spread(values: Floats) -> SubsetMoments:
    """Summarise correlations [batch, subsets], leaving out those that are undefined."""
    defined = (~np.isnan(values)).sum(1)
    with np.errstate(invalid="ignore"):
        mean = np.nansum(values, axis=1) / defined
        sd = np.sqrt(np.nansum((values - mean[:, None]) ** 2, axis=1) / defined)
    return SubsetMoments(mean, sd, defined)


class PairCorrelations(NamedTuple):
    """What was measured on pairs of benchmarks. Each array is [pairs], with NaN for no value."""

    shared: Ints
    value: Floats
    low: Floats
    high: Floats
    at_least: Floats
    at_most: Floats
    p: Floats
    """From one test: on the top, middle or bottom k, or else on all the shared models."""
    subset_sd: Floats
    """The standard deviation over subsets, where `value` is their mean."""
    sampling_error: Floats
    """The standard error of `value` where subsets had to be drawn."""


def overlaps(scores: Floats) -> Ints:
    """Count the models that every two benchmarks share, from scores [benchmarks, models]."""
    present = (~np.isnan(scores)).astype(np.float32)
    return (present @ present.T).astype(np.int64)


def batches(
    scores: Floats, pairs: Ints, least: int, *, best_first: bool
) -> Iterator[tuple[Ints, Floats, Floats]]:
    """Yield pairs with equally many shared models: their indices and both sides' [pairs, shared].

    `pairs` [pairs, 2] holds the rows in `scores` [benchmarks, models] of a benchmark and of its
    reference. With `best_first`, models are sorted by the reference, and ties keep their order.
    """
    shared = overlaps(scores)[pairs[:, 0], pairs[:, 1]]
    present = ~np.isnan(scores)
    size = max(1, CELLS // max(1, scores.shape[1]))
    for n in sorted(set(shared[shared >= least].tolist())):
        alike = np.flatnonzero(shared == n)
        for start in range(0, len(alike), size):
            which = alike[start : start + size]
            tested, reference = pairs[which].T
            both = present[tested] & present[reference]
            x, y = scores[tested][both].reshape(-1, n), scores[reference][both].reshape(-1, n)
            if best_first:
                order = np.argsort(-y, axis=1, kind="stable")
                x, y = np.take_along_axis(x, order, 1), np.take_along_axis(y, order, 1)
            yield which, x, y


def agree(
    scores: Floats,
    pairs: Ints,
    options: CorrelationOptions,
    advance: Callable[[float], None] = lambda pairs: None,
) -> PairCorrelations:
    """Correlate each benchmark with its reference. `batches` describes the arrays."""
    found = np.full((len(PairCorrelations._fields) - 1, len(pairs)), np.nan)
    for which, x, y in batches(scores, pairs, options.models_needed, best_first=options.is_ordered):
        found[:, which] = _correlate_batch(x, y, options)
        advance(len(which))
    found[:, np.isnan(found[0])] = np.nan
    return PairCorrelations(overlaps(scores)[pairs[:, 0], pairs[:, 1]], *found)


def agree_in_turn(
    scores: Floats,
    references: Floats,
    options: CorrelationOptions,
    advance: Callable[[float], None] = lambda pairs: None,
) -> PairCorrelations:
    """Correlate each row of `scores` [benchmarks, models] with the same row of `references`."""
    pairs = np.arange(2 * len(scores)).reshape(2, -1).T
    return agree(np.vstack([scores, references]), pairs, options, advance)


def agree_both_ways(
    scores: Floats,
    pairs: Ints,
    options: CorrelationOptions,
    advance: Callable[[float], None] = lambda pairs: None,
) -> PairCorrelations:
    """Correlate pairs that have no reference, averaging both orders where the order matters."""
    if not options.is_ordered:
        return agree(scores, pairs, options, advance)
    both = agree(scores, np.concatenate([pairs, pairs[:, ::-1]]), options, lambda n: advance(n / 2))
    means = (spread(field.reshape(2, -1).T).mean for field in both[1:])
    found = PairCorrelations(both.shared[: len(pairs)], *means)
    if not options.is_window:
        return found
    # A mean of two p-values tests nothing.
    p = agree(scores, pairs, options.replace(k=0, min_shared=options.models_needed)).p
    return found._replace(p=np.where(np.isnan(found.value), np.nan, p))


def _correlate_batch(x: Floats, y: Floats, options: CorrelationOptions) -> tuple[Floats, ...]:
    n, k, method = x.shape[1], options.subset_size, options.correlation
    whole = correlate(x, y, method, permute=not options.upstream)
    none = np.full(len(x), np.nan)
    if k in (0, n):
        return *whole, none, none
    if options.strategy == "random" and method == "kendall":
        # Every pair of models is as likely as any other to be drawn, so k leaves the mean alone.
        return *whole, np.sqrt(subset_variance(concordance(x, y), k)), none
    if options.is_window:
        start = window_start(options.strategy, n, k)
        part = correlate(x[:, start : start + k], y[:, start : start + k], method)
        return *part[:-1], whole.p if options.upstream else part.p, none, none

    at_random = options.strategy == "random"
    chosen = random_subsets(n, k, options.seed) if at_random else windows(n, k)
    mean, sd, defined = spread(on_subsets(x, y, chosen, method))
    # The mean over all subsets varies no more than one over n / k that share no model.
    sets = np.maximum(1, n / k * defined / len(chosen))
    if method == "kendall":
        ends = kendall_interval(mean, k, sets=sets)
    else:
        ends = fisher_interval(mean, k, sets=sets, ranked=method == "spearman")
    drawn = at_random and len(chosen) < math.comb(n, k)
    return mean, *ends, whole.p, sd, sd / np.sqrt(np.maximum(defined, 1)) if drawn else none
