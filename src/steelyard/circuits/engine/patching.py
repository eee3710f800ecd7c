"""Running circuits, with every absent edge ablated.

A receiver reads its residual in the empty circuit plus, for each kept edge, how far that source's
output now is from its ablated output. So only kept edges cost anything:

1. A node with no kept edge in, or none out, is pruned and not run.
2. A head's q, k or v with no kept edge in comes from the empty circuit's run.
3. A node that reaches no key and no value is run on each prompt's last token only.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch, Setup
from steelyard.circuits.engine.constants import centred
from steelyard.circuits.engine.differences import Differences
from steelyard.circuits.graph import INPUT, Graph
from steelyard.circuits.selection import Members, prune
from steelyard.core.progress import Advance
from steelyard.models.attention import KeysValues
from steelyard.models.decoder import Site
from steelyard.models.layers import select_heads
from steelyard.tasks.tokens import TokenPair

_SITES: tuple[Site, ...] = ("attention_in", "q", "k", "v", "z", "mlp_in", "mlp_out")

# On a CPU the heads' inputs are formed this many at a time, which stay in the cache.
_CPU_CHUNK_BYTES = 18 * 2**20


@dataclass(frozen=True)
class Plan:
    """What there is to run of one circuit. It is on the CPU and serves every batch."""

    graph: Graph
    kept: Tensor  # [sources, receivers], pruned
    neurons: Tensor | None  # [sources, d_model]; None where the edges carry all
    everywhere: Tensor  # [sources]: its output is read at other tokens than the last

    @classmethod
    def of(cls, graph: Graph, edges: Tensor, neurons: Tensor | None = None) -> "Plan":
        kept, neurons = Members.of(prune(graph, Members.of(edges, neurons).edges), neurons)
        if neurons is not None and neurons[kept.any(1)].all():
            neurons = None
        read_everywhere = torch.tensor([name.endswith(("<k>", "<v>")) for name in graph.receivers])
        while True:
            everywhere = kept[:, read_everywhere].any(1)
            grown = read_everywhere | torch.cat([everywhere, everywhere.new_zeros(1)])[graph.owners]
            if torch.equal(grown, read_everywhere):
                return cls(graph, kept, neurons, everywhere)
            read_everywhere = grown

    @property
    def n_edges(self) -> float:
        """Weighted by the share of the neurons that each carries."""
        return Members(self.kept, self.neurons).weighted_edges

    def equals(self, other: "Plan") -> bool:
        if self.neurons is None or other.neurons is None:
            return self.neurons is other.neurons and torch.equal(self.kept, other.kept)
        return torch.equal(self.kept, other.kept) and torch.equal(self.neurons, other.neurons)


def prepare(setup: Setup, pairs: Sequence[TokenPair]) -> Batch:
    """A batch that holds what `run_circuits` needs."""
    post_norms = setup.decoder.has_post_norms
    return Batch.run(setup, pairs, (*_SITES, "attention_out") if post_norms else _SITES)


@torch.no_grad()
def run_circuits(batch: Batch, plans: Sequence[Plan], advance: Advance) -> Tensor:
    """The metric [pairs, plans] of each circuit."""
    differences = Differences(plans[0].graph, batch.clean, post_norms=batch.decoder.has_post_norms)
    metrics: list[Tensor] = []
    for index, plan in enumerate(plans):
        same = next(i for i, other in enumerate(plans) if other.equals(plan))
        if same < index:
            metrics.append(metrics[same])
        elif plan.n_edges == 0:
            metrics.append(batch.metric(batch.residual))
        elif plan.n_edges == plan.graph.n_edges:
            metrics.append(batch.metric(batch.clean_residual))
        else:
            metrics.append(batch.metric(_PatchedRun(batch, plan, differences).residual()))
        advance(1 / len(plans))
    return torch.stack(metrics, dim=1)


class _PatchedRun:
    def __init__(self, batch: Batch, plan: Plan, differences: Differences) -> None:
        self.batch, self.plan, self.differences = batch, plan, differences
        self.decoder, self.graph, self.ablated = batch.decoder, plan.graph, batch.activations
        self.live, self.fed = plan.kept.any(1), plan.kept.any(0)
        self.neurons = None if plan.neurons is None else plan.neurons.to(self.decoder.device)

    def residual(self) -> Tensor:
        """What the logits read, [pairs, d_model]."""
        self.differences.begin(self.plan.kept)
        embedding = self.batch.clean - self.batch.ablated
        self._add(self._index([INPUT]), embedding[:, None])
        for layer in range(self.graph.n_layers):
            if self.live[self.graph.head_sources(layer)].any():
                self._heads(layer)
            if self.live[self.graph.mlp_source(layer)]:
                self._mlp(layer)
        logits = self._index([self.graph.shape[1] - 1])
        return self.differences.read(logits, self.batch.residual, slice(self.batch.n_pairs))[:, 0]

    def _heads(self, layer: int) -> None:
        block, sources = self.decoder.blocks[layer], self.graph.head_sources(layer)
        heads = self._index(self.live[sources].nonzero()[:, 0])
        past = self.batch.context.past[layer] if self.batch.context.past else None
        if past is not None and len(heads) < self.graph.n_heads:
            groups = self.decoder.serving(block.k, heads)
            past = KeysValues(*(cached.index_select(0, groups) for cached in past))
        q, k, v = self._qkv(layer, heads)
        rows = self._rows(sources)
        z = self.batch.context.attend(block.attention, q, k, v, past)[:, rows]
        z = z - self.ablated["z"][layer][heads, rows]
        outputs = self.batch.less_offsets(layer, z @ select_heads(block.head_outputs, heads), heads)
        if block.attention_post_norm is None:
            self._add(sources.start + heads, outputs.transpose(0, 1))
        else:
            carried = self._carried(sources.start + heads, outputs.transpose(0, 1))
            total, norm = self.ablated["attention_out"][layer], block.attention_post_norm
            self.differences.add_normed(sources.start + heads, carried, total, norm)

    def _qkv(self, layer: int, heads: Tensor) -> list[Tensor]:
        """q, k and v [heads, rows, d_head], each projected from that receiver's own input."""
        block = self.decoder.blocks[layer]
        receivers = self.graph.head_receivers(layer)
        fed = self.fed[receivers].view(3, -1)[:, self.live[self.graph.head_sources(layer)]]
        outputs, projections = [], []
        for (site, linear), is_fed in zip(block.qkv.items(), fed, strict=True):
            serving = self.decoder.serving(linear, heads)
            outputs.append(self.ablated[site][layer].index_select(0, serving))
            places = self._index(is_fed.nonzero()[:, 0])
            projections.append((places, linear.select(serving[places])))

        reading = self._index(receivers.start + self.fed[receivers].nonzero()[:, 0])
        residual = self.ablated["attention_in"][layer]
        step = len(residual)
        if residual.is_cpu:
            step = max(16, _CPU_CHUNK_BYTES // (len(reading) * residual[0].nbytes))
        for start in range(0, len(residual), step):
            rows = slice(start, start + step)
            normed = block.attention_norm(self.differences.read(reading, residual, rows))
            inputs = normed.transpose(0, 1).split(fed.sum(1).tolist())
            for output, x, (places, projection) in zip(outputs, inputs, projections, strict=True):
                output[:, rows].index_copy_(0, places, projection.each(x))
        return outputs

    def _mlp(self, layer: int) -> None:
        source, receiver = self.graph.mlp_source(layer), self.graph.mlp_receiver(layer)
        rows = self._rows(source)
        x = self.differences.read(self._index([receiver]), self.ablated["mlp_in"][layer], rows)
        output = self.decoder.blocks[layer].feed_forward(x[:, 0])
        difference = output - self.ablated["mlp_out"][layer][rows]
        self._add(self._index([source]), difference[:, None])

    def _add(self, sources: Tensor, differences: Tensor) -> None:
        self.differences.add(sources, self._carried(sources, differences))

    def _carried(self, sources: Tensor, differences: Tensor) -> Tensor:
        """differences [rows, sources, d_model] in the kept neurons alone."""
        if self.neurons is None:
            return differences
        return centred(self.decoder, differences) * self.neurons[sources]

    def _rows(self, sources: int | slice) -> slice:
        return slice(
            self.batch.n_rows if self.plan.everywhere[sources].any() else self.batch.n_pairs
        )

    def _index(self, indices: Tensor | list[int]) -> Tensor:
        return torch.as_tensor(indices, device=self.decoder.device)
