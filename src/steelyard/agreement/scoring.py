"""Turn joined scores into correlations, z-scores and verdicts, or say why a benchmark has none.

Benchmarks are given by their `place`, the index of their row in `ScoreInputs.scores`.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from steelyard.agreement.aggregates import ENOUGH, Aggregator, peers, pick_models
from steelyard.agreement.correlation import Floats, agree, agree_both_ways, midranks, overlaps
from steelyard.agreement.data import ScoreInputs, find_all, find_repeats
from steelyard.agreement.options import (
    AggregateKind,
    CorrelationOptions,
    MemberOptions,
    Settings,
)
from steelyard.agreement.results import (
    AggregateRanking,
    CorrelatedBenchmark,
    PairSquares,
    PeerRecord,
    RankedBenchmark,
    UntestedBenchmark,
    nulls,
)
from steelyard.agreement.short_names import spelling_hint
from steelyard.agreement.tables.headings import summaries
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, count, quote
from steelyard.core.progress import track

SPARSE = 0.5
"""Past this share of empty cells, a win rate says more of a model's rivals than of the model."""
_RANKS_KEPT = 30_000
"""A Result keeps each model's two ranks for as many benchmarks as fit, the user's first."""
_DISAGREEMENTS = 5
_MOST_ADVISED = 20
_FEW_PEERS = 5
_RECENT_CATALOGS = ("livebench", "epoch")


@dataclass(frozen=True, eq=False)
class Reference:
    """The aggregate that benchmarks are tested against."""

    inputs: ScoreInputs
    places: list[int]
    """The benchmarks that are its members."""
    aggregator: Aggregator
    kind: AggregateKind
    min_members: int
    whole: Floats
    """[models], from all the members."""
    notes: list[str]

    def for_each_benchmark(self, *, progress: bool) -> Floats:
        """Give each benchmark's reference [benchmarks, models]: the aggregate of the others.

        Under the upstream protocol a member stays in the aggregate that tests it.
        """
        references = np.tile(self.whole, (len(self.inputs.scores), 1))
        if not self.inputs.options.upstream:
            with track("Leaving each member out", len(self.places), show=progress) as advance:
                for member, place in enumerate(self.places):
                    references[place] = self.aggregator.aggregate(self.kind, without=member)
                    advance(1)
        return references

    def settings(self) -> dict[str, Any]:
        """Give what the options that were left open came to, for the provenance."""
        return {"aggregate": self.kind, "min_members": self.min_members}

    def record(self) -> AggregateRanking:
        """Describe the aggregate for a Result's details."""
        table = self.inputs.table
        best_first = np.argsort(-self.whole, kind="stable")[: (~np.isnan(self.whole)).sum()]
        return {
            "members": [table.benchmarks[place] for place in self.places],
            "empty_share": self.aggregator.empty_share,
            "scores": {table.models[model]: float(self.whole[model]) for model in best_first},
        }


def build_reference(inputs: ScoreInputs, options: MemberOptions) -> Reference:
    """Choose the members, and merge them into one ranking of models."""
    names = inputs.table.benchmarks
    places, notes = _members(inputs, options)
    scores = _member_scores(inputs, places)
    if not options.upstream:
        # A member that orders nobody would only pull its models towards the middle.
        varies = np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)
        if flat := [names[place] for place in np.compress(~varies, places)]:
            notes.append(f"Left out of the aggregate, with one score for all: {listing(flat)}.")
        places, scores = np.compress(varies, places).tolist(), scores[varies]
        if not places:
            raise SteelyardError(
                f"There is nothing to build an aggregate from: {listing(flat)} "
                f"{'is' if len(flat) == 1 else 'are'} constant, with one score for every model."
            )
    asked = inputs.catalog.min_members if options.min_members is None else options.min_members
    least = max(1, min(asked or 1, len(places)))
    aggregator = Aggregator(scores, least, tie=0 if options.upstream else 0.5)
    if not aggregator.counted.any():
        raise SteelyardError(
            f"The aggregate is empty: {aggregator.models.sum()} models have scores in {least} of "
            f"its {len(places)} members. Lower --min-members, or choose other --members."
        )
    if idle := [names[place] for place in np.compress(~aggregator.counted, places)]:
        notes.append(f"Members with under two of the aggregate's models: {listing(idle)}.")
    kind = options.aggregate
    if kind == "auto":
        is_sparse = aggregator.empty_share > SPARSE and not options.upstream
        kind = "bradley-terry" if is_sparse else "mean-win-rate"
    return Reference(inputs, places, aggregator, kind, least, aggregator.aggregate(kind), notes)


