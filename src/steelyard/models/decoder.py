"""The one forward pass that runs every model family, with taps that read or replace activations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.attention import Attention, Context, KeysValues, Packing
from steelyard.models.hooked import HookedModel
from steelyard.models.layers import (
    MLP,
    Heads,
    Linear,
    Norm,
    OwnMLP,
    Projection,
    normed,
    select_heads,
    soft_cap,
    wide,
)
from steelyard.models.memory import spelled
from steelyard.models.products import batched_product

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


class Sizes(NamedTuple):
    """What decides the nodes and the edges of a decoder's graph."""

    n_layers: int
    n_heads: int
    d_model: int
    parallel: bool


@dataclass(frozen=True)
class Block:
    """One layer's attention and MLP, as views of the loaded model's weights."""

    attention_norm: Norm | None
    q: Projection
    k: Projection
    v: Projection
    attention: Attention
    out: Linear
    mlp_norm: Norm | None
    mlp: MLP | OwnMLP
    attention_post_norm: Norm | None = None
    mlp_post_norm: Norm | None = None
    fused_qkv: Callable[[Tensor], Sequence[Tensor]] | None = None
    """Computes q, k and v in one product, where their weights are views of one matrix."""
    output_scale: float = 1.0
    """A factor on what the heads and the MLP write."""

    @property
    def qkv(self) -> dict[Site, Projection]:
        return {"q": self.q, "k": self.k, "v": self.v}

    @property
    def has_linear_qkv(self) -> bool:
        """Whether nothing, such as a norm over all heads, follows the products of q, k and v."""
        return all(type(projection) is Projection for projection in self.qkv.values())

    def read(self, residual: Tensor) -> Tensor:
        """Turn a residual [..., d_model] into what the heads project."""
        return normed(self.attention_norm, residual)

    def project(self, residual: Tensor) -> Sequence[Tensor]:
        """Compute q, k and v, each [heads, rows, d_head]."""
        x = self.read(residual)
        return self.fused_qkv(x) if self.fused_qkv else [p(x) for p in self.qkv.values()]

    def write(self, z: Tensor) -> Tensor:
        """Turn z [heads, rows, d_head] into the attention's output, before any post-norm."""
        return self._scaled(self.out(z.transpose(0, 1).flatten(1)))

    def write_each(
        self, z: Tensor, heads: Heads | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Give each head's part [heads, rows, d_model] of that. z may hold only some `heads`."""
        weight = self.out.weight.T.unflatten(0, self.q.weight.shape[:2])
        chosen = weight if heads is None else select_heads(weight, heads)
        return batched_product(self._scaled(z), chosen, out)

    def feed_forward(self, residual: Tensor) -> Tensor:
        """Compute the MLP's output with its norms, [rows, d_model]."""
        return self._scaled(normed(self.mlp_post_norm, self.mlp(normed(self.mlp_norm, residual))))

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.output_scale == 1 else x * self.output_scale


@dataclass(frozen=True)
class Decoder:
    """A decoder-only transformer, described by its weights. `families` makes one from a model.

    Its matrices may lie on several devices. The activations stay on one, with the norms' weights.
    """

    embedding: Tensor  # [vocabulary, d_model]
    blocks: Sequence[Block]
    final_norm: Norm
    unembedding: Linear
    max_length: int
    """The longest text on which this pass is the model's own."""
    embedding_scale: float = 1.0
    position_embedding: Tensor | None = None  # [max_length, d_model]
    embedding_norm: Norm | None = None
    logit_cap: float | None = None
    parallel: bool = False
    """Whether a block's MLP runs beside its attention, and so reads the block's input."""
    folded: bool = True
    """Whether MIB loads the model with TransformerLens's folded weights, as it does all but
    InterpBench. Outputs are then centred under LayerNorm, and heads lose their constant term."""
    logit_scale: float = 1.0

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
        return max(block.mlp.width for block in self.blocks)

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
    def sizes(self) -> Sizes:
        return Sizes(self.n_layers, self.n_heads, self.d_model, self.parallel)

    @property
    def has_post_norms(self) -> bool:
        return self.blocks[0].attention_post_norm is not None

    @property
    def device(self) -> torch.device:
        return self.final_norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    @property
    def like(self) -> Tensor:
        """An empty tensor with the activations' device and dtype, to make others from."""
        return self.final_norm.weight.new_empty(0, dtype=self.dtype)

    @property
    def n_bytes(self) -> int:
        """The size of the embedding and the blocks' matrices."""
        return self.embedding.nbytes + sum(
            weight.nbytes
            for b in self.blocks
            for weight in (b.q.weight, b.k.weight, b.v.weight, b.out.weight, *b.mlp.weights)
        )

    def serving(self, projection: Projection, heads: Tensor) -> Tensor:
        """Return which head of a q, k or v projection serves each of these query heads."""
        return heads // (self.n_heads // len(projection.weight))

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the token embedding without positions, [rows, d_model]."""
        rows = _rows(self.embedding, tokens)
        return normed(self.embedding_norm, rows * rows.new_tensor(self.embedding_scale))

    def context(self, packing: Packing, past: list[KeysValues] | None = None) -> Context:
        """Prepare the attention of one batch, after any cached keys and values in `past`."""
        return Context(packing, past)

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
            projected = block.project(tap(layer, "attention_in", x))
            q, k, v = map(partial(tap, layer), block.qkv, projected)
            past = context.past[layer] if context.past else None
            z = context.attend(block.attention, q, k, v, past)
            if last_only and layer == self.n_layers - 1:
                x, z = x[:n_last], z[:, :n_last]
            heads = tap(layer, "attention_out", block.write(tap(layer, "z", z)))
            after = x + normed(block.attention_post_norm, heads)
            mlp = block.feed_forward(tap(layer, "mlp_in", x if self.parallel else after))
            x = tap(layer, "residual", after + tap(layer, "mlp_out", mlp))
        return x

    def logits(self, residual: Tensor) -> Tensor:
        """Turn a final residual into logits, [rows, vocabulary]."""
        return self._finished(self.unembedding(self.final_norm(residual)))

    def logits_of(self, residual: Tensor, tokens: Tensor) -> Tensor:
        """Compute the logits of only these `tokens` [..., n], which is far cheaper than all."""
        x = self.final_norm(residual).to(wide(self.dtype))
        logits = torch.einsum("...nd,...d->...n", _rows(self.unembedding.weight, tokens).to(x), x)
        if self.unembedding.bias is not None:
            logits = logits + _rows(self.unembedding.bias, tokens)
        return self._finished(logits)

    def _finished(self, logits: Tensor) -> Tensor:
        scaled = logits if self.logit_scale == 1 else logits * self.logit_scale
        return soft_cap(scaled, self.logit_cap)


def _rows(table: Tensor, tokens: Tensor) -> Tensor:
    return table[tokens.to(table.device)].to(tokens.device)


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
    n_updates: int = field(init=False, repr=False)
    """How often its weights had been written to when it was checked."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_updates", count_updates(self.module))

    @property
    def decoder(self) -> Decoder:
        """Our own forward pass. Asking for it refuses a model that it cannot follow."""
        if isinstance(self.network, HookedModel):
            raise SteelyardError(self.network.reason)
        return self.network

    @property
    def dtype_name(self) -> str:
        return spelled(self.network.dtype)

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


def count_updates(module: Any) -> int:
    """Add up torch's counts of the writes to a model's weights, such as an optimiser's steps."""
    weights = () if module is None else module.parameters()
    return sum(weight._version for weight in weights if not weight.is_inference())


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
