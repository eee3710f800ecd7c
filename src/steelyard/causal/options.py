"""Every option of the causal commands, and the policy for a submission's scripts."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SkipValidation,
)

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.options import (
    BOARD,
    COMMAND_ONLY,
    INPUT,
    UNRECORDED,
    GateOptions,
    NameOrObject,
    Options,
    ProtocolOptions,
    SeedOptions,
    flag,
    split_names,
)
from steelyard.models.options import ModelOptions

FULL_VECTOR = "full_vector"
"""The method that swaps the whole vector, and so has nothing to train."""


# The command line gives a list as one word with commas. Python may also give a sequence.
def _names(value: Any) -> tuple[Any, ...]:
    return tuple(re.findall(r"[^\s,;]+", value) if isinstance(value, str) else value or ())


def _patches(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        return _names(re.sub(r"\s*\+\s*", "+", value))
    return tuple(value) if isinstance(value, Iterable) else (value,) if value else ()


def _layers(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, str | int):
        return None if value is None else tuple(value)
    layers: list[int] = []
    for part in _names(str(value)):
        ends = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part, re.ASCII)
        if ends is None or int(ends[1]) > int(ends[2] or ends[1]):
            raise SteelyardError(f"Layers are written as 0-3,7, not as {quote(part)}.")
        layers += range(int(ends[1]), int(ends[2] or ends[1]) + 1)
    return tuple(layers)


def _heads(value: Any) -> tuple[tuple[int, int], ...] | None:
    if not isinstance(value, str):
        return None if value is None else tuple(value)
    heads = [re.fullmatch(r"(\d{1,4})[.:](\d{1,4})", part, re.ASCII) for part in _names(value)]
    if not heads or not all(heads):
        raise SteelyardError(f"Heads are written as layer.head, as in 7.3,7.9, not {quote(value)}.")
    return tuple((int(head[1]), int(head[2])) for head in heads if head)


class CausalDataOptions(ProtocolOptions, SeedOptions):
    """Which pairs are scored, and which are trained on."""

    heading = "Data"

    data: Annotated[NameOrObject, INPUT, COMMAND_ONLY] = "official"
    """Where the rows come from: official, starter, or a file or folder of your own."""
    split: Annotated[str, COMMAND_ONLY, BOARD] = "test"
    """The split to score: train, validation or test. A single file is used whole."""
    limit: PositiveInt | None = None
    """Use only the first so many rows of each split, counted before filtering."""
    train_data: Annotated[NameOrObject, INPUT] = None
    """The rows to train on, and to fit IOI's linear model to. By default, those of --data."""
    train_limit: PositiveInt | None = None
    """The number of rows to train on. By default, --limit."""
    sets: Annotated[NameOrObject, AfterValidator(_names)] = ()
    """The counterfactual sets to score, written as a,b. By default, the task's."""
    filter: Annotated[bool, BOARD] = True
    """Keep only the pairs whose base and source the model answers correctly."""
    balance: Annotated[bool | None, Parameter(negative="--no-balance")] = None
    """In RAVEL, make half of the pairs ask about the variable. By default, a split is balanced and
    a single file is not."""
    new_tokens: Annotated[PositiveInt | None, Field(le=64)] = None
    """The number of tokens to generate for each answer. By default, the task's."""

    def flags(self) -> dict[str, Any]:
        """Give the flags, with the sets as one word."""
        changed = {"--sets": ",".join(self.sets) or None, "--no-balance": self.balance is False}
        return super().flags() | changed


class ExperimentOptions(CausalDataOptions):
    """Which variable of which task to look for."""

    heading = "Data"

    task: Annotated[NameOrObject, INPUT, COMMAND_ONLY] = "ioi"
    """The task: ioi, mcqa, arc_easy, arithmetic, ravel, custom for your own pairs, or a CausalTask
    of your own as file.py:NAME."""
    variable: str | None = None
    """The variable to look for, if the task has several: output_token or output_position in ioi;
    answer_pointer or answer in mcqa and arc_easy; Country, Continent or Language in ravel."""
    coefficients: Annotated[Path | None, SkipValidation, INPUT] = None
    """MIB's JSON file with IOI's linear model. By default, the model is fitted."""


