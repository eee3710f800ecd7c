"""Trains a method at many sites at once, which share only each batch's unpatched runs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import cache, partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from steelyard.causal.autoencoders import Autoencoders
from steelyard.causal.engine import PatchPair, PatchPlan, PatchRunner, TraceCache
from steelyard.causal.featurizers import Intervention, to_device
from steelyard.causal.methods.registry import METHODS, Learner, Mask, Method, Start, measure_moments
from steelyard.causal.objectives import Example, Objective
from steelyard.causal.options import RecipeOptions
from steelyard.causal.results import TrainingRecord
from steelyard.causal.scoring import Ints
from steelyard.causal.sites import Site, runs_of
from steelyard.causal.study import Study
from steelyard.causal.tasks.task import Recipe
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats
from steelyard.core.progress import track
from steelyard.core.units import State

MAX_STEPS = 10_000
PATIENCE = 4
"""A run stops after so many checks in a row that do not lower its held-out loss."""
_STEPS_BETWEEN_CHECKS = (10, 25)
"""The held-out loss is checked after as many steps as an epoch has, within these bounds."""
_MIN_IMPROVEMENT = 0.02
"""The share by which the loss must fall to count as lower. Below a loss of 1, a share of 1."""
_STEPS_SHOWN = 100
_HALFWAY_STEP = 40
"""The step at which a learner's `progress` is a half, if the number of steps is not known."""


@dataclass
class LossCurve:
    """Records the losses of one run's training."""

    losses: list[float] = field(default_factory=list)
    """The loss on each step's batch."""
    held_out: dict[int, float] = field(default_factory=dict)
    """The loss on the held-out pairs, by the number of steps taken."""

    @property
    def best_step(self) -> int:
        """Find the number of steps at which the held-out loss was lowest."""
        return min(self.held_out, key=self.held_out.__getitem__)

    @property
    def has_settled(self) -> bool:
        """Say whether the held-out loss has stopped falling."""
        losses = list(self.held_out.values())
        if len(losses) <= PATIENCE:
            return False
        before, since = min(losses[:-PATIENCE]), min(losses[-PATIENCE:])
        return before - since < _MIN_IMPROVEMENT * max(before, 1)


