"""The two ways to measure a model's distribution of codes.

The sampled measure draws many replies, and ends each as soon as its code is decided. The exact
measure reads each answer's probability from one pass over the prompt.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath
from steelyard.core.hashing import code_hash, digest
from steelyard.humanlike.coding import code_trial
from steelyard.humanlike.coding.inputs import OTHER
from steelyard.humanlike.options import HumanlikeOptions
from steelyard.humanlike.replies import Observation
from steelyard.humanlike.results import MeasureKind
from steelyard.humanlike.trials import SECOND_COMPLETION, CellName, Trial
from steelyard.models import generation
from steelyard.models.generation import (
    Backend,
    Outcome,
    ProbabilityBackend,
    Request,
    Response,
    Stop,
)
from steelyard.models.generation.asking import Asker, Readability
from steelyard.models.generation.running import confirm_server, past_thinking, room_for_thinking
from steelyard.models.generation.store import ResponseStore
from steelyard.models.generation.thinking import outside_thinking

MAX_TOKENS = 100
MAX_REPLIES = 900_000
"""The most replies in one run, so that its table of replies can be read again."""
MOST_THINKING = 0.01
"""The chance that a reply begins by thinking, above which its first words are not its answer."""

_LENIENT = frozenset({"E8", "E10"})  # even nonsense or "I cannot say" gets their code 0
_STOP_RULE = "humanlike 0.1.0"  # a part of the keys of stored replies, so it never changes

# A model that continues text goes on past its answer, to the next question or the next sentence.
_END_OF_LINE = re.compile(r"(?<=\S)(?=[^\S\n]*\n)")
_END_OF_SENTENCE = re.compile(
    rf"{_END_OF_LINE.pattern}|(?<=[.!?])(?<!\b[A-Z][rs]\.)(?<!\bMrs\.)(?<!\.\.)(?=[\s\"\u201d])"
)

_Ask = Callable[..., list[Outcome]]


class Measured(NamedTuple):
    """What a model gave for some trials."""

    observations: list[Observation]
    """Its coded replies, or the probability of each code."""
    outcomes: list[tuple[Trial, Outcome]]
    """The outcome of each request, with its trial."""


class ThinksFirstError(SteelyardError):
    """The model's answer cannot be read from the beginning of its reply."""


