"""The plan of a run, which says what it asks and of which model.

It is saved as run.json, and with the stored responses it is all that scoring needs.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel

from steelyard.core.errors import SteelyardError, count
from steelyard.core.files import as_path, is_folder, load_record, write_atomically
from steelyard.core.hashing import digest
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
from steelyard.models.generation.spending import Prices, Usage, usage_of
from steelyard.models.options import JSON_OPTIONS
from steelyard.robustness.conditions import UNFINISHED, files_hash
from steelyard.robustness.data import LoadedQuestions, load_shots
from steelyard.robustness.graders import grader_name, keep_verdicts, load_grader, with_grader
from steelyard.robustness.marks import ReplyText, Responses, count_failures
from steelyard.robustness.options import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    PLAN,
    SEEDS,
    TASKS,
    RobustnessOptions,
)
from steelyard.robustness.questions import QuestionSet
from steelyard.robustness.results import (
    RobustnessScores,
)
from steelyard.robustness.scoring import sampling_remarks, score_responses
from steelyard.robustness.shots import END_OF_TURN, Shots
from steelyard.robustness.variants import Variant, load_templates, variants_of

T = TypeVar("T")

_HASHED = {
    "shots_hash": "shot set",
    "system": "system message",
    "grader": "grader",
    **JSON_OPTIONS,
}

MAX_MB = 1024
FORMAT = 3
"""Each format only adds fields to the one before, so the earlier ones are read as they are."""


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
    is_bare: bool = False
    """Whether the model has no chat template, and so no token with which to end its turn."""

    def apply(self, asked: Request, variant: Variant) -> Request:
        """Add to the messages that ask one variant the settings under which it is answered."""
        stop = END_OF_TURN if self.is_bare else None
        sampling: tuple[Any, ...] = ()
        if variant.task == "non_greedy":
            # Seed 0 gives SCORE's 1 to 5, seed 1 gives 6 to 10.
            seed = self.seed * len(SEEDS) + int(variant.label)
            sampling = self.temperature, self.top_p, self.top_k, seed
        request = Request(asked.prompt, asked.system, self.max_new_tokens, *sampling)
        return replace(request, turns=asked.turns, stop=stop) if asked.turns else request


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
    system: str | None = None
    """The system message of the whole run."""
    shots: Shots | None = None

    def requests(self, decoding: Decoding) -> list[Request]:
        """List the requests by question, so that prompts which begin alike are together."""
        return [
            decoding.apply(self.request(row, column), variant)
            for row in range(len(self.questions.questions))
            for column, variant in enumerate(self.variants)
        ]

    def responses(self, outcomes: Outcomes) -> Responses:
        """Arrange the outcomes by question and variant, and count the failures."""
        failures = count_failures(outcomes.graded)
        replies = self._by_question(list(map(_reply, *outcomes)))
        graded = self._by_question(outcomes.graded)
        return Responses(self.questions, self.variants, replies, failures, graded, self.request)

    def request(self, row: int, column: int) -> Request:
        """Give the messages that ask one variant of one question, with no decoding settings."""
        question, variant = self.questions.questions[row], self.variants[column]
        parts = self.system, variant.template.render_system(question.category), question.system
        system = "\n\n".join(dict.fromkeys(filter(None, parts))) or None
        turns = self.shots.turns(question, variant.template) if self.shots else ()
        return Request(variant.prompt(question), system, turns=turns)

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
    prices: Prices | None = None
    failures: dict[str, Failure] = {}
    """Why the last command's requests got no reply, by their keys."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the plan in a run's folder."""
        plan = load_record(cls, folder / PLAN, "run", FORMAT, limit_mb=MAX_MB)
        plan.keep_verdicts(folder)
        return plan

    def keep_verdicts(self, folder: Path) -> None:
        """Let a user's grading function keep its verdicts in the run's folder."""
        self.parts = [replace(p, questions=keep_verdicts(p.questions, folder)) for p in self.parts]

    def write(self, folder: Path) -> None:
        """Write the plan into a run's folder."""
        write_atomically(folder / PLAN, json.dumps(self.model_dump()) + "\n")

    def outcomes(self, part: DatasetPlan, ask: Ask) -> Outcomes:
        """Ask one dataset's requests, then ask again those that were cut off while thinking."""
        first = ask(requests := part.requests(self.decoding))
        room = self.decoding.thinking_tokens
        return Outcomes(first, past_thinking(requests, first, ask, self.description, room))

    def usage(self, stored: Mapping[str, Response]) -> Usage:
        """Total the tokens of the stored replies to this plan's requests."""
        requests = (request for part in self.parts for request in part.requests(self.decoding))
        return usage_of(requests, stored, self.decoding.thinking_tokens, self.prices)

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
            if n_copies := sum(len(r.replies) for r in per_dataset if r.is_unsampled) * len(SEEDS):
                settings["ignored"] = {"temperature": n_copies, **settings.get("ignored", {})}
            per_dataset = [r.as_sampled(self.provenance.protocol) for r in per_dataset]
        notes = [*self.notes, *model.notes, *unsampled, *thinking_notes(graded, room)]
        n_asked = sum(len(part.graded) for part in outcomes)
        if n_left := n_asked - len(graded):
            notes.insert(
                0,
                f"This run has not finished: {n_left:,} of {n_asked:,} requests "
                "have no response yet. Questions are asked in order, so those that were answered "
                "are not a fair sample, and these scores do not stand for the whole run.",
            )
        result = score_responses(
            per_dataset,
            self.provenance.model_copy(update={"settings": settings}),
            departures=self.departures,
            notes=notes,
            progress=progress,
        )
        if n_left:
            result.details["gaps"].append(f"{UNFINISHED}, with {count(n_left, 'request')} to ask")
        result.details["folder"] = str(folder.absolute())
        result.details["files_hash"] = files_hash(folder, self.store, self.identity)
        return result


