"""The experiments and the settings of an offer."""

from dataclasses import dataclass
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt

from steelyard.core import hosting
from steelyard.core.board import Column, Offer
from steelyard.core.defaults import CPU_PARAMETERS
from steelyard.core.errors import SteelyardError, choose
from steelyard.humanlike.board.scores import column
from steelyard.humanlike.cells import experiment_order
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.scoring.estimates import OVERALL
from steelyard.humanlike.sources.loading import experiment_names
from steelyard.humanlike.sources.open_studies import STUDIES

DEFAULT = Offer(
    data="open", limit=12, settings={"measure": "exact", "max_parameters": CPU_PARAMETERS}
)


class Settings(BaseModel, frozen=True):
    measure: Literal["sampled", "exact"] = "sampled"
    samples: PositiveInt = 100
    temperature: PositiveFloat = 1.0
    max_tokens: PositiveInt | None = None
    thinking_tokens: NonNegativeInt | None = None
    other: Literal["keep", "drop"] = "keep"
    max_parameters: PositiveInt | None = None


@dataclass(frozen=True)
class Offered:
    experiments: list[str]
    settings: Settings

    @classmethod
    def of(cls, offer: Offer) -> Self:
        if offer.data in (hosting.GENERATED, "starter"):
            raise SteelyardError(
                f"Humanlikeness is scored against people, and nobody has answered {offer.data} "
                "stimuli. Offer open, official, or a folder with stimuli and people's replies."
            )
        known = STUDIES if offer.data == "open" else EXPERIMENTS
        names = experiment_names(offer.cells) or list(known)
        if not hosting.is_private(offer):  # the operator's folder may have experiments of its own
            names = [choose(f"experiment of the {offer.data} data", name, known) for name in names]
        return cls(sorted(set(names), key=experiment_order), hosting.read_settings(Settings, offer))


def columns(offer: Offer) -> list[Column]:
    return list(map(column, [OVERALL, *Offered.of(offer).experiments]))