class Respondent:
    """A model that takes part in the experiments, with all that it is to be asked."""

    def __init__(
        self, backend: Backend, trials: Sequence[Trial], options: HumanlikeOptions, progress: bool
    ) -> None:
        self.backend, self.options = backend, options
        self._generate = partial(generation.generate, progress=progress)
        self.max_tokens = options.max_tokens or MAX_TOKENS
        self.thinking_tokens = room_for_thinking(
            options.max_tokens, options.thinking_tokens, options.protocol
        )
        self.chat = backend.describe().chat_template is not False  # or it only continues text
        exact = options.measure == "exact"
        if exact and not isinstance(backend, ProbabilityBackend):
            raise SteelyardError("Exact probabilities need a local model. Use --measure sampled.")
        self.exact_trials = [trial for trial in trials if exact and trial.kind != "free"]
        self.sample_requests = self._plan(
            trial for trial in trials if not exact or trial.kind == "free"
        )

    @property
    def requests(self) -> list[Request]:
        """The requests for all the samples."""
        return [request for _, request in self.sample_requests]

    def measure(self, store: StrPath | None, asker: Asker | None = None) -> Measured:
        """Ask for whatever the store lacks, and code the replies.

        An `asker` keeps the samples within the budget, and stops if the first are of no use.
        """
        rows, asked = self._compute(store) if self.exact_trials else ([], [])
        if not self.sample_requests:
            return Measured(rows, asked)
        ask: _Ask = partial(self._generate, model=self.backend, store=store)
        if asker and store:
            asker.begin(self.requests, store, self._readability())
            ask = asker.ask
        replies, further = self._sample(partial(self._ask, ask))
        return Measured(rows + replies, asked + further)

    def so_far(self, store: StrPath) -> Measured:
        """Code the samples of a run that was stopped, and ask for none."""
        stored = ResponseStore(store).read(self.backend.identity())
        unasked = generation.Failure("unavailable", "The run stopped before it had this reply.")
        return self._sample(lambda requests: [stored.get(one.key, unasked) for one in requests])

    def confirm(self, store: StrPath) -> None:
        """Raise if an endpoint now serves another model than the one whose replies are stored."""
        confirm_server(self.backend, self.sample_requests[0][1], store)

    def request(self, trial: Trial) -> Request:
        """Make the request for one reply to a trial."""
        prompt, system = trial.messages(self.chat)
        return Request(
            prompt, system, self.max_tokens, self.options.temperature, self.options.top_p
        )

    def _plan(self, trials: Iterable[Trial]) -> list[tuple[Trial, Request]]:
        """List the samples to draw. A cell's orders take turns, so more samples extend fewer."""
        by_cell: dict[CellName, list[Trial]] = defaultdict(list)
        for trial in trials:
            by_cell[trial.cell].append(trial)
        if len(by_cell) * self.options.samples > MAX_REPLIES:
            raise SteelyardError(f"That is more than the limit of {MAX_REPLIES:,} replies a run.")
        planned = []
        for cell, orders in by_cell.items():
            first_seed = int(digest([self.options.seed, cell.id]), 16) % 2**30
            for place, trial in enumerate(orders):
                request = replace(self.request(trial), stop=self._stop(trial))
                planned += [
                    (trial, replace(request, seed=first_seed + number))
                    for number in range(place, self.options.samples, len(orders))
                ]
        return planned

    def _readability(self) -> Readability:
        experiments = [trial.cell.experiment for trial, _ in self.sample_requests]
        has_others = not _LENIENT.issuperset(experiments)

        def is_readable(index: int, response: Response) -> bool:
            coded = self.code(self.sample_requests[index][0], self._text(response))
            useless = (OTHER, "0") if has_others and experiments[index] in _LENIENT else (OTHER,)
            # Exact probabilities give the run a score, whatever its samples are like.
            return bool(self.exact_trials) or any(one.code not in useless for one in coded)

        return Readability(
            experiments,
            is_readable,
            limit_flag="--max-tokens",
            cure="Check that the prompts ask for one of the answers that can be coded",
        )

    def _text(self, response: Response) -> str:
        return response.text if self.options.protocol == "upstream" else response.marked

    def _sample(self, ask: Callable[[Sequence[Request]], list[Outcome]]) -> Measured:
        requests, description = self.requests, self.backend.describe()
        outcomes = past_thinking(requests, ask(requests), ask, description, self.thinking_tokens)
        asked = [
            (trial, one)
            for (trial, _), one in zip(self.sample_requests, outcomes, strict=True)
            if one
        ]
        replies: list[Observation] = []
        known: dict[tuple[int, str], list[Observation]] = {}
        for trial, outcome in asked:
            if isinstance(outcome, Response):
                text = self._text(outcome)
                if (key := (id(trial), text)) not in known:
                    known[key] = self.code(trial, text)
                replies += (one._replace(response=outcome) for one in known[key])
        return Measured(replies, asked)

    def code(self, trial: Trial, text: str) -> list[Observation]:
        """Code one reply. A paired trial gives a row for each of its two completions."""
        if trial.paired:
            cells = trial.cell, trial.cell._replace(experiment=SECOND_COMPLETION)
            coded = zip(cells, code_trial(trial.stimulus, text), strict=True)
            return [Observation(*pair, reply=text.strip(), trial=trial) for pair in coded]
        said = outside_thinking(text) if trial.is_plain(self.chat) else ""
        if end := _end(trial).search(said):
            text = said[: end.start()]
        code = trial.read(text.strip(), self.options.protocol).code
        return [Observation(trial.cell, code, reply=text.strip(), trial=trial)]

    def _compute(self, store: StrPath | None) -> Measured:
        """Compute each option's probability. A cell's is the mean over its orders."""
        assert isinstance(self.backend, ProbabilityBackend)
        # Probabilities pass through `generate` as JSON replies, so that they are stored and resume.
        requests, queries = [], {}
        for trial in self.exact_trials:
            query = _spellings(trial, self.chat)
            # Nothing is generated: the `Stop` only puts the spellings into the request's key.
            name = digest([query.lead, list(query.spellings.items())])
            request = replace(self.request(trial), max_tokens=1, stop=Stop(name, bool))
            requests.append(request)
            queries[request.key] = query
        backend = _OptionProbabilities(self.backend, queries)
        outcomes = self._generate(requests, backend, store, label="Computing probabilities")
        asked = list(zip(self.exact_trials, outcomes, strict=True))
        orders = defaultdict(list)
        for trial, outcome in asked:
            if isinstance(outcome, Response):
                orders[trial.cell].append((trial, json.loads(outcome.text)))
        rows = []
        for trial, shares in chain.from_iterable(orders.values()):
            kind: MeasureKind = "exact" if trial.kind == "closed" else "next-word"
            row = partial(Observation, trial.cell, measure=kind, trial=trial)
            weight = 1 / len(orders[trial.cell])
            for option, code in trial.options.items():
                rows.append(row(code, weight * min(1.0, shares.get(option, 0.0)), reply=option))
            rows.append(row(OTHER, weight * max(0.0, 1 - sum(shares.values()))))
        return Measured(rows, asked)

    def _ask(self, ask: _Ask, requests: Sequence[Request]) -> list[Outcome]:
        """Get the replies. One that an earlier coder ended too soon for this one is drawn again."""
        outcomes = ask(requests, label="Sampling replies")
        again = {
            index: replace(request, stop=replace(stop, name=f"{stop.name} {code_hash()}"))
            for index, (request, outcome) in enumerate(zip(requests, outcomes, strict=True))
            if (stop := request.stop) and _ended_too_soon(outcome, stop)
        }
        if again:
            longer = ask([*again.values()], label="Extending replies")
            for index, outcome in zip(again, longer, strict=True):
                outcomes[index] = outcome
        return outcomes

    def _stop(self, trial: Trial) -> Stop | None:
        # Upstream's coder reads a whole reply.
        whole = self.options.whole_replies or self.options.protocol == "upstream"
        plain, early = trial.is_plain(self.chat), not (whole or trial.paired)
        if not (plain or early):
            return None

        @lru_cache(maxsize=64)
        def is_decided(text: str) -> bool:
            has_ended = plain and _end(trial).search(outside_thinking(text))
            return bool(has_ended) or (early and trial.read(text).decided)

        return Stop(f"{_STOP_RULE} {trial.digest if early else 'whole'}", is_decided)


