"""A transformer's graph of edges, and the ways of cutting a ranking of them into subgraphs.

An edge joins a source, which writes to the residual stream, to a later receiver, which reads it.
Anything per edge is a [sources, receivers] tensor, in MIB's order:

    sources    input; then for each layer its heads and its MLP
    receivers  for each layer its heads' q, then k, then v, then its MLP; last, the logits
"""

import hashlib
import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from steelyard.circuits.options import Level
from steelyard.core.errors import SteelyardError, quote

if TYPE_CHECKING:
    from steelyard.models.decoder import Model
    from steelyard.models.loading import ModelSpec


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
        if not hasattr(model, "network"):
            raise SteelyardError("Pass the model through steelyard.load_model first.")
        return cls(*model.decoder.sizes)

    @classmethod
    def of_spec(cls, spec: "ModelSpec") -> Self:
        """Give the graph of a named model, or refuse it, without reading its weights."""
        return cls(*spec.sizes())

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
        """Locate a layer's heads among the sources. Its MLP comes next."""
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
        """Locate a layer's queries, keys and values among the receivers. Its MLP comes next."""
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


class Subgraph(NamedTuple):
    """The edges, and optionally the neurons, that one cut of a circuit keeps."""

    edges: Tensor  # bool [sources, receivers]
    neurons: Tensor | None = None  # bool [sources, d_model]: what those edges carry; None for all

    @classmethod
    def of(cls, edges: Tensor, neurons: Tensor | None) -> "Subgraph":
        """Drop the edges that carry no neuron, and the neurons that no edge carries."""
        if neurons is None:
            return cls(edges)
        return cls(edges & neurons.any(1, keepdim=True), neurons & edges.any(1, keepdim=True))

    @property
    def weighted_edges(self) -> float:
        """The number of edges, each counted by the share of its source's neurons that are kept."""
        if self.neurons is None:
            return int(self.edges.sum())
        return int((self.edges.sum(1) * self.neurons.sum(1)).sum()) / self.neurons.shape[1]

    @property
    def hash(self) -> str:
        """The SHA-256 of its flags."""
        flags = (tensor.numpy().tobytes() for tensor in self if tensor is not None)
        return hashlib.sha256(b"".join(flags)).hexdigest()


def top_n_order(graph: Graph, scores: Tensor, n: int) -> Tensor:
    """Give the flat indices of the n best edges. Ties go to the lower source, then receiver."""
    edges = graph.real.flatten().nonzero()[:, 0]
    return edges[scores.flatten()[edges].argsort(descending=True, stable=True)[:n]]


def greedy_order(graph: Graph, scores: Tensor, n: int) -> Tensor:
    """Grow backwards from the logits, always by the best edge into a node already reached."""
    n_sources, n_receivers = graph.shape
    ranked = top_n_order(graph, scores, graph.n_edges)
    sources, targets = (ranked // n_receivers).tolist(), graph.owners[ranked % n_receivers].tolist()
    waiting: dict[int, list[int]] = {}  # node not yet reached -> the ranks of its incoming edges
    for rank, target in enumerate(targets):
        waiting.setdefault(target, []).append(rank)
    candidates, taken = waiting.pop(n_sources), []
    for _ in range(n):
        taken.append(heapq.heappop(candidates))
        for rank in waiting.pop(sources[taken[-1]], ()):
            heapq.heappush(candidates, rank)
    return ranked[torch.tensor(taken, dtype=torch.long)]


def n_scored(graph: Graph, level: Level, scores: Tensor) -> int:
    """Count the edges, nodes or neurons that a budget is a share of."""
    return graph.n_edges if level == "edge" else int((~scores.isnan()).sum())


def check_selection(selection: str, level: Level) -> None:
    """Refuse to grow a circuit of nodes or neurons greedily."""
    if selection != "top-n" and level != "edge":
        raise SteelyardError(f"The {selection} selection takes edges, not {level}s.")


def cut(
    graph: Graph, level: Level, scores: Tensor, counts: Sequence[int], selection: str = "top-n"
) -> list[Subgraph]:
    """Take the best items for each budget, unpruned. Unscored nodes and neurons are always kept."""
    total = n_scored(graph, level, scores)
    if wrong := [n for n in counts if not 0 <= n <= total]:
        raise SteelyardError(f"Cannot take {wrong[0]:,} {level}s from a graph of {total:,}.")
    if level == "edge":
        order = (top_n_order if selection == "top-n" else greedy_order)(graph, scores, max(counts))
        return [Subgraph(as_mask(graph, order[:n])) for n in counts]
    check_selection(selection, level)
    order = scores.flatten().argsort(descending=True, stable=True)  # NaN sorts first
    circuits = []
    for n in counts:
        kept = torch.zeros(scores.numel(), dtype=torch.bool)
        kept = kept.index_fill(0, order[: len(order) - total + n], True).view(len(scores), -1)
        circuits.append(
            Subgraph.of(graph.between(kept.any(1)), kept if level == "neuron" else None)
        )
    return circuits


def as_mask(graph: Graph, edges: Tensor) -> Tensor:
    """Turn flat edge indices into flags [sources, receivers]."""
    return torch.zeros_like(graph.real).flatten().index_fill(0, edges, True).view(graph.shape)


def prune(graph: Graph, kept: Tensor, *, unfed: bool = False) -> Tensor:
    """Drop, until nothing changes, the edges of nodes that read nothing or that nothing reads.

    With `unfed`, a node that reads nothing stays.
    """
    kept = kept & graph.real
    while True:
        # One entry a source, and a last one for the logits.
        alive = kept.new_full((graph.shape[0] + 1,), unfed)
        alive[graph.owners[kept.any(0)]] = True
        alive[INPUT] = True
        alive[:-1] &= kept.any(1)
        pruned = kept & alive[:-1, None] & alive[graph.owners]
        if torch.equal(pruned, kept):
            return pruned
        kept = pruned
