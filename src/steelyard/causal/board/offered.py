"""The cells and the settings of an offer."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, PositiveFloat, PositiveInt

from steelyard.causal.board.scores import METRICS, column
from steelyard.causal.cells import OfferedCell, read_cells
from steelyard.causal.options import CodePolicy
from steelyard.causal.tasks.registry import load_task
from steelyard.core import hosting
from steelyard.core.board import Column, Offer
from steelyard.core.defaults import CHAT_MODEL

DEFAULT = Offer(
    cells=(
        "ioi/output_token/gpt2",
        "ioi/output_position/gpt2",
        "ravel/Country/gpt2",
        f"ravel/Country/{CHAT_MODEL}",
    ),
    limit=192,  # GPT-2 gets only about one pair in twenty of a RAVEL set through the filter
)


class Settings(BaseModel, frozen=True):
    split: Literal["validation", "test"] = "test"
    filter: bool = True
    baselines: bool = False
    batch_size: PositiveInt | None = None
    code_seconds: PositiveFloat = CodePolicy.seconds
    code_memory_gb: PositiveFloat = CodePolicy.memory_gb


@dataclass(frozen=True)
class Offered:
    cells: list[OfferedCell]
    settings: Settings

    @classmethod
    def of(cls, offer: Offer) -> Self:
        cells = read_cells(offer.cells or DEFAULT.cells)
        for cell in cells:
            source = load_task(cell.task).source
            hosting.require_data(offer, source.built_in, f"The task {cell.task}")
        hosting.require_satisfiable([(cell.task, cell.label) for cell in cells], offer)
        return cls(cells, hosting.read_settings(Settings, offer))


def columns(offer: Offer) -> list[Column]:
    cells = Offered.of(offer).cells
    return [column(m.key, cell, load_task(cell.task).metric) for m in METRICS for cell in cells]
