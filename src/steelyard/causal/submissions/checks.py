"""Whether a featurizer's tensors and indices are sound, and fit the vectors of their site."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steelyard.causal.featurizers.checks import TOLERANCE
from steelyard.causal.featurizers.coupling import Coupling
from steelyard.causal.featurizers.featurizer import Featurizer, tensors_of
from steelyard.causal.featurizers.linear import Subspace
from steelyard.causal.featurizers.sae import SparseAutoencoder
from steelyard.causal.submissions.cells import Flaw
from steelyard.core.errors import quote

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


def probe(width: int) -> Tensor:
    """Vectors [rows, width] over the sizes that activations have."""
    directions = torch.randn(6, width, generator=torch.Generator().manual_seed(0))
    return directions * torch.tensor([0.3, 0.3, 1, 1, 3, 3])[:, None]


def check_built_in(file: object, featurizer: Featurizer, widths: Sequence[int]) -> int:
    """Gives the width that it takes, which must be among `widths`."""
    sizes: dict[str, int] = {}
    tensors = tensors_of(featurizer)
    for name in _AXES.keys() & vars(featurizer).keys() - tensors.keys():
        raise Flaw(file, f"{name} to be a tensor", "a setting")
    for name, tensor in tensors.items():
        axes = _AXES.get(name, ())
        if tensor.dim() != len(axes) or any(
            sizes.setdefault(axis, n) != n for axis, n in zip(axes, tensor.shape, strict=True)
        ):
            raise Flaw(file, f"{name} shaped [{', '.join(axes)}]", str(list(tensor.shape)))
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise Flaw(file, "finite floating-point numbers", f"others in {name}")
    width = sizes.get("width", widths[0])
    if width not in widths:
        raise Flaw(file, f"a featurizer of width {widths[0]}, as in the model", f"width {width}")
    if isinstance(featurizer, Subspace | Coupling):
        _check_orthonormal(file, featurizer.rotation)
    top_k = featurizer.top_k if isinstance(featurizer, SparseAutoencoder) else None
    if top_k is not None and not 0 < top_k <= sizes["features"]:
        raise Flaw(file, f"a top_k from 1 to {sizes['features']}", quote(top_k))
    return width


def check_indices(file: object, indices: Sequence[int] | None, n_features: int) -> None:
    if outside := [index for index in indices or () if not 0 <= index < n_features]:
        raise Flaw(file, f"indices from 0 to {n_features - 1}", quote(outside))


def tolerance(matrix: Tensor) -> float:
    """On an entry of RᵀR. Half precision has only three digits."""
    return 1e-3 if matrix.itemsize > 2 else TOLERANCE


def _check_orthonormal(file: object, rotation: Tensor) -> None:
    width, n_features = rotation.shape
    if n_features > width:
        raise Flaw(file, f"a rotation with at most {width} columns", f"{n_features:,}")
    gram = rotation.float().T @ rotation.float()
    off = float((gram - torch.eye(n_features)).abs().max()) if n_features else 0.0
    if not off <= tolerance(rotation):
        raise Flaw(file, "orthonormal columns", f"that RᵀR is {off:.2g} away from the identity")
