"""Analyse what a correlation depends on, as the paper does, and describe a suite of benchmarks.

Scores are [benchmarks, models] unless a function says otherwise.
"""

import math
from collections import Counter
from collections.abc import Collection
from statistics import NormalDist
from typing import cast

import numpy as np

from steelyard.agreement.correlation import (
    Floats,
    Ints,
    Z,
    coefficient,
    concordance,
    jackknife,
    midranks,
    subset_variance,
)
from steelyard.agreement.data import ScoreInputs
from steelyard.agreement.options import MIN_SHARED, CorrelationName, CorrelationOptions
from steelyard.agreement.pairs import (
    agree,
    batches,
    on_subsets,
    overlaps,
    spread,
    window_start,
    windows,
)
from steelyard.agreement.results import (
    MAX_MAPPED,
    Granularity,
    PaperAnalyses,
    RemedyAblation,
    SuiteScore,
    TopModels,
    nulls,
)
from steelyard.agreement.scoring import correlate_pairs
from steelyard.core.result import Score

TOP = (5, 10, 15, 20)
GRANULARITIES = (5, 6, 7, 8, 9, 10, 12, 15, 20)
_ABLATION_SIZES = range(5, 16)
_ABLATION_SHARED = 10
_ABLATION_REFERENCES = 5
_DRAWS = 100
_SIMULATIONS = 400
_SINGLED_OUT = 6
_POOLED_BENCHMARKS = 16
_POOLED_MODELS = 200
_JACKKNIFE_GROUPS = 20


def analyse(
    inputs: ScoreInputs,
    ranked: list[int],
    references: Floats,
    members: Collection[int],
    options: CorrelationOptions,
) -> PaperAnalyses:
    """Run the paper's analyses and correlate all pairs, on as many benchmarks as can be shown."""
    names, present = inputs.table.benchmarks, ~np.isnan(inputs.scores)
    first = _by_priority(inputs, ranked, (present & ~np.isnan(references)).sum(1), members)
    mapped = [place for place in ranked if place in first[:MAX_MAPPED]]
    pooled = sorted(first[:_POOLED_BENCHMARKS])
    counts = present[pooled].sum(0)
    models = np.sort(np.argsort(-counts, kind="stable")[: min(_POOLED_MODELS, (counts > 0).sum())])
    scores, aggregates = (array[pooled][:, models] for array in (inputs.scores, references))
    tops = {
        names[place]: top_models(inputs.scores[place], references[place], options.seed)
        for place in first[:_SINGLED_OUT]
    }
    return {
        "matrix": correlate_pairs(inputs, mapped, options.replace(k=0)),
        "top": {name: top for name, top in tops.items() if top["sizes"]},
        "pooled": {"benchmarks": [names[place] for place in pooled], "models": len(models)},
        "granularity": granularity(scores),
        "ablation": ablation(scores, aggregates, options.seed),
    }


def _by_priority(
    inputs: ScoreInputs, places: list[int], shared: Ints, members: Collection[int]
) -> list[int]:
    """Order benchmarks: the user's, the members, then each source's largest before any second."""
    seen: Counter[str] = Counter()
    turn = {}
    for place in sorted(places, key=lambda place: (-shared[place], place)):
        source = inputs.table.columns[place].source
        turn[place] = seen[source]
        seen[source] += 1
    return sorted(turn, key=lambda i: (not inputs.yours[i], i not in members, turn[i]))


def top_models(scores: Floats, reference: Floats, seed: int) -> TopModels:
    """Correlate scores [models] among the reference's best, beside a simulated baseline.

    Picking the best models lowers tau by itself, and the simulation shows by how much.
    """
    both = ~np.isnan(scores + reference)
    order = np.argsort(-reference[both], kind="stable")
    x, y = scores[both][order], reference[both][order]
    sizes = [k for k in TOP if k < len(x)]
    rho = np.sin(np.pi / 2 * coefficient(x, y, "kendall"))
    generator = np.random.default_rng(seed)
    best = _best_normals(generator, len(x), min(len(x), TOP[-1]))
    noisy = rho * best + np.sqrt(1 - rho**2) * generator.normal(size=best.shape)
    simulated = [coefficient(noisy[:, :k], best[:, :k], "kendall") for k in sizes]
    return {
        "sizes": sizes,
        "tau": nulls([float(coefficient(x[:k], y[:k], "kendall")) for k in sizes]),
        "expected": [float(taus.mean()) for taus in simulated],
        "expected_low": [float(np.quantile(taus, 0.025)) for taus in simulated],
        "expected_high": [float(np.quantile(taus, 0.975)) for taus in simulated],
    }


