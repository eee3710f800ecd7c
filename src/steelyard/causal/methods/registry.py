"""The built-in methods: what each trains at one site, and looking one up by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from steelyard.causal.engine import PatchPair, PatchPlan, PatchRunner, read_sites
from steelyard.causal.featurizers import (
    Coupling,
    Featurizer,
    Identity,
    Intervention,
    SparseAutoencoder,
    Subspace,
    interchange,
    is_built_in,
    orthonormal,
)
from steelyard.causal.options import FULL_VECTOR
from steelyard.causal.sites import Site
from steelyard.causal.tasks.task import Recipe
from steelyard.core.errors import SteelyardError, choose, first_line, quote
from steelyard.core.plugins import Registry, is_reference, load_reference, named

_LEAST_DEVIATION = 1e-6


@dataclass
class Moments:
    """Holds the count, the sum and the summed outer products of a site's vectors."""

    count: int
    total: Tensor  # [width]
    products: Tensor  # [width, width]

    def singular_vectors(self, *, standardised: bool) -> Tensor:
        """Find the data's right singular vectors, largest first: [width, min(count, width) - 1]."""
        matrix = self.products / self.count
        if standardised:
            mean = self.total / self.count
            matrix = matrix - mean.outer(mean)
            deviation = matrix.diagonal().clamp_min(_LEAST_DEVIATION**2).sqrt()
            matrix = matrix / deviation.outer(deviation)
        vectors = torch.linalg.eigh(matrix).eigenvectors.flip(1)
        return vectors[:, : max(1, min(self.count, len(matrix)) - 1)].float()


def measure_moments(
    runner: PatchRunner, widths: Mapping[Site, int], pairs: Sequence[PatchPair]
) -> dict[Site, Moments]:
    """Sum the moments of each site's vectors over the bases and the sources, batch by batch."""
    plan = PatchPlan([{site: Intervention(site)} for site in widths], runner.network.n_layers)

    def read(indices: list[int], report: object) -> dict[Site, Tensor]:
        batch = [pairs[index] for index in indices]
        prompts = [prompt for pair in batch for prompt in (pair.base, pair.source)]
        places = [
            {name: both[side] for name, both in pair.places.items()}
            for pair in batch
            for side in (0, 1)
        ]
        found = read_sites(runner.engine, [*widths], prompts, places, batch[0].pad_token)
        return {site: torch.cat([prompt[site] for prompt in found]).cpu() for site in widths}

    # In float64, since centring cancels most digits of a residual stream's few huge coordinates.
    zeros = torch.zeros((), dtype=torch.float64).new_zeros
    found = {site: Moments(0, zeros(width), zeros(width, width)) for site, width in widths.items()}
    split = runner.split(plan, pairs)
    for _, vectors in runner.map("Collecting activations", range(len(pairs)), read, split):
        for site, moments in found.items():
            x = vectors[site].double().view(-1, widths[site])
            moments.count += len(x)
            moments.total += x.sum(0)
            moments.products.addmm_(x.T, x)
    return found


@dataclass(frozen=True)
class Start:
    """Holds what a method is given to make its learner for one site."""

    site: Site
    width: int
    n_features: int
    recipe: Recipe
    device: torch.device
    generator: torch.Generator
    """A CPU generator seeded by the run and the site, so that no site depends on the others."""
    moments: Callable[[], Moments]
    """Measures the moments of the site's vectors on the training bases and sources."""
    sae: Callable[[], SparseAutoencoder]


class Learner(Protocol):
    """Holds one site's trainable tensors, and makes the patch that they describe."""

    @property
    def parameters(self) -> Mapping[float, Sequence[Tensor]]:
        """List the tensors to train, by their learning rate."""

    def swap(self, base: Tensor, source: Tensor, progress: float) -> Tensor:
        """Return the patched vectors [rows, width].

        `progress` runs from 0 to 1 over the steps. If their number is not known it rises towards 1,
        and is 1 whenever the held-out loss is measured.
        """

    def penalty(self, progress: float) -> Tensor | None:
        """Return a term to add to the loss, if there is one."""

    def finished(self) -> tuple[Featurizer, Sequence[int] | None]:
        """Return the trained featurizer, and the indices of the features to swap."""


COUPLING_LAYERS = 2
COUPLING_HIDDEN = 64
COUPLING_RATE = 0.001
"""The coupling layers' highest learning rate. Only a normalised rotation bears IOI's rate of 1."""


