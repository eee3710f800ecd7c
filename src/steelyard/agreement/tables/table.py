"""Hold models' scores on benchmarks, and gather single scores into such a table."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from steelyard.agreement.correlation import Floats, Mask
from steelyard.agreement.names import benchmark_key
from steelyard.core.errors import SteelyardError, choose, quote

MAX_MODELS = 100_000
MAX_BENCHMARKS = 2_000
MAX_SCORES = 10_000_000

Indices = NDArray[np.intp]
_Label = TypeVar("_Label", bound=Hashable)


@dataclass(frozen=True)
class Column:
    """One benchmark of a table."""

    name: str
    """The name as the user wrote it, or as BenchBench prints it."""
    source: str
    tag: str = ""
    lower_is_better: bool = False
    aliases: tuple[str, ...] = ()
    """Other names for the benchmark: the id behind a label, or the label of an id."""
    from_user: bool = False
    direction_known: bool = True
    """False where the name may mean either direction and nothing settles it."""
    suite: str = ""
    """The benchmark that this is a sub-score or an edition of, if its source does not say."""

    @property
    def peer(self) -> str:
        """The name that this benchmark shares with all those that count as one with it."""
        return self.suite or self.source

    @property
    def keys(self) -> list[str]:
        """The keys under which this benchmark's name and aliases are matched."""
        return [benchmark_key(name) for name in (self.name, *self.aliases)]


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """The scores of models on benchmarks, with a row for each model."""

    models: tuple[str, ...]
    """The names as written, without markup."""
    columns: tuple[Column, ...]
    scores: Floats
    """[models, benchmarks], as written whatever the direction; NaN where there is none."""
    errors: Floats | None = None
    """Standard errors in the same shape, if any score has one."""
    notes: tuple[str, ...] = ()
    """Sentences that say what was inferred, merged or left out."""

    @property
    def benchmarks(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(column.name for column in self.columns)

    @property
    def oriented(self) -> Floats:
        """The scores, negated where lower is better."""
        return self.scores * [-1.0 if column.lower_is_better else 1.0 for column in self.columns]

    def find(self, name: str) -> int | None:
        """Find a benchmark's column by its name or an alias, in any case or spacing."""
        if name in self.benchmarks:
            return self.benchmarks.index(name)
        key = benchmark_key(name)
        return next((i for i, column in enumerate(self.columns) if key in column.keys), None)

    def index(self, name: str) -> int:
        """Find a benchmark's column, or raise an error that suggests the nearest name."""
        place = self.find(name)
        if place is None:
            place = self.benchmarks.index(choose("benchmark", name, self.benchmarks))
        return place

    def select(self, places: Sequence[int]) -> Self:
        """Keep only the benchmarks in these columns, with every model."""
        return replace(
            self,
            columns=tuple(self.columns[place] for place in places),
            scores=self.scores[:, list(places)],
            errors=None if self.errors is None else self.errors[:, list(places)],
        )


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quote names for a message, and count those beyond the first `most`."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(quote(name, 80) for name in distinct[:most])
    return shown if len(distinct) <= most else f"{shown} and {len(distinct) - most:,} more"


class ScoreEntries(NamedTuple):
    """Single scores, each with its row and column in a table. Each array is [entries]."""

    rows: Indices
    columns: Indices
    scores: Floats
    errors: Floats

    @classmethod
    def of_table(cls, table: ScoreTable, rows: Indices, first_column: int = 0) -> Self:
        """Take a table's filled cells, for these rows and columns of another table."""
        i, j = np.nonzero(~np.isnan(table.scores))
        errors = np.full(len(i), np.nan) if table.errors is None else table.errors[i, j]
        return cls(rows[i], first_column + j, table.scores[i, j], errors)

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        """Join several sets of entries."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def numbered(labels: Iterable[_Label]) -> tuple[list[_Label], Indices]:
    """List the distinct labels in order of appearance, and give each label's index among them."""
    seen: dict[_Label, int] = {}
    places = np.array([seen.setdefault(label, len(seen)) for label in labels], dtype=np.intp)
    return list(seen), places


def gather(
    models: Sequence[str],
    columns: Sequence[Column],
    entries: ScoreEntries,
    where: str,
    notes: Iterable[str] = (),
    *,
    means: bool | Sequence[bool] = False,
) -> ScoreTable:
    """Build a table from single scores. Repeats give their mean where `means` says, or their best.

    The best score rewards a noisy model. It is kept only for catalogs, whose leaderboards show it,
    and under the upstream protocol.
    """
    check_size(len(models), len(columns), where)
    given = ~np.isnan(entries.scores)
    cells = (entries.rows * len(columns) + entries.columns)[given]
    scores, errors = entries.scores[given], entries.errors[given]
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


def _reduced(values: Floats, starts: Indices, counts: Indices, averaged: Mask) -> Floats:
    """Reduce each run of `values` to its mean where `averaged` says so, or else to its first."""
    reduced = values[starts]
    means = np.add.reduceat(values / np.repeat(counts, counts), starts)
    reduced[averaged] = list(map(rounded, means[averaged].tolist()))
    return reduced


def rounded(mean: float) -> float:
    """Round away the noise of summing, which would break a tie between two equal means."""
    return float(f"{mean:.12g}")


def check_size(models: int, benchmarks: int, where: str) -> None:
    """Refuse a table that is over the limits."""
    if models > MAX_MODELS or benchmarks > MAX_BENCHMARKS or models * benchmarks > MAX_SCORES:
        raise SteelyardError(
            f"{where} has {models:,} models and {benchmarks:,} benchmarks. The limits are "
            f"{MAX_MODELS:,} models, {MAX_BENCHMARKS:,} benchmarks and {MAX_SCORES:,} cells."
        )
