"""Turn joined scores into correlations, z-scores, verdicts and ranks.

Benchmarks are given by their `place`, the index of their row in `ScoreInputs.scores`.
"""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from steelyard.agreement.advice import why_untested
from steelyard.agreement.correlation import Floats, midranks, stretch, usual_interval
from steelyard.agreement.data import ScoreInputs
from steelyard.agreement.options import FEW_PEERS, MAX_MORE_MODELS, CorrelationOptions, Settings
from steelyard.agreement.pairs import agree_both_ways, agree_in_turn, overlaps
from steelyard.agreement.reference import Reference, votes
from steelyard.agreement.results import (
    CorrelatedBenchmark,
    PairSquares,
    PeerRecord,
    RankedBenchmark,
    UntestedBenchmark,
    Verdict,
    line_of,
    nulls,
)
from steelyard.core.progress import track

THRESHOLD = -1.0
"""The paper calls a benchmark in agreement when its z-score is above this."""
_RANKS_KEPT = 30_000
"""A Result keeps each model's two ranks for as many benchmarks as fit, the user's first."""
_DISAGREEMENTS = 5
_MOST_ADVISED = 20
_SIZES = np.array(sorted({round(4 * 1.04**step) for step in range(260)}))
"""Numbers of models from 4 to 100,000: every one up to 25, and then steps of 4%."""


def correlate_with(
    inputs: ScoreInputs, references: Floats, options: CorrelationOptions, *, progress: bool
) -> tuple[dict[int, CorrelatedBenchmark], list[UntestedBenchmark]]:
    """Correlate each benchmark with its reference, and explain those that cannot be."""
    with track("Testing", len(references), show=progress) as advance:
        found = agree_in_turn(inputs.scores, references, options, advance)
    correlated: dict[int, CorrelatedBenchmark] = {}
    untested: list[UntestedBenchmark] = []
    for place, values in enumerate(zip(*map(nulls, found), strict=True)):
        row = {**inputs.describe(place), **dict(zip(found._fields, values, strict=True))}
        if row["value"] is None:
            advise = sum(bool(earlier["add"]) for earlier in untested) < _MOST_ADVISED
            needed = options.models_needed
            untested.append(why_untested(inputs, place, references[place], needed, advise))
        else:
            correlated[place] = cast(CorrelatedBenchmark, row)
    return correlated, untested


def correlate_pairs(
    inputs: ScoreInputs, places: list[int], options: CorrelationOptions, *, progress: bool = False
) -> PairSquares:
    """Correlate every two of these benchmarks."""
    scores = inputs.scores[places]
    shared = overlaps(scores)
    pairs = np.argwhere(np.triu(shared >= options.models_needed, 1))
    with track("Comparing", len(pairs), show=progress) as advance:
        found = agree_both_ways(scores, pairs, options, advance)
    record = {"benchmarks": [inputs.describe(place) for place in places], "shared": shared.tolist()}
    for name in ("value", "low", "high", "p", "sampling_error"):
        square = np.full(shared.shape, None)
        square[*pairs.T] = square[*pairs.T[::-1]] = nulls(getattr(found, name))
        record[name] = square.tolist()
    return cast(PairSquares, record)


def peers(values: Floats, weights: Floats | None = None) -> PeerRecord | None:
    """Summarise correlations. Under two values, or equal ones, have no z-scores and give None."""
    if len(values) < 2 or np.ptp(values) < 1e-12:
        return None
    mean = float(np.average(values, weights=weights))
    sd = float(np.sqrt(np.cov(values, aweights=weights)))
    return {"mean": mean, "sd": sd, "cut": mean + THRESHOLD * sd}


def judge(
    rows: dict[int, CorrelatedBenchmark],
    references: Floats,
    reference: Reference,
    options: Settings,
) -> tuple[dict[int, RankedBenchmark], PeerRecord | None]:
    """Give each benchmark its z-score, verdict and rank, and sort the best first."""
    inputs, group = reference.inputs, _voters(rows, reference, options)
    ranked: dict[int, RankedBenchmark] = {}
    room, line = _RANKS_KEPT, line_of(group, by_interval=not options.upstream) if group else 0
    for place in sorted(rows, key=lambda place: not inputs.yours[place]):
        row = rows[place]
        verdict, firm = _verdict(row, line, options) if group else (None, None)
        more = _more_models(row, line, options) if verdict == "unclear" else None
        ranked[place] = {
            **row,  # type: ignore[typeddict-item]  # mypy wants the optional keys here
            "models": options.subset_size if options.is_window else row["shared"],
            "member": place in reference.places,
            "z": (row["value"] - group["mean"]) / group["sd"] if group else None,
            "verdict": verdict,
            "firm": firm,
            "more_models": more,
            "disagreements": [],
        }
        _add_ranks(ranked[place], inputs, place, references[place], every_model=room > 0)
        room -= row["shared"]

    def merit(place: int) -> tuple[float, float]:
        # Among many benchmarks of few models one is lucky, so this is the more cautious bound.
        value, (low, *_) = rows[place]["value"], _ends(rows[place])
        return round(value if options.upstream else low, 12), round(value, 12)

    ranked = {place: ranked[place] for place in sorted(rows, key=merit, reverse=True)}
    _add_standings(list(ranked.values()), list(map(merit, ranked)))
    return ranked, group


