"""The input of a circuit discovery method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from steelyard.circuits.engine.batch import PatchSetup, Workload
from steelyard.circuits.engine.masking import MaskedModel
from steelyard.circuits.graph import Graph
from steelyard.circuits.options import Level
from steelyard.models.batching import BatchRunner
from steelyard.models.decoder import Model
from steelyard.tasks.tokens import TokenPair


@dataclass(frozen=True)
class Problem:
    """What a method is given. It returns scores of the shape `graph.shape_at(level)`."""

    model: Model
    graph: Graph
    pairs: Sequence[TokenPair] = field(repr=False)
    level: Level
    steps: int
    objective: str | None
    seed: int
    setup: PatchSetup = field(repr=False)
    """The ablation and the metric."""
    runner: BatchRunner = field(repr=False)

    def load(self, gradient_passes: int = 0) -> Workload:
        """Describe the cost of work that makes so many gradient passes, for batch planning."""
        return Workload(self.setup.constants is None, gradient_passes)

    def masked(self, pairs: Sequence[TokenPair]) -> MaskedModel:
        """Make the metric on these pairs a differentiable function of a mask over the edges."""
        return MaskedModel(self.setup, self.graph, pairs)

    def batches(self) -> Iterator[MaskedModel]:
        """Yield all the pairs as `masked` batches that fit the free memory."""
        load = self.load(gradient_passes=6 * self.graph.n_heads)  # each receiver keeps its input
        for indices in load.split(self.runner)(list(self.pairs)):
            yield self.masked([self.pairs[i] for i in indices])
