"""95% intervals for one score, and for the difference between two scores.

A single score gets a bootstrap or Wilson's interval. A difference gets the paired t-interval on
jackknife residuals. That alone covers too seldom where few items differ or a few differ by much, so
`margins` widens it there. Every `compare`, the site and its exports use this module, so the same
data get the same verdict everywhere.
"""

import base64
import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from math import isfinite
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import scipy  # which loads `stats` on first use
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, PlainSerializer, PlainValidator

from steelyard.core.result import Score

Floats = NDArray[np.float64]

CONFIDENCE = 0.95
RESAMPLES = 2000
ALPHA = 1 - CONFIDENCE

ENOUGH_DIFFERING = 20
"""With fewer items that differ, a rate's interval allows for large differences not yet seen."""

MAX_SKEW = 0.5
"""The most skewness allowed for. It keeps an interval within 1.3 times Student's."""

_ITEMS_BEHIND_DRAWS = 30
"""Bootstrap draws do not tell how many items they came from, so assume few."""

ROUNDING = 1e-12
"""Sums of the same numbers in another order may differ by this much."""

Outcome = Literal["first", "second", "tie", "unfinished", "split"]
"""Who is ahead, or why neither is: the interval includes zero (`tie`), replies that were cut off
or failed could account for the lead (`unfinished`), or another score does not show it (`split`)."""


def bootstrap_means(
    values: Floats, statistic: Callable[[Floats], Floats], *, seed: int
) -> list[Score]:
    """Score functions of the column means of `values`, with percentile intervals.

    `values` is [examples, columns], and `statistic` maps means [..., columns] to scores [...,
    scores]. Whole examples are resampled, so the columns stay paired. A score has no interval when
    there is a single example or when it is undefined in some resample.
    """
    n = len(values)
    # A canonical order, so that the interval does not depend on the order of the rows.
    values = values[np.lexsort(values.T[::-1])]
    estimates = statistic(values.mean(axis=0))
    if n < 2:
        return [Score(value=value) for value in estimates]

    def resampled(rows: NDArray[np.int64], axis: int) -> Floats:
        counts = np.apply_along_axis(np.bincount, axis, rows, minlength=n)  # [resamples, examples]
        scores = statistic(counts @ values / n).T
        return np.where(np.isfinite(scores), scores, np.nan)

    low, high = _bootstrap([np.arange(n)], resampled, "percentile", RESAMPLES, seed)
    # Resampling only pushes a distance such as |1 - f| up, which can leave the estimate outside.
    return [
        Score(value=value, low=min(lower, value), high=max(upper, value))
        if np.isfinite([lower, upper]).all()
        else Score(value=value)
        for value, lower, upper in zip(estimates, low, high, strict=True)
    ]


