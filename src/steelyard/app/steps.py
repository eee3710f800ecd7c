"""Each benchmark as a step of the demo or of a model's report."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from steelyard import causal, circuits, humanlike, robustness
from steelyard.app.data import why_missing
from steelyard.app.survey import Step
from steelyard.causal.upstream_results import method_title
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.executor import Executor, LocalExecutor
from steelyard.core.result import Result
from steelyard.humanlike.running.exact import ThinksFirstError
from steelyard.models.generation import Backend
from steelyard.models.identity import Pinned


def circuits_step(
    model: Pinned,
    methods: Sequence[str],
    progress: bool,
    executor: Executor | None = None,
    **options: Any,
) -> Step:
    """On IOI. `options` are those of `run_grid`."""
    spec = model.spec

    def run(folder: Path) -> Result:
        result = circuits.run_grid(
            methods,
            "ioi",
            [spec.name],
            folder,
            all_cells=True,
            revision=spec.revision,
            device=str(spec.device),
            dtype=str(spec.dtype),
            executor=executor or LocalExecutor(),  # left open, to keep the model for the next step
            progress=progress,
            **options,
        )
        circuits.check_finished(result)
        return result

    return Step("circuits", spec.name, {"model": model.key, "methods": methods, **options}, run)


def causal_step(
    model: Pinned,
    experiment: causal.Experiment,
    method: str,
    progress: bool,
    executor: Executor | None = None,
) -> Step:
    def run(folder: Path) -> Result:
        own = model.load() if executor is None else model.spec
        if method == "full_vector":
            return causal.sweep(own, experiment, executor=executor, progress=progress)
        return causal.train(own, experiment, method, executor=executor, progress=progress).result

    return Step("causal", method_title(method), {"model": model.key, **asdict(experiment)}, run)


def robustness_step(
    model: Backend, label: str, progress: bool, *, reuse: bool = False, **options: Any
) -> Step:
    def run(folder: Path) -> Result:
        responses = _responses(model, folder)
        result = robustness.run(
            model, out=folder, responses=responses, reuse=reuse, progress=progress, **options
        )
        robustness.check_finished(result)
        return result

    key = {"model": dict(model.identity()), **options}
    return Step("robustness", label, key, run, kept=not model.describe().is_endpoint)


def humanlike_step(
    model: Backend, label: str, progress: bool, *, reuse: bool = False, **options: Any
) -> Step:
    """With exact probabilities, if the model gives them."""

    def run(folder: Path) -> Result:
        responses = _responses(model, folder)
        ask = partial(
            humanlike.run, model, out=folder, responses=responses, reuse=reuse, progress=progress
        )
        if hasattr(model, "continuations"):
            with suppress(ThinksFirstError):
                return ask(measure="exact", **options)
        return ask(measure="sampled", **options)

    key = {"model": dict(model.identity()), **options}
    return Step("humanlike", label, key, run, kept=hasattr(model, "continuations"))


def missing(dataset: str, what: str, instead: str) -> str | None:
    """What to tell the user if a dataset is not here and cannot be downloaded."""
    reason = why_missing(dataset)
    return reason and (
        f"{what} could not be had: {reason}. {instead} To have it, run `steelyard data fetch "
        f"{dataset}` where there is a network, and name that folder in {DATA_VARIABLE}."
    )


def missing_people() -> str | None:
    return missing(
        "humanlike-open",
        "The open human data",
        "So humanlikeness has effects on starter stimuli, and no similarity to people.",
    )


def _responses(model: Backend, folder: Path) -> Path | None:
    """Beside the steps' folders, so that a larger limit pays only for what it adds.

    A server's stay in the step's own folder, where a finished run is asked afresh.
    """
    return None if model.describe().is_endpoint else folder.parent / "responses"
