"""The edges of a transformer: which sources write to the residual stream before which receivers.

Anything per edge is a [sources, receivers] tensor, in MIB's order:

    sources    input; then for each layer its heads and its MLP
    receivers  for each layer its heads' q, then k, then v, then its MLP; last, the logits
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from steelyard.circuits.options import Level
from steelyard.core.errors import SteelyardError, quote

if TYPE_CHECKING:
    from steelyard.models.decoder import Model

INPUT = 0
LOGITS = -1


@dataclass(frozen=True)
class Graph:
    """The shape of a transformer, and the names and positions of its nodes and edges."""

    n_layers: int
    n_heads: int
    d_model: int
    """0 for a file that does not give it. Only neurons depend on it."""
    parallel_attn_mlp: bool = False

    @classmethod
    def of(cls, model: "Model") -> Self:
        """Give the graph of a loaded model."""
        if not hasattr(model, "decoder"):
            raise SteelyardError("Pass the model through steelyard.load_model first.")
        decoder = model.decoder
        return cls(decoder.n_layers, decoder.n_heads, decoder.d_model, decoder.parallel)

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Give the graph of a transformers config, which can be read without the weights."""
        sizes = config.num_hidden_layers, config.num_attention_heads, config.hidden_size
        return cls(*sizes, getattr(config, "use_parallel_residual", False))

    def __str__(self) -> str:
        parallel = ", parallel attention and MLP" if self.parallel_attn_mlp else ""
        width = f", width {self.d_model}" if self.d_model else ""
        return f"{self.n_layers} layers, {self.n_heads} heads{width}{parallel}"

    def fits(self, other: "Graph") -> bool:
        """Tell whether two graphs are the same, as far as their widths are known."""
        if self.d_model and other.d_model:
            return self == other
        return replace(self, d_model=other.d_model) == other

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of sources and of receivers."""
        return 1 + self.n_layers * (self.n_heads + 1), self.n_layers * (3 * self.n_heads + 1) + 1

    def shape_at(self, level: Level) -> tuple[int, ...]:
        """Give the shape of a tensor with an entry for each edge, node or neuron."""
        n_sources = self.shape[0]
        shapes = {"edge": self.shape, "node": (n_sources,), "neuron": (n_sources, self.d_model)}
        return shapes[level]

    def head_sources(self, layer: int) -> slice:
        start = 1 + layer * (self.n_heads + 1)
        return slice(start, start + self.n_heads)

    def mlp_source(self, layer: int) -> int:
        return self.head_sources(layer).stop

    @property
    def sublayers(self) -> list[slice]:
        """The slices of sources that write together: the input, then each layer's heads and MLP."""
        slices = [slice(INPUT, INPUT + 1)]
        for layer in range(self.n_layers):
            mlp = self.mlp_source(layer)
            slices += [self.head_sources(layer), slice(mlp, mlp + 1)]
        return slices

    def head_receivers(self, layer: int) -> slice:
        start = layer * (3 * self.n_heads + 1)
        return slice(start, start + 3 * self.n_heads)

    def mlp_receiver(self, layer: int) -> int:
        return self.head_receivers(layer).stop

    @cached_property
    def sources(self) -> list[str]:
        names = ["input"]
        for layer in range(self.n_layers):
            names += [*(f"a{layer}.h{head}" for head in range(self.n_heads)), f"m{layer}"]
        return names

    @cached_property
    def receivers(self) -> list[str]:
        names = []
        for layer in range(self.n_layers):
            heads = self.sources[self.head_sources(layer)]
            names += [*(f"{head}<{letter}>" for letter in "qkv" for head in heads), f"m{layer}"]
        return [*names, "logits"]

    @cached_property
    def owners(self) -> Tensor:
        """The node [receivers] that each receiver belongs to; the logits get one past the last."""
        owners = []
        for layer in range(self.n_layers):
            heads = self.head_sources(layer)
            owners += [*range(heads.start, heads.stop)] * 3 + [self.mlp_source(layer)]
        return torch.tensor([*owners, self.shape[0]])

    @cached_property
    def real(self) -> Tensor:
        """The edges that exist, bool [sources, receivers]: the source precedes the receiver."""
        n_earlier = []
        for layer in range(self.n_layers):
            heads = self.head_sources(layer)
            n_earlier += [heads.start] * (3 * self.n_heads)
            n_earlier.append(heads.start if self.parallel_attn_mlp else heads.stop)
        return torch.arange(self.shape[0])[:, None] < torch.tensor([*n_earlier, self.shape[0]])

    @cached_property
    def n_edges(self) -> int:
        return int(self.real.sum())

    def between(self, nodes: Tensor) -> Tensor:
        """Flag the edges [sources, receivers] among these nodes [sources] and the logits."""
        return self.real & nodes[:, None] & torch.cat([nodes, nodes.new_ones(1)])[self.owners]

    def edge_name(self, source: int, receiver: int) -> str:
        return f"{self.sources[source]}->{self.receivers[receiver]}"

    def edge_index(self, name: str) -> tuple[int, int]:
        """Find the source and the receiver of an edge such as `a0.h1->a3.h0<v>`."""
        source, arrow, receiver = (part.strip() for part in name.partition("->"))
        if not arrow:
            raise SteelyardError(f"The edge {quote(name)} is not of the form source->receiver.")
        sources, receivers, n_earlier = self._lookup
        for end, known in ((source, sources), (receiver, receivers)):
            if end not in known:
                raise SteelyardError(
                    f"The edge {quote(name)} names {quote(end)}, which is unknown in a graph of "
                    f"{self}."
                )
        if sources[source] >= n_earlier[receivers[receiver]]:
            raise SteelyardError(
                f"There is no edge {name}: {source} does not come before {receiver}."
            )
        return sources[source], receivers[receiver]

    @cached_property
    def _lookup(self) -> tuple[dict[str, int], dict[str, int], list[int]]:
        return (
            {name: index for index, name in enumerate(self.sources)},
            {name: index for index, name in enumerate(self.receivers)},
            self.real.sum(0).tolist(),
        )
