"""Every option of the circuit commands, each declared once."""

import re
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast, get_args

from cyclopts import Parameter
from pydantic import Field, PositiveInt, SkipValidation, ValidationInfo, field_validator

from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.options import (
    BOARD,
    COMMAND_ONLY,
    INPUT,
    SPEED_ONLY,
    GateOptions,
    NameOrObject,
    Options,
    ProtocolOptions,
    SeedOptions,
    flag,
    split_names,
)
from steelyard.core.plugins import is_reference
from steelyard.models.options import ModelOptions
from steelyard.tasks.options import BUILT_IN_DATA, PairOptions

Level = Literal["edge", "node", "neuron"]
"""What a circuit is made of. A neuron is one of the d_model coordinates of a source's output."""
Ablation = Literal["patching", "zero", "mean", "mean-positional", "optimal"]
MetricName = Literal["logit-difference", "probability-difference", "kl"]
Selection = Literal["top-n", "greedy"]
Scale = Literal["magnitude", "rank", "none"]
Steps = Annotated[int, Field(ge=1, le=10**6)]

if TYPE_CHECKING:
    NameList = Any
else:
    # The command line gives a list. Python may also give one name, paths or functions.
    NameList = SkipValidation[list[str] | None]

NoLevel = Annotated[None, Parameter(parse=False), COMMAND_ONLY]
"""The `level` of a command that has none to choose."""

LEVELS: tuple[Level, ...] = get_args(Level)
ABLATIONS: tuple[str, ...] = get_args(Ablation)
DISCOVERY_PAIRS = 100
"""How many official or starter pairs a circuit is found with by default, as in MIB."""
DRAWN_EDGES = 40
MAX_REPEATS = 100
MAX_SIZES = 100

_ALIASES: dict[str, dict[str, str]] = {
    "level": {f"{level}s": level for level in LEVELS},
    "metric": {
        "logit_diff": "logit-difference",
        "prob_diff": "probability-difference",
        "kl_divergence": "kl",
    },
    "scale": {"plain": "none", "ranks": "rank"},
}
_CHOICES = {"level": LEVELS, "metric": get_args(MetricName), "scale": get_args(Scale)}


def choose_level(name: str) -> Level:
    """Find the level that `name` spells."""
    return cast(Level, choose("level", name, LEVELS, _ALIASES["level"]))


def metric_name(metric: object) -> str:
    """Name a metric. The brackets keep a function called `kl` apart from the built-in metric."""
    name = getattr(metric, "__name__", type(metric).__name__)
    return str(metric) if isinstance(metric, str) else f"{name}()"


def discovery_limit(limit: int | None, data: object) -> int | None:
    """Decide how many pairs a circuit is found with: 100 built-in ones, or all of a user's."""
    is_built_in = isinstance(data, str) and data in BUILT_IN_DATA
    return DISCOVERY_PAIRS if limit is None and is_built_in else limit


class LevelOptions(Options):
    """The level of a circuit, and the spellings that the circuit commands accept."""

    level: Level | None = None
    """Work with edges, nodes or neurons. By default, the level of the method or of the file."""

    @field_validator(*_ALIASES, mode="before", check_fields=False)
    @classmethod
    def _spell_aliases(cls, value: Any, info: ValidationInfo) -> Any:
        name = info.field_name or ""
        if name == "metric" and (
            callable(value) or (isinstance(value, str) and is_reference(value))
        ):
            return value
        return None if value is None else choose(name, value, _CHOICES[name], _ALIASES[name])

    def repeat(self, words: Sequence[str], **used: Any) -> str | None:
        """Write the `steelyard circuits` command with the values used. Lists get commas."""
        joined = {k: ",".join(v) or None for k, v in used.items() if isinstance(v, list)}
        return self.model_copy(update=used | joined).command(["circuits", *words])


class BatchOptions(SeedOptions, ProtocolOptions):
    """The options of anything that runs a model on pairs."""

    batch_size: Annotated[PositiveInt | None, SPEED_ONLY, BOARD] = None
    """Pairs in a batch. By default, as many as fit in memory. Apart from rounding, it changes only
    the methods mask and ugs."""


class PatchOptions(BatchOptions, LevelOptions):
    """How edges are ablated, and how the effect is measured."""

    ablation: Ablation = "patching"
    """What replaces an edge outside the circuit."""
    ablation_file: Annotated[NameOrObject | None, INPUT, COMMAND_ONLY] = None
    """The file of vectors for the optimal ablation, which `train-ablation` writes."""
    metric: NameOrObject = "logit-difference"
    """What measures the model's performance: logit-difference, probability-difference, kl, or your
    own function of the logits and the rows as file.py:function."""

    def key(self) -> str:
        """Hash the options. A user's metric may have been edited, so its work is never resumed."""
        return super().key() if self.metric in _CHOICES["metric"] else secrets.token_hex()

    def settings(self) -> dict[str, Any]:
        """Give the settings for a provenance, in which a metric's function has only its name."""
        return super().settings() | {"metric": self.metric and metric_name(self.metric)}