def _ended_too_soon(outcome: Outcome, stop: Stop) -> bool:
    if not isinstance(outcome, Response) or outcome.finish != "decided":
        return False
    return not stop.is_decided(outcome.marked)


def _end(trial: Trial) -> re.Pattern[str]:
    completes = trial.kind == "pronoun" or trial.cell.experiment in ("E4", "E5")
    return _END_OF_SENTENCE if completes else _END_OF_LINE


@dataclass(frozen=True)
class _OptionSpellings:
    """The beginnings of a reply that count as each option."""

    lead: str
    """The fragment that the reply is taken to have repeated first."""
    spellings: Mapping[str, str]
    """Text after `lead` -> option."""

    def texts(self, openings: Sequence[Sequence[int]]) -> list[str | Sequence[int]]:
        """List the spellings, then the `openings` of thinking, then the lead if there is one."""
        spelled = (self.lead + text for text in self.spellings)
        return [*spelled, *openings, *[self.lead] * bool(self.lead)]

    def probabilities(
        self, found: generation.Continuations, unknown: int | None
    ) -> dict[str, float]:
        """Add up each option's spellings, but for those that need the `unknown` token."""
        given, said = (found.log_probability[-1], len(found.tokens[-1])) if self.lead else (0.0, 0)
        shares = dict.fromkeys(self.spellings.values(), 0.0)
        if not np.isfinite(given):  # top-p has ruled the fragment out
            return shares
        claimed: dict[tuple[int, ...], tuple[str, float]] = {}
        entries = zip(self.spellings, found.tokens, np.exp(found.as_word - given), strict=False)
        # Longest first, since "agree" must not also claim the replies "agree strongly".
        for text, tokens, probability in sorted(entries, key=lambda entry: -len(entry[1])):
            if tokens not in claimed and unknown not in tokens[said:]:
                longer = sum(
                    share
                    for other, (words, share) in claimed.items()
                    if other[: len(tokens)] == tokens and not words[len(text) :][:1].isalnum()
                )
                claimed[tokens] = text, max(0.0, float(probability) - longer)
                shares[self.spellings[text]] += claimed[tokens][1]
        return shares


def _spellings(trial: Trial, chat: bool) -> _OptionSpellings:
    options = trial.options
    if trial.design is None or trial.kind == "closed":
        # The options' own spellings come last, so that they win where two differ only in case.
        cases = [
            *((text.lower(), text) for text in options),
            *((text[:1].upper() + text[1:], text) for text in options),
            *((text, text) for text in options),
        ]
        return _OptionSpellings(
            "", {space + text: option for text, option in cases for space in ("", " ")}
        )
    fragment = trial.design.fragment(trial.stimulus)
    joints = (" ",) if fragment.casefold().endswith((",", "because")) else (" ", ", ")
    lead = "" if trial.is_plain(chat) else fragment if chat else f" {fragment}"
    return _OptionSpellings(
        lead, {joint + pronoun: pronoun for pronoun in options for joint in joints}
    )


@dataclass(frozen=True)
class _OptionProbabilities:
    """A back end whose replies are probabilities as JSON, so that they are stored like replies."""

    model: ProbabilityBackend
    queries: Mapping[str, _OptionSpellings]

    def identity(self) -> Mapping[str, Any]:
        return {**self.model.identity(), "replies": "probabilities"}

    def describe(self) -> generation.Description:
        return self.model.describe()

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        queries = [self.queries[request.key] for request in requests]
        openings = list(map(self.model.thinking_openings, requests))
        texts = map(_OptionSpellings.texts, queries, openings)
        asked = list(zip(requests, texts, strict=True))
        for index, found in enumerate(self.model.continuations(asked)):
            if isinstance(found, generation.Failure):
                yield index, found
                continue
            start = len(queries[index].spellings)
            thinking = found.log_probability[start : start + len(openings[index])]
            if np.exp(thinking).sum() > MOST_THINKING:
                raise ThinksFirstError(
                    f"{self.describe().model} thinks before it answers, so the first words of a "
                    "reply are not its answer, and have no exact probability. Use --measure "
                    "sampled, or --thinking off."
                )
            shares = queries[index].probabilities(found, self.model.tokenizer.unk_token_id)
            yield index, Response(json.dumps(shares))
