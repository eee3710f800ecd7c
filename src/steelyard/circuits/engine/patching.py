"""Runs circuits with every absent edge ablated, and runs single ablations for exact patching.

A receiver reads its residual in the empty circuit plus, for each kept edge, how far that source's
output now is from its ablated output. So only kept edges cost anything. A node with no kept edge
in, or none out, is not run. A head's q, k or v with no kept edge in comes from the empty circuit's
run. A node that reaches no key and no value is run on the reads only.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.circuits.engine.batch import (
    CleanRun,
    PairBatch,
    PatchSetup,
    centred,
    circuits_at_once,
    output_site,
    shifted,
)
from steelyard.circuits.graph import INPUT, LOGITS, Graph, Subgraph, prune
from steelyard.circuits.options import Level
from steelyard.core.progress import Advance
from steelyard.models.attention import KeysValues
from steelyard.models.batching import BatchRunner
from steelyard.models.decoder import Site, no_tap
from steelyard.models.layers import Norm, wide
from steelyard.models.memory import scratch
from steelyard.tasks.spans import PromptParts
from steelyard.tasks.tokens import TokenPair

# Up to this share of kept edges, a CPU is faster adding those than multiplying by the whole mask.
_SPARSE_BELOW = 0.5


def n_slots(graph: Graph, n_sources: int, *, post_norms: bool) -> int:
    """Count the buffer slots for a circuit that runs `n_sources` sources."""
    return 1 + n_sources + graph.n_layers * post_norms


class Differences:
    """How far each source's output in one circuit is from its ablated output, on one batch.

    `kept` [sources, receivers] holds the circuit's edges. Only the sources that run take a slot in
    the buffer, in the order they are reached. Slot 0 holds the residual to which the differences
    are added.
    """

    def __init__(self, kept: Tensor, buffer: Tensor, *, post_norms: bool) -> None:
        # [rows, slots, d_model]: one token's slots lie together, and fit a core's cache.
        self._values, self._kept, self._used = buffer, kept.to(buffer), 1
        # [rows, receivers, slots]: what each receiver takes of each slot. Only a post-norm makes
        # that depend on the token.
        n_rows, slots, _ = buffer.shape
        self._weights = buffer.new_ones(n_rows if post_norms else 1, kept.shape[1], slots)

    def add(self, sources: Tensor, differences: Tensor) -> None:
        """Record differences [rows, sources, d_model], on all rows or on the reads only."""
        self._append(differences, self._kept[sources].T)

    def add_normed(self, sources: Tensor, differences: Tensor, total: Tensor, norm: Norm) -> None:
        """Record heads whose sum passes a norm; `total` is their ablated sum."""
        self._append(*through_post_norm(differences, total, self._kept[sources].T, norm))

    def read(self, receivers: Tensor, residual: Tensor, rows: slice) -> Tensor:
        """Compute the receivers' inputs [rows, receivers, d_model] from an ablated residual."""
        values = self._values[rows]
        values[:, 0] = residual[rows]
        by_token = len(self._weights) > 1
        weights = self._weights[rows if by_token else slice(1), receivers, : self._used]
        if (
            values.is_cpu
            and not by_token
            and weights.count_nonzero() < _SPARSE_BELOW * weights.numel()
        ):
            return _sparse_mix(weights[0], values)
        return torch.bmm(weights.expand(len(values), -1, -1), values[:, : self._used])

    def _append(self, values: Tensor, weights: Tensor) -> None:
        n_rows, n_new, _ = values.shape
        slots = slice(self._used, self._used + n_new)
        self._values[:n_rows, slots] = values
        self._values[n_rows:, slots] = 0
        self._weights[: n_rows if weights.dim() == 3 else None, :, slots] = weights
        self._used = slots.stop


