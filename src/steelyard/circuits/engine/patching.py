"""Runs circuits with every absent edge ablated.

A receiver reads its residual in the empty circuit plus, for each kept edge, how far that source's
output now is from its ablated output. So only kept edges cost anything. A node with no kept edge
in, or none out, is not run. A head's q, k or v with no kept edge in comes from the empty circuit's
run. A node that reaches no key and no value is run on the reads only.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.circuits.engine.batch import (
    PairBatch,
    PatchSetup,
    centred,
    circuits_at_once,
)
from steelyard.circuits.engine.plans import CircuitPlan, LayerPlan
from steelyard.circuits.graph import INPUT, Graph
from steelyard.core.progress import Advance
from steelyard.models.attention import KeysValues
from steelyard.models.decoder import Site
from steelyard.models.kernels import calls
from steelyard.models.layers import Norm, wide
from steelyard.models.memory import scratch
from steelyard.tasks.tokens import TokenPair

Nodes = Tensor | slice
"""Some sources or some receivers, by their indices."""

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

    def room(self, n_rows: int, n_sources: int) -> Tensor:
        """Give the place [rows, sources, d_model] from which `add` need not copy its argument."""
        return self._values[:n_rows, self._used : self._used + n_sources]

    def add(self, sources: Nodes, differences: Tensor) -> None:
        """Record differences [rows, sources, d_model], on all rows or on the reads only."""
        self._append(differences, self._kept[sources].T)

    def add_normed(self, sources: Tensor, differences: Tensor, total: Tensor, norm: Norm) -> None:
        """Record heads whose sum passes a norm; `total` is their ablated sum."""
        self._append(*through_post_norm(differences, total, self._kept[sources].T, norm))

    def read(
        self, receivers: Nodes, residual: Tensor, rows: slice, norm: Norm | None = None
    ) -> Tensor:
        """Compute the receivers' inputs [rows, receivers, d_model] from an ablated residual."""
        values, by_token = self._values[rows], len(self._weights) > 1
        weights = self._weights[rows if by_token else slice(1), receivers, : self._used]
        scaling = norm.scaling if norm else None
        if calls.takes(values, residual, *(scaling or ())[:2], bfloat16=True):
            # A receiver's rows lie together, as its projection wants them.
            out = values.new_empty(weights.shape[1], len(values), values.shape[2]).transpose(0, 1)
            sources, start = values[:, 1 : self._used], residual[rows, None].to(values.dtype)
            calls.mix(weights[..., 1:], sources, start, scaling, out)
            return out
        values[:, 0] = residual[rows]
        if (
            values.is_cpu
            and not by_token
            and weights.count_nonzero() < _SPARSE_BELOW * weights.numel()
        ):
            sums = _sparse_mix(weights[0], values)
        else:
            sums = torch.bmm(weights.expand(len(values), -1, -1), values[:, : self._used])
        return sums if norm is None else norm.overwriting(sums)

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
    full_size = n_slots(graph, graph.shape[0], post_norms=post_norms)
    size = circuits_at_once(batch.decoder, batch.n_rows) * full_size
    free = buffer = scratch((size, *like.shape), like.dtype, like.device)
    group: dict[int, _PatchedRun] = {}
    for index, plan in plans.items():
        slots = n_slots(graph, plan.n_sources, post_norms=post_norms)
        if slots > len(free):
            yield group
            group, free = {}, buffer
        taken, free = free[:slots].view(len(like), slots, -1), free[slots:]
        group[index] = _PatchedRun(batch, plan, taken)
    yield group


def _in_step(batch: PairBatch, runs: Sequence["_PatchedRun"]) -> list[Tensor]:
    """Run circuits layer by layer, sharing each MLP's products; give their last residuals."""
    for layer, block in enumerate(batch.decoder.blocks):
        for run in runs:
            run.attend(layer)
        live = [run for run in runs if run.layers[layer].runs_mlp]
        if inputs := [run.mlp_input(layer) for run in live]:
            outputs = block.feed_forward(torch.cat(inputs)).split([len(x) for x in inputs])
            for run, output in zip(live, outputs, strict=True):
                run.add_mlp(layer, output)
    return [run.residual() for run in runs]