def _best_normals(generator: np.random.Generator, n: int, k: int) -> Floats:
    """Draw the highest k of n normal scores [simulations, k], from gaps between uniforms."""
    gaps = generator.exponential(size=(_SIMULATIONS, k)).cumsum(1)
    total = gaps[:, -1:] + generator.gamma(n + 1 - k, size=(_SIMULATIONS, 1))
    return -np.vectorize(NormalDist().inv_cdf)(gaps / total)


def granularity(scores: Floats) -> Granularity | None:
    """Average tau on random and on adjacent models. Every size has the same pairs of benchmarks."""
    pairs = _ordered_pairs(scores, GRANULARITIES[1])
    whole = agree(scores, pairs, CorrelationOptions(protocol="upstream"))
    defined = ~np.isnan(whole.value)
    if not defined.any():
        return None
    sizes = [k for k in GRANULARITIES if k <= whole.shared[defined].max()]
    kept = defined & (whole.shared >= sizes[-1])
    found = np.full((2, len(sizes), kept.sum()), np.nan)
    for which, x, y in batches(scores, pairs[kept], sizes[-1], best_first=True):
        counts = concordance(x, y)
        for place, k in enumerate(sizes):
            taus = on_subsets(x, y, windows(x.shape[1], k), "kendall")
            found[:, place, which] = spread(taus).mean, np.sqrt(subset_variance(counts, k))
    adjacent, sd = (nulls(spread(values).mean) for values in found)
    tested, mean = int(kept.sum()) // 2, float(whole.value[kept].mean())
    return {"sizes": sizes, "pairs": tested, "random": mean, "adjacent": adjacent, "random_sd": sd}