def through_post_norm(
    differences: Tensor, total: Tensor, mask: Tensor, norm: Norm
) -> tuple[Tensor, Tensor]:
    """Express the heads' effect after a norm of their sum, as vectors and receivers' weights.

    Each receiver normalises a different sum. That sum is a mix of the same few vectors, so its
    length follows from their Gram matrix, and the norm becomes a weight on each of them.

    Takes differences [rows, heads, d_model], the ablated sum `total` [rows, d_model] and a mask
    [(rows,) receivers, heads]. Returns [rows, 1 + heads, d_model] and [rows, receivers, 1 + heads].
    """
    n_rows, _, d_model = differences.shape
    parts = norm.centre(torch.cat([total[:n_rows, None], differences], dim=1).to(wide(total.dtype)))
    mix = functional.pad(mask, (1, 0), value=1).to(parts.dtype)
    gram = parts @ parts.mT / d_model  # [rows, parts, parts]
    mean_square = ((mix @ gram) * mix).sum(-1, keepdim=True).clamp(min=0)
    weights = mix * torch.rsqrt(mean_square + norm.eps)
    # The residual already holds the ablated sum, normalised.
    weights[..., 0] -= torch.rsqrt(gram[:, :1, 0] + norm.eps)
    return (parts * norm.gain).to(total.dtype), weights


def _sparse_mix(weights: Tensor, values: Tensor) -> Tensor:
    """Multiply weights [receivers, slots] by values [rows, slots, d_model], skipping zeros."""
    n_rows, n_slots, d_model = values.shape
    receivers, slots = weights.nonzero().T
    row = torch.arange(n_rows, device=values.device)[:, None]
    firsts = torch.searchsorted(
        receivers.contiguous(), torch.arange(len(weights), device=values.device)
    )
    return functional.embedding_bag(
        (row * n_slots + slots).flatten(),
        values.view(-1, d_model),
        (row * len(slots) + firsts).flatten(),
        mode="sum",
        per_sample_weights=weights[receivers, slots].repeat(n_rows),
    ).view(n_rows, len(weights), d_model)


_SITES: tuple[Site, ...] = ("attention_in", "q", "k", "v", "z", "mlp_in", "mlp_out")

# On a CPU the heads' inputs are formed this many at a time, which stay in the cache.
_CPU_CHUNK_BYTES = 18 * 2**20


@dataclass(frozen=True)
class CircuitPlan:
    """The pruned edges of one circuit, and where its nodes must run. It serves every batch."""

    graph: Graph
    kept: Tensor  # [sources, receivers], pruned
    neurons: Tensor | None  # [sources, d_model]; None where the edges carry all
    everywhere: Tensor  # [sources]: its output matters at other rows than the reads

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

    @cached_property
    def n_edges(self) -> float:
        """The number of edges, each weighted by the share of neurons that it carries."""
        return Subgraph(self.kept, self.neurons).weighted_edges

    @cached_property
    def hash(self) -> str:
        """The same for plans that run the same circuit."""
        return Subgraph(self.kept, self.neurons).hash


def prepare(setup: PatchSetup, pairs: Sequence[TokenPair]) -> PairBatch:
    """Run the empty circuit on some pairs, keeping what `run_circuits` needs."""
    post_norms = setup.decoder.has_post_norms
    return PairBatch.run(setup, pairs, (*_SITES, "attention_out") if post_norms else _SITES)


@torch.no_grad()
def run_circuits(batch: PairBatch, plans: Sequence[CircuitPlan], advance: Advance) -> Tensor:
    """Compute the metric of each circuit on each pair, [pairs, plans]."""
    graph = plans[0].graph
    seen: dict[str, int] = {}
    firsts = [seen.setdefault(plan.hash, i) for i, plan in enumerate(plans)]
    residuals = {i: batch.residual for i in firsts if plans[i].n_edges == 0}
    residuals |= {i: batch.clean_residual for i in firsts if plans[i].n_edges == graph.n_edges}
    left = {i: plans[i] for i in firsts if i not in residuals}
    advance(1 - len(left) / len(plans))
    for runs in _groups(batch, graph, left):
        residuals.update(zip(runs, _in_step(batch, list(runs.values())), strict=True))
        advance(len(runs) / len(plans))
    return torch.stack([batch.metric(residuals[i]) for i in firsts], dim=1)


