"""Model-written stimuli for all ten experiments. No person has responded to them.

Each experiment is one CSV file beside this module, with a row for each cell.
"""

from pathlib import Path

from steelyard.core.rows import TableRow
from steelyard.core.tables import read_table
from steelyard.humanlike.coding.inputs import Stimulus
from steelyard.humanlike.experiments import find

__all__ = ["stimuli"]

_DESIGN = ("item", "condition", "factor")


def stimuli(experiment: str) -> list[Stimulus]:
    """Load the stimulus of every cell of an experiment, item by item."""
    key = find(experiment).key
    table = read_table(Path(__file__).with_name(f"{key}.csv"), dict.fromkeys(_DESIGN, ()))
    return [_cell(key, number, row) for number, row in enumerate(table.rows, start=1)]


def _cell(key: str, number: int, row: TableRow) -> Stimulus:
    return Stimulus(
        experiment=key,
        id=f"{number}_{key}",
        item=row.text("item"),
        condition=row.text("condition"),
        factor=row.get("factor") or "",
        fields={name: cell for name, cell in row.cells.items() if name not in _DESIGN},
    )
