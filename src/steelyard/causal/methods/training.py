"""The training loop. Sites share each batch's unpatched runs, and nothing else."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from steelyard.causal.autoencoders import Autoencoders
from steelyard.causal.engine.branches import Branches
from steelyard.causal.engine.plan import PatchPlan, TokenPair
from steelyard.causal.engine.runner import Runner
from steelyard.causal.engine.traces import TraceCache
from steelyard.causal.examples import Example
from steelyard.causal.featurizers import Intervention, to_device
from steelyard.causal.methods.learners import Learner, Method, Start, measure_moments
from steelyard.causal.objectives import Objective
from steelyard.causal.scoring import Ints
from steelyard.causal.sites import Site, runs_of
from steelyard.causal.study import Study
from steelyard.causal.tasks.task import Recipe
from steelyard.core.checkpoint import State
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats
from steelyard.core.progress import track

MAX_STEPS = 10_000
PATIENCE = 4
"""A run stops after so many checks in a row that do not lower its held-out loss."""
_STEPS_A_CHECK = (10, 25)
"""The held-out loss is checked after as many steps as an epoch has, within these bounds."""
_LEAST_FALL = 0.02
"""A smaller share of the loss is no fall. Below a loss of 1, it is a share of 1."""
_STEPS_SHOWN = 100
_HALFWAY_STEP = 40
"""Where `progress` is a half, if the number of steps is open."""


@dataclass
class Course:
    """How one run's training went."""

    losses: list[float] = field(default_factory=list)
    """On each step's batch."""
    held_out: dict[int, float] = field(default_factory=dict)
    """By the number of steps taken."""

    @property
    def best_step(self) -> int:
        return min(self.held_out, key=self.held_out.__getitem__)

    @property
    def has_settled(self) -> bool:
        losses = list(self.held_out.values())
        if len(losses) <= PATIENCE:
            return False
        before, since = min(losses[:-PATIENCE]), min(losses[-PATIENCE:])
        return before - since < _LEAST_FALL * max(before, 1)


