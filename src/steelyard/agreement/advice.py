"""Say what became of a user's models, why a benchmark has no verdict, and which models to add."""

from collections.abc import Sequence

import numpy as np

from steelyard.agreement import cures
from steelyard.agreement.correlation import Floats, Mask, midranks
from steelyard.agreement.data import ScoreInputs
from steelyard.agreement.options import ENOUGH, FEW_PEERS, TIERS
from steelyard.agreement.results import (
    CorrelatedBenchmark,
    PairSquares,
    PeerRecord,
    RankedBenchmark,
    UntestedBenchmark,
)
from steelyard.agreement.short_names import lineage, spelling_hint
from steelyard.agreement.tables.table import listing, numbered
from steelyard.core.errors import SteelyardError, count, quote

_ERA_MARGIN_DAYS = 183


class NothingToTest(SteelyardError):
    """None of the user's benchmarks could be tested. It carries what became of their names."""

    def __init__(self, message: str, inputs: ScoreInputs | None = None) -> None:
        super().__init__(message)
        self.catalog = inputs.catalog.name if inputs else ""
        self.unmatched = inputs.joined.unmatched if inputs else {}
        self.matches = inputs.matches if inputs else {}


def account_for_models(
    inputs: ScoreInputs, references: Floats, tested: Sequence[int]
) -> dict[str, list[str]]:
    """List each of the user's models under the word that says what became of it."""
    scored = ~np.isnan(inputs.scores)
    shared = scored & ~np.isnan(references) & inputs.yours[:, None]  # [benchmarks, models]
    used, in_aggregate = shared[list(tested)].sum(axis=0), shared.sum(axis=0)
    found: dict[str, list[str]] = {"used": [], "untested": [], "outside": [], "unknown": []}
    for model in np.flatnonzero(inputs.your_models).tolist():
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
            f"Under {ENOUGH} models are shared with the aggregate by {listing(few)}, which "
            f"is few.{cures.MORE_MODELS}"
        )
    if group is None:
        cautions.append(
            "There are no z-scores: they need two benchmarks whose correlations differ."
        )
    elif len(rows) < FEW_PEERS:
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
    said = [f"{quote(row['name'])} {row['reason']}." for row in wanted[:2]]
    if len(wanted) > 2:
        said.append(f"{len(wanted) - 2:,} more cannot be tested either.")
    if inputs.catalog.tables and inputs.user_tables and wanted[0]["reason"].startswith("shares"):
        said += _account_for_too_few(inputs, models)
    if add := wanted[0]["add"]:
        said.append(_advice(add))
    raise NothingToTest(f"Nothing to test: {' '.join(filter(None, said))}", inputs)


def _account_for_too_few(inputs: ScoreInputs, models: dict[str, list[str]]) -> list[str]:
    """Tell the names that matched nothing from the models that are known but too few."""
    name, outside = inputs.catalog.name, models["outside"]
    said = []
    if others := [f"{n} in {one}" for one, n in inputs.choice.overlaps.items() if one != name]:
        shared = inputs.choice.overlaps[name]
        said.append(f"Your models in each aggregate: {shared} in {name}, {', '.join(others)}.")
    all_match = f"Every name in your table matches a model of the catalog {name}."
    said += unknown_names(inputs) or [all_match]
    if outside:
        said.append(f"Known, but scored by too few of the aggregate's members: {listing(outside)}.")
    if _are_mostly_unknown(inputs):
        if inputs.options.catalog is not None or inputs.options.upstream:
            said.append(cures.RECENT * (name != "recent"))
        if inputs.yours.sum() > 1:
            said.append(cures.NO_CATALOG.strip())
    return said


def unknown_names(inputs: ScoreInputs) -> list[str]:
    """Write a sentence on the user's names that the catalog lacks, if there are any."""
    if not (unknown := inputs.joined.unmatched):
        return []
    return [
        f"Names that match no model of the catalog {inputs.catalog.name} ({len(unknown):,} of your "
        f"{inputs.your_models.sum():,}): {listing(unknown, 12)}.{spelling_hint(unknown)}"
    ]


