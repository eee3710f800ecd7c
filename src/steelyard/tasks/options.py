"""The options that choose a task's pairs."""

from typing import Annotated

from pydantic import PositiveInt

from steelyard.core.options import COMMAND_ONLY, INPUT, NameOrObject, Options

BUILT_IN_DATA = ("official", "starter")


class PairOptions(Options):
    """Which pairs of prompts to load."""

    heading = "Data"

    task: Annotated[str, INPUT, COMMAND_ONLY] = "ioi"
    """The task: ioi, mcqa, arithmetic_addition, arithmetic_subtraction, arc_easy, arc_challenge,
    or custom for your own pairs."""
    data: Annotated[NameOrObject, INPUT, COMMAND_ONLY] = "official"
    """Where the rows come from: official, starter, or a file or folder of your own."""
    split: Annotated[str, INPUT, COMMAND_ONLY] = "validation"
    """The split to use: train, validation or test. A single file is used whole."""
    limit: Annotated[PositiveInt | None, INPUT] = None
    """Use only the first so many pairs that the model's tokenizer does not rule out."""
    counterfactual: Annotated[str | None, INPUT] = None
    """Which of a row's counterfactual prompts to use. By default, the one that MIB uses."""
    verbatim: Annotated[bool, INPUT] = False
    """Take text exactly as written, without trimming, adding or repairing spaces."""
