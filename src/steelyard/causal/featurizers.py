"""Featurizers map a hidden vector to features and back; interventions swap those features.

The checks at the end tell whether an intervention changes its features and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.causal.sites import Site
from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.models.layers import wide


@runtime_checkable
class Featurizer(Protocol):
    """Splits a hidden vector into features and an error term, from which it can be rebuilt."""

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Map x [rows, width] to the features [rows, n_features] and what they leave out."""

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        """Rebuild x [rows, width]."""


@dataclass(frozen=True)
class Identity:
    """Takes the vector's own coordinates as its features."""

    def featurize(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        return features


@dataclass(frozen=True, eq=False)
class Subspace:
    """Takes the coordinates along some orthonormal directions as its features."""

    rotation: Tensor  # [width, n_features], with orthonormal columns

    @classmethod
    def random(cls, width: int, n_features: int, generator: torch.Generator) -> Self:
        """Draw a subspace uniformly at random."""
        return cls(orthonormal(torch.randn(width, n_features, generator=generator)))

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rotation = self.rotation.to(x)
        features = x @ rotation
        return features, x - features @ rotation.T

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        inside = features @ self.rotation.to(features).T
        return inside if error is None else inside + error


def orthonormal(matrix: Tensor) -> Tensor:
    """Orthonormalise the columns. Fixing the signs makes this continuous, so it can be trained."""
    # MPS has no QR in older versions of torch, and a limited, slow one in newer.
    q, r = torch.linalg.qr(matrix if matrix.is_cuda else matrix.cpu())
    return (q * r.diagonal().sign()).to(matrix.device)


@dataclass(frozen=True, eq=False)
class Coupling:
    """Takes a subspace after a non-linear map that is invertible whatever its weights.

    Additive coupling layers (Dinh et al., 2014) shift the odd coordinates by a function of the
    even ones, then the even by a function of the odd.
    """

    rotation: Tensor  # [width, n_features], with orthonormal columns
    up: Tensor  # [layers, width, hidden]
    bias: Tensor  # [layers, hidden]
    down: Tensor  # [layers, hidden, width]

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for layer in range(len(self.up)):
            x = x + self._shift(x, layer)
        return Subspace(self.rotation).featurize(x)

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        x = Subspace(self.rotation).inverse_featurize(features, error)
        for layer in reversed(range(len(self.up))):
            x = x - self._shift(x, layer)
        return x

    def _shift(self, x: Tensor, layer: int) -> Tensor:
        """Compute a shift that is zero on the half that it reads, and so can be undone."""
        shifted = torch.arange(x.shape[-1], device=x.device) % 2 != layer % 2
        read = x.masked_fill(shifted, 0)
        # Work in units of the vector's size, which grows a hundredfold from layer to layer.
        size = read.square().mean(-1, keepdim=True).add(1e-12).sqrt()
        hidden = functional.gelu(read / size @ self.up[layer].to(x) + self.bias[layer].to(x))
        return (hidden @ self.down[layer].to(x) * size).masked_fill(~shifted, 0)


@dataclass(frozen=True, eq=False)
class SparseAutoencoder:
    """Takes the latents of a ReLU, JumpReLU or TopK autoencoder, and keeps its error.

    Any scaling and centring of the input is folded into the weights.
    """

    W_enc: Tensor  # [width, latents]
    b_enc: Tensor  # [latents]
    W_dec: Tensor  # [latents, width]
    b_dec: Tensor  # [width]
    threshold: Tensor  # [latents]; zero for a ReLU
    top_k: int | None = None

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        before = x @ self.W_enc.to(x) + self.b_enc.to(x)
        latents = before.relu() * (before > self.threshold.to(x))
        if self.top_k is not None:
            top = latents.topk(self.top_k, dim=-1)
            latents = torch.zeros_like(latents).scatter(-1, top.indices, top.values)
        return latents, x - self.inverse_featurize(latents, None)

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        decoded = features @ self.W_dec.to(features) + self.b_dec.to(features)
        return decoded if error is None else decoded + error

    def only(self, latents: Sequence[int]) -> Self:
        """Drop the other latents, which join the error. TopK's latents compete, so must stay."""
        kept = list(latents)
        return replace(
            self,
            W_enc=self.W_enc[:, kept],
            b_enc=self.b_enc[kept],
            W_dec=self.W_dec[kept],
            threshold=self.threshold[kept],
        )


F = TypeVar("F", bound=Featurizer)


def interchange(
    featurizer: Featurizer, base: Tensor, source: Tensor, gate: Tensor | None
) -> Tensor:
    """Give `base` the source's features where `gate` [n_features] is 1. None swaps them all."""
    dtype = wide(base.dtype)
    features, error = featurizer.featurize(base.to(dtype))
    taken, _ = featurizer.featurize(source.to(dtype))
    mixed = taken if gate is None else torch.lerp(features, taken, gate.to(features))
    return featurizer.inverse_featurize(mixed, error).to(base.dtype)


def attributes_of(featurizer: Featurizer) -> dict[str, Any]:
    """Collect what a featurizer holds. For a torch module, that includes its state dict."""
    if isinstance(featurizer, torch.nn.Module):
        usual = vars(torch.nn.Module())
        own = {k: v for k, v in vars(featurizer).items() if k not in usual and not callable(v)}
        return own | featurizer.state_dict()
    held = dict(getattr(featurizer, "__dict__", {}))
    if is_dataclass(featurizer):  # it may have slots
        held |= {f.name: getattr(featurizer, f.name) for f in fields(featurizer)}
    return held


def tensors_of(featurizer: Featurizer) -> dict[str, Tensor]:
    """Collect a featurizer's weights: those of its attributes that are tensors."""
    return {k: v for k, v in attributes_of(featurizer).items() if isinstance(v, Tensor)}


def is_built_in(featurizer: Featurizer) -> bool:
    """Say whether the featurizer is one of this module's, and so is plain data."""
    return type(featurizer).__module__ == __name__


def placed(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Move a tensor to the device. Only the CPU and CUDA are sure to have float64."""
    if tensor.dtype == torch.float64 and torch.device(device).type not in ("cpu", "cuda"):
        tensor = tensor.float()
    return tensor.to(device)


def to_device(featurizer: F, device: torch.device | str) -> F:
    """Move a built-in featurizer's weights to the device. Any other manages its own."""
    if not is_built_in(featurizer):
        return featurizer
    tensors = {name: placed(tensor, device) for name, tensor in tensors_of(featurizer).items()}
    return replace(featurizer, **tensors)  # type: ignore[type-var]


@dataclass(frozen=True, eq=False)
class Intervention:
    """Claims that these features of this site hold the variable. Calling it swaps them."""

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
        """Count the featurizer's features, for vectors like these [rows, width]."""
        return self.featurizer.featurize(like[:1].to(wide(like.dtype)))[0].shape[-1]

    def n_swapped(self, like: Tensor) -> int:
        """Count the features that are swapped."""
        return self.n_features(like) if self.indices is None else len(set(self.indices))

    @property
    def n_parameters(self) -> int:
        """Count the numbers that state the claim: the featurizer's weights and the indices.

        A featurizer whose weights cannot be seen may have its own `n_parameters` attribute.
        """
        weights = sum(tensor.numel() for tensor in tensors_of(self.featurizer).values())
        return getattr(self.featurizer, "n_parameters", weights) + len(self.indices or ())


TOLERANCE = 0.01
"""The relative error allowed in G(F(x)), wide enough for weights saved in half precision."""
MAX_LAYERS = 1000

_AXES = {
    "rotation": ("width", "features"),
    "up": ("layers", "width", "hidden"),
    "bias": ("layers", "hidden"),
    "down": ("layers", "hidden", "width"),
    "W_enc": ("width", "features"),
    "b_enc": ("features",),
    "W_dec": ("features", "width"),
    "b_dec": ("width",),
    "threshold": ("features",),
}


@torch.no_grad()
def check_intervention(intervention: Intervention, x: Tensor) -> None:
    """Run every check below, on a sample `x` [rows, width] of the site's vectors."""
    featurizer = intervention.featurizer
    try:
        if is_built_in(featurizer):
            check_weights(featurizer, [x.shape[1]])
        check_inverse(featurizer, x)
        check_indices(intervention.indices, intervention.n_features(x))
    except SteelyardError as error:
        raise SteelyardError(f"{intervention.site}: {error}") from error


def probe(width: int) -> Tensor:
    """Make test vectors [rows, width] that span the sizes of real activations."""
    directions = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    return directions * torch.tensor([0.3, 0.3, 1, 1, 3, 3])[:, None]


@torch.no_grad()
def check_weights(featurizer: Featurizer, widths: Sequence[int]) -> int:
    """Check a built-in featurizer's tensors, and return its width, which must be in `widths`."""
    sizes: dict[str, int] = {}
    tensors = tensors_of(featurizer)
    if others := sorted(tensors.keys() ^ (_AXES.keys() & vars(featurizer).keys())):
        raise SteelyardError(f"The featurizer's {others[0]} is of the wrong type.")
    for name, tensor in tensors.items():
        axes = _AXES[name]
        if tensor.dim() != len(axes) or any(
            sizes.setdefault(axis, n) != n for axis, n in zip(axes, tensor.shape, strict=True)
        ):
            raise SteelyardError(f"The {name} is {list(tensor.shape)}, not [{', '.join(axes)}].")
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise SteelyardError(f"The {name} holds values that are not finite floats.")
    width = sizes.get("width", widths[0])
    if width not in widths:
        raise SteelyardError(f"The featurizer has width {width}, and the site {widths[0]}.")
    if sizes.get("layers", 0) > MAX_LAYERS:  # with no hidden units, they cost a file nothing
        raise SteelyardError(f"The featurizer has more than the limit of {MAX_LAYERS:,} layers.")
    # A subspace's error term restores x whatever the matrix, so the matrix is checked itself.
    if "rotation" in tensors:
        _check_orthonormal(tensors["rotation"])
    top_k = getattr(featurizer, "top_k", None)
    if top_k is not None and not 0 < top_k <= sizes["features"]:
        raise SteelyardError(f"The top_k is {quote(top_k)}, not from 1 to {sizes['features']}.")
    return width


@torch.no_grad()
def check_inverse(featurizer: Featurizer, x: Tensor) -> None:
    """Raise unless featurizing and inverting gives `x` back."""
    try:
        missed = inversion_error(x, featurizer.inverse_featurize(*featurizer.featurize(x)))
    except RuntimeError as error:
        raise SteelyardError(
            f"The featurizer fails at width {x.shape[1]}: {first_line(error)}"
        ) from error
    if not missed <= TOLERANCE:
        raise SteelyardError(f"The featurizer does not invert: G(F(x)) misses x by {missed:.1%}.")


def check_indices(indices: Sequence[int] | None, n_features: int) -> None:
    """Raise if an index names no feature."""
    if outside := [index for index in indices or () if not 0 <= index < n_features]:
        index, last = quote(outside[0]), n_features - 1
        raise SteelyardError(f"The index {index} is out of range: the features are 0 to {last}.")


def inversion_error(x: Tensor, back: Tensor) -> float:
    """Measure the largest distance between rows of `x` and `back`, relative to the row's norm."""
    return float(((back - x).norm(dim=-1) / x.norm(dim=-1).clamp(min=1e-3)).max())


def rotation_tolerance(matrix: Tensor) -> float:
    """Give the error allowed in an entry of R or RᵀR. Half precision has only three digits."""
    return 1e-3 if matrix.itemsize > 2 else TOLERANCE


def _check_orthonormal(rotation: Tensor) -> None:
    width, n_features = rotation.shape
    if n_features > width:
        raise SteelyardError(f"The rotation has {n_features:,} columns in {width:,} dimensions.")
    gram = rotation.float().T @ rotation.float()
    off = float((gram - torch.eye(n_features).to(gram)).abs().max()) if n_features else 0.0
    if not off <= rotation_tolerance(rotation):
        raise SteelyardError(
            f"The rotation's columns are not orthonormal: RᵀR is {off:.2g} away from the identity."
        )
