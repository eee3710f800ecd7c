"""A study's settings as provenance, and as the command that repeats it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from typing import Any, TypeVar

from steelyard.causal.autoencoders import Autoencoders
from steelyard.causal.data import Experiment, Inputs
from steelyard.causal.engine.plan import Tokens
from steelyard.causal.featurizers import Featurizer, Intervention, Subspace, check_intervention
from steelyard.causal.methods.learners import Method
from steelyard.causal.methods.registry import FULL_VECTOR, METHODS, SAE, choose_method
from steelyard.causal.methods.training import Course, Fitted, Fitting
from steelyard.causal.scoring import LinearModel
from steelyard.causal.sites import Head, Site, check_sites, choose_sites, runs_of, subsets_of
from steelyard.causal.study import Run, Study, measure, opened
from steelyard.causal.submissions.native import (
    ModelRecord,
    SiteRecord,
    check_destination,
    load_featurizer,
    model_record,
    save_cell,
    stored,
)
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Call, Executor
from steelyard.core.files import StrPath, existing
from steelyard.core.options import command_line
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result
from steelyard.core.units import Output, Store, Unit, cell_store, run_units
from steelyard.models.decoder import Model
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec


def provenance(study: Study, command: str | None, options: Mapping[str, Any]) -> Provenance:
    """`command` follows `steelyard causal`, and `options` are its own flags."""
    experiment, model, pairs = study.experiment, study.model, study.inputs.test
    files = {"train_data": experiment.train_data, "coefficients": experiment.coefficients}
    named = {k: os.fspath(v) for k, v in files.items() if isinstance(v, str | os.PathLike)}
    settings = {
        "variable": study.variable,
        "limit": experiment.limit,
        "train_limit": experiment.train_limit,
        "sets": ",".join(pairs.totals),
        "filter": experiment.filter,
        "balance": study.balances(pairs) if study.task.asked else None,
        "new_tokens": study.task.new_tokens,
        **named,
        **options,
    }
    switches = {"filter": None, "no_filter": not experiment.filter}
    switches |= {"balance": experiment.balance, "no_balance": experiment.balance is False}
    record = Provenance(
        model=model.name,
        model_commit=model.commit,
        task=study.task.name,
        data=pairs.data,
        data_hash=pairs.hash,
        split=pairs.split,
        protocol=experiment.protocol,  # type: ignore[arg-type]
        settings=settings,
        seed=experiment.seed,
        dtype=model.dtype_name,
        device=str(model.decoder.device),
    )
    in_memory = (
        not (model.reloadable and pairs.data and isinstance(experiment.task, str))
        or experiment.positions
        or any(value is not None and name not in named for name, value in files.items())
    )
    if command and not in_memory:
        first = {"model": model.name, "revision": model.commit}
        first |= record.model_dump(include={"task", "data", "split"})
        last = record.model_dump(include={"protocol", "seed", "dtype", "device"})
        record.command = command_line(["causal", command], first | settings | switches | last)
    return record


_FEW = 0.05


def sweep(
    model: Model | ModelSpec,
    experiment: Experiment,
    *,
    layers: Iterable[int] | None = None,
    positions: Iterable[str] | None = None,
    heads: Iterable[Head] | None = None,
    search: bool = False,
    batch_size: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Result:
    """Swap the whole vector at each site.

    Args:
        layers, positions: of the residual stream; by default all.
        heads: (layer, head) sites, patched together. IOI has MIB's four by default.
        search: score every subset of the heads.
        batch_size: pairs run at once, which changes only speed and memory.
        executor: runs the sweep, in one piece, since all sites share the unpatched runs.
    """
    inputs = Inputs(experiment, model.name)
    sites = choose_sites(inputs.task, *shape_of(model), layers, positions, heads)
    runs = subsets_of(sites) if search else runs_of(sites)

    def swept(study: Study) -> Result:
        scores, details = measure(study, [tuple(map(Intervention, run)) for run in runs], {})
        options = site_flags(sites) | {"search": search}
        return result_of(study, "full_vector", scores, details, "sweep", options)

    if executor is not None:
        return Spread(executor, model, inputs, sites, batch_size, progress).once(swept)
    with opened(model, inputs, sites, batch_size, progress) as study:
        return swept(study)


def evaluate(
    model: Model | ModelSpec,
    experiment: Experiment,
    interventions: Iterable[Intervention],
    *,
    method: str = "submission",
    baselines: bool = True,
    batch_size: int | None = None,
    progress: bool = True,
) -> Result:
    """Score each residual site alone, or all the heads together.

    Args:
        method: the interventions' name in the Result.
        baselines: also score, at each site, the full vector and a random subspace with as many
            dimensions as the intervention has features.
    """
    inputs, given = Inputs(experiment, model.name), list(interventions)
    sites = [intervention.site for intervention in given]
    check_sites(inputs.task, sites, *shape_of(model))
    with opened(model, inputs, sites, batch_size, progress) as study:
        scores, details = compared(study, given, baselines=baselines)
        return result_of(study, method, scores, details, None, site_flags(sites))


def compared(
    study: Study,
    interventions: Sequence[Intervention],
    *,
    baselines: bool,
    unseen: Sequence[Sequence[float]] = (),
) -> tuple[dict[str, Any], dict[str, Any]]:
    by_site = {intervention.site: intervention for intervention in interventions}
    runs: list[Run] = [tuple(map(by_site.__getitem__, run)) for run in runs_of(by_site)]
    for intervention in interventions:
        check_intervention(intervention, study.probe(intervention.site))
    others = {
        "control": [tuple(_control(study, own) for own in run) for run in runs if baselines],
        "full_vector": [tuple(Intervention(own.site) for own in run) for run in runs],
    }
    return measure(study, runs, others if baselines else {}, unseen)


def shape_of(model: Model | ModelSpec) -> tuple[int, int]:
    """Its layers and heads, without loading weights."""
    if isinstance(model, Model):
        return model.decoder.n_layers, model.decoder.n_heads
    config = model.check()
    if not hasattr(config, "num_hidden_layers"):
        raise SteelyardError(f"{model.name} belongs to the circuit track.")
    return config.num_hidden_layers, config.num_attention_heads


def site_flags(sites: Sequence[Site]) -> dict[str, str]:
    def listed(values: Iterable[object]) -> str:
        return ",".join(map(str, dict.fromkeys(values)))

    positions = {"positions": listed(site.position for site in sites)}
    if sites[0].head is None:
        return {"layers": listed(site.layer for site in sites)} | positions
    return {"heads": listed(f"{site.layer}.{site.head}" for site in sites)} | positions


def result_of(
    study: Study,
    method: str,
    scores: dict[str, Any],
    details: Mapping[str, Any],
    command: str | None,
    options: Mapping[str, Any],
) -> Result:
    return Result(
        benchmark="causal",
        scores=scores,
        details={"method": method, **details, "warnings": study.warnings},
        provenance=provenance(study, command, options),
    )


def mark_trained_on(result: Result, share: float) -> None:
    """Say in a Result that this share of its pairs was trained on, unless that is only a few."""
    if share > _FEW:
        message = (
            f"{share:.0%} of the scored pairs were also trained on, so the scores are too good. "
            "Score other rows than those of --train-data."
        )
        result.details["trained_on"] = share
        result.details["warnings"].append(warn(message))


def _control(study: Study, intervention: Intervention) -> Intervention:
    site, width = intervention.site, study.width(intervention.site)
    n_features = min(width, intervention.n_swapped(study.probe(site)))
    if n_features in (0, width):
        return Intervention(site, indices=None if n_features else [])
    return Intervention(site, Subspace.random(width, n_features, study.generator(site, "control")))


T = TypeVar("T")


class Spread:
    def __init__(
        self,
        executor: Executor,
        model: Model | ModelSpec,
        inputs: Inputs,
        sites: Sequence[Site],
        batch_size: int | None,
        progress: bool,
    ) -> None:
        if isinstance(model, Model):
            raise SteelyardError("An executor loads the model itself, so give it a ModelSpec.")
        self._executor, self._model, self._inputs = executor, pin(model), inputs
        self._sites, self._progress = sites, progress
        # Read here, so that the rows travel with the work.
        needs_training = inputs.task.rivals and inputs.experiment.coefficients is None
        _ = inputs.test, inputs.validation, needs_training and inputs.train
        self._within = partial(_within, self._model, inputs, sites, batch_size, progress)
        self._reads = existing(model.name, inputs.experiment.coefficients)

    def once(self, work: Callable[[Study], T]) -> T:
        call = Call(partial(self._within, work), self._reads, device=self._model.device)
        return next(self._executor.map([call]))

    def training_units(self, fitting: Fitting) -> list[Unit]:
        """Heads are trained together, and the positions of one layer share their unpatched runs."""
        if not fitting.is_built_in:
            raise SteelyardError("Only the built-in methods can be trained through an executor.")
        inputs, pattern = self._inputs, fitting.autoencoders.pattern
        key = {
            "model": self._model.key,
            "experiment": repr(inputs.experiment),
            "pairs": [inputs.train.hash, inputs.test.hash],
            "method": [fitting.method.name, repr(fitting.recipe), fitting.may_shrink, pattern],
        }
        units = []
        for layer, group in groupby(self._sites, lambda s: s.layer if s.head is None else None):
            sites = list(group)
            own = existing(pattern and pattern.replace("{layer}", str(layer)))
            units.append(
                Unit(
                    f"Training {fitting.method.name}" + f" at layer {layer}" * (layer is not None),
                    key | {"sites": list(map(str, sites))},
                    partial(self._within, partial(_fit, fitting, sites)),
                    reads=[*self._reads, *own],
                    device=self._model.device,
                )
            )
        return units

    def fit(self, units: Sequence[Unit], store: Store) -> Fitted:
        outcomes = run_units(units, store, self._executor, progress=self._progress)
        fitted = Fitted([], [], {}, [])
        for outcome in sorted(outcomes, key=lambda outcome: outcome.index):
            if outcome.failure is not None:
                raise SteelyardError(outcome.failure)
            for name, written in outcome.value["sites"].items():
                record = SiteRecord.model_validate(written)
                featurizer = load_featurizer(record, outcome.files.get(name))
                fitted.interventions.append(
                    Intervention(Site.parse(name), featurizer, record.indices)
                )
            for losses, checks in outcome.value["courses"]:
                fitted.courses.append(Course(losses, dict(checks)))
            fitted.unseen.extend(outcome.value["unseen"])
            fitted.autoencoders.update(outcome.value["autoencoders"])
        return fitted


def _within(
    model: Pinned,
    inputs: Inputs,
    sites: Sequence[Site],
    batch_size: int | None,
    progress: bool,
    work: Callable[[Study], T],
) -> T:
    with opened(model.load(), inputs, sites, batch_size, progress) as study:
        study.outputs = _outputs(model.key, inputs.task.new_tokens)
        return work(study)


@lru_cache(maxsize=1)
def _outputs(model: object, new_tokens: int) -> dict[Tokens, Tokens]:
    """So that a worker filters the pairs once for all of its units."""
    return {}


def _fit(fitting: Fitting, sites: Sequence[Site], study: Study) -> Output:
    fitted = fitting.fit(study, sites)
    kept = {str(own.site): stored(own) for own in fitted.interventions}
    value: dict[str, Any] = {"unseen": fitted.unseen, "autoencoders": fitted.autoencoders}
    value["courses"] = [(course.losses, [*course.held_out.items()]) for course in fitted.courses]
    value["sites"] = {name: record.model_dump() for name, (record, _) in kept.items()}
    files = {name: content for name, (record, content) in kept.items() if record.tensors}
    return Output(value, files)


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
