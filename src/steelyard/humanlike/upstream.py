"""Read and write the results files of HLB's own leaderboard."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import (
    StrPath,
    as_path,
    check_name,
    read_bytes,
    read_json,
    write_atomically,
)
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.tables import MAX_MB
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.results import BENCHMARK, ImportedHumanlikeScores

OVERALL_KEY = "overall_js_divergence"
"""The key of the overall score, which is a similarity despite its name."""

_KEYS = {"overall": (OVERALL_KEY, "overall_confidence_interval")} | {
    key: (key, f"{key}_ci") for key in EXPERIMENTS
}
_DTYPES = {"bfloat16": "BF16", "float16": "FP16", "float32": "FP32"}


def is_results_file(path: Path) -> bool:
    """Tell whether a file is one of upstream's results files."""
    if not path.is_file():
        return False
    # Without the zeros of UTF-16, every encoding spells this alike.
    data = read_bytes(path, limit_mb=MAX_MB).replace(b"\0", b"")
    return re.search(rb'"overall_js_divergence"\s*:', data) is not None


def read_upstream(path: StrPath) -> ImportedHumanlikeScores:
    """Read the scores in one of upstream's `results_*.json` files."""
    file = as_path(path)
    return upstream_result(read_json(file, limit_mb=MAX_MB), file)


def upstream_result(record: Any, file: Path) -> ImportedHumanlikeScores:
    """Make a Result from the JSON of one of upstream's results files."""
    config, results = (
        part if isinstance(record, dict) and isinstance(part := record.get(key), dict) else {}
        for key in ("config", "results")
    )
    found = {name: _score(results, *keys, file) for name, keys in _KEYS.items()}
    scores = {name: score for name, score in found.items() if score}
    parts = [score.value for name, score in scores.items() if name != "overall"]
    if "overall" not in scores or not parts:
        raise SteelyardError(f"{file} needs 'results' with overall_js_divergence and E1 to E10.")
    is_current = math.isclose(scores["overall"].value, sum(parts) / len(parts), abs_tol=1e-9)
    notes = []
    if not is_current:
        notes.append(
            f"The overall score in {file} is not the mean of its experiments, so it seems to date "
            "from before 12 September 2024, when Other was dropped. It is not on the leaderboard's "
            "scale."
        )
    if absent := [name for name in _KEYS if name not in scores]:
        notes.append(f"{file} has no score for {', '.join(absent)}.")
    provenance = Provenance(
        model=str(config.get("model_name") or file),
        model_commit=str(config.get("model_sha") or "") or None,
        dtype=str(config.get("model_dtype") or "") or None,
        data="official",
        protocol="upstream",
        settings={"other": "keep", "overall": "experiments"}
        if is_current
        else {"other": "drop", "overall": "cells"},
        versions={},
    )
    return ImportedHumanlikeScores(
        benchmark=BENCHMARK,
        scores=scores,
        details={"kind": "published", "warnings": [warn(note) for note in notes]},
        provenance=provenance,
    )


def write_upstream(result: Result, path: StrPath) -> None:
    """Save the scores in upstream's layout. A score without an interval is both of its bounds."""
    check_exportable(path, result.provenance.data, result.scores)
    results: dict[str, Any] = {}
    for name, score in result.scores.items():
        bounds = [score.value if bound is None else bound for bound in (score.low, score.high)]
        results |= dict(zip(_KEYS[name], (score.value, bounds), strict=True))
    source = result.provenance
    config = {
        "model_dtype": _DTYPES.get(source.dtype or "", source.dtype or ""),
        "model_name": source.model,
        "model_sha": source.model_commit or "",
    }
    write_atomically(path, json.dumps({"config": config, "results": results}, indent=2) + "\n")


def check_exportable(path: StrPath, data: str | None, scores: Collection[str]) -> None:
    """Refuse data, or names of scores, that upstream's results file cannot hold."""
    check_name(path, "JSON")
    if data in ("open", "starter"):
        raise SteelyardError(
            f"Upstream's results file cannot say that its numbers are from the {data} data, so "
            "they would pass for official ones. Save them with --out."
        )
    if "overall" not in scores or not _KEYS.keys() >= set(scores):
        raise SteelyardError("Upstream's results file holds similarity scores of E1 to E10 alone.")


def _score(results: dict[str, Any], key: str, interval: str, file: Path) -> Score | None:
    value, bounds = results.get(key), results.get(interval)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if not _is_share(value):
        raise SteelyardError(f"{file}: {key} should be a number from 0 to 1, not {quote(value)}.")
    # SciPy gave upstream NaN for the bounds wherever all cells scored alike.
    if isinstance(bounds, list) and len(bounds) == 2 and all(map(_is_share, bounds)):
        return Score(value=value, low=bounds[0], high=bounds[1])
    return Score(value=value)


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
