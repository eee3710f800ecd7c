"""Sweeps the full vector, trains featurizers, or scores given ones.

Each sets up a `Study` of the model and the data, measures interventions in it, and gives a Result.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from steelyard.causal import cell_format
from steelyard.causal.autoencoders import Autoencoders
from steelyard.causal.cells import ModelShape
from steelyard.causal.data import Experiment, ExperimentData
from steelyard.causal.featurizers import Featurizer, Intervention, check_intervention, tensors_of
from steelyard.causal.methods.registry import SAE, Method, choose_method
from steelyard.causal.methods.training import LossCurve, MethodTrainer, TrainedSites
from steelyard.causal.options import (
    FULL_VECTOR,
    ExperimentOptions,
    RecipeOptions,
    SiteOptions,
    StudyOptions,
    SweepOptions,
    TrainOptions,
)
from steelyard.causal.own_featurizers import rebuild
from steelyard.causal.results import CausalResult, CellDetails
from steelyard.causal.scoring import LinearModel
from steelyard.causal.sites import (
    RESIDUAL,
    Site,
    check_mibs,
    check_sites,
    choose_sites,
    layer_of,
    runs_of,
    spell,
    subsets_of,
)
from steelyard.causal.study import Study, StudySetup
from steelyard.causal.tasks.registry import own_task
from steelyard.causal.tasks.task import CausalTask
from steelyard.causal.upstream import write_upstream_results
from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import check_name, existing
from steelyard.core.options import DECLARED, accepts
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Score
from steelyard.core.units import Output, Unit, UnitOutcome, cell_store, run_units
from steelyard.models.decoder import Model
from steelyard.models.devices import device_name
from steelyard.models.loading import ModelSpec, empty_model, model_from

_NEGLIGIBLE_OVERLAP = 0.05


@accepts(SweepOptions)
def sweep(
    model: Model | ModelSpec | str = DECLARED,
    experiment: Experiment | None = None,
    *,
    options: SweepOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> CausalResult:
    """Swap the whole hidden vector at each site, and score each swap.

    Args:
        experiment: the task, variable and data. They may be given as keywords instead.
        executor: runs the sweep, in one piece, since all sites share the unpatched runs.
    """
    setup = _set_up(options, experiment, options.batch_size, progress)
    runs = subsets_of(setup.sites) if options.search else runs_of(setup.sites)
    with remote(executor, options.cluster) as executor:
        options = options.replace(cluster=None)  # a Dask client cannot be sent to its workers

        def score(study: Study) -> CausalResult:
            measured = study.measure([tuple(map(Intervention, run)) for run in runs], FULL_VECTOR)
            return _result(study, measured, "sweep", options)

        result = setup.run(score, executor)
    _write_mib_results(result, options, progress)
    return result


@dataclass(frozen=True)
class Trained:
    """What `train` returns: the interventions that it found, IOI's linear model, and the scores."""

    interventions: Sequence[Intervention] = field(repr=False)
    linear_model: LinearModel | None
    result: CausalResult


