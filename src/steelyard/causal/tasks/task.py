"""What a task of the causal variable track is made of."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from steelyard.causal.causal_model import CausalModel, Setting
from steelyard.causal.tasks.checkers import Checker, starts_with
from steelyard.causal.tasks.positions import Position, last_token
from steelyard.core.errors import SteelyardError
from steelyard.core.rows import Row
from steelyard.tasks.cells import has_version
from steelyard.tasks.sources import Rows, RowSource

Reader = Callable[[Row, str], Setting]
"""The causal model's inputs from a row: the base's for the prefix "", else those of the source
whose columns begin with the prefix, such as "random_counterfactual."."""


@dataclass(frozen=True)
class Recipe:
    """How featurizers are trained. The defaults are those of MIB's library, but for `epochs`."""

    epochs: int | None = None
    """None trains until the loss on held-out training rows stops falling."""
    batch_size: int = 32
    learning_rate: float = 0.01
    n_features: int | float = 32
    """Of a DAS subspace: a number, or as a float a share of the site's width."""
    penalty: float = 1e-4
    """On the sum of a mask's gates."""
    mib_epochs: int = 3
    """What None stands for in MIB's own cells, and under the upstream protocol."""

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "learning_rate", "n_features", "mib_epochs"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise SteelyardError(f"The {name.replace('_', ' ')} must be above 0 and finite.")
        if not 0 <= self.penalty < math.inf:
            raise SteelyardError("The penalty must be finite and not negative.")

    def features_at(self, width: int) -> int:
        share = isinstance(self.n_features, float)
        return min(width, max(1, int(self.n_features * width if share else self.n_features)))


@dataclass(frozen=True, kw_only=True)
class CausalTask:
    """A task of your own needs only a name, a causal model and the variables to look for.

    Its rows then have a `prompt`, a column for each input of the causal model, and for each set X a
    column `X_counterfactual` that holds the same fields for the source.
    """

    name: str
    causal_model: CausalModel
    variables: Sequence[str]
    positions: Mapping[str, Position] = field(default_factory=lambda: {"last_token": last_token})
    checker: Checker = starts_with
    new_tokens: int = 1
    sets: Sequence[str] = ()
    """The counterfactual sets that are scored; by default all that the rows hold."""
    recipe: Callable[[str], Recipe] = lambda variable: Recipe()
    reader: Callable[[Rows], Reader] | None = None
    source: RowSource = field(default_factory=lambda: RowSource(columns={"prompt": ()}))
    admits: Callable[[Row], bool] = lambda row: True
    """False for a row that is outside the task, such as a question with five options."""
    holds: Callable[[Row, str], bool] = lambda row, name: has_version(row, f"{name}_counterfactual")
    """Whether a row has a source in the set of that name."""

    shuffled: bool = False
    max_rows: int | None = None
    """As MIB takes a split of the official data: shuffled, then cut."""
    train_splits: Sequence[str] = ("train",)
    asked: str | None = None
    """The input that names the variable which a prompt asks about, if the sets are balanced."""
    heads: Sequence[tuple[int, int]] = ()
    """The (layer, head) sites of a task that is not swept over the residual stream."""
    rivals: Callable[[Setting], tuple[str, str]] | None = None
    """For a task scored by the squared error of a logit difference, the base's two answers."""

    def __post_init__(self) -> None:
        for name in (*self.variables, "raw_output"):
            if name not in self.causal_model.variables:
                raise SteelyardError(f"The causal model of {self.name} has no variable {name!r}.")

    @property
    def metric(self) -> str:
        return "iia" if self.rivals is None else "mse"
