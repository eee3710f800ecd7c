"""What is asked of a model: a variable of a task, on some data, under a protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from steelyard.causal.linear_model import LinearModel
from steelyard.causal.tasks.positions import Position
from steelyard.causal.tasks.registry import load_task
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, choose, require_at_least
from steelyard.core.files import StrPath
from steelyard.core.result import choose_protocol
from steelyard.tasks.sources import choose_split

Data = StrPath | Sequence[Mapping[str, Any]]
"""`official`, `starter`, a folder of splits, or a file or list of rows, which is used whole."""

MAX_NEW_TOKENS = 64


@dataclass(frozen=True)
class Experiment:
    task: str | CausalTask
    variable: str | None = None
    """May be left out if the task has only one."""
    data: Data = "official"
    _: KW_ONLY
    split: str = "test"
    limit: int | None = None
    """Rows of each split, before filtering. A row gives one pair to each counterfactual set."""
    train_data: Data | None = None
    train_limit: int | None = None
    """For training, in place of `data` and `limit`."""
    sets: Sequence[str] = ()
    """The counterfactual sets; by default the task's."""
    filter: bool = True
    """Keep only the pairs whose base and source the model answers correctly."""
    balance: bool | None = None
    """In RAVEL, let half the pairs ask about the variable; by default, in a split."""
    new_tokens: int | None = None
    positions: Mapping[str, Position] = field(default_factory=dict)
    """Token positions besides the task's, or in place of those of the same name."""
    coefficients: LinearModel | StrPath | None = None
    """IOI's linear model, or MIB's file of them. By default it is fitted on the training data."""
    protocol: str = "corrected"
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("limit", "train_limit", "new_tokens"):
            require_at_least(name.replace("_", " "), getattr(self, name), 1)
        if (self.new_tokens or 0) > MAX_NEW_TOKENS:
            raise SteelyardError(f"At most {MAX_NEW_TOKENS} new tokens can be generated.")
        object.__setattr__(self, "split", choose_split(self.split))
        object.__setattr__(self, "protocol", choose_protocol(self.protocol))
        task = self.task_for("")
        if self.variable is None and len(task.variables) > 1:
            raise SteelyardError(
                f"Name a variable of {task.name} with --variable: {', '.join(task.variables)}."
            )
        variable = choose("variable", self.variable or task.variables[0], task.variables)
        object.__setattr__(self, "variable", variable)
        if self.coefficients is not None and task.rivals is None:
            raise SteelyardError(f"Only IOI has coefficients, and the task is {task.name}.")

    def task_for(self, model: str) -> CausalTask:
        """The task with this experiment's changes, and its defaults for the model of that name."""
        task = self.task
        task = load_task(task, self.protocol, model) if isinstance(task, str) else task
        return replace(
            task,
            positions={**task.positions, **self.positions},
            new_tokens=self.new_tokens or task.new_tokens,
        )