def _members(inputs: ScoreInputs, options: MemberOptions) -> tuple[list[int], list[str]]:
    """Find the benchmarks that make the aggregate, with notes on those that were left out."""
    table = inputs.table
    everything = options.members == ("all",) and table.find("all") is None
    if not everything and (places := find_all(table, options.members)):
        return sorted(places), []
    if everything or not inputs.catalog.members:
        known = [table.find(dropped["benchmark"]) for dropped in inputs.joined.dropped]
        if not inputs.yours.all():
            return [i for i, yours in enumerate(inputs.yours) if not yours or i in known], []
        # A column of averages would bring each benchmark into the aggregate that tests it.
        sums = set() if options.upstream else summaries(table.benchmarks)
        parts = [i for i, name in enumerate(table.benchmarks) if name not in sums]
        if sums and len(parts) > 1:
            return parts, [f"Left out of the aggregate, as summaries: {listing(sorted(sums))}."]
        return list(range(len(table.columns))), []
    found = {name: table.find(name) for name in inputs.catalog.members}
    absent = [name for name, place in found.items() if place is None]
    notes = [f"The catalog lacks the usual members {listing(absent)}."] if absent else []
    return sorted({place for place in found.values() if place is not None}), notes


def _member_scores(inputs: ScoreInputs, places: list[int]) -> Floats:
    """Take the members' scores. Where a user's column replaces one, the catalog's copy counts."""
    scores = inputs.scores[places]
    if inputs.joined.dropped and inputs.yours[places].any():
        full = inputs.with_repeats
        theirs = full.select([i for i, column in enumerate(full.columns) if not column.from_user])
        repeats = find_repeats(theirs, inputs.catalog.members)
        for row in np.flatnonzero(inputs.yours[places]):
            copy = theirs.find(inputs.table.benchmarks[places[row]])
            if copy is not None:
                scores[row] = theirs.oriented[:, repeats.get(copy, copy)]
    return scores


def correlate_with(
    inputs: ScoreInputs, references: Floats, options: CorrelationOptions, *, progress: bool
) -> tuple[dict[int, CorrelatedBenchmark], list[UntestedBenchmark]]:
    """Correlate each benchmark with its reference, and explain those that cannot be."""
    pairs = np.arange(2 * len(references)).reshape(2, -1).T
    with track("Testing", len(references), show=progress) as advance:
        found = agree(np.vstack([inputs.scores, references]), pairs, options, advance)
    correlated: dict[int, CorrelatedBenchmark] = {}
    untested: list[UntestedBenchmark] = []
    for place, values in enumerate(zip(*map(nulls, found), strict=True)):
        row = {**inputs.describe(place), **dict(zip(found._fields, values, strict=True))}
        if row["value"] is None:
            advise = sum(bool(earlier["add"]) for earlier in untested) < _MOST_ADVISED
            needed = options.models_needed
            untested.append(_why_untested(inputs, place, references[place], needed, advise))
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


