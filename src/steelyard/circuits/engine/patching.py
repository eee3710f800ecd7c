"""Running circuits, with every absent edge patched from the counterfactual run.

A receiver reads its residual in the counterfactual run plus, for each kept edge, how far that
source's output now is from its counterfactual output. So only kept edges cost anything:

1. A node with no kept edge in repeats its counterfactual output, and one with none out is never
   read. Neither is run.
2. A head's q, k or v with no kept edge in comes from the counterfactual run.
3. A node that reaches no key and no value is run on each prompt's last token only.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.circuits.engine.differences import Differences
from steelyard.circuits.graph import INPUT, Graph
from steelyard.circuits.selection import prune
from steelyard.core.progress import Advance
from steelyard.models.attention import KeysValues
from steelyard.models.decoder import Decoder, Site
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
    everywhere: Tensor  # [sources]: its output is read at other tokens than the last

    @classmethod
    def of(cls, graph: Graph, kept: Tensor) -> "Plan":
        kept = prune(graph, kept)
        read_everywhere = torch.tensor([name.endswith(("<k>", "<v>")) for name in graph.receivers])
        while True:
            everywhere = kept[:, read_everywhere].any(1)
            grown = read_everywhere | torch.cat([everywhere, everywhere.new_zeros(1)])[graph.owners]
            if torch.equal(grown, read_everywhere):
                return cls(graph, kept, everywhere)
            read_everywhere = grown

    @property
    def n_edges(self) -> int:
        return int(self.kept.sum())


@torch.no_grad()
def run_circuits(
    decoder: Decoder, plans: Sequence[Plan], pairs: Sequence[TokenPair], advance: Advance
) -> Tensor:
    """The logit difference [pairs, plans] of each circuit."""
    sites: tuple[Site, ...] = (*_SITES, "attention_out") if decoder.has_post_norms else _SITES
    batch = Batch.run(decoder, pairs, sites, clean=False)
    differences = Differences(plans[0].graph, batch.clean, post_norms=decoder.has_post_norms)
    residuals: list[Tensor] = []
    for index, plan in enumerate(plans):
        same = next(i for i, other in enumerate(plans) if torch.equal(other.kept, plan.kept))
        if same < index:
            residuals.append(residuals[same])
        elif plan.n_edges == 0:
            residuals.append(batch.residual)
        elif plan.n_edges == plan.graph.n_edges:
            residuals.append(decoder.forward(batch.context, batch.clean, last_only=True))
        else:
            residuals.append(_PatchedRun(batch, plan, differences).residual())
        advance(1 / len(plans))
    return torch.stack([batch.logit_difference(residual) for residual in residuals], dim=1)


class _PatchedRun:
    def __init__(self, batch: Batch, plan: Plan, differences: Differences) -> None:
        self.batch, self.plan, self.differences = batch, plan, differences
        self.decoder, self.graph, self.counterfactual = batch.decoder, plan.graph, batch.activations
        self.live, self.fed = plan.kept.any(1), plan.kept.any(0)

    def residual(self) -> Tensor:
        """What the logits read, [pairs, d_model]."""
        self.differences.begin(self.plan.kept)
        embedding = self.batch.clean - self.batch.counterfactual
        self.differences.add(self._index([INPUT]), embedding[:, None])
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
        z = z - self.counterfactual["z"][layer][heads, rows]
        outputs = (z @ select_heads(block.head_outputs, heads)).transpose(0, 1)
        if block.attention_post_norm is None:
            self.differences.add(sources.start + heads, outputs)
        else:
            total = self.counterfactual["attention_out"][layer]
            self.differences.add_normed(
                sources.start + heads, outputs, total, block.attention_post_norm
            )

    def _qkv(self, layer: int, heads: Tensor) -> list[Tensor]:
        """q, k and v [heads, rows, d_head], each projected from that receiver's own input."""
        block = self.decoder.blocks[layer]
        receivers = self.graph.head_receivers(layer)
        fed = self.fed[receivers].view(3, -1)[:, self.live[self.graph.head_sources(layer)]]
        outputs, projections = [], []
        for (site, linear), is_fed in zip(block.qkv.items(), fed, strict=True):
            serving = self.decoder.serving(linear, heads)
            outputs.append(self.counterfactual[site][layer].index_select(0, serving))
            places = self._index(is_fed.nonzero()[:, 0])
            projections.append((places, linear.select(serving[places])))

        reading = self._index(receivers.start + self.fed[receivers].nonzero()[:, 0])
        residual = self.counterfactual["attention_in"][layer]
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
        x = self.differences.read(
            self._index([receiver]), self.counterfactual["mlp_in"][layer], rows
        )
        output = self.decoder.blocks[layer].feed_forward(x[:, 0])
        difference = output - self.counterfactual["mlp_out"][layer][rows]
        self.differences.add(self._index([source]), difference[:, None])

    def _rows(self, sources: int | slice) -> slice:
        return slice(
            self.batch.n_rows if self.plan.everywhere[sources].any() else self.batch.n_pairs
        )

    def _index(self, indices: Tensor | list[int]) -> Tensor:
        return torch.as_tensor(indices, device=self.decoder.device)
