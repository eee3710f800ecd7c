"""Ablates one edge, node or neuron at a time, for exact patching."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import (
    CleanRun,
    PairBatch,
    PatchSetup,
    centred,
    output_site,
    shifted,
)
from steelyard.circuits.graph import LOGITS, Graph
from steelyard.circuits.options import Level
from steelyard.core.progress import Advance
from steelyard.models.batching import BatchRunner
from steelyard.models.decoder import Site, no_tap
from steelyard.tasks.spans import PromptParts
from steelyard.tasks.tokens import TokenPair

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
