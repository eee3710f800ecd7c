"""Surveys, which run several benchmarks at once as resumable steps, and the report on one model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from steelyard import causal, circuits, humanlike, robustness
from steelyard.app.doctor import can_fetch
from steelyard.app.options import BENCHMARKS, DemoOptions, ModelReportOptions
from steelyard.app.results import Survey, SurveyDetails, SurveyPart, SurveyPartRecord
from steelyard.causal.upstream import method_title
from steelyard.circuits.options import DISCOVERY_PAIRS
from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor, LocalExecutor
from steelyard.core.files import as_path, make_folder
from steelyard.core.hashing import digest, safe_name
from steelyard.core.options import DECLARED, accepts
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.runs import DEFAULT_PARENT, RESULT
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.humanlike.measures import ThinksFirstError
from steelyard.models.generation import Backend, ProbabilityBackend
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import backend_from
from steelyard.models.generation.spending import RunStoppedError
from steelyard.models.generation.store import RunStores
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec
from steelyard.models.options import MODEL, SpendingOptions

STARTER_LIMITS = {"circuits": 64, "causal": 64, "robustness": 4, "humanlike": 12}
"""A report's sizes on starter data, which a small model gets through in minutes on a CPU."""
STARTER_SAMPLES, OFFICIAL_SAMPLES = 10, 100

PEOPLE = "humanlike-open"
"""The dataset that has people's replies."""
IOI = {"task": "ioi", "variable": "output_position"}
_RAVEL = {"task": "ravel", "variable": "Country"}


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
    survey: DemoOptions | ModelReportOptions
    executor: Executor | None
    progress: bool
    spending: SpendingOptions = field(default_factory=partial(SpendingOptions, stop_early=False))

    @property
    def shared(self) -> dict[str, Any]:
        """The options that every benchmark gets."""
        return {"seed": self.survey.seed, "protocol": self.survey.protocol}

    def home(self, step: SurveyStep) -> Path:
        """Name the folder of a step's files."""
        return self.folder / step.benchmark / _folder_name(step.label, step.key)

    def run(self, *steps: SurveyStep) -> list[SurveyPart]:
        """Run the steps that the folder does not hold yet. One that fails stops no other."""
        homes = list(map(self.home, steps))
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
        spec, options = model.spec, options | self.shared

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
        responses = None if model.describe().is_endpoint else folder.parent / "responses"
        chosen = self.survey.model_dump(include={"responses", "reuse"}, exclude_none=True)
        usual = {"out": folder, "responses": responses, "progress": self.progress}
        return usual | chosen | self.shared | dict(self.spending)


def _folder_name(name: str, key: object) -> str:
    """Name a folder readably, with a hash that tells it from others of the same name."""
    return f"{safe_name(Path(name).name, trim=False).strip('-.')}-{digest([name, key], 8)}"


def _run(step: SurveyStep, folder: Path) -> Output:
    result = step.run(folder)
    result.check()
    return Output(result.model_dump())


