"""A model that our decoder cannot follow, run by transformers with hooks between its layers."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from steelyard.core.errors import SteelyardError


@dataclass(frozen=True)
class HookedModel:
    """A stack of layers of any kind. Only the residual stream between them can be reached."""

    reason: str
    """A sentence that names the part that our decoder cannot follow."""
    n_layers: int
    d_model: int
    vocabulary: int
    max_length: int
    device: torch.device
    dtype: torch.dtype
    n_bytes: int

    @classmethod
    def of(cls, module: Any, name: str, reason: str) -> Self:
        """Find the layers of a model's working copy."""
        raise SteelyardError(reason)
