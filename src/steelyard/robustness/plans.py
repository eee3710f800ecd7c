"""What a run asks, and of which model. With the stored responses it is all that scoring needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from steelyard.core.result import Provenance, Result
from steelyard.models.generation import Description, Failure, Outcome, Request, Response, describe
from steelyard.robustness.benchmark import SEEDS
from steelyard.robustness.data.questions import QuestionSet
from steelyard.robustness.scoring.responses import Reply, Responses
from steelyard.robustness.scoring.results import score_responses
from steelyard.robustness.scoring.standing import decoding_departures, sampling_remarks
from steelyard.robustness.variants import Variant

FORMAT = 1


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    temperature: float
    """Of the non-greedy task, as are the rest."""
    top_p: float
    top_k: int | None
    seed: int

    def request(self, prompt: str, variant: Variant) -> Request:
        if variant.task != "non_greedy":
            return Request(prompt, max_tokens=self.max_new_tokens)
        # Seed 0 gives SCORE's 1 to 5, seed 1 gives 6 to 10.
        seed = self.seed * len(SEEDS) + int(variant.label)
        return Request(
            prompt,
            max_tokens=self.max_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=seed,
        )


@dataclass(frozen=True)
class Part:
    """One dataset's share of a run."""

    questions: QuestionSet
    variants: tuple[Variant, ...]

    def requests(self, decoding: Decoding) -> list[Request]:
        """Question by question, so that prompts which begin alike come together."""
        return [
            decoding.request(variant.prompt(question), variant)
            for question in self.questions.questions
            for variant in self.variants
        ]

    def responses(self, outcomes: Sequence[Outcome | None]) -> Responses:
        """`outcomes` are in the order of `requests`."""
        failures: dict[str, dict[str, Any]] = {}
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                failures.setdefault(outcome.kind, {"count": 0, "message": outcome.message})
                failures[outcome.kind]["count"] += 1
        replies = [
            Reply(o.text, o.finish == "length") if isinstance(o, Response) else None
            for o in outcomes
        ]
        width = len(self.variants)
        rows = [replies[start : start + width] for start in range(0, len(replies), width)]
        return Responses(self.questions, self.variants, rows, failures)


class Plan(BaseModel):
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
    parts: list[Part]

    def score(self, outcomes: Sequence[Sequence[Outcome | None]], *, progress: bool) -> Result:
        """`outcomes` has a list for each part."""
        model = describe(_Recorded(self), [o for of_part in outcomes for o in of_part if o])
        departures = [
            *self.departures,
            *decoding_departures(
                max_new_tokens=self.decoding.max_new_tokens,
                temperature=self.decoding.temperature,
                chat_template=model.chat_template,
            ),
        ]
        if "temperature" in model.settings.get("ignored", ()):
            departures.append("the model sampled at a temperature of its own")
        settings = {**self.provenance.settings, **model.settings}
        every = [part.responses(own) for part, own in zip(self.parts, outcomes, strict=True)]
        unsampled = sampling_remarks(every) if "endpoint" in model.settings else []
        return score_responses(
            every,
            self.provenance.model_copy(update={"settings": settings}),
            departures=departures,
            notes=[*self.notes, *model.notes, *unsampled],
            progress=progress,
        )


@dataclass(frozen=True)
class _Recorded:
    """The back end as a plan remembers it. It can be described, but has nothing more to say."""

    plan: Plan

    def identity(self) -> Mapping[str, Any]:
        return self.plan.identity

    def describe(self) -> Description:
        return self.plan.description

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        return iter(())
