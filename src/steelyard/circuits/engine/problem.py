"""The input of a discovery method, and the differentiable mask over edges that it offers.

Under a mask, a receiver reads its residual in the empty circuit plus, for each edge, the mask times
how far the source's output now is from its ablated output. Each pair can have a different mask.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import PairBatch, PatchSetup, Workload
from steelyard.circuits.engine.patching import through_post_norm
from steelyard.circuits.engine.rules import Rules
from steelyard.circuits.engine.trace import Trace
from steelyard.circuits.graph import Graph
from steelyard.circuits.options import Level
from steelyard.core.errors import SteelyardError, quote
from steelyard.models.batching import BatchRunner
from steelyard.models.decoder import Block, Model, Site
from steelyard.models.memory import is_out_of_memory, not_even_one
from steelyard.models.products import batched_product
from steelyard.tasks.spans import PromptParts
from steelyard.tasks.tokens import TokenPair


@dataclass
class _BatchSizes:
    """The largest batch that a method has been given, and the most that it may be given."""

    largest: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Problem:
    """What a method is given. It returns scores of the shape `graph.shape_at(level)`."""

    model: Model
    graph: Graph
    pairs: Sequence[TokenPair] = field(repr=False)
    level: Level
    steps: int
    objective: str | None
    seed: int
    setup: PatchSetup = field(repr=False)
    """The ablation and the metric."""
    runner: BatchRunner = field(repr=False)
    parts: PromptParts | None = field(default=None, repr=False)
    """If set, attribution scores each node at each part of the prompts. It then returns the means
    over the pairs of the scores and of their squares, [2, sources, parts]."""
    _sizes: _BatchSizes = field(default_factory=_BatchSizes, repr=False)

    def scored_by(self, method: Callable[["Problem"], Tensor]) -> Tensor:
        """Call a method. If its batches run out of memory, call it again with half of each.

        The loop over `batches` or `traces` is the method's own, so it cannot be resumed midway.
        """
        decoder, sizes = self.setup.decoder, self._sizes
        while True:
            try:
                return method(self)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if sizes.largest == 0:
                    raise SteelyardError(
                        f"The method ran out of memory on {decoder.device}, outside any batch that "
                        "can be halved, as those of `problem.batches()` and `problem.traces()` can."
                    ) from error
                if sizes.largest == 1:
                    raise not_even_one("pair", decoder.device, decoder.dtype) from None
            sizes.largest, sizes.most = 0, sizes.largest // 2

    def load(self, gradient_passes: int = 0) -> Workload:
        """Describe the cost of work that makes so many gradient passes, for batch planning."""
        return Workload(self.setup.constants is None, gradient_passes)

    def masked(self, pairs: Sequence[TokenPair]) -> "MaskedModel":
        """Make the metric on these pairs a differentiable function of a mask over the edges."""
        return MaskedModel(self.setup, self.graph, pairs)

    def batches(self) -> Iterator["MaskedModel"]:
        """Yield all the pairs as `masked` batches that fit the free memory."""
        load = self.load(gradient_passes=6 * self.graph.n_heads)  # each receiver keeps its input
        return map(self.masked, self._split(load))

    def traces(self, rules: Rules | None = None) -> Iterator[Trace]:
        """Yield the pairs' activations and gradients, in batches that fit the free memory."""
        # There is room to read everything at once, which is three tensors for each receiver.
        load = Workload(skips_prefix=False, gradient_passes=12 * self.graph.n_heads)
        return map(partial(Trace, self.setup_under(rules), self.graph), self._split(load))

    def setup_under(self, rules: Rules | None) -> PatchSetup:
        """Give the setup with these rules in its decoder's backward pass."""
        if rules is None:
            return self.setup
        if not isinstance(rules, Rules):
            raise SteelyardError(f"Expected a `circuits.Rules`, not {quote(rules)}.")
        return self.setup._replace(decoder=rules.applied_to(self.setup.decoder))

    def _split(self, load: Workload) -> Iterator[list[TokenPair]]:
        for batch in load.split(self.runner)([*self.pairs]):
            size = self._sizes.most or len(batch)
            for start in range(0, len(batch), size):
                pairs = [self.pairs[i] for i in batch[start : start + size]]
                self._sizes.largest = max(self._sizes.largest, len(pairs))
                yield pairs


