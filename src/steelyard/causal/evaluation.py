"""Scoring interventions: given ones beside their controls, or the full vector at every site."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from steelyard.causal.experiment import Experiment
from steelyard.causal.featurizers.checks import check_intervention
from steelyard.causal.featurizers.featurizer import Intervention
from steelyard.causal.featurizers.linear import Subspace
from steelyard.causal.inputs import Inputs
from steelyard.causal.measuring import Run, measure
from steelyard.causal.placing import Head, check_sites, choose_sites, runs_of, subsets_of
from steelyard.causal.records import provenance
from steelyard.causal.sites import Site
from steelyard.causal.spreading import Spread
from steelyard.causal.study import Study, opened
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.result import Result
from steelyard.models.decoder import Model
from steelyard.models.loading import ModelSpec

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
