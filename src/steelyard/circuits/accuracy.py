"""How well the whole model does the task. A circuit means little if it cannot."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Workload
from steelyard.circuits.engine.runner import Runner
from steelyard.core.intervals import proportion
from steelyard.core.progress import Advance, note
from steelyard.models.attention import Packing
from steelyard.models.decoder import Decoder
from steelyard.tasks.tokens import TokenPair

SAMPLE = 48
"""How many pairs are tried before the long work begins."""


def is_right(decoder: Decoder, pairs: Sequence[TokenPair], residual: Tensor) -> Tensor:
    """[pairs]: whether the correct answer outranks all its rivals, from the last residual."""
    rivals = [_rivals(pair) for pair in pairs]
    width = max(map(len, rivals))
    tokens = [(p.correct, *(r * width)[:width]) for p, r in zip(pairs, rivals, strict=True)]
    logits = decoder.logits_of(residual, torch.tensor(tokens, device=residual.device))
    return logits[:, 0] > logits[:, 1:].amax(1)


def summary(pairs: Sequence[TokenPair], right: Tensor) -> dict[str, Any]:
    return {
        "accuracy": proportion(int(right.sum()), len(pairs)).model_dump(),
        "chance": float(np.mean([1 / (1 + len(_rivals(pair))) for pair in pairs])),
        "pairs": len(pairs),
    }


def announce(pairs: Sequence[TokenPair], runner: Runner) -> dict[str, Any]:
    """Try pairs from all over the data, say how it went, and give the `summary`."""
    decoder = runner.model.decoder
    places = np.unique(np.linspace(0, len(pairs) - 1, SAMPLE).round().astype(int))
    sample = [pairs[i] for i in places]

    @torch.no_grad()
    def work(batch: list[TokenPair], advance: Advance) -> Tensor:
        context = decoder.context(Packing.of([pair.clean for pair in batch], decoder.device))
        return is_right(decoder, batch, decoder.forward(context, last_only=True))[:, None]

    quiet = Runner(runner.model, runner.batch_size, progress=False)
    found = summary(sample, quiet.stack(sample, work, Workload(skips_prefix=False), ""))
    verdict = " It cannot do this task." if _is_poor(found) else ""
    note(f"{runner.model.name} {_sentence(found)}.{verdict}")
    return found


def doubts(found: dict[str, Any]) -> Iterator[str]:
    if _is_poor(found):
        yield (
            f"The model cannot do this task: it {_sentence(found)}. A circuit then explains "
            "its logits, but not how the task is solved."
        )


def _is_poor(found: dict[str, Any]) -> bool:
    """Less than a third of the way from guessing to being always right."""
    return found["accuracy"]["value"] < found["chance"] + (1 - found["chance"]) / 3


def _sentence(found: dict[str, Any]) -> str:
    return (
        f"ranks the correct answer first in {found['accuracy']['value']:.0%} of "
        f"{found['pairs']:,} pairs, where guessing gives {found['chance']:.0%}"
    )


def _rivals(pair: TokenPair) -> tuple[int, ...]:
    return pair.rivals or (pair.incorrect,)
