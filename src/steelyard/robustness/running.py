"""Running SCORE on a model, and scoring stored responses again.

`run` loads the questions, plans their variants, asks the model and scores what it says. `rescore`
repeats the last step from a run's folder, and needs no model.
"""

import math
import os
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.options import DECLARED, accepts
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result, __version__
from steelyard.core.runs import RESULT, RunFolder, check_run_outputs
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import TableSource
from steelyard.models.generation import Backend, ResponseStore, estimate, generate
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import backend_from, confirm_server, room_for_thinking
from steelyard.models.generation.store import RunStores, latest_store
from steelyard.robustness.data import LoadedQuestions, load_data
from steelyard.robustness.lm_eval import score_lm_eval
from steelyard.robustness.marks import Responses, mark
from steelyard.robustness.options import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    PLAN,
    TASKS,
    RescoreOptions,
    RobustnessOptions,
)
from steelyard.robustness.plans import DatasetPlan, Decoding, Outcomes, RunPlan
from steelyard.robustness.results import (
    BENCHMARK,
    HEADLINES,
    DryRun,
    DryRunDetails,
    RobustnessScores,
    RunCost,
)
from steelyard.robustness.scoring import Weighting
from steelyard.robustness.variants import load_templates, variants_of

FIRST_DRAW = 50
"""The questions that a margin starts with. Fewer could give a narrow interval by luck."""

# The widest margin that one question can give: that of the lowest of 25 variants, all at one half.
_WIDEST = 0.5 * (1.96 + 3.09) / 2


