"""Desiderata-based masking (Davies et al., 2023): learn which of some fixed features to swap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steelyard.causal.featurizers.featurizer import Featurizer, interchange
from steelyard.causal.featurizers.linear import Identity, Subspace
from steelyard.causal.featurizers.sae import SparseAutoencoder
from steelyard.causal.methods.method import Start

TEMPERATURES = (1.0, 0.01)


class Mask:
    def __init__(self, start: Start, featurizer: Featurizer) -> None:
        self._featurizer, self._weight = featurizer, start.recipe.penalty
        features, _ = featurizer.featurize(torch.zeros(1, start.width, device=start.device))
        self._logits = torch.zeros(features.shape[-1], device=start.device, requires_grad=True)
        self.parameters = {start.recipe.learning_rate: [self._logits]}

    def swap(self, base: Tensor, source: Tensor, progress: float) -> Tensor:
        return interchange(self._featurizer, base, source, self._gates(progress))

    def penalty(self, progress: float) -> Tensor | None:
        return self._weight * self._gates(progress).sum() if self._weight else None

    def finished(self) -> tuple[Featurizer, Sequence[int] | None]:
        """Where it changes nothing, the features that are not swapped are dropped."""
        featurizer, indices = self._featurizer, (self._logits > 0).nonzero()[:, 0].tolist()
        if not indices:
            return Identity(), []
        if isinstance(featurizer, Subspace):
            return Subspace(featurizer.rotation[:, indices]), None
        if isinstance(featurizer, SparseAutoencoder) and featurizer.top_k is None:
            return featurizer.only(indices), None
        return featurizer, indices

    def _gates(self, progress: float) -> Tensor:
        first, last = TEMPERATURES
        return torch.sigmoid(self._logits / (first + progress * (last - first)))


def over_coordinates(start: Start) -> Mask:
    return Mask(start, Identity())


def over_singular_vectors(start: Start, *, standardised: bool) -> Mask:
    """As in MIB, standardising serves only to find the vectors, which then meet the raw data."""
    vectors = start.moments().singular_vectors(standardised=standardised)
    return Mask(start, Subspace(vectors.to(start.device)))


def over_latents(start: Start) -> Mask:
    return Mask(start, start.sae())
