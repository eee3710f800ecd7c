"""Causal attention over packed rows, which may continue from cached keys and values."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from steelyard.models.layers import soft_cap, wide
from steelyard.models.packing import Packing


class KeysValues(NamedTuple):
    """One layer's cache of the tokens before a Packing's rows. The keys are rotated."""

    keys: Tensor  # [kv_heads, sequences, length, d_head]
    values: Tensor  # [kv_heads, sequences, length, d_head]


@dataclass(frozen=True)
class Attention:
    scale: float
    cap: float | None = None
    window: int | None = None


class Context:
    """What attention needs to know about a batch: who sees whom, and at which angle."""

    def __init__(
        self,
        packing: Packing,
        angles: tuple[Tensor, Tensor] | None,
        past: list[KeysValues] | None = None,
    ) -> None:
        self.packing = packing
        self.past = past
        self._angles = angles  # cos and sin, [rows, d_head]
        self._masks: dict[int | None, Tensor] = {}

    def rotate(self, x: Tensor) -> Tensor:
        """Apply the rotary embedding to x [heads, rows, d_head]."""
        if self._angles is None:
            return x
        cos, sin = self._angles
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-second, first], dim=-1) * sin

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        """Attention-weighted values [heads, rows, d_head] from unrotated q, k and v.

        k, v and `past` may each have fewer heads than q, one for each group of queries.
        """
        q = on_grid(self.rotate(q) * attention.scale, self.packing.grid)
        parts = [
            KeysValues(on_grid(self.rotate(k), self.packing.grid), on_grid(v, self.packing.grid))
        ]
        if past is not None:
            parts.insert(0, past)
        # The scores are joined, not the keys: that would copy the whole cache on every pass.
        scores = torch.cat([_grouped_product(q, part.keys.mT) for part in parts], dim=-1)
        scores = soft_cap(scores, attention.cap).masked_fill(
            self._hidden(attention.window), -torch.inf
        )
        pattern = scores.softmax(-1, dtype=wide(q.dtype)).to(q.dtype)
        shares = pattern.split([part.keys.shape[2] for part in parts], dim=-1)
        z = _grouped_product(shares[-1], parts[-1].values)
        if past is not None:
            z = z + _grouped_product(shares[0], past.values)
        return z.flatten(1, 2).index_select(1, self.packing.cells)

    def _hidden(self, window: int | None) -> Tensor:
        """[sequences, queries, cached + own keys]: true where a query may not look."""
        if window not in self._masks:
            starts = self.packing.starts[:, None]
            n_cached = self.past[0].keys.shape[2] if self.past else 0
            own = starts + torch.arange(self.packing.grid.shape[1], device=starts.device)
            cached = torch.arange(n_cached, device=starts.device)
            # The cache's padding is given a position after every query's.
            cached = torch.where(cached < starts, cached, own[:, -1:] + 1)
            distance = own[:, :, None] - torch.cat([cached, own], dim=1)[:, None, :]
            hidden = distance < 0
            self._masks[window] = hidden if window is None else hidden | (distance >= window)
        return self._masks[window]


def on_grid(x: Tensor, grid: Tensor) -> Tensor:
    """x [heads, rows, d_head] laid out as [heads, sequences, width, d_head]."""
    return x.index_select(1, grid.flatten()).unflatten(1, grid.shape)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """a [heads, sequences, i, j] times b [groups, sequences, j, k], without repeating b."""
    if len(a) == len(b):
        return a @ b
    return torch.einsum("ghsij,gsjk->ghsik", a.unflatten(0, (len(b), -1)), b).flatten(0, 1)
