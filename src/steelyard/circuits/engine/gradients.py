"""Computes the metric's gradient at every receiver's input and at every source's output.

The residual stream is never split by receiver. Gradients are taken at each head's q, k and v,
summed over runs at that small width, and carried back through the projection and the norm only
once. With g the gradient at a q, k or v, W its projection times the norm's gain, n the normalised
residual, s the norm's divisor and d the width, the gradient at the receiver's input is

    W'g / s  -  n (Wn . g) / (s d)

centred if the norm centres. A norm with another backward rule has no such form, and neither has a
projection with a norm of its own. Those are differentiated once for each receiver.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import (
    OutputChanges,
    PairBatch,
    centred,
    has_factored_gradients,
    output_site,
    sums_runs,
)
from steelyard.circuits.engine.metrics import KL, TaskMetric
from steelyard.circuits.graph import LOGITS, Graph
from steelyard.core.errors import SteelyardError
from steelyard.models.decoder import Block, Site, Tap
from steelyard.models.layers import per_query_head, wide
from steelyard.models.memory import release_freed_memory, scratch
from steelyard.models.products import batched_product
from steelyard.tasks.spans import PromptParts


class StackedRuns(NamedTuple):
    """One forward pass that holds several runs of a batch, laid out by `PairBatch.stacked`."""

    n: int
    call: Callable[[Tap], Tensor]
    """Runs the pass and gives the last residual. It marks where gradients should begin."""


def refuse_kl(metric: TaskMetric) -> None:
    """Refuse to take the clean run's gradient of KL, which would be rounding noise."""
    if metric == KL:
        raise SteelyardError(
            "This method cannot use the metric kl. The gradient of KL is zero on the clean run."
        )


