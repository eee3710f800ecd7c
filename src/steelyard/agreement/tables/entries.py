"""Single scores gathered into a table, with one for each model and benchmark."""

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
    *,
    means: bool | Sequence[bool] = False,
) -> ScoreTable:
    """Repeated scores give their mean in the columns that `means` marks, and else their best.

    The best rewards a noisy model. It is for catalogs, whose leaderboards show it, and upstream.
    """
    check_size(len(models), len(columns), where)
    given = ~np.isnan(entries.scores)
    cells = (entries.rows * len(columns) + entries.columns)[given]
    scores = entries.scores[given]
    errors = np.full(len(scores), np.nan) if entries.errors is None else entries.errors[given]
    if (np.bincount(cells) > 1).any():
        signs = np.array([-1.0 if column.lower_is_better else 1.0 for column in columns])
        order = np.lexsort((-scores * signs[cells % len(columns)], cells))  # a cell's best first
        scores, errors = scores[order], errors[order]
        cells, starts, counts = np.unique(cells[order], return_index=True, return_counts=True)
        averaged = np.broadcast_to(means, len(columns))[cells % len(columns)] & (counts > 1)
        # Runs share their questions, so the mean's standard error may be as large as theirs.
        scores, errors = (_reduced(v, starts, counts, averaged) for v in (scores, errors))
        names = listing(models[cell // len(columns)] for cell in cells[counts > 1].tolist())
        sizes = " to ".join(map("{:,}".format, sorted({counts.min(), counts.max()})))
        kept = f"the mean of a model's {sizes} scores" if averaged.any() else "the best score"
        notes = [*notes, f"{where} repeats {names} on a benchmark; {kept} was kept."]

    def spread(values: Floats) -> Floats:
        table = np.full(len(models) * len(columns), np.nan)
        table[cells] = values
        return table.reshape(len(models), len(columns))

    known_errors = None if np.isnan(errors).all() else spread(errors)
    return ScoreTable(tuple(models), tuple(columns), spread(scores), known_errors, tuple(notes))


def _reduced(values: Floats, starts: Places, counts: Places, averaged: NDArray[np.bool_]) -> Floats:
    """Of each run of `values`, the mean where `averaged` says so, and else the first."""
    reduced = values[starts]
    means = np.add.reduceat(values / np.repeat(counts, counts), starts)
    reduced[averaged] = list(map(rounded, means[averaged].tolist()))
    return reduced


def rounded(mean: float) -> float:
    """Without the noise of summing, which would break a tie between two equal means."""
    return float(f"{mean:.12g}")


def check_size(models: int, benchmarks: int, where: str) -> None:
    if models > MAX_MODELS or benchmarks > MAX_BENCHMARKS or models * benchmarks > MAX_SCORES:
        raise SteelyardError(
            f"{where} has {models:,} models and {benchmarks:,} benchmarks. The limits are "
            f"{MAX_MODELS:,} models, {MAX_BENCHMARKS:,} benchmarks and {MAX_SCORES:,} cells."
        )
