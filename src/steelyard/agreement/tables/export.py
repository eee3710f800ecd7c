"""A table as it was understood, to be checked by eye or read by other programs."""

import math

from steelyard.agreement.tables.table import Floats, ScoreTable
from steelyard.core.result import Provenance, Result
from steelyard.core.tables import to_csv


def wide_csv(table: ScoreTable) -> str:
    """A row for each model, and a column of bare numbers for each benchmark."""
    rows = (
        [model, *("" if math.isnan(score) else repr(score).removesuffix(".0") for score in scores)]
        for model, scores in zip(table.models, table.scores.tolist(), strict=True)
    )
    return to_csv([["model", *table.benchmarks], *rows])


def table_result(table: ScoreTable, path: str) -> Result:
    """Nothing is measured, so all of it is in `details`."""
    details = {
        "models": list(table.models),
        "benchmarks": [
            {"name": c.name, "source": c.source, "tag": c.tag, "lower_is_better": c.lower_is_better}
            for c in table.columns
        ],
        "scores": _nullable(table.scores),
        "standard_errors": None if table.errors is None else _nullable(table.errors),
        "notes": list(table.notes),
    }
    return Result(
        benchmark="agreement-table", scores={}, details=details, provenance=Provenance(data=path)
    )


def _nullable(values: Floats) -> list[list[float | None]]:
    return [[None if math.isnan(value) else value for value in row] for row in values.tolist()]