class ReceiverGradients:
    """Sums the gradient at every receiver's input over runs, and scores edges with it."""

    def __init__(self, batch: PairBatch, graph: Graph) -> None:
        self.batch, self.graph, decoder = batch, graph, batch.decoder
        self._heads: dict[int, HeadGradients | DirectHeadGradients] = {}
        shape = (decoder.n_layers + 1, batch.n_rows, decoder.d_model)
        # [each MLP and then the logits, rows, d_model]
        self._others = batch.clean.new_zeros(shape, dtype=wide(decoder.dtype))
        self._head_sums: dict[int, Tensor] = {}  # of the latest run
        self._n_runs = 0

    @property
    def is_full(self) -> bool:
        """Whether no more runs can be summed."""
        return self._n_runs > 0 and not sums_runs(self.batch.decoder)

    def add(self, runs: StackedRuns) -> None:
        decoder = self.batch.decoder
        watched: dict[int, list[Tensor]] = {}

        def watch(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "attention_out" and decoder.has_post_norms:
                self._head_sums[layer] = x.detach()
            if not x.requires_grad:
                return x
            if site == "attention_in":
                if layer not in self._heads:
                    block = decoder.blocks[layer]
                    kind = HeadGradients if has_factored_gradients(block) else DirectHeadGradients
                    self._heads[layer] = kind(block)
                self._heads[layer].begin(x.detach(), runs.n)
            elif site in ("q", "k", "v"):
                x = per_query_head(x, decoder.n_heads)
                x.register_hook(partial(self._heads[layer].add, site, x.detach()))
                watched.setdefault(layer, []).append(x)
            elif site == "mlp_in":
                x = x.view_as(x)  # so that its gradient leaves out the skip connection's
                x.register_hook(partial(self._add_other, layer, runs.n))
                watched.setdefault(layer, []).append(x)
            return x

        with torch.enable_grad():
            residual = runs.call(watch)
            residual.register_hook(partial(self._add_other, decoder.n_layers, runs.n))
            # The hooks collect each gradient as the pass goes by on its way to the first layer.
            earliest = next(iter(watched.values()), [residual])
            torch.autograd.grad(self.batch.metric(residual).sum(), earliest)
        self._n_runs += runs.n

    def of(self, sublayer: int) -> Tensor:
        """Give the gradients [receivers, rows, d_model] of a sublayer. The logits come last."""
        layer, is_mlp = divmod(sublayer - 1, 2)
        if is_mlp or layer == self.graph.n_layers:
            return self._others[layer, None]
        out = self._others.new_empty(3 * self.graph.n_heads, *self._others.shape[1:])
        return self._heads[layer].expand(out)

    def scores(self, changes: OutputChanges, sublayers: range) -> Tensor:
        """Multiply these sublayers' changes by each later gradient: [sources, receivers]."""
        graph, spans = self.graph, self.graph.sublayers
        if self._others.is_cpu and self._n_runs > 1:
            # Repeated runs fragment the heap, and the expanded changes would come on top of it.
            release_freed_memory()
        first, stop = spans[sublayers[0]].start, spans[sublayers[-1]].stop
        rest = self._others.shape[1:], self._others.dtype, self._others.device
        expanded = scratch((stop - first, *rest[0]), *rest[1:])
        for sublayer in sublayers:
            out = expanded[spans[sublayer].start - first : spans[sublayer].stop - first]
            changes.of(sublayer, out)
            if sublayer % 2 and (total := self._head_sums.get(sublayer // 2)) is not None:
                norm = self.batch.decoder.blocks[sublayer // 2].attention_post_norm
                assert norm is not None
                norm.push_forward(total, out[:, : len(total)])

        flat, scores = expanded.flatten(1), expanded.new_zeros(graph.shape)
        others = [*map(graph.mlp_receiver, range(graph.n_layers)), LOGITS]
        scores[first:stop, others] = flat @ self._others.flatten(1).T
        buffer = scratch((3 * graph.n_heads, *rest[0]), *rest[1:])
        for layer, heads in self._heads.items():
            n_earlier = min(stop, graph.head_sources(layer).start) - first
            if n_earlier > 0:
                products = flat[:n_earlier] @ heads.expand(buffer).flatten(1).T
                scores[first : first + n_earlier, graph.head_receivers(layer)] = products
        return scores.where(graph.real.to(scores.device), 0)

    def _add_other(self, index: int, n_runs: int, gradient: Tensor) -> None:
        for run in gradient.unflatten(0, (-1, n_runs)).unbind(1):
            self._others[index, : len(run)] += run


class HeadGradients:
    """The gradients at one layer's q, k and v inputs, in the factored form described above."""

    def __init__(self, block: Block) -> None:
        assert block.attention_norm is not None
        self.block, self._norm = block, block.attention_norm
        self._normalised: list[Tensor] = []  # each pass's n, [rows, runs, d_model]
        self._scaled: dict[Site, Tensor] = {}  # the sum of g / s, [heads, rows, d_head]
        self._along: dict[Site, list[Tensor]] = {}  # each pass's (Wn . g) / s, [heads, rows, runs]
        # What a projection gives for n = 0. Taken off its output, it leaves Wn.
        origin = self._norm(torch.zeros_like(self._norm.weight, dtype=block.q.weight.dtype)[None])
        self._offsets = {site: project(origin) for site, project in block.qkv.items()}

    def begin(self, residual: Tensor, n_runs: int) -> None:
        centred = self._norm.centre(residual.to(wide(residual.dtype)))
        self._inverse_scale = self._norm.inverse_scale(centred)
        self._normalised.append((centred * self._inverse_scale).unflatten(0, (-1, n_runs)))

    def add(self, site: Site, projected: Tensor, gradient: Tensor) -> None:
        scaled = gradient * self._inverse_scale
        offsets = per_query_head(self._offsets[site], len(projected))
        along = (projected.to(scaled.dtype) - offsets).mul_(scaled).sum(-1)
        shape = self._normalised[-1].shape[:2]
        self._along.setdefault(site, []).append(along.unflatten(1, shape))
        scaled = scaled if shape[1] == 1 else scaled.unflatten(1, shape).sum(2)
        self._scaled[site] = self._scaled[site].add_(scaled) if site in self._scaled else scaled

    def expand(self, out: Tensor) -> Tensor:
        """Write the gradients into `out` [3 * heads, rows, d_model]."""
        norm, d_model, shares = self._norm, out.shape[-1], []
        for (site, linear), part in zip(self.block.qkv.items(), out.chunk(3), strict=True):
            gain = norm.gain.to(linear.weight.device)
            weight = per_query_head(linear.weight.to(out.dtype) * gain, len(part))
            batched_product(self._scaled[site], weight, part)
            total = self._scaled[site] @ weight.sum(-1, keepdim=True).to(out.device) * norm.centred
            shares.append(torch.cat([*self._along[site], total], dim=2))
        # Centring takes off a multiple of the ones, as each run does of its n.
        directions = torch.cat([*self._normalised, out.new_ones(out.shape[1], 1, d_model)], dim=1)
        amounts = torch.cat(shares).transpose(0, 1)  # [rows, 3 * heads, runs + 1]
        by_row = out.transpose(0, 1)
        batched_product(amounts / -d_model, directions, by_row, start=by_row)
        return out


class DirectHeadGradients:
    """The gradients at one layer's q, k and v inputs in one run, where they do not factor."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._gradients: dict[Site, Tensor] = {}  # [heads, rows, d_head]

    def begin(self, residual: Tensor, n_runs: int) -> None:
        assert n_runs == 1
        assert not self._gradients
        self._residual = residual

    def add(self, site: Site, projected: Tensor, gradient: Tensor) -> None:
        self._gradients[site] = gradient

    def expand(self, out: Tensor) -> Tensor:
        """Write the gradients into `out` [3 * heads, rows, d_model]."""
        normed = self.block.read(self._residual)
        for (site, projection), part in zip(self.block.qkv.items(), out.chunk(3), strict=True):
            projection.pull_back(normed, self._gradients[site], part)
        if self.block.attention_norm is not None:
            self.block.attention_norm.pull_back(self._residual, out)
        return out


class SourceGradients:
    """Sums the gradient at every source's output over runs, and scores neurons with it."""

    is_full = False

    def __init__(self, batch: PairBatch, graph: Graph) -> None:
        self.batch, self.graph = batch, graph
        self._sublayers = {output_site(index): index for index in range(len(graph.sublayers))}
        self._sums: dict[int, Tensor] = {}  # by sublayer, [rows, d_model]

    def add(self, runs: StackedRuns) -> None:
        outputs: dict[int, Tensor] = {}

        def watch(layer: int, site: Site, x: Tensor) -> Tensor:
            if x.requires_grad and (layer, site) in self._sublayers:
                outputs[self._sublayers[layer, site]] = x
            return x

        with torch.enable_grad():
            metric = self.batch.metric(runs.call(watch)).sum()
            gradients = torch.autograd.grad(metric, list(outputs.values()))
        for sublayer, gradient in zip(outputs, gradients, strict=True):
            total = gradient.unflatten(0, (-1, runs.n)).sum(1, dtype=wide(gradient.dtype))
            self._sums[sublayer] = total + self._sums.get(sublayer, 0)

    def of(self, sublayer: int) -> Tensor:
        """Give the gradient [rows, d_model] that the sources of a sublayer share."""
        return self._sums[sublayer]

    def scores(self, changes: OutputChanges, sublayers: range) -> Tensor:
        """Multiply these sublayers' changes by their gradients: [sources, d_model]."""
        scores = self.batch.clean.new_zeros(self.graph.shape_at("neuron"), dtype=changes.dtype)
        for sublayer in sublayers:
            products = centred(self.batch.decoder, changes.of(sublayer)) * self._sums[sublayer]
            scores[self.graph.sublayers[sublayer]] = products.sum(1)
        return scores


class PartGradients(SourceGradients):
    """Sums the same gradients, and scores each node at each part of each prompt."""

    def __init__(self, parts: PromptParts, batch: PairBatch, graph: Graph) -> None:
        super().__init__(batch, graph)
        self._n_parts = len(parts.names)
        self._cells = batch.row_pairs * self._n_parts + batch.row_parts(parts)  # [rows]

    def scores(self, changes: OutputChanges, sublayers: range) -> Tensor:
        """Multiply these sublayers' changes by their gradients: [pairs, sources, parts]."""
        shape = (self.graph.shape[0], self.batch.n_pairs * self._n_parts)
        scores = self.batch.clean.new_zeros(shape, dtype=changes.dtype)
        for sublayer in sublayers:
            by_row = (centred(self.batch.decoder, changes.of(sublayer)) * self.of(sublayer)).sum(-1)
            scores[self.graph.sublayers[sublayer]].index_add_(
                1, self._cells[: by_row.shape[1]], by_row
            )
        return scores.unflatten(1, (-1, self._n_parts)).transpose(0, 1)
