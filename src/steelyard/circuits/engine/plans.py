"""Works out once what a circuit must run, so that no batch has to look at its edges again.

On a card, each such look would copy indices to it and wait for the copy.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from steelyard.circuits.graph import Graph, Subgraph, prune
from steelyard.models.decoder import Decoder
from steelyard.models.layers import Heads


class Piece(NamedTuple):
    """Some heads that one product serves."""

    places: Heads
    """Their places among the layer's running heads."""
    heads: Heads
    """Their weights. Under grouped attention, those of the groups that they belong to."""
    size: int


class LayerPlan(NamedTuple):
    """What one circuit runs in one layer. Tensors are indices, on the model's device."""

    heads: Tensor
    serving: list[Tensor]
    """For each of q, k and v, the projection's head that serves each running head."""
    reading: Tensor
    """The receivers of q, k and v that have a kept edge in, in that order."""
    projected: list[list[Piece]]
    """For each of q, k and v, the heads of those receivers."""
    written: list[Piece]
    heads_everywhere: bool
    runs_mlp: bool
    mlp_everywhere: bool


class DevicePlan(NamedTuple):
    """A circuit's plan for one model."""

    kept: Tensor  # [sources, receivers]
    neurons: Tensor | None  # [sources, d_model]
    layers: list[LayerPlan]


@dataclass(frozen=True)
class CircuitPlan:
    """The pruned edges of one circuit, and where its nodes must run. It serves every batch."""

    graph: Graph
    kept: Tensor  # [sources, receivers], pruned
    neurons: Tensor | None  # [sources, d_model]; None where the edges carry all
    everywhere: Tensor  # [sources]: its output matters at other rows than the reads
    _placed: dict[torch.device, DevicePlan] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls, graph: Graph, edges: Tensor, neurons: Tensor | None = None, *, unfed: bool = False
    ) -> "CircuitPlan":
        """Plan a circuit. With `unfed`, a node with no kept edge in still runs, unlike in MIB."""
        kept = prune(graph, Subgraph.of(edges, neurons).edges, unfed=unfed)
        kept, neurons = Subgraph.of(kept, neurons)
        if neurons is not None and neurons[kept.any(1)].all():
            neurons = None
        read_everywhere = torch.tensor([name.endswith(("<k>", "<v>")) for name in graph.receivers])
        while True:
            everywhere = kept[:, read_everywhere].any(1)
            grown = read_everywhere | torch.cat([everywhere, everywhere.new_zeros(1)])[graph.owners]
            if torch.equal(grown, read_everywhere):
                return cls(graph, kept, neurons, everywhere)
            read_everywhere = grown

    def on(self, decoder: Decoder) -> DevicePlan:
        """Give the indices that the circuit's runs need, on the decoder's device."""
        if (device := decoder.device) not in self._placed:
            layers = [_layer_plan(self, decoder, layer) for layer in range(decoder.n_layers)]
            neurons = None if self.neurons is None else self.neurons.to(device)
            self._placed[device] = DevicePlan(self.kept.to(device), neurons, layers)
        return self._placed[device]

    @cached_property
    def n_sources(self) -> int:
        """The number of sources that run."""
        return int(self.kept.any(1).sum())

    @cached_property
    def n_edges(self) -> float:
        """The number of edges, each weighted by the share of neurons that it carries."""
        return Subgraph(self.kept, self.neurons).weighted_edges

    @cached_property
    def hash(self) -> str:
        """The same for plans that run the same circuit."""
        return Subgraph(self.kept, self.neurons).hash


def _layer_plan(plan: CircuitPlan, decoder: Decoder, layer: int) -> LayerPlan:
    graph, device = plan.graph, decoder.device
    sources, receivers = graph.head_sources(layer), graph.head_receivers(layer)
    heads = plan.kept[sources].any(1).nonzero()[:, 0]
    fed = plan.kept[:, receivers].any(0)
    projections = decoder.blocks[layer].qkv.values()
    groups = [decoder.n_heads // len(one.weight) for one in projections]
    mlp = graph.mlp_source(layer)
    return LayerPlan(
        heads.to(device),
        [decoder.serving(one, heads).to(device) for one in projections],
        (receivers.start + fed.nonzero()[:, 0]).to(device),
        [
            _pieces(heads.tolist(), is_fed[heads].nonzero()[:, 0].tolist(), group, device)
            for is_fed, group in zip(fed.view(3, -1), groups, strict=True)
        ],
        _pieces(heads.tolist(), list(range(len(heads))), 1, device),
        heads_everywhere=bool(plan.everywhere[sources].any()),
        runs_mlp=bool(plan.kept[mlp].any()),
        mlp_everywhere=bool(plan.everywhere[mlp]),
    )


def _pieces(heads: list[int], places: list[int], group: int, device: torch.device) -> list[Piece]:
    """Divide the `heads` at these `places` into products. `group` heads share their weights.

    A CPU takes each run of neighbours apart, since copying their weights together costs as much as
    the product of a small batch. A card is quicker with one product.
    """
    if device.type != "cpu" and places:
        chosen = torch.tensor([places, [heads[place] // group for place in places]]).to(device)
        return [Piece(chosen[0], chosen[1], len(places))]

    def run_of(entry: tuple[int, int]) -> tuple[int, int]:
        head = heads[entry[1]]
        return head - entry[0], head // group if group > 1 else 0

    runs = [[place for _, place in run] for _, run in groupby(enumerate(places), run_of)]
    return [
        Piece(
            slice(run[0], run[-1] + 1),
            slice(heads[run[0]] // group, heads[run[-1]] // group + 1),
            len(run),
        )
        for run in runs
    ]