class TrainingLoop:
    """Optimises learners. Each member of `learners` is one run, whose sites are trained jointly.

    If the recipe has no number of epochs, each run takes its own number of `steps`, or else goes
    on until its loss on `held_out` stops falling.
    """

    def __init__(
        self,
        runner: PatchRunner,
        objective: Objective,
        examples: Sequence[Example],
        learners: Sequence[Mapping[Site, Learner]],
        recipe: Recipe,
        seed: int,
        *,
        held_out: Sequence[Example] = (),
        steps: Sequence[int] = (),
    ) -> None:
        self._runner, self._objective, self._recipe, self._seed = runner, objective, recipe, seed
        self._examples, self._n_trained = [*examples, *held_out], len(examples)
        self._pairs, self._terms = zip(*map(objective.for_training, self._examples), strict=True)
        self._learners = [list(run.values()) for run in learners]
        self._steps_per_epoch = math.ceil(len(examples) / recipe.batch_size)
        n_steps = recipe.epochs * self._steps_per_epoch if recipe.epochs else MAX_STEPS
        self._steps, self._searches = list(steps) or [n_steps] * len(learners), bool(held_out)
        self._progress = 0.0
        branches = [{site: partial(self._swap, run[site]) for site in run} for run in learners]
        self._plan = PatchPlan(branches, runner.network.n_layers)
        room = 0 if recipe.epochs == 1 else runner.budget
        self._traces = TraceCache(runner.engine, self._plan, room)
        self._split = runner.split(self._plan, self._pairs, self._terms)
        groups = [
            {"params": leaves, "lr": rate}
            for run in self._learners
            for learner in run
            for rate, leaves in learner.parameters.items()
        ]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.0)
        self._leaves = [leaf for group in self._optimiser.param_groups for leaf in group["params"]]
        self._curves = [LossCurve() for _ in learners]

    def run(self, description: str, key: object) -> list[LossCurve]:
        """Train every run to its end. `key` names the method; with None, nothing is resumed."""
        targets = list(map(self._objective.target, self._examples))
        sites = [list(map(str, branch)) for branch in self._plan.branches]
        schedule = [astuple(self._recipe), self._seed, self._n_trained, self._steps]
        with self._runner.resumable(key and [key, sites, targets, schedule], self._pairs) as stored:
            state, update = stored.stage()
            if state:
                self._restore(state)
            step, last = max(len(curve.losses) for curve in self._curves), max(self._steps)
            while self._running:
                todo = self._stretch(step, last)
                stretch = f", steps {step + 1:,} to {todo.stop:,}" * (len(todo) != last)
                show, title = self._runner.progress, description + stretch
                with track(title, len(todo), show=show, open_ended=self._searches) as advance:
                    while step < todo.stop and self._running:
                        self._step_and_record(step)
                        step += 1
                        if stored.is_due or not self._running:
                            update(self._state())
                        advance(1)
        self._traces.close()  # the plan refers back to this object, so it outlives the run
        for run, curve in enumerate(self._curves):
            if self._searches and not curve.has_settled:
                raise SteelyardError(
                    f"The held-out loss at {self._site(run)} is still falling after "
                    f"{MAX_STEPS:,} steps. Raise --learning-rate, or give a number of --epochs."
                )
        return self._curves

    @torch.enable_grad()
    def step(self, step: int) -> list[float]:
        """Take one optimiser step, and return each run's loss on its batch."""
        epoch, number = divmod(step, self._steps_per_epoch)
        order = np.random.default_rng([self._seed, epoch]).permutation(self._n_trained)
        chosen = sorted(order[number * self._recipe.batch_size :][: self._recipe.batch_size])
        span = max(1, self._steps[0] - 1) if self._recipe.epochs else step + _HALFWAY_STEP
        self._progress = step / span
        losses = self._losses(chosen, step + 1)
        for _, penalty in self._penalties():
            penalty.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()
        return losses.tolist()

    def _stretch(self, step: int, last: int) -> range:
        """Give the steps that share a line of progress, which needs a known end and one pace."""
        if self._searches:
            return range(step, step + _STEPS_SHOWN)
        # The first epoch is the slowest by far, since it makes the unpatched runs for all.
        return range(
            step, min(last, self._steps_per_epoch) if step < self._steps_per_epoch else last
        )

    @property
    def _running(self) -> list[int]:
        return [
            run
            for run, curve in enumerate(self._curves)
            if len(curve.losses) < self._steps[run] and not curve.has_settled
        ]

    def _step_and_record(self, step: int) -> None:
        losses = self.step(step)
        for run in self._running:
            self._curves[run].losses.append(losses[run])
        interval = np.clip(self._steps_per_epoch, *_STEPS_BETWEEN_CHECKS)
        if self._searches and (step + 1) % interval == 0:
            self._check(step + 1)

    @torch.no_grad()
    def _check(self, step: int) -> None:
        """Record the held-out loss, with masks as hard as they will be in the end."""
        self._progress = 1.0
        losses = self._losses(range(self._n_trained, len(self._examples)), step)
        for run, penalty in self._penalties():
            losses[run] += float(penalty)
        for run in self._running:
            self._curves[run].held_out[step] = float(losses[run])

    def _losses(self, chosen: Sequence[int], step: int) -> Floats:
        """Compute each run's mean loss on these examples, and add up any gradients."""
        n_terms, running = sum(self._terms[i] for i in chosen), self._running

        def work(indices: list[int]) -> Floats:
            batch = self._traces.batch([self._pairs[i] for i in indices])
            examples, losses = [self._examples[i] for i in indices], np.zeros(len(self._curves))
            for group, branches in batch.passes(running):
                loss = self._objective.loss(branches, examples) / n_terms
                if torch.is_grad_enabled():
                    loss.sum().backward()
                losses[group] = loss.tolist()
            return losses

        def after_out_of_memory() -> None:
            self._optimiser.zero_grad()
            self._traces.close()

        losses = np.sum(self._runner.accumulate(chosen, work, self._split, after_out_of_memory), 0)
        if not np.isfinite(losses).all():
            raise SteelyardError(
                f"Training diverged at {self._site(int(np.isfinite(losses).argmin()))} in step "
                f"{step}. Try a lower --learning-rate or a wider --dtype."
            )
        return losses

    def _penalties(self) -> Iterator[tuple[int, Tensor]]:
        for run in self._running:
            for learner in self._learners[run]:
                if (penalty := learner.penalty(self._progress)) is not None:
                    yield run, penalty

    def _site(self, run: int) -> Site:
        return next(iter(self._plan.branches[run]))

    def _swap(self, learner: Learner, base: Tensor, source: Tensor) -> Tensor:
        return learner.swap(base, source, self._progress)

    def _state(self) -> State:
        state = {}
        for run, curve in enumerate(self._curves):
            state[f"losses.{run}"] = np.array(curve.losses)
            state[f"held_out.{run}"] = np.array(list(curve.held_out.items()))
        for index, leaf in enumerate(self._leaves):
            for name, tensor in {"value": leaf.detach(), **self._optimiser.state[leaf]}.items():
                state[f"{index}.{name}"] = tensor.to("cpu", copy=True).numpy()
        return state

    @torch.no_grad()
    def _restore(self, state: State) -> None:
        saved = self._optimiser.state_dict()
        for index, leaf in enumerate(self._leaves):
            tensors = {
                name.removeprefix(f"{index}."): torch.tensor(array)
                for name, array in state.items()
                if name.startswith(f"{index}.")
            }
            leaf.copy_(tensors.pop("value"))
            saved["state"][index] = tensors
        self._optimiser.load_state_dict(saved)
        for run, curve in enumerate(self._curves):
            curve.losses = state[f"losses.{run}"].tolist()
            curve.held_out = {int(step): loss for step, loss in state[f"held_out.{run}"].tolist()}


