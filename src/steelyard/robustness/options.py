"""SCORE's datasets and tasks, and the options of its commands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from steelyard.core.errors import SteelyardError, choose
from steelyard.core.options import (
    BOARD,
    COMMAND_ONLY,
    UNRECORDED,
    NameOrObject,
    Options,
    ProtocolName,
    ProtocolOptions,
    SeedOptions,
    VaryOptions,
    flag,
    split_names,
)
from steelyard.models.options import GenerationOptions

MAX_NEW_TOKENS = 1024
TEMPERATURE = 0.7
SEEDS = (1, 2, 3, 4, 5)
N_PROMPTS = 10
MAX_SHOTS = 1000
MIN_MARGIN = 0.001
PLAN = "run.json"
"""The file in a run's folder that says what was asked."""

TASKS = {
    "prompt": "Prompt",
    "choice_order": "Choice order",
    "non_greedy": "Non-greedy",
    "paraphrase": "Paraphrase",
}


@dataclass(frozen=True)
class DatasetDesign:
    """How one dataset is asked and averaged."""

    title: str
    has_options: bool
    templates: str
    """The dataset whose templates it is asked with."""
    slots: int | None = None
    """How many positions the right option is moved to. None means the most that a question has."""
    macro: bool = False
    """Whether accuracy is a mean over subjects, rather than over questions."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The official number of questions, by file."""

    @property
    def tasks(self) -> list[str]:
        """SCORE's tasks that apply to this dataset. Mathematics has no options to reorder."""
        return ["prompt", *["choice_order"] * self.has_options, "non_greedy"]


DESIGNS = {
    "agieval": DatasetDesign(
        "AGIEval",
        has_options=True,
        templates="agieval",
        slots=4,
        sizes={
            "aqua_rat": 254,
            "logiqa_en": 651,
            "lsat_ar": 230,
            "lsat_lr": 510,
            "lsat_rc": 269,
            "sat_en": 206,
            "sat_math": 220,
        },
    ),
    "mmlu_pro": DatasetDesign(
        "MMLU-Pro",
        has_options=True,
        templates="mmlu_pro",
        slots=10,
        macro=True,
        sizes={"test": 12_032},
    ),
    "math": DatasetDesign(
        "MATH",
        has_options=False,
        templates="math",
        sizes={
            "algebra": 1187,
            "counting_and_probability": 474,
            "geometry": 479,
            "intermediate_algebra": 903,
            "number_theory": 540,
            "prealgebra": 871,
            "precalculus": 546,
        },
    ),
    "custom": DatasetDesign("Your questions", has_options=True, templates="mmlu_pro"),
    "custom_math": DatasetDesign("Your problems", has_options=False, templates="math"),
    "custom_text": DatasetDesign("Free text", has_options=False, templates="text"),
}
OFFICIAL = ("agieval", "mmlu_pro", "math")
"""SCORE's own datasets, in the order of the leaderboard's columns."""

DATASET_ALIASES = {
    "agi_eval": "agieval",
    "mmlupro": "mmlu_pro",
    "maths": "math",
    "hendrycks_math": "math",
}
_TASK_ALIASES = {
    "option_order": "choice_order",
    "nongreedy": "non_greedy",
    "paraphrases": "paraphrase",
}


def choose_datasets(names: Sequence[str]) -> tuple[str, ...]:
    """Find the datasets that `names` spell, in their usual order."""
    chosen = {choose("dataset", name, DESIGNS, DATASET_ALIASES) for name in split_names(names)}
    return tuple(name for name in DESIGNS if name in chosen)


def choose_task(name: str) -> str:
    """Find the task that `name` spells, in our words or in lm-eval's."""
    return choose("task", name.removesuffix("_robustness"), TASKS, _TASK_ALIASES)


def _choose_tasks(names: Any) -> tuple[str, ...] | None:
    listed = split_names(names if isinstance(names, Sequence | None) else [names])
    return tuple(sorted(set(map(choose_task, listed)), key=list(TASKS).index)) or None


class GraderOptions(Options):
    """How replies are graded."""

    heading = "Data"

    grader: NameOrObject | None = None
    """How your own questions are graded: choice, math, text, a regular expression that finds the
    answer, or a function as file.py:name. By default the options and the answer key decide."""


class QuestionOptions(GraderOptions):
    """Which questions to ask, and in which ways."""

    heading = "Data"

    data: Annotated[NameOrObject, COMMAND_ONLY] = "official"
    """Where the questions come from: official, starter, or a file or folder of your own."""
    split: Annotated[str, COMMAND_ONLY] = "test"
    """The split to read from a folder. SCORE's datasets have only a test split."""
    datasets: Annotated[tuple[str, ...] | None, flag("--datasets", "--dataset")] = None
    """Ask only these datasets: mmlu_pro, agieval or math. Separate several with commas."""
    tasks: Annotated[tuple[str, ...] | None, flag("--tasks", "--task")] = None
    """Run only these tasks: prompt, choice-order, non-greedy or paraphrase."""
    subjects: Annotated[tuple[str, ...] | None, flag("--subjects", "--subject")] = None
    """Ask only these subjects, such as law, lsat-ar or algebra."""
    levels: Annotated[tuple[str, ...] | None, flag("--levels", "--level")] = None
    """Ask only MATH problems of these levels, from 1 to 5."""
    templates: NameOrObject | None = None
    """The wordings of the prompt: official, starter, or a file or folder of your own. By default
    SCORE's datasets get the official ones, and other questions the starter ones."""

    @field_validator("datasets", "tasks", "subjects", "levels", mode="before")
    @classmethod
    def _spell_names(cls, value: Any, info: ValidationInfo) -> Sequence[str] | None:
        value = [value] if isinstance(value, Integral) else value
        names = split_names(value if isinstance(value, str | None) else list(value))
        if info.field_name == "tasks":
            return _choose_tasks(names)
        return (choose_datasets(names) if info.field_name == "datasets" else names) or None


