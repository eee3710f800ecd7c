"""How far a set of responses falls short of a whole SCORE row, in sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steelyard.robustness.benchmark import (
    DESIGNS,
    MAX_NEW_TOKENS,
    N_PROMPTS,
    OFFICIAL,
    SEEDS,
    TASKS,
    TEMPERATURE,
)
from steelyard.robustness.scoring.responses import LONG_SAMPLE, Responses

NOTABLE_SHARE = 0.1
ONE_SAMPLE = " The corrected protocol counts them as one sample, which has no consistency."

_FAILURES = {
    "too_long": "are longer than the model's context",
    "rejected": "were rejected",
    "unavailable": "got no response",
}


def gaps(every: Sequence[Responses], data: str | None) -> list[str]:
    """What is missing. A Result with any gap is partial."""
    found = [gap for responses in every for gap in _gaps_in(responses, data)]
    present = {responses.questions.dataset for responses in every}
    absent = [DESIGNS[name].title for name in OFFICIAL if name not in present]
    if 0 < len(absent) < len(OFFICIAL):
        found.append(f"no {' or '.join(absent)}")
    return found


def decoding_departures(
    *, max_new_tokens: object, temperature: object, chat_template: bool | None
) -> Iterator[str]:
    if max_new_tokens != MAX_NEW_TOKENS:
        yield f"at most {max_new_tokens} new tokens, not {MAX_NEW_TOKENS}"
    if temperature != TEMPERATURE:
        yield f"sampling at temperature {temperature}, not {TEMPERATURE}"
    if chat_template is False:
        yield "no chat template"


def sampling_remarks(every: Sequence[Responses]) -> list[str]:
    return [
        f"{responses.questions.design.title}: every question's samples are the very same text. If "
        "the server ignores the temperature, the non-greedy consistency means nothing."
        + ONE_SAMPLE
        * responses.is_unsampled
        for responses in every
        if any(len(text) >= LONG_SAMPLE for text in responses.unvarying_samples)
    ]


def remarks(
    every: Sequence[Responses], datasets: Mapping[str, Any], protocol: str
) -> Iterator[str]:
    """What would make a reader take the scores for something that they are not."""
    for responses in every:
        title = responses.questions.design.title
        for kind, failure in responses.failures.items():
            yield (
                f"{title}: {failure['count']:,} requests {_FAILURES[kind]}. They are left out, "
                f"not scored as wrong. The first: {failure['message']}"
            )
        if (dataset := datasets.get(responses.questions.dataset)) is None:
            continue
        if (share := dataset[protocol]["unreadable"]) >= NOTABLE_SHARE:
            yield f"{title}: no answer could be read in {share:.0%} of the responses."
        if (share := dataset["cut_off"] or 0) >= NOTABLE_SHARE:
            yield (
                f"{title}: {share:.0%} of the responses were cut off, by a limit on tokens or by "
                "the end of the model's context."
            )


def _gaps_in(responses: Responses, data: str | None) -> Iterator[str]:
    questions, design = responses.questions, responses.questions.design
    asked, held = len(questions.questions), sum(questions.available.values())
    official = held if data == "starter" else sum(design.sizes.values()) or held
    if asked != official:
        whose = "" if held == official else "SCORE's "
        yield f"{design.title}: {asked:,} of {whose}{official:,} questions"
    usual = {"prompt": N_PROMPTS, "choice_order": design.slots, "non_greedy": len(SEEDS)}
    for task in design.tasks:
        count = len(responses.columns.get(task, ()))
        if count == 0:
            yield f"{design.title}: no {TASKS[task].lower()} task"
        elif design.sizes and count < (usual[task] or 0):
            yield f"{design.title}: {count} of {usual[task]} {TASKS[task].lower()} variants"
    if missing := sum(row.count(None) for row in responses.replies):
        total = asked * len(responses.variants)
        yield f"{design.title}: {missing:,} of {total:,} responses missing"