MIN_STEPS = 40
"""MIB's batch sizes suit its full data. On less, the default batch shrinks to give this many."""
_MIN_BATCH = 8
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.2, 256
"""The share and the largest number of the training rows that tell when to stop."""
FOLDS = 3


@dataclass
class TrainedSites:
    """Holds the interventions that training found, and how it went."""

    interventions: list[Intervention] = field(default_factory=list)
    curves: list[LossCurve] = field(default_factory=list)
    autoencoders: dict[str, str] = field(default_factory=dict)
    unseen: list[list[float]] = field(default_factory=list)
    """Each scored pair's cross-validated score [runs, pairs], if those pairs were trained on."""

    def record(self, study: Study) -> TrainingRecord:
        """Describe the training for a Result's details."""
        return {
            "data_hash": study.train.pairs.hash,
            "sets": study.train.counts(),
            "steps": max(len(curve.losses) for curve in self.curves),
            "losses": [curve.losses for curve in self.curves],
            "held_out_losses": [list(map(list, curve.held_out.items())) for curve in self.curves],
            "autoencoders": self.autoencoders,
        }


class MethodTrainer:
    """Trains one method at many sites, deciding which pairs it sees and for how long."""

    def __init__(self, method: Method, changes: RecipeOptions, autoencoders: Autoencoders) -> None:
        self.method, self.changes, self.autoencoders = method, changes, autoencoders
        self.is_built_in = method is METHODS.built_in.get(method.name)
        """A user's own method may have changed between runs, so it is never resumed."""

    def recipe_for(self, study: Study) -> Recipe:
        """Apply the user's changes to the task's recipe, and fit its batch size to the data."""
        given = self.changes.model_dump(exclude_none=True)
        recipe = replace(study.task.recipe(study.variable), **given)
        epochs = recipe.epochs or recipe.mib_epochs
        if study.inputs.trains_as_mib:
            recipe = replace(recipe, epochs=epochs)
        if "batch_size" in given or study.inputs.trains_on_official:
            return recipe
        enough = len(study.train.examples) * epochs // MIN_STEPS
        return replace(recipe, batch_size=min(recipe.batch_size, max(enough, _MIN_BATCH)))

    def train(self, study: Study, sites: Sequence[Site]) -> TrainedSites:
        """Train at these sites, without the scored pairs or else with cross-validation."""
        scored = study.test.examples  # an emptied set is reported before the training, not after
        if (self.changes.n_features or 0) > (width := max(map(study.width, sites))):
            raise SteelyardError(
                f"A site of width {width} has no {self.changes.n_features} features."
            )
        if study.inputs.cross_validates:
            unseen = self._cross_validate(study, sites).T.tolist()
            return replace(self._train(study, sites, ()), unseen=unseen)
        return self._train(study, sites, () if study.inputs.trains_as_mib else scored)

    def untrained(self, study: Study, sites: Sequence[Site]) -> Iterator[Intervention]:
        """Yield each site's featurizer as training will start with it, for checks to be made."""
        recipe = self.recipe_for(study)
        pairs = [example.tokens for example in study.train.examples[:_MIN_BATCH]]
        for site in sites:
            with torch.random.fork_rng([]):  # so that the check changes no draw of the training
                learner = self._learner_factory(study, [[site]], recipe, pairs)()[0][site]
            found = None
            # A user's learner may have nothing to give before its first step.
            with suppress(Exception), torch.no_grad():
                found = learner.featurizer if isinstance(learner, Mask) else learner.finished()[0]
            if found is not None:
                yield Intervention(site, found)

    def _cross_validate(self, study: Study, sites: Sequence[Site]) -> Floats:
        """Score each pair with featurizers that were trained without its row: [pairs, runs]."""
        scored, runs = study.test.examples, runs_of(sites)
        folds = _shuffled_rows(scored, study.experiment.seed) % FOLDS
        scores = np.zeros((len(scored), len(runs)))
        for fold in np.unique(folds):
            left_out = list(compress(scored, folds == fold))
            name = f" without fold {fold + 1} of {FOLDS}"
            found = {i.site: i for i in self._train(study, sites, left_out, name).interventions}
            branches = [{site: found[site] for site in run} for run in runs]
            scores[folds == fold] = study.objective.scores("Scoring the fold", left_out, branches)
        return scores

    def _train(
        self, study: Study, sites: Sequence[Site], left_out: Sequence[Example], name: str = ""
    ) -> TrainedSites:
        barred = {example.pair.prompts for example in left_out}
        examples = [example for example in study.labelled if example.pair.prompts not in barred]
        if not examples:
            cure = ", besides those that are scored. Use more rows, or --train-data" * bool(barred)
            origin = study.train.pairs.origin
            raise SteelyardError(f"No pair of {origin} has an answer to train on{cure}.")
        method, recipe, seed = self.method, self.recipe_for(study), study.experiment.seed
        pairs = [e.tokens for e in study.train.examples if e.pair.prompts not in barred]
        loop = partial(TrainingLoop, study.runner, study.objective, recipe=recipe, seed=seed)
        key = [method.name, self.autoencoders.used] if self.is_built_in else None

        # Runs share their unpatched passes, so as many are trained at once as memory allows.
        runs, width = runs_of(sites), max(map(study.width, sites))
        n_bytes = 4 * method.n_floats(width, recipe.features_at(width)) * max(map(len, runs))
        size = max(1, study.runner.budget // n_bytes)
        groups = [runs[first : first + size] for first in range(0, len(runs), size)]
        trained = TrainedSites(autoencoders=self.autoencoders.used)
        for number, group in enumerate(groups, 1):
            untrained = self._learner_factory(study, group, recipe, pairs)
            title = method.name + name + f" ({number} of {len(groups)})" * (len(groups) > 1)
            trials = []
            if recipe.epochs is None:
                rest, held_out = _hold_out(examples, seed)
                description = f"Finding how long to train {title}"
                trials = loop(rest, untrained(), held_out=held_out).run(description, key)
            # The held-out rows join in now: on a small task they are worth much.
            learners, steps = untrained(), [max(MIN_STEPS, trial.best_step) for trial in trials]
            curves = loop(examples, learners, steps=steps).run(f"Training {title}", key)
            for curve, trial in zip(curves, trials, strict=False):
                curve.held_out = trial.held_out
            trained.curves += curves
            with torch.no_grad():
                for site, learner in (item for run in learners for item in run.items()):
                    featurizer, indices = learner.finished()
                    featurizer = to_device(featurizer, "cpu")
                    trained.interventions.append(Intervention(site, featurizer, indices))
        return trained

    def _learner_factory(
        self, study: Study, runs: Sequence[Sequence[Site]], recipe: Recipe, pairs: list[PatchPair]
    ) -> Callable[[], list[dict[Site, Learner]]]:
        """Return a function that makes the same untrained learners each time."""
        widths = {site: study.width(site) for run in runs for site in run}
        moments = cache(partial(measure_moments, study.runner, widths, pairs))
        sae = cache(partial(self.autoencoders.load, study.model.network))

        def start(site: Site) -> Start:
            return Start(
                site,
                widths[site],
                recipe.features_at(widths[site]),
                recipe,
                study.model.network.device,
                study.generator(site, "start"),
                moments=lambda: moments()[site],
                sae=lambda: sae(site.layer),
            )

        return lambda: [{site: self.method.learner(start(site)) for site in run} for run in runs]


def _shuffled_rows(examples: Sequence[Example], seed: int) -> Ints:
    """Give each example its row's place in a random order of the rows."""
    rows, places = np.unique([example.pair.row for example in examples], return_inverse=True)
    return np.random.default_rng([seed, len(rows)]).permutation(len(rows))[places]


def _hold_out(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Split examples into those to train on and those to stop by. A single row serves as both."""
    places = _shuffled_rows(examples, seed)
    is_held = places < min(_MAX_HELD_OUT, _HELD_OUT_SHARE * (places.max() + 1))
    held_out = list(compress(examples, is_held))
    return list(compress(examples, ~is_held)) or held_out, held_out
