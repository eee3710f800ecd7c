"""The one forward pass that runs every model family, with taps that read or replace activations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.attention import Attention, Context, KeysValues, Packing
from steelyard.models.hooked import HookedModel
from steelyard.models.layers import MLP, Linear, Norm, Projection, soft_cap, wide

Site = Literal["attention_in", "q", "k", "v", "z", "attention_out", "mlp_in", "mlp_out", "residual"]
"""Where a block's activations can be read or replaced, in the order they are reached.

`q`, `k`, `v` (as projected) and `z` (the attention-weighted values) are
[heads, rows, d_head]; the others are [rows, d_model]. The two inputs are the residual before the
norm, as that sublayer alone reads it. `attention_out` comes before any post-norm and `mlp_out`
after it. `residual` is the block's output.
"""

Tap = Callable[[int, Site, Tensor], Tensor]
"""Called with the layer, the site and the activation; the pass goes on with what it returns."""


def no_tap(layer: int, site: Site, x: Tensor) -> Tensor:
    """Leave every activation as it is."""
    return x


@dataclass(frozen=True)
class Block:
    """One layer's attention and MLP, as views of the loaded model's weights."""

    attention_norm: Norm
    q: Projection
    k: Projection
    v: Projection
    attention: Attention
    out: Linear
    mlp_norm: Norm
    mlp: MLP
    attention_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None
    fused_qkv: Callable[[Tensor], Sequence[Tensor]] | None = None
    """Computes q, k and v in one product, where their weights are views of one matrix."""

    @property
    def qkv(self) -> dict[Site, Projection]:
        return {"q": self.q, "k": self.k, "v": self.v}

    @property
    def head_outputs(self) -> Tensor:
        """Each head's part of the output projection, [heads, d_head, d_model]."""
        return self.out.weight.T.unflatten(0, self.q.weight.shape[:2])

    def project(self, normed: Tensor) -> Sequence[Tensor]:
        """Compute q, k and v, each [heads, rows, d_head]."""
        return self.fused_qkv(normed) if self.fused_qkv else [p(normed) for p in self.qkv.values()]

    def feed_forward(self, residual: Tensor) -> Tensor:
        """Compute the MLP's output with its norms, [rows, d_model]."""
        output = self.mlp(self.mlp_norm(residual))
        return self.mlp_post_norm(output) if self.mlp_post_norm else output


