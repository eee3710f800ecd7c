"""Run the four commands: `rank`, `matrix`, `recommend` and `clean`."""

import os
from collections import Counter
from itertools import chain

import numpy as np

from steelyard.agreement import advice, scoring
from steelyard.agreement.analyses import analyse, separabilities, suite_diversity
from steelyard.agreement.correlation import Mask
from steelyard.agreement.data import ScoreInputs, UserTable, UserTables, find_all
from steelyard.agreement.meanings import find_meanings
from steelyard.agreement.names import match_names
from steelyard.agreement.options import (
    ENOUGH,
    MatrixOptions,
    ReadOptions,
    RecommendOptions,
    Settings,
)
from steelyard.agreement.reference import build_reference, load_inputs
from steelyard.agreement.results import (
    AgreementMatrix,
    BenchmarkRanking,
    CleanedDetails,
    CleanedTable,
    MatrixDetails,
    RankingDetails,
    Recommendation,
    RecommendationDetails,
    RecommendedModel,
    nulls,
)
from steelyard.agreement.tables.reading import read_scores
from steelyard.agreement.tables.table import ScoreTable, listing
from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path, decode, read_bytes
from steelyard.core.options import accepts
from steelyard.core.result import Provenance, Score
from steelyard.core.tables import table_name

MAX_IN_MATRIX = 500
_ALLOWED_MB = 4


@accepts(Settings)
def rank(
    table: UserTables = None, *, analyses: bool = False, progress: bool = False, options: Settings
) -> BenchmarkRanking:
    """Test each benchmark of `table` and of a catalog against an aggregate of benchmarks.

    `table` is a file, a DataFrame, a `ScoreTable`, several of them or none. With `analyses`, the
    Result also holds the heat maps and the paper's analyses that a report shows.
    """
    inputs = load_inputs(table, options)
    reference = build_reference(inputs, options)
    references = reference.for_each_benchmark(progress=progress)
    correlated, untested = scoring.correlate_with(inputs, references, options, progress=progress)
    models = advice.account_for_models(inputs, references, list(correlated))
    advice.require_a_result(inputs, list(correlated.values()), untested, models)
    judged, peers = scoring.judge(correlated, references, reference, options)
    ranked, notes = list(judged.values()), [*reference.notes, *reference.notes_on_copies()]
    if opposed := [row["name"] for row in ranked if row["yours"] and (row["high"] or 0) < 0]:
        check = "Check which direction is better."
        notes = [*notes, f"Weaker models score better in {listing(opposed)}. {check}"]
    cautions = advice.ranking_cautions(ranked, untested, peers)
    suite = np.flatnonzero(inputs.yours).tolist() or reference.places
    details: RankingDetails = {
        "kind": "rank",
        "benchmarks": ranked,
        "untested": untested,
        "your_models": models,
        "peers": peers,
        "aggregate": reference.record(),
        "diversity": suite_diversity(inputs, suite),
        "separability": separabilities(inputs),
        **inputs.record(notes, cautions),  # type: ignore[typeddict-item]  # `analyses` is optional
    }
    if analyses:
        details["analyses"] = analyse(inputs, list(judged), references, reference.places, options)
    return BenchmarkRanking(
        benchmark="agreement",
        scores={r["name"]: Score(value=r["value"], low=r["low"], high=r["high"]) for r in ranked},
        details=details,
        provenance=inputs.provenance("rank", {"k": options.subset_size} | reference.settings()),
    )


@accepts(MatrixOptions)
def matrix(
    table: UserTables = None, *, progress: bool = False, options: MatrixOptions
) -> AgreementMatrix:
    """Correlate every two benchmarks of `table`, which is as in `rank`, and of a catalog."""
    inputs = load_inputs(table, options)
    places = sorted(find_all(inputs.table, options.only)) or list(range(len(inputs.scores)))
    if not 2 <= len(places) <= MAX_IN_MATRIX:
        raise SteelyardError(
            f"A matrix takes from 2 to {MAX_IN_MATRIX} benchmarks, not {len(places):,}. "
            "Choose them with --only and --catalog."
        )
    squares = scoring.correlate_pairs(inputs, places, options, progress=progress)
    names = [benchmark["name"] for benchmark in squares["benchmarks"]]
    scores = {
        f"{names[i]} vs {names[j]}": Score(
            value=value, low=squares["low"][i][j], high=squares["high"][i][j]
        )
        for i, row in enumerate(squares["value"])
        for j, value in enumerate(row)
        if i < j and value is not None
    }
    untested = advice.unpaired(inputs, places, squares, options.models_needed)
    reasons = [advice.explanation(row) for row in untested if row["yours"]]
    yours = [place for place in places if inputs.yours[place]]
    if not scores or 0 < len(yours) == len(reasons):
        no_pair = f"no two benchmarks share {options.models_needed} models that they tell apart."
        said = [*(reasons[:3] or [no_pair]), *advice.unknown_names(inputs)]
        raise SteelyardError(f"Nothing to test: {' '.join(said)}")
    details: MatrixDetails = {
        "kind": "matrix",
        **squares,
        "untested": untested,
        "diversity": suite_diversity(inputs, yours or places),
        "separability": separabilities(inputs),
        **inputs.record([], [f"Not tested: {reason}" for reason in reasons[:5]]),
    }
    provenance = inputs.provenance("matrix", {"k": options.subset_size})
    return AgreementMatrix(
        benchmark="agreement", scores=scores, details=details, provenance=provenance
    )


