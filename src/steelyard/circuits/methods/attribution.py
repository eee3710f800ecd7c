"""The methods that need no training: attribution, exact patching and information flow routes.

An attribution score is (clean - ablated output of a source) . (gradient of the metric), summed over
tokens. For an edge the gradient is at its receiver's input, and for a node or a neuron at the
source's output. EAP and its variants differ in the runs over which the gradient is averaged.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import (
    OUTPUTS,
    CleanRun,
    OutputChanges,
    PairBatch,
    Workload,
    centred,
    output_site,
    runs_in_a_pass,
    shifted,
    value_constants,
)
from steelyard.circuits.engine.gradients import (
    PartGradients,
    ReceiverGradients,
    SourceGradients,
    StackedRuns,
    refuse_kl,
)
from steelyard.circuits.engine.problem import Problem
from steelyard.circuits.engine.rules import Rules
from steelyard.circuits.engine.single import SingleAblations
from steelyard.circuits.graph import INPUT, LOGITS, Graph
from steelyard.core.progress import Advance
from steelyard.models.attention import Packing
from steelyard.models.decoder import Decoder, Site, Tap
from steelyard.models.layers import wide
from steelyard.tasks.tokens import TokenPair


def eap(problem: Problem, rules: Rules | None = None) -> Tensor:
    """Score at the problem's level by change times gradient on the clean run.

    `rules` replace parts of the backward pass that gives the gradient.
    """
    refuse_kl(problem.setup.metric)
    problem = replace(problem, setup=problem.setup_under(rules))
    return _mean(problem, partial(along_inputs, problem, [1.0]), 1)


def clean_corrupted(problem: Problem) -> Tensor:
    """Score by the mean of the gradients on the clean and the counterfactual run."""
    return _mean(problem, partial(along_inputs, problem, [0.0, 1.0]), 2)


def eap_ig_inputs(problem: Problem) -> Tensor:
    """Average the gradient as token embeddings move from counterfactual (0) to clean (1)."""
    # MIB's steps include the counterfactual end for edges, and the clean end for the rest.
    steps = range(problem.steps) if problem.level == "edge" else range(problem.steps, 0, -1)
    path = [k / problem.steps for k in steps]
    return _mean(problem, partial(along_inputs, problem, path), problem.steps)


def eap_ig_activations(problem: Problem) -> Tensor:
    """For each sublayer, average the gradient as its output moves from ablated to clean."""
    return _mean(problem, partial(along_activations, problem), problem.steps + 1)


def _mean(
    problem: Problem, work: Callable[[list[TokenPair], Advance], Tensor], passes: int
) -> Tensor:
    runner, load = problem.runner, problem.load(passes)

    def summed(pairs: list[TokenPair], advance: Advance) -> Tensor:
        return _moments(work(pairs, advance)) if problem.parts else work(pairs, advance)

    description = f"Scoring {problem.level}s"
    total = runner.sum(description, problem.pairs, summed, load.split(runner), load.cost)
    is_by_neuron = problem.level == "node" and not problem.parts
    return (total.sum(1) if is_by_neuron else total) / len(problem.pairs)


def _moments(scores: Tensor) -> Tensor:
    """Sum each pair's scores [pairs, ...] and their squares, [2, ...]."""
    scores = scores.cpu().double()
    return torch.stack([scores.sum(0), scores.square().sum(0)])


@torch.no_grad()
def along_inputs(
    problem: Problem, path: Sequence[float], pairs: Sequence[TokenPair], advance: Advance
) -> Tensor:
    """Sum scores over pairs, for embeddings at each point of `path`, which starts at 0 or 1."""
    # The first run on the path is one of the two plain runs, so the batch is set up on the other.
    batch = PairBatch.run(problem.setup, pairs, OUTPUTS, clean=path[0] == 0)
    changes = OutputChanges(batch, batch_is_clean=path[0] == 0)
    advance(1 / (len(path) + 1))

    def run(fractions: Sequence[float], tap: Tap) -> Tensor:
        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            return tap(layer, site, changes.record(layer, site, x, len(fractions)))

        embedded = _stack([batch.ablated.lerp(batch.clean, at) for at in fractions])
        context = batch.stacked(len(fractions))
        return batch.decoder.forward(context, embedded.requires_grad_(), tap=record, last_only=True)

    passes = [StackedRuns(len(part), partial(run, part)) for part in _in_passes(batch, path)]
    everything, share = range(len(problem.graph.sublayers)), 1 / (len(path) + 1)
    return _scores(problem, changes, everything, passes, advance, share) / len(path)


