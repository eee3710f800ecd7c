"""Surveys, which run several benchmarks at once: the demo, and a report on one model."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from steelyard import agreement
from steelyard.agreement.board import table_of
from steelyard.app.doctor import why_missing
from steelyard.app.options import BENCHMARKS, DemoOptions, ModelReportOptions
from steelyard.app.registry import boards
from steelyard.app.results import Survey, SurveyDetails, SurveyPart, SurveyPartRecord
from steelyard.app.steps import StepRunner, SurveyStep, folder_name
from steelyard.circuits.options import DISCOVERY_PAIRS
from steelyard.core.cluster import remote
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.errors import SteelyardError, SteelyardWarning, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path
from steelyard.core.hosting import AssembledBoard
from steelyard.core.options import DECLARED, accepts
from steelyard.core.result import Provenance, Result, Score
from steelyard.core.runs import DEFAULT_PARENT
from steelyard.models.generation import THINKING_TOKENS, Backend
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import backend_from
from steelyard.models.identity import pin
from steelyard.models.loading import ModelSpec
from steelyard.models.options import MODEL, GenerationOptions
from steelyard.server.service import Server

STARTER_LIMITS = {"circuits": 64, "causal": 64, "robustness": 4, "humanlike": 12}
"""A report's sizes on starter data, which a small model gets through in minutes on a CPU."""
STARTER_SAMPLES, OFFICIAL_SAMPLES = 10, 100

_IOI = {"task": "ioi", "variable": "output_position"}
_RAVEL = {"task": "ravel", "variable": "Country"}
_DEMO_CATALOG = "2024-11"
_DEMO_NEW_TOKENS = 24
_DEMO_EXPERIMENTS = ("E1", "E2", "E3", "E9")
"""The starter experiments that need no sampling."""


@accepts(DemoOptions)
def run_demo(
    home: StrPath = DECLARED,
    model: str = DECLARED,
    chat_model: str = DECLARED,
    *,
    options: DemoOptions,
    progress: bool = True,
) -> Survey:
    """Run all five benchmarks on small samples, and fill the boards of a server's home.

    The runs are kept in the home too, and a second call does not repeat them.
    """
    spec = ModelSpec(model, options.revision, options.device, options.dtype)
    spec.check()
    chat_spec = ModelSpec(chat_model, None, options.device, options.dtype)
    chat_spec.config()
    folder = _make_home(options) / "demo"
    no_people = _warn_without_people()
    no_catalog = _warn_if_missing(
        f"catalog-{_DEMO_CATALOG}",
        "BenchBench's catalog",
        "So agreement is tested only among the demo's own scores, on too few models to mean much.",
    )
    # Samples this small draw many warnings. Each Result keeps its own, and its page shows them.
    quietly = warnings.catch_warnings(action="ignore", category=SteelyardWarning)
    with quietly, remote(None, options.cluster) as executor:
        shared = {"seed": options.seed, "protocol": options.protocol}
        runner = StepRunner(folder, shared, executor, progress)
        parts = runner.run(*_demo_mib_steps(runner, spec, options.limit))
        for label, backend in _demo_backends([spec, chat_spec], executor):
            parts += runner.run(*_demo_reply_steps(runner, backend, label, options, not no_people))
        parts += runner.run(_demo_agreement_step(parts, not no_catalog, shared))
    with Server(home, boards()) as server:
        for part in parts:
            _publish(server, part)

    names = {"model": spec.name, "model_commit": spec.commit, "chat_model": chat_spec.name}
    provenance = Provenance.of(["demo"], options, data="starter", **names)
    provenance.device = str(spec.placement()[0])
    result = _gather("demo", parts, provenance, no_people + no_catalog)
    result.details["home"] = str(folder.parent)
    return result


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
    parts, notes = [], []
    with remote(executor, options.cluster) as executor:
        backend = backend_from(options, executor if options.cluster else None)
        about = backend.describe()
        folder = options.folder or Path(DEFAULT_PARENT, f"report-{folder_name(about.model, None)}")
        shared = {"seed": options.seed, "protocol": options.protocol}
        runner = StepRunner(
            as_path(folder), shared, executor, progress, options.reuse, options.responses
        )
        for name in BENCHMARKS:
            if options.benchmarks and name not in options.benchmarks:
                parts.append(SurveyPart(benchmark=name, reason="It was not asked for."))
                continue
            source = data
            if name == "humanlike" and is_starter:
                notes = _warn_without_people()
                source = data if notes else "open"
            try:
                step = _report_step(runner, name, backend, source, options)
            except SteelyardError as error:
                parts.append(SurveyPart(benchmark=name, reason=str(error)))
            else:
                parts += runner.run(step)
    reason = "It tests a benchmark across many models, and says nothing of a single one."
    parts.append(SurveyPart(benchmark="agreement", reason=reason))

    settings = {"benchmark": list(options.benchmarks) or None, "chat_template": about.chat_template}
    words = ["report", about.model] if about.reloadable else None
    settings |= about.settings
    provenance = Provenance.of(words, options, **about.facts(), settings=settings)
    return _gather("report", parts, provenance, notes)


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
        given |= _IOI if spec.name == MODEL else _RAVEL
        step = runner.causal(pin(spec), "full_vector", **given)
    return replace(step, needed=False)