def _groups(
    batch: PairBatch, graph: Graph, plans: dict[int, CircuitPlan]
) -> Iterator[dict[int, "_PatchedRun"]]:
    """Group as many circuits as fit one buffer, which each group takes over from the last."""
    like, post_norms = batch.clean, batch.decoder.has_post_norms
    size = circuits_at_once(batch.decoder) * n_slots(graph, graph.shape[0], post_norms=post_norms)
    free = buffer = scratch((size, *like.shape), like.dtype, like.device)
    group: dict[int, _PatchedRun] = {}
    for index, plan in plans.items():
        slots = n_slots(graph, int(plan.kept.any(1).sum()), post_norms=post_norms)
        if slots > len(free):
            yield group
            group, free = {}, buffer
        taken, free = free[:slots].view(len(like), slots, -1), free[slots:]
        group[index] = _PatchedRun(
            batch, plan, Differences(plan.kept, taken, post_norms=post_norms)
        )
    yield group


def _in_step(batch: PairBatch, runs: Sequence["_PatchedRun"]) -> list[Tensor]:
    """Run circuits layer by layer, sharing each MLP's products; give their last residuals."""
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
    def __init__(self, batch: PairBatch, plan: CircuitPlan, differences: Differences) -> None:
        self.batch, self.plan, self.differences = batch, plan, differences
        self.decoder, self.graph, self.ablated = batch.decoder, plan.graph, batch.activations
        self.live, self.fed = plan.kept.any(1), plan.kept.any(0)
        self.neurons = None if plan.neurons is None else plan.neurons.to(self.decoder.device)
        if self.live[INPUT]:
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
        return self.differences.read(logits, self.batch.residual, slice(self.batch.n_reads))[:, 0]

    def _heads(self, layer: int) -> None:
        block, sources = self.decoder.blocks[layer], self.graph.head_sources(layer)
        heads = self._index(self.live[sources].nonzero()[:, 0])
        past = self.batch.context.past[layer] if self.batch.context.past else None
        if past is not None and len(heads) < self.graph.n_heads:
            groups = self.decoder.serving(block.k, heads)
            past = KeysValues(*(cached.index_select(0, groups) for cached in past))
        q, k, v = self._qkv(layer, heads)
        rows = self._rows(sources)
        z = self.batch.context.attend(block.attention.select(heads), q, k, v, past)[:, rows]
        z = z - self.ablated["z"][layer][heads, rows]
        outputs = self.batch.less_offsets(layer, block.write_each(z, heads), heads)
        if block.attention_post_norm is None:
            self._add(sources.start + heads, outputs.transpose(0, 1))
        else:
            carried = self._carried(sources.start + heads, outputs.transpose(0, 1))
            total, norm = self.ablated["attention_out"][layer], block.attention_post_norm
            self.differences.add_normed(sources.start + heads, carried, total, norm)

    def _qkv(self, layer: int, heads: Tensor) -> list[Tensor]:
        """Project q, k and v [heads, rows, d_head], each from its receiver's separate input."""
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
        if not len(reading):
            return outputs
        residual = self.ablated["attention_in"][layer]
        step = len(residual)
        if residual.is_cpu:
            step = max(16, _CPU_CHUNK_BYTES // (len(reading) * residual[0].nbytes))
        for start in range(0, len(residual), step):
            rows = slice(start, start + step)
            normed = block.read(self.differences.read(reading, residual, rows))
            inputs = normed.transpose(0, 1).split(fed.sum(1).tolist())
            for output, x, (places, projection) in zip(outputs, inputs, projections, strict=True):
                output[:, rows].index_copy_(0, places, projection.each(x))
        return outputs

    def _add(self, sources: Tensor, differences: Tensor) -> None:
        self.differences.add(sources, self._carried(sources, differences))

    def _carried(self, sources: Tensor, differences: Tensor) -> Tensor:
        """Restrict differences [rows, sources, d_model] to the kept neurons."""
        if self.neurons is None:
            return differences
        return centred(self.decoder, differences) * self.neurons[sources]

    def _rows(self, sources: int | slice) -> slice:
        return slice(
            self.batch.n_rows if self.plan.everywhere[sources].any() else self.batch.n_reads
        )

    def _index(self, indices: Tensor | list[int]) -> Tensor:
        return torch.as_tensor(indices, device=self.decoder.device)


# The rows of the copies that run at once. A GPU needs more to be kept busy.
_CPU_ROWS, _GPU_ROWS = 512, 4096

_CLEAN_SITES: tuple[Site, ...] = ("q", "k", "v", "attention_out")


class _Copies:
    """Several copies of one pair, as the rows of one batch."""

    def __init__(self, batch: PairBatch, n: int) -> None:
        self.n, self.context = n, batch.stacked(n)
        rows = torch.arange(batch.n_rows * n, device=batch.decoder.device)
        self.copy, self.row = rows % n, rows // n  # of each row, and its row in the pair


class SingleAblations:
    """Measures how far one pair's metric falls when one edge, node or neuron alone is ablated.

    Nothing before the ablation changes, and nothing after it is ablated. So each is an ordinary
    pass from that layer on, and many of them run as one batch of copies of the pair.
    """

    def __init__(
        self,
        setup: PatchSetup,
        runner: BatchRunner,
        graph: Graph,
        level: Level,
        pair: TokenPair,
        advance: Advance,
    ) -> None:
        self.runner, self.graph, self.level, self.advance = runner, graph, level, advance
        self.clean = CleanRun(setup, [pair], _CLEAN_SITES)
        self.batch, self.decoder = self.clean.batch, setup.decoder
        self.full = self.batch.metric(self.clean.residual)

    def edges_into(self, layer: int) -> Tensor:
        """Score the edges into one layer, [sources, receivers]. The last includes the logits."""
        graph, scores = self.graph, self.full.new_zeros(self.graph.shape)
        n_sources, first = graph.head_sources(layer).start, graph.head_receivers(layer).start
        for index, site in enumerate(self.decoder.blocks[layer].qkv):
            run = partial(self._into_heads, layer, site, n_sources)
            drops = self._drops(graph.n_heads * n_sources, run, share=1 / 3)
            receivers = slice(first + index * graph.n_heads, first + (index + 1) * graph.n_heads)
            scores[:n_sources, receivers] = drops.view(graph.n_heads, n_sources).T
        mlp = graph.mlp_receiver(layer)
        n_sources = int(graph.real[:, mlp].sum())
        scores[:n_sources, mlp] = self._drops(n_sources, partial(self._into_mlp, layer), share=0)
        if layer == graph.n_layers - 1:
            effects = self._effects[:, : self.batch.n_reads].transpose(0, 1)
            residuals = (self.clean.residual[:, None] + effects).flatten(0, 1)
            scores[:, LOGITS] = self.full - self.batch.metric(residuals)
        return scores

    def outputs_of(self, sublayer: int) -> Tensor:
        """Score one sublayer's nodes [sources] or neurons [sources, d_model]."""
        scores = self.full.new_zeros(self.graph.shape_at(self.level))
        drops = scores[self.graph.sublayers[sublayer]]
        changes = self._padded(sublayer)
        if self.level == "neuron":
            changes = centred(self.decoder, changes)
        drops.view(-1)[:] = self._drops(drops.numel(), partial(self._without, sublayer, changes), 1)
        return scores

    def outputs_at(self, sublayer: int, nodes: Tensor, parts: PromptParts) -> Tensor:
        """Score the flagged `nodes` of one sublayer at each part of the prompt: [nodes, parts]."""
        changes, row_parts = self._padded(sublayer), self.batch.row_parts(parts)
        scores = self.full.new_zeros(len(changes), len(parts.names))
        differs = changes.ne(0).any(-1).to(scores)  # [nodes, rows]
        tried = (scores.index_add(1, row_parts, differs) * nodes.to(scores)[:, None]).nonzero()

        def run(copies: _Copies, numbers: Tensor) -> Tensor:
            node, part = tried[numbers[copies.copy]].T
            lost = changes[node, copies.row] * (row_parts[copies.row] == part)[:, None]
            return self._run_less(sublayer, lost, copies)

        if len(tried):
            scores[*tried.T] = self._drops(len(tried), run, share=0)
        return scores

    def _drops(self, n: int, run: Callable[[_Copies, Tensor], Tensor], share: float) -> Tensor:
        """Measure the fall in the metric for n ablations, which `run` selects by number."""
        copies_of = lru_cache(1)(partial(_Copies, self.batch))

        def work(numbers: list[int]) -> Tensor:
            residuals = run(copies_of(len(numbers)), torch.tensor(numbers, device=self.full.device))
            drops = self.full - self.batch.metric(residuals)
            self.advance(share * len(numbers) / n)
            return drops

        def split(numbers: list[int]) -> list[list[int]]:
            size = -(-(_CPU_ROWS if self.full.is_cpu else _GPU_ROWS) // self.batch.n_rows)
            return [numbers[i : i + size] for i in range(0, n, size)]

        return torch.cat(self.runner.accumulate(range(n), work, split, copies_of.cache_clear))

    def _into_heads(
        self, layer: int, site: Site, n_sources: int, copies: _Copies, numbers: Tensor
    ) -> Tensor:
        decoder, block, clean = self.decoder, self.decoder.blocks[layer], self.clean.activations
        heads, sources = numbers // n_sources, numbers % n_sources
        inputs = block.read(clean["attention_in"][layer] + self._effects[sources])
        projection = block.qkv[site]
        changed = projection.select(decoder.serving(projection, heads)).each(inputs)
        qkv = {name: clean[name][layer][:, copies.row] for name in block.qkv}
        # Under grouped attention, the other heads of the group keep the clean keys and values.
        qkv[site] = qkv[site].repeat_interleave(decoder.n_heads // len(qkv[site]), dim=0)
        rows = torch.arange(len(copies.row), device=heads.device)
        qkv[site][heads[copies.copy], rows] = changed[copies.copy, copies.row]
        blocks = list(decoder.blocks)
        blocks[layer] = replace(block, fused_qkv=lambda _: list(qkv.values()))
        x = clean["attention_in"][layer][copies.row]
        return replace(decoder, blocks=blocks).resume(copies.context, x, layer, last_only=True)

    def _into_mlp(self, layer: int, copies: _Copies, sources: Tensor) -> Tensor:
        effects, place = self._effects[sources[copies.copy], copies.row], (layer, "mlp_in")

        def tap(layer: int, site: Site, x: Tensor) -> Tensor:
            return x + effects[: len(x)] if (layer, site) == place else x

        x = self.clean.activations["attention_in"][layer][copies.row]
        return self.decoder.resume(copies.context, x, layer, tap=tap, last_only=True)

    def _without(self, sublayer: int, changes: Tensor, copies: _Copies, numbers: Tensor) -> Tensor:
        numbers = numbers[copies.copy]
        if self.level == "node":
            lost = changes[numbers, copies.row]
        else:
            sources, neurons = numbers // self.graph.d_model, numbers % self.graph.d_model
            lost = changes[sources, copies.row]
            lost = lost * torch.zeros_like(lost).scatter_(1, neurons[:, None], 1)
        return self._run_less(sublayer, lost, copies)

    def _run_less(self, sublayer: int, lost: Tensor, copies: _Copies) -> Tensor:
        """Run on from a sublayer whose output has lost this much, [rows, d_model]."""
        layer, _ = output_site(sublayer)
        entering = self.clean.activations["attention_in"][layer][copies.row]
        x, tap = shifted(sublayer, -lost, entering, no_tap)
        return self.decoder.resume(copies.context, x, layer, tap=tap, last_only=True)

    @cached_property
    def _effects(self) -> Tensor:
        """What ablating each source adds to a receiver's input, [sources, rows, d_model]."""
        effects = []
        for sublayer in range(len(self.graph.sublayers)):
            changes, (layer, site) = self._padded(sublayer), output_site(sublayer)
            norm = self.decoder.blocks[layer].attention_post_norm
            if site == "attention_out" and norm is not None:
                total = self.clean.activations[site][layer]
                changes[:, : len(total)] = norm(total) - norm(total - changes[:, : len(total)])
            effects.append(-changes.to(self.decoder.dtype))
        return torch.cat(effects)

    def _padded(self, sublayer: int) -> Tensor:
        span, changes = self.graph.sublayers[sublayer], self.clean.changes
        shape = (span.stop - span.start, *self.batch.clean.shape)
        return changes.of(sublayer, self.batch.clean.new_empty(shape, dtype=changes.dtype))