_SITES: tuple[Site, ...] = ("attention_in", "z", "attention_out", "mlp_in", "mlp_out")


class MaskedModel:
    """The metric on some pairs as a function of a mask. The ablated run is made once."""

    def __init__(self, setup: PatchSetup, graph: Graph, pairs: Sequence[TokenPair]) -> None:
        sites = [s for s in _SITES if s != "attention_out" or setup.decoder.has_post_norms]
        self.batch, self.graph = PairBatch.run(setup, pairs, sites), graph

    @property
    def n_pairs(self) -> int:
        return self.batch.n_pairs

    @property
    def full(self) -> Tensor:
        """The metric [pairs] with every edge kept."""
        return self.batch.metric(self.batch.clean_residual)

    @property
    def empty(self) -> Tensor:
        """The metric [pairs] with every edge ablated."""
        return self.batch.metric(self.batch.residual)

    @property
    def n_bytes(self) -> int:
        past = [x for layer in self.batch.context.past or () for x in layer]
        return sum(x.nbytes for xs in (past, *self.batch.activations.values()) for x in xs)

    def __call__(self, mask: Tensor) -> Tensor:
        """Compute the metric [pairs] under a mask [(pairs,) sources, receivers]."""
        batch, graph, decoder = self.batch, self.graph, self.batch.decoder
        if mask.shape not in (graph.shape, (batch.n_pairs, *graph.shape)):
            raise SteelyardError(
                f"A mask has shape {list(graph.shape)}, or one such for each of the "
                f"{batch.n_pairs} pairs, not {list(mask.shape)}."
            )
        mask = (mask * graph.real.to(mask.device)).to(batch.clean)
        ablated = batch.activations
        stream = _Stream(graph, mask.expand(batch.n_pairs, -1, -1), batch)
        stream.add((batch.clean - batch.ablated)[:, None])
        for layer, block in enumerate(decoder.blocks):
            normed = block.read(stream.read(ablated["attention_in"][layer]))
            project = _ProjectEach.apply if block.has_linear_qkv else _each
            q, k, v = project(normed, block)
            past = batch.context.past[layer] if batch.context.past else None
            z = batch.context.attend(block.attention, q, k, v, past)
            n_rows = batch.n_reads if layer == graph.n_layers - 1 else batch.n_rows
            heads = block.write_each(z[:, :n_rows] - ablated["z"][layer])
            heads = batch.less_offsets(layer, heads, slice(None)).transpose(0, 1)
            if block.attention_post_norm is None:
                stream.add(heads)
            else:
                total, norm = ablated["attention_out"][layer], block.attention_post_norm
                stream.add(*through_post_norm(heads, total, stream.next_mask(heads), norm))
            mlp = block.feed_forward(stream.read(ablated["mlp_in"][layer])[:, 0])
            stream.add((mlp - ablated["mlp_out"][layer])[:, None])
        return batch.metric(stream.read(batch.residual)[:, 0])


def _each(normed: Tensor, block: Block) -> tuple[Tensor, ...]:
    """Project q, k and v [heads, rows, d_head] from their own inputs [rows, 3 * heads, d_model]."""
    inputs = normed.transpose(0, 1).chunk(3)
    return tuple(one.each(x) for one, x in zip(block.qkv.values(), inputs, strict=True))


class _ProjectEach(torch.autograd.Function):
    """`_each` for plain projections. Autograd would join its gradients and then transpose them."""

    @staticmethod
    def forward(ctx: Any, normed: Tensor, block: Block) -> tuple[Tensor, ...]:
        ctx.block, ctx.shape = block, normed.shape
        return _each(normed, block)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        out = gradients[0].new_empty(ctx.shape)
        parts = zip(ctx.block.qkv.values(), gradients, out.transpose(0, 1).chunk(3), strict=True)
        for projection, gradient, part in parts:
            projection.pull_back(part, gradient, part)  # a linear map ignores its input
        return out, None