def _make_home(options: DemoOptions) -> Path:
    """Make a home that offers what the demo runs, so that its rows are complete."""
    questions, items = _demo_sizes(options.limit)
    offered = dict(boards())
    pairs = {"data": "starter", "limit": options.limit, "min_models": 1, "min_tasks": 1}
    settings = {**offered["robustness"].default.settings, "max_new_tokens": _DEMO_NEW_TOKENS}
    changes: dict[str, dict[str, Any]] = {
        "circuits": {"cells": ["ioi/gpt2"], "settings": {"split": "validation"}, **pairs},
        "causal": {"cells": ["{task}/{variable}/gpt2".format_map(_IOI)], **pairs},
        "robustness": {"data": "starter", "limit": questions, "settings": settings},
        "humanlike": {"limit": items},
    }
    for name, change in changes.items():
        board = cast(AssembledBoard, offered[name])
        offer = board.default.model_copy(update=change | {"protocol": options.protocol})
        offered[name] = replace(board, default=offer)
    with Server(options.home, offered) as server:
        return server.home.folder


def _demo_sizes(limit: int) -> tuple[int, int]:
    """Give the number of questions in each dataset, and of items in each experiment."""
    return math.ceil(limit / 16), math.ceil(limit / 4)


def _demo_mib_steps(runner: StepRunner, spec: ModelSpec, limit: int) -> Iterator[SurveyStep]:
    model, pairs = pin(spec), {"data": "starter", "limit": limit}
    yield runner.circuits(model, ("eap-ig-inputs", "eap", "random"), discovery_limit=limit, **pairs)
    for method in ("full_vector", "das", "dbm"):
        yield replace(runner.causal(model, method, **_IOI, **pairs), needed=spec.name == MODEL)


def _demo_backends(
    specs: Sequence[ModelSpec], executor: Executor | None
) -> Iterator[tuple[str, Backend]]:
    """Yield labelled back ends one at a time, since each keeps its weights."""
    for spec in {spec.name: spec for spec in specs}.values():
        options = GenerationOptions(
            model=spec.name, revision=spec.commit, device=spec.device, dtype=spec.dtype
        )
        backend = backend_from(options, executor)
        yield spec.name, backend
        if backend.describe().chat_template:
            backend = backend_from(options.replace(chat_template=False), executor)
            yield f"{spec.name} (no chat template)", backend


def _demo_reply_steps(
    runner: StepRunner, model: Backend, label: str, options: DemoOptions, has_people: bool
) -> Iterator[SurveyStep]:
    questions, items = _demo_sizes(options.limit)
    tokens = {"max_new_tokens": _DEMO_NEW_TOKENS}
    if options.protocol != "upstream":
        tokens["thinking_tokens"] = THINKING_TOKENS
    yield runner.robustness(model, label, data="starter", limit=questions, **tokens)
    starter = {"data": "starter", "experiments": _DEMO_EXPERIMENTS}
    yield runner.humanlike(model, label, limit=items, **{"data": "open"} if has_people else starter)


def _demo_agreement_step(
    parts: Sequence[SurveyPart], has_catalog: bool, shared: dict[str, Any]
) -> SurveyStep:
    scores: dict[str, dict[str, float]] = {}

    def run(folder: Path) -> Result:
        if has_catalog:
            return agreement.rank(catalog=_DEMO_CATALOG, **shared)
        columns = {agreement.Column(name, "demo", from_user=True): scores[name] for name in scores}
        return agreement.rank(table_of(columns), catalog="none", min_shared=3, **shared)

    if has_catalog:
        return SurveyStep("agreement", f"catalog {_DEMO_CATALOG}", shared, run)
    for part in parts:
        if part.result and part.benchmark in ("robustness", "humanlike"):
            for name, score in part.result.scores.items():
                if name.endswith(("/accuracy", "/consistency")) or name == "overall":
                    scores.setdefault(f"{part.benchmark}/{name}", {})[part.label] = score.value
    return SurveyStep("agreement", "the demo's scores", shared | scores, run, needed=False)


def _publish(server: Server, part: SurveyPart) -> None:
    board = server.boards.get(part.benchmark)
    if board is None or part.file is None or part.result is None:
        return
    if part.benchmark == "humanlike" and "overall" not in part.result.scores:
        return
    rows = board.read(Path(part.file))
    if board.subject == "model":
        rows = [replace(row, name=Path(part.label).name) for row in rows]
    server.admin.import_rows(board.name, rows, origin="run here")


def _warn_without_people() -> list[str]:
    instead = "So humanlikeness has effects on starter stimuli, and no similarity to people."
    return _warn_if_missing("humanlike-open", "The open human data", instead)


def _warn_if_missing(dataset: str, title: str, instead: str) -> list[str]:
    """Fetch a dataset. If that fails, warn, and give the warning for the Result to keep."""
    if (reason := why_missing(dataset)) is None:
        return []
    advice = (
        f"To have it, run `steelyard data fetch {dataset}` where there is a network, and name that "
        f"folder in {DATA_VARIABLE}."
    )
    return [warn(f"{title} could not be had: {reason}. {instead} {advice}")]


def _gather(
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