class ScoringOptions(ModelOptions):
    """How a model's scores are computed and where they are written."""

    batch_size: Annotated[PositiveInt | None, UNRECORDED, BOARD, Parameter(group="Model")] = None
    """The number of pairs to run at once. By default, as many as fit in memory."""
    mib_results: Annotated[Path | None, UNRECORDED, Parameter(group="Output")] = None
    """Also write MIB's result files to this folder."""


class SiteOptions(Options):
    """Which sites are patched, and which of them together."""

    heading = "Sites"

    layers: Annotated[NameOrObject, AfterValidator(_layers), flag("--layers", "--layer")] = None
    """The layers to patch, written as 0-3,7. By default, all."""
    positions: Annotated[
        NameOrObject, AfterValidator(_names), flag("--positions", "--position")
    ] = ()
    """The token positions to patch, written as a,b. By default, all of the task's."""
    heads: Annotated[NameOrObject, AfterValidator(_heads)] = None
    """Attention heads to patch together, written as 7.3,7.9. IOI has MIB's four by default."""
    components: Annotated[
        NameOrObject, AfterValidator(_names), flag("--components", "--component")
    ] = ()
    """The outputs to patch in each layer, written as a,b: residual, attention or mlp. By default,
    residual."""
    window: Annotated[PositiveInt | None, Field(le=10**4)] = None
    """Patch this many layers in a row together, starting at each layer in turn."""
    sites: Annotated[NameOrObject, AfterValidator(_patches)] = ()
    """The patches in full, with + between sites that are patched together and commas between
    patches: mlp.2-4@last_token+head.7.3@all,residual.5@last_token."""


class StudyOptions(SiteOptions, ExperimentOptions, ScoringOptions):
    """An experiment on one model, at some of its sites."""

    def settings(self) -> dict[str, Any]:
        """Give the settings, less the inputs and kinds of site that a run did not name."""
        settings = super().settings() | {"sets": ",".join(self.sets)}
        for name in ("train_data", "coefficients", "layers", "heads", "components", "sites"):
            if not isinstance(settings[name], str):
                del settings[name]
        return {name: value for name, value in settings.items() if name != "window" or value}


class SweepOptions(StudyOptions):
    """The options of `sweep`."""

    heading = "Sites"

    search: bool = False
    """Score every subset of the heads."""


class RecipeOptions(Options):
    """Changes to the task's recipe for training."""

    heading = "Training"

    epochs: Annotated[PositiveInt | None, Field(le=10**6)] = None
    """The number of passes over the training pairs. By default, training stops when the held-out
    loss stops falling, except in MIB's own cells, which keep MIB's number."""
    batch_size: PositiveInt | None = None
    """The number of pairs in one training step. By default, the task's."""
    learning_rate: PositiveFloat | None = None
    """The learning rate of the AdamW optimiser. By default, the task's."""
    n_features: PositiveInt | None = None
    """The number of dimensions of a learnt subspace. By default, the task's."""
    penalty: NonNegativeFloat | None = None
    """The weight in the loss of the sum of a mask's gates. By default, the task's."""


class TrainOptions(RecipeOptions, StudyOptions):
    """The options of `train`."""

    heading = "Training"

    method: NameOrObject = "das"
    """The method: das, dbm, dbm-pca, dbm-svd, dbm-sae, nonlinear, full_vector, or a Method or a
    featurizer of your own as file.py:NAME."""
    sae: NameOrObject = None
    """For dbm-sae, a file, folder or hub path of sparse autoencoders. In it, {layer} stands for the
    layer."""
    eval_batch_size: Annotated[PositiveInt | None, UNRECORDED] = None
    """The number of pairs to run at once. By default, as many as fit in memory."""
    out: Path | None = None
    """The submission folder to add the featurizers to. On the command line, a .json file saves the
    Result instead."""

    def settings(self) -> dict[str, Any]:
        """Give the settings, with no recipe if nothing is trained."""
        unused = RecipeOptions.model_fields if self.method == FULL_VECTOR else ()
        return {name: value for name, value in super().settings().items() if name not in unused}


