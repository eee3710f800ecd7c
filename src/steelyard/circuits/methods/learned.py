"""The two methods that learn a mask over the edges, and their resumable training loop."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steelyard.circuits.engine.problem import MaskedModel, Problem
from steelyard.circuits.graph import Graph
from steelyard.circuits.methods.attribution import eap_ig_activations, eap_ig_inputs
from steelyard.core.errors import SteelyardError
from steelyard.core.progress import track
from steelyard.core.units import Checkpoint
from steelyard.models.batching import batch_budget
from steelyard.tasks.tokens import TokenPair

R = TypeVar("R")


class ResumableOptimiser:
    """Steps a torch optimiser of one tensor, with the same result after a stop and a resume."""

    def __init__(self, inner: torch.optim.Optimizer, seed: int, checkpoint: Checkpoint) -> None:
        ((self._parameter,),) = (group["params"] for group in inner.param_groups)
        self._inner, self._seed = inner, seed
        found, self._update = checkpoint.stage()
        parts: dict[str, dict[str, Tensor]] = {"run": {}, "inner": {}, "notes": {}}
        for key, array in found.items():
            part, _, name = key.partition(".")
            parts[part][name] = torch.tensor(array)
        self.done = int(parts["run"].get("done", 0))
        self.notes = parts["notes"]
        """Further tensors that the caller needs in order to resume."""
        if found:
            self._parameter.detach().copy_(parts["run"]["parameter"])
            inner.load_state_dict(inner.state_dict() | {"state": {0: parts["inner"]}})

    @contextmanager
    def step(self) -> Iterator[torch.Generator]:
        """Take one step. The block gets the step's random generator, and fills the gradient."""
        self._inner.zero_grad()
        (entropy,) = np.random.SeedSequence([self._seed, self.done]).generate_state(1)
        with torch.enable_grad():
            yield torch.Generator().manual_seed(int(entropy))
        if not self._parameter.grad.isfinite().all():
            raise SteelyardError(
                "The model gave gradients that are not finite. Try --dtype float32."
            )
        self._inner.step()
        self.done += 1

    def keep(self) -> None:
        """Hand the current state to the checkpoint."""
        parts = {
            "run": {"done": torch.tensor(self.done), "parameter": self._parameter},
            "inner": self._inner.state[self._parameter],
            "notes": self.notes,
        }
        self._update(
            {
                f"{part}.{name}": tensor.detach().to("cpu", copy=True).numpy()
                for part, tensors in parts.items()
                for name, tensor in tensors.items()
            }
        )


class Minibatches:
    """Splits the pairs into fixed random groups, and visits them in a new order each epoch.

    A group's ablated run costs as much as a step does, so it is kept while memory allows. A group
    that runs out of memory is run in parts.
    """

    def __init__(self, problem: Problem, size: int, adam: torch.optim.Optimizer) -> None:
        pairs = sorted(problem.pairs)  # so that the order of the rows plays no part
        order = np.random.default_rng(problem.seed).permutation(len(pairs))
        groups = np.array_split(order, math.ceil(len(pairs) / size))
        self._problem, self._groups = problem, [[pairs[i] for i in group] for group in groups]
        self._adam, self.pairs = adam, self._groups[0]
        self._kept: dict[tuple[int, ...], MaskedModel] = {}
        self._room = batch_budget(problem.model)

    def turn_to(self, step: int) -> None:
        """Make `pairs` the group of this step."""
        epoch, place = divmod(step, len(self._groups))
        order = np.random.default_rng([self._problem.seed, epoch]).permutation(len(self._groups))
        self.pairs = self._groups[order[place]]

    def map(self, work: Callable[[MaskedModel, list[int]], R]) -> list[R]:
        """Call `work` on each part of the group, with the places of its pairs in the group.

        If memory runs out, the gradient is discarded and the group starts again in smaller parts.
        """

        def reset() -> None:
            self._adam.zero_grad()
            self._room = sum(masked.n_bytes for masked in self._kept.values()) // 2
            self._kept.clear()

        def run(places: list[int]) -> R:
            return work(self._masked([self.pairs[i] for i in places]), places)

        return self._problem.runner.accumulate(range(len(self.pairs)), run, as_one, reset)

    def _masked(self, pairs: list[TokenPair]) -> MaskedModel:
        key = tuple(pair.row for pair in pairs)
        if key not in self._kept:
            if self._room < 0:  # the latest was kept only in case its step needed it again
                self._room += self._kept.popitem()[1].n_bytes
            self._kept[key] = self._problem.masked(pairs)
            self._room -= self._kept[key].n_bytes
        return self._kept[key]


