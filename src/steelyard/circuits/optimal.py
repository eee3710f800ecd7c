"""Training the optimal ablation (Li and Janson, 2024): the constants that the model misses least.

As in MIB, each sublayer's vectors are trained with the rest of the model intact, on next-token
cross-entropy over the clean prompts, starting from the mean outputs.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits.ablations import check_destination, mean_constants, save_vectors
from steelyard.circuits.engine.batch import ablated_losses
from steelyard.circuits.engine.runner import Runner
from steelyard.circuits.methods.learned import ResumableOptimiser
from steelyard.circuits.trial import Trial
from steelyard.core.errors import SteelyardError, require_at_least
from steelyard.core.files import StrPath
from steelyard.core.progress import Advance, track
from steelyard.core.result import Result
from steelyard.models.decoder import Model
from steelyard.tasks.pairs import Pair

STEPS = 1000
_CHECK_EVERY, _PATIENCE = 100, 3
_PROMPTS, _CHECKED_PROMPTS = 8, 32

Prompts = Sequence[Sequence[int]]


@dataclass(frozen=True, eq=False)
class OptimalAblation:
    vectors: Tensor
    """[sources, d_model], as `ablation_file` takes them."""
    training: Result


def train_ablation(
    model: Model,
    pairs: Iterable[Pair],
    *,
    out: StrPath | None = None,
    steps: int = STEPS,
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    progress: bool = True,
    resume: bool = True,
) -> OptimalAblation:
    """Learn one vector for each source.

    Args:
        out: a `.safetensors` file to save them to.
        steps: at most, for each sublayer. It stops after three checks without a gain.
        batch_size: prompts in a step; 8 by default.
    """
    require_at_least("number of steps", steps, 1)
    if out is not None:
        check_destination(out)
    trial = Trial(
        model, pairs, seed=seed, batch_size=batch_size, protocol=protocol, progress=progress
    )
    prompts = sorted(pair.clean for pair in trial.tokens.kept if len(pair.clean) > 1)
    if not prompts:
        raise SteelyardError("The prompts have one token each, so there is nothing to predict.")
    spans, losses = trial.graph.sublayers, []
    with trial.running(["optimal", steps, seed, batch_size] if resume else None) as runner:
        means = mean_constants(trial.tokens.kept, runner, positional=False)
        vectors = means.vectors(model.decoder).float()
        with track("Training the ablation", steps * len(spans), show=progress) as advance:
            for sublayer, span in enumerate(spans):
                vectors[span], start, end = _train(
                    runner, prompts, sublayer, vectors[span], steps, seed, advance
                )
                name = trial.graph.sources[span.start].partition(".")[0]
                losses.append({"sublayer": name, "mean": start, "optimal": end})
    vectors = vectors.cpu()
    if out is not None:
        save_vectors(vectors, trial.graph, out)
    words = None if out is None else ["train-ablation", "--out", os.fspath(out)]
    tokens = trial.tokens
    details = {"losses": losses, "pairs": tokens.counts(), "warnings": tokens.warnings}
    provenance = trial.provenance(words, {"steps": steps})
    return OptimalAblation(
        vectors, Result(benchmark="circuits", scores={}, details=details, provenance=provenance)
    )


def _train(
    runner: Runner,
    prompts: Prompts,
    sublayer: int,
    means: Tensor,
    steps: int,
    seed: int,
    advance: Advance,
) -> tuple[Tensor, float, float]:
    """The sublayer's best vectors, and the loss with the means and with those."""
    decoder, size = runner.model.decoder, runner.batch_size or _PROMPTS
    vectors = means.clone().requires_grad_()
    optimiser = ResumableOptimiser(torch.optim.Adam([vectors], lr=1e-3), seed, runner.checkpoint)
    places = np.random.default_rng(seed).permutation(len(prompts))[:_CHECKED_PROMPTS]
    checked = [prompts[i] for i in places]

    @torch.no_grad()
    def check() -> Tensor:
        parts = [checked[i : i + size] for i in range(0, len(checked), size)]
        return torch.cat(
            [ablated_losses(decoder, part, sublayer, vectors) for part in parts]
        ).mean()

    notes = optimiser.notes
    if not notes:
        notes.update(best=means, losses=check()[None].cpu())
    advance(optimiser.done)
    while optimiser.done < steps and len(notes["losses"]) - notes["losses"].argmin() <= _PATIENCE:
        with optimiser.step() as generator:
            chosen = torch.randperm(len(prompts), generator=generator)[:size].tolist()
            ablated_losses(
                decoder, [prompts[i] for i in chosen], sublayer, vectors
            ).mean().backward()
        if optimiser.done % _CHECK_EVERY == 0 or optimiser.done == steps:
            losses = torch.cat([notes["losses"], check()[None].cpu()])
            is_best = losses.argmin() == len(losses) - 1
            notes.update(best=vectors.detach().clone() if is_best else notes["best"], losses=losses)
        optimiser.keep()
        advance(1)
    advance(steps - optimiser.done)
    return notes["best"], float(notes["losses"][0]), float(notes["losses"].min())
