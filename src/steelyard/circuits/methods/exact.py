"""Exact patching: how far the metric falls when one edge, node or neuron alone is ablated.

Nothing before the ablation changes, and nothing after it is ablated. So each is an ordinary pass
from that layer on, and many of them run as one batch of copies of the same pair.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.circuits.engine.clean import CleanRun, entry, shifted
from steelyard.circuits.engine.constants import centred
from steelyard.circuits.graph import LOGITS
from steelyard.circuits.problem import Problem
from steelyard.core.progress import Advance
from steelyard.models.decoder import Site, no_tap
from steelyard.tasks.tokens import TokenPair

# The rows of the copies that run at once. A GPU needs more to be kept busy.
_CPU_ROWS, _GPU_ROWS = 512, 4096

_SITES: tuple[Site, ...] = ("q", "k", "v", "attention_out")

Unit = tuple[TokenPair, int]
"""A pair, and the layer whose incoming edges are tried or the sublayer whose outputs are."""


def exact(problem: Problem) -> Tensor:
    graph, is_edges = problem.graph, problem.level == "edge"
    n_parts = graph.n_layers if is_edges else len(graph.sublayers)

    def cost(unit: Unit) -> float:
        pair, part = unit
        span = graph.head_sources(part) if is_edges else graph.sublayers[part]
        n_copies = span.start if is_edges else span.stop - span.start
        return problem.load().rows(pair) * n_copies * (n_parts - part)

    @torch.no_grad()
    def work(units: Sequence[Unit], advance: Advance) -> Tensor:
        ((pair, part),) = units
        ablations = _Ablations(problem, pair, advance)
        return ablations.edges_into(part) if is_edges else ablations.outputs_of(part)

    units = list(product(sorted(problem.pairs), range(n_parts)))
    total = problem.runner.sum_each(units, work, cost, f"Ablating each {problem.level}")
    return total / len(problem.pairs)


class _Copies:
    """One pair several times over, as the rows of one batch."""

    def __init__(self, batch: Batch, n: int) -> None:
        self.n, self.context = n, batch.stacked(n)
        rows = torch.arange(batch.n_rows * n, device=batch.decoder.device)
        self.copy, self.row = rows % n, rows // n  # of each row, and its row in the pair


class _Ablations:
    def __init__(self, problem: Problem, pair: TokenPair, advance: Advance) -> None:
        self.graph, self.level, self.advance = problem.graph, problem.level, advance
        self.clean = CleanRun(problem.setup, [pair], _SITES)
        self.batch, self.decoder = self.clean.batch, problem.setup.decoder
        self.full = self.batch.metric(self.clean.residual)

    def edges_into(self, layer: int) -> Tensor:
        """[sources, receivers], filled for this layer's receivers; the logits go with the last."""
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
            residuals = self.clean.residual + self._effects[:, 0]
            scores[:, LOGITS] = self.full - self.batch.metric(residuals)
        return scores

    def outputs_of(self, sublayer: int) -> Tensor:
        """[sources] or [sources, d_model], filled for this sublayer."""
        scores = self.full.new_zeros(self.graph.shape_at(self.level))
        own = scores[self.graph.sublayers[sublayer]]
        changes = self._padded(sublayer)
        if self.level == "neuron":
            changes = centred(self.decoder, changes)
        own.view(-1)[:] = self._drops(own.numel(), partial(self._without, sublayer, changes), 1)
        return scores

    def _drops(self, n: int, run: Callable[[_Copies, Tensor], Tensor], share: float) -> Tensor:
        """The fall in the metric for each of n ablations, which `run` knows by their numbers."""
        drops = []
        for copies, numbers in self._chunks(n):
            drops.append(self.full - self.batch.metric(run(copies, numbers)))
            self.advance(share * copies.n / n)
        return torch.cat(drops)

    def _chunks(self, n: int) -> Iterator[tuple[_Copies, Tensor]]:
        rows = _CPU_ROWS if self.full.is_cpu else _GPU_ROWS
        copies = None
        for numbers in torch.arange(n, device=self.full.device).split(
            -(-rows // self.batch.n_rows)
        ):
            if copies is None or copies.n != len(numbers):
                copies = _Copies(self.batch, len(numbers))
            yield copies, numbers

    def _into_heads(
        self, layer: int, site: Site, n_sources: int, copies: _Copies, numbers: Tensor
    ) -> Tensor:
        decoder, block, clean = self.decoder, self.decoder.blocks[layer], self.clean.activations
        heads, sources = numbers // n_sources, numbers % n_sources
        inputs = block.attention_norm(clean["attention_in"][layer] + self._effects[sources])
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
        numbers, (layer, _) = numbers[copies.copy], entry(sublayer)
        if self.level == "node":
            lost = changes[numbers, copies.row]
        else:
            sources, neurons = numbers // self.graph.d_model, numbers % self.graph.d_model
            lost = changes[sources, copies.row]
            lost = lost * torch.zeros_like(lost).scatter_(1, neurons[:, None], 1)
        entering = self.clean.activations["attention_in"][layer][copies.row]
        x, tap = shifted(sublayer, -lost, entering, no_tap)
        return self.decoder.resume(copies.context, x, layer, tap=tap, last_only=True)

    @cached_property
    def _effects(self) -> Tensor:
        """[sources, rows, d_model]: what ablating each source does to the input of a receiver."""
        effects = []
        for sublayer in range(len(self.graph.sublayers)):
            changes, (layer, site) = self._padded(sublayer), entry(sublayer)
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