def _advice(add: Sequence[str]) -> str:
    return f"Models that you have not run, and that would help most: {listing(add, ENOUGH)}."


def explanation(row: UntestedBenchmark) -> str:
    """Say why a benchmark was not tested, and which models would put that right."""
    advice = f" {_advice(row['add'])}" if row["add"] else ""
    return f"{quote(row['name'])} {row['reason']}.{advice}"


def why_untested(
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
        if advise and inputs.yours[place]:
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
    return bool(2 * len(inputs.joined.unmatched) > inputs.your_models.sum())


def _models_to_add(inputs: ScoreInputs, place: int, reference: Floats, wanted: int) -> list[str]:
    if _are_mostly_unknown(inputs):
        return []
    present = ~np.isnan(inputs.scores)
    era = same_era(inputs)
    if era is None:
        # Without dates, models far weaker than the user's are taken to be older.
        tier = tiers(reference)
        yours = tier[inputs.your_models & ~np.isnan(tier)]
        era = tier <= (np.quantile(yours, 0.75) + 1 if len(yours) else TIERS)
    # The user may have run a model under a name that did not match.
    suggested = [name for near in inputs.joined.unmatched.values() for name in near]
    allowed = ~np.isin(inputs.table.models, suggested)
    others, reference = np.delete(present, place, 0), np.where(era, reference, np.nan)
    picks = pick_models(inputs.table.models, others, reference, present[place], allowed, wanted)
    return [inputs.table.models[pick] for pick in picks]


def same_era(inputs: ScoreInputs) -> Mask | None:
    """Mark the models that came out when the user's did, or give None if that is not known.

    The era begins at the first quartile of their dates, so that one old baseline does not stretch
    it, and it has half a year's margin at each end.
    """
    released, days = inputs.catalog.released, np.full(len(inputs.table.models), np.nan)
    for row, model in enumerate(inputs.table.models if released else ()):
        names = [*inputs.matches.get(model, ()), *inputs.joined.merged.get(model, [model])]
        days[row] = min((released[n].toordinal() for n in names if n in released), default=np.nan)
    yours = days[inputs.your_models & ~np.isnan(days)]
    if not len(yours):
        return None
    start, end = np.quantile(yours, [0.25, 1])
    return (days >= start - _ERA_MARGIN_DAYS) & (days <= end + _ERA_MARGIN_DAYS)


def tiers(aggregate: Floats) -> Floats:
    """Find which fifth of the aggregate each model is in: 0 for the best, NaN outside it."""
    held = ~np.isnan(aggregate)
    found = np.full(len(aggregate), np.nan)
    if held.any():
        found[held] = (midranks(-aggregate[held]) - 0.5) * TIERS // held.sum()
    return found


def pick_models(
    names: Sequence[str],
    present: Mask,
    aggregate: Floats,
    evaluated: Mask,
    allowed: Mask,
    count: int,
) -> list[int]:
    """Pick models that span the aggregate and give many references `ENOUGH` shared models.

    `present` is [references, models]. Each pick comes from a tier with the fewest models so far,
    and is the one that most helps the references still short, those nearest to enough first.
    Another effort or snapshot of a chosen model says little that is new, so it comes last.
    """
    tier = tiers(aggregate)
    chosen, free = evaluated.copy(), allowed & ~evaluated & ~np.isnan(tier)
    place = np.nan_to_num(tier, nan=TIERS).astype(int)
    scored, picks = present.astype(float), []
    breadth, (_, kin) = scored.sum(0), numbered(map(lineage, names))
    for left in range(min(count, int(free.sum())), 0, -1):
        shared = scored @ chosen
        in_reach = (shared < ENOUGH) & (shared + np.minimum(scored @ free, left) >= ENOUGH)
        gain = (in_reach * (1 + shared)) @ scored
        crowd = np.bincount(place[chosen], minlength=TIERS + 1)[place]
        pick = int(np.lexsort((-breadth, -gain, crowd, np.isin(kin, kin[chosen]), ~free))[0])
        chosen[pick], free[pick] = True, False
        picks.append(pick)
    return picks
