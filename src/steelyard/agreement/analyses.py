"""What a report shows beyond the ranking: all against all, and the paper's three analyses."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from steelyard.agreement.data import ScoreInputs
from steelyard.agreement.records import nulls
from steelyard.agreement.stats.correlation import (
    CorrelationName,
    Floats,
    Ints,
    coefficient,
    concordance,
    midranks,
    subset_variance,
)
from steelyard.agreement.stats.inference import Z, jackknife
from steelyard.agreement.stats.pairs import (
    MIN_SHARED,
    CorrelationSpec,
    agree,
    agree_both_ways,
    batches,
    on_subsets,
    overlaps,
    spread,
    window_start,
    windows,
)
from steelyard.core.progress import track
from steelyard.core.result import Score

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
    whole = agree(scores, pairs, CorrelationSpec(permute=False))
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
    adjacent, sd = (spread(values).mean.tolist() for values in found)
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


MAPPED = 80
"""More benchmarks than this cannot be read on a heat map."""
SINGLED_OUT = 6
POOLED = 16
POOLED_MODELS = 200


def analyse(
    inputs: ScoreInputs, ranked: list[int], references: Floats, members: Collection[int]
) -> dict[str, Any]:
    present = ~np.isnan(inputs.scores)
    first = _by_priority(inputs, ranked, (present & ~np.isnan(references)).sum(1), members)
    mapped = [place for place in ranked if place in first[:MAPPED]]
    names, seed = inputs.table.benchmarks, inputs.settings.seed

    pooled = sorted(first[:POOLED])
    counts = present[pooled].sum(0)
    models = np.sort(np.argsort(-counts, kind="stable")[: min(POOLED_MODELS, (counts > 0).sum())])
    scores, aggregates = (array[pooled][:, models] for array in (inputs.scores, references))
    by_size = granularity(scores)
    by_remedy = ablation(scores, aggregates, seed)
    tops = {
        names[place]: top_models(inputs.scores[place], references[place], seed)
        for place in first[:SINGLED_OUT]
    }
    return {
        "matrix": tabulate(inputs, mapped, replace(inputs.settings.measure, k=0)),
        "top": {name: nulls(top._asdict()) for name, top in tops.items() if top.sizes},
        "pooled": {"benchmarks": [names[place] for place in pooled], "models": len(models)},
        "granularity": by_size and nulls(by_size._asdict()),
        "ablation": by_remedy and by_remedy._asdict(),
    }


def _by_priority(
    inputs: ScoreInputs, places: list[int], shared: Ints, members: Collection[int]
) -> list[int]:
    """The user's, the members, and then each source's largest, so that no sub-scores crowd in."""
    seen: Counter[str] = Counter()
    turn = {}
    for place in sorted(places, key=lambda place: (-shared[place], place)):
        source = inputs.table.columns[place].source
        turn[place] = seen[source]
        seen[source] += 1
    return sorted(turn, key=lambda i: (not inputs.yours[i], i not in members, turn[i]))


_GROUPS = 20


def diversity(scores: Floats) -> Score | None:
    """1 - Kendall's W of scores [benchmarks, models] without gaps: 0 if all rank alike.

    The interval is a jackknife's, over groups of models where there are many.
    """
    n = scores.shape[1]
    value = _discord(scores)
    if math.isnan(value):
        return None
    if value < 1e-12:
        return Score(value=0)
    groups = min(n, _GROUPS)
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
    """The share of pairs of models whose 95% intervals do not overlap (Arena-Hard's measure)."""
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


OUTLIERS = 5


def compare_ranks(
    inputs: ScoreInputs, place: int, reference: Floats, *, every: bool
) -> dict[str, Any]:
    """The shared models whose two ranks differ most and, with `every`, all of them. 1 is best."""
    models = np.flatnonzero(~np.isnan(inputs.scores[place] + reference))
    own, theirs = midranks(-np.stack([inputs.scores[place, models], reference[models]]))
    gaps = np.abs(own - theirs)
    names, written = inputs.table.models, inputs.table.scores[:, place]
    record: dict[str, Any] = {
        "disagreements": [
            {
                "model": names[models[i]],
                "score": float(written[models[i]]),
                "rank": float(own[i]),
                "aggregate_rank": float(theirs[i]),
            }
            for i in np.argsort(-gaps, kind="stable")[:OUTLIERS]
            if gaps[i] > 0
        ]
    }
    if every:
        record["ranks"] = {
            "models": [names[model] for model in models.tolist()],
            "own": own.tolist(),
            "aggregate": theirs.tolist(),
        }
    return record


def account_for_models(
    inputs: ScoreInputs, references: Floats, tested: Sequence[int]
) -> dict[str, list[str]]:
    """Each of the user's models, under the one word that says what became of it."""
    scored = ~np.isnan(inputs.scores)
    shared = scored & ~np.isnan(references) & inputs.yours[:, None]  # [benchmarks, models]
    used, in_aggregate = shared[list(tested)].sum(axis=0), shared.sum(axis=0)
    unmatched = inputs.joined.unmatched
    found: dict[str, list[str]] = {"used": [], "untested": [], "outside": [], "unknown": []}
    for model in np.flatnonzero(scored[inputs.yours].any(axis=0)).tolist():
        name = inputs.table.models[model]
        if in_aggregate[model]:
            found["used" if used[model] else "untested"].append(name)
        else:
            found["unknown" if name in unmatched else "outside"].append(name)
    return found


def suite_diversity(inputs: ScoreInputs, places: Sequence[int]) -> dict[str, Any] | None:
    """On the models that all these benchmarks score."""
    scores = inputs.scores[list(places)]
    complete = scores[:, ~np.isnan(scores).any(0)]
    if len(places) < 2 or complete.shape[1] < MIN_SHARED:
        return None
    complete = complete[np.ptp(complete, axis=1) > 0]
    score = diversity(complete) if len(complete) > 1 else None
    sizes = {"benchmarks": len(complete), "models": complete.shape[1]}
    return None if score is None else {**score.model_dump(), **sizes}


def separabilities(inputs: ScoreInputs) -> dict[str, dict[str, Any]]:
    """For each benchmark that gives standard errors."""
    errors, found = inputs.table.errors, {}
    for place, name in enumerate(inputs.table.benchmarks if errors is not None else ()):
        assert errors is not None
        given = ~np.isnan(inputs.scores[place] + errors[:, place])
        if given.sum() >= MIN_SHARED:
            score = separability(inputs.scores[place, given], errors[given, place])
            found[name] = {**score.model_dump(), "models": int(given.sum())}
    return found


def tabulate(
    inputs: ScoreInputs, places: list[int], measure: CorrelationSpec, *, progress: bool = False
) -> dict[str, Any]:
    """Square tables. The diagonal is null, but for `shared`, where it counts a benchmark's own."""
    scores = inputs.scores[places]
    shared = overlaps(scores)
    pairs = np.argwhere(np.triu(shared >= measure.needed, 1))
    with track("Comparing", len(pairs), show=progress) as advance:
        found = agree_both_ways(scores, pairs, measure, advance)
    record = {"benchmarks": [inputs.describe(place) for place in places], "shared": shared.tolist()}
    for name in ("value", "low", "high", "p", "sampling_error"):
        square = np.full(shared.shape, None)
        square[*pairs.T] = square[*pairs.T[::-1]] = nulls(getattr(found, name).tolist())
        record[name] = square.tolist()
    return record
