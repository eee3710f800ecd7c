"""What a method is given, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from steelyard.causal.featurizers.featurizer import Featurizer
from steelyard.causal.featurizers.sae import SparseAutoencoder
from steelyard.causal.methods.moments import Moments
from steelyard.causal.sites import Site
from steelyard.causal.tasks.task import Recipe


@dataclass(frozen=True)
class Start:
    site: Site
    width: int
    n_features: int
    recipe: Recipe
    device: torch.device
    generator: torch.Generator
    """On the CPU, seeded by the run and the site, so that no site depends on the others."""
    moments: Callable[[], Moments]
    """Of the site's vectors on the training bases and sources."""
    sae: Callable[[], SparseAutoencoder]


class Learner(Protocol):
    @property
    def parameters(self) -> Mapping[float, Sequence[Tensor]]:
        """The leaves to train, by their learning rate."""

    def swap(self, base: Tensor, source: Tensor, progress: float) -> Tensor:
        """The patched vectors [rows, width].

        `progress` runs from 0 to 1 over the steps. Where their number is open it rises towards 1,
        and is 1 whenever the held-out loss is measured.
        """

    def penalty(self, progress: float) -> Tensor | None: ...

    def finished(self) -> tuple[Featurizer, Sequence[int] | None]:
        """The featurizer, and the features to swap."""


@dataclass(frozen=True)
class Method:
    name: str
    learner: Callable[[Start], Learner]
    n_floats: Callable[[int, int], int] = lambda width, n_features: 4 * width * n_features
    """Roughly what a site needs in training, which decides how many are trained at once."""
