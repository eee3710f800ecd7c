"""The mean and the second moment of each site's vectors, summed batch by batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from steelyard.causal.engine.plan import PatchPlan, TokenPair
from steelyard.causal.engine.runner import Runner
from steelyard.causal.engine.traces import read_sites
from steelyard.causal.featurizers import (
    Coupling,
    Featurizer,
    Identity,
    Intervention,
    SparseAutoencoder,
    Subspace,
    interchange,
    orthonormal,
)
from steelyard.causal.sites import Site
from steelyard.causal.tasks.task import Recipe
from steelyard.core.progress import track

_LEAST_DEVIATION = 1e-6


@dataclass
class Moments:
    count: int
    total: Tensor  # [width]
    products: Tensor  # [width, width]

    def singular_vectors(self, *, standardised: bool) -> Tensor:
        """[width, min(count, width) - 1]: the right singular vectors of the data, largest first."""
        matrix = self.products / self.count
        if standardised:
            mean = self.total / self.count
            matrix = matrix - mean.outer(mean)
            deviation = matrix.diagonal().clamp_min(_LEAST_DEVIATION**2).sqrt()
            matrix = matrix / deviation.outer(deviation)
        vectors = torch.linalg.eigh(matrix).eigenvectors.flip(1)
        return vectors[:, : max(1, min(self.count, len(matrix)) - 1)].float()


def measure_moments(
    runner: Runner, widths: Mapping[Site, int], pairs: Sequence[TokenPair]
) -> dict[Site, Moments]:
    # In float64, since centring cancels most digits of a residual stream's few huge coordinates.
    zeros = torch.zeros((), dtype=torch.float64).new_zeros
    found = {site: Moments(0, zeros(width), zeros(width, width)) for site, width in widths.items()}
    plan = PatchPlan([{site: Intervention(site)} for site in widths], runner.decoder.n_layers)
    with track("Collecting activations", len(pairs), show=runner.progress) as advance:
        for span in runner.batches(plan, pairs):
            own = pairs[span]
            prompts = [prompt for pair in own for prompt in (pair.base, pair.source)]
            places = [
                {name: both[side] for name, both in pair.places.items()}
                for pair in own
                for side in (0, 1)
            ]
            vectors = read_sites(runner.decoder, plan.sites, prompts, places, own[0].pad_token)
            for site, moments in found.items():
                x = (
                    torch.cat([read[site] for read in vectors])
                    .cpu()
                    .double()
                    .view(-1, widths[site])
                )
                moments.count += len(x)
                moments.total += x.sum(0)
                moments.products.addmm_(x.T, x)
            advance(len(own))
    return found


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
