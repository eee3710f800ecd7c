"""The datasets and the settings of an offer."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from steelyard.core import hosting
from steelyard.core.board import Column, Offer
from steelyard.core.defaults import CPU_PARAMETERS
from steelyard.models.generation.thinking import THINKING_TOKENS
from steelyard.robustness.benchmark import OFFICIAL, TEMPERATURE, choose_datasets
from steelyard.robustness.board.scores import FIGURES, column

DEFAULT = Offer(
    cells=OFFICIAL,
    limit=8,
    settings={
        "max_new_tokens": 48,
        "thinking_tokens": THINKING_TOKENS,
        "max_parameters": CPU_PARAMETERS,
    },
)


class Settings(BaseModel, frozen=True):
    max_new_tokens: PositiveInt | None = None
    thinking_tokens: NonNegativeInt | None = None
    temperature: PositiveFloat = TEMPERATURE
    templates: Literal["official", "starter"] | None = None
    """By default SCORE's for the official data, and ours for any other."""
    max_parameters: PositiveInt | None = None


@dataclass(frozen=True)
class Offered:
    datasets: list[str]
    settings: Settings

    @classmethod
    def of(cls, offer: Offer) -> Self:
        datasets = choose_datasets(offer.cells or DEFAULT.cells)
        for name in datasets:
            available = ("official", "starter", "generated") if name in OFFICIAL else ()
            hosting.require_data(offer, available, f"The dataset {name}")
        return cls(datasets, hosting.read_settings(Settings, offer))


def columns(offer: Offer) -> list[Column]:
    return [column(name, figure) for name in Offered.of(offer).datasets for figure in FIGURES]