@accepts(ModelReportOptions)
def report_model(
    model: ModelLike,
    data: str = DECLARED,
    *,
    options: ModelReportOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> Survey:
    """Run every benchmark that applies to one model. Calling this again resumes.

    `details["parts"]` has each benchmark's Result, or the reason that it has none. An `executor`
    runs the circuit and causal tracks; for the others, give a `SpreadModel` or use `cluster`.
    """
    is_starter = data == "starter"
    samples = options.samples or (STARTER_SAMPLES if is_starter else OFFICIAL_SAMPLES)
    options = options.replace(samples=samples)
    parts, notes, whole = [], [], _WholeReport(options)
    with remote(executor, options.cluster) as executor:
        backend = backend_from(options, executor if options.cluster else None)
        about = backend.describe()
        folder = options.folder or Path(DEFAULT_PARENT, f"report-{_folder_name(about.model, None)}")
        runner = StepRunner(as_path(folder), options, executor, progress)
        for name in BENCHMARKS:
            if options.benchmarks and name not in options.benchmarks:
                parts.append(SurveyPart(benchmark=name, reason="It was not asked for."))
                continue
            source = data
            if name == "humanlike" and is_starter:
                lacking = "people's replies (Humanlikeness has only effects)"
                notes = warn_left_out({} if can_fetch(PEOPLE) else {PEOPLE: lacking})
                source = data if notes else "open"
            try:
                runner = replace(runner, spending=_left_to_spend(options, parts))
                step = _report_step(runner, name, backend, source, options)
            except SteelyardError as error:
                is_spent = isinstance(error, RunStoppedError)
                parts.append(SurveyPart(benchmark=name, reason=str(error), failed=is_spent))
                whole.is_stopped |= is_spent
            else:
                parts += runner.run(step)
                if about.is_endpoint:
                    whole.add(runner.home(step), has_result=parts[-1].result is not None)
    whole.finish()
    reason = "It tests a benchmark across many models, and says nothing of a single one."
    parts.append(SurveyPart(benchmark="agreement", reason=reason))

    settings = {"benchmark": list(options.benchmarks) or None, "chat_template": about.chat_template}
    words = ["report", about.model] if about.reloadable else None
    settings |= about.settings
    provenance = Provenance.of(words, options, **about.facts(), settings=settings)
    return gather("report", parts, provenance, notes)


@dataclass
class _WholeReport:
    """Keeps an endpoint's runs unfinished until all have ended, so that they resume together."""

    options: ModelReportOptions
    ended: list[RunStores] = field(default_factory=list)
    is_stopped: bool = False

    def add(self, home: Path, *, has_result: bool) -> None:
        """Take note of a run that has just ended or stopped."""
        stores = partial(RunStores, home, self.options.responses, renews=True)
        if has_result:
            self.ended.append(kept := stores(reuse=True))
            kept.mark(finished=False)
        elif path := stores(reuse=False).path:
            # A run that would not resume has failed for good, and must keep no other's replies.
            self.is_stopped |= path.exists()

    def finish(self) -> None:
        """Mark the runs finished, unless one of them has stopped."""
        for stores in () if self.is_stopped else self.ended:
            stores.mark(finished=True)


def _left_to_spend(options: ModelReportOptions, earlier: Sequence[SurveyPart]) -> SpendingOptions:
    """Take what SCORE spent from the budget, which is the whole report's."""
    budget = options.budget
    for part in earlier:
        if budget and part.benchmark == "robustness" and (part.result or part.failed):
            budget -= part.result.details["usage"]["cost"] if part.result else budget
            if budget <= 0:
                raise RunStoppedError("SCORE has not left any of the budget.")
    return options.part(SpendingOptions, budget=budget)


def _report_step(
    runner: StepRunner, name: str, model: Backend, data: str, options: ModelReportOptions
) -> SurveyStep:
    """Make one benchmark's step of a report, or raise if the benchmark does not apply."""
    about = model.describe()
    limit = options.limit or (STARTER_LIMITS[name] if options.data == "starter" else None)
    given: dict[str, Any] = {"data": data, "limit": limit}
    if name in ("robustness", "humanlike"):
        given |= options.model_dump(include={"thinking_tokens"}, exclude_none=True)
        if name == "humanlike":
            return runner.humanlike(model, about.model, samples=options.samples, **given)
        return runner.robustness(model, about.model, max_new_tokens=options.max_new_tokens, **given)
    if about.device is None or not about.reloadable:
        raise SteelyardError(
            "It patches activations, so it needs the weights: a hub id or a folder, with no "
            "endpoint."
        )
    spec = ModelSpec(about.model, about.commit, about.device, about.dtype)
    spec.check()
    if name == "circuits":
        given["discovery_limit"] = limit and min(limit, DISCOVERY_PAIRS)
        step = runner.circuits(pin(spec), ["eap-ig-inputs", "random"], **given)
    else:  # IOI's sites are heads of GPT-2, whereas every model has a residual stream
        given |= IOI if spec.name == MODEL else _RAVEL
        step = runner.causal(pin(spec), "full_vector", **given)
    return replace(step, needed=False)


def warn_left_out(missing: Mapping[str, str]) -> list[str]:
    """Say in one line what these datasets would have added, and give that line for the Result."""
    if not missing:
        return []
    command = " ".join(["steelyard data fetch", *missing])
    what = " and ".join(missing.values())
    return [warn(f"Left out, as no download came from GitHub: {what}. Try `{command}`.")]


def gather(
    name: str, parts: Sequence[SurveyPart], provenance: Provenance, notes: list[str]
) -> Survey:
    """Name each score `<benchmark>/<name>`, with the label between if the benchmark ran twice."""
    scores: dict[str, Score] = {}
    benchmarks = [part.benchmark for part in parts]
    for part in parts:
        prefix = part.benchmark + f"/{part.label}" * (benchmarks.count(part.benchmark) > 1)
        if part.result:
            scores |= {f"{prefix}/{key}": score for key, score in part.result.scores.items()}
    records = [cast(SurveyPartRecord, part.model_dump()) for part in parts]
    details: SurveyDetails = {"warnings": notes, "parts": records}
    return Survey(benchmark=name, scores=scores, details=details, provenance=provenance)
