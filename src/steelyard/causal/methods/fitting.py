"""One method trained at many sites, as many at once as memory allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch

from steelyard.causal.engine.plan import TokenPair
from steelyard.causal.examples import Example
from steelyard.causal.featurizers.featurizer import Intervention, moved
from steelyard.causal.featurizers.sae_sources import Autoencoders
from steelyard.causal.methods.method import Learner, Method, Start
from steelyard.causal.methods.moments import measure_moments
from steelyard.causal.methods.optimising import Course, Trainer
from steelyard.causal.placing import runs_of
from steelyard.causal.scoring import Ints
from steelyard.causal.sites import Site
from steelyard.causal.study import Study
from steelyard.causal.tasks.task import Recipe
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats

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
                        Intervention(site, moved(featurizer, "cpu"), indices)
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
