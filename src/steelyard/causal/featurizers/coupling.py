"""A non-linear featurizer that is invertible whatever its weights.

Additive coupling layers (Dinh et al., 2014) shift the odd coordinates by a function of the even
ones, then the even by a function of the odd. The features are a subspace of the result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.causal.featurizers.linear import Subspace


@dataclass(frozen=True, eq=False)
class Coupling:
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
        """Zero on the half that it reads, which is why it can be undone."""
        moved = torch.arange(x.shape[-1], device=x.device) % 2 != layer % 2
        read = x.masked_fill(moved, 0)
        # In units of the vector's own size, which grows a hundredfold from layer to layer.
        size = read.square().mean(-1, keepdim=True).add(1e-12).sqrt()
        hidden = functional.gelu(read / size @ self.up[layer].to(x) + self.bias[layer].to(x))
        return (hidden @ self.down[layer].to(x) * size).masked_fill(~moved, 0)