class PromptOptions(Options):
    """What the model is given before each question."""

    heading = "Prompt"

    system: str | None = None
    """A system message for every question. A template's and a question's own follow it."""
    shots: Annotated[int, Field(ge=0, le=MAX_SHOTS)] = 0
    """Put this many answered questions before each question, as earlier turns of the chat."""
    shot_data: NameOrObject | None = None
    """The file or folder that the shots are drawn from. By default, the other questions."""

    @model_validator(mode="after")
    def _check_shots(self) -> Self:
        if self.shot_data is not None and not self.shots:
            raise SteelyardError("Say with --shots how many to draw from --shot-data.")
        return self


class CostOptions(Options):
    """How many of the questions to ask."""

    heading = "Cost"

    limit: PositiveInt | None = None
    """Ask this many questions of each dataset, drawn in proportion from its subjects."""
    margin: float | None = None
    """Draw questions until every score's interval reaches at most this far each way, such as
    0.02."""
    dry_run: Annotated[bool, UNRECORDED] = False
    """Count the requests and tokens that the run would take, and ask nothing."""

    @field_validator("margin")
    @classmethod
    def _check_margin(cls, margin: float | None) -> float | None:
        if margin is not None and not MIN_MARGIN <= margin < 1:
            raise SteelyardError(
                f"The margin is a fraction from {MIN_MARGIN} to below 1, such as 0.02, "
                f"not {margin}."
            )
        return margin


class DecodingOptions(Options):
    """How the model writes its responses."""

    heading = "Decoding"

    max_new_tokens: Annotated[
        PositiveInt | None, flag("--max-new-tokens", "--max-tokens"), BOARD
    ] = None
    """The most tokens in a whole response. By default the answer may have 1,024, and thinking is
    counted apart."""
    temperature: Annotated[PositiveFloat, BOARD] = TEMPERATURE
    """The sampling temperature of the non-greedy task."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """In the non-greedy task, sample from the likeliest tokens that have this much probability."""
    top_k: PositiveInt | None = None
    """In the non-greedy task, sample from only this many of the likeliest tokens."""


class RobustnessOptions(
    ProtocolOptions,
    SeedOptions,
    DecodingOptions,
    CostOptions,
    PromptOptions,
    QuestionOptions,
    GenerationOptions,
):
    """The options of `run`."""

    model: NameOrObject
    out: Annotated[Path | None, UNRECORDED] = None
    """The folder that keeps the run. By default, one under steelyard-runs. A name that ends in
    .json gets a copy of the Result instead."""


class RobustnessOffer(DecodingOptions):
    """The settings of a leaderboard's offer."""

    thinking_tokens: Annotated[NonNegativeInt | None, BOARD] = None
    """Tokens that a reasoning model may spend on thinking, beside the limit of its answer."""
    templates: Annotated[Literal["official", "starter"] | None, BOARD] = None
    """The wordings of the prompt. By default official data gets the official ones."""
    tasks: Annotated[tuple[str, ...] | None, BeforeValidator(_choose_tasks), BOARD] = None
    """Run only these tasks: prompt, choice-order or non-greedy."""
    shots: Annotated[int, Field(ge=0, le=MAX_SHOTS), BOARD] = 0
    """Put this many answered questions before each question."""
    max_parameters: Annotated[PositiveInt | None, BOARD] = None
    """The most parameters that a submitted model may have."""


class StoredReplyOptions(GraderOptions):
    """Which stored replies to read, and how they are graded."""

    model: Annotated[str | None, COMMAND_ONLY] = None
    """The model to read, where a table or a folder of logs holds several."""


class RescoreOptions(ProtocolOptions, StoredReplyOptions):
    """The options of `rescore`."""

    seed: Annotated[NonNegativeInt | None, COMMAND_ONLY] = None
    """The seed of the bootstrap. By default, the run's own."""


class TranscriptOptions(StoredReplyOptions):
    """The options of `export` and `steelyard view`."""

    protocol: ProtocolName | None = None
    """The protocol under which replies are read. By default the run's own, and corrected for two
    runs."""


class RobustnessCompareOptions(ProtocolOptions, SeedOptions, GraderOptions, VaryOptions):
    """The options of `compare`."""


class PrecheckOptions(Options):
    """The options of `check_model`."""

    revision: Annotated[str | None, COMMAND_ONLY] = None
    """The branch, tag or commit of the model on the hub."""