@torch.no_grad()
def along_activations(problem: Problem, pairs: Sequence[TokenPair], advance: Advance) -> Tensor:
    """Sum EAP-IG-activations scores over pairs. Each run starts at the layer that it changes."""
    clean, n_sublayers = CleanRun(problem.setup, pairs), len(problem.graph.sublayers)
    batch, steps = clean.batch, problem.steps

    def run(sublayer: int, fractions: Sequence[float], tap: Tap) -> Tensor:
        (layer, _), change = output_site(sublayer), clean.changes.of(sublayer).sum(0)
        entering = _stack([clean.activations["attention_in"][layer]] * len(fractions))
        shift = _stack([(at - 1) * change for at in fractions])
        x, tap = shifted(sublayer, shift.requires_grad_(), entering, tap)
        context = batch.stacked(len(fractions))
        return batch.decoder.resume(context, x, layer, tap=tap, last_only=True)

    # A run costs as much as the sublayers that are left.
    cost = n_sublayers + (steps - 1) * n_sublayers * (n_sublayers + 1) / 2
    # Every sublayer's last step is the clean run, so one serves them all.
    unchanged, everything = [StackedRuns(1, partial(run, 0, [1.0]))], range(n_sublayers)
    scores = _scores(problem, clean.changes, everything, unchanged, advance, n_sublayers / cost)
    parts = _in_passes(batch, [k / steps for k in range(1, steps)])
    for sublayer in range(n_sublayers if parts else 0):
        passes = [StackedRuns(len(part), partial(run, sublayer, part)) for part in parts]
        only, share = range(sublayer, sublayer + 1), (n_sublayers - sublayer) / cost
        scores += _scores(problem, clean.changes, only, passes, advance, share)
    return scores / steps


