"""How well a run does the task, read from its last residual."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from steelyard.core.errors import choose

if TYPE_CHECKING:
    from steelyard.circuits.engine.batch import Batch


@dataclass(frozen=True)
class Metric:
    name: str
    measure: Callable[["Batch", Tensor], Tensor]
    """From the residual [pairs, d_model] to [pairs]. A batch of one pair serves any number."""
    sign: int = 1
    """-1 where lower is better."""


def _logit_difference(batch: "Batch", residual: Tensor) -> Tensor:
    logits = batch.decoder.logits_of(residual, batch.answers)
    return logits[:, 0] - logits[:, 1]


def _probability_difference(batch: "Batch", residual: Tensor) -> Tensor:
    answers = batch.answers.expand(len(residual), -1)
    probabilities = batch.log_probabilities(residual).gather(1, answers).exp()
    return probabilities[:, 0] - probabilities[:, 1]


def _kl(batch: "Batch", residual: Tensor) -> Tensor:
    full = batch.clean_log_probabilities
    return (full.exp() * (full - batch.log_probabilities(residual))).sum(-1)


LOGIT_DIFFERENCE = Metric("logit-difference", _logit_difference)
KL = Metric("kl", _kl, sign=-1)
METRICS = {
    metric.name: metric
    for metric in (LOGIT_DIFFERENCE, Metric("probability-difference", _probability_difference), KL)
}
_ALIASES = {
    "logit_diff": "logit-difference",
    "prob_diff": "probability-difference",
    "kl_divergence": "kl",
}


def choose_metric(name: str) -> Metric:
    return METRICS[choose("metric", name, METRICS, _ALIASES)]