def ablation(scores: Floats, aggregates: Floats, seed: int) -> RemedyAblation | None:
    """Measure how much the choices of reference, metric and models each move a correlation.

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
    remedies = {  # the references, the metrics and the strategies that each leaves open
        "baseline": (single, every, rest),
        "aggregate_reference": (~single, every, rest),
        "one_metric": (single, first, rest),
        "random_models": (single, every, first),
        "all_three": (~single, first, first),
    }
    sds = np.array(
        [
            [_pooled_sd(moments[r & (pairs[:, 0] == t), m, s]) for r, m, s in remedies.values()]
            for t in targets
        ]
    ).reshape(-1, len(remedies))
    sds = sds[~np.isnan(sds).any(1)]
    if not len(sds):
        return None
    means = dict(zip(remedies, sds.mean(0).tolist(), strict=True))
    return cast(RemedyAblation, {"targets": len(sds), **means})


def _ordered_pairs(scores: Floats, least: int) -> Ints:
    return np.argwhere((overlaps(scores) >= least) & ~np.eye(len(scores), dtype=bool))


def _moments(scores: Floats, pairs: Ints, seed: int) -> Floats:
    """Compute [pairs, Kendall or Pearson, random and four other strategies, sizes, mean or sd]."""
    found = np.full((len(pairs), 2, 5, len(_ABLATION_SIZES), 2), np.nan)
    methods: tuple[CorrelationName, ...] = ("kendall", "pearson")
    for which, x, y in batches(scores, pairs, _ABLATION_SHARED, best_first=True):
        n, counts = x.shape[1], concordance(x, y)
        shuffles = np.random.default_rng([seed, n]).random((_DRAWS, n)).argsort(1)
        for size, k in enumerate(k for k in _ABLATION_SIZES if k <= n):
            drawn = spread(on_subsets(x, y, shuffles[:, :k], "pearson"))
            at_random = (counts.tau, np.sqrt(subset_variance(counts, k))), drawn[:2]
            for metric, method in enumerate(methods):
                values = on_subsets(x, y, windows(n, k), method)
                tiers = values[:, [0, window_start("middle", n, k), -1]].T
                cells = [
                    at_random[metric],
                    spread(values)[:2],
                    *((t, 0 * t) for t in tiers),
                ]
                found[which, metric, :, size] = np.transpose(cells, (2, 0, 1))
    return found


def _pooled_sd(moments: Floats) -> float:
    flat = moments.reshape(-1, 2)
    means, sds = flat[~np.isnan(flat[:, 0])].T
    return float(np.sqrt(means.var() + (sds**2).mean())) if len(means) else np.nan


def diversity(scores: Floats) -> Score | None:
    """Compute 1 - Kendall's W of scores without gaps. It is 0 if all benchmarks rank alike.

    The interval is a jackknife's, over groups of models where there are many.
    """
    n = scores.shape[1]
    value = _discord(scores)
    if math.isnan(value):
        return None
    if value < 1e-12:
        return Score(value=0)
    groups = min(n, _JACKKNIFE_GROUPS)
    group = np.arange(n) % groups
    without = np.array([_discord(scores[:, group != left]) for left in range(groups)])
    # The usual expansion of Student's quantile, which spares the import of SciPy.
    quantile = Z + (Z**3 + Z) / (4 * (groups - 1)) + 2.82 / (groups - 1) ** 2
    factor = math.exp(min(quantile * math.sqrt(jackknife(without)) / value, 50))
    return Score(value=value, low=value / factor, high=min(value * factor, 1))


def _discord(scores: Floats) -> float:
    ranks = midranks(scores) - (scores.shape[1] + 1) / 2
    # Without ties this is t^2 (n^3 - n) / 12; with them, it is the usual correction.
    most = len(scores) * float((ranks**2).sum())
    return 1 - float((ranks.sum(0) ** 2).sum()) / most if most else math.nan


def separability(scores: Floats, errors: Floats) -> Score:
    """Find the share of pairs of models whose 95% intervals lie apart (Arena-Hard's measure)."""
    n = len(scores)
    low, high = scores - Z * errors, scores + Z * errors
    apart = np.searchsorted(np.sort(high), low) + n - np.searchsorted(np.sort(low), high, "right")
    share = float(apart.sum()) / (n * (n - 1))
    variance = float(jackknife((apart.sum() - 2 * apart) / max((n - 1) * (n - 2), 1)))
    # Wilson's interval, on as many independent pairs as would vary this much.
    pairs = min(share * (1 - share) / variance, n * (n - 1) / 2) if variance > 1e-15 else n / 2
    centre = (share + Z**2 / (2 * pairs)) / (1 + Z**2 / pairs)
    width = Z * math.sqrt(share * (1 - share) / pairs + (Z / pairs) ** 2 / 4) / (1 + Z**2 / pairs)
    return Score(
        value=share, low=min(max(centre - width, 0), share), high=max(min(centre + width, 1), share)
    )


def suite_diversity(inputs: ScoreInputs, places: list[int]) -> SuiteScore | None:
    """Measure the diversity of these benchmarks, on the models that all of them score."""
    scores = inputs.scores[places]
    complete = scores[:, ~np.isnan(scores).any(0)]
    if len(places) < 2 or complete.shape[1] < MIN_SHARED:
        return None
    complete = complete[np.ptp(complete, axis=1) > 0]
    score = diversity(complete) if len(complete) > 1 else None
    return _record(score, benchmarks=len(complete), models=complete.shape[1]) if score else None


def separabilities(inputs: ScoreInputs) -> dict[str, SuiteScore]:
    """Measure the separability of each benchmark that gives standard errors."""
    if inputs.table.errors is None:
        return {}
    found = {}
    columns = zip(inputs.table.benchmarks, inputs.scores, inputs.table.errors.T, strict=True)
    for name, scores, errors in columns:
        given = ~np.isnan(scores + errors)
        if (n := int(given.sum())) >= MIN_SHARED:
            found[name] = _record(separability(scores[given], errors[given]), models=n)
    return found


def _record(score: Score, **sizes: int) -> SuiteScore:
    return cast(SuiteScore, score.model_dump() | sizes)
