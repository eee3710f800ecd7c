"""Ablates one edge, node or neuron at a time, for exact patching."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import CleanRun, PatchSetup, centred, output_site
from steelyard.circuits.engine.metrics import METRICS
from steelyard.circuits.engine.pooling import Tolerance, pooled_effects
from steelyard.circuits.graph import LOGITS, Graph
from steelyard.circuits.options import Level
from steelyard.core.progress import Advance
from steelyard.models.batching import BatchRunner
from steelyard.models.decoder import Site
from steelyard.models.layers import MLP, Linear, normed, wide
from steelyard.tasks.spans import PromptParts
from steelyard.tasks.tokens import TokenPair

# The rows of the copies that run at once. A GPU needs more to be kept busy.
_CPU_ROWS, _GPU_ROWS = 512, 4096
_ROUNDING_TRIALS = 16
# In last places: enough to round a pass anew, and with a square far below its rounding.
_NUDGE = 256
# A pool may miss by three standard deviations of rounding, here in medians of its size, but not by
# more than this share of what ablating everything does. Some models, such as Pythia, round badly.
_MEDIANS, _MOST_MISSED = 4.5, 1e-4

_CLEAN_SITES: tuple[Site, ...] = ("q", "k", "v", "attention_out", "mlp_in", "mlp_out", "residual")

Shifts = Callable[[Tensor], Tensor]
"""Gives what the ablations of these numbers add to a sublayer's output, [n, rows, d_model]."""


