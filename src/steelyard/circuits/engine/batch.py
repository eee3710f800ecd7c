"""A batch of pairs: what replaces its ablated outputs, its two plain runs, and its size.

Attention is causal, so under patching every activation before a pair's first differing token is the
same in the clean run, the counterfactual run and any mix of the two. That prefix is run once, and
all other passes continue from its keys and values. The other ablations reach every token.

A "row" is one token that is run. The first rows are the "reads", the tokens after which an answer's
token is predicted. A "sublayer" is the input, a layer's heads or a layer's MLP.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.circuits.engine.metrics import LOGIT_DIFFERENCE, Readout, TaskMetric
from steelyard.circuits.graph import INPUT, Graph
from steelyard.models.attention import Context, KeysValues, Packing, on_grid
from steelyard.models.batching import BatchRunner, Split, batch_budget, n_workers
from steelyard.models.decoder import Block, Decoder, Model, Site, Tap
from steelyard.models.layers import MLP, Norm, wide
from steelyard.tasks.spans import PromptParts
from steelyard.tasks.tokens import TokenPair


@dataclass(frozen=True)
class Constants:
    """The outputs that the zero, mean and optimal ablations put in place of each source's.

    There is one entry for each position, or a single one for all positions.
    """

    input: Tensor  # [positions, d_model]
    z: Tensor  # [layers, heads, positions, d_head]
    mlps: Tensor  # [layers, positions, d_model]
    offsets: Tensor | None = None  # [layers, heads, d_model]: added to what `z` gives

    @classmethod
    def zero(cls, decoder: Decoder) -> Self:
        zeros = decoder.like.new_zeros(decoder.n_layers, 1, decoder.d_model)
        return cls(zeros[0], value_constants(decoder), zeros)

    @classmethod
    def of_vectors(cls, decoder: Decoder, graph: Graph, vectors: Tensor) -> Self:
        """Make constants from one output vector for each source, [sources, d_model]."""
        vectors = vectors.to(decoder.like)
        layers = vectors[1:].unflatten(0, (graph.n_layers, -1))
        return cls(vectors[INPUT, None], value_constants(decoder), layers[:, -1:], layers[:, :-1])

    @classmethod
    def of_means(cls, decoder: Decoder, means: Tensor) -> Self:
        """Make constants from means [positions, features], laid out as in `output_sums`."""
        d_model, d_heads = decoder.d_model, decoder.n_heads * decoder.d_head
        means = means.to(decoder.like)
        layers = means[:, d_model:].unflatten(1, (decoder.n_layers, -1)).transpose(0, 1)
        z = layers[..., :d_heads].unflatten(2, (decoder.n_heads, -1)).transpose(1, 2)
        return cls(means[:, :d_model], z, layers[..., d_heads:])

    def vectors(self, decoder: Decoder) -> Tensor:
        """Convert position-independent constants to output vectors [sources, d_model]."""
        parts = [self.input]
        varying = self.z - value_constants(decoder)
        for layer, block in enumerate(decoder.blocks):
            heads = block.write_each(varying[layer])[:, 0]
            parts += [heads if self.offsets is None else heads + self.offsets[layer]]
            parts += [self.mlps[layer]]
        return centred(decoder, torch.cat(parts).to(wide(decoder.dtype)))

    def at(self, positions: Tensor) -> Self:
        """Select the entry for each row, given the rows' positions."""
        rows = positions.clamp(max=len(self.input) - 1)
        return replace(self, input=self.input[rows], z=self.z[:, :, rows], mlps=self.mlps[:, rows])

    def tap(self, then: Tap) -> Tap:
        """Make a tap that replaces every head's and MLP's output. Call `at` first."""

        def ablate(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "z":
                x = self.z[layer, :, : x.shape[1]]
            elif site == "attention_out" and self.offsets is not None:
                x = x + self.offsets[layer].sum(0)
            elif site == "mlp_out":
                x = self.mlps[layer, : len(x)]
            return then(layer, site, x)

        return ablate


def value_constants(decoder: Decoder) -> Tensor:
    """Find the part of each head's values that no token changes, [layers, heads, 1, d_head].

    Attention weights sum to 1, so it passes through whole. MIB counts it with the output bias,
    which is never ablated. A head with a sink has no such part, since its weights sum to less.
    """
    origin = decoder.like.new_zeros(1, decoder.d_model)
    values = torch.stack(
        [b.v(b.read(origin)) * (b.attention.sinks is None) for b in decoder.blocks]
    )
    return values.repeat_interleave(decoder.n_heads // decoder.n_kv_heads, dim=1) * decoder.folded


def centred(decoder: Decoder, outputs: Tensor) -> Tensor:
    """Subtract the mean from outputs [..., d_model] if LayerNorm ignores it, as MIB does."""
    return decoder.final_norm.centre(outputs) if decoder.folded else outputs


@torch.no_grad()
def output_sums(decoder: Decoder, prompts: Sequence[Sequence[int]], n_positions: int) -> Tensor:
    """Sum the embedding and each layer's z and MLP output over prompts: [positions, features].

    With a single position, all tokens count towards it.
    """
    packing = Packing.of(prompts, decoder.device, [0] * len(prompts))
    positions, sums = packing.positions.clamp(max=n_positions - 1), []

    def add(layer: int, site: Site, x: Tensor) -> Tensor:
        if site in ("z", "mlp_out"):
            rows = (x.transpose(0, 1).flatten(1) if site == "z" else x).to(wide(x.dtype))
            sums.append(rows.new_zeros(n_positions, rows.shape[1]).index_add_(0, positions, rows))
        return x

    embedded = add(-1, "mlp_out", decoder.embed(packing.tokens))
    decoder.forward(decoder.context(packing), embedded, tap=add)
    return torch.cat(sums, dim=1)


_MOST_LOGITS = 2**23  # at once, when one pair has many runs

Activations = dict[Site, list[Tensor]]
"""Tensors by site and layer. After the last attention, only the reads have rows."""


class PatchSetup(NamedTuple):
    """The model, the ablation and the metric, which all batches of a run share."""

    decoder: Decoder
    constants: Constants | None = None
    """None for patching."""
    metric: TaskMetric = LOGIT_DIFFERENCE


@dataclass(frozen=True)
class PairBatch:
    """A batch of pairs after one baseline run, cut down to the tokens that a circuit can change."""

    setup: PatchSetup
    context: Context
    clean: Tensor  # [rows, d_model]: the token embeddings
    ablated: Tensor  # [rows, d_model]: what stands in for them
    readout: Readout
    activations: Activations
    """The kept activations of the baseline run."""
    residual: Tensor  # [reads, d_model]: where that run ended

    @classmethod
    @torch.no_grad()
    def run(
        cls,
        setup: PatchSetup,
        pairs: Sequence[TokenPair],
        sites: Collection[Site],
        *,
        clean: bool = False,
    ) -> Self:
        """Run the empty circuit, or with `clean` the clean prompts, and keep the given sites."""
        decoder, device = setup.decoder, setup.decoder.device
        readout = Readout(decoder, pairs)
        prompts = readout.sequences(clean=True), readout.sequences(clean=False)
        owners = [i for i, _ in readout.reads]
        starts = [0 if setup.constants else pairs[i].start for i in owners]
        # The clean and the counterfactual suffix have the same rows, with different tokens.
        suffix = Packing.of(prompts[0], device, starts, owners)
        whole = suffix if setup.constants else Packing.of(prompts[0 if clean else 1], device)
        rows, prefixes = suffix.rows_in(whole), whole.grid[:, : max(starts)]
        context = decoder.context(whole)
        activations: Activations = defaultdict(list)
        cache: Activations = defaultdict(list)

        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "k" and max(starts):
                cache[site].append(context.keys(x, decoder.blocks[layer].attention, prefixes))
            elif site == "v" and max(starts):
                cache[site].append(on_grid(x, prefixes))
            if site in sites:
                kept = x.index_select(-2, rows) if x.shape[-2] == whole.n_rows else x.clone()
                activations[site].append(kept)
            return x

        if setup.constants:
            constants = setup.constants.at(suffix.positions)
            ablated = constants.input
            residual = decoder.forward(context, ablated, tap=constants.tap(record), last_only=True)
        else:
            ablated = decoder.embed(Packing.of(prompts[1], device, starts, owners).tokens)
            residual = decoder.forward(context, tap=record, last_only=True)
        return cls(
            setup,
            decoder.context(suffix, list(map(KeysValues, cache["k"], cache["v"]))),
            decoder.embed(suffix.tokens),
            ablated,
            readout,
            activations,
            residual,
        )

    @property
    def decoder(self) -> Decoder:
        return self.setup.decoder

    @property
    def n_pairs(self) -> int:
        return len(self.readout.pairs)

    @property
    def n_reads(self) -> int:
        return self.context.packing.n_sequences

    @cached_property
    def row_pairs(self) -> Tensor:
        """The pair [rows] that each row belongs to."""
        packing = self.context.packing
        owners = packing.tokens.new_tensor([i for i, _ in self.readout.reads])
        return owners[packing.cells // packing.grid.shape[1]]

    def row_parts(self, parts: PromptParts) -> Tensor:
        """Find the part of its prompt [rows] that each row lies in."""
        labels, positions = parts.of_tokens, self.context.packing.positions
        pairs = (self.readout.pairs[i] for i in self.row_pairs.tolist())
        places = zip(pairs, positions.tolist(), strict=True)
        return positions.new_tensor([labels[p.row][min(at, len(p.clean))] for p, at in places])

    @property
    def n_rows(self) -> int:
        return self.context.packing.n_rows

    def stacked(self, n: int) -> Context:
        """Make the context for n runs in one pass, where run r of row i is row i * n + r."""
        return self.decoder.context(self.context.packing.repeated(n), self.context.past)

    @cached_property
    def clean_residual(self) -> Tensor:
        """The last residual of the full model, [reads, d_model]."""
        with torch.no_grad():
            return self.decoder.forward(self.context, self.clean, last_only=True)

    @cached_property
    def clean_log_probabilities(self) -> Tensor:
        """The full model's next-token distribution after each prompt, [pairs, 1, vocabulary]."""
        return self.readout.logits(self.clean_residual[: self.n_pairs, None]).log_softmax(-1)

    def metric(self, residual: Tensor) -> Tensor:
        """Compute the metric [pairs] of the last residuals, signed so that higher is better.

        The residuals of n `stacked` runs give [pairs * n], in the same layout.
        """
        metric, by_run = self.setup.metric, residual.unflatten(0, (self.n_reads, -1))
        n_runs = max(_MOST_LOGITS // (self.n_reads * len(self.decoder.unembedding.weight)), 1)
        values = [
            metric.measure(self.readout, some, lambda: self.clean_log_probabilities)
            for some in by_run.split(n_runs, dim=1)
        ]
        return metric.sign * torch.cat(values, dim=1).flatten()

    def less_offsets(self, layer: int, outputs: Tensor, heads: Tensor | slice) -> Tensor:
        """Subtract the optimal ablation's vectors from heads' changes [heads, rows, d_model]."""
        if self.setup.constants is None or self.setup.constants.offsets is None:
            return outputs
        return outputs.sub_(self.setup.constants.offsets[layer, heads, None])


OUTPUTS: tuple[Site, ...] = ("z", "mlp_out")
"""The sites that a batch must keep for `OutputChanges`."""


class OutputChanges:
    """Each source's clean output minus its ablated output.

    The batch holds one of the two runs, and `record` is the tap for the other.
    """

    def __init__(self, batch: PairBatch, *, batch_is_clean: bool = False) -> None:
        self.batch, self.dtype = batch, wide(batch.decoder.dtype)
        self._batch_is_clean = batch_is_clean
        self._changes: dict[tuple[Site, int], Tensor] = {}  # heads' changes are d_head wide

    def record(self, layer: int, site: Site, x: Tensor, n_runs: int = 1) -> Tensor:
        """Record an output of the other run. If a pass holds several runs, the first is used."""
        if site in OUTPUTS and (site, layer) not in self._changes:
            first = x.detach()[..., ::n_runs, :]
            change = self.batch.activations[site][layer].to(self.dtype).sub_(first)
            self._changes[site, layer] = change if self._batch_is_clean else change.neg_()
        return x

    def of(self, sublayer: int, out: Tensor | None = None) -> Tensor:
        """Give one sublayer's changes [sources, rows, d_model], before any post-norm.

        After the last attention there are only the reads' rows; `out` gets zeros below them.
        """
        layer, is_mlp = divmod(sublayer - 1, 2)
        if sublayer == 0:
            changes = (self.batch.clean.to(self.dtype) - self.batch.ablated)[None]
        elif is_mlp:
            changes = self._changes["mlp_out", layer][None]
        else:
            z, block = self._changes["z", layer], self.batch.decoder.blocks[layer]
            room = None if out is None else out[:, : z.shape[1]]
            changes = block.write_each(z, out=room)
            changes = self.batch.less_offsets(layer, changes, slice(None))
        if out is None:
            return changes
        if sublayer == 0 or is_mlp:
            out[:, : changes.shape[1]] = changes
        out[:, changes.shape[1] :] = 0
        return out


class CleanRun:
    """The clean run of a batch, from which other runs can branch off at any layer."""

    @torch.no_grad()
    def __init__(
        self, setup: PatchSetup, pairs: Sequence[TokenPair], sites: Collection[Site] = ()
    ) -> None:
        self.batch = PairBatch.run(setup, pairs, OUTPUTS)
        self.changes = OutputChanges(self.batch)
        self.activations: Activations = defaultdict(list)

        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "attention_in" or site in sites:
                self.activations[site].append(x)
            return self.changes.record(layer, site, x)

        batch = self.batch
        self.residual = setup.decoder.forward(
            batch.context, batch.clean, tap=record, last_only=True
        )


def output_site(sublayer: int) -> tuple[int, Site]:
    """Give the layer and the site at which a sublayer's output can be changed."""
    if sublayer == 0:
        return 0, "attention_in"
    layer, is_mlp = divmod(sublayer - 1, 2)
    return layer, "mlp_out" if is_mlp else "attention_out"


def shifted(sublayer: int, shift: Tensor, entering: Tensor, then: Tap) -> tuple[Tensor, Tap]:
    """Prepare to resume a run with `shift` added to one sublayer's output.

    `entering` is the clean residual at that layer. Returns the residual and the tap to resume with.
    """
    if sublayer == 0:
        return entering + shift.to(entering.dtype), then
    place = output_site(sublayer)

    def add(layer: int, site: Site, x: Tensor) -> Tensor:
        return then(layer, site, x + shift[: len(x)].to(x.dtype) if (layer, site) == place else x)

    return entering, add


def ablated_losses(
    decoder: Decoder, prompts: Sequence[Sequence[int]], sublayer: int, vectors: Tensor
) -> Tensor:
    """Compute next-token cross-entropies with `vectors` in place of a sublayer's outputs."""
    packing = Packing.of([p[:-1] for p in prompts], decoder.device, [0] * len(prompts))
    following = Packing.of([p[1:] for p in prompts], decoder.device, [0] * len(prompts)).tokens
    output = vectors.sum(0).to(decoder.dtype).expand(packing.n_rows, -1)
    place = output_site(sublayer)
    if place[1] == "attention_out":
        output = output + decoder.blocks[place[0]].write(value_constants(decoder)[place[0]])

    def tap(layer: int, site: Site, x: Tensor) -> Tensor:
        return output if sublayer and (layer, site) == place else x

    residual = decoder.forward(decoder.context(packing), None if sublayer else output, tap=tap)
    logits = decoder.logits(residual).to(wide(residual.dtype))
    return functional.cross_entropy(logits, following, reduction="none")


# With this many rows under way, a CPU's matrix products are near their full rate.
CPU_ROWS = 340
_FEW_ROWS, _MOST_AT_ONCE = 170, 8
# Roughly how many passes run a token that follows the prefix; a prefix token gets one.
_PASSES = 15


def runs_in_a_pass(decoder: Decoder) -> int:
    """Decide how many runs of a batch go through the model together, for their gradients.

    A CPU is faster with two. More gain little, and each keeps activations for the backward pass.
    """
    return 2 if decoder.device.type == "cpu" and sums_runs(decoder) else 1


def sums_runs(decoder: Decoder) -> bool:
    """Tell whether several runs' gradients can be summed before they are scored.

    A post-norm's Jacobian differs by run, and so does that of heads whose gradients do not factor.
    """
    return not decoder.has_post_norms and all(map(has_factored_gradients, decoder.blocks))


def has_factored_gradients(block: Block) -> bool:
    """Tell whether a block's q, k and v are a plain norm and then a linear map."""
    return block.has_linear_qkv and type(block.attention_norm) is Norm


def circuits_at_once(decoder: Decoder, n_rows: int) -> int:
    """Decide how many full-size circuits run together on a batch of so many rows.

    With few rows a CPU spends its time fetching the weights, so a small batch takes more.
    """
    return max(2, min(_FEW_ROWS // n_rows, _MOST_AT_ONCE)) if decoder.device.type == "cpu" else 1


@dataclass(frozen=True)
class Workload:
    """The cost of one pair in a kind of work, from which batch sizes are planned."""

    skips_prefix: bool = True
    gradient_passes: int = 0

    def rows(self, pair: TokenPair) -> int:
        # A branch has its read, and at most one row that leads to it.
        return len(pair.clean) - pair.start * self.skips_prefix + 2 * len(pair.branches)

    def cost(self, pair: TokenPair) -> int:
        return len(pair.clean) + (_PASSES - 1) * self.rows(pair)

    def split(self, runner: BatchRunner) -> Split[TokenPair]:
        """Give the function with which a runner divides pairs into batches for this work."""
        return partial(plan_batches, runner.model, load=self, batch_size=runner.batch_size)


def plan_batches(
    model: Model, pairs: Sequence[TokenPair], load: Workload, batch_size: int | None
) -> list[list[int]]:
    """Split pairs into batches that fit the free memory, as lists of indices."""
    # Like lengths pad least and like prompts share prefixes; the order of the rows plays no part.
    order = sorted(range(len(pairs)), key=lambda i: (len(pairs[i].clean), pairs[i]))
    if batch_size is not None:
        return [order[i : i + batch_size] for i in range(0, len(order), batch_size)]
    workers = n_workers(model.decoder.device)
    most_bytes = batch_budget(model) / workers
    most_rows = CPU_ROWS / workers if model.decoder.device.type == "cpu" else math.inf

    answer_bytes = Readout.bytes_per_pair(model.decoder, pairs)

    def fill(share: float) -> list[list[int]]:
        """Start a new batch when one is full, or when those so far have had their share."""
        batches: list[list[int]] = [[]]
        reads = rows = width = spent = 0
        for i in order:
            pair, n_rows, cost = pairs[i], load.rows(pairs[i]), load.cost(pairs[i])
            length = len(pair.clean) + max(map(len, pair.branches), default=0)
            n_reads, span = 1 + len(pair.branches), min(n_rows, length)
            reads, rows, width = reads + n_reads, rows + n_rows, max(width, span)
            need = _bytes(model, reads, length, rows, width, load.gradient_passes)
            need += (len(batches[-1]) + 1) * answer_bytes
            full = rows > most_rows or need > most_bytes
            if batches[-1] and (full or spent + cost / 2 > share * len(batches)):
                batches.append([])
                reads, rows, width = n_reads, n_rows, span
            batches[-1].append(i)
            spent += cost
        return batches

    # As few batches as will fit, evened out so that no worker is left with the last one alone.
    n_batches = math.ceil(len(fill(math.inf)) / workers) * workers
    return fill(sum(map(load.cost, pairs)) / n_batches)


def _bytes(
    model: Model, reads: int, length: int, rows: int, width: int, gradient_passes: int
) -> int:
    """Overestimate a batch's memory, for up to `length` tokens, `width` of them past the prefix."""
    decoder = model.decoder
    layers, heads, d_model = decoder.n_layers, decoder.n_heads, decoder.d_model
    d_heads, d_mlp = heads * decoder.d_head, decoder.d_mlp
    sources = 1 + layers * (heads + 2)

    cache = reads * length * layers * 2 * decoder.n_kv_heads * decoder.d_head
    one_layer = reads * length * (3 * d_mlp + 4 * d_heads + 4 * heads * length)
    cache += 4 * reads * len(decoder.unembedding.weight)  # for the metrics that need all logits
    per_row = (sources + 6 * heads) * d_model
    if gradient_passes:
        runs = min(gradient_passes, runs_in_a_pass(decoder))
        mlp = decoder.blocks[-1].mlp
        n_saved = 1 if isinstance(mlp, MLP) and mlp.gate is None else 3
        # What the backward pass needs is freed before the sources' changes are expanded.
        per_row = max(per_row, runs * layers * (n_saved * d_mlp + 3 * d_heads + 2 * d_model))
        per_row += layers * (4 * d_heads + (2 + gradient_passes) * d_model)
        cache += runs * reads * width * layers * (3 * d_heads + 2 * heads * length)
    else:
        circuits = circuits_at_once(decoder, rows)
        per_row += (circuits - 1) * sources * d_model + layers * (3 * d_model + 4 * d_heads)
        if decoder.has_post_norms:
            per_row += circuits * sources * layers * (3 * heads + 1)
    return (cache + one_layer + rows * per_row) * wide(decoder.dtype).itemsize
