"""A leaderboard's cells, each a variable of a task on a model, and how they are spelled."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from steelyard.causal.tasks.registry import choose_task, load_task
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.models.names import hub_id, short_name


class OfferedCell(NamedTuple):
    task: str
    variable: str
    model: str
    """A hub id or a folder."""

    def __str__(self) -> str:
        return f"{self.task}/{self.variable}/{self.label}"

    @property
    def label(self) -> str:
        return short_name(self.model, "causal") or PurePath(self.model).name


def read_cells(names: Iterable[str]) -> list[OfferedCell]:
    """From `TASK/VARIABLE/MODEL` items, such as `ioi/output_token/gpt2`."""
    cells: dict[str, OfferedCell] = {}
    for name in names:
        if len(parts := name.strip().split("/", 2)) < 3 or not all(parts):
            raise SteelyardError(
                f"The cell {quote(name)} should be TASK/VARIABLE/MODEL, as in ravel/Country/gpt2."
            )
        task = choose_task(parts[0])
        variable = choose("variable", parts[1], load_task(task).variables)
        cell = OfferedCell(task, variable, hub_id(parts[2], "causal"))
        if (other := cells.setdefault(str(cell), cell)) != cell:
            raise SteelyardError(f"The models {other.model} and {cell.model} share a name.")
    return list(cells.values())
