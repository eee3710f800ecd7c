"""The sampled measure: many replies a cell, each ended as soon as its code is decided."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from steelyard.core.hashing import code_hash
from steelyard.core.result import ProtocolName
from steelyard.humanlike.cells import Cell
from steelyard.humanlike.coding import code_trial
from steelyard.humanlike.running.asking import Answer, Asking
from steelyard.humanlike.trials import Trial
from steelyard.models.generation import Outcome, Request, Response, Stop, generate
from steelyard.models.generation.backend import digest
from steelyard.models.generation.running import past_thinking
from steelyard.models.generation.thinking import outside_thinking

_ANY_CODER = "0.1.0"  # a part of the keys of stored replies, so it never changes

# A model that continues text goes on past its answer, to the next question or the next sentence.
_END_OF_LINE = re.compile(r"(?<=\S)(?=[^\S\n]*\n)")
_END_OF_SENTENCE = re.compile(
    rf"{_END_OF_LINE.pattern}|(?<=[.!?])(?<!\b[A-Z][rs]\.)(?<!\bMrs\.)(?<!\.\.)(?=[\s\"\u201d])"
)


def plan(
    trials: Sequence[Trial], asking: Asking, *, samples: int, seed: int, whole: bool
) -> list[tuple[Trial, Request]]:
    """A cell's samples take its orders in turn. More samples extend the list of fewer."""
    by_cell: dict[Cell, list[Trial]] = defaultdict(list)
    for trial in trials:
        by_cell[trial.cell].append(trial)
    # Another coder may need more of a reply than this one kept, unless the reply is whole anyway.
    coder = _ANY_CODER if asking.backend.describe().is_endpoint else code_hash()
    planned = []
    for cell, orders in by_cell.items():
        first_seed = int(digest([seed, cell.id]), 16) % 2**30
        for place, trial in enumerate(orders):
            request = replace(asking.request(trial), stop=_stop(trial, asking.chat, whole, coder))
            planned += [
                (trial, replace(request, seed=first_seed + number))
                for number in range(place, samples, len(orders))
            ]
    return planned


def sample(
    planned: Sequence[tuple[Trial, Request]], asking: Asking, protocol: ProtocolName
) -> tuple[list[Answer], list[Outcome]]:
    requests, model = [request for _, request in planned], asking.backend
    ask = partial(
        generate,
        model=model,
        store=asking.store,
        label="Sampling replies",
        progress=asking.progress,
    )
    graded = past_thinking(requests, ask(requests), ask, model.describe(), asking.thinking_tokens)
    outcomes = [outcome for outcome in graded if outcome]  # `generate` leaves none out
    answers: list[Answer] = []
    known: dict[tuple[int, str], list[Answer]] = {}
    for (trial, _), outcome in zip(planned, outcomes, strict=True):
        if isinstance(outcome, Response):
            text = outcome.text if protocol == "upstream" else outcome.marked
            if (key := (id(trial), text)) not in known:
                known[key] = list(coded(trial, text, asking.chat, protocol))
            answers += known[key]
    return answers, outcomes


def coded(trial: Trial, text: str, chat: bool, protocol: ProtocolName) -> Iterator[Answer]:
    if trial.paired:
        for second, code in enumerate(code_trial(trial.stimulus, text)):
            yield Answer(trial, text.strip(), code, second=bool(second))
        return
    if trial.is_plain(chat) and (end := _end(trial).search(said := outside_thinking(text))):
        text = said[: end.start()]
    yield Answer(trial, text.strip(), trial.read(text.strip(), protocol).code)


def _end(trial: Trial) -> re.Pattern[str]:
    completes = trial.kind == "pronoun" or trial.cell.experiment in ("E4", "E5")
    return _END_OF_SENTENCE if completes else _END_OF_LINE


def _stop(trial: Trial, chat: bool, whole: bool, coder: str) -> Stop | None:
    plain, early = trial.is_plain(chat), not (whole or trial.paired)
    if not (plain or early):
        return None

    @lru_cache(maxsize=64)
    def is_decided(text: str) -> bool:
        has_ended = plain and _end(trial).search(outside_thinking(text))
        return bool(has_ended) or (early and trial.read(text).decided)

    return Stop(f"humanlike {coder} {trial.digest if early else 'whole'}", is_decided)
