"""What a task is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from steelyard.core.downloads import RemoteFile
from steelyard.core.rows import Row
from steelyard.core.tables import Columns
from steelyard.tasks.pairs import Pair


class ToPairs(Protocol):
    def __call__(
        self, rows: Sequence[Row], *, counterfactual: str | None, verbatim: bool
    ) -> tuple[list[Pair], list[str]]:
        """The pairs, and a note on anything that had to be guessed."""


@dataclass(frozen=True)
class Task:
    columns: Columns
    to_pairs: ToPairs
    counterfactuals: Sequence[str] = ()
    """The kinds that a row holds; the first is the benchmark's."""
    official: Mapping[str, RemoteFile] = field(default_factory=dict)
    official_rows: Mapping[str, int] = field(default_factory=dict)
    """Both by split. The count exposes a file that only has the official name."""
    starter: Callable[[str], list[dict[str, Any]]] | None = None
    """Makes a split's rows in the official layout."""
    credit: str = ""