@accepts(RecommendOptions)
def recommend(table: UserTables = None, *, options: RecommendOptions) -> Recommendation:
    """Choose the models to add to `table`, so that it can be compared with most of a catalog.

    `table` is as in `rank`. `allowed` may also be a list of names.
    """
    inputs = load_inputs(table, options)
    reference = build_reference(inputs, options)
    # Upstream counts a benchmark once for every source that repeats it.
    source = inputs.with_repeats if options.upstream else inputs.table
    yours = np.array([column.from_user for column in source.columns]) & bool(inputs.catalog.tables)
    scored = ~np.isnan(source.scores.T)  # [benchmarks, models]
    present, evaluated = scored[~yours], scored[yours].any(0)
    may_run, cautions = _allowed_models(inputs, options)
    breadth, aggregate, notes = present.sum(0), reference.whole, reference.notes
    if options.upstream:
        order = np.argsort(-breadth, kind="stable")
        picks = order[(may_run & ~evaluated)[order]][: options.count].tolist()
    else:
        if options.allowed is None and (era := advice.same_era(inputs)) is not None:
            aggregate = np.where(era, aggregate, np.nan)
            notes = [*notes, "Only models that came out at about the time of yours are chosen."]
        picks = advice.pick_models(
            source.models, present, aggregate, evaluated, may_run, options.count
        )
    if not picks:
        raise SteelyardError(
            "There is no model to recommend: each one in the aggregate is already in your table"
            + ("." if options.allowed is None else ", or is not allowed.")
        )
    if len(picks) < options.count:
        cautions.append(f"Only {len(picks)} models are left to choose from, not {options.count}.")

    shared = present[:, evaluated].sum(1, keepdims=True)
    reached = (np.hstack([shared, shared + present[:, picks].cumsum(1)]) >= ENOUGH).sum(0).tolist()
    tier = nulls(advice.tiers(aggregate) + 1)
    rows: list[RecommendedModel] = [
        {
            "name": source.models[pick],
            "benchmarks": int(breadth[pick]),
            "tier": tier[pick] and int(tier[pick]),
            "references_reached": after,
        }
        for pick, after in zip(picks, reached[1:], strict=True)
    ]
    details: RecommendationDetails = {
        "kind": "recommend",
        "models": rows,
        "references": len(present),
        "references_reached": reached[0],
        "evaluated": int((evaluated & (breadth > 0)).sum()),
        "aggregate": reference.record(),
        **inputs.record(notes, cautions),
    }
    in_files = isinstance(options.allowed, str | os.PathLike | None)
    return Recommendation(
        benchmark="agreement",
        scores={row["name"]: Score(value=row["benchmarks"]) for row in rows},
        details=details,
        provenance=inputs.provenance("recommend", reference.settings(), in_files=in_files),
    )


@accepts(ReadOptions)
def clean(table: UserTable, *, options: ReadOptions) -> CleanedTable:
    """Read a table of scores, and give it back as it was understood."""
    data = None if isinstance(table, ScoreTable) else str(table_name(table))
    read = table if isinstance(table, ScoreTable) else read_scores(table, options=options)
    details: CleanedDetails = {
        "models": list(read.models),
        "benchmarks": [
            {"name": c.name, "source": c.source, "tag": c.tag, "lower_is_better": c.lower_is_better}
            for c in read.columns
        ],
        "scores": nulls(read.scores),
        "standard_errors": None if read.errors is None else nulls(read.errors),
        "notes": list(read.notes),
    }
    provenance = Provenance(data=data, protocol=options.protocol)
    return CleanedTable(
        benchmark="agreement-table", scores={}, details=details, provenance=provenance
    )


def _allowed_models(inputs: ScoreInputs, options: RecommendOptions) -> tuple[Mask, list[str]]:
    """Mark the models that the user can run, and warn of those that no table has."""
    models, allowed = inputs.table.models, options.allowed
    if allowed is None:
        return np.ones(len(models), dtype=bool), []
    if isinstance(allowed, str | os.PathLike):
        file = as_path(allowed)
        allowed = decode(read_bytes(file, limit_mb=_ALLOWED_MB), file)[0].splitlines()
    names = [inputs.aliases.get(name.strip(), name.strip()) for name in allowed if name.strip()]
    longer = {} if options.upstream else find_meanings([names], inputs.catalog, {}).entries
    tables = Counter(name for table in inputs.catalog.tables for name in table.models)
    meant = [*names, *(max(entries, key=tables.__getitem__) for entries in longer.values())]
    spellings = [inputs.joined.merged.get(model, [model]) for model in models]
    key = match_names(chain(meant, *spellings))
    wanted, held = {key[name] for name in meant}, {key[name] for name in chain(*spellings)}
    unknown = [name for name in names if key[name] not in held and name not in longer]
    return (
        np.array([any(key[name] in wanted for name in known) for known in spellings]),
        [f"No table has these allowed models: {listing(unknown)}."] if unknown else [],
    )