def plan_run(backend: Backend, data: LoadedQuestions, options: RobustnessOptions) -> RunPlan:
    """Plan to ask every question. `run` draws from these, and names the store."""
    room = room_for_thinking(options.max_new_tokens, options.thinking_tokens, options.protocol)
    tokens = options.max_new_tokens or MAX_NEW_TOKENS
    shot_data = data if options.shot_data is None else load_shots(options.shot_data, options.grader)
    parts, templates = _dataset_plans(data, shot_data, options)
    model = backend.describe()
    sampling = options.temperature, options.top_p, options.top_k, options.seed
    decoding = Decoding(tokens, *sampling, room, is_bare=model.chat_template is False)
    is_in_memory = any(isinstance(t, DataFrameLike) for t in (options.data, options.shot_data))
    is_repeatable = model.reloadable and not is_in_memory
    shown = [[q.digest, q.working] for part in parts if part.shots for q in part.shots.examples]
    provenance = Provenance.of(
        ["robustness", "run"] if is_repeatable else None,
        options,
        **model.facts(),
        data=data.source,
        split=None if options.split == "test" else options.split,
        shot_data=None if options.shot_data is None else shot_data.source,
        max_new_tokens=tokens,
        thinking_tokens=room,
        settings={
            "templates": ", ".join(templates),
            "shots_hash": digest(shown, 12) if shown else None,
            "grader": grader_name(part.questions for part in parts),
            "chat_template": model.chat_template,
            **model.settings,
        },
    )
    provenance.split = options.split  # the command names the split only if it is not the default
    return RunPlan(
        provenance=provenance,
        identity=dict(backend.identity()),
        description=model,
        store="",
        decoding=decoding,
        departures=_departures(data.source, templates, provenance.settings),
        notes=list(dict.fromkeys([*data.notes, *shot_data.notes])),
        parts=parts,
        prices=Prices.of(options),
    )


def _dataset_plans(
    data: LoadedQuestions, shot_data: LoadedQuestions, options: RobustnessOptions
) -> tuple[list[DatasetPlan], list[str]]:
    """Plan each dataset that has one of the tasks, and name the sources of the templates."""
    tasks, grader = options.tasks or list(TASKS), load_grader(options.grader)
    if "paraphrase" in (options.tasks or ()) and not any(s.has_paraphrases for s in data.sets):
        raise SteelyardError(
            "The paraphrase task needs other wordings of the questions, in a column named "
            "paraphrase or in rows that share an id."
        )
    near = as_path(data.source) if is_folder(as_path(data.source)) else None
    parts, sources = [], []
    for questions in data.sets:
        if set(tasks) & {*questions.design.tasks, *["paraphrase"] * questions.has_paraphrases}:
            is_official = questions.dataset in OFFICIAL and data.source != "starter"
            source = options.templates or ("official" if is_official else "starter")
            templates = load_templates(questions.dataset, source, near)
            variants = variants_of(questions, templates, tasks)
            shots = Shots.draw(questions, shot_data, options.shots) if options.shots else None
            graded = with_grader(questions, grader)
            parts.append(DatasetPlan(graded, variants, options.system, shots))
            sources.append(templates.source)
    if not parts:
        raise SteelyardError("The choice-order task needs questions with options.")
    return parts, list(dict.fromkeys(sources))


def _departures(data: str, templates: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    """Say how the questions and their prompts differ from SCORE's."""
    found = [
        f"starter {what} (model-written)" if source == "starter" else f"{what} from {source}"
        for what, source in [("questions", data), *(("templates", name) for name in templates)]
        if source != "official"
    ]
    return [*found, *own_conditions(settings)]


def own_conditions(settings: Mapping[str, Any]) -> list[str]:
    """Name what a run added to SCORE's way of asking. A hash stands for each text."""
    found = [
        f"{title} {digest(settings[name], 6)}"
        for name, title in _HASHED.items()
        if settings.get(name)
    ]
    named = ("shots", "reasoning_effort", "thinking")
    return [f"{n.replace('_', ' ')} {settings[n]}" for n in named if settings.get(n)] + found
