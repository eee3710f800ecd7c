"""Arrays as they go into a Result, where what could not be measured is null."""

import math
from typing import Any

from steelyard.agreement.stats.pairs import CorrelationSpec, PairCorrelations
from steelyard.core.result import Score


def nulls(values: Any) -> Any:
    if isinstance(values, dict):
        return {key: nulls(value) for key, value in values.items()}
    if isinstance(values, list):
        return [nulls(value) for value in values]
    return None if isinstance(values, float) and math.isnan(values) else values


def agreement_rows(found: PairCorrelations) -> list[dict[str, Any]]:
    fields = [nulls(field.tolist()) for field in found]
    return [dict(zip(found._fields, row, strict=True)) for row in zip(*fields, strict=True)]


def score_of(row: dict[str, Any]) -> Score:
    return Score(value=row["value"], low=row["low"], high=row["high"])


def measure_settings(measure: CorrelationSpec) -> dict[str, Any]:
    return {
        "correlation": measure.method,
        "strategy": measure.strategy,
        "k": measure.k,
        "min_shared": measure.min_shared,
    }