def as_one(items: Sequence[object]) -> list[range]:
    """Put all the items in one batch."""
    return [range(len(items))]


def train(
    problem: Problem,
    adam: torch.optim.Optimizer,
    batch_size: int,
    backward: Callable[[int, Minibatches, torch.Generator], None],
) -> None:
    """Run the problem's training steps. `backward` fills the gradient of each step."""
    runner = problem.runner
    group = Minibatches(problem, runner.batch_size or batch_size, adam)
    optimiser = ResumableOptimiser(adam, problem.seed, runner.checkpoint)
    with track("Learning a mask", problem.steps - optimiser.done, show=runner.progress) as advance:
        for step in range(optimiser.done, problem.steps):
            group.turn_to(step)
            with optimiser.step() as generator:
                backward(step, group, generator)
            optimiser.keep()
            advance(1)


MASK_STEPS = 400

_MASK_PAIRS, _STARTING_PAIRS = 8, 100
# Shares of the edges. Budgets are log-uniform between these two, and uniform above.
_SMALLEST, _MIDDLE = 0.0007, 0.05
# An error below this share of the ablation's whole effect is squared, and a larger one is not.
_TOLERANCE = 0.035


@dataclass(frozen=True)
class MaskRecipe:
    """The hyperparameters of `mask` for one objective."""

    trust: float
    """Scores start at this many times minus the log of an edge's rank."""
    rate: float
    width: float
    """The width of the sigmoid at the cut."""
    binary: bool
    """Whether the model sees only zeros and ones, and the sigmoid gives just the gradient."""
    dropout: float
    """The share of the kept edges that each run loses, against overfitting."""
    small: float
    """The share of the budgets that lie below the middle."""
    largest: float


RECIPES = {
    # The edges that overshoot most are not those that attribution finds, so scores must move far.
    "cpr": MaskRecipe(
        0.1, rate=0.25, width=0.5, binary=False, dropout=0.04, small=0.25, largest=1.0
    ),
    # Attribution is nearly right already, and a soft mask would err by more than is left to gain.
    "cmd": MaskRecipe(1.0, rate=0.03, width=0.4, binary=True, dropout=0.0, small=0.5, largest=0.6),
}


def mask(problem: Problem) -> Tensor:
    """Learn one ranking of the edges whose cut does well at every size.

    Each pair of a step draws a budget, keeps about that many of the best edges, and sends the
    gradient of the objective back to the edges near the cut. One set of scores under random budgets
    is MAttr's idea. Here training starts from integrated gradients, and small budgets are trained
    too.
    """
    real = problem.graph.real.to(problem.setup.decoder.device)
    recipe, is_cmd = RECIPES[problem.objective or "cpr"], problem.objective == "cmd"
    start = _attribution(problem)[problem.graph.real]  # in float64, so ranked on the CPU
    ranks = (start.abs() if is_cmd else start).argsort(descending=True, stable=True).argsort() + 1
    scores = (-recipe.trust * ranks.log()).to(real.device).requires_grad_()
    adam = torch.optim.Adam([scores], betas=(0.9, 0.99))

    def backward(step: int, group: Minibatches, generator: torch.Generator) -> None:
        adam.param_groups[0]["lr"] = recipe.rate * min(1, 2 * (1 - step / problem.steps))
        n_pairs, n_edges = len(group.pairs), len(scores)
        budgets = (draw_shares(recipe, n_pairs, generator) * n_edges).clamp(1, n_edges - 1)
        lost = torch.rand(n_pairs, n_edges, generator=generator) < recipe.dropout
        tolerance = _TOLERANCE * sum(group.map(_effect)) / n_pairs if is_cmd else 0

        def add_gradient(masked: MaskedModel, places: list[int]) -> None:
            kept = keep_best(scores, budgets[places].to(real.device), recipe)
            kept = kept - kept.detach() * lost[places].to(real.device)
            metric = masked(kept.new_zeros(len(kept), *real.shape).masked_scatter(real, kept))
            losses = _distances(metric, masked, tolerance) if is_cmd else -metric
            (losses.sum() / n_pairs).backward()

        group.map(add_gradient)

    train(problem, adam, _MASK_PAIRS, backward)
    learned = scores.detach() - scores.detach().min()  # so that magnitude ranks as the sign does
    return learned.new_zeros(real.shape).masked_scatter(real, learned)


def _attribution(problem: Problem) -> Tensor:
    """Find starting scores on a sample, so that the time does not grow with the data."""
    pairs = sorted(problem.pairs)
    sample = random.Random(problem.seed).sample(pairs, min(len(pairs), _STARTING_PAIRS))
    attribute = eap_ig_inputs if problem.setup.constants is None else eap_ig_activations
    return attribute(replace(problem, pairs=sample, steps=5))