@accepts(RobustnessOptions)
def run(
    model: ModelLike = DECLARED,
    data: TableSource | LoadedQuestions = DECLARED,
    *,
    options: RobustnessOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> RobustnessScores | DryRun:
    """Ask each question in many ways that should not matter, and score how the answers vary.

    Responses are stored as they arrive, so calling this again resumes a run that was stopped.

    Args:
        model: a hub id, a folder, a loaded model, or a back end of `steelyard.models.generation`.
        data: `official`, `starter`, or your own questions as a file, a folder or a DataFrame.
        executor: where a local model runs, in place of `cluster`.
    """
    check_run_outputs(options.out, [], [data, options.templates], [PLAN])
    loaded = data if isinstance(data, LoadedQuestions) else load_data(options=options)
    with remote(executor, options.cluster) as workers:
        backend = backend_from(options, workers)
        plan = _plan(backend, loaded, options)
        folder = RunFolder.choose(options.out, "score", plan.description.model, loaded.source)
        renews = plan.description.is_endpoint
        stores = RunStores(folder.path, options.responses, renews=renews, reuse=options.reuse)
        asker = _Asker(plan, backend, folder.path, stores, options, progress)
        if options.dry_run:
            folder.save_copy(cost := asker.cost(), progress=progress)
            return cost
        earlier = RunPlan.read(folder.path) if (folder.path / PLAN).exists() else None
        folder.claim(plan.description.model, earlier.provenance.model if earlier else None)
        if progress:
            note(f"Keeping this run in {folder.path}. If it stops, the same command resumes it.")
        plan, outcomes = stores.fill(asker.ask, asker.confirm, progress=progress)
    with stores.scoring(outcome for of_dataset in outcomes for outcome in of_dataset.graded):
        result = plan.score(outcomes, folder.path, progress)
        folder.save(result, progress=progress)
    return result


@accepts(RescoreOptions)
def rescore(folder: StrPath, *, options: RescoreOptions, progress: bool = True) -> RobustnessScores:
    """Score the responses that `run` or lm-eval stored, under both protocols.

    Args:
        folder: a run's folder, a Result that `run` saved, or any folder above lm-eval's samples
            files of one model.
    """
    path = as_path(folder)
    if not os.fspath(folder) or not os.path.lexists(path):
        raise SteelyardError(f"There is no folder {os.fspath(folder)!r}.")
    if path.is_file() and path.suffix.lower() == ".json":
        path = _folder_behind(path)
    if (path / PLAN).is_file():
        result = _rescore_run(path, options, progress)
    else:
        result = score_lm_eval(path, options.protocol, options.seed or 0, progress)
    used = options.replace(seed=result.provenance.seed)
    result.provenance.command = used.command(["robustness", "rescore", os.fspath(folder)])
    return result


def _plan(backend: Backend, data: LoadedQuestions, options: RobustnessOptions) -> RunPlan:
    """Plan to ask every question. `_Asker` draws from these, and names the store."""
    room = room_for_thinking(options.max_new_tokens, options.thinking_tokens, options.protocol)
    tokens = options.max_new_tokens or MAX_NEW_TOKENS
    decoding = Decoding(
        tokens, options.temperature, options.top_p, options.top_k, options.seed, room
    )
    parts, templates = _dataset_plans(data, options)
    model = backend.describe()
    is_repeatable = model.reloadable and not isinstance(options.data, DataFrameLike)
    provenance = Provenance.of(
        ["robustness", "run"] if is_repeatable else None,
        options,
        **model.facts(),
        data=data.source,
        split=None if options.split == "test" else options.split,
        max_new_tokens=tokens,
        thinking_tokens=room,
        settings={
            "templates": ", ".join(templates),
            "chat_template": model.chat_template,
            **model.settings,
        },
    )
    provenance.split = options.split  # the command names the split only if it is not the default
    departures = [
        f"starter {what} (model-written)" if source == "starter" else f"{what} from {source}"
        for what, source in [("questions", data.source), *(("templates", t) for t in templates)]
        if source != "official"
    ]
    return RunPlan(
        provenance=provenance,
        identity=dict(backend.identity()),
        description=model,
        store="",
        decoding=decoding,
        departures=departures,
        notes=data.notes,
        parts=parts,
    )


def _dataset_plans(
    data: LoadedQuestions, options: RobustnessOptions
) -> tuple[list[DatasetPlan], list[str]]:
    """Plan each dataset that has one of the tasks, and name the sources of the templates."""
    tasks = options.tasks or list(TASKS)
    near = as_path(data.source) if is_folder(as_path(data.source)) else None
    parts, sources = [], []
    for questions in data.sets:
        if set(tasks) & set(questions.design.tasks):
            is_official = questions.dataset in OFFICIAL and data.source != "starter"
            source = options.templates or ("official" if is_official else "starter")
            templates = load_templates(questions.dataset, source, near)
            parts.append(DatasetPlan(questions, variants_of(questions, templates, tasks)))
            sources.append(templates.source)
    if not parts:
        raise SteelyardError("The choice-order task needs questions with options.")
    return parts, list(dict.fromkeys(sources))


@dataclass(frozen=True)
class _Asker:
    """Draws questions and asks them: up to the limit, or as many as the margin takes."""

    whole: RunPlan
    """The plan with every question."""
    backend: Backend
    folder: Path
    stores: RunStores
    options: RobustnessOptions
    progress: bool

    def ask(self) -> tuple[RunPlan, list[Outcomes]]:
        """Give the plan with the questions that were drawn, and each dataset's outcomes."""
        plan = self._drawn(FIRST_DRAW if self.options.margin else None)
        outcomes = [self._ask_dataset(plan, index) for index in range(len(plan.parts))]
        plan.write(self.folder)
        return plan, outcomes

    def confirm(self, store: Path) -> None:
        """Check with one request that the endpoint still serves the model that is stored."""
        first = self.whole.parts[0]
        request = self.whole.decoding.request(first.questions.questions[0], first.variants[0])
        confirm_server(self.backend, request, store)

    def cost(self) -> DryRun:
        """Count what the run would ask. For a margin, count on the worst case."""
        margin = self.options.margin
        plan = self._drawn(max(FIRST_DRAW, math.ceil((_WIDEST / margin) ** 2)) if margin else None)
        datasets: dict[str, Any] = {
            part.questions.dataset: {"questions": len(part.questions.questions)}
            | asdict(estimate(part.requests(plan.decoding), self.backend, self.folder / plan.store))
            for part in plan.parts
        }
        if too_long := sum(cost["too_long"] or 0 for cost in datasets.values()):
            plan.notes.append(
                f"{too_long:,} prompts are longer than the context and would be left out."
            )
        totalled = [name for name in RunCost.__annotations__ if name not in ("exact", "too_long")]
        total = {name: sum(cost[name] for cost in datasets.values()) for name in totalled}
        details: DryRunDetails = {
            "estimate": cast(RunCost, total),
            "datasets": datasets,
            "warnings": list(map(warn, plan.notes)),
        }
        return DryRun(benchmark=BENCHMARK, scores={}, details=details, provenance=plan.provenance)

    def _drawn(self, size: int | None) -> RunPlan:
        path = self.stores.path or self.folder
        changes = {
            "store": str(path) if self.stores.is_shared else path.name,
            "notes": list(self.whole.notes),
            "parts": [self._draw(part, size) for part in self.whole.parts],
        }
        return self.whole.model_copy(update=changes)

    def _draw(self, whole: DatasetPlan, size: int | None) -> DatasetPlan:
        size = min(filter(None, (size, self.options.limit)), default=None)
        return replace(whole, questions=whole.questions.sample(size, self.options.seed))

    def _ask_dataset(self, plan: RunPlan, index: int) -> Outcomes:
        """Ask one dataset, and draw more of its questions until the margin is reached.

        Each size follows from the responses so far, so a resumed run takes the same steps.
        """
        margin, title = self.options.margin, plan.parts[index].questions.design.title
        store = self.folder / plan.store
        ask = partial(
            generate, model=self.backend, store=store, label=title, progress=self.progress
        )
        while True:
            plan.write(self.folder)  # first, so that even a killed run can be rescored
            part = plan.parts[index]
            outcomes = plan.outcomes(part, ask)
            if not margin or (reached := self._margin(part.responses(outcomes))) <= margin:
                return outcomes
            size = len(part.questions.questions)
            status = f"{title}: {size:,} questions give a margin of {reached:.3f}, not {margin}"
            # An interval narrows with the root of the sample, but an early width is rough.
            growth = min(max((reached / margin) ** 2, 1.1), 3)
            plan.parts[index] = self._draw(self.whole.parts[index], math.ceil(size * growth))
            if len(plan.parts[index].questions.questions) == size:
                plan.notes.append(f"{status}, and there are no more to draw.")
                return outcomes
            if self.progress:
                note(f"{status}. Drawing more.")

    def _margin(self, responses: Responses) -> float:
        """Give half the width of a dataset's widest interval, or 0 if nothing was answered."""
        protocol = self.options.protocol
        rates = Weighting.of(responses.questions, protocol).rates(mark(responses, protocol))
        scores = rates.scores(self.options.seed)
        headlines = [scores[(name,)] for name in HEADLINES if (name,) in scores]
        widths = (2 if s.low is None or s.high is None else s.high - s.low for s in headlines)
        return max(widths, default=0) / 2


def _folder_behind(file: Path) -> Path:
    """Find the folder of the run, ours or lm-eval's, that wrote a JSON file."""
    is_in_a_run = file.name in (PLAN, RESULT) and file.with_name(PLAN).is_file()
    if is_in_a_run or file.name.startswith("results_"):
        return file.parent
    named = Result.load(file).details.get("folder")
    if not isinstance(named, str) or not Path(named, PLAN).is_file():
        raise SteelyardError(f"{file} holds no responses. Name the folder of its run.")
    return Path(named)


def _rescore_run(folder: Path, options: RescoreOptions, progress: bool) -> RobustnessScores:
    plan = RunPlan.read(folder)
    stored, source = ResponseStore(folder / plan.store).read(plan.identity), plan.provenance
    if not stored and not Path(plan.store).is_absolute():
        # The endpoint was about to be asked afresh, but no response arrived.
        stored = ResponseStore(latest_store(folder)).read(plan.identity)
    if not stored:
        raise SteelyardError(f"{folder / plan.store} has no responses of {source.model}.")
    source.protocol, source.versions["steelyard"] = options.protocol, __version__
    if options.seed is not None:
        source.seed = options.seed
    if options.protocol == "upstream":
        plan.decoding = replace(plan.decoding, thinking_tokens=None)
    outcomes = [
        plan.outcomes(part, lambda requests: [stored.get(request.key) for request in requests])
        for part in plan.parts
    ]
    return plan.score(outcomes, folder, progress)
