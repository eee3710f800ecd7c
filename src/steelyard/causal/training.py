"""Training a featurizer at each site, and scoring it beside its controls."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from steelyard.causal.evaluation import compared, opened, result_of, shape_of, site_flags
from steelyard.causal.experiment import Experiment
from steelyard.causal.featurizers.featurizer import Featurizer, Intervention, moved
from steelyard.causal.featurizers.sae_sources import Autoencoders
from steelyard.causal.inputs import Inputs
from steelyard.causal.linear_model import LinearModel
from steelyard.causal.methods.method import Learner, Method, Start
from steelyard.causal.methods.moments import measure_moments
from steelyard.causal.methods.optimising import Trainer
from steelyard.causal.methods.registry import FULL_VECTOR, METHODS, SAE, choose_method
from steelyard.causal.placing import Head, choose_sites, runs_of
from steelyard.causal.sites import Site
from steelyard.causal.study import Study
from steelyard.causal.submissions.native import check_destination, save_cell
from steelyard.causal.tasks.task import Recipe
from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath
from steelyard.core.progress import note
from steelyard.core.result import Result
from steelyard.models.loading import ModelSpec
from steelyard.models.model import Model

LEAST_STEPS = 40
"""MIB's batch sizes suit its full data. On less, the default batch shrinks to give this many."""
_LEAST_BATCH = 8


@dataclass(frozen=True)
class Trained:
    interventions: Sequence[Intervention]
    linear_model: LinearModel | None
    result: Result


def train(
    model: Model | ModelSpec,
    experiment: Experiment,
    method: str | Method | Featurizer = "das",
    *,
    layers: Iterable[int] | None = None,
    positions: Iterable[str] | None = None,
    heads: Iterable[Head] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    n_features: int | None = None,
    penalty: float | None = None,
    sae: StrPath | None = None,
    out: StrPath | None = None,
    eval_batch_size: int | None = None,
    progress: bool = True,
) -> Trained:
    """Train at each site, as `sweep` chooses them, then score as `evaluate` does.

    Args:
        method: `das`, `dbm`, `dbm-pca`, `dbm-svd`, `dbm-sae`, `nonlinear`, `full_vector`, a Method,
            or a featurizer of your own, over whose features a mask is learnt.
        epochs, batch_size, learning_rate, n_features, penalty: in place of the task's `Recipe`.
        sae: a file, folder or hub path, in which `{layer}` stands for the layer.
        eval_batch_size: pairs run at once, which changes only speed and memory.
        out: a submission folder to add the featurizers to.
    """
    chosen, inputs = choose_method(method), Inputs(experiment, model.name)
    name = FULL_VECTOR if chosen is None else chosen.name
    sites = choose_sites(inputs.task, *shape_of(model), layers, positions, heads)
    changes = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    changes |= {"n_features": n_features, "penalty": penalty}
    given: dict[str, Any] = {key: value for key, value in changes.items() if value is not None}
    recipe = replace(inputs.task.recipe(inputs.variable), **given)
    autoencoders = Autoencoders(None if sae is None else os.fspath(sae), model.name)
    if chosen is SAE:
        autoencoders.check(sites)
    elif sae is not None:
        raise SteelyardError("Sparse autoencoders are for --method dbm-sae.")
    if out is not None:
        check_destination(out)
    overlap = inputs.overlap if chosen else 0

    with opened(model, inputs, sites, eval_batch_size, progress) as study:
        study.test  # noqa: B018 (an emptied set is reported before the training, not after)
        if overlap > 0.05:
            study.warn(
                f"{overlap:.0%} of the scored pairs were also trained on, so the scores are too "
                "good. Give --train-data, or a folder with a train and a test file."
            )
        interventions: list[Intervention] = list(map(Intervention, sites))
        options: dict[str, Any] = {"method": name} | site_flags(sites)
        record = None
        if chosen is not None:
            if batch_size is None:
                recipe = _for_the_data(recipe, study)
            if n_features is not None and n_features > (width := study.width(sites[0])):
                raise SteelyardError(f"A site of width {width} has no {n_features} features.")
            interventions, record = _learn(study, chosen, sites, recipe, autoencoders)
            options |= asdict(recipe) | {"n_features": recipe.features_at(study.width(sites[0]))}
        if out is not None:
            cell = save_cell(
                out,
                task=study.task.name,
                variable=study.variable,
                method=name,
                model=study.model,
                interventions=interventions,
                coefficients=study.linear_model,
                protocol=experiment.protocol,
            )
            if progress:
                note(f"Saved the featurizers to {cell}")
        scores, details = compared(study, interventions, baselines=True)
        options |= {"sae": autoencoders.pattern, "out": out and os.fspath(out)}
        command = "train" if isinstance(method, str) else None
        result = result_of(study, name, scores, details | {"training": record}, command, options)
        return Trained(interventions, study.linear_model, result)


def _for_the_data(recipe: Recipe, study: Study) -> Recipe:
    experiment = study.experiment
    if study.train.pairs.data == "official" and not (experiment.train_limit or experiment.limit):
        return recipe
    enough = math.floor(len(study.train.examples) * recipe.epochs / LEAST_STEPS)
    return replace(recipe, batch_size=min(recipe.batch_size, max(enough, _LEAST_BATCH)))


def _learn(
    study: Study, method: Method, sites: Sequence[Site], recipe: Recipe, autoencoders: Autoencoders
) -> tuple[list[Intervention], dict[str, Any]]:
    examples = [e for e in study.train.examples if study.objective.for_training(e)[1]]
    if not examples:
        raise SteelyardError(f"No pair of {study.train.pairs.origin} has an answer to train on.")
    groups = list(_groups(study, method, sites, recipe))
    interventions, losses = [], []
    for number, runs in enumerate(groups, 1):
        learners = _learners(study, method, runs, recipe, autoencoders)
        trainer = Trainer(
            study.runner, study.objective, examples, learners, recipe, study.experiment.seed
        )
        # A user's own method may have changed between runs, so it always starts again.
        key = [method.name, autoencoders.used] if method is METHODS.get(method.name) else None
        part = f" ({number} of {len(groups)})" * (len(groups) > 1)
        losses += trainer.run(f"Training {method.name}{part}", key).T.tolist()
        with torch.no_grad():
            for site, learner in (item for run in learners for item in run.items()):
                featurizer, indices = learner.finished()
                interventions.append(Intervention(site, moved(featurizer, "cpu"), indices))
    return interventions, {
        "data_hash": study.train.pairs.hash,
        "sets": study.train.counts(),
        "steps": len(losses[0]),
        "losses": losses,
        "autoencoders": autoencoders.used,
    }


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