def draw_shares(recipe: MaskRecipe, n: int, generator: torch.Generator) -> Tensor:
    """Draw n budgets as shares of the edges, one from each nth of their distribution."""
    u = (torch.randperm(n, generator=generator) + torch.rand(n, generator=generator)) / n
    small = _SMALLEST * (_MIDDLE / _SMALLEST) ** (u / recipe.small)
    large = _MIDDLE + (recipe.largest - _MIDDLE) * (u - recipe.small) / (1 - recipe.small)
    return torch.where(u < recipe.small, small, large)


def keep_best(scores: Tensor, budgets: Tensor, recipe: MaskRecipe) -> Tensor:
    """Make soft top-k masks [budgets, edges]: a sigmoid around the cut that spends the budget."""
    x = scores / recipe.width
    fixed = x.detach()
    low, high = (end.expand(len(budgets), 1) for end in (fixed.min() - 20, fixed.max() + 20))
    for _ in range(20):
        cut = (low + high) / 2
        too_many = (fixed - cut).sigmoid().sum(1, keepdim=True) > budgets[:, None]
        low, high = cut.where(too_many, low), high.where(too_many, cut)
    # The cut rises with the scores near it, so that one edge gains only what others lose.
    nearness = (functional.logsigmoid(fixed - cut) + functional.logsigmoid(cut - fixed)).softmax(1)
    soft = (x - cut - (nearness * (x - fixed)).sum(1, keepdim=True)).sigmoid()
    return soft + (soft.round() - soft).detach() if recipe.binary else soft


def _effect(masked: MaskedModel, places: list[int]) -> float:
    """Sum how far ablating every edge moves each pair's metric."""
    return float((masked.full - masked.empty).abs().sum())


def _distances(metric: Tensor, masked: MaskedModel, tolerance: float) -> Tensor:
    """Compare with the full model pair by pair; matching only the mean would not generalise."""
    return functional.smooth_l1_loss(metric, masked.full, reduction="none", beta=tolerance)


UGS_STEPS = 1900
"""As in MIB, which makes one pass over 9,500 pairs."""

_UGS_PAIRS = 5
_EDGE_PENALTY = 1e-3
_HEAD_PENALTY = 2e-4


def ugs(problem: Problem) -> Tensor:
    """Learn each edge's probability of being kept, by uniform gradient sampling.

    The method is Li and Janson's (2024). A sampled mask is 0 or 1 except within a narrow window
    around that probability, so the gradient comes from masks that are nearly all binary.
    """
    graph, device = problem.graph, problem.setup.decoder.device
    real, logits = graph.real.to(device), torch.ones(graph.shape, device=device, requires_grad=True)

    def backward(step: int, group: Minibatches, generator: torch.Generator) -> None:
        uniform = torch.rand(len(group.pairs), *graph.shape, generator=generator)

        def add_gradient(masked: MaskedModel, places: list[int]) -> None:
            sampled = sample_mask(logits.sigmoid() * real, uniform[places].to(device))
            (-masked(sampled).sum() / len(uniform)).backward()

        group.map(add_gradient)
        _penalty(graph, logits.sigmoid() * real).backward()
        torch.nn.utils.clip_grad_norm_(logits, 5)

    train(problem, torch.optim.Adam([logits], lr=0.01, betas=(0.9, 0.995)), _UGS_PAIRS, backward)
    return logits.detach().sigmoid()


def sample_mask(kept: Tensor, uniform: Tensor) -> Tensor:
    """Sample a mask whose slope in `kept` is 1 inside the window and 0 outside it."""
    fixed = kept.detach()
    ramp = 0.5 + (fixed - uniform) / (fixed * (1 - fixed)).clamp(min=1e-12)
    return ramp.clamp(0, 1) + (kept - fixed) * ((ramp > 0) & (ramp < 1))


def _penalty(graph: Graph, kept: Tensor) -> Tensor:
    """Penalise the expected number of edges, and once more each head's first few edges."""
    owners, n_heads = graph.owners.to(kept.device), graph.n_layers * graph.n_heads
    degrees = kept.sum(1).index_add(0, owners[:-1], kept.sum(0)[:-1])
    heads = torch.cat([degrees[span] for span in graph.sublayers[1::2]])
    saturating = torch.tanh(2 * heads / n_heads) * n_heads / 2
    return _EDGE_PENALTY * kept.sum() + _HEAD_PENALTY * saturating.sum()