def _voters(
    rows: dict[int, CorrelatedBenchmark], reference: Reference, options: Settings
) -> PeerRecord | None:
    """Summarise the correlations that set the line."""
    columns, by_source = reference.inputs.table.columns, options.one_vote_per_source
    voters = [(columns[place].peer, row["value"]) for place, row in rows.items()]
    if by_source or (by_source is None and not options.upstream):
        # The catalog's alone do, or a user's other columns would move the line for each of them.
        theirs = [one for one, row in zip(voters, rows.values(), strict=True) if not row["yours"]]
        if replaced := reference.replaced():
            names, scores, references = zip(*replaced, strict=True)
            found = agree_in_turn(np.array(scores), np.array(references), options).value
            theirs += [one for one in zip(names, found, strict=True) if not np.isnan(one[1])]
        voters = theirs if len(theirs) >= FEW_PEERS else voters
    sources, values = [peer for peer, _ in voters], np.array([value for _, value in voters])
    if by_source is None:  # a few sources have no spread worth measuring against
        by_source = not options.upstream and len(set(sources)) >= FEW_PEERS
    if group := peers(values, votes(sources) if by_source else None):
        group["benchmarks"] = len(voters)
        group["sources"] = len(set(sources)) if by_source else None
    return group


def _verdict(row: CorrelatedBenchmark, line: float, options: Settings) -> tuple[Verdict, bool]:
    """Give a benchmark's verdict, and whether it holds over the correlation's whole interval."""
    low, high, at_least, at_most = _ends(row)
    if options.upstream:
        return "agrees" if row["value"] > line + 1e-12 else "disagrees", not low <= line <= high
    if at_least <= line <= at_most:
        return "unclear", False
    return "agrees" if at_least > line else "disagrees", not low <= line <= high


def _ends(row: CorrelatedBenchmark) -> tuple[float, ...]:
    """Give the ends of a correlation's intervals. Where there is none, anything is possible."""
    ends = (row["low"], row["high"], row["at_least"], row["at_most"])
    return (-1, 1, -1, 1) if None in ends else cast(tuple[float, ...], ends)


def _more_models(row: CorrelatedBenchmark, line: float, options: Settings) -> int | None:
    """Count the further models that would give a verdict, if the correlation stayed as it is.

    Ties and outliers make an interval as wide as the usual one of fewer models. They are assumed to
    go on doing so in the same proportion.
    """
    # The top 10 are 10 however many there are, and subsets too small for an interval stay so.
    if options.is_window or (row["low"] is None and options.subset_size):
        return None
    is_above = row["value"] > line
    end = 2 if is_above else 3
    sizes = _SIZES[: np.searchsorted(_SIZES, row["shared"] + MAX_MORE_MODELS) + 1]
    usual = usual_interval(row["value"], sizes, options.correlation)[end]
    enough = sizes[usual > line if is_above else usual < line]
    if not len(enough):
        return None
    worth = sizes[np.abs(usual - _ends(row)[end]).argmin()] if row["shared"] > 3 else 3
    more = max(1, math.ceil(row["shared"] * (enough[0] / worth - 1) - 1e-9))
    return more if more <= MAX_MORE_MODELS else None


def _add_standings(rows: Sequence[RankedBenchmark], merits: Sequence[object]) -> None:
    """Number sorted benchmarks, and give the best and the worst rank that the data leave open."""
    value = np.array([row["value"] for row in rows])
    low, high, *_ = np.array([_ends(row) for row in rows]).T
    # Bonferroni's correction for a benchmark's rivals, so that its range holds 95% of the time.
    margin = stretch(max(1, len(rows) - 1)) * np.hypot((value - low)[:, None], high - value)
    leads = value[:, None] - value > margin  # [leaders, followers]
    for i, row in enumerate(rows):
        row["rank"] = rank = 1 + merits.index(merits[i])
        row["best_rank"] = min(rank, 1 + int(leads[:, i].sum()))
        row["worst_rank"] = max(rank, len(rows) - int(leads[i].sum()))


def _add_ranks(
    row: RankedBenchmark, inputs: ScoreInputs, place: int, reference: Floats, *, every_model: bool
) -> None:
    """Record the shared models whose two ranks differ most, and if asked all of them."""
    models = np.flatnonzero(~np.isnan(inputs.scores[place] + reference))
    here, there = midranks(-np.stack([inputs.scores[place, models], reference[models]]))
    gaps = np.abs(here - there)
    names, written = inputs.table.models, inputs.table.scores[:, place]
    row["disagreements"] = [
        {
            "model": names[models[i]],
            "score": float(written[models[i]]),
            "rank": float(here[i]),
            "aggregate_rank": float(there[i]),
        }
        for i in np.argsort(-gaps, kind="stable")[:_DISAGREEMENTS]
        if gaps[i] > 0
    ]
    if every_model:
        shared = [names[model] for model in models.tolist()]
        row["ranks"] = {"models": shared, "own": here.tolist(), "aggregate": there.tolist()}