def judge(
    inputs: ScoreInputs,
    rows: dict[int, CorrelatedBenchmark],
    references: Floats,
    members: Collection[int],
    options: Settings,
) -> tuple[dict[int, RankedBenchmark], PeerRecord | None]:
    """Give each benchmark its z-score and its verdict, and sort the highest correlation first."""
    sizes = Counter(row["source"] for row in rows.values())
    weights = np.array([1 / sizes[row["source"]] for row in rows.values()])
    values = np.array([row["value"] for row in rows.values()])
    group = peers(values, weights if options.one_vote_per_source else None)
    ranked: dict[int, RankedBenchmark] = {}
    room = _RANKS_KEPT
    for place in sorted(rows, key=lambda place: not inputs.yours[place]):
        row = rows[place]
        verdict, firm = _verdict(row, group, len(rows), options) if group else (None, None)
        ranked[place] = {
            **row,  # type: ignore[typeddict-item]  # mypy wants the optional `ranks` here
            "member": place in members,
            "z": (row["value"] - group["mean"]) / group["sd"] if group else None,
            "verdict": verdict,
            "firm": firm,
            "disagreements": [],
        }
        _add_ranks(ranked[place], inputs, place, references[place], every_model=room > 0)
        room -= row["shared"]
    order = sorted(rows, key=lambda place: -round(rows[place]["value"], 12))
    return {place: ranked[place] for place in order}, group


def _verdict(
    row: CorrelatedBenchmark, group: PeerRecord, benchmarks: int, options: Settings
) -> tuple[Literal["agrees", "disagrees"] | None, bool | None]:
    """Give a benchmark's verdict, and whether it holds over the correlation's whole interval."""
    low, high = row["low"], row["high"]
    agrees = row["value"] > group["cut"] + 1e-12
    firm = low is not None and high is not None and not low <= group["cut"] <= high
    if not options.upstream:
        # A z-score is only a place among peers, which may be few, or all noise. Among three good
        # benchmarks one may fall below the line, and among three bad ones none may.
        is_related = low is not None and low > 0
        is_shown = is_related if agrees else firm or not is_related
        if benchmarks < _FEW_PEERS and not is_shown:
            return None, None
        firm = firm and (is_related or not agrees)
    return "agrees" if agrees else "disagrees", firm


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


def account_for_models(
    inputs: ScoreInputs, references: Floats, tested: Sequence[int]
) -> dict[str, list[str]]:
    """List each of the user's models under the word that says what became of it."""
    scored = ~np.isnan(inputs.scores)
    shared = scored & ~np.isnan(references) & inputs.yours[:, None]  # [benchmarks, models]
    used, in_aggregate = shared[list(tested)].sum(axis=0), shared.sum(axis=0)
    found: dict[str, list[str]] = {"used": [], "untested": [], "outside": [], "unknown": []}
    for model in np.flatnonzero(scored[inputs.yours].any(axis=0)).tolist():
        name = inputs.table.models[model]
        if in_aggregate[model]:
            found["used" if used[model] else "untested"].append(name)
        else:
            found["unknown" if name in inputs.joined.unmatched else "outside"].append(name)
    return found


def ranking_cautions(
    rows: list[RankedBenchmark], untested: list[UntestedBenchmark], group: PeerRecord | None
) -> list[str]:
    """Warn of the user's benchmarks that were not tested, and of verdicts that rest on little."""
    yours = [row for row in untested if row["yours"]]
    cautions = [f"Not tested: {explanation(row)}" for row in yours[:5]]
    if yours[5:]:
        cautions.append(f"Not tested either: {listing(row['name'] for row in yours[5:])}.")
    if few := [row["name"] for row in rows if row["yours"] and row["shared"] < ENOUGH]:
        cautions.append(
            f"Under {ENOUGH} models are shared with the aggregate by {listing(few)}, so the "
            "verdict is weak. `steelyard agreement recommend` says which models to add."
        )
    if group is None:
        cautions.append(
            "There are no z-scores: they need two benchmarks whose correlations differ."
        )
    elif len(rows) < _FEW_PEERS:
        cautions.append(
            f"The z-scores compare only {len(rows)} benchmarks with each other. Read the "
            "correlations and their intervals instead."
        )
    return cautions


