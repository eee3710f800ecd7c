"""What a Result puts on the board, and what of it may be published."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, get_args

import numpy as np

from steelyard.core import hosting, redaction
from steelyard.core.board import Column, Measure, Metric
from steelyard.core.intervals import Estimate, item_keys, items_hash
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import ProtocolName, Result
from steelyard.robustness.benchmark import DESIGNS, MAX_NEW_TOKENS, TASKS, TEMPERATURE
from steelyard.robustness.scoring.marks import MISSING
from steelyard.robustness.scoring.metrics import HEADLINES, Key, MarkedDataset, Rates, estimates
from steelyard.robustness.scoring.results import is_greedy

METRICS = (
    Metric(
        "score",
        "SCORE",
        "Accuracy in percent, as the mean with the lowest and the highest variant, and the "
        "consistency rate (CR). Higher is better.",
        percent=True,
        digits=1,
    ),
)
FIGURES = {"accuracy": "Mean (Min, Max)", "consistency": "CR"}

_NOT_GREEDY = "not greedy"
_DIGITS = 3
_RATES: dict[str, Shape] = {**dict.fromkeys(HEADLINES, SCORE), "unreadable": ROUNDED}
_TASK: dict[str, Shape] = {**_RATES, "variants": {ANY: SCORE}}
_DATASET: dict[str, Shape] = {
    "questions": EXACT,
    "responses": EXACT,
    "cut_off": ROUNDED,
    **{name: {**_RATES, "tasks": dict.fromkeys(TASKS, _TASK)} for name in get_args(ProtocolName)},
}
_DETAILS: dict[str, Shape] = {
    "conditions": WORDS,
    "official": EXACT,
    "partial": EXACT,
    "published": EXACT,
    "datasets": dict.fromkeys(DESIGNS, _DATASET),
}
_SETTINGS: dict[str, Shape] = dict.fromkeys(
    ("limit", "max_new_tokens", "temperature", "top_p", "top_k", "chat_template"), EXACT
)


def column(dataset: str, figure: str) -> Column:
    title = DESIGNS[dataset].title
    label = f"{title} {FIGURES[figure]}"
    return Column(metric=METRICS[0].key, key=f"{dataset}/{figure}", label=label, task=title)


def measures(result: Result) -> list[Measure]:
    return [measure for name in DESIGNS for measure in _measures(result, name)]


def conditions(result: Result) -> str:
    """One dataset's share of a run keeps the whole run's."""
    stated = str(result.details.get("conditions") or _conditions(result))
    if is_greedy(result.provenance) or _NOT_GREEDY in stated:
        return stated
    return f"{stated}, {_NOT_GREEDY}"


def _conditions(result: Result) -> str:
    source, settings = result.provenance, result.provenance.settings
    tokens = settings.get("max_new_tokens", MAX_NEW_TOKENS)
    temperature = settings.get("temperature", TEMPERATURE)
    usual = "official" if source.data == "official" else "starter"
    templates = settings.get("templates") or usual
    return hosting.conditions(
        source.protocol,
        source.data,
        source.split,
        settings.get("limit"),
        None if tokens == MAX_NEW_TOKENS else f"{tokens} new tokens",
        None if temperature == TEMPERATURE else f"temperature {temperature}",
        None
        if templates == usual
        else f"{templates if templates in hosting.PUBLIC else 'own'} prompts",
        *(f"{name} {settings[name]}" for name in ("top_p", "top_k") if _is_set(settings, name)),
        *dict.fromkeys(_shortfalls(result)),
    )


def redact(result: Result) -> Result:
    named = result.details | {"conditions": conditions(result)}
    scores = {f"{name}/{figure}": _DIGITS for name in DESIGNS for figure in HEADLINES}
    whole = result.model_copy(update={"details": named})
    return redaction.redact(whole, scores, _DETAILS, _SETTINGS, _DIGITS)


def _is_set(settings: Mapping[str, Any], name: str) -> bool:
    return settings.get(name) is not None and (name, settings[name]) != ("top_p", 1)


def _shortfalls(result: Result) -> Iterator[str]:
    """A row without some of its responses is not scored on what the others are."""
    for name, dataset in result.details.get("datasets", {}).items():
        sheets = dataset.get("items", {}).get(result.provenance.protocol, {})
        if sheets:
            yield from (
                f"no {TASKS[t].lower()} task" for t in DESIGNS[name].tasks if t not in sheets
            )
        if any(MISSING in row for sheet in sheets.values() for row in sheet["grades"]):
            yield "some responses missing"


def _measures(result: Result, name: str) -> Iterator[Measure]:
    scores = {key: s for key in HEADLINES if (s := result.scores.get(f"{name}/{key}"))}
    dataset = result.details.get("datasets", {}).get(name, {})
    items, by_question = _by_question(name, dataset, result.provenance.protocol)
    spread = (scores["min"].value, scores["max"].value) if {"min", "max"} <= scores.keys() else None
    for figure in filter(scores.__contains__, FIGURES):
        yield Measure(
            column=column(name, figure),
            score=scores[figure],
            spread=spread if figure == "accuracy" else None,
            items=items,
            estimates=[by_question[(figure,)]] if by_question else [],
        )


def _by_question(
    name: str, details: Mapping[str, Any], protocol: ProtocolName
) -> tuple[str | None, dict[Key, Estimate]]:
    """A hash of the questions and variants that have a response, and the estimates on those."""
    if not details.get("items"):
        return None, {}
    dataset = MarkedDataset.model_validate(details)
    marks, digests = dataset.marks(protocol), dataset.items.digest
    variants = sorted((task, sheet.variants) for task, sheet in marks.items())
    missing = sorted(
        (digests[row], task, sheet.variants[place])
        for task, sheet in marks.items()
        for row, place in np.argwhere(sheet.where(MISSING)).tolist()
    )
    rates_of = partial(
        Rates.of,
        subjects=dataset.items.subject,
        available=dataset.available,
        macro=DESIGNS[name].macro,
        protocol=protocol,
    )
    items = items_hash(sorted(digests), variants, *missing)
    return items, estimates(rates_of, marks, marks, item_keys(digests))
