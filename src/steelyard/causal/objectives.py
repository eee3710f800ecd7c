"""The two measures of an intervention, each as a score to report and as a loss to train on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steelyard.causal.engine.branches import Branches
from steelyard.causal.engine.plan import Branch, PatchPair, PatchPlan, Tokens
from steelyard.causal.engine.runner import PatchRunner
from steelyard.causal.examples import Example, LabelTokens, text_of
from steelyard.causal.scoring import LinearModel
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats
from steelyard.models.decoder import end_tokens
from steelyard.models.layers import wide


class Objective(Protocol):
    """Scores patched runs, and gives the loss that training lowers."""

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        """Score every example under every branch: [examples, branches]."""

    def target(self, example: Example) -> Sequence[float]:
        """List the numbers that the loss depends on besides the prompts, for a checkpoint's key."""

    def for_training(self, example: Example) -> tuple[PatchPair, int]:
        """Return the tokens to run, and the number of terms that they add to the loss."""

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """Sum the terms of the examples: [branches]."""


def generate_tokens(
    runner: PatchRunner, description: str, pairs: Sequence[PatchPair], plan: PatchPlan
) -> list[list[Tokens]]:
    """Continue each pair greedily under each branch, up to an end-of-text token."""

    def read(branches: Branches, indices: list[int]) -> Tensor:
        tokens, logits = branches.generate()
        return tokens.where(logits.isfinite(), -1).int()

    tokens = runner.patch(description, plan, pairs, read)
    _require_finite(runner, plan, (tokens >= 0).all(2))
    stops = end_tokens(runner.model.module, runner.model.tokenizer)

    @cache
    def said(output: Tokens) -> Tokens:
        return tuple(takewhile(lambda token: token not in stops, output))

    return [[said(tuple(output)) for output in outputs.tolist()] for outputs in tokens]


@dataclass(frozen=True)
class InterchangeAccuracy:
    """Scores whether the output gives the label, and trains by cross-entropy on its tokens."""

    runner: PatchRunner
    task: CausalTask

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        plan = PatchPlan(branches, self.runner.decoder.n_layers, self.task.new_tokens)
        outputs = generate_tokens(self.runner, description, [e.tokens for e in examples], plan)
        text, passes = cache(partial(text_of, self.runner.model)), cache(self.task.checker)
        labels = [str(example.label["raw_output"]) for example in examples]
        verdicts = [
            [not label or passes(text(output), label) for output in by_branch]
            for by_branch, label in zip(outputs, labels, strict=True)
        ]
        return np.array(verdicts, dtype=np.float64)

    def target(self, example: Example) -> list[int]:
        return [token for tokens in self._target(example) for token in tokens]

    def for_training(self, example: Example) -> tuple[PatchPair, int]:
        label = self._target(example).tokens
        return replace(example.tokens, base=(*example.tokens.base, *label[:-1])), len(label)

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """A term is the negative log of the summed probability of the tokens that are right."""
        targets = list(map(self._target, examples))
        counts = [len(target.tokens) for target in targets]
        residuals = branches.residuals(counts)  # [tokens, branches, d_model]
        logits = self.runner.decoder.logits(residuals.flatten(0, 1))
        log_probs = logits.to(wide(logits.dtype)).log_softmax(-1).unflatten(0, residuals.shape[:2])
        right = [torch.tensor([t, *others]) for tokens, others in targets for t in tokens]
        wanted = pad_sequence(right, batch_first=True, padding_value=-1).to(logits.device)
        wanted = wanted[:, None].expand(-1, residuals.shape[1], -1)  # [tokens, branches, choices]
        terms = log_probs.gather(-1, wanted.clamp(min=0)).masked_fill(wanted < 0, -torch.inf)
        return -terms.logsumexp(-1).sum(0)

    def _target(self, example: Example) -> LabelTokens:
        if example.target is not None:
            return example.target
        written = self.runner.model.encode(str(example.label["raw_output"]))
        return LabelTokens(tuple(written[: self.task.new_tokens]))


@dataclass(frozen=True)
class LogitDifference:
    """Measures the logit of the base's answer less that of its rival, each by its first token."""

    runner: PatchRunner
    task: CausalTask

    def tokens(self, example: Example) -> list[int]:
        """Return the first tokens of the base's answer and of its rival."""
        assert self.task.rivals is not None
        rivals = self.task.rivals(self.task.causal_model.run(example.pair.base))
        return [self.runner.model.encode(text)[0] for text in rivals]

    def of(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """Compute the differences of one batch: [examples, branches]."""
        residuals = branches.residuals()
        tokens = torch.tensor(list(map(self.tokens, examples)), device=residuals.device)
        logits = self.runner.decoder.logits_of(
            residuals.flatten(0, 1), tokens.repeat_interleave(residuals.shape[1], 0)
        )
        return (logits[:, 0] - logits[:, 1]).view(residuals.shape[:2])

    def observe(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        """Compute the differences of all examples, batch by batch: [examples, branches]."""
        plan = PatchPlan(branches, self.runner.decoder.n_layers)
        values = self.runner.patch(
            description,
            plan,
            [example.tokens for example in examples],
            lambda run, indices: self.of(run, [examples[index] for index in indices]),
            key=list(map(self.tokens, examples)),
        )
        _require_finite(self.runner, plan, np.isfinite(values))
        return values.astype(np.float64)


@dataclass(frozen=True)
class SquaredError:
    """Scores the logit difference by its squared error from the linear model's prediction."""

    difference: LogitDifference
    linear_model: LinearModel

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        wanted = np.array([self.linear_model(example.label) for example in examples])
        return (self.difference.observe(description, examples, branches) - wanted[:, None]) ** 2

    def target(self, example: Example) -> list[float]:
        # Rounded, since a refit on another batching differs in its last digits.
        return [*self.difference.tokens(example), round(self.linear_model(example.label), 3)]

    def for_training(self, example: Example) -> tuple[PatchPair, int]:
        return example.tokens, 1

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        observed = self.difference.of(branches, examples)
        wanted = observed.new_tensor([self.linear_model(example.label) for example in examples])
        return (observed - wanted[:, None]).square().sum(0)


def _require_finite(runner: PatchRunner, plan: PatchPlan, finite: ArrayLike) -> None:
    """Name the first branch that is not finite in `finite` [pairs, branches]."""
    for branch, by_pair in zip(plan.branches, np.transpose(finite), strict=True):
        if not by_pair.all():
            patch = f" with a patch at {next(iter(branch))}" if branch else ""
            raise SteelyardError(
                f"The logits of {runner.model.name} are not finite{patch}, in "
                f"{runner.model.dtype_name}. Check the featurizer, or try a wider --dtype."
            )