def require_a_result(
    inputs: ScoreInputs,
    rows: list[CorrelatedBenchmark],
    untested: list[UntestedBenchmark],
    models: dict[str, list[str]],
) -> None:
    """Raise, with the likeliest causes, if none of the user's benchmarks could be tested."""
    if any(row["yours"] or not inputs.user_tables for row in rows):
        return
    # A constant column comes first: it is why its neighbours have nothing to be tested against.
    wanted = [row for row in untested if row["yours"] or not inputs.user_tables]
    wanted.sort(key=lambda row: ("constant" not in row["reason"], not row["add"], -row["shared"]))
    text = "Nothing to test: " + " ".join(map(explanation, wanted[:2]))
    if len(wanted) > 2:
        text += f" {len(wanted) - 2:,} more cannot be tested either."
    if inputs.catalog.tables and (outside := models["outside"]):
        text += f" Known, but scored by too few of the aggregate's members: {listing(outside)}."
    if unknown := models["unknown"]:
        text += f" Unknown to the catalog {inputs.catalog.name}: {listing(unknown, 12)}."
    if _are_mostly_unknown(inputs) and inputs.catalog.name not in _RECENT_CATALOGS:
        recent = " and ".join(_RECENT_CATALOGS)
        text += f" Newer models are in the catalogs {recent}: see --catalog."
    raise SteelyardError(text + spelling_hint(inputs.joined.unmatched))


def explanation(row: UntestedBenchmark) -> str:
    """Say why a benchmark was not tested, and which models would put that right."""
    advice = f" Add scores for {listing(row['add'], ENOUGH)}." if row["add"] else ""
    return f"{quote(row['name'])} {row['reason']}.{advice}"


def _why_untested(
    inputs: ScoreInputs, place: int, reference: Floats, needed: int, advise: bool
) -> UntestedBenchmark:
    scores = inputs.scores[place]
    scored, held = ~np.isnan(scores), ~np.isnan(reference)
    both = scored & held
    n, add = int(both.sum()), []
    if scored.sum() > 1 and np.ptp(scores[scored]) == 0:
        reason = f"is constant: all its {scored.sum()} models have the same score"
    elif not held.any():
        reason = "has no other benchmark to be tested against"
    elif n < needed:
        reason = f"shares {count(n, 'model')} with the aggregate, and {needed} are needed"
        if advise and inputs.yours[place] and not _are_mostly_unknown(inputs):
            add = _models_to_add(inputs, place, reference, max(needed, ENOUGH) - n)
    elif np.ptp(scores[both]) == 0:
        reason = f"is constant on the {n} models that it shares with the aggregate"
    elif np.ptp(reference[both]) == 0:
        reason = f"shares {n} models with the aggregate, which is constant on them"
    else:
        reason = "or the aggregate is constant on the models that this strategy takes"
    return {**inputs.describe(place), "shared": n, "reason": reason, "add": add}


def unpaired(
    inputs: ScoreInputs, places: list[int], squares: PairSquares, needed: int
) -> list[UntestedBenchmark]:
    """Explain each benchmark of a matrix that could be correlated with no other."""
    rows: list[UntestedBenchmark] = []
    shared = squares["shared"]
    for i, place in enumerate(places):
        if any(value is not None for value in squares["value"][i]):
            continue
        most, _, partner = max((n, shared[j][j], j) for j, n in enumerate(shared[i]) if j != i)
        add = []
        if most < needed:
            reason = f"shares at most {most} models with another benchmark, and {needed} are needed"
            if inputs.yours[place]:
                reference = inputs.scores[places[partner]]
                add = _models_to_add(inputs, place, reference, max(needed, ENOUGH) - most)
        elif np.nanmin(inputs.scores[place]) == np.nanmax(inputs.scores[place]):
            reason = "is constant: all its models have the same score"
        else:
            reason = "or its partner is constant on the models that they share"
        rows.append({**inputs.describe(place), "shared": most, "reason": reason, "add": add})
    return rows


def _are_mostly_unknown(inputs: ScoreInputs) -> bool:
    """Tell whether the catalog lacks most of the user's models, and so is the wrong catalog."""
    yours = (~np.isnan(inputs.scores[inputs.yours])).any(axis=0).sum()
    return bool(2 * len(inputs.joined.unmatched) > yours)


def _models_to_add(inputs: ScoreInputs, place: int, reference: Floats, wanted: int) -> list[str]:
    present = ~np.isnan(inputs.scores)
    everyone = np.ones_like(present[place])
    picks = pick_models(np.delete(present, place, 0), reference, present[place], everyone, wanted)
    return [inputs.table.models[pick] for pick in picks]