def bootstrap_sum_of_means(strata: Sequence[Floats], seed: int) -> Score:
    """Add up the means of strata that are resampled separately, with a BCa interval.

    There is no interval when no stratum holds two different values.
    """
    value = sum(float(values.mean()) for values in strata)
    # Sorted, so that the interval does not depend on the order of a file's rows.
    varying = [np.sort(values) - values.mean() for values in strata if np.ptp(values) > ROUNDING]
    if not varying:
        return Score(value=value)
    size = sum(map(len, varying))

    def total(*samples: Floats, axis: int) -> Any:
        return sum(sample.mean(axis=axis) for sample in samples)

    # BCa's bounds settle slowly for a few values, where resamples are also cheap.
    resamples = int(np.clip(500_000 // size, 10_000, 50_000))
    low, high = _bootstrap(varying, total, "BCa", resamples, seed)
    if not np.isfinite([low, high]).all():
        return Score(value=value)
    return Score(value=value, low=value + low, high=value + high)


def _bootstrap(
    samples: Sequence[Any], statistic: Callable[..., Any], method: str, resamples: int, seed: int
) -> Any:
    with np.errstate(divide="ignore", invalid="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", scipy.stats.DegenerateDataWarning)
        return scipy.stats.bootstrap(
            samples,
            statistic,
            vectorized=True,
            n_resamples=resamples,
            batch=max(1, 2**20 // sum(map(len, samples))),
            confidence_level=CONFIDENCE,
            method=method,
            rng=np.random.default_rng(seed),
        ).confidence_interval


def proportion(successes: int, n: int) -> Score:
    """Score a rate with Wilson's interval, which unlike resampling holds at 0 and at 1."""
    low, high = scipy.stats.binomtest(successes, n).proportion_ci(CONFIDENCE, method="wilson")
    return Score(value=successes / n, low=low, high=high)


def _decoded(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)


# The rows of a board all have the same keys, which are kept once.
_shared_keys, _numbered = lru_cache(256)(_decoded), lru_cache(4)(np.arange)


def _array(value: Any, *, dtype: str) -> NDArray[Any]:
    if isinstance(value, str):
        return (_shared_keys if dtype == "<i8" else _decoded)(value, dtype)
    return np.asarray(value, dtype)


_BASE64 = PlainSerializer(lambda array: base64.b64encode(array.tobytes()).decode())
Keys = Annotated[NDArray[np.int64], PlainValidator(partial(_array, dtype="<i8")), _BASE64]
Singles = Annotated[NDArray[np.float32], PlainValidator(partial(_array, dtype="<f4")), _BASE64]


class Estimate(BaseModel, frozen=True):
    """A score with each item's share in its error, which is all that a paired test needs."""

    value: float
    keys: Keys
    """[items], ascending. An item has the same key in every score that it counts in."""
    scores: Singles
    """[items]. Two runs differ on an item where these differ."""
    residuals: Singles
    """[items]. Their squares sum to the variance of the score."""
    size: float
    """The effective number of items, which unequal weights lower."""
    freedom: float
    """The degrees of freedom of the variance."""
    is_rate: bool = False
    """Whether the score, and each item's, lies between 0 and 1."""
    could_fall: float = 0
    could_rise: float = 0
    """How far a rate could fall or rise if the missing replies were known."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimate) and self.model_dump() == other.model_dump()

    @classmethod
    def of_mean(
        cls, scores: Floats, keys: Keys, weights: Floats | None = None, *, is_rate: bool = True
    ) -> Self:
        """Estimate the weighted mean of `scores` [items]. Items of no weight may be NaN."""
        weights = np.ones(len(scores)) if weights is None else weights
        scores = np.where(weights > 0, scores, 0)
        table = np.column_stack([weights * scores, weights])
        (estimate,) = cls.of_statistic(table, lambda m: m[..., :1] / m[..., 1:], keys)
        size = float(weights.sum() ** 2 / (weights**2).sum())  # Kish's
        found = {"size": size, "freedom": size - 1, "is_rate": is_rate}
        return estimate.model_copy(
            update=found | {"scores": scores[np.argsort(keys)].astype("<f4")}
        )

    @classmethod
    def of_statistic(
        cls, table: Floats, statistic: Callable[[Floats], Floats], keys: Keys
    ) -> list[Self]:
        """Estimate functions of the column means of `table` [items, columns], by the jackknife.

        `statistic` maps means [..., columns] to scores [..., scores].
        """
        order, n = np.argsort(keys), len(table)
        table = table[order]
        with np.errstate(divide="ignore", invalid="ignore"):
            values = statistic(table.mean(axis=0))
            shifts = values - statistic((table.sum(axis=0) - table) / (n - 1))  # [items, scores]
        shifts[~np.isfinite(shifts)] = 0
        residuals = (shifts - shifts.mean(axis=0)) * np.sqrt((n - 1) / n)
        shared = {"keys": keys[order], "scores": table.sum(axis=1), "size": n, "freedom": n - 1}
        return [
            cls.model_validate(shared | {"value": value, "residuals": column})
            for value, column in zip(values, residuals.T, strict=True)
        ]

    @classmethod
    def of_draws(cls, value: float, draws: Floats) -> Self:
        """Estimate from bootstrap `draws` that resample the same items for every row."""
        residuals = ((draws - draws.mean()) / np.sqrt(len(draws) - 1)).astype("<f4")
        return cls(
            value=value,
            keys=_numbered(len(draws)),
            scores=residuals,
            residuals=residuals,
            size=_ITEMS_BEHIND_DRAWS,
            freedom=_ITEMS_BEHIND_DRAWS - 1,
        )

    def within(self, least: float, most: float) -> Self:
        """Record that with every reply known the score would lie from `least` to `most`."""
        moves = {"could_fall": float(self.value - least), "could_rise": float(most - self.value)}
        return self.model_copy(update=moves)


def items_hash(*identity: object) -> str:
    """Hash a set of items. Scores on different items are never paired.

    Boards have stored these values, which depend on the order of keys, unlike `hashing.digest`.
    """
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def item_keys(names: Iterable[object]) -> Keys:
    """Give each item a key from its name. A repeated name gets another key each time."""
    seen: Counter[str] = Counter()
    hashes = []
    for name in map(str, names):
        hashes.append(hashlib.sha256(ascii((name, seen[name])).encode()).digest()[:8])
        seen[name] += 1
    return np.frombuffer(b"".join(hashes), "<i8")


class Sample(NamedTuple):
    """The fields of an `Estimate` that a margin depends on, as numbers or arrays."""

    size: Any
    freedom: Any
    is_rate: Any


class EstimateStack(NamedTuple):
    """The `Estimate`s of a table's rows, on the same items in any order, as [rows, ...] arrays."""

    keys: Keys
    value: Floats
    size: Floats
    freedom: Floats
    is_rate: NDArray[np.bool_]
    could_fall: Floats
    could_rise: Floats
    scores: Singles
    residuals: Singles

    @classmethod
    def of(cls, rows: Sequence[Estimate]) -> Self:
        """Stack one estimate of each row."""
        fields = (np.array(list(map(attrgetter(name), rows))) for name in cls._fields[1:])
        return cls(rows[0].keys, *fields)

    @classmethod
    def of_sums(cls, rows: Sequence[Sequence[Estimate]], weights: ArrayLike) -> Self:
        """Add up each row's scores, whose items are matched by their keys.

        `weights` is a number, [scores] or [rows, scores].
        """
        columns = list(zip(*rows, strict=True))
        factors = np.broadcast_to(np.asarray(weights, float), (len(rows), len(columns))).T
        keys, places = _matched([column[0].keys for column in columns])

        def of_each(name: str) -> Any:  # [scores, rows]
            return np.array([list(map(attrgetter(name), column)) for column in columns])

        def weighted(name: str) -> Any:  # [rows]
            return sum(factors * of_each(name))

        def by_item(name: str) -> Singles:
            found = np.empty((len(rows), len(keys)), "<f4")
            for block in _blocks(len(rows)):
                total = np.zeros(found[block].shape)
                for column, where, factor in zip(columns, places, factors, strict=True):
                    values = np.array(list(map(attrgetter(name), column[block])), float)
                    total[:, where] += np.multiply(values, factor[block, None], out=values)
                found[block] = total
            return found

        # Satterthwaite's rule, for items that vary alike in every part.
        shares, freedoms = factors**2 / of_each("size"), of_each("freedom")
        spread = sum(shares**2 / np.where(freedoms > 0, freedoms, np.inf))
        freedom = sum(shares) ** 2 / np.where(spread > 0, spread, np.inf)
        return cls(
            keys=keys,
            value=weighted("value"),
            size=np.minimum(1 / sum(shares), len(keys)),
            freedom=np.minimum(freedom, len(keys) - 1),
            is_rate=of_each("is_rate").all(axis=0),
            could_fall=weighted("could_fall"),
            could_rise=weighted("could_rise"),
            scores=by_item("scores"),
            residuals=by_item("residuals"),
        )

    @classmethod
    def of_means(cls, rows: Sequence[Sequence[Estimate]]) -> Self:
        """Average each row's scores with equal weights."""
        count = len(rows[0])
        return cls.of_sums(rows, 1 / count) if count > 1 else cls.of([row[0] for row in rows])

    def row(self, place: int) -> Estimate:
        """Give one row's estimate."""
        order = np.argsort(self.keys)
        by_item = {name: getattr(self, name)[place, order] for name in ("scores", "residuals")}
        numbers = {name: getattr(self, name)[place].item() for name in self._fields[1:-2]}
        return Estimate(keys=self.keys[order], **by_item, **numbers)

    def intervals(self) -> list[Score]:
        """Give each row its interval, as its difference from a run that is constant over items."""
        n, differing, moments = len(self.keys), [], []
        for block in _blocks(len(self.value)):
            halves = np.partition(self.scores[block], n // 2)  # np.median takes five times as long
            medians = (halves[:, : (n + 1) // 2].max(axis=1) + halves[:, n // 2]) / 2
            differing.append(n_differing(medians[:, None], halves))
            moments.append(moments_of(self.residuals[block].astype(float)))
        like = Sample(self.size, self.freedom, self.is_rate)
        return _scores(self.value, np.concatenate(moments), np.concatenate(differing), like, 0)


def _blocks(n_rows: int) -> Iterator[slice]:
    """Cut rows into blocks whose items stay in the processor's cache."""
    return (slice(start, start + 16) for start in range(0, n_rows, 16))


def _matched(parts: Sequence[Keys]) -> tuple[Keys, list[Any]]:
    """List the distinct keys as they first appear, and where each part's keys are among them."""
    every = np.concatenate(parts)
    _, firsts, kinds = np.unique(every, return_index=True, return_inverse=True)
    ends = np.cumsum([len(part) for part in parts])
    places = np.split(firsts.argsort().argsort()[kinds], ends[:-1])
    # Parts on equal or on separate items get slices, which are far quicker than lists of places.
    quick = [slice(at[0], at[-1] + 1) if (np.diff(at) == 1).all() else at for at in places]
    return every[np.sort(firsts)], quick


def weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Add up scores on the same, different or overlapping items, matched by their keys."""
    return EstimateStack.of_sums([estimates], weights).row(0)


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Average several scores with equal weights."""
    return EstimateStack.of_means([estimates]).row(0)


def margins(
    variance: Any,
    skew: Any,
    differing: Any,
    gap: Any,
    like: Estimate | Sample,
    alpha: float = ALPHA,
) -> tuple[Floats, Floats]:
    """Compute how far an interval reaches below and above a difference of scores `like` this.

    The first four are numbers or arrays: the variance and the skewness of the difference, the
    number of items that differ, and the difference. The interval misses with probability `alpha`.
    """
    # Items on which the runs agree say little about how much the others vary.
    freedom = np.minimum(like.freedom, np.maximum(differing, ENOUGH_DIFFERING) - 1)
    distinct, places = np.unique(freedom, return_inverse=True) if freedom.ndim else (freedom, ())
    critical = -scipy.special.stdtrit(distinct, alpha / 2)[places]
    # One imagined item that rises from 0 to 1 and one that falls, fading as real ones appear.
    unseen = like.is_rate * 2 * np.maximum(1 - differing / ENOUGH_DIFFERING, 0) / like.size**2
    # Where all items change alike, there could still be one that does not change.
    least = like.is_rate * 2 * (gap / like.size) ** 2
    margin = critical * np.sqrt(np.maximum(variance + unseen, least))
    margin = np.where(like.freedom < 0.5, np.inf, margin)
    # The Cornish-Fisher term of a t-statistic at 95%, on the side of the long tail alone.
    lean = 1.45 * np.clip(skew, -MAX_SKEW, MAX_SKEW) * np.sqrt(variance)
    return margin + np.maximum(-lean, 0), margin + np.maximum(lean, 0)


def interval(estimate: Estimate) -> Score:
    """Give one score its interval, as its difference from a run that is constant over items."""
    return EstimateStack.of([estimate]).intervals()[0]


def difference(first: Estimate, second: Estimate) -> Score:
    """Subtract the first score from the second. Both must be on the same items.

    Where replies that were cut off or failed could account for a lead, the interval is widened by
    all that they could change. So it leaves out zero only where one score is shown to be higher.
    """
    return _judged(first, second)[0]


def repeated_interval(repeats: Sequence[Estimate]) -> Score:
    """Average a score over independent repeats on the same items. The interval covers both."""
    return _over_repeats([_stacked(repeats)], repeats[0])


def repeated_difference(
    first: Sequence[Estimate], second: Sequence[Estimate], *, paired: bool
) -> Score:
    """Subtract the first side's mean over its repeats from the second's, all on the same items.

    With `paired`, each repeat shares its luck with the one at its place on the other side. A side
    of one estimate is taken as fixed.
    """
    if len(first) == len(second) == 1:
        return difference(first[0], second[0])
    return measured_difference(first, second, paired=paired)


def measured_difference(
    first: Sequence[Estimate],
    second: Sequence[Estimate],
    *,
    paired: bool = True,
    alpha: float = ALPHA,
) -> Score:
    """Subtract as `repeated_difference` does, with no allowance for unfinished replies."""
    if len(first) > 1 or len(second) > 1:
        a, b = _stacked(first), _stacked(second)
        return _over_repeats([b - a] if paired else [b, -a], first[0], alpha)
    (one,), (other,) = first, second
    moments = moments_of(other.residuals.astype(float)[None] - one.residuals)
    differing = np.count_nonzero(other.scores != one.scores)
    return _scores(np.array([other.value - one.value]), moments, differing, one, -1, alpha)[0]


def outcome(
    first: Sequence[Estimate],
    second: Sequence[Estimate],
    *,
    higher_wins: bool = True,
    alpha: float = ALPHA,
) -> Outcome:
    """Say who is ahead. Each side is a score, then any others that must show the same lead."""
    # A row that an earlier release measured may have the score alone.
    main, *others = (_judged(a, b, alpha)[1] for a, b in zip(first, second, strict=False))
    if main not in ("first", "second"):
        return main
    if any(other != main for other in others):
        return "split"
    return main if higher_wins else "second" if main == "first" else "first"


def n_differing(row: Singles, others: Singles) -> Any:
    """Count the items on which each of the others [rows, items] differs from a row."""
    return np.bitwise_count(np.packbits(row != others, axis=1)).sum(axis=1, dtype=np.int32)


def moments_of(residuals: Floats) -> Floats:
    """Sum the squares and the cubes of each row's residuals, as [rows, 2]."""
    return np.array([np.vecdot(residuals, residuals), np.vecdot(residuals**2, residuals)]).T


def _judged(first: Estimate, second: Estimate, alpha: float = ALPHA) -> tuple[Score, Outcome]:
    gap = measured_difference([first], [second], alpha=alpha)
    if gap.low is None or gap.high is None or (gap.low <= ROUNDING and gap.high >= -ROUNDING):
        return gap, "tie"
    low = gap.low - max(second.could_fall + first.could_rise, 0)
    high = gap.high + max(first.could_fall + second.could_rise, 0)
    if low > ROUNDING or high < -ROUNDING:
        return gap, "second" if gap.value > 0 else "first"
    return Score(value=gap.value, low=max(low, -1), high=min(high, 1)), "unfinished"


def _stacked(repeats: Sequence[Estimate]) -> Floats:
    return np.array([np.r_[one.value, one.residuals.astype(float)] for one in repeats])


def _over_repeats(groups: Sequence[Floats], like: Estimate, alpha: float = ALPHA) -> Score:
    """Add up the means of independent groups [repeats, 1 + items] of a value and its residuals."""
    total = np.sum([group.mean(axis=0) for group in groups], axis=0)
    value, residuals = float(total[0]), total[1:]
    # The variance of each group's mean, in its value and in each item's residual.
    spreads = [(g.var(axis=0, ddof=1) / len(g), len(g) - 1) for g in groups if len(g) > 1]
    parts = [(float(spread[0]), float(freedom)) for spread, freedom in spreads]
    # Where the repeats disagree on single items, their values' spread has counted that already.
    counted = sum(spread[1:].sum() for spread, _ in spreads)
    parts.append((max(residuals @ residuals - counted, 0), like.freedom))
    variance = sum(part for part, _ in parts)
    if like.freedom < 0.5:
        return Score(value=value)
    if variance <= ROUNDING**2:
        return Score(value=value, low=value, high=value)
    freedom = 1 / sum((part / variance) ** 2 / n for part, n in parts)  # Satterthwaite's
    skew = residuals**2 @ residuals / max(variance, residuals @ residuals) ** 1.5
    like = like.model_copy(update={"freedom": freedom})
    below, above = margins(variance, skew, np.inf, value, like, alpha)
    return Score(value=value, low=float(value - below), high=float(value + above))


def _scores(
    values: Floats,
    moments: Floats,
    differing: Any,
    like: Estimate | Sample,
    lowest: float,
    alpha: float = ALPHA,
) -> list[Score]:
    variance, third = moments.T
    gap = values if lowest < 0 else 0  # a single score is no change
    below, above = margins(variance, skewness(variance, third), differing, gap, like, alpha)
    lows, highs = values - below, values + above
    lows = np.where(like.is_rate, np.minimum(np.maximum(lows, lowest), values), lows)
    highs = np.where(like.is_rate, np.maximum(np.minimum(highs, 1), values), highs)
    return [
        Score(value=value, low=low, high=high) if isfinite(low) else Score(value=value)
        for value, low, high in np.array([values, lows, highs]).T.tolist()
    ]


def skewness(variance: Floats, third: Floats) -> Floats:
    """Give the skewness of an estimate from the two `moments_of` its residuals."""
    return third / variance.clip(1e-100) ** 1.5
