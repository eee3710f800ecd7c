"""One forward pass for every model family, over packed rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from steelyard.models.attention import Attention, Context, KeysValues
from steelyard.models.layers import MLP, Linear, Norm, soft_cap, wide
from steelyard.models.packing import Packing

Site = Literal["attention_in", "q", "k", "v", "z", "attention_out", "mlp_in", "mlp_out", "residual"]
"""Where a block's activations can be read or replaced, in the order they are reached.

`q`, `k`, `v` (before the rotary embedding) and `z` (the attention-weighted values) are
[heads, rows, d_head]; the others are [rows, d_model]. The two inputs are the residual before the
norm, as that sublayer alone reads it. `attention_out` comes before any post-norm and `mlp_out`
after it. `residual` is the block's output.
"""

Tap = Callable[[int, Site, Tensor], Tensor]
"""Called with the layer, the site and the activation; the pass goes on with what it returns."""


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    mlp: MLP
    attention_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None

    @property
    def qkv(self) -> dict[Site, Linear]:
        return {"q": self.q, "k": self.k, "v": self.v}

    def feed_forward(self, residual: Tensor) -> Tensor:
        output = self.mlp(self.mlp_norm(residual))
        return self.mlp_post_norm(output) if self.mlp_post_norm else output


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor  # [vocabulary, d_model]
    blocks: Sequence[Block]
    final_norm: Norm
    unembedding: Linear
    n_heads: int
    max_length: int
    embedding_scale: float = 1.0
    position_embedding: Tensor | None = None  # [max_length, d_model]
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    logit_cap: float | None = None

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def d_model(self) -> int:
        return self.embedding.shape[1]

    @property
    def d_head(self) -> int:
        return len(self.blocks[0].q.weight) // self.n_heads

    @property
    def n_kv_heads(self) -> int:
        return len(self.blocks[0].k.weight) // self.d_head

    @property
    def has_post_norms(self) -> bool:
        return self.blocks[0].attention_post_norm is not None

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def serving(self, projection: Linear, heads: Tensor) -> Tensor:
        """Which head of a q, k or v projection serves each of these query heads."""
        return heads // (self.n_heads * self.d_head // len(projection.weight))

    def embed(self, tokens: Tensor) -> Tensor:
        """The token embedding alone, [rows, d_model]."""
        return self.embedding[tokens] * self.embedding.new_tensor(self.embedding_scale)

    def context(self, packing: Packing, past: list[KeysValues] | None = None) -> Context:
        if self.rotary is None:
            return Context(packing, None, past)
        # The module takes only the dtype and the device from its first argument.
        cos, sin = self.rotary(self.embedding, packing.positions[None])
        return Context(packing, (cos[0], sin[0]), past)

    def forward(
        self,
        context: Context,
        embedded: Tensor | None = None,
        *,
        tap: Tap = lambda layer, site, x: x,
        last_only: bool = False,
    ) -> Tensor:
        """The residual [rows, d_model] before the final norm.

        `embedded` stands in for the token embedding. With `last_only`, the last block keeps only
        each sequence's last row after its attention, since nothing reads the others.
        """
        packing = context.packing
        x = self.embed(packing.tokens) if embedded is None else embedded
        if self.position_embedding is not None:
            x = x + self.position_embedding[packing.positions]
        for layer, block in enumerate(self.blocks):
            normed = block.attention_norm(tap(layer, "attention_in", x))
            q = tap(layer, "q", self._split_heads(block.q(normed)))
            k = tap(layer, "k", self._split_heads(block.k(normed)))
            v = tap(layer, "v", self._split_heads(block.v(normed)))
            past = context.past[layer] if context.past else None
            z = context.attend(block.attention, q, k, v, past)
            if last_only and layer == self.n_layers - 1:
                x, z = x[: packing.n_sequences], z[:, : packing.n_sequences]
            z = tap(layer, "z", z)
            heads = tap(layer, "attention_out", block.out(z.transpose(0, 1).flatten(1)))
            x = x + (block.attention_post_norm(heads) if block.attention_post_norm else heads)
            x = x + tap(layer, "mlp_out", block.feed_forward(tap(layer, "mlp_in", x)))
            x = tap(layer, "residual", x)
        return x

    def logits(self, residual: Tensor) -> Tensor:
        """[rows, vocabulary]."""
        return soft_cap(self.unembedding(self.final_norm(residual)), self.logit_cap)

    def logits_of(self, residual: Tensor, tokens: Tensor) -> Tensor:
        """The logits of each row's own `tokens` [rows, n], without those of the rest."""
        dtype = wide(self.dtype)
        normed = self.final_norm(residual).to(dtype)
        logits = (self.unembedding.weight[tokens].to(dtype) * normed[:, None]).sum(-1)
        if self.unembedding.bias is not None:
            logits = logits + self.unembedding.bias[tokens]
        return soft_cap(logits, self.logit_cap)

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.d_head)).transpose(0, 1)
