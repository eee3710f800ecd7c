"""The plan of a run, which says what it asks and of which model.

It is saved as run.json, and with the stored responses it is all that scoring needs.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel

from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path, is_folder, load_record, write_atomically
from steelyard.core.result import Provenance
from steelyard.core.table_formats import DataFrameLike
from steelyard.models.generation import (
    Backend,
    Description,
    Failure,
    Outcome,
    Request,
    Response,
    describe,
)
from steelyard.models.generation.running import (
    Ask,
    past_thinking,
    room_for_thinking,
    thinking_notes,
)
from steelyard.robustness.data import LoadedQuestions
from steelyard.robustness.marks import ReplyText, Responses
from steelyard.robustness.options import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    PLAN,
    SEEDS,
    TASKS,
    RobustnessOptions,
)
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.results import (
    FailedRequests,
    RobustnessScores,
)
from steelyard.robustness.scoring import sampling_remarks, score_responses
from steelyard.robustness.variants import Variant, load_templates, variants_of

T = TypeVar("T")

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
        replies = self._by_question(list(map(_reply, *outcomes)))
        graded = self._by_question(outcomes.graded)
        return Responses(self.questions, self.variants, replies, failures, graded, self.request)

    def request(self, row: int, column: int) -> Request:
        """Give the messages that ask one variant of one question, with no decoding settings."""
        question, variant = self.questions.questions[row], self.variants[column]
        return Request(variant.prompt(question), variant.template.render_system(question.category))

    def _by_question(self, flat: Sequence[T]) -> list[Sequence[T]]:
        width = len(self.variants)
        return [flat[start : start + width] for start in range(0, len(flat), width)]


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


def plan_run(backend: Backend, data: LoadedQuestions, options: RobustnessOptions) -> RunPlan:
    """Plan to ask every question. `run` draws from these, and names the store."""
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
