"""Running SCORE on a model, and scoring stored responses again.

`run` loads the questions, makes a `RunPlan` of their variants, asks the model and scores what it
says. `rescore` repeats the last step from the saved plan, and needs no model.
"""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from pydantic import BaseModel

from steelyard.core.cluster import remote
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path, is_folder, load_record, write_atomically
from steelyard.core.options import DECLARED, accepts
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result, __version__
from steelyard.core.runs import RESULT, RunFolder, check_run_outputs
from steelyard.core.table_formats import DataFrameLike
from steelyard.core.tables import TableSource
from steelyard.models.generation import (
    Backend,
    Description,
    Failure,
    Outcome,
    Request,
    Response,
    ResponseStore,
    describe,
    estimate,
    generate,
)
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import (
    Ask,
    backend_from,
    confirm_server,
    past_thinking,
    room_for_thinking,
    thinking_notes,
)
from steelyard.models.generation.store import RunStores, latest_store
from steelyard.robustness.data import LoadedQuestions, load_data
from steelyard.robustness.lm_eval import score_lm_eval
from steelyard.robustness.marks import ReplyText, Responses, mark
from steelyard.robustness.options import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    PLAN,
    SEEDS,
    TASKS,
    RescoreOptions,
    RobustnessOptions,
)
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.results import (
    BENCHMARK,
    HEADLINES,
    DryRun,
    DryRunDetails,
    FailedRequests,
    RobustnessScores,
    RunCost,
)
from steelyard.robustness.scoring import Weighting, sampling_remarks, score_responses
from steelyard.robustness.variants import Variant, load_templates, variants_of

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
    with stores.marking_finished(outcome for part in outcomes for outcome in part.graded):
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


# The plan of a run says what it asks, and of which model. It is saved as run.json, and with the
# stored responses it is all that scoring needs.

MAX_MB = 1024
FORMAT = 2
"""Format 1 has no system messages and no room for thinking, and is read as it is."""


@dataclass(frozen=True)
class Decoding:
    """How the responses are generated, with every default worked out."""

    max_new_tokens: int
    temperature: float
    """The temperature of the non-greedy task. `top_p` and `top_k` also apply to that task alone."""
    top_p: float
    top_k: int | None
    seed: int
    thinking_tokens: int | None = None
    """The room for thinking beside `max_new_tokens`; None if that counts the whole reply."""

    def request(self, question: Question, variant: Variant) -> Request:
        """Make the request that asks one variant of a question."""
        prompt, system = variant.prompt(question), variant.template.render_system(question.category)
        if variant.task != "non_greedy":
            return Request(prompt, system, self.max_new_tokens)
        # Seed 0 gives SCORE's 1 to 5, seed 1 gives 6 to 10.
        seed = self.seed * len(SEEDS) + int(variant.label)
        sampling = self.temperature, self.top_p, self.top_k, seed
        return Request(prompt, system, self.max_new_tokens, *sampling)


class Outcomes(NamedTuple):
    """The outcomes of one dataset's requests, in their order."""

    first: Sequence[Outcome | None]
    graded: Sequence[Outcome | None]
    """The same, except where a reply was asked again with room for thinking."""


@dataclass(frozen=True)
class DatasetPlan:
    """The questions of one dataset, and the variants in which each is asked."""

    questions: QuestionSet
    variants: tuple[Variant, ...]

    def requests(self, decoding: Decoding) -> list[Request]:
        """List the requests by question, so that prompts which begin alike are together."""
        return [
            decoding.request(question, variant)
            for question in self.questions.questions
            for variant in self.variants
        ]

    def responses(self, outcomes: Outcomes) -> Responses:
        """Arrange the outcomes by question and variant, and count the failures."""
        failures: dict[str, FailedRequests] = {}
        for outcome in outcomes.graded:
            if isinstance(outcome, Failure):
                failures.setdefault(outcome.kind, {"count": 0, "message": outcome.message})
                failures[outcome.kind]["count"] += 1
        replies = list(map(_reply, *outcomes))
        width = len(self.variants)
        rows = [replies[start : start + width] for start in range(0, len(replies), width)]
        return Responses(self.questions, self.variants, rows, failures)


def _reply(first: Outcome | None, graded: Outcome | None) -> ReplyText | None:
    if not (isinstance(first, Response) and isinstance(graded, Response)):
        return None
    whole = ReplyText(first.text, first.is_cut_off)
    reply = ReplyText(graded.marked, graded.is_cut_off)
    return reply if reply == whole else reply._replace(first=whole)


class RunPlan(BaseModel):
    """The record in run.json."""

    format: int = FORMAT
    provenance: Provenance
    identity: dict[str, Any]
    """The identity of the back end, under which its responses are stored."""
    description: Description
    store: str
    """The folder of responses. The run's own has a relative name, so that the run can be moved."""
    decoding: Decoding
    departures: list[str]
    notes: list[str]
    parts: list[DatasetPlan]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the plan in a run's folder."""
        return load_record(cls, folder / PLAN, "run", FORMAT, limit_mb=MAX_MB)

    def write(self, folder: Path) -> None:
        """Write the plan into a run's folder."""
        write_atomically(folder / PLAN, json.dumps(self.model_dump()) + "\n")

    def outcomes(self, part: DatasetPlan, ask: Ask) -> Outcomes:
        """Ask one dataset's requests, then ask again those that were cut off while thinking."""
        first = ask(requests := part.requests(self.decoding))
        room = self.decoding.thinking_tokens
        return Outcomes(first, past_thinking(requests, first, ask, self.description, room))

    def score(self, outcomes: Sequence[Outcomes], folder: Path, progress: bool) -> RobustnessScores:
        """Score the outcomes of each dataset, for the run in `folder`."""
        graded = [outcome for of_part in outcomes for outcome in of_part.graded if outcome]
        model = describe(self.description, graded)
        room = self.decoding.thinking_tokens
        settings = {
            **self.provenance.settings,
            **model.settings,
            "max_new_tokens": self.decoding.max_new_tokens,
            "temperature": self.decoding.temperature,
            "thinking_tokens": room,
            "chat_template": model.chat_template,
        }
        per_dataset, unsampled = list(map(DatasetPlan.responses, self.parts, outcomes)), []
        if model.is_endpoint:
            unsampled = sampling_remarks(per_dataset)
            if count := sum(len(r.replies) for r in per_dataset if r.is_unsampled) * len(SEEDS):
                settings["ignored"] = {"temperature": count, **settings.get("ignored", {})}
            per_dataset = [r.as_sampled(self.provenance.protocol) for r in per_dataset]
        result = score_responses(
            per_dataset,
            self.provenance.model_copy(update={"settings": settings}),
            departures=self.departures,
            notes=[*self.notes, *model.notes, *unsampled, *thinking_notes(graded, room)],
            progress=progress,
        )
        result.details["folder"] = str(folder.absolute())
        return result


# Making a plan, and asking what it lists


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
        """Copy the plan with at most `size` questions of each dataset, and with its store named."""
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


# Scoring a stored run again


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
