"""The latents of a sparse autoencoder as features, with its reconstruction error kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class SparseAutoencoder:
    """ReLU, JumpReLU or TopK. Input scaling and centring are folded into the weights."""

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
        """Without the other latents, which pass into the error. Not for TopK: they compete."""
        kept = list(latents)
        return replace(
            self,
            W_enc=self.W_enc[:, kept],
            b_enc=self.b_enc[kept],
            W_dec=self.W_dec[kept],
            threshold=self.threshold[kept],
        )