@dataclass(frozen=True)
class Decoder:
    """A decoder-only transformer, described by its weights. `families` makes one from a model."""

    embedding: Tensor  # [vocabulary, d_model]
    blocks: Sequence[Block]
    final_norm: Norm
    unembedding: Linear
    max_length: int
    embedding_scale: float = 1.0
    position_embedding: Tensor | None = None  # [max_length, d_model]
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    logit_cap: float | None = None
    parallel: bool = False
    """Whether a block's MLP runs beside its attention, and so reads the block's input."""
    folded: bool = True
    """Whether MIB loads the model with TransformerLens's folded weights, as it does all but
    InterpBench. Outputs are then centred under LayerNorm, and heads lose their constant term."""

    @property
    def n_layers(self) -> int:
        return len(self.blocks)

    @property
    def d_model(self) -> int:
        return self.embedding.shape[1]

    @property
    def vocabulary(self) -> int:
        return len(self.unembedding.weight)

    @property
    def d_mlp(self) -> int:
        """The most neurons that one token passes through in a layer's MLP."""
        return len(self.blocks[0].mlp.up.weight)

    @property
    def n_heads(self) -> int:
        return len(self.blocks[0].q.weight)

    @property
    def d_head(self) -> int:
        return self.blocks[0].q.weight.shape[1]

    @property
    def n_kv_heads(self) -> int:
        return len(self.blocks[0].k.weight)

    @property
    def has_post_norms(self) -> bool:
        return self.blocks[0].attention_post_norm is not None

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def n_bytes(self) -> int:
        """The size of the embedding and the blocks' matrices."""
        return self.embedding.nbytes + sum(
            part.weight.nbytes
            for block in self.blocks
            for part in (
                *block.qkv.values(),
                block.out,
                block.mlp.up,
                block.mlp.down,
                block.mlp.gate,
            )
            if part is not None
        )

    def serving(self, projection: Projection, heads: Tensor) -> Tensor:
        """Return which head of a q, k or v projection serves each of these query heads."""
        return heads // (self.n_heads // len(projection.weight))

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the token embedding without positions, [rows, d_model]."""
        return self.embedding[tokens] * self.embedding.new_tensor(self.embedding_scale)

    def context(self, packing: Packing, past: list[KeysValues] | None = None) -> Context:
        """Prepare the attention of one batch, after any cached keys and values in `past`."""
        return Context(packing, self.angles(packing.positions), past)

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the rotary embedding's cosines and sines, each [rows, rotated coordinates]."""
        if self.rotary is None:
            return None
        # The module takes only the dtype and the device from its first argument.
        cos, sin = self.rotary(self.embedding, positions[None])
        return cos[0], sin[0]

    def forward(
        self,
        context: Context,
        embedded: Tensor | None = None,
        *,
        tap: Tap = no_tap,
        last_only: bool = False,
        stop: int | None = None,
    ) -> Tensor:
        """Run the blocks, and return the residual [rows, d_model] before the final norm.

        `embedded` replaces the token embedding. With `last_only`, the last block keeps only each
        sequence's last row after its attention, since nothing reads the others.
        """
        packing = context.packing
        x = self.embed(packing.tokens) if embedded is None else embedded
        if self.position_embedding is not None:
            x = x + self.position_embedding[packing.positions]
        return self.resume(context, x, 0, tap=tap, last_only=last_only, stop=stop)

    def resume(
        self,
        context: Context,
        x: Tensor,
        first_layer: int,
        *,
        tap: Tap = no_tap,
        last_only: bool,
        stop: int | None = None,
    ) -> Tensor:
        """Run the layers from `first_layer` up to `stop` on the residual `x`, as `forward` does."""
        n_last = context.packing.n_sequences
        for layer in range(first_layer, self.n_layers if stop is None else stop):
            block = self.blocks[layer]
            normed = block.attention_norm(tap(layer, "attention_in", x))
            q, k, v = map(partial(tap, layer), block.qkv, block.project(normed))
            past = context.past[layer] if context.past else None
            z = context.attend(block.attention, q, k, v, past)
            if last_only and layer == self.n_layers - 1:
                x, z = x[:n_last], z[:, :n_last]
            z = tap(layer, "z", z)
            heads = tap(layer, "attention_out", block.out(z.transpose(0, 1).flatten(1)))
            after = x + (block.attention_post_norm(heads) if block.attention_post_norm else heads)
            mlp = block.feed_forward(tap(layer, "mlp_in", x if self.parallel else after))
            x = tap(layer, "residual", after + tap(layer, "mlp_out", mlp))
        return x

    def logits(self, residual: Tensor) -> Tensor:
        """Turn a final residual into logits, [rows, vocabulary]."""
        return soft_cap(self.unembedding(self.final_norm(residual)), self.logit_cap)

    def logits_of(self, residual: Tensor, tokens: Tensor) -> Tensor:
        """Compute the logits of only these `tokens` [..., n], which is far cheaper than all."""
        dtype = wide(self.dtype)
        normed = self.final_norm(residual).to(dtype)
        logits = torch.einsum("...nd,...d->...n", self.unembedding.weight[tokens].to(dtype), normed)
        if self.unembedding.bias is not None:
            logits = logits + self.unembedding.bias[tokens]
        return soft_cap(logits, self.logit_cap)


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded model: its decoder, its tokenizer and where it came from."""

    name: str
    """The hub id or the folder."""
    network: Decoder | HookedModel = field(repr=False)
    """What runs it: our decoder, or for a model that has no such graph, transformers itself."""
    module: Any = field(repr=False)
    """The transformers model whose weights the decoder shares; None for InterpBench's layout."""
    tokenizer: Any = field(default=None, repr=False)
    commit: str | None = None
    reloadable: bool = True
    """False if it was handed over in memory, since its name may then load other weights."""

    @property
    def decoder(self) -> Decoder:
        """Our own forward pass. Asking for it refuses a model that it cannot follow."""
        if isinstance(self.network, HookedModel):
            raise SteelyardError(self.network.reason)
        return self.network

    @property
    def dtype_name(self) -> str:
        return str(self.network.dtype).removeprefix("torch.")

    def encode(self, text: str) -> list[int]:
        """Tokenise a text, adding no special token."""
        if self.tokenizer is None:
            raise SteelyardError(
                f"{self.name} has no tokenizer, so it needs token ids in place of text."
            )
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def encode_prompt(self, text: str) -> list[int]:
        """Tokenise a text after exactly one BOS. A model without one uses its end-of-text."""
        tokens = self.encode(text)
        bos = self.tokenizer.bos_token_id
        bos = self.tokenizer.eos_token_id if bos is None else bos
        if bos is None:
            raise SteelyardError(
                f"The tokenizer of {self.name} has neither a BOS nor an EOS token."
            )
        return tokens if tokens[:1] == [bos] else [bos, *tokens]


@contextmanager
def default_modes(device: torch.device) -> Iterator[None]:
    """Turn off the caller's autocast and inference mode, as they would be in a new thread."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def end_tokens(module: Any, tokenizer: Any) -> set[int]:
    """Return the tokens that end a reply: the tokenizer's, and any that the checkpoint names."""
    named = getattr(getattr(module, "generation_config", None), "eos_token_id", None)
    ends = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    return {token for token in ends if token is not None}
