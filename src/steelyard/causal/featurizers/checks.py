"""Whether an intervention can be trusted to change its features and nothing else."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steelyard.causal.featurizers.featurizer import (
    Featurizer,
    Intervention,
    is_built_in,
    tensors_of,
)
from steelyard.core.errors import SteelyardError, first_line, quote

TOLERANCE = 0.01
"""Wide enough for weights that were saved in half precision."""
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
    """`x` [rows, width] is a sample of the site's vectors."""
    featurizer = intervention.featurizer
    try:
        if is_built_in(featurizer):
            check_weights(featurizer, [x.shape[1]])
        check_inverse(featurizer, x)
        check_indices(intervention.indices, intervention.n_features(x))
    except SteelyardError as error:
        raise SteelyardError(f"{intervention.site}: {error}") from error


def probe(width: int) -> Tensor:
    """Vectors [rows, width] over the sizes that activations have."""
    directions = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    return directions * torch.tensor([0.3, 0.3, 1, 1, 3, 3])[:, None]


@torch.no_grad()
def check_weights(featurizer: Featurizer, widths: Sequence[int]) -> int:
    """Of a built-in featurizer. Gives the width that it takes, which must be among `widths`."""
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
    try:
        missed = worst_miss(x, featurizer.inverse_featurize(*featurizer.featurize(x)))
    except RuntimeError as error:
        raise SteelyardError(
            f"The featurizer fails at width {x.shape[1]}: {first_line(error)}"
        ) from error
    if not missed <= TOLERANCE:
        raise SteelyardError(f"The featurizer does not invert: G(F(x)) misses x by {missed:.1%}.")


def check_indices(indices: Sequence[int] | None, n_features: int) -> None:
    if outside := [index for index in indices or () if not 0 <= index < n_features]:
        index, last = quote(outside[0]), n_features - 1
        raise SteelyardError(f"The index {index} is out of range: the features are 0 to {last}.")


def worst_miss(x: Tensor, back: Tensor) -> float:
    """The greatest distance between a row of `x` and of `back`, as a share of the row's length."""
    return float(((back - x).norm(dim=-1) / x.norm(dim=-1).clamp(min=1e-3)).max())


def tolerance(matrix: Tensor) -> float:
    """On an entry of a rotation or of RᵀR. Half precision has only three digits."""
    return 1e-3 if matrix.itemsize > 2 else TOLERANCE


def _check_orthonormal(rotation: Tensor) -> None:
    width, n_features = rotation.shape
    if n_features > width:
        raise SteelyardError(f"The rotation has {n_features:,} columns in {width:,} dimensions.")
    gram = rotation.float().T @ rotation.float()
    off = float((gram - torch.eye(n_features).to(gram)).abs().max()) if n_features else 0.0
    if not off <= tolerance(rotation):
        raise SteelyardError(
            f"The rotation's columns are not orthonormal: RᵀR is {off:.2g} away from the identity."
        )