class TaskOptions(PairOptions, ModelOptions, BatchOptions):
    """A model, and the pairs to run it on."""


class SelectionOptions(LevelOptions):
    """How scores are cut into circuits."""

    selection: Selection = "top-n"
    """Take the best edges, or grow each circuit from the logits by the best edge into it."""


class RepeatOptions(Options):
    """How often a circuit is found."""

    repeats: Annotated[int, Field(ge=1, le=MAX_REPEATS)] | None = None
    """Find the circuit on this many disjoint samples of the pairs, and average the scores. This
    gives each edge's stability, and intervals that cover the choice of the sample."""


class DiscoverOptions(TaskOptions, RepeatOptions, PatchOptions):
    """The options of `discover`."""

    method: Annotated[NameOrObject, INPUT] = "eap-ig-inputs"
    """The method: eap, eap-ig-inputs, eap-ig-activations, clean-corrupted, relp, gim, exact, nap,
    nap-ig, information-flow-routes, ugs, mask, random, or your own as file.py:function."""
    objective: str | None = None
    """The score that the mask method trains for: cpr (the default) or cmd."""
    steps: Steps | None = None
    """The number of integration or training steps. Each method has a default."""
    split: str = "train"


class MembersOptions(TaskOptions, PatchOptions):
    """The options of `evaluate_members`."""


class RankingOptions(MembersOptions, SelectionOptions):
    """The options of anything that cuts a ranking and runs the cuts."""


class EvaluateOptions(RankingOptions):
    """The options of `evaluate`."""

    sizes: Annotated[NameList, COMMAND_ONLY] = None
    """Also give the faithfulness at these sizes, as counts or shares: 50,200,0.5%. CPR and CMD keep
    their ten sizes."""
    random: Annotated[Annotated[int, Field(ge=2, le=MAX_REPEATS)] | None, COMMAND_ONLY] = None
    """Measure the random baseline on these pairs, with so many random rankings."""

    def counts(self, total: int, level: str) -> list[int]:
        """Turn the `sizes` into rising numbers of edges, nodes or neurons, out of a `total`."""
        given = [self.sizes] if isinstance(self.sizes, int | float) else self.sizes
        counts = set()
        for size in split_names(given if given is None or isinstance(given, str) else [*given]):
            if not (number := re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?) ?(%?)", size)):
                raise SteelyardError(
                    f"The size {quote(size)} should be a count such as 50, or a share such as 0.5%."
                )
            value = float(number[1]) / (100 if number[2] else 1)
            is_share = number[2] or (value <= 1 and not size.isdigit())
            count = value * total + 1e-9 if is_share else value  # 0.29 * 100 is just under 29
            if not 1 <= count < total + 1 or not (is_share or value.is_integer()):
                raise SteelyardError(f"The size {size} is not from 1 to {total:,} whole {level}s.")
            counts.add(int(count))
        if len(counts) > MAX_SIZES:
            raise SteelyardError(f"There are {len(counts):,} sizes, and the limit is {MAX_SIZES}.")
        return sorted(counts)


class MeasureOptions(MembersOptions):
    """The options of `measure`."""

    keep: Annotated[NameList, COMMAND_ONLY, Parameter(consume_multiple=True)] = None
    """Keep only these, with commas between: nodes (a9.h6, m3), edges (a9.h6->logits), patterns
    (a9.*), or a file's flagged circuit."""
    knock_out: Annotated[NameList, COMMAND_ONLY, Parameter(consume_multiple=True)] = None
    """Ablate only these, and keep the rest. It takes what --keep does."""
    random: Annotated[int, Field(ge=0, le=1000)] = 10
    """How many random circuits of the same size to measure."""
    each: bool = False
    """Also measure each member's own effect, which takes a run for each."""
    level: NoLevel = None


class SmallestOptions(RankingOptions):
    """The options of `smallest`."""

    margin: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """How far the faithfulness may be from 1."""
    method: Annotated[NameOrObject | None, INPUT] = None
    """The method that finds the ranking, if there is no file. By default, integrated gradients."""


class PositionOptions(MembersOptions):
    """The options of `score_positions`."""

    method: Annotated[NameOrObject, INPUT] = None
    """The method: eap-ig-inputs, eap-ig-activations, eap, clean-corrupted, relp, gim or exact. By
    default the first of these that takes the ablation."""
    steps: Steps | None = None
    """The number of integration steps. By default 5."""
    nodes: Annotated[NameList, INPUT, Parameter(consume_multiple=True)] = None
    """Score only these nodes or patterns, with commas between. It makes exact much faster."""
    spans: Annotated[NameList, INPUT, flag("--span")] = None
    """A named part of the prompts: a column that holds its text, NAME=PATTERN, or NAME@POSITION.
    Repeat it for several. By default, the task's spans, or else each position."""
    by_token: bool = False
    """Score each position, even if the task has spans."""
    level: NoLevel = None


