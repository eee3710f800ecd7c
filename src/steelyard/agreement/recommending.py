"""Which models to evaluate next."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from steelyard.agreement.data import ScoreInputs, Tables, load_inputs
from steelyard.agreement.names import match_names
from steelyard.agreement.records import nulls
from steelyard.agreement.reference import build_reference
from steelyard.agreement.settings import Settings, repeated
from steelyard.agreement.stats.aggregates import ENOUGH, pick_models, tiers
from steelyard.agreement.stats.correlation import Mask
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, require_at_least, warn
from steelyard.core.files import StrPath, as_path, decode, read_bytes
from steelyard.core.result import Result, Score

_LIST_MB = 4


def recommend(
    table: Tables = None,
    *,
    count: int = 20,
    allowed: StrPath | Sequence[str] | None = None,
    **settings: Any,
) -> Result:
    """The models to add to `table`, so that it can be compared with most of a catalog.

    `allowed` names the models that can be run, or a file with one on each line. A model's score
    is the number of reference benchmarks that hold it. See `rank` for the other arguments.
    """
    require_at_least("number of models", count, 1)
    inputs = load_inputs(table, Settings(**settings))
    reference = build_reference(inputs)
    # Upstream counts a benchmark once for every source that repeats it.
    source = inputs.with_repeats if inputs.settings.upstream else inputs.table
    own = np.array([c.from_user for c in source.columns]) & bool(inputs.catalog.tables)
    scored = ~np.isnan(source.scores.T)
    present, evaluated = scored[~own], scored[own].any(0)
    may_run, cautions = _allowed(inputs, allowed)
    breadth = present.sum(0)
    if inputs.settings.upstream:
        order = np.argsort(-breadth, kind="stable")
        picks = order[(may_run & ~evaluated)[order]][:count].tolist()
    else:
        picks = pick_models(present, reference.whole, evaluated, may_run, count)
    if not picks:
        raise SteelyardError(
            "There is no model to recommend: each one in the aggregate is already in your table"
            + ("." if allowed is None else ", or is not allowed.")
        )
    if len(picks) < count:
        cautions.append(f"Only {len(picks)} models are left to choose from, not {count}.")

    shared = present[:, evaluated].sum(1, keepdims=True)
    reached = (np.hstack([shared, shared + present[:, picks].cumsum(1)]) >= ENOUGH).sum(0).tolist()
    tier = nulls((tiers(reference.whole) + 1).tolist())
    rows = [
        {
            "name": source.models[pick],
            "benchmarks": int(breadth[pick]),
            "tier": tier[pick] and int(tier[pick]),
            "references_reached": after,
        }
        for pick, after in zip(picks, reached[1:], strict=True)
    ]
    details = {
        "kind": "recommend",
        "models": rows,
        "references": len(present),
        "references_reached": reached[0],
        "evaluated": int((evaluated & (breadth > 0)).sum()),
        "aggregate": reference.record(),
        **inputs.record(),
        "warnings": [warn(text) for text in cautions],
    }
    details["notes"] += reference.notes
    options = [f"--count {count}"]
    if isinstance(allowed, str | os.PathLike):
        options += repeated("--allowed", allowed)
    elif allowed is not None:
        inputs = replace(inputs, paths=None)
    return Result(
        benchmark="agreement",
        scores={row["name"]: Score(value=row["benchmarks"]) for row in rows},
        details=details,
        provenance=inputs.provenance("recommend", reference.settings(), *options),
    )


def _allowed(
    inputs: ScoreInputs, allowed: StrPath | Sequence[str] | None
) -> tuple[Mask, list[str]]:
    models = inputs.table.models
    if allowed is None:
        return np.ones(len(models), dtype=bool), []
    if isinstance(allowed, str | os.PathLike):
        file = as_path(allowed)
        allowed = decode(read_bytes(file, limit_mb=_LIST_MB), file)[0].splitlines()
    names = [inputs.aliases.get(name.strip(), name.strip()) for name in allowed if name.strip()]
    spellings = [inputs.joined.merged.get(model, [model]) for model in models]
    key = match_names([*names, *(name for known in spellings for name in known)])
    wanted = {key[name] for name in names}
    held = {key[name] for known in spellings for name in known}
    unknown = [name for name in names if key[name] not in held]
    return (
        np.array([any(key[name] in wanted for name in known) for known in spellings]),
        [f"No table has these allowed models: {listing(unknown)}."] if unknown else [],
    )