def _in_passes(batch: PairBatch, path: Sequence[float]) -> list[Sequence[float]]:
    """Divide a path into as few passes as may be, of like sizes."""
    n_passes = -(-len(path) // runs_in_a_pass(batch.decoder))
    n = -(-len(path) // n_passes) if path else 1
    return [path[i : i + n] for i in range(0, len(path), n)]


def _stack(runs: list[Tensor]) -> Tensor:
    return torch.stack(runs, dim=1).flatten(0, 1)


def _scores(
    problem: Problem,
    changes: OutputChanges,
    sublayers: range,
    passes: Sequence[StackedRuns],
    advance: Advance,
    share: float,
) -> Tensor:
    """Sum these sublayers' scores over the runs. Each run is `share` of the progress."""
    kind: Callable[[PairBatch, Graph], ReceiverGradients | SourceGradients]
    kind = ReceiverGradients if problem.level == "edge" else SourceGradients
    kind = partial(PartGradients, problem.parts) if problem.parts else kind
    gradients, earlier = kind(changes.batch, problem.graph), []
    for runs in passes:
        if gradients.is_full:
            earlier.append(gradients.scores(changes, sublayers))
            gradients = kind(changes.batch, problem.graph)
        gradients.add(runs)
        advance(runs.n * share)
    return sum(earlier, gradients.scores(changes, sublayers))


_Part = tuple[TokenPair, int]
"""A pair, and the layer whose incoming edges are tried or the sublayer whose outputs are."""


def exact(problem: Problem) -> Tensor:
    """Score each edge, node or neuron by ablating it alone."""
    graph, is_edges = problem.graph, problem.level == "edge"
    n_parts = graph.n_layers if is_edges else len(graph.sublayers)

    def cost(unit: _Part) -> float:
        pair, part = unit
        span = graph.head_sources(part) if is_edges else graph.sublayers[part]
        n_copies = span.start if is_edges else span.stop - span.start
        return problem.load().rows(pair) * n_copies * (n_parts - part)

    @torch.no_grad()
    def work(units: Sequence[_Part], advance: Advance) -> Tensor:
        ((pair, part),) = units
        ablations = SingleAblations(
            problem.setup, problem.runner, graph, problem.level, pair, advance
        )
        return ablations.edges_into(part) if is_edges else ablations.outputs_of(part)

    units = list(product(sorted(problem.pairs), range(n_parts)))
    description = f"Ablating each {problem.level}"
    return problem.runner.sum(description, units, work, _one_by_one, cost) / len(problem.pairs)


def exact_by_part(problem: Problem, nodes: Tensor) -> Tensor:
    """Ablate each flagged node [sources] at each of the problem's `parts` alone."""
    graph, parts = problem.graph, problem.parts
    assert parts is not None
    spans = {i: span for i, span in enumerate(graph.sublayers) if nodes[span].any()}

    @torch.no_grad()
    def work(pairs: Sequence[TokenPair], advance: Advance) -> Tensor:
        ablations = SingleAblations(problem.setup, problem.runner, graph, "node", pairs[0], advance)
        scores = ablations.full.new_zeros(graph.shape[0], len(parts.names))
        for sublayer, span in spans.items():
            scores[span] = ablations.outputs_at(sublayer, nodes[span], parts)
            advance(1 / len(spans))
        return _moments(scores[None])

    description, pairs = "Ablating each node at each part", sorted(problem.pairs)
    return problem.runner.sum(description, pairs, work, _one_by_one) / len(pairs)


def _one_by_one(items: Sequence[object]) -> list[list[int]]:
    return [[i] for i in range(len(items))]


def information_flow_routes(problem: Problem) -> Tensor:
    """Score each edge by its source's share of its receiver's input (Ferrando and Voita, 2024).

    A source matters to a receiver by how much nearer to zero, in L1, the receiver's input would be
    without it. Each input's shares sum to 1, and are averaged over tokens and then over prompts.
    """
    work = partial(_route_shares, problem.setup.decoder, problem.graph)
    runner, load = problem.runner, Workload(skips_prefix=False)
    total = runner.sum("Tracing routes", problem.pairs, work, load.split(runner), load.cost)
    return total / len(problem.pairs)


@torch.no_grad()
def _route_shares(
    decoder: Decoder, graph: Graph, pairs: Sequence[TokenPair], advance: Advance
) -> Tensor:
    """Sum the shares [sources, receivers] over the prompts."""
    packing, dtype = Packing.of([pair.clean for pair in pairs], decoder.device), wide(decoder.dtype)
    # Prompts share the rows of a common prefix, so a row counts once for each, over its length.
    lengths = packing.positions[: len(pairs), None] + 1
    is_real = torch.arange(packing.grid.shape[1], device=decoder.device) < lengths
    weights = torch.zeros_like(packing.tokens, dtype=dtype)
    weights.index_add_(0, packing.grid.flatten(), (is_real / lengths).flatten().to(dtype))

    outputs = weights.new_empty(packing.n_rows, graph.shape[0], graph.d_model)
    scores, constants = weights.new_zeros(graph.shape), value_constants(decoder)

    def write(sources: slice, x: Tensor) -> None:
        outputs[:, sources] = centred(decoder, x.to(dtype)).transpose(0, 1)

    def read(receivers: slice, x: Tensor) -> None:
        n_sources, x = int(graph.real[:, receivers.start].sum()), centred(decoder, x.to(dtype))
        without = torch.cdist(x[:, None], outputs[:, :n_sources], p=1)[:, 0]
        nearness = (x.abs().sum(-1, keepdim=True) - without).clamp(min=0)
        shares = nearness / nearness.sum(-1, keepdim=True).clamp(min=torch.finfo(dtype).tiny)
        scores[:n_sources, receivers] = (weights @ shares)[:, None]

    def tap(layer: int, site: Site, x: Tensor) -> Tensor:
        if site == "attention_in":
            read(graph.head_receivers(layer), x)
        elif site == "z":
            write(graph.head_sources(layer), decoder.blocks[layer].write_each(x - constants[layer]))
        elif site == "mlp_in":
            read(slice(graph.mlp_receiver(layer), graph.mlp_receiver(layer) + 1), x)
        elif site == "mlp_out":
            write(graph.sublayers[2 * layer + 2], x[None])
            advance(1 / graph.n_layers)
        return x

    embedded = decoder.embed(packing.tokens)
    write(graph.sublayers[INPUT], embedded[None])
    read(slice(LOGITS, None), decoder.forward(decoder.context(packing), embedded, tap=tap))
    return scores
