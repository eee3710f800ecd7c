"""What SCORE consists of: its datasets, its tasks and how it decodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from steelyard.core.errors import choose

MAX_NEW_TOKENS = 1024
TEMPERATURE = 0.7
SEEDS = (1, 2, 3, 4, 5)
N_PROMPTS = 10

TASKS = {"prompt": "Prompt", "choice_order": "Choice order", "non_greedy": "Non-greedy"}


@dataclass(frozen=True)
class Design:
    """How one dataset is asked and averaged."""

    title: str
    has_options: bool
    wording: str
    """The dataset whose templates it is asked with."""
    slots: int | None = None
    """How many places the right option visits; None for as many as the longest question has."""
    macro: bool = False
    """Whether each subject counts the same towards accuracy, or each question."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The official number of questions, by file."""

    @property
    def tasks(self) -> list[str]:
        return [task for task in TASKS if self.has_options or task != "choice_order"]


DESIGNS = {
    "agieval": Design(
        "AGIEval",
        has_options=True,
        wording="agieval",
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
    "mmlu_pro": Design(
        "MMLU-Pro",
        has_options=True,
        wording="mmlu_pro",
        slots=10,
        macro=True,
        sizes={"test": 12_032},
    ),
    "math": Design(
        "MATH",
        has_options=False,
        wording="math",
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
    "custom": Design("Your questions", has_options=True, wording="mmlu_pro"),
    "custom_math": Design("Your problems", has_options=False, wording="math"),
}
OFFICIAL = ("agieval", "mmlu_pro", "math")
"""In the order of the leaderboard's columns."""

DATASET_ALIASES = {
    "agi_eval": "agieval",
    "mmlupro": "mmlu_pro",
    "maths": "math",
    "hendrycks_math": "math",
}
_TASK_ALIASES = {"option_order": "choice_order", "nongreedy": "non_greedy"}

Names = str | Sequence[str] | None
"""Several names, as a list or with commas between them; None for all."""


def split_names(names: Names) -> list[str]:
    groups = [names] if isinstance(names, str) else names or []
    return [name.strip() for group in groups for name in str(group).split(",") if name.strip()]


def choose_datasets(names: Names) -> list[str]:
    chosen = {choose("dataset", name, DESIGNS, DATASET_ALIASES) for name in split_names(names)}
    return [name for name in DESIGNS if name in chosen]


def choose_tasks(names: Names) -> list[str]:
    chosen = {
        choose("task", name.removesuffix("_robustness"), TASKS, _TASK_ALIASES)
        for name in split_names(names)
    }
    return [task for task in TASKS if task in chosen or not chosen]