class Das:
    """Learns a subspace by distributed alignment search (Geiger et al., 2024).

    A free matrix is trained, whose orthonormalised columns span the subspace.
    """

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
    """Learns a subspace after coupling layers, which start as the identity."""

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
    """Learns which fixed features to swap, by desiderata-based masking (Davies et al., 2023)."""

    def __init__(self, start: Start, featurizer: Featurizer) -> None:
        self.featurizer, self._weight = featurizer, start.recipe.penalty
        try:
            features, _ = featurizer.featurize(torch.zeros(1, start.width, device=start.device))
        except RuntimeError as error:
            raise SteelyardError(
                f"{start.site}: The featurizer fails at width {start.width}: {first_line(error)}"
            ) from error
        self._logits = torch.zeros(features.shape[-1], device=start.device, requires_grad=True)
        self.parameters = {start.recipe.learning_rate: [self._logits]}

    def swap(self, base: Tensor, source: Tensor, progress: float) -> Tensor:
        return interchange(self.featurizer, base, source, self._gates(progress))

    def penalty(self, progress: float) -> Tensor | None:
        return self._weight * self._gates(progress).sum() if self._weight else None

    def finished(self) -> tuple[Featurizer, Sequence[int] | None]:
        """Return the featurizer, without its unswapped features where that changes nothing."""
        featurizer, indices = self.featurizer, (self._logits > 0).nonzero()[:, 0].tolist()
        if not indices:
            return Identity(), []
        if not is_built_in(featurizer):  # a subclass may compute other features
            return featurizer, indices
        if isinstance(featurizer, Subspace):
            return Subspace(featurizer.rotation[:, indices]), None
        if isinstance(featurizer, SparseAutoencoder) and featurizer.top_k is None:
            return featurizer.only(indices), None
        return featurizer, indices

    def _gates(self, progress: float) -> Tensor:
        first, last = TEMPERATURES
        return torch.sigmoid(self._logits / (first + progress * (last - first)))


@dataclass(frozen=True)
class Method:
    """Names a way of learning which features of a site hold a variable."""

    name: str
    learner: Callable[[Start], Learner]
    n_floats: Callable[[int, int], int] = lambda width, n_features: 4 * width * n_features
    """Estimates the memory that one site's training takes, and so how many are trained at once."""


def _mask_singular_vectors(standardised: bool, start: Start) -> Mask:
    # As in MIB, standardising serves only to find the vectors, which are applied to the raw data.
    vectors = start.moments().singular_vectors(standardised=standardised)
    return Mask(start, Subspace(vectors.to(start.device)))


SAE = Method("dbm-sae", lambda start: Mask(start, start.sae()), lambda width, _: 16 * width**2)
_BUILT_IN = (
    Method("das", Das),
    Method("dbm", lambda start: Mask(start, Identity()), lambda width, _: 4 * width),
    Method("dbm-pca", partial(_mask_singular_vectors, True), lambda width, _: 3 * width**2),
    Method("dbm-svd", partial(_mask_singular_vectors, False), lambda width, _: 3 * width**2),
    SAE,
    Method("nonlinear", NonlinearDas, lambda width, k: 4 * width * (k + 4 * COUPLING_HIDDEN)),
)
METHODS = Registry("featurizer", {method.name: method for method in _BUILT_IN}, named(Method))
_ALIASES = {method.name.replace("-", "+"): method.name for method in _BUILT_IN}
_ALIASES |= {"full": FULL_VECTOR, "non-linear": "nonlinear", "coupling": "nonlinear"}


def choose_method(method: str | Method | Featurizer) -> Method | None:
    """Find a method, or None for the full vector. A featurizer means a mask over its features."""
    if isinstance(method, str) and is_reference(method):
        method = load_reference(method, "method", "Method or featurizer")
    if isinstance(method, str):
        return METHODS.get(choose("method", method, [*METHODS, FULL_VECTOR], _ALIASES))
    if isinstance(method, Method):
        return method
    if isinstance(method, type) or not isinstance(method, Featurizer):
        raise SteelyardError(
            "The method should be a name, a causal.Method, or an object (not a class) with "
            f"featurize and inverse_featurize, not {quote(method)}."
        )
    return Method(f"dbm-{type(method).__name__.lower()}", partial(Mask, featurizer=method))
