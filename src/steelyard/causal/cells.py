"""A leaderboard's cells, each a variable of a task on a model, and MIB's names for their parts."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, Field

from steelyard.causal.tasks.registry import choose_task, known_task
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.models.names import hub_id, short_name


class MibTaskNames(NamedTuple):
    """Holds MIB's names for a task: in a submission's folders, and in a result file."""

    folder: str
    result: str


TASK_NAMES = {
    "ioi": MibTaskNames("ioi_task", "ioi"),
    "mcqa": MibTaskNames("4_answer_MCQA", "4_answer_MCQA"),
    "arc_easy": MibTaskNames("ARC_easy", "ARC_easy"),
    "arithmetic_addition": MibTaskNames("arithmetic", "arithmetic"),
    "ravel": MibTaskNames("ravel_task", "RAVEL"),
}

MODEL_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "qwen2.5": "Qwen2ForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "llama3": "LlamaForCausalLM",
}
"""MIB's files give only a model's transformers class, which other models share."""

MODELS_OF = {
    "ioi": ("gpt2", "qwen2.5", "gemma2", "llama3"),
    "mcqa": ("qwen2.5", "gemma2", "llama3"),
    "arc_easy": ("gemma2", "llama3"),
    "arithmetic_addition": ("gemma2", "llama3"),
    "ravel": ("gemma2", "llama3"),
}
"""With each task's variables, these make MIB's 26 cells. Any other can be scored locally."""

_Size = Annotated[int, Field(gt=0, le=2**16)]
_SizeOrNone = Annotated[int, Field(ge=0, le=2**16)]


class ModelShape(BaseModel, frozen=True):
    """Holds the sizes that decide which sites a model has, and how wide they are."""

    n_layers: _Size
    n_heads: _SizeOrNone
    """0, like `d_head`, if only the residual stream can be reached."""
    d_model: _Size
    d_head: _SizeOrNone

    @classmethod
    def of(cls, network: Any) -> Self:
        """Read the sizes from what runs a loaded model."""
        return cls(**{name: getattr(network, name, 0) for name in cls.model_fields})

    def suits(self, model: Self) -> bool:
        """Say whether a model has all the sites of this shape, at the same widths."""
        bare = model.model_copy(update={"n_heads": 0, "d_head": 0})
        return self in (model, bare)


SHAPES = {
    "gpt2": ModelShape(n_layers=12, n_heads=12, d_model=768, d_head=64),
    "qwen2.5": ModelShape(n_layers=24, n_heads=14, d_model=896, d_head=64),
    "gemma2": ModelShape(n_layers=26, n_heads=8, d_model=2304, d_head=256),
    "llama3": ModelShape(n_layers=32, n_heads=32, d_model=4096, d_head=128),
}
"""With these, verification needs neither the network nor access to MIB's gated models."""


def mib_task_name(task: str) -> str:
    """Give a task's name in MIB's result files, or the name itself if MIB lacks the task."""
    return TASK_NAMES[task].result if task in TASK_NAMES else task


class OfferedCell(NamedTuple):
    """Names a cell of a server's leaderboard. The model is a hub id or a folder."""

    task: str
    variable: str
    model: str

    def __str__(self) -> str:
        return f"{self.task}/{self.variable}/{self.label}"

    @property
    def label(self) -> str:
        """Give MIB's short name for the model, or else the last part of its name."""
        return short_name(self.model, "causal") or PurePath(self.model).name


def read_cells(names: Iterable[str]) -> list[OfferedCell]:
    """Read cells that are written as `TASK/VARIABLE/MODEL`, such as `ioi/output_token/gpt2`."""
    cells: dict[str, OfferedCell] = {}
    for name in names:
        if len(parts := name.strip().split("/", 2)) < 3 or not all(parts):
            raise SteelyardError(
                f"The cell {quote(name)} should be TASK/VARIABLE/MODEL, as in ravel/Country/gpt2."
            )
        task = choose_task(parts[0])
        variable = choose("variable", parts[1], known_task(task).variables)
        cell = OfferedCell(task, variable, hub_id(parts[2], "causal"))
        if (other := cells.setdefault(str(cell), cell)) != cell:
            raise SteelyardError(f"The models {other.model} and {cell.model} share a name.")
    return list(cells.values())