class _PatchedRun:
    def __init__(self, batch: PairBatch, plan: CircuitPlan, buffer: Tensor) -> None:
        self.batch, self.graph, self.ablated = batch, plan.graph, batch.activations
        self.decoder = decoder = batch.decoder
        kept, self.neurons, self.layers = plan.on(decoder)
        self.differences = Differences(kept, buffer, post_norms=decoder.has_post_norms)
        if plan.kept[INPUT].any():
            self._add(_one(INPUT), (batch.clean - batch.ablated)[:, None])

    def attend(self, layer: int) -> None:
        block, step = self.decoder.blocks[layer], self.layers[layer]
        if not len(heads := step.heads):
            return
        past = self.batch.context.past[layer] if self.batch.context.past else None
        if past is not None and len(heads) < self.graph.n_heads:
            past = KeysValues(*(cached.index_select(0, step.serving[1]) for cached in past))
        q, k, v = self._qkv(layer, step)
        rows = self._rows(step.heads_everywhere)
        z = self.batch.context.attend(block.attention.select(heads), q, k, v, past)[:, rows]
        z = z - self.ablated["z"][layer][:, rows].index_select(0, heads)
        outputs = self.differences.room(z.shape[1], len(heads)).transpose(0, 1)
        for piece in step.written:
            places = piece.places if isinstance(piece.places, slice) else slice(None)
            block.write_each(z[places], piece.heads, outputs[places])
        outputs = self.batch.less_offsets(layer, outputs, heads).transpose(0, 1)
        sources = self.graph.head_sources(layer).start + heads
        if block.attention_post_norm is None:
            self._add(sources, outputs)
        else:
            total, norm = self.ablated["attention_out"][layer], block.attention_post_norm
            self.differences.add_normed(sources, self._carried(sources, outputs), total, norm)

    def mlp_input(self, layer: int) -> Tensor:
        receiver, rows = (
            self.graph.mlp_receiver(layer),
            self._rows(self.layers[layer].mlp_everywhere),
        )
        return self.differences.read(_one(receiver), self.ablated["mlp_in"][layer], rows)[:, 0]

    def add_mlp(self, layer: int, output: Tensor) -> None:
        room = self.differences.room(len(output), 1)
        torch.sub(output, self.ablated["mlp_out"][layer][: len(output)], out=room[:, 0])
        self._add(_one(self.graph.mlp_source(layer)), room)

    def residual(self) -> Tensor:
        logits = _one(self.graph.shape[1] - 1)
        return self.differences.read(logits, self.batch.residual, slice(self.batch.n_reads))[:, 0]

    def _qkv(self, layer: int, step: LayerPlan) -> list[Tensor]:
        """Project q, k and v [heads, rows, d_head], each from its receiver's separate input."""
        block = self.decoder.blocks[layer]
        outputs, products = [], []
        for (site, whole), serving, pieces in zip(
            block.qkv.items(), step.serving, step.projected, strict=True
        ):
            outputs.append(self.ablated[site][layer].index_select(0, serving))
            products += [(outputs[-1], piece, whole.select(piece.heads)) for piece in pieces]
        if not products:
            return outputs
        residual = self.ablated["attention_in"][layer]
        n_chunks = 1
        if residual.is_cpu:
            n_chunks = -(-len(step.reading) * residual.nbytes // _CPU_CHUNK_BYTES)
        size = max(16, -(-len(residual) // n_chunks))
        for start in range(0, len(residual), size):
            rows = slice(start, start + size)
            inputs = self.differences.read(step.reading, residual, rows, block.attention_norm)
            parts = inputs.transpose(0, 1).split([piece.size for _, piece, _ in products])
            for x, (output, piece, projection) in zip(parts, products, strict=True):
                output[piece.places, rows] = projection.each(x)
        return outputs

    def _add(self, sources: Nodes, differences: Tensor) -> None:
        self.differences.add(sources, self._carried(sources, differences))

    def _carried(self, sources: Nodes, differences: Tensor) -> Tensor:
        """Restrict differences [rows, sources, d_model] to the kept neurons."""
        if self.neurons is None:
            return differences
        return centred(self.decoder, differences) * self.neurons[sources]

    def _rows(self, everywhere: bool) -> slice:
        return slice(self.batch.n_rows if everywhere else self.batch.n_reads)


def _one(index: int) -> slice:
    return slice(index, index + 1)
