"""What a task is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from steelyard.core.downloads import RemoteFile
from steelyard.core.rows import Row
from steelyard.core.tables import Columns
from steelyard.tasks.pairs import Dropped, Pair


class ToPairs(Protocol):
    def __call__(
        self, rows: Sequence[Row], *, counterfactual: str | None, verbatim: bool
    ) -> tuple[Sequence[Pair | Dropped], list[str]]:
        """For each row its pair or why it has none, and a note on anything that was guessed."""


@dataclass(frozen=True)
class Task:
    columns: Columns
    to_pairs: ToPairs
    counterfactuals: Sequence[str] = ()
    """The kinds that MIB's rows hold; the first is the benchmark's."""
    official: Mapping[str, RemoteFile] = field(default_factory=dict)
    official_rows: Mapping[str, int] = field(default_factory=dict)
    """Both by split. A known count exposes a file that only has the official name."""
    starter: Callable[[str], list[dict[str, Any]]] | None = None
    """Makes a split's rows in the official layout."""
    credit: str = ""
