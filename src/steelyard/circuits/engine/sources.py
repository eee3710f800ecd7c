"""The metric's gradient at the output of every source, and from it the scores of neurons."""

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.circuits.engine.changes import Changes
from steelyard.circuits.engine.clean import entry
from steelyard.circuits.engine.constants import centred
from steelyard.circuits.engine.receivers import Runs
from steelyard.circuits.graph import Graph
from steelyard.models.decoder import Site
from steelyard.models.layers import wide


class SourceGradients:
    """Sums over the runs that have been added. A layer's heads share one gradient."""

    is_full = False

    def __init__(self, batch: Batch, graph: Graph) -> None:
        self.batch, self.graph = batch, graph
        self._sublayers = {entry(index): index for index in range(len(graph.sublayers))}
        self._sums: dict[int, Tensor] = {}  # by sublayer, [rows, d_model]

    def add(self, runs: Runs) -> None:
        outputs: dict[int, Tensor] = {}

        def watch(layer: int, site: Site, x: Tensor) -> Tensor:
            if x.requires_grad and (layer, site) in self._sublayers:
                outputs[self._sublayers[layer, site]] = x
            return x

        with torch.enable_grad():
            metric = runs.metric(self.batch, runs.call(watch))
            gradients = torch.autograd.grad(metric, list(outputs.values()))
        for sublayer, gradient in zip(outputs, gradients, strict=True):
            total = gradient.unflatten(0, (-1, runs.n)).sum(1, dtype=wide(gradient.dtype))
            self._sums[sublayer] = total + self._sums.get(sublayer, 0)

    def scores(self, changes: Changes, sublayers: range) -> Tensor:
        """[sources, d_model]: each change of these sublayers times its gradient."""
        scores = self.batch.clean.new_zeros(self.graph.shape_at("neuron"), dtype=changes.dtype)
        for sublayer in sublayers:
            products = centred(self.batch.decoder, changes.of(sublayer)) * self._sums[sublayer]
            scores[self.graph.sublayers[sublayer]] = products.sum(1)
        return scores
