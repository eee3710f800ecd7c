"""Every benchmark against the aggregate: correlations, z-scores and verdicts."""

from collections import Counter
from typing import Any

import numpy as np

from steelyard.agreement import analyses as diagnostics
from steelyard.agreement import untested
from steelyard.agreement.analyses import analyse
from steelyard.agreement.data import ScoreInputs, Tables, load_inputs
from steelyard.agreement.records import agreement_rows, measure_settings, score_of
from steelyard.agreement.reference import build_reference
from steelyard.agreement.settings import Settings
from steelyard.agreement.stats.aggregates import ENOUGH, Peers, peers
from steelyard.agreement.stats.correlation import Floats
from steelyard.agreement.stats.pairs import agree
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.progress import track
from steelyard.core.result import Result

Row = dict[str, Any]

_RANKS_KEPT = 30_000
"""A Result keeps each model's two ranks for as many benchmarks as fit, the user's first."""
_ADVISED = 20
_FEW_PEERS = 5


def rank(
    table: Tables = None, *, analyses: bool = False, progress: bool = False, **settings: Any
) -> Result:
    """Test the benchmarks of `table` and of a catalog against an aggregate of benchmarks.

    `table` is a file, a `ScoreTable`, several of them or none, and `settings` are the fields of
    `Settings`. With `analyses`, the Result also holds the heat maps and the paper's analyses.
    """
    inputs = load_inputs(table, Settings(**settings))
    reference = build_reference(inputs)
    references = reference.for_each(progress=progress)
    rows, missed = _test(inputs, references, progress)
    models = diagnostics.account_for_models(inputs, references, list(rows))
    _require_a_result(inputs, list(rows.values()), missed, models)
    group = _peers(list(rows.values()), inputs.settings.one_vote_per_source)
    room = _RANKS_KEPT
    for place in sorted(rows, key=lambda place: not inputs.yours[place]):
        row = rows[place]
        row |= {"member": place in reference.places, **_standing(row, group)}
        if group and not inputs.settings.upstream:
            row |= _as_far_as_shown(row, len(rows))
        row |= diagnostics.compare_ranks(inputs, place, references[place], every=room > 0)
        room -= row["shared"]

    order = sorted(rows, key=lambda place: -round(rows[place]["value"], 12))
    ranked = [rows[place] for place in order]
    suite = np.flatnonzero(inputs.yours).tolist() or reference.places
    details = {
        "kind": "rank",
        "benchmarks": ranked,
        "untested": missed,
        "your_models": models,
        "peers": group and {**group._asdict(), "cut": group.cut},
        "aggregate": reference.record(),
        "diversity": diagnostics.suite_diversity(inputs, suite),
        "separability": diagnostics.separabilities(inputs),
        **inputs.record(),
        "warnings": [warn(text) for text in _cautions(inputs, ranked, missed, group)],
    }
    details["notes"] += reference.notes
    if opposed := [r["name"] for r in ranked if r["yours"] and (r["high"] or 0) < 0]:
        details["notes"].append(
            f"Weaker models score better in {listing(opposed)}. Check which direction is better."
        )
    if analyses:
        details["analyses"] = analyse(inputs, order, references, reference.places)
    used = measure_settings(inputs.settings.measure) | reference.settings()
    used["one_vote_per_source"] = inputs.settings.one_vote_per_source
    return Result(
        benchmark="agreement",
        scores={row["name"]: score_of(row) for row in ranked},
        details=details,
        provenance=inputs.provenance("rank", used),
    )


def _test(
    inputs: ScoreInputs, references: Floats, progress: bool
) -> tuple[dict[int, Row], list[Row]]:
    count = len(references)
    pairs = np.arange(2 * count).reshape(2, -1).T
    with track("Testing", count, show=progress) as advance:
        found = agree(
            np.vstack([inputs.scores, references]), pairs, inputs.settings.measure, advance
        )
    rows: dict[int, Row] = {}
    missed: list[Row] = []
    for place, row in enumerate(agreement_rows(found)):
        if row["value"] is None:
            advise = sum(bool(earlier["add"]) for earlier in missed) < _ADVISED
            missed.append(untested.explain(inputs, place, references[place], advise=advise))
        else:
            rows[place] = inputs.describe(place) | row
    return rows, missed


def _require_a_result(
    inputs: ScoreInputs, rows: list[Row], missed: list[Row], models: dict[str, list[str]]
) -> None:
    if any(row["yours"] or not inputs.own for row in rows):
        return
    # A constant column is the cause of its neighbours' having nothing to be tested against.
    wanted = [row for row in missed if row["yours"] or not inputs.own]
    wanted.sort(key=lambda row: ("constant" not in row["reason"], not row["add"], -row["shared"]))
    more = f" {len(wanted) - 2:,} more cannot be tested either." if len(wanted) > 2 else ""
    reasons = " ".join(map(untested.message, wanted[:2]))
    hint = untested.catalog_hint(inputs, models) if inputs.catalog.tables else ""
    hint += untested.spelling_hint(inputs.joined.unmatched)
    raise SteelyardError(f"Nothing to test: {reasons}{more}{hint}")


def _peers(rows: list[Row], one_vote_per_source: bool) -> Peers | None:
    sizes = Counter(row["source"] for row in rows)
    weights = np.array([1 / sizes[row["source"]] for row in rows]) if one_vote_per_source else None
    return peers(np.array([row["value"] for row in rows]), weights)


def _standing(row: Row, group: Peers | None) -> Row:
    """A verdict is firm if it holds over the correlation's whole interval."""
    if group is None:
        return {"z": None, "verdict": None, "firm": None}
    return {
        "z": group.z(row["value"]),
        "verdict": "agrees" if row["value"] > group.cut + 1e-12 else "disagrees",
        "firm": row["low"] is not None and not row["low"] <= group.cut <= row["high"],
    }


def _as_far_as_shown(row: Row, benchmarks: int) -> Row:
    """A z-score is only a place among peers, which may be few, or all noise.

    Among three good benchmarks one may fall below the line, and among three bad ones none may.
    """
    is_related = row["low"] is not None and row["low"] > 0
    if row["verdict"] == "agrees":
        is_shown, firm = is_related, row["firm"] and is_related
    else:
        is_shown, firm = row["firm"] or not is_related, row["firm"]
    if benchmarks < _FEW_PEERS and not is_shown:
        return {"verdict": None, "firm": None}
    return {"firm": firm}


def _cautions(
    inputs: ScoreInputs, rows: list[Row], missed: list[Row], group: Peers | None
) -> list[str]:
    own = [row for row in missed if row["yours"]]
    cautions = [f"Not tested: {untested.message(row)}" for row in own[:5]]
    if own[5:]:
        cautions.append(f"Not tested either: {listing(row['name'] for row in own[5:])}.")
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
