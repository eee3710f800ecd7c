"""The scores of models on benchmarks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from steelyard.agreement.names import benchmark_key
from steelyard.core.errors import choose, quote

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Column:
    """One benchmark of a table."""

    name: str
    """As the user wrote it, or as BenchBench prints it."""
    source: str
    tag: str = ""
    lower_is_better: bool = False
    aliases: tuple[str, ...] = ()
    """Its other names: the id behind a label, or the label of an id."""
    from_user: bool = False
    direction_known: bool = True
    """False where the name may mean either direction and nothing settles it."""

    @property
    def keys(self) -> list[str]:
        return [benchmark_key(name) for name in (self.name, *self.aliases)]


@dataclass(frozen=True, eq=False)
class ScoreTable:
    models: tuple[str, ...]
    """As written, less markup."""
    columns: tuple[Column, ...]
    scores: Floats
    """[models, benchmarks], as written whatever the direction; NaN where there is none."""
    errors: Floats | None = None
    """Standard errors in the same shape, if any score has one."""
    notes: tuple[str, ...] = ()
    """All that was inferred, merged or left out, as sentences."""

    @property
    def benchmarks(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def oriented(self) -> Floats:
        """The scores, negated where lower is better."""
        return self.scores * [-1.0 if column.lower_is_better else 1.0 for column in self.columns]

    def find(self, name: str) -> int | None:
        """The place of a benchmark, by its name or an alias, in any case or spacing."""
        if name in self.benchmarks:
            return self.benchmarks.index(name)
        key = benchmark_key(name)
        return next((i for i, column in enumerate(self.columns) if key in column.keys), None)

    def index(self, name: str) -> int:
        """As `find`; an unknown name is an error that suggests the nearest."""
        place = self.find(name)
        if place is None:
            place = self.benchmarks.index(choose("benchmark", name, self.benchmarks))
        return place

    def select(self, places: Sequence[int]) -> Self:
        """These benchmarks, with every model."""
        return replace(
            self,
            columns=tuple(self.columns[place] for place in places),
            scores=self.scores[:, list(places)],
            errors=None if self.errors is None else self.errors[:, list(places)],
        )


def listing(names: Iterable[str], most: int = 8) -> str:
    """Users' names for a sentence."""
    distinct = list(dict.fromkeys(names))
    shown = ", ".join(quote(name, 80) for name in distinct[:most])
    return shown if len(distinct) <= most else f"{shown} and {len(distinct) - most:,} more"
