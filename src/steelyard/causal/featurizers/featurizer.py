"""What a featurizer is, and the interchange of features that it allows."""

from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from steelyard.causal.featurizers.linear import Identity
from steelyard.causal.sites import Site
from steelyard.models.layers import wide


class Featurizer(Protocol):
    """The built-in ones are frozen dataclasses of tensors and plain values."""

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """From x [rows, width] to the features [rows, n_features] and what they leave out."""

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        """Back to x."""


F = TypeVar("F", bound=Featurizer)


def interchange(
    featurizer: Featurizer, base: Tensor, source: Tensor, gate: Tensor | None
) -> Tensor:
    """`base` with the source's features where `gate` [n_features] is 1; with None, all of them."""
    dtype = wide(base.dtype)
    own, error = featurizer.featurize(base.to(dtype))
    taken, _ = featurizer.featurize(source.to(dtype))
    mixed = taken if gate is None else torch.lerp(own, taken, gate.to(own))
    return featurizer.inverse_featurize(mixed, error).to(base.dtype)


def tensors_of(featurizer: Featurizer) -> dict[str, Tensor]:
    """The weights of a built-in featurizer or of a torch module; of anything else, none."""
    if isinstance(featurizer, torch.nn.Module):
        return dict(featurizer.state_dict())
    entries: tuple[Field[Any], ...] = fields(featurizer) if is_dataclass(featurizer) else ()
    values = {entry.name: getattr(featurizer, entry.name) for entry in entries}
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def is_built_in(featurizer: Featurizer) -> bool:
    return type(featurizer).__module__.startswith(f"{__package__}.")


def moved(featurizer: F, device: torch.device | str) -> F:
    """A built-in featurizer with its weights on the device. Any other looks after its own."""
    if not is_built_in(featurizer):
        return featurizer
    tensors = {name: tensor.to(device) for name, tensor in tensors_of(featurizer).items()}
    return replace(featurizer, **tensors)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Intervention:
    """The claim that these features of this site hold the variable."""

    site: Site
    featurizer: Featurizer = field(default_factory=Identity)
    indices: Sequence[int] | None = None
    """The features to swap. None swaps all, and an empty list none."""

    def __call__(self, base: Tensor, source: Tensor) -> Tensor:
        if self.indices is None:
            return interchange(self.featurizer, base, source, None)
        if not self.indices:
            return base
        gate = torch.zeros(self.n_features(base), device=base.device)
        gate[list(self.indices)] = 1
        return interchange(self.featurizer, base, source, gate)

    def n_features(self, like: Tensor) -> int:
        """Of the featurizer, for vectors like these [rows, width]."""
        return self.featurizer.featurize(like[:1].to(wide(like.dtype)))[0].shape[-1]

    def n_swapped(self, like: Tensor) -> int:
        return self.n_features(like) if self.indices is None else len(set(self.indices))

    @property
    def n_parameters(self) -> int:
        """How many numbers state the claim: the featurizer's weights and the indices.

        A featurizer whose weights are out of sight can give its own `n_parameters`.
        """
        weights = sum(tensor.numel() for tensor in tensors_of(self.featurizer).values())
        return getattr(self.featurizer, "n_parameters", weights) + len(self.indices or ())
