"""The options of the `humanlike` commands."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from steelyard.core.options import (
    BOARD,
    COMMAND_ONLY,
    INPUT,
    UNRECORDED,
    NameOrObject,
    Options,
    ProtocolOptions,
    SeedOptions,
    VaryOptions,
    flag,
    split_names,
)
from steelyard.models.options import REASONING, GenerationOptions

REPLIES = "replies.csv"
"""The file in a run's folder that has every reply with its code."""
TRANSCRIPTS = "transcripts.parquet"
"""The file beside it that has each reply's prompt, thinking, ending and tokens."""
OUTDATED = "result.outdated"
"""A file that is there while a later run in the folder has yet to replace the Result."""

ASKING = (
    *("temperature", "top_p", "samples", "max_tokens", "thinking_tokens", "chat_template"),
    *REASONING,
)
"""The settings of a run that shape its replies."""

Treatment = Literal["keep", "drop"]
"""Whether `Other`, the code of a reply that gives no valid answer, counts in a similarity."""


class SimilarityOptions(ProtocolOptions, SeedOptions):
    """Whose replies a model is set against, and how the similarity is computed."""

    heading = "Scoring"

    human: Annotated[NameOrObject | None, INPUT] = None
    """A table of people's replies, codes or counts. By default, those that come with the data."""
    other: Annotated[Treatment, BOARD] = "keep"
    """Keep Other, the code of a reply that gives no valid answer, or drop it on both sides."""
    overall: Literal["experiments", "cells"] | None = None
    """What the overall score is the mean of. By default the experiments, unless the upstream
    protocol drops Other."""
    upstream_json: Annotated[Path | None, UNRECORDED] = None
    """Also save the scores to this file, in the layout of the HLB leaderboard's results."""

    @property
    def averaged_over(self) -> str:
        """The value of `overall`, or its default. Upstream averaged cells when it dropped Other."""
        as_upstream_did = (self.other, self.protocol) == ("drop", "upstream")
        return self.overall or ("cells" if as_upstream_did else "experiments")


class StimulusOptions(Options):
    """Which stimuli to ask."""

    heading = "Data"

    data: Annotated[NameOrObject, INPUT, COMMAND_ONLY] = "official"
    """The stimuli: official, open, starter, a table of your own, or a copy of the official
    folder."""
    experiments: Annotated[
        tuple[str, ...] | None,
        BeforeValidator(lambda names: split_names(names) or None),
        flag("--experiments", "--experiment"),
    ] = None
    """Run only these experiments, such as E1,E3."""
    limit: PositiveInt | None = None
    """Run only this many items of each experiment, each in all of its conditions."""


class MeasureOptions(Options):
    """How the model's distribution of replies is measured."""

    heading = "Measure"

    measure: Annotated[Literal["sampled", "exact"], BOARD] = "sampled"
    """Sample replies, or compute a local model's exact probability of each closed answer and
    pronoun."""
    samples: Annotated[PositiveInt, BOARD] = 100
    """Replies to sample per item and condition."""
    temperature: Annotated[PositiveFloat, BOARD] = 1.0
    """The sampling temperature. It must be above 0, since a distribution of replies is scored."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that have this much probability."""
    max_tokens: Annotated[PositiveInt | None, BOARD] = None
    """The most tokens in a whole reply. By default the answer gets 100, and thinking is extra."""
    whole_replies: bool = False
    """Keep generating a reply after its code is decided."""


class HumanlikeOptions(SimilarityOptions, MeasureOptions, StimulusOptions, GenerationOptions):
    """The options of `run`."""

    out: Annotated[Path | None, UNRECORDED] = None
    """The folder that keeps the run. By default, one under steelyard-runs. A name that ends in
    .json gets a copy of the Result instead."""


class HumanlikeOffer(HumanlikeOptions):
    """The options of a leaderboard's runs. An offer may set those that are marked `BOARD`."""

    thinking_tokens: Annotated[NonNegativeInt | None, BOARD] = None
    stop_early: bool = False
    max_parameters: Annotated[PositiveInt | None, BOARD, UNRECORDED] = None
    """The most parameters that a submitted model may have."""


class HumanlikeScoreOptions(SimilarityOptions):
    """The options of `score`."""

    heading = "Scoring"

    data: Annotated[NameOrObject | None, INPUT] = None
    """The stimuli: official, open, starter or a table. By default the run's own, or official."""
    recode: Annotated[bool, COMMAND_ONLY] = False
    """Code the model's replies again, ignoring the codes in the table."""


class HumanlikeCompareOptions(VaryOptions, SeedOptions):
    """The options of `compare`."""
