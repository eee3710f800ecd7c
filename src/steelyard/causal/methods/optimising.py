"""The training loop. Sites share each batch's unpatched runs, and nothing else."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial

import numpy as np
import torch
from torch import Tensor

from steelyard.causal.engine.branches import Branches
from steelyard.causal.engine.plan import Plan
from steelyard.causal.engine.runner import Runner
from steelyard.causal.engine.traces import TraceCache
from steelyard.causal.examples import Example
from steelyard.causal.methods.method import Learner
from steelyard.causal.objectives import Objective
from steelyard.causal.sites import Site
from steelyard.causal.tasks.task import Recipe
from steelyard.core.checkpoint import State
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats
from steelyard.core.progress import track


class Trainer:
    """Each member of `learners` is one patched run: a residual site, or heads trained jointly."""

    def __init__(
        self,
        runner: Runner,
        objective: Objective,
        examples: Sequence[Example],
        learners: Sequence[Mapping[Site, Learner]],
        recipe: Recipe,
        seed: int,
    ) -> None:
        self._runner, self._objective, self._recipe, self._seed = runner, objective, recipe, seed
        self._examples = examples
        self._pairs, self._terms = zip(*map(objective.for_training, examples), strict=True)
        self._learners = [learner for run in learners for learner in run.values()]
        self._steps_an_epoch = math.ceil(len(examples) / recipe.batch_size)
        self.n_steps = recipe.epochs * self._steps_an_epoch
        self._progress = 0.0
        branches = [{site: partial(self._swap, run[site]) for site in run} for run in learners]
        self._plan = Plan(branches, runner.decoder.n_layers)
        room = runner.budget if recipe.epochs > 1 else 0
        self._traces = TraceCache(runner.decoder, self._plan, room)
        groups = [
            {"params": leaves, "lr": rate}
            for learner in self._learners
            for rate, leaves in learner.parameters.items()
        ]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.0)
        self._leaves = [leaf for group in self._optimiser.param_groups for leaf in group["params"]]

    def run(self, description: str, method: object) -> Floats:
        """The loss [steps, runs] of each step's batch. With `method` None nothing is resumed."""
        targets = list(map(self._objective.target, self._examples))
        sites = list(map(str, self._plan.sites))
        key = [method, sites, astuple(self._recipe), self._seed, targets]
        with self._runner.stage(key, self._pairs, keep=method is not None) as stored:
            state, update = stored.stage()
            losses = self._restore(state) if state else []
            todo = range(len(losses), self.n_steps)
            with track(description, len(todo), show=self._runner.progress) as advance:
                for step in todo:
                    losses.append(self.step(step))
                    if stored.is_due or step == todo[-1]:
                        update(self._state(losses))
                    advance(1)
        self._traces.close()  # the plan refers back to this object, so it outlives the run
        return np.array(losses)

    @torch.enable_grad()
    def step(self, step: int) -> list[float]:
        epoch, number = divmod(step, self._steps_an_epoch)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._pairs))
        chosen = sorted(order[number * self._recipe.batch_size :][: self._recipe.batch_size])
        pairs, examples = ([own[i] for i in chosen] for own in (self._pairs, self._examples))
        n_terms = sum(self._terms[i] for i in chosen)
        self._progress = step / max(1, self.n_steps - 1)

        losses = np.zeros(len(self._plan.branches))
        for span in self._runner.batches(self._plan, pairs, training=True):
            batch = self._traces.batch(pairs[span])
            for position, group in self._plan.groups.items():
                loss = self._objective.loss(Branches(batch, position), examples[span]) / n_terms
                loss.sum().backward()
                losses[group] += loss.tolist()
        if not np.isfinite(losses).all():
            site = next(iter(self._plan.branches[int(np.isfinite(losses).argmin())]))
            raise SteelyardError(
                f"Training diverged at {site} in step {step + 1}. "
                "Try a lower --learning-rate or a wider --dtype."
            )
        for learner in self._learners:
            if (penalty := learner.penalty(self._progress)) is not None:
                penalty.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        return losses.tolist()

    def _swap(self, learner: Learner, base: Tensor, source: Tensor) -> Tensor:
        return learner.swap(base, source, self._progress)

    def _state(self, losses: list[list[float]]) -> State:
        state = {"losses": np.array(losses)}
        for index, leaf in enumerate(self._leaves):
            for name, tensor in {"value": leaf.detach(), **self._optimiser.state[leaf]}.items():
                state[f"{index}.{name}"] = tensor.to("cpu", copy=True).numpy()
        return state

    @torch.no_grad()
    def _restore(self, state: State) -> list[list[float]]:
        saved = self._optimiser.state_dict()
        for index, leaf in enumerate(self._leaves):
            own = {
                name.removeprefix(f"{index}."): torch.tensor(array)
                for name, array in state.items()
                if name.startswith(f"{index}.")
            }
            leaf.copy_(own.pop("value"))
            saved["state"][index] = own
        self._optimiser.load_state_dict(saved)
        return state["losses"].tolist()
