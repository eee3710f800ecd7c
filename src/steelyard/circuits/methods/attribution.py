"""Attribution patching: EAP, NAP, and their integrated gradients.

A score is (clean - ablated output of a source) . (gradient of the metric), summed over tokens. For
an edge the gradient is at its receiver's input, and for a node or a neuron at the source's output.
The methods differ in the runs over which the gradient is averaged.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.circuits.engine.changes import OUTPUTS, Changes
from steelyard.circuits.engine.clean import CleanRun, entry, shifted
from steelyard.circuits.engine.receivers import ReceiverGradients, Run
from steelyard.circuits.engine.sources import SourceGradients
from steelyard.circuits.problem import Problem
from steelyard.core.progress import Advance
from steelyard.models.decoder import Site, Tap
from steelyard.tasks.tokens import TokenPair


def eap(problem: Problem) -> Tensor:
    """The gradient on the clean run."""
    return _mean(problem, partial(along_inputs, problem, [1.0]), 1)


def clean_corrupted(problem: Problem) -> Tensor:
    """On the clean run and on the counterfactual one."""
    return _mean(problem, partial(along_inputs, problem, [0.0, 1.0]), 2)


def eap_ig_inputs(problem: Problem) -> Tensor:
    """On runs whose token embeddings lie between the counterfactual (0) and the clean ones (1)."""
    # MIB's steps include the counterfactual end for edges, and the clean end for the rest.
    steps = range(problem.steps) if problem.level == "edge" else range(problem.steps, 0, -1)
    path = [k / problem.steps for k in steps]
    return _mean(problem, partial(along_inputs, problem, path), problem.steps)


def eap_ig_activations(problem: Problem) -> Tensor:
    """For each sublayer, on runs in which its own output lies between ablated and clean."""
    return _mean(problem, partial(along_activations, problem), problem.steps + 1)


def _mean(
    problem: Problem, work: Callable[[list[TokenPair], Advance], Tensor], passes: int
) -> Tensor:
    description = f"Scoring {problem.level}s"
    total = problem.runner.sum(problem.pairs, work, problem.load(passes), description)
    return (total.sum(1) if problem.level == "node" else total) / len(problem.pairs)


@torch.no_grad()
def along_inputs(
    problem: Problem, path: Sequence[float], pairs: Sequence[TokenPair], advance: Advance
) -> Tensor:
    """Scores summed over the pairs. `path` starts at 0 or at 1."""
    # The first run on the path is one of the two plain runs, so the batch is set up on the other.
    batch = Batch.run(problem.setup, pairs, OUTPUTS, clean=path[0] == 0)
    changes = Changes(batch, batch_is_clean=path[0] == 0)
    advance(1 / (len(path) + 1))

    def run(fraction: float, tap: Tap) -> Tensor:
        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            return tap(layer, site, changes.record(layer, site, x))

        embedded = batch.ablated.lerp(batch.clean, fraction).requires_grad_()
        return batch.decoder.forward(batch.context, embedded, tap=record, last_only=True)

    runs, everything = [partial(run, at) for at in path], range(len(problem.graph.sublayers))
    step = partial(advance, 1 / (len(path) + 1))
    return _scores(problem, changes, everything, runs, step) / len(path)


@torch.no_grad()
def along_activations(problem: Problem, pairs: Sequence[TokenPair], advance: Advance) -> Tensor:
    """Scores summed over the pairs. Each run starts at the layer that it changes."""
    clean, n_sublayers = CleanRun(problem.setup, pairs), len(problem.graph.sublayers)
    batch, steps = clean.batch, problem.steps

    def run(sublayer: int, shift: Tensor, tap: Tap) -> Tensor:
        layer, _ = entry(sublayer)
        entering = clean.activations["attention_in"][layer]
        x, tap = shifted(sublayer, shift.requires_grad_(), entering, tap)
        return batch.decoder.resume(batch.context, x, layer, tap=tap, last_only=True)

    # A run costs as much as the sublayers that are left.
    cost = n_sublayers + (steps - 1) * n_sublayers * (n_sublayers + 1) / 2
    # Every sublayer's last step is the clean run, so one serves them all.
    unchanged = [partial(run, 0, torch.zeros_like(batch.clean))]
    step = partial(advance, n_sublayers / cost)
    scores = _scores(problem, clean.changes, range(n_sublayers), unchanged, step)
    for sublayer in range(n_sublayers if steps > 1 else 0):
        change = clean.changes.of(sublayer).sum(0)
        runs = [partial(run, sublayer, (k / steps - 1) * change) for k in range(1, steps)]
        step = partial(advance, (n_sublayers - sublayer) / cost)
        scores += _scores(problem, clean.changes, range(sublayer, sublayer + 1), runs, step)
    return scores / steps


def _scores(
    problem: Problem,
    changes: Changes,
    sublayers: range,
    runs: Sequence[Run],
    after_each: Callable[[], None],
) -> Tensor:
    """Of these sublayers' edges or neurons, summed over the runs."""
    kind = ReceiverGradients if problem.level == "edge" else SourceGradients
    gradients, earlier = kind(changes.batch, problem.graph), []
    for run in runs:
        if gradients.is_full:
            earlier.append(gradients.scores(changes, sublayers))
            gradients = kind(changes.batch, problem.graph)
        gradients.add_run(run)
        after_each()
    return sum(earlier, gradients.scores(changes, sublayers))
