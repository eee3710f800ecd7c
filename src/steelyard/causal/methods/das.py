"""Distributed alignment search (Geiger et al., 2024), and the same after a non-linear map."""

import torch
from torch import Tensor

from steelyard.causal.featurizers.coupling import Coupling
from steelyard.causal.featurizers.featurizer import Featurizer, interchange
from steelyard.causal.featurizers.linear import Subspace, orthonormal
from steelyard.causal.methods.method import Start

COUPLING_LAYERS = 2
COUPLING_HIDDEN = 64
COUPLING_RATE = 0.001
"""At most. A rotation is normalised and bears IOI's rate of 1; a network's weights do not."""


class Das:
    """Trains a free matrix whose orthonormalised columns span the subspace."""

    def __init__(self, start: Start) -> None:
        rotation = Subspace.random(start.width, start.n_features, start.generator).rotation
        self._matrix = rotation.to(start.device).contiguous().requires_grad_()
        self.parameters = {start.recipe.learning_rate: [self._matrix]}

    def swap(self, base: Tensor, source: Tensor, progress: float) -> Tensor:
        return interchange(self._featurizer(), base, source, None)

    def penalty(self, progress: float) -> None:
        return None

    def finished(self) -> tuple[Featurizer, None]:
        return self._featurizer(), None

    def _featurizer(self) -> Featurizer:
        return Subspace(orthonormal(self._matrix))


class NonlinearDas(Das):
    """Starts as DAS does, since the coupling layers start as the identity."""

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        up = torch.randn(COUPLING_LAYERS, start.width, COUPLING_HIDDEN, generator=start.generator)
        weights = up / start.width**0.5, torch.zeros_like(up[:, 0]), up.new_zeros(up.mT.shape)
        self._weights = [tensor.to(start.device).requires_grad_() for tensor in weights]
        rate = min(COUPLING_RATE, start.recipe.learning_rate)
        self.parameters.setdefault(rate, []).extend(self._weights)

    def _featurizer(self) -> Featurizer:
        return Coupling(orthonormal(self._matrix), *(tensor.clone() for tensor in self._weights))