class SubmissionOptions(EvaluateOptions):
    """The options of `evaluate_submission`, and of the command `evaluate`."""

    members: bool = False
    """Give the faithfulness of the one circuit that a file flags, in place of CPR and CMD."""
    model: NameList = None
    """A hub id or a folder. By default, the model in the folder's name, or gpt2. For a submission,
    score only these models; LABEL=SOURCE loads one from elsewhere."""
    task: NameList = None
    """The task. By default, the one in the folder's name, or ioi. For a submission, score only
    these tasks."""


class CompareOptions(GateOptions, RankingOptions):
    """The options of `compare`."""

    names: Annotated[NameList, flag("--name")] = None
    """What to call a circuit. Give it once for each file; by default the file's name is used."""
    model: NameList = None
    """A hub id or a folder; by default gpt2. Give several models of one shape to run one circuit
    on all of them, or one circuit on each. LABEL=SOURCE names one."""
    revision: NameList = None
    """The branch, tag or commit of the model on the hub. Several count as several models."""


class GridOptions(TaskOptions, RepeatOptions, PatchOptions):
    """The options of `run_grid`. The ablation, the split and the limit are the evaluation's."""

    method: Annotated[NameList, flag("--method", "--methods")] = None
    """The methods, with commas between; by default eap-ig-inputs. Options for finding the circuit
    follow colons: eap:mean, eap:node, exact:pairs=4, mask:steps=200."""
    task: Annotated[NameList, flag("--task", "--tasks")] = None
    """The tasks, with commas between; by default ioi."""
    model: Annotated[NameList, flag("--model", "--models")] = None
    """The models, as MIB's names, hub ids or folders; by default gpt2. LABEL=SOURCE names one."""
    revision: Annotated[NameList, flag("--revision", "--revisions")] = None
    """The branch, tag or commit of the model on the hub. Several, with commas between, each get a
    column."""
    all_cells: bool = False
    """Also run MIB's models on the tasks that its track does not give them."""
    discovery_limit: PositiveInt | None = None
    """Training pairs to find circuits with. By default 100 built-in pairs, or all of your own."""


class AblationOptions(TaskOptions):
    """The options of `train_ablation`."""

    steps: Steps = 1000
    """The most training steps for each sublayer. Three checks without a gain end it early."""
    batch_size: PositiveInt | None = None
    """Prompts in a training step. By default 8."""
    split: str = "train"


class AurocOptions(ProtocolOptions):
    """The options of `auroc`."""

    truth: Annotated[NameOrObject | None, COMMAND_ONLY] = None
    """A circuit file whose flags mark the true edges. By default, InterpBench's."""


class EnsembleOptions(LevelOptions):
    """The options of `ensemble`."""

    scale: Scale = "magnitude"
    """Before averaging, divide each circuit's scores by their mean magnitude, replace them by
    their ranks, or leave them as they are."""
    weights: Annotated[list[float] | None, COMMAND_ONLY, flag("--weight")] = None
    """How much a circuit counts. Give it once for each file; by default all count the same."""


class PictureOptions(Options):
    """Which edges a picture shows."""

    top: Annotated[int, Field(ge=1, le=500)] = DRAWN_EDGES
    """The most edges to draw, up to 500."""
    signed: bool = False
    """Draw the highest scores, as CPR takes them, and not the largest magnitudes."""
    pruned: bool = False
    """Leave out the edges that lie on no path from the input to the logits."""


class DrawOptions(PictureOptions, MembersOptions):
    """The options of `draw`."""

    model: NameOrObject | None = None
    """Measure the faithfulness of the drawn edges on this model: a hub id or a folder."""
    level: NoLevel = None


class StandInOptions(LevelOptions):
    """How to read a submission's files without loading a model."""

    model: NameList = None
    """Check a model's cells against another model's shape. Write LABEL=SOURCE, as in gpt2=DIR."""


class VerifyOptions(StandInOptions):
    """The options of `verify_submission`."""

    cells: NameList = None
    """The cells that a server offers in place of MIB's, as TASK/MODEL with commas between."""
    min_tasks: PositiveInt = 2
    """How many tasks the valid cells must cover."""
    min_models: PositiveInt = 2
    """How many models the valid cells must cover."""


class ExportOptions(StandInOptions, SelectionOptions):
    """The options of `export_submission`."""

    form: Literal["scores", "members"] | None = None
    """Write one file of scores for each cell, or cut nine circuits. By default, as they are."""
    objective: Literal["cpr", "cmd"] | None = None
    """Write only the circuits for this score, without `abs` folders. By default, both."""
    format: Literal["pt", "json"] = "pt"
    """The format of the circuit files."""
    partial: bool = False
    """Write the submission even if it has fewer than two tasks or two models."""


class LeaderboardOptions(Options):
    """The options of `export_leaderboard`."""

    method: str | None = None
    """The method to export, if the run has several."""
    name: str | None = None
    """The method's name on the leaderboard. By default, the run's name for it."""
    description: str = ""
    """The method's description on the leaderboard."""
