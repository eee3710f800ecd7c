"""What a task is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from steelyard.core.rows import Row
from steelyard.tasks.pairs import Dropped, Pair
from steelyard.tasks.sources import RowSource


class ToPairs(Protocol):
    def __call__(
        self, rows: Sequence[Row], *, counterfactual: str | None, verbatim: bool
    ) -> tuple[Sequence[Pair | Dropped], list[str]]:
        """For each row its pair or why it has none, and a note on anything that was guessed."""


@dataclass(frozen=True, kw_only=True)
class Task(RowSource):
    to_pairs: ToPairs
    counterfactuals: Sequence[str] = ()
    """The kinds that MIB's rows hold; the first is the benchmark's."""
