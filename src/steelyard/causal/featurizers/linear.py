"""The hidden vector's own coordinates, and those of a subspace."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Identity:
    def featurize(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        return features


@dataclass(frozen=True, eq=False)
class Subspace:
    rotation: Tensor  # [width, n_features], with orthonormal columns

    @classmethod
    def random(cls, width: int, n_features: int, generator: torch.Generator) -> Self:
        return cls(orthonormal(torch.randn(width, n_features, generator=generator)))

    def featurize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rotation = self.rotation.to(x)
        features = x @ rotation
        return features, x - features @ rotation.T

    def inverse_featurize(self, features: Tensor, error: Tensor | None) -> Tensor:
        inside = features @ self.rotation.to(features).T
        return inside if error is None else inside + error


def orthonormal(matrix: Tensor) -> Tensor:
    """Gram-Schmidt on the columns. Fixing the signs makes it continuous, so it can be trained."""
    q, r = torch.linalg.qr(matrix)
    return q * r.diagonal().sign()