@dataclass(frozen=True, kw_only=True)
class CodePolicy:
    """Says what a submission's scripts are allowed to do."""

    allowed: bool = True
    """If false, no script is run, and a submission that needs one is not valid."""
    trusted: bool = False
    """Run scripts outside the sandbox, with all of the user's rights and no limit on memory."""
    private: bool = False
    """The data is secret. An error then names the script and repeats nothing that came from it,
    since any text or number of its choosing could spell out a prompt."""
    seconds: float = 30
    """The time for one step: importing a script, building a featurizer, or one batch."""
    memory_gb: float = 8
    output_kb: int = 1024
    """The most that one step may print."""

    def __post_init__(self) -> None:
        for name in ("seconds", "memory_gb", "output_kb"):
            if not 0 < getattr(self, name) < math.inf:
                raise SteelyardError(f"A script's limit of {name} must be a number above 0.")


class CellOptions(Options):
    """Which of a submission's cells to use."""

    heading = "Cells"

    task: NameOrObject = None
    """Use only the cells of this task. A task of your own must be named, as file.py:NAME."""
    variable: str | None = None
    """Use only the cells of this variable."""
    method: str | None = None
    """Use only the cells of this method."""
    model: NameOrObject = None
    """Use only the cells of this model. If there are none, the model stands in for those of its
    transformers class."""


class CausalExportOptions(CellOptions):
    """The options of `export_submission`."""

    out: Path
    """The folder to write, which must be empty or new."""
    coefficients: Path | None = None
    """MIB's JSON file of IOI coefficients, to use in place of the cells' own."""


class CausalVerifyOptions(CellOptions):
    """The options of `verify_submission`."""

    heading = "Checks and scripts"

    cells: Annotated[NameOrObject, AfterValidator(split_names)] = ()
    """Accept only a server's cells, written as TASK/VARIABLE/MODEL with commas between."""
    data: NameOrObject = "starter"
    """The rows on which a script's token positions are tried."""
    featurizer: NameOrObject = None
    """The featurizer of your own that the cells were saved with, or its class, as file.py:NAME."""
    trust_code: bool = False
    """Run the submission's scripts outside the sandbox, with all of your rights."""
    private_data: bool = False
    """Show nothing that a script says once it has seen the data."""
    code_seconds: Annotated[PositiveFloat, BOARD] = CodePolicy.seconds
    """The time that a script may take for one step, in seconds."""
    code_memory_gb: Annotated[PositiveFloat, BOARD, flag("--code-memory")] = CodePolicy.memory_gb
    """The memory that a script may use, in gigabytes."""

    @property
    def policy(self) -> CodePolicy:
        return CodePolicy(
            trusted=self.trust_code,
            private=self.private_data,
            seconds=self.code_seconds,
            memory_gb=self.code_memory_gb,
        )

    def flags(self) -> dict[str, Any]:
        """Give the flags, with the cells as one word and a script's limits only if changed."""
        limits = {"--code-seconds": CodePolicy.seconds, "--code-memory": CodePolicy.memory_gb}
        flags = super().flags() | {"--cells": ",".join(self.cells) or None}
        return {k: v for k, v in flags.items() if k not in limits or v != limits[k]}


class CausalSubmissionOptions(CausalDataOptions, CausalVerifyOptions, ScoringOptions):
    """The options of `evaluate_submission`."""

    baselines: Annotated[bool, BOARD] = True
    """Also score a random subspace and the full vector at each site."""


class CausalCompareOptions(GateOptions):
    """The options of `compare`."""

    names: Annotated[list[str] | None, flag("--name")] = None
    """What to call a run. Give it once for each file; by default the file's name is used."""
    task: str | None = None
    """The name of the task to compare on, if the Results of `evaluate` share several."""
    variable: str | None = None
    """The variable to compare on, if they share several."""


class AggregateOptions(Options):
    """The options of `aggregate_upstream_results`."""

    private: bool = False
    """Use the scores on the private test sets, in place of the public ones."""
    mib_out: Annotated[Path | None, UNRECORDED] = None
    """Write MIB's aggregated JSON to this file."""
    latex: Annotated[Path | None, UNRECORDED] = None
    """Write a LaTeX table, for the booktabs package, to this file."""
