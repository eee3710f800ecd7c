"""What both measures share: the settings of a request, and the rows that come back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from steelyard.core.errors import SteelyardError
from steelyard.humanlike.tallies import Measure
from steelyard.humanlike.trials import Trial
from steelyard.models.generation import Backend, Failure, Outcome, Request, ResponseStore


@dataclass(frozen=True)
class Asking:
    backend: Backend
    store: ResponseStore | None
    chat: bool
    """False for a model that only continues text."""
    temperature: float
    top_p: float
    max_tokens: int
    progress: bool
    thinking_tokens: int | None = None

    def request(self, trial: Trial) -> Request:
        prompt, system = trial.messages(self.chat)
        return Request(prompt, system, self.max_tokens, self.temperature, self.top_p)


class Answer(NamedTuple):
    """A row of the table of replies."""

    trial: Trial
    text: str
    code: str
    measure: Measure = "sampled"
    probability: float | None = None
    second: bool = False
    """Whether it is the second completion of a paired trial."""


def unfinished_shares(asked: Sequence[tuple[Trial, Outcome]]) -> dict[str, float]:
    """By cell, the share of requests that failed or ran out of tokens before any answer."""
    totals = Counter(trial.cell.id for trial, _ in asked)
    lost = Counter(trial.cell.id for trial, o in asked if isinstance(o, Failure) or o.is_unanswered)
    return {cell: count / totals[cell] for cell, count in lost.items()}


def failure_notes(outcomes: Iterable[Outcome], model: str, answered: bool) -> list[str]:
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if not failures:
        return []
    commonest = Counter(failure.message for failure in failures).most_common(1)[0][0]
    if not answered:
        raise SteelyardError(f"No request to {model} got a reply. {commonest}")
    return [
        f"{len(failures):,} requests got no reply and are not counted; running again asks them "
        f"again. {commonest}"
    ]