class _Stream:
    """The sources' differences so far. Sources are added, and receivers read, in MIB's order."""

    def __init__(self, graph: Graph, mask: Tensor, batch: PairBatch) -> None:
        self._pair = batch.row_pairs
        self._mask = mask.mT  # [pairs, receivers, sources]
        self._groups = [3 * graph.n_heads, 1] * graph.n_layers + [1]
        self._reads = self._mask.split(self._groups, dim=1)
        # Under post-norms, weights depend on the row: each addition's, for each group of receivers.
        self._by_row: list[Sequence[Tensor]] | None = [] if batch.decoder.has_post_norms else None
        n_slots = graph.shape[0] + graph.n_layers * batch.decoder.has_post_norms
        self._buffers = _Buffers(batch.clean, n_slots)
        self._order = batch.clean.new_zeros(())
        self._n_sources = self._n_slots = self._n_reads = 0

    def next_mask(self, differences: Tensor) -> Tensor:
        """Give the mask [rows, receivers, sources] of the sources that are added next."""
        n_rows, n_new, _ = differences.shape
        return self._mask[..., self._n_sources : self._n_sources + n_new][self._pair[:n_rows]]

    def add(self, differences: Tensor, weights: Tensor | None = None) -> None:
        """Add differences [rows, sources, d_model]. `weights` adds a slot for a post-norm."""
        n_slots = differences.shape[1]
        if self._by_row is not None:
            by_row = self.next_mask(differences) if weights is None else weights.to(differences)
            self._by_row.append(by_row.split(self._groups, dim=1))
        self._order = _Write.apply(self._order, differences, self._buffers, self._n_slots)
        self._n_slots += n_slots
        self._n_sources += n_slots - (weights is not None)

    def read(self, residual: Tensor) -> Tensor:
        """Compute the inputs of the next group of receivers, [rows, receivers, d_model]."""
        n_rows, group = len(residual), self._n_reads
        if self._by_row is None:
            weights = self._reads[group][..., : self._n_slots].index_select(0, self._pair[:n_rows])
        else:
            weights = torch.cat([added[group][:n_rows] for added in self._by_row], dim=2)
        self._n_reads += 1
        return _Read.apply(self._order, weights, residual, self._buffers)


class _Buffers:
    """The differences and their gradients, [rows, slots, d_model], shared by all reads.

    Joining the differences anew for each read would cost as much as the reads do. Autograd cannot
    see into a buffer, so a scalar is passed from write to write and on to the reads. It makes a
    write's backward wait for all the reads that came after it.
    """

    def __init__(self, like: Tensor, n_slots: int) -> None:
        self.values = like.new_empty(len(like), n_slots, like.shape[1])

    @cached_property
    def gradients(self) -> Tensor:
        return torch.zeros_like(self.values)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, order: Tensor, values: Tensor, buffers: _Buffers, start: int) -> Tensor:
        ctx.buffers, ctx.n_rows = buffers, len(values)
        ctx.slots = slice(start, start + values.shape[1])
        buffers.values[: len(values), ctx.slots] = values
        return order.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, order: Tensor) -> tuple[Tensor, Tensor, None, None]:
        pending = ctx.buffers.gradients[: ctx.n_rows, ctx.slots]
        gradient = pending.clone()
        pending.zero_()  # for a second backward pass
        return order, gradient, None, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, order: Tensor, weights: Tensor, residual: Tensor, buffers: _Buffers
    ) -> Tensor:
        ctx.buffers = buffers
        ctx.save_for_backward(weights)
        values = buffers.values[: len(weights), : weights.shape[2]]
        return batched_product(weights, values, start=residual[:, None])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (weights,) = ctx.saved_tensors
        read = slice(len(weights)), slice(weights.shape[2])
        gradient, values = gradient.contiguous(), ctx.buffers.values[read]
        pending = ctx.buffers.gradients[read]
        batched_product(weights.mT, gradient, pending, start=pending)
        return gradient.new_zeros(()), batched_product(gradient, values.mT), None, None
