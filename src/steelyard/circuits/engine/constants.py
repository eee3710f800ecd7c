"""The ablations that put a constant, not the counterfactual run, in place of a source's output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from steelyard.circuits.graph import INPUT, Graph
from steelyard.models.attention import Packing
from steelyard.models.decoder import Decoder, Site, Tap
from steelyard.models.layers import wide


@dataclass(frozen=True)
class Constants:
    """One for each position, or a single one for all. A head's is held at the head's own width."""

    input: Tensor  # [positions, d_model]
    z: Tensor  # [layers, heads, positions, d_head]
    mlps: Tensor  # [layers, positions, d_model]
    offsets: Tensor | None = None  # [layers, heads, d_model]: added to what `z` gives

    @classmethod
    def zero(cls, decoder: Decoder) -> Self:
        zeros = decoder.embedding.new_zeros(decoder.n_layers, 1, decoder.d_model)
        return cls(zeros[0], value_constants(decoder), zeros)

    @classmethod
    def of_vectors(cls, decoder: Decoder, graph: Graph, vectors: Tensor) -> Self:
        """From one output for each source, [sources, d_model]."""
        vectors = vectors.to(decoder.embedding)
        layers = vectors[1:].unflatten(0, (graph.n_layers, -1))
        return cls(vectors[INPUT, None], value_constants(decoder), layers[:, -1:], layers[:, :-1])

    @classmethod
    def of_means(cls, decoder: Decoder, means: Tensor) -> Self:
        """From [positions, features], with the features of `output_sums`."""
        d_model, d_heads = decoder.d_model, decoder.n_heads * decoder.d_head
        means = means.to(decoder.embedding)
        layers = means[:, d_model:].unflatten(1, (decoder.n_layers, -1)).transpose(0, 1)
        z = layers[..., :d_heads].unflatten(2, (decoder.n_heads, -1)).transpose(1, 2)
        return cls(means[:, :d_model], z, layers[..., d_heads:])

    def vectors(self, decoder: Decoder) -> Tensor:
        """What `of_vectors` takes, from constants that are the same at every position."""
        parts = [self.input]
        own = self.z - value_constants(decoder)
        for layer, block in enumerate(decoder.blocks):
            heads = (own[layer] @ block.head_outputs)[:, 0]
            parts += [heads if self.offsets is None else heads + self.offsets[layer]]
            parts += [self.mlps[layer]]
        return centred(decoder, torch.cat(parts).to(wide(decoder.dtype)))

    def at(self, positions: Tensor) -> Self:
        """With an entry for each of these rows."""
        rows = positions.clamp(max=len(self.input) - 1)
        return replace(self, input=self.input[rows], z=self.z[:, :, rows], mlps=self.mlps[:, rows])

    def tap(self, then: Tap) -> Tap:
        """Replaces every head's and every MLP's output. The entries must be those of the rows."""

        def ablate(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "z":
                x = self.z[layer, :, : x.shape[1]]
            elif site == "attention_out" and self.offsets is not None:
                x = x + self.offsets[layer].sum(0)
            elif site == "mlp_out":
                x = self.mlps[layer, : len(x)]
            return then(layer, site, x)

        return ablate


def value_constants(decoder: Decoder) -> Tensor:
    """[layers, heads, 1, d_head]: the part of each head's values that no token changes.

    Attention weights sum to 1, so it passes through whole. MIB counts it with the output bias,
    which is never ablated.
    """
    origin = decoder.embedding.new_zeros(1, decoder.d_model)
    values = torch.stack([block.v(block.attention_norm(origin)) for block in decoder.blocks])
    return values.repeat_interleave(decoder.n_heads // decoder.n_kv_heads, dim=1) * decoder.folded


def centred(decoder: Decoder, outputs: Tensor) -> Tensor:
    """Outputs [..., d_model] as MIB sees them: less their mean, if LayerNorm ignores it anyway."""
    return decoder.final_norm.centre(outputs) if decoder.folded else outputs


@torch.no_grad()
def output_sums(decoder: Decoder, prompts: Sequence[Sequence[int]], n_positions: int) -> Tensor:
    """[positions, features]: the embedding, then each layer's z and MLP output.

    Each is summed over the prompts. With one position, all tokens count towards it.
    """
    packing = Packing.of(prompts, decoder.device, [0] * len(prompts))
    positions, sums = packing.positions.clamp(max=n_positions - 1), []

    def add(layer: int, site: Site, x: Tensor) -> Tensor:
        if site in ("z", "mlp_out"):
            rows = (x.transpose(0, 1).flatten(1) if site == "z" else x).to(wide(x.dtype))
            sums.append(rows.new_zeros(n_positions, rows.shape[1]).index_add_(0, positions, rows))
        return x

    embedded = add(-1, "mlp_out", decoder.embed(packing.tokens))
    decoder.forward(decoder.context(packing), embedded, tap=add)
    return torch.cat(sums, dim=1)
