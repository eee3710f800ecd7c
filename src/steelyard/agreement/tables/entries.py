"""Single scores gathered into a table, where a repeated one gives way to the best."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from steelyard.agreement.tables.table import Column, Floats, ScoreTable, listing
from steelyard.core.errors import SteelyardError

MAX_MODELS = 100_000
MAX_BENCHMARKS = 2_000
MAX_SCORES = 10_000_000

Places = NDArray[np.intp]
_Label = TypeVar("_Label", bound=Hashable)


@dataclass(frozen=True)
class Entries:
    """Each array is [entries]."""

    rows: Places
    columns: Places
    scores: Floats
    errors: Floats | None = None

    @classmethod
    def of_block(
        cls, rows: Places, columns: Places, scores: Floats, errors: Floats | None = None
    ) -> "Entries":
        """The cells of `scores` [rows, columns] that are not missing."""
        i, j = np.nonzero(~np.isnan(scores))
        return cls(rows[i], columns[j], scores[i, j], None if errors is None else errors[i, j])


def numbered(labels: Iterable[_Label]) -> tuple[list[_Label], Places]:
    """The distinct labels in order of appearance, and each label's place among them."""
    seen: dict[_Label, int] = {}
    places = np.array([seen.setdefault(label, len(seen)) for label in labels], dtype=np.intp)
    return list(seen), places


def gather(
    models: Sequence[str],
    columns: Sequence[Column],
    entries: Entries,
    where: str,
    notes: Iterable[str] = (),
) -> ScoreTable:
    check_size(len(models), len(columns), where)
    signs = np.array([-1.0 if column.lower_is_better else 1.0 for column in columns])
    cells = entries.rows * len(columns) + entries.columns
    order = np.flatnonzero(~np.isnan(entries.scores))
    repeated = np.flatnonzero(np.bincount(cells[order]) > 1)
    if len(repeated):
        order = order[np.argsort(-(entries.scores * signs[entries.columns])[order], kind="stable")]
        order = order[np.unique(cells[order], return_index=True)[1]]
        names = listing((models[cell // len(columns)] for cell in repeated.tolist()), most=50)
        notes = [*notes, f"{where} repeats {names} on a benchmark; the best score was kept."]

    def spread(values: Floats) -> Floats:
        table = np.full(len(models) * len(columns), np.nan)
        table[cells[order]] = values[order]
        return table.reshape(len(models), len(columns))

    errors = entries.errors
    errors = None if errors is None or np.isnan(errors).all() else spread(errors)
    return ScoreTable(tuple(models), tuple(columns), spread(entries.scores), errors, tuple(notes))


def check_size(models: int, benchmarks: int, where: str) -> None:
    if models > MAX_MODELS or benchmarks > MAX_BENCHMARKS or models * benchmarks > MAX_SCORES:
        raise SteelyardError(
            f"{where} has {models:,} models and {benchmarks:,} benchmarks. The limits are "
            f"{MAX_MODELS:,} models, {MAX_BENCHMARKS:,} benchmarks and {MAX_SCORES:,} cells."
        )