class Trainer:
    """Each member of `learners` is one patched run: a residual site, or heads trained jointly.

    Where the recipe has no number of epochs, each run takes its own number of `steps`, or else
    goes on until its loss on `held_out` stops falling.
    """

    def __init__(
        self,
        runner: Runner,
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
        self._steps_an_epoch = math.ceil(len(examples) / recipe.batch_size)
        n_steps = recipe.epochs * self._steps_an_epoch if recipe.epochs else MAX_STEPS
        self._steps, self._searches = list(steps) or [n_steps] * len(learners), bool(held_out)
        self._progress = 0.0
        branches = [{site: partial(self._swap, run[site]) for site in run} for run in learners]
        self._plan = PatchPlan(branches, runner.decoder.n_layers)
        room = 0 if recipe.epochs == 1 else runner.budget
        self._traces = TraceCache(runner.decoder, self._plan, room)
        groups = [
            {"params": leaves, "lr": rate}
            for run in self._learners
            for learner in run
            for rate, leaves in learner.parameters.items()
        ]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.0)
        self._leaves = [leaf for group in self._optimiser.param_groups for leaf in group["params"]]
        self._courses = [Course() for _ in learners]

    def run(self, description: str, method: object) -> list[Course]:
        """Train every run to its end. With `method` None nothing is resumed."""
        targets = list(map(self._objective.target, self._examples))
        sites = list(map(str, self._plan.sites))
        key = [
            method,
            sites,
            astuple(self._recipe),
            self._seed,
            targets,
            self._n_trained,
            self._steps,
        ]
        with self._runner.stage(key, self._pairs, keep=method is not None) as stored:
            state, update = stored.stage()
            if state:
                self._restore(state)
            step, last = max(len(course.losses) for course in self._courses), max(self._steps)
            while self._running:
                # A search has no known end, so its progress is shown a stretch at a time.
                todo = range(step, step + _STEPS_SHOWN if self._searches else last)
                stretch = f", steps {step + 1:,} to {todo.stop:,}" * self._searches
                with track(description + stretch, len(todo), show=self._runner.progress) as advance:
                    while step < todo.stop and self._running:
                        self._take(step)
                        step += 1
                        if stored.is_due or not self._running:
                            update(self._state())
                        advance(1)
        self._traces.close()  # the plan refers back to this object, so it outlives the run
        for run, course in enumerate(self._courses):
            if self._searches and not course.has_settled:
                raise SteelyardError(
                    f"The held-out loss at {self._site(run)} is still falling after "
                    f"{MAX_STEPS:,} steps. Raise --learning-rate, or give a number of --epochs."
                )
        return self._courses

    @torch.enable_grad()
    def step(self, step: int) -> list[float]:
        epoch, number = divmod(step, self._steps_an_epoch)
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

    @property
    def _running(self) -> list[int]:
        return [
            run
            for run, course in enumerate(self._courses)
            if len(course.losses) < self._steps[run] and not course.has_settled
        ]

    def _take(self, step: int) -> None:
        losses = self.step(step)
        for run in self._running:
            self._courses[run].losses.append(losses[run])
        interval = np.clip(self._steps_an_epoch, *_STEPS_A_CHECK)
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
            self._courses[run].held_out[step] = float(losses[run])

    def _losses(self, chosen: Sequence[int], step: int) -> Floats:
        """[runs]: the mean over these examples' terms. Gradients add up, if they are enabled."""
        pairs, examples = [self._pairs[i] for i in chosen], [self._examples[i] for i in chosen]
        n_terms, running = sum(self._terms[i] for i in chosen), set(self._running)
        losses = np.zeros(len(self._plan.branches))
        for span in self._runner.batches(self._plan, pairs, training=True):
            batch = self._traces.batch(pairs[span])
            for position, runs in self._plan.groups.items():
                if group := [run for run in runs if run in running]:
                    branches = Branches(batch, position, group)
                    loss = self._objective.loss(branches, examples[span]) / n_terms
                    if torch.is_grad_enabled():
                        loss.sum().backward()
                    losses[group] += loss.tolist()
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
        for run, course in enumerate(self._courses):
            state[f"losses.{run}"] = np.array(course.losses)
            state[f"held_out.{run}"] = np.array(list(course.held_out.items()))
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
        for run, course in enumerate(self._courses):
            course.losses = state[f"losses.{run}"].tolist()
            course.held_out = {int(step): loss for step, loss in state[f"held_out.{run}"].tolist()}


LEAST_STEPS = 40
"""MIB's batch sizes suit its full data. On less, the default batch shrinks to give this many."""
_LEAST_BATCH = 8
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 256
"""Of the training rows, to tell when to stop."""
FOLDS = 3


class Fitted(NamedTuple):
    interventions: list[Intervention]
    courses: list[Course]
    """One for each run."""
    autoencoders: dict[str, str]
    unseen: list[list[float]]
    """[runs, scored pairs], where those were trained on: each one's score when it was left out."""


