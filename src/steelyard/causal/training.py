"""Training a featurizer at each site, and scoring it beside its controls."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from steelyard.causal.evaluation import compared, mark_trained_on, result_of, shape_of, site_flags
from steelyard.causal.experiment import Experiment
from steelyard.causal.featurizers.featurizer import Featurizer, Intervention
from steelyard.causal.featurizers.sae_sources import Autoencoders
from steelyard.causal.inputs import Inputs
from steelyard.causal.linear_model import LinearModel
from steelyard.causal.methods.fitting import Fitted, Fitting
from steelyard.causal.methods.method import Method
from steelyard.causal.methods.registry import FULL_VECTOR, METHODS, SAE, choose_method
from steelyard.causal.placing import Head, choose_sites
from steelyard.causal.spreading import Spread
from steelyard.causal.study import Study, opened
from steelyard.causal.submissions.manifest import ModelRecord
from steelyard.causal.submissions.native import check_destination, model_record, save_cell
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath
from steelyard.core.progress import note
from steelyard.core.result import Result
from steelyard.core.units import cell_store
from steelyard.models.decoder import Model
from steelyard.models.loading import ModelSpec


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
    executor: Executor | None = None,
    progress: bool = True,
) -> Trained:
    """Train at each site, as `sweep` chooses them, then score as `evaluate` does.

    Args:
        method: `das`, `dbm`, `dbm-pca`, `dbm-svd`, `dbm-sae`, `nonlinear`, `full_vector`, a Method,
            or a featurizer of your own, over whose features a mask is learnt.
        epochs, batch_size, learning_rate, n_features, penalty: in place of the task's `Recipe`.
            Without `epochs`, each site is trained for as long as the loss on a held-out fifth of
            the training rows falls. MIB's own cells and the upstream protocol keep MIB's epochs.
        sae: a file, folder or hub path, in which `{layer}` stands for the layer.
        eval_batch_size: pairs run at once, which changes only speed and memory.
        out: a submission folder to add the featurizers to.
        executor: trains the layers side by side. The model must then be a ModelSpec.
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
    fitting = chosen and Fitting(
        chosen,
        chosen is METHODS.built_in.get(name),
        recipe,
        batch_size is None,
        n_features,
        autoencoders,
    )
    fitted = Fitted(list(map(Intervention, sites)), [], {}, [])

    def save(record: ModelRecord, coefficients: LinearModel | None) -> None:
        if out is not None:
            cell = save_cell(
                out,
                task=inputs.task.name,
                variable=inputs.variable,
                method=name,
                model=record,
                interventions=fitted.interventions,
                coefficients=coefficients,
                protocol=experiment.protocol,
                trained_on=inputs.trained_on if fitting else (),
            )
            if progress:
                note(f"Saved the featurizers to {cell}")

    def score(study: Study) -> tuple[Result, ModelRecord, LinearModel | None]:
        options: dict[str, Any] = {"method": name} | site_flags(sites)
        if fitting:
            used = fitting.recipe_for(study)
            options |= asdict(used) | {"n_features": used.features_at(study.width(sites[0]))}
            del options["mib_epochs"]
        options |= {"sae": autoencoders.pattern, "out": out and os.fspath(out)}
        scores, details = compared(
            study, fitted.interventions, baselines=True, unseen=fitted.unseen
        )
        details["training"] = fitting and _record(study, fitted)
        command = "train" if isinstance(method, str) else None
        result = result_of(study, name, scores, details, command, options)
        return result, model_record(study.model), study.linear_model

    if executor is None:
        with opened(model, inputs, sites, eval_batch_size, progress) as study:
            fitted = fitting.fit(study, sites) if fitting else fitted
            save(model_record(study.model), study.linear_model)
            result, _, coefficients = score(study)
    else:
        spread = Spread(executor, model, inputs, sites, eval_batch_size, progress)
        units = spread.training_units(fitting) if fitting else []
        with cell_store() as store:
            fitted = spread.fit(units, store) if units else fitted
            result, record, coefficients = spread.once(score)
            save(record, coefficients)
            store.forget(units)
    if fitting and not fitted.unseen:
        mark_trained_on(result, inputs.test.share_among(inputs.trained_on))
    return Trained(fitted.interventions, coefficients, result)


def _record(study: Study, fitted: Fitted) -> dict[str, Any]:
    return {
        "data_hash": study.train.pairs.hash,
        "sets": study.train.counts(),
        "steps": max(len(course.losses) for course in fitted.courses),
        "losses": [course.losses for course in fitted.courses],
        "held_out_losses": [list(map(list, c.held_out.items())) for c in fitted.courses],
        "autoencoders": fitted.autoencoders,
    }
