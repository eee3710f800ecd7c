"""The cells and the settings of an offer."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, PositiveInt

from steelyard.circuits.board.scores import METRICS, column, metrics_of
from steelyard.circuits.cells import INTERPBENCH, Cell, read_cells
from steelyard.core import hosting
from steelyard.core.board import Column, Offer
from steelyard.core.defaults import CHAT_MODEL
from steelyard.tasks.loading import TASKS

DEFAULT = Offer(
    cells=("ioi/gpt2", f"ioi/{CHAT_MODEL}", f"mcqa/{CHAT_MODEL}"),
    limit=64,
    min_models=2,
    min_tasks=2,
)


class Settings(BaseModel, frozen=True):
    split: Literal["train", "validation", "test"] = "test"
    batch_size: PositiveInt | None = None


@dataclass(frozen=True)
class Offered:
    cells: list[Cell]
    models: dict[str, str]
    """Each label's hub id or folder."""
    settings: Settings

    @classmethod
    def of(cls, offer: Offer) -> Self:
        cells, models = read_cells(offer.cells or DEFAULT.cells)
        counted = [cell for cell in cells if cell.model != INTERPBENCH]
        for cell in counted:
            hosting.require_data(offer, TASKS[cell.task].built_in, f"The task {cell.task}")
        hosting.require_satisfiable(counted or cells, offer)
        return cls(cells, models, hosting.read_settings(Settings, offer))


def columns(offer: Offer) -> list[Column]:
    cells = Offered.of(offer).cells
    return [column(m.key, cell) for m in METRICS for cell in cells if m.key in metrics_of(cell)]
