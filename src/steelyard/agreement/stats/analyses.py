"""The paper's analyses of what a correlation depends on. Scores are [benchmarks, models]."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from steelyard.agreement.stats import subsets
from steelyard.agreement.stats.concordance import concordance, subset_variance
from steelyard.agreement.stats.correlation import Method, coefficient
from steelyard.agreement.stats.pairs import Measure, agree, batches, overlaps
from steelyard.agreement.stats.ranks import Floats, Ints

TOP = (5, 10, 15, 20)
GRANULARITIES = (5, 6, 7, 8, 9, 10, 12, 15, 20)
_ABLATION_SIZES = range(5, 16)
_ABLATION_SHARED = 10
_ABLATION_REFERENCES = 5
_DRAWS = 100
_SIMULATIONS = 400


class TopModels(NamedTuple):
    sizes: list[int]
    tau: list[float]
    expected: list[float]
    """For normal scores that agree as well on all the models, and no worse at the top."""
    expected_low: list[float]
    expected_high: list[float]


class Granularity(NamedTuple):
    sizes: list[int]
    pairs: int
    random: float
    adjacent: list[float]
    random_sd: list[float]


class Ablation(NamedTuple):
    """The spread of one benchmark's correlations, averaged over the benchmarks."""

    targets: int
    baseline: float
    aggregate_reference: float
    one_metric: float
    random_models: float
    all_three: float


def top_models(own: Floats, reference: Floats, seed: int) -> TopModels:
    """Tau among the reference's best models, beside what picking the best does to it by itself."""
    both = ~np.isnan(own + reference)
    order = np.argsort(-reference[both], kind="stable")
    x, y = own[both][order], reference[both][order]
    sizes = [k for k in TOP if k < len(x)]
    rho = np.sin(np.pi / 2 * coefficient(x, y, "kendall"))
    generator = np.random.default_rng(seed)
    best = _best_normals(generator, len(x), min(len(x), TOP[-1]))
    noisy = rho * best + np.sqrt(1 - rho**2) * generator.normal(size=best.shape)
    simulated = [coefficient(noisy[:, :k], best[:, :k], "kendall") for k in sizes]
    return TopModels(
        sizes,
        [float(coefficient(x[:k], y[:k], "kendall")) for k in sizes],
        [float(taus.mean()) for taus in simulated],
        [float(np.quantile(taus, 0.025)) for taus in simulated],
        [float(np.quantile(taus, 0.975)) for taus in simulated],
    )


def _best_normals(generator: np.random.Generator, n: int, k: int) -> Floats:
    """[simulations, k]: the highest of n normal scores, from the gaps between sorted uniforms."""
    gaps = generator.exponential(size=(_SIMULATIONS, k)).cumsum(1)
    total = gaps[:, -1:] + generator.gamma(n + 1 - k, size=(_SIMULATIONS, 1))
    return -np.vectorize(NormalDist().inv_cdf)(gaps / total)


def granularity(scores: Floats) -> Granularity | None:
    """Mean tau on random and on adjacent models. Every size has the same pairs of benchmarks."""
    pairs = _ordered_pairs(scores, GRANULARITIES[1])
    whole = agree(scores, pairs, Measure(permute=False))
    defined = ~np.isnan(whole.value)
    if not defined.any():
        return None
    sizes = [k for k in GRANULARITIES if k <= whole.shared[defined].max()]
    kept = defined & (whole.shared >= sizes[-1])
    found = np.full((2, len(sizes), kept.sum()), np.nan)
    for which, x, y in batches(scores, pairs[kept], sizes[-1], best_first=True):
        counts = concordance(x, y)
        for place, k in enumerate(sizes):
            taus = subsets.on_subsets(x, y, subsets.windows(x.shape[1], k), "kendall")
            found[:, place, which] = subsets.spread(taus).mean, np.sqrt(subset_variance(counts, k))
    adjacent, sd = (subsets.spread(values).mean.tolist() for values in found)
    return Granularity(sizes, int(kept.sum()) // 2, float(whole.value[kept].mean()), adjacent, sd)


def ablation(scores: Floats, aggregates: Floats, seed: int) -> Ablation | None:
    """How much the choices of reference, metric and models each move a benchmark's correlation.

    Each benchmark has its row in `aggregates`. A random choice enters with all its outcomes.
    """
    count = len(scores)
    pairs = _ordered_pairs(scores, _ABLATION_SHARED)
    enough = np.bincount(pairs[:, 0], minlength=count) >= max(
        2, min(_ABLATION_REFERENCES, count - 1)
    )
    enough &= (~np.isnan(scores + aggregates)).sum(1) >= _ABLATION_SHARED
    targets = np.flatnonzero(enough)
    pairs = np.concatenate([pairs[enough[pairs[:, 0]]], np.stack([targets, count + targets], 1)])
    moments = _moments(np.concatenate([scores, aggregates]), pairs, seed)
    single = pairs[:, 1] < count
    every, first, rest = slice(None), slice(1), slice(1, None)
    settings = (
        (single, every, rest),
        (~single, every, rest),
        (single, first, rest),
        (single, every, first),
        (~single, first, first),
    )
    sds = np.array(
        [
            [_pooled_sd(moments[rows & (pairs[:, 0] == t), m, s]) for rows, m, s in settings]
            for t in targets
        ]
    ).reshape(-1, len(settings))
    sds = sds[~np.isnan(sds).any(1)]
    return Ablation(len(sds), *sds.mean(0).tolist()) if len(sds) else None


def _ordered_pairs(scores: Floats, least: int) -> Ints:
    return np.argwhere((overlaps(scores) >= least) & ~np.eye(len(scores), dtype=bool))


def _moments(scores: Floats, pairs: Ints, seed: int) -> Floats:
    """[pairs, Kendall or Pearson, random and four other strategies, sizes, mean or sd]."""
    found = np.full((len(pairs), 2, 5, len(_ABLATION_SIZES), 2), np.nan)
    methods: tuple[Method, ...] = ("kendall", "pearson")
    for which, x, y in batches(scores, pairs, _ABLATION_SHARED, best_first=True):
        n, counts = x.shape[1], concordance(x, y)
        shuffles = np.random.default_rng([seed, n]).random((_DRAWS, n)).argsort(1)
        for size, k in enumerate(k for k in _ABLATION_SIZES if k <= n):
            drawn = subsets.spread(subsets.on_subsets(x, y, shuffles[:, :k], "pearson"))
            at_random = (counts.tau, np.sqrt(subset_variance(counts, k))), drawn[:2]
            for metric, method in enumerate(methods):
                values = subsets.on_subsets(x, y, subsets.windows(n, k), method)
                tiers = values[:, [0, subsets.window_start("middle", n, k), -1]].T
                cells = [
                    at_random[metric],
                    subsets.spread(values)[:2],
                    *((t, 0 * t) for t in tiers),
                ]
                found[which, metric, :, size] = np.transpose(cells, (2, 0, 1))
    return found


def _pooled_sd(moments: Floats) -> float:
    flat = moments.reshape(-1, 2)
    means, sds = flat[~np.isnan(flat[:, 0])].T
    return float(np.sqrt(means.var() + (sds**2).mean())) if len(means) else np.nan