@accepts(TrainOptions)
def train(
    model: Model | ModelSpec | str = DECLARED,
    experiment: Experiment | None = None,
    method: str | Method | Featurizer = DECLARED,
    *,
    options: TrainOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> Trained:
    """Train a featurizer at each site, then score it beside a random subspace and the full vector.

    Args:
        experiment: the task, variable and data. They may be given as keywords instead.
        method: a method's name, a `Method`, a featurizer over whose features to learn a mask, or
            either of those two as `file.py:NAME`.
        executor: trains the layers side by side. The model must then not be loaded yet.
    """
    chosen = choose_method(method)
    setup = _set_up(options, experiment, options.eval_batch_size, progress)
    inputs, sites, name = setup.inputs, setup.sites, chosen.name if chosen else FULL_VECTOR
    autoencoders = Autoencoders(options.sae and os.fspath(options.sae), setup.model.name)
    if chosen is SAE:
        autoencoders.check(sites)
    elif options.sae is not None:
        raise SteelyardError("Sparse autoencoders are for --method dbm-sae.")
    if options.out is not None:
        names = inputs.task.name, inputs.variable, name, setup.model.name
        cell_format.check_cell(options.out, *names, sites)
        if inputs.experiment.protocol == "upstream":
            check_mibs(sites, "Save it under the corrected protocol, for use in Steelyard.")
    trainer = chosen and MethodTrainer(chosen, options.part(RecipeOptions), autoencoders)
    trained = TrainedSites(list(map(Intervention, sites)))
    command = "train" if isinstance(method, str) else None

    def save(record: cell_format.ModelRecord, coefficients: LinearModel | None) -> None:
        if options.out is not None:
            cell = cell_format.save_cell(
                options.out,
                task=inputs.task.name,
                variable=inputs.variable,
                method=name,
                model=record,
                interventions=trained.interventions,
                coefficients=coefficients,
                protocol=inputs.experiment.protocol,
                trained_on=inputs.trained_on if trainer else (),
            )
            if progress:
                note(f"Saved the featurizers to {cell}")

    def score(study: Study) -> tuple[CausalResult, cell_format.ModelRecord, LinearModel | None]:
        scores, details = study.compare(trained.interventions, name, unseen=trained.unseen)
        details["training"] = trained.record(study) if trainer else None
        recipe: dict[str, Any] = dict.fromkeys(RecipeOptions.model_fields)
        if trainer:
            used = trainer.recipe_for(study)
            size, *others = {used.features_at(study.width(site)) for site in sites}
            recipe = asdict(used) | {"n_features": options.n_features if others else size}
            del recipe["mib_epochs"]
        result = _result(study, (scores, details), command, options, method=name, **recipe)
        return result, cell_format.model_record(study.model), study.linear_model

    with ExitStack() as stack:
        executor = stack.enter_context(remote(executor, options.cluster))
        options = options.replace(cluster=None)  # a Dask client cannot be sent to its workers
        if executor is None:
            study = stack.enter_context(setup.open())
            if trainer:
                _check_before_training(study, trainer, saves=options.out is not None)
                trained = trainer.train(study, sites)
            save(cell_format.model_record(study.model), study.linear_model)
            result, _, coefficients = score(study)
        else:
            setup, store = setup.for_workers(), stack.enter_context(cell_store())
            if units := _training_units(setup, trainer) if trainer else []:
                trained = _gather(run_units(units, store, executor, progress=progress))
            result, record, coefficients = setup.run(score, executor)
            save(record, coefficients)
            store.forget(units)
    if trainer and not trained.unseen:
        mark_trained_on(result, inputs.test.share_among(inputs.trained_on))
    _write_mib_results(result, options, progress)
    return Trained(trained.interventions, coefficients, result)


def evaluate(
    model: Model | ModelSpec | str,
    experiment: Experiment,
    interventions: Iterable[Intervention],
    *,
    method: str = "submission",
    baselines: bool = True,
    batch_size: int | None = None,
    progress: bool = True,
) -> CausalResult:
    """Score given interventions: each site alone, but heads or the sites of a `joint` together.

    Args:
        method: the name of the interventions in the Result.
        baselines: also score, at each site, the full vector and a random subspace with as many
            dimensions as the intervention has features.
        batch_size: the number of pairs to run at once, which changes only speed and memory.
    """
    options, given = StudyOptions(model=model, batch_size=batch_size), list(interventions)
    sites = [intervention.site for intervention in given]
    with _set_up(options, experiment, batch_size, progress, sites).open() as study:
        return _result(study, study.compare(given, method, baselines=baselines), None, options)


def mark_trained_on(result: CausalResult, share: float) -> None:
    """Record and warn that this share of the scored pairs was trained on, unless it is small."""
    if share > _NEGLIGIBLE_OVERLAP:
        message = (
            f"{share:.0%} of the scored pairs were also trained on, so the scores are too good. "
            "Score other rows than those of --train-data."
        )
        result.details["trained_on"] = share
        result.details["warnings"].append(warn(message))


def _set_up(
    options: StudyOptions,
    experiment: Experiment | None,
    batch_size: int | None,
    progress: bool,
    sites: list[Site] | None = None,
) -> StudySetup:
    """Check all that can be checked without the model's weights."""
    named = options.model_fields_set & ExperimentOptions.model_fields.keys()
    changes = {name: getattr(options, name) for name in named}
    experiment = Experiment(**changes) if experiment is None else experiment.replace(**changes)
    model = model_from(options, "causal")
    inputs = ExperimentData(experiment, model.name)
    if isinstance(model, Model):
        shape = ModelShape.of(model.network)
    elif hasattr(config := model.check(), "model_type"):
        shape = cell_format.shape_of(empty_model(config))
    else:
        raise SteelyardError(f"{model.name} belongs to the circuit track.")
    size = shape.n_layers, shape.n_heads
    if sites is None:
        sites = choose_sites(inputs.task, *size, options.part(SiteOptions))
    else:
        check_sites(inputs.task, sites, *size)
    check_name(options.mib_results, "a folder")
    cell_format.check_destination(options.mib_results)
    if options.mib_results is not None:
        check_mibs(sites, "Leave out --mib-results.")
    return StudySetup(model, inputs, sites, batch_size, progress)


def _check_before_training(study: Study, trainer: MethodTrainer, *, saves: bool) -> None:
    """Refuse now what scoring or saving would refuse after the training."""
    _ = study.test, len(runs_of(study.sites)) > 1 and study.validation
    shape = cell_format.model_record(study.model).shape if saves else None
    for site in study.sites:
        if shape and study.width(site) > cell_format.MAX_TOKENS * shape.d_model:
            raise SteelyardError(
                f"Cannot save {site}: a position may join {cell_format.MAX_TOKENS} tokens at most."
            )
    first: dict[type, Featurizer] = {}
    for item in () if trainer.is_built_in else trainer.untrained(study, study.sites):
        check_intervention(item, study.probe(item.site))
        if shape and (record := cell_format.serialise(item, shape)[0]).own:
            # All sites will be loaded with the one object that the user names.
            code = first.setdefault(type(item.featurizer), item.featurizer)
            try:
                rebuild(record.own, tensors_of(item.featurizer), code)
            except SteelyardError as error:
                raise SteelyardError(
                    f"Cannot save {item.site} beside sites whose module has other shapes. {error}"
                ) from error


def _result(
    study: Study,
    measured: tuple[dict[str, Score], CellDetails],
    command: str | None,
    options: StudyOptions,
    **used: Any,
) -> CausalResult:
    """Add the provenance, with the value that each option turned out to have."""
    experiment, model, pairs = study.experiment, study.model, study.inputs.test
    facts = dict(experiment) | {
        "model": model.name,
        "model_commit": model.commit,
        "dtype": model.dtype_name,
        "device": device_name(model),
        "data": pairs.data,
        "data_hash": pairs.hash,
        "split": pairs.split,
        "sets": list(pairs.totals),
        "new_tokens": study.task.new_tokens,
        **_site_flags(study.sites, options),
        "settings": {"balance": study.balances(pairs) if study.task.asked else None},
    }
    is_on_disk = model.reloadable and isinstance(experiment.data, str | os.PathLike)
    in_memory = experiment.positions or isinstance(experiment.task, CausalTask)
    is_spelled = not (options.positions or options.sites) or _has_plain_positions(study.sites)
    words = ["causal", command] if command and is_on_disk and is_spelled and not in_memory else None
    # The command has the task's file, if there is one, and the record has its name.
    facts["task"] = str(experiment.task) if own_task(experiment.task) else study.task.name
    provenance = Provenance.of(words, options, **facts, **used)
    provenance.task = study.task.name
    return CausalResult(
        benchmark="causal", scores=measured[0], details=measured[1], provenance=provenance
    )


def _site_flags(sites: Sequence[Site], options: SiteOptions) -> dict[str, str | None]:
    """Give the values of the options that choose these same sites."""

    def listed(values: Iterable[object]) -> str:
        return ",".join(map(str, dict.fromkeys(values)))

    flags: dict[str, str | None] = dict.fromkeys(("layers", "heads", "components", "sites"))
    if options.sites or any(site.joint and not options.window for site in sites):
        return flags | {"sites": listed(map(spell, runs_of(sites))), "positions": None}
    if sites[0].head is not None:
        flags["heads"] = listed(f"{site.layer}.{site.head}" for site in sites)
    else:
        flags["layers"] = listed(sorted(site.layer for site in sites))
    if any(site.component != RESIDUAL for site in sites):
        flags["components"] = listed(site.component for site in sites)
    positions = listed(site.position for site in sites)
    return flags | {"positions": positions if _has_plain_positions(sites) else None}


def _has_plain_positions(sites: Sequence[Site]) -> bool:
    """Say whether the command line can name the positions, which it separates by such marks."""
    return not any(re.search(r"[\s,;+]", site.position) for site in sites)


def _write_mib_results(result: CausalResult, options: StudyOptions, progress: bool) -> None:
    if options.mib_results is not None:
        file = write_upstream_results(result, options.mib_results)
        if progress:
            note(f"Wrote MIB's result file {file}")


def _training_units(setup: StudySetup, trainer: MethodTrainer) -> list[Unit]:
    """Make a unit for each layer, whose positions share their unpatched runs, or one for heads."""
    if not trainer.is_built_in:
        raise SteelyardError("Only the built-in methods can be trained through an executor.")
    name, pattern = trainer.method.name, trainer.autoencoders.pattern
    key = {"train": setup.inputs.train.key, "method": [name, trainer.changes.key()]}
    units = []
    for layer, runs in groupby(runs_of(setup.sites), layer_of):
        sites = [site for run in runs for site in run]
        layers = sorted({site.layer for site in sites}) if trainer.method is SAE else []
        sae = list(map(trainer.autoencoders.identify, layers))
        units.append(
            setup.unit(
                f"Training {name}" + f" at layer {layer}" * (layer is not None),
                key | {"sites": list(map(str, sites)), "sae": sae},
                partial(_train_unit, trainer, sites),
                existing(*(pattern and pattern.replace("{layer}", str(at)) for at in layers)),
            )
        )
    return units


def _train_unit(trainer: MethodTrainer, sites: Sequence[Site], study: Study) -> Output:
    trained = trainer.train(study, sites)
    shape = cell_format.model_record(study.model).shape
    stored = {str(item.site): cell_format.serialise(item, shape) for item in trained.interventions}
    value: dict[str, Any] = {"unseen": trained.unseen, "autoencoders": trained.autoencoders}
    value["curves"] = [(curve.losses, [*curve.held_out.items()]) for curve in trained.curves]
    value["sites"] = {name: record.model_dump() for name, (record, _) in stored.items()}
    return Output(value, {name: data for name, (record, data) in stored.items() if record.tensors})


def _gather(outcomes: Iterable[UnitOutcome]) -> TrainedSites:
    trained = TrainedSites()
    for outcome in sorted(outcomes, key=lambda outcome: outcome.index):
        if outcome.failure is not None:
            raise SteelyardError(outcome.failure)
        for name, written in outcome.value["sites"].items():
            record = cell_format.SiteRecord.model_validate(written)
            featurizer = cell_format.load_featurizer(record, outcome.files.get(name))
            trained.interventions.append(Intervention(Site.parse(name), featurizer, record.indices))
        trained.curves += [
            LossCurve(losses, dict(held)) for losses, held in outcome.value["curves"]
        ]
        trained.unseen += outcome.value["unseen"]
        trained.autoencoders |= outcome.value["autoencoders"]
    return trained
