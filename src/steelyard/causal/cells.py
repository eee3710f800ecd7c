"""x"""

from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from steelyard.causal.tasks.registry import choose_task, load_task
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.models.names import hub_id, short_name


class Names(NamedTuple):
    folder: str
    """In the name of a submission's cell."""
    result: str
    """In a result file, and as a causal model's `id`."""


TASK_NAMES = {
    "ioi": Names("ioi_task", "ioi"),
    "mcqa": Names("4_answer_MCQA", "4_answer_MCQA"),
    "arc_easy": Names("ARC_easy", "ARC_easy"),
    "arithmetic_addition": Names("arithmetic", "arithmetic"),
    "ravel": Names("ravel_task", "RAVEL"),
}

MODEL_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "qwen2.5": "Qwen2ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "llama3": "LlamaForCausalLM",
}
"""By short name. MIB's files give only the class, which other models share."""

MODELS_OF = {
    "ioi": ("gpt2", "qwen2.5", "gemma2", "llama3"),
    "mcqa": ("qwen2.5", "gemma2", "llama3"),
    "arc_easy": ("gemma2", "llama3"),
    "arithmetic_addition": ("gemma2", "llama3"),
    "ravel": ("gemma2", "llama3"),
}
"""With each task's variables, the leaderboard's 26 cells. Any other can be scored locally."""


class OfferedCell(NamedTuple):
    task: str
    variable: str
    model: str
    """A hub id or a folder."""

    def __str__(self) -> str:
        return f"{self.task}/{self.variable}/{self.label}"

    @property
    def label(self) -> str:
        return short_name(self.model, "causal") or PurePath(self.model).name


def read_cells(names: Iterable[str]) -> list[OfferedCell]:
    """From `TASK/VARIABLE/MODEL` items, such as `ioi/output_token/gpt2`."""
    cells: dict[str, OfferedCell] = {}
    for name in names:
        if len(parts := name.strip().split("/", 2)) < 3 or not all(parts):
            raise SteelyardError(
                f"The cell {quote(name)} should be TASK/VARIABLE/MODEL, as in ravel/Country/gpt2."
            )
        task = choose_task(parts[0])
        variable = choose("variable", parts[1], load_task(task).variables)
        cell = OfferedCell(task, variable, hub_id(parts[2], "causal"))
        if (other := cells.setdefault(str(cell), cell)) != cell:
            raise SteelyardError(f"The models {other.model} and {cell.model} share a name.")
    return list(cells.values())
