"""Generating from sequences whose last few tokens have keys and values of their own."""

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.models.attention import Attention, Context, KeysValues, Packing
from steelyard.models.decoder import Decoder


class Continuation(Context):
    """The context of each sequence's newest token.

    The copies of a pair go on sharing `past`, the cache from before the patch. The few rows after
    it stay rows, with their keys and values `projected` [layer][k or v][kv_heads, rows, d_head].
    """

    def __init__(
        self,
        decoder: Decoder,
        packing: Packing,
        projected: list[list[Tensor]],
        past: list[KeysValues] | None,
    ) -> None:
        super().__init__(packing, None, past)
        self._decoder, self._projected, self._layer = decoder, projected, 0
        self._all = decoder.context(packing, past)

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence, and give its final residual [sequences, d_model]."""
        longer = _extended(self._all.packing, tokens)
        rows = torch.arange(len(tokens), device=tokens.device)
        positions = longer.positions[rows]
        self.packing = Packing(tokens, positions, rows[:, None], rows, positions)
        self._all, self._layer = self._decoder.context(longer, self.past), 0
        return self._decoder.forward(self)

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        own = self._projected[self._layer]
        own[:] = [torch.cat(both, 1) for both in zip((k, v), own, strict=True)]
        self._layer += 1
        queries = functional.pad(q, (0, 0, 0, own[0].shape[1] - q.shape[1]))
        return self._all.attend(attention, queries, own[0], own[1], past)[:, : q.shape[1]]


def _extended(packing: Packing, tokens: Tensor) -> Packing:
    """With one more token in each sequence. The new rows come first, as last tokens do."""
    n, width = packing.grid.shape
    rows, positions = torch.arange(n, device=tokens.device), packing.positions[:n] + 1
    lengths = positions - packing.starts
    is_old = torch.arange(width + 1, device=tokens.device) < lengths[:, None]
    grid = torch.where(is_old, functional.pad(packing.grid, (0, 1)) + n, rows[:, None])
    return Packing(
        torch.cat([tokens, packing.tokens]),
        torch.cat([positions, packing.positions]),
        grid,
        torch.cat([rows * (width + 1) + lengths, packing.cells + packing.cells // width]),
        packing.starts,
    )