@dataclass(frozen=True)
class Fitting:
    method: Method
    is_built_in: bool
    """A user's own method may have changed between runs, so it always starts again."""
    recipe: Recipe
    may_shrink: bool
    n_features: int | None
    """As the user gave it."""
    autoencoders: Autoencoders

    def recipe_for(self, study: Study) -> Recipe:
        recipe = self.recipe
        epochs = recipe.epochs or recipe.mib_epochs
        if study.inputs.trains_as_mib:
            recipe = replace(recipe, epochs=epochs)
        if not self.may_shrink or study.inputs.trains_on_official:
            return recipe
        enough = math.floor(len(study.train.examples) * epochs / LEAST_STEPS)
        return replace(recipe, batch_size=min(recipe.batch_size, max(enough, _LEAST_BATCH)))

    def fit(self, study: Study, sites: Sequence[Site]) -> Fitted:
        scored = study.test.examples  # an emptied set is reported before the training, not after
        if (self.n_features or 0) > (width := study.width(sites[0])):
            raise SteelyardError(f"A site of width {width} has no {self.n_features} features.")
        if study.inputs.cross_validates:
            unseen = self._cross_validate(study, sites)
            return self._train(study, sites, ())._replace(unseen=unseen.T.tolist())
        return self._train(study, sites, () if study.inputs.trains_as_mib else scored)

    def _cross_validate(self, study: Study, sites: Sequence[Site]) -> Floats:
        """[scored pairs, runs]: each pair's score under featurizers that never met its row."""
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
    ) -> Fitted:
        barred = {example.pair.prompts for example in left_out}
        examples = [example for example in study.labelled if example.pair.prompts not in barred]
        if not examples:
            raise SteelyardError(
                f"No pair of {study.train.pairs.origin} has an answer to train on"
                + ", besides those that are scored. Use more rows, or --train-data" * bool(barred)
                + "."
            )
        method, recipe, seed = self.method, self.recipe_for(study), study.experiment.seed
        pairs = [e.tokens for e in study.train.examples if e.pair.prompts not in barred]
        groups = list(_groups(study, method, sites, recipe))
        fitted = Fitted([], [], self.autoencoders.used, [])
        for number, runs in enumerate(groups, 1):
            start = _starter(study, method, runs, recipe, self.autoencoders, pairs)
            title = method.name + name + f" ({number} of {len(groups)})" * (len(groups) > 1)
            trainer = partial(Trainer, study.runner, study.objective, recipe=recipe, seed=seed)
            key = [method.name, self.autoencoders.used] if self.is_built_in else None
            searched = []
            if recipe.epochs is None:
                rest, held_out = _hold_out(examples, seed)
                search = f"Finding how long to train {title}"
                searched = trainer(rest, start(), held_out=held_out).run(search, key)
            # The held-out rows join in now: on a small task they are worth much.
            learners, steps = start(), [max(LEAST_STEPS, found.best_step) for found in searched]
            courses = trainer(examples, learners, steps=steps).run(f"Training {title}", key)
            for course, found in zip(courses, searched, strict=False):
                course.held_out = found.held_out
            fitted.courses.extend(courses)
            with torch.no_grad():
                for site, learner in (item for run in learners for item in run.items()):
                    featurizer, indices = learner.finished()
                    fitted.interventions.append(
                        Intervention(site, to_device(featurizer, "cpu"), indices)
                    )
        return fitted


def _shuffled_rows(examples: Sequence[Example], seed: int) -> Ints:
    """For each example, its row's place in a random order of the rows."""
    rows, places = np.unique([example.pair.row for example in examples], return_inverse=True)
    return np.random.default_rng([seed, len(rows)]).permutation(len(rows))[places]


def _hold_out(examples: Sequence[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Those to train on and those to stop by. A single row has to serve as both."""
    places = _shuffled_rows(examples, seed)
    is_held = places < min(_MOST_HELD_OUT, _HELD_OUT_SHARE * (places.max() + 1))
    held_out = list(compress(examples, is_held))
    return list(compress(examples, ~is_held)) or held_out, held_out


def _groups(
    study: Study, method: Method, sites: Sequence[Site], recipe: Recipe
) -> Iterator[list[tuple[Site, ...]]]:
    """As many runs at once as memory allows, since they share the unpatched passes."""
    runs, width = runs_of(sites), max(map(study.width, sites))
    size = max(1, study.runner.budget // (4 * method.n_floats(width, recipe.features_at(width))))
    for first in range(0, len(runs), size):
        yield runs[first : first + size]


def _starter(
    study: Study,
    method: Method,
    runs: Sequence[tuple[Site, ...]],
    recipe: Recipe,
    autoencoders: Autoencoders,
    pairs: Sequence[TokenPair],
) -> Callable[[], list[dict[Site, Learner]]]:
    """Gives untrained learners, the same ones each time."""
    widths = {site: study.width(site) for run in runs for site in run}
    moments = cache(partial(measure_moments, study.runner, widths, pairs))
    sae = cache(partial(autoencoders.load, study.model.decoder))

    def start(site: Site) -> Start:
        return Start(
            site,
            widths[site],
            recipe.features_at(widths[site]),
            recipe,
            study.model.decoder.device,
            study.generator(site, "start"),
            moments=lambda: moments()[site],
            sae=lambda: sae(site.layer),
        )

    return lambda: [{site: method.learner(start(site)) for site in run} for run in runs]
