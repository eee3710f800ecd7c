"""What a run asks, and of which model. With the stored responses it is all that scoring needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import BaseModel

from steelyard.core.result import Provenance, Result
from steelyard.models.generation import Description, Failure, Outcome, Request, Response, describe
from steelyard.models.generation.running import Ask, past_thinking, thinking_notes
from steelyard.robustness.marks import ReplyText, Responses
from steelyard.robustness.options import SEEDS
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.scoring import decoding_departures, sampling_remarks, score_responses
from steelyard.robustness.variants import Variant

FORMAT = 2
"""Format 1 has no system messages and no room for thinking, and is read as it is."""


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    """Of the non-greedy task, as are the rest."""
    top_p: float
    top_k: int | None
    seed: int
    thinking_tokens: int | None = None
    """The room for thinking beside `max_new_tokens`; None if that counts the whole reply."""

    def request(self, question: Question, variant: Variant) -> Request:
        prompt, system = variant.prompt(question), variant.template.render_system(question.category)
        if variant.task != "non_greedy":
            return Request(prompt, system, self.max_new_tokens)
        # Seed 0 gives SCORE's 1 to 5, seed 1 gives 6 to 10.
        seed = self.seed * len(SEEDS) + int(variant.label)
        return Request(
            prompt,
            system,
            max_tokens=self.max_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=seed,
        )


class Outcomes(NamedTuple):
    """Of a part's requests, in their order."""

    first: Sequence[Outcome | None]
    graded: Sequence[Outcome | None]
    """The same, except where a reply was asked again with room for thinking."""


@dataclass(frozen=True)
class DatasetPlan:
    """One dataset's share of a run."""

    questions: QuestionSet
    variants: tuple[Variant, ...]

    def requests(self, decoding: Decoding) -> list[Request]:
        """Question by question, so that prompts which begin alike come together."""
        return [
            decoding.request(question, variant)
            for question in self.questions.questions
            for variant in self.variants
        ]

    def responses(self, outcomes: Outcomes) -> Responses:
        failures: dict[str, dict[str, Any]] = {}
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
    whole, reply = (
        ReplyText(first.text, first.is_cut_off),
        ReplyText(graded.marked, graded.is_cut_off),
    )
    return reply if reply == whole else reply._replace(first=whole)


class RunPlan(BaseModel):
    format: int = FORMAT
    provenance: Provenance
    identity: dict[str, Any]
    """The back end's, under which its responses are stored."""
    description: Description
    store: str
    """The folder of responses, absolute or within the run's."""
    decoding: Decoding
    departures: list[str]
    notes: list[str]
    parts: list[DatasetPlan]

    def outcomes(self, part: DatasetPlan, ask: Ask) -> Outcomes:
        first = ask(requests := part.requests(self.decoding))
        room = self.decoding.thinking_tokens
        return Outcomes(first, past_thinking(requests, first, ask, self.description, room))

    def score(self, outcomes: Sequence[Outcomes], *, progress: bool) -> Result:
        """`outcomes` are those of each part."""
        graded = [outcome for of_part in outcomes for outcome in of_part.graded if outcome]
        model = describe(_Recorded(self), graded)
        departures = [
            *self.departures,
            *decoding_departures(
                max_new_tokens=self.decoding.max_new_tokens,
                temperature=self.decoding.temperature,
                chat_template=model.chat_template,
            ),
        ]
        room = self.decoding.thinking_tokens
        settings = {**self.provenance.settings, **model.settings, "thinking_tokens": room}
        every, unsampled = list(map(DatasetPlan.responses, self.parts, outcomes)), []
        if model.is_endpoint:
            unsampled = sampling_remarks(every)
            if count := sum(len(r.replies) for r in every if r.is_unsampled) * len(SEEDS):
                settings["ignored"] = {"temperature": count, **settings.get("ignored", {})}
            every = [responses.as_sampled(self.provenance.protocol) for responses in every]
        if "temperature" in settings.get("ignored", ()):
            departures.append("the model sampled at a temperature of its own")
        return score_responses(
            every,
            self.provenance.model_copy(update={"settings": settings}),
            departures=departures,
            notes=[*self.notes, *model.notes, *unsampled, *thinking_notes(graded, room)],
            progress=progress,
        )


@dataclass(frozen=True)
class _Recorded:
    """The back end as a plan remembers it. It can be described, but has nothing more to say."""

    plan: RunPlan

    def identity(self) -> Mapping[str, Any]:
        return self.plan.identity

    def describe(self) -> Description:
        return self.plan.description

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        return iter(())
