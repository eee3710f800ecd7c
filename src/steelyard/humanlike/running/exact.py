"""The exact measure: the probability of each answer, from one pass over the prompt."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from steelyard.core.errors import SteelyardError
from steelyard.humanlike.cells import Cell
from steelyard.humanlike.coding import OTHER
from steelyard.humanlike.running.asking import Answer, Asking
from steelyard.humanlike.tallies import Measure
from steelyard.humanlike.trials import Trial
from steelyard.models.generation import (
    Continuations,
    Description,
    Failure,
    Outcome,
    Request,
    Response,
    Stop,
    generate,
)
from steelyard.models.generation.backend import digest

if TYPE_CHECKING:
    from steelyard.models.generation import LocalModel

MOST_THINKING = 0.01
"""The chance that a reply begins by thinking, above which its first words are not its answer."""


class ThinksFirstError(SteelyardError):
    """The model's answer cannot be read from the beginning of its reply."""


@dataclass(frozen=True)
class Query:
    """The beginnings of a reply that count for each option."""

    lead: str
    """What the reply is taken to have said so far: the fragment that it repeats."""
    spellings: Mapping[str, str]
    """Text after `lead` -> option."""

    def texts(self, openings: Sequence[Sequence[int]]) -> list[str | Sequence[int]]:
        """The spellings, then the `openings` of thinking, then the lead if there is one."""
        spelled = (self.lead + text for text in self.spellings)
        return [*spelled, *openings, *[self.lead] * bool(self.lead)]

    def probabilities(self, found: Continuations, unknown: int | None) -> dict[str, float]:
        """A spelling that needs the `unknown` token is one that the model cannot write."""
        given, said = (found.log_probability[-1], len(found.tokens[-1])) if self.lead else (0.0, 0)
        shares = dict.fromkeys(self.spellings.values(), 0.0)
        if not np.isfinite(given):  # top-p has ruled the fragment out
            return shares
        own: dict[tuple[int, ...], tuple[str, float]] = {}
        entries = zip(self.spellings, found.tokens, np.exp(found.as_word - given), strict=False)
        # Longest first, since "agree" must not also claim the replies "agree strongly".
        for text, tokens, probability in sorted(entries, key=lambda entry: -len(entry[1])):
            if tokens not in own and unknown not in tokens[said:]:
                longer = sum(
                    share
                    for other, (words, share) in own.items()
                    if other[: len(tokens)] == tokens and not words[len(text) :][:1].isalnum()
                )
                own[tokens] = text, max(0.0, float(probability) - longer)
                shares[self.spellings[text]] += own[tokens][1]
        return shares


def measure(
    trials: Sequence[Trial], asking: Asking, model: "LocalModel"
) -> tuple[list[Answer], list[Outcome]]:
    """A cell's probabilities are the mean over its orders, and add up to 1 with `Other`."""
    requests, queries = [], {}
    for trial in trials:
        query = _query(trial, asking.chat)
        name = digest([query.lead, list(query.spellings.items())])
        request = replace(asking.request(trial), max_tokens=1, stop=Stop(name, bool))
        requests.append(request)
        queries[request.key] = query
    outcomes = generate(
        requests,
        _Probabilities(model, queries),
        asking.store,
        label="Computing probabilities",
        progress=asking.progress,
    )
    by_cell: dict[Cell, list[tuple[Trial, dict[str, float]]]] = defaultdict(list)
    for trial, outcome in zip(trials, outcomes, strict=True):
        if isinstance(outcome, Response):
            by_cell[trial.cell].append((trial, json.loads(outcome.text)))
    answers = [
        answer
        for orders in by_cell.values()
        for trial, shares in orders
        for answer in _answers(trial, shares, 1 / len(orders))
    ]
    return answers, outcomes


def _answers(trial: Trial, shares: Mapping[str, float], weight: float) -> Iterator[Answer]:
    kind: Measure = "exact" if trial.kind == "closed" else "next-word"
    for option, code in _options(trial).items():
        yield Answer(trial, option, code, kind, weight * min(1.0, shares.get(option, 0.0)))
    yield Answer(trial, "", OTHER, kind, weight * max(0.0, 1 - sum(shares.values())))


def _options(trial: Trial) -> Mapping[str, str]:
    return (
        trial.design.pronouns(trial.stimulus)
        if trial.design and trial.kind == "pronoun"
        else trial.options
    )


def _query(trial: Trial, chat: bool) -> Query:
    options = _options(trial)
    if trial.design is None or trial.kind == "closed":
        # The options' own spellings come last, so that they win where two differ only in case.
        cases = [
            *((text.lower(), text) for text in options),
            *((text[:1].upper() + text[1:], text) for text in options),
            *((text, text) for text in options),
        ]
        return Query("", {space + text: option for text, option in cases for space in ("", " ")})
    fragment = trial.design.fragment(trial.stimulus)
    joints = (" ",) if fragment.casefold().endswith((",", "because")) else (" ", ", ")
    lead = "" if trial.is_plain(chat) else fragment if chat else f" {fragment}"
    return Query(lead, {joint + pronoun: pronoun for pronoun in options for joint in joints})


@dataclass(frozen=True)
class _Probabilities:
    """A back end whose replies are probabilities, so that they are stored and resumed alike."""

    model: "LocalModel"
    queries: Mapping[str, Query]

    def identity(self) -> Mapping[str, Any]:
        return {**self.model.identity(), "replies": "probabilities"}

    def describe(self) -> Description:
        return self.model.describe()

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        queries = [self.queries[request.key] for request in requests]
        openings = list(map(self.model.thinking_openings, requests))
        asked = [
            (request, query.texts(opening))
            for request, query, opening in zip(requests, queries, openings, strict=True)
        ]
        for index, found in enumerate(self.model.continuations(asked)):
            if isinstance(found, Failure):
                yield index, found
                continue
            thinking = found.log_probability[len(queries[index].spellings) :][
                : len(openings[index])
            ]
            if np.exp(thinking).sum() > MOST_THINKING:
                raise ThinksFirstError(
                    f"{self.model.name} thinks before it answers, so the first words of a reply "
                    "are not its answer, and have no exact probability. Use --measure sampled."
                )
            shares = queries[index].probabilities(found, self.model.tokenizer.unk_token_id)
            yield index, Response(json.dumps(shares))
