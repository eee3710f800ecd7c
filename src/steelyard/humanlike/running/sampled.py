"""The sampled measure: many replies a cell, each ended as soon as its code is decided."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from steelyard.core.result import ProtocolName
from steelyard.core.version import __version__
from steelyard.humanlike.cells import Cell
from steelyard.humanlike.coding import code_trial
from steelyard.humanlike.running.asking import Answer, Asking
from steelyard.humanlike.trials import Trial
from steelyard.models.generation import Outcome, Request, Response, Stop, generate
from steelyard.models.generation.requests import digest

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
    planned = []
    for cell, orders in by_cell.items():
        first_seed = int(digest([seed, cell.id]), 16) % 2**30
        for place, trial in enumerate(orders):
            request = replace(asking.request(trial), stop=_stop(trial, asking.chat, whole))
            planned += [
                (trial, replace(request, seed=first_seed + number))
                for number in range(place, samples, len(orders))
            ]
    return planned


def sample(
    planned: Sequence[tuple[Trial, Request]], asking: Asking, protocol: ProtocolName
) -> tuple[list[Answer], list[Outcome]]:
    outcomes = generate(
        [request for _, request in planned],
        asking.backend,
        asking.store,
        label="Sampling replies",
        progress=asking.progress,
    )
    answers: list[Answer] = []
    known: dict[tuple[int, str], list[Answer]] = {}
    for (trial, _), outcome in zip(planned, outcomes, strict=True):
        if isinstance(outcome, Response):
            key = id(trial), outcome.text
            if key not in known:
                known[key] = list(coded(trial, outcome.text, asking.chat, protocol))
            answers += known[key]
    return answers, outcomes


def coded(trial: Trial, text: str, chat: bool, protocol: ProtocolName) -> Iterator[Answer]:
    if trial.paired:
        for second, code in enumerate(code_trial(trial.stimulus, text)):
            yield Answer(trial, text.strip(), code, second=bool(second))
        return
    if trial.is_plain(chat) and (end := _end(trial).search(text)):
        text = text[: end.start()]
    yield Answer(trial, text.strip(), trial.read(text.strip(), protocol).code)


def _end(trial: Trial) -> re.Pattern[str]:
    completes = trial.kind == "pronoun" or trial.cell.experiment in ("E4", "E5")
    return _END_OF_SENTENCE if completes else _END_OF_LINE


def _stop(trial: Trial, chat: bool, whole: bool) -> Stop | None:
    plain, early = trial.is_plain(chat), not (whole or trial.paired)
    if not (plain or early):
        return None

    @lru_cache(maxsize=64)
    def is_decided(text: str) -> bool:
        return bool(plain and _end(trial).search(text)) or (early and trial.read(text).decided)

    # Another version's coder may need more of a reply than this one kept.
    return Stop(f"humanlike {__version__} {trial.digest if early else 'whole'}", is_decided)
