"""One method trained at many sites, as many at once as memory allows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch

from steelyard.causal.featurizers.featurizer import Intervention, moved
from steelyard.causal.featurizers.sae_sources import Autoencoders
from steelyard.causal.methods.method import Learner, Method, Start
from steelyard.causal.methods.moments import measure_moments
from steelyard.causal.methods.optimising import Trainer
from steelyard.causal.placing import runs_of
from steelyard.causal.sites import Site
from steelyard.causal.study import Study
from steelyard.causal.tasks.task import Recipe
from steelyard.core.errors import SteelyardError

LEAST_STEPS = 40
"""MIB's batch sizes suit its full data. On less, the default batch shrinks to give this many."""
_LEAST_BATCH = 8


class Fitted(NamedTuple):
    interventions: list[Intervention]
    losses: list[list[float]]
    """[runs, steps]."""
    autoencoders: dict[str, str]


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
        experiment, recipe = study.experiment, self.recipe
        is_limited = experiment.train_limit or experiment.limit
        if not self.may_shrink or (study.train.pairs.data == "official" and not is_limited):
            return recipe
        enough = math.floor(len(study.train.examples) * recipe.epochs / LEAST_STEPS)
        return replace(recipe, batch_size=min(recipe.batch_size, max(enough, _LEAST_BATCH)))

    def fit(self, study: Study, sites: Sequence[Site]) -> Fitted:
        study.test  # noqa: B018 (an emptied set is reported before the training, not after)
        if (self.n_features or 0) > (width := study.width(sites[0])):
            raise SteelyardError(f"A site of width {width} has no {self.n_features} features.")
        examples = [e for e in study.train.examples if study.objective.for_training(e)[1]]
        if not examples:
            raise SteelyardError(
                f"No pair of {study.train.pairs.origin} has an answer to train on."
            )
        method, recipe, seed = self.method, self.recipe_for(study), study.experiment.seed
        groups = list(_groups(study, method, sites, recipe))
        fitted = Fitted([], [], self.autoencoders.used)
        for number, runs in enumerate(groups, 1):
            learners = _learners(study, method, runs, recipe, self.autoencoders)
            trainer = Trainer(study.runner, study.objective, examples, learners, recipe, seed)
            key = [method.name, self.autoencoders.used] if self.is_built_in else None
            part = f" ({number} of {len(groups)})" * (len(groups) > 1)
            fitted.losses.extend(trainer.run(f"Training {method.name}{part}", key).T.tolist())
            with torch.no_grad():
                for site, learner in (item for run in learners for item in run.items()):
                    featurizer, indices = learner.finished()
                    fitted.interventions.append(
                        Intervention(site, moved(featurizer, "cpu"), indices)
                    )
        return fitted


def _groups(
    study: Study, method: Method, sites: Sequence[Site], recipe: Recipe
) -> Iterator[list[tuple[Site, ...]]]:
    """As many runs at once as memory allows, since they share the unpatched passes."""
    runs, width = runs_of(sites), max(map(study.width, sites))
    size = max(1, study.runner.budget // (4 * method.n_floats(width, recipe.features_at(width))))
    for first in range(0, len(runs), size):
        yield runs[first : first + size]


def _learners(
    study: Study,
    method: Method,
    runs: Sequence[tuple[Site, ...]],
    recipe: Recipe,
    autoencoders: Autoencoders,
) -> list[dict[Site, Learner]]:
    widths = {site: study.width(site) for run in runs for site in run}
    pairs = [example.tokens for example in study.train.examples]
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

    return [{site: method.learner(start(site)) for site in run} for run in runs]
