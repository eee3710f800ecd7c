"""What the learned masks share: minibatches, and a loop of Adam steps that can be resumed."""

import math
from collections.abc import Callable

import numpy as np
import torch

from steelyard.circuits.engine.masking import MaskedModel
from steelyard.circuits.engine.optimising import Optimiser
from steelyard.circuits.problem import Problem
from steelyard.core.progress import track
from steelyard.models.memory import batch_budget


class Minibatches:
    """The pairs in fixed random groups, each group once an epoch in a new order.

    A group's ablated run costs as much as a step does, so it is kept while memory allows.
    """

    def __init__(self, problem: Problem, size: int) -> None:
        pairs = sorted(problem.pairs)  # so that the order of the rows plays no part
        order = np.random.default_rng(problem.seed).permutation(len(pairs))
        groups = np.array_split(order, math.ceil(len(pairs) / size))
        self._problem, self._groups = problem, [[pairs[i] for i in group] for group in groups]
        self._kept: dict[int, MaskedModel] = {}
        self._room = batch_budget(problem.model)

    def __getitem__(self, step: int) -> MaskedModel:
        epoch, place = divmod(step, len(self._groups))
        order = np.random.default_rng([self._problem.seed, epoch]).permutation(len(self._groups))
        index = int(order[place])
        if index in self._kept:
            return self._kept[index]
        masked = self._problem.masked(self._groups[index])
        if masked.n_bytes <= self._room:
            self._kept[index], self._room = masked, self._room - masked.n_bytes
        return masked


def train(
    problem: Problem,
    adam: torch.optim.Optimizer,
    batch_size: int,
    backward: Callable[[int, MaskedModel, torch.Generator], None],
) -> None:
    """Take the problem's steps. `backward` fills the gradient, from that step's random numbers."""
    runner = problem.runner
    minibatches = Minibatches(problem, runner.batch_size or batch_size)
    optimiser = Optimiser(adam, problem.seed, runner.checkpoint)
    with track("Learning a mask", problem.steps - optimiser.done, show=runner.progress) as advance:
        for step in range(optimiser.done, problem.steps):
            with optimiser.step() as generator:
                backward(step, minibatches[step], generator)
            optimiser.keep()
            advance(1)
