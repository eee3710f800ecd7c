"""The options of `steelyard demo` and `steelyard report`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from pydantic import NonNegativeInt, PositiveInt, field_validator

from steelyard.core.errors import choose
from steelyard.core.options import (
    COMMAND_ONLY,
    UNRECORDED,
    NameOrObject,
    ProtocolOptions,
    SeedOptions,
    flag,
    split_names,
)
from steelyard.models.options import CHAT_MODEL, MODEL, GenerationOptions, ModelOptions

BENCHMARKS = ("circuits", "causal", "robustness", "humanlike")


class DemoOptions(ProtocolOptions, SeedOptions, ModelOptions):
    """The options of `steelyard demo`."""

    home: Annotated[Path, UNRECORDED] = Path("steelyard-demo")
    """The folder for the runs, the leaderboard and its static site."""
    model: NameOrObject = MODEL
    """GPT-2, or a model with as many layers and heads, since the causal track names its heads."""
    chat_model: NameOrObject = CHAT_MODEL
    """A second model for SCORE and Humanlikeness, and the one that their findings are about."""
    limit: PositiveInt = 32
    """The number of pairs in the circuit and causal tracks. The other benchmarks grow with it."""


class ModelReportOptions(ProtocolOptions, SeedOptions, GenerationOptions):
    """The options of `steelyard report`."""

    model: Annotated[NameOrObject, UNRECORDED, Parameter(parse=False)] = CHAT_MODEL
    """A hub id, a folder, or a back end from `steelyard.models.generation`."""
    benchmarks: Annotated[tuple[str, ...], COMMAND_ONLY, flag("--benchmark")] = ()
    """Run only these of circuits, causal, robustness and humanlike."""
    data: Annotated[Literal["official", "starter"], COMMAND_ONLY] = "starter"
    """Use starter data for a first look, or official data for the whole benchmarks."""
    limit: PositiveInt | None = None
    """Pairs, questions or items in each benchmark. By default a few starter ones, or all the
    official ones."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a whole SCORE response. By default 1,024, beside any thinking."""
    samples: PositiveInt | None = None
    """Replies to sample for each Humanlikeness stimulus. By default 10, or 100 on official data."""
    thinking_tokens: Annotated[NonNegativeInt | None, COMMAND_ONLY] = None
    stop_early: bool = False
    folder: Annotated[Path | None, UNRECORDED, flag("--runs")] = None
    """The folder that keeps the runs. By default one under steelyard-runs."""

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> list[str]:
        return [choose("benchmark", name, BENCHMARKS) for name in split_names(value)]
