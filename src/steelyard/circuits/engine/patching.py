"""Running circuits, with every absent edge ablated.

A receiver reads its residual in the empty circuit plus, for each kept edge, how far that source's
output now is from its ablated output. So only kept edges cost anything:

1. A node with no kept edge in, or none out, is pruned and not run.
2. A head's q, k or v with no kept edge in comes from the empty circuit's run.
3. A node that reaches no key and no value is run on each prompt's last token only.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch, Setup
from steelyard.circuits.engine.batching import circuits_at_once
from steelyard.circuits.engine.constants import centred
from steelyard.circuits.engine.differences import Differences, n_slots
from steelyard.circuits.graph import INPUT, Graph
from steelyard.circuits.selection import Members, prune
from steelyard.core.progress import Advance
from steelyard.models.attention import KeysValues
from steelyard.models.decoder import Site
from steelyard.models.layers import select_heads
from steelyard.models.memory import scratch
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
    graph = plans[0].graph
    firsts = [next(i for i, other in enumerate(plans) if other.equals(plan)) for plan in plans]
    residuals = {i: batch.residual for i in firsts if plans[i].n_edges == 0}
    residuals |= {i: batch.clean_residual for i in firsts if plans[i].n_edges == graph.n_edges}
    left = {i: plans[i] for i in firsts if i not in residuals}
    advance(1 - len(left) / len(plans))
    for runs in _groups(batch, graph, left):
        residuals.update(zip(runs, _in_step(batch, list(runs.values())), strict=True))
        advance(len(runs) / len(plans))
    return torch.stack([batch.metric(residuals[i]) for i in firsts], dim=1)


def _groups(
    batch: Batch, graph: Graph, plans: dict[int, Plan]
) -> Iterator[dict[int, "_PatchedRun"]]:
    """As many at a time as fit one buffer, which the next group then takes over."""
    like, post_norms = batch.clean, batch.decoder.has_post_norms
    size = circuits_at_once(batch.decoder) * n_slots(graph, graph.shape[0], post_norms=post_norms)
    free = buffer = scratch((size, *like.shape), like.dtype, like.device)
    group: dict[int, _PatchedRun] = {}
    for index, plan in plans.items():
        slots = n_slots(graph, int(plan.kept.any(1).sum()), post_norms=post_norms)
        if slots > len(free):
            yield group
            group, free = {}, buffer
        own, free = free[:slots].view(len(like), slots, -1), free[slots:]
        group[index] = _PatchedRun(batch, plan, Differences(plan.kept, own, post_norms=post_norms))
    yield group


def _in_step(batch: Batch, runs: Sequence["_PatchedRun"]) -> list[Tensor]:
    """What the logits read in each run, [pairs, d_model]. The runs share each MLP's products."""
    for layer, block in enumerate(batch.decoder.blocks):
        for run in runs:
            run.attend(layer)
        live = [run for run in runs if run.live[run.graph.mlp_source(layer)]]
        if inputs := [run.mlp_input(layer) for run in live]:
            outputs = block.feed_forward(torch.cat(inputs)).split([len(x) for x in inputs])
            for run, output in zip(live, outputs, strict=True):
                run.add_mlp(layer, output)
    return [run.residual() for run in runs]


class _PatchedRun:
    def __init__(self, batch: Batch, plan: Plan, differences: Differences) -> None:
        self.batch, self.plan, self.differences = batch, plan, differences
        self.decoder, self.graph, self.ablated = batch.decoder, plan.graph, batch.activations
        self.live, self.fed = plan.kept.any(1), plan.kept.any(0)
        self.neurons = None if plan.neurons is None else plan.neurons.to(self.decoder.device)
        self._add(self._index([INPUT]), (batch.clean - batch.ablated)[:, None])

    def attend(self, layer: int) -> None:
        if self.live[self.graph.head_sources(layer)].any():
            self._heads(layer)

    def mlp_input(self, layer: int) -> Tensor:
        receiver, rows = self.graph.mlp_receiver(layer), self._rows(self.graph.mlp_source(layer))
        residual = self.ablated["mlp_in"][layer]
        return self.differences.read(self._index([receiver]), residual, rows)[:, 0]

    def add_mlp(self, layer: int, output: Tensor) -> None:
        difference = output - self.ablated["mlp_out"][layer][: len(output)]
        self._add(self._index([self.graph.mlp_source(layer)]), difference[:, None])

    def residual(self) -> Tensor:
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
