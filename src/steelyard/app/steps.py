"""Each benchmark as a resumable step of the demo or of a report on one model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from steelyard import causal, circuits, humanlike, robustness
from steelyard.app.results import SurveyPart
from steelyard.causal.upstream import method_title
from steelyard.core.executor import Executor, LocalExecutor
from steelyard.core.files import make_folder
from steelyard.core.hashing import digest, safe_name
from steelyard.core.result import Result
from steelyard.core.runs import RESULT
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.humanlike.measures import ThinksFirstError
from steelyard.models.generation import Backend, ProbabilityBackend
from steelyard.models.identity import Pinned


@dataclass(frozen=True)
class SurveyStep:
    """One run of one benchmark."""

    benchmark: str
    label: str
    """The name of the method or the model."""
    key: Mapping[str, Any]
    """All that the Result depends on, as JSON."""
    run: Callable[[Path], Result]
    """Makes the Result, given a folder for its files."""
    needed: bool = True
    """False where a refusal is a finding, such as that the model cannot do the task."""
    kept: bool = True
    """False where running again can add to the Result, and costs little."""


@dataclass(frozen=True)
class StepRunner:
    """Makes and runs the steps of one survey. A step's `options` are its benchmark's keywords."""

    folder: Path
    shared: Mapping[str, Any]
    """The options that every benchmark gets: the seed and the protocol."""
    executor: Executor | None
    progress: bool
    reuse: bool = False
    responses: Path | None = None

    def run(self, *steps: SurveyStep) -> list[SurveyPart]:
        """Run the steps that the folder does not hold yet. One that fails stops no other."""
        homes = [self.folder / step.benchmark / folder_name(step.label, step.key) for step in steps]
        units = [
            Unit(f"{step.benchmark}: {step.label}", {"step": home.name}, partial(_run, step, home))
            for step, home in zip(steps, homes, strict=True)
        ]
        store, parts = Store(self.folder / ".steelyard"), {}
        store.forget(unit for unit, step in zip(units, steps, strict=True) if not step.kept)
        # The steps run here, and free their model at the end. Each hands its work to the executor.
        for outcome in run_units(units, store, progress=self.progress):
            step, home = steps[outcome.index], homes[outcome.index]
            part = partial(SurveyPart, benchmark=step.benchmark, label=step.label)
            if outcome.failure is None:
                result = Result(**outcome.value)
                make_folder(home)
                result.save(home / RESULT)
                parts[outcome.index] = part(result=result, file=str(home / RESULT))
            else:
                hint = f" Any option named here is one of `steelyard {step.benchmark}`."
                reason = outcome.failure + hint * (" --" in outcome.failure)
                parts[outcome.index] = part(reason=reason, failed=step.needed)
        return [parts[index] for index in sorted(parts)]

    def circuits(self, model: Pinned, methods: Sequence[str], **options: Any) -> SurveyStep:
        """Make the step that finds and scores circuits for IOI."""
        spec, options = model.spec, options | dict(self.shared)

        def run(folder: Path) -> Result:
            return circuits.run_grid(
                methods,
                "ioi",
                [spec.name],
                folder,
                all_cells=True,
                revision=spec.revision,
                device=str(spec.device),
                dtype=str(spec.dtype),
                executor=self.executor or LocalExecutor(),  # left open, to keep the model loaded
                progress=self.progress,
                **options,
            )

        key = {"model": model.key, "methods": methods, **options}
        return SurveyStep("circuits", spec.name, key, run)

    def causal(self, model: Pinned, method: str, **options: Any) -> SurveyStep:
        """Make the step that sweeps whole vectors, or trains a method's featurizers."""
        experiment = causal.Experiment(**options, **self.shared)
        where: dict[str, Any] = {"executor": self.executor, "progress": self.progress}

        def run(folder: Path) -> Result:
            source = model.load() if self.executor is None else model.spec
            if method == "full_vector":
                return causal.sweep(source, experiment, **where)
            return causal.train(source, experiment, method, **where).result

        key = {"model": model.key, **dict(experiment)}
        return SurveyStep("causal", method_title(method), key, run)

    def robustness(self, model: Backend, label: str, **options: Any) -> SurveyStep:
        """Make the step that runs SCORE."""

        def run(folder: Path) -> Result:
            return robustness.run(model, **self._generating(model, folder), **options)

        key = {"model": dict(model.identity()), **options, **self.shared}
        return SurveyStep("robustness", label, key, run, kept=not model.describe().is_endpoint)

    def humanlike(self, model: Backend, label: str, **options: Any) -> SurveyStep:
        """Make the step that runs Humanlikeness, on exact probabilities if the model gives them."""
        is_exact = isinstance(model, ProbabilityBackend)

        def run(folder: Path) -> Result:
            ask = partial(humanlike.run, model, **self._generating(model, folder), **options)
            if is_exact:
                with suppress(ThinksFirstError):
                    return ask(measure="exact")
            return ask(measure="sampled")

        key = {"model": dict(model.identity()), **options, **self.shared}
        return SurveyStep("humanlike", label, key, run, kept=is_exact)

    def _generating(self, model: Backend, folder: Path) -> dict[str, Any]:
        # A local model's responses lie beside the steps' folders, so that a larger limit pays only
        # for what it adds. An endpoint's stay inside, where a finished run is asked afresh.
        usual = None if model.describe().is_endpoint else folder.parent / "responses"
        storage = {"out": folder, "responses": self.responses or usual, "reuse": self.reuse}
        return {**storage, **self.shared, "progress": self.progress}


def folder_name(name: str, key: object) -> str:
    """Name a folder readably, with a hash that tells it from others of the same name."""
    return f"{safe_name(Path(name).name, trim=False).strip('-.')}-{digest([name, key], 8)}"


def _run(step: SurveyStep, folder: Path) -> Output:
    result = step.run(folder)
    result.check()
    return Output(result.model_dump())