class SingleAblations:
    """Measures how far one pair's metric falls when one edge, node or neuron alone is ablated.

    Each shifts the output of one sublayer. Nothing before it changes, and nothing after it is
    ablated. So each is an ordinary pass from there on, and many run as one batch of copies of the
    pair.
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
        self._context = lru_cache(1)(self.batch.stacked)
        self._at_once = -(-(_CPU_ROWS if self.full.is_cpu else _GPU_ROWS) // self.batch.n_rows)
        # A pool could hide a jump, as of a router or a user's metric, and 16 bits could hide much.
        self._may_pool = (
            setup.metric in METRICS.values()
            and all(isinstance(block.mlp, MLP) for block in self.decoder.blocks)
            and self.decoder.dtype == wide(self.decoder.dtype)
        )

    def edges_into(self, layer: int) -> Tensor:
        """Score the edges into one layer, [sources, receivers]. The last includes the logits."""
        graph, scores = self.graph, self.full.new_zeros(self.graph.shape)
        n_sources, first = graph.head_sources(layer).start, graph.head_receivers(layer).start
        tangent = self._tangent(2 * layer + 1)
        for index, site in enumerate(self.decoder.blocks[layer].qkv):
            receivers = slice(first + index * graph.n_heads, first + (index + 1) * graph.n_heads)
            scores[:n_sources, receivers] = self._into_heads(layer, site, n_sources, *tangent)
        mlp = graph.mlp_receiver(layer)
        n_sources = int(graph.real[:, mlp].sum())
        shifts = partial(self._mlp_shifts, layer)
        scores[:n_sources, mlp] = self._drops(2 * layer + 2, n_sources, shifts)
        if layer == graph.n_layers - 1:
            effects = self._effects[:, : self.batch.n_reads].transpose(0, 1)
            residuals = (self.clean.residual[:, None] + effects).flatten(0, 1)
            scores[:, LOGITS] = self.full - self.batch.metric(residuals)
        return scores

    def outputs_of(self, sublayer: int) -> Tensor:
        """Score one sublayer's nodes [sources] or neurons [sources, d_model]."""
        scores = self.full.new_zeros(self.graph.shape_at(self.level))
        span, shifts = self.graph.sublayers[sublayer], -self._padded(sublayer)
        if self.level == "node":
            scores[span] = self._drops(sublayer, len(shifts), shifts.__getitem__, share=1)
        else:
            scores[span] = self._of_neurons(sublayer, centred(self.decoder, shifts))
        return scores

    def outputs_at(self, sublayer: int, nodes: Tensor, parts: PromptParts) -> Tensor:
        """Score the flagged `nodes` of one sublayer at each part of the prompt: [nodes, parts]."""
        changes, row_parts = self._padded(sublayer), self.batch.row_parts(parts)
        scores = self.full.new_zeros(len(changes), len(parts.names))
        differs = changes.ne(0).any(-1).to(scores)  # [nodes, rows]
        tried = (scores.index_add(1, row_parts, differs) * nodes.to(scores)[:, None]).nonzero()

        def shifts(numbers: Tensor) -> Tensor:
            node, part = tried[numbers].T
            return -changes[node] * (row_parts == part[:, None])[..., None]

        if len(tried):
            scores[*tried.T] = self._drops(sublayer, len(tried), shifts)
        return scores

    def _into_heads(
        self, layer: int, site: Site, n_sources: int, gradient: Tensor, tolerance: Tolerance | None
    ) -> Tensor:
        """Score the edges into one of q, k and v, [sources, heads]."""
        block, n_heads = self.decoder.blocks[layer], self.graph.n_heads
        block = replace(block, out=Linear(block.out.weight))  # a shift has no bias
        changes = gradient.new_empty(n_sources, n_heads, len(gradient), self.decoder.d_head)

        def measure(sources: Tensor) -> Tensor:
            z = self._z_changes(layer, site, sources)[:, : len(gradient)]
            changes[sources] = z.permute(2, 0, 1, 3)
            sums = []
            for head in range(n_heads):
                shifts = block.write_each(z[head].flatten(0, 1)[None], slice(head, head + 1))
                shifts = shifts.view(*z.shape[1:3], -1)  # [rows, sources, d_model]
                products = torch.einsum("rsd,rd->s", shifts, gradient)
                sums.append(torch.stack([shifts.square().sum((0, 2)), products], dim=1))
            return torch.stack(sums, dim=1)

        def shifts(edges: Tensor, places: Tensor, n_pools: int) -> Tensor:
            z = changes.new_zeros(n_pools * n_heads, *changes.shape[2:])
            z.index_add_(0, places * n_heads + edges % n_heads, changes.flatten(0, 1)[edges])
            z = z.unflatten(0, (n_pools, n_heads)).transpose(0, 1).flatten(1, 2)
            return block.write(z.to(self.decoder.dtype)).unflatten(0, (n_pools, -1))

        sizes, linear = self._in_batches(n_sources, measure).flatten(0, 1).T
        drops = self._pooled(2 * layer + 1, sizes, linear, tolerance, shifts, share=1 / 3)
        return drops.view(n_sources, n_heads)

    def _z_changes(self, layer: int, site: Site, sources: Tensor) -> Tensor:
        """Find how each head's z moves without each source: [heads, rows, sources, d_head]."""
        block, clean, n = self.decoder.blocks[layer], self.clean.activations, len(sources)
        past = self.batch.context.past[layer] if self.batch.context.past else None
        qkv = {name: clean[name][layer] for name in block.qkv}
        before = self.batch.context.attend(block.attention, qkv["q"], qkv["k"], qkv["v"], past)
        qkv = {name: x.repeat_interleave(n, dim=1) for name, x in qkv.items()}
        inputs = clean["attention_in"][layer][:, None] + self._effects[sources].transpose(0, 1)
        qkv[site] = block.qkv[site](block.read(inputs.flatten(0, 1)))
        after = self._context(n).attend(block.attention, qkv["q"], qkv["k"], qkv["v"], past)
        return after.unflatten(1, (-1, n)).to(self.clean.changes.dtype) - before[:, :, None]

    def _mlp_shifts(self, layer: int, sources: Tensor) -> Tensor:
        entering, output = (self.clean.activations[site][layer] for site in ("mlp_in", "mlp_out"))
        inputs = entering + self._effects[sources, : len(entering)]
        outputs = self.decoder.blocks[layer].feed_forward(inputs.flatten(0, 1))
        return outputs.view_as(inputs) - output

    def _of_neurons(self, sublayer: int, whole: Tensor) -> Tensor:
        """Score each neuron [sources, d_model] of some sources' shifts [sources, rows, d_model]."""
        gradient, tolerance = self._tangent(sublayer)
        whole, d_model = whole[:, : len(gradient)], self.graph.d_model
        columns = whole.mT.flatten(0, 1)  # [neurons, rows]

        def shifts(neurons: Tensor, places: Tensor, n_pools: int) -> Tensor:
            sums = columns.new_zeros(n_pools * d_model, len(gradient))
            sums.index_add_(0, places * d_model + neurons % d_model, columns[neurons])
            return sums.unflatten(0, (n_pools, d_model)).mT

        sizes, linear = columns.square().sum(1), (whole * gradient).sum(1).flatten()
        return self._pooled(sublayer, sizes, linear, tolerance, shifts, share=1).view(-1, d_model)

    def _pooled(
        self,
        sublayer: int,
        sizes: Tensor,
        rises: Tensor,
        tolerance: Tolerance | None,
        shifts: Callable[[Tensor, Tensor, int], Tensor],
        share: float,
    ) -> Tensor:
        """Measure drops in pools. `shifts` adds up some ablations, given the pool of each."""
        if tolerance is None:
            return self._drops(
                sublayer, len(sizes), lambda some: shifts(some, some - some[0], len(some)), share
            )

        def run(pools: Tensor) -> Tensor:
            pools = pools.to(sizes.device)

            def shifts_of(numbers: Tensor) -> Tensor:
                places, columns = (pools[numbers] >= 0).nonzero().T
                return shifts(pools[numbers[places], columns], places, len(numbers))

            return self._drops(sublayer, len(pools), shifts_of).cpu().to(linear.dtype)

        def advance(done: float) -> None:
            self.advance(share * done)

        linear, at_once = -rises.cpu(), 1 if self.full.is_cpu else self._at_once
        drops = pooled_effects(sizes.cpu(), linear, tolerance, run, at_once, advance)
        return drops.to(self.full)

    def _tangent(self, sublayer: int) -> tuple[Tensor, Tolerance | None]:
        """Find the metric's gradient [rows, d_model] at a sublayer's output, and pools' tolerance.

        That follows what the gradient leaves unexplained when only the residual's last bits move.
        Where each ablation must run alone, the gradient is zero and there is no tolerance.
        """
        layer, site = output_site(sublayer)
        residual = self.clean.activations["residual" if sublayer else site][layer]
        shift = torch.zeros_like(residual, dtype=self.clean.changes.dtype)
        if not self._may_pool:
            return shift, None
        with torch.enable_grad():
            metric = self.batch.metric(self._run_on(sublayer, shift.requires_grad_()[None]))
            (gradient,) = torch.autograd.grad(metric.sum(), shift)
        shape, generator = (_ROUNDING_TRIALS, *shift.shape), torch.Generator().manual_seed(0)
        signs = torch.randint(2, shape, generator=generator, device="cpu").to(gradient) * 2 - 1
        nudges = signs * residual * (_NUDGE * torch.finfo(residual.dtype).eps)
        drops = self._drops(sublayer, len(nudges), nudges.__getitem__)
        missed = drops + (nudges * gradient).sum((1, 2))
        # The clean pass's rounding offsets every drop, except those too slight to round anew.
        offset = float(missed.mean())
        spread = _MEDIANS * float((missed - offset).abs().median())
        most = _MOST_MISSED * float((self.full - self.batch.metric(self.batch.residual)).abs())
        return gradient, (max(min(offset, 0) - spread, -most), min(max(offset, 0) + spread, most))

    def _drops(self, sublayer: int, n: int, shifts: Shifts, share: float = 0) -> Tensor:
        """Measure the fall in the metric for n shifts of a sublayer's output."""

        def work(numbers: Tensor) -> Tensor:
            drops = self.full - self.batch.metric(self._run_on(sublayer, shifts(numbers)))
            self.advance(share * len(numbers) / n)
            return drops

        return self._in_batches(n, work)

    def _in_batches(self, n: int, work: Callable[[Tensor], Tensor]) -> Tensor:
        """Join the results of work on the numbers below n, each of which is a copy of the pair."""
        results = self.runner.accumulate(
            range(n),
            lambda numbers: work(torch.tensor(numbers, device=self.full.device)),
            lambda numbers: [numbers[i : i + self._at_once] for i in range(0, n, self._at_once)],
            self._context.cache_clear,
        )
        return torch.cat(results)

    def _run_on(self, sublayer: int, shifts: Tensor) -> Tensor:
        """Finish the pass after each shift [n, rows, d_model] of a sublayer's output."""
        (layer, site), clean = output_site(sublayer), self.clean.activations
        block = self.decoder.blocks[layer]
        # [rows, 1, d_model]. After the last attention, only the reads have rows.
        x = clean["residual" if sublayer else site][layer][:, None]
        shift = shifts.transpose(0, 1)[: len(x)].to(x.dtype)
        if site != "attention_out":
            x = x + shift
        else:
            heads = normed(block.attention_post_norm, clean[site][layer][:, None] + shift)
            x = clean["attention_in"][layer][: len(x), None] + heads
            if self.decoder.parallel:
                x = x + clean["mlp_out"][layer][:, None]
            else:
                x = x + block.feed_forward(x.flatten(0, 1)).view(x.shape)
        following = layer + 1 if sublayer else 0
        context = self._context(len(shifts))
        return self.decoder.resume(context, x.flatten(0, 1), following, last_only=True)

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
