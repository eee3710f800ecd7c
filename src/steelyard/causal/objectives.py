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
from steelyard.causal.engine.plan import Branch, Plan, TokenPair, Tokens
from steelyard.causal.engine.runner import Runner
from steelyard.causal.examples import Example, Target
from steelyard.causal.linear_model import LinearModel
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import Floats
from steelyard.models.decoder import Model
from steelyard.models.layers import wide


class Objective(Protocol):
    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        """[examples, branches]."""

    def target(self, example: Example) -> Sequence[float]:
        """The numbers that the loss depends on, besides the prompts."""

    def for_training(self, example: Example) -> tuple[TokenPair, int]:
        """What is run, and how many terms it adds to the loss."""

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """[branches]: the sum of the terms."""


def generate_tokens(
    runner: Runner, description: str, pairs: Sequence[TokenPair], plan: Plan
) -> list[list[Tokens]]:
    """The greedy continuation of each pair under each branch, up to an end-of-text token."""

    def read(branches: Branches, span: slice) -> Tensor:
        tokens, logits = branches.generate()
        return tokens.where(logits.isfinite(), -1).int()

    tokens = runner.map(description, plan, pairs, read)
    _require_finite(runner, plan, (tokens >= 0).all(2))
    ends = getattr(getattr(runner.model.module, "generation_config", None), "eos_token_id", None)
    stops = {runner.model.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    @cache
    def said(output: Tokens) -> Tokens:
        return tuple(takewhile(lambda token: token not in stops, output))

    return [[said(tuple(output)) for output in outputs.tolist()] for outputs in tokens]


def generate(
    runner: Runner, description: str, pairs: Sequence[TokenPair], plan: Plan
) -> list[list[str]]:
    """As `generate_tokens`, in text."""
    text = cache(partial(text_of, runner.model))
    return [list(map(text, row)) for row in generate_tokens(runner, description, pairs, plan)]


def text_of(model: Model, tokens: Sequence[int]) -> str:
    """An output as a checker is given it."""
    return model.tokenizer.decode(list(tokens), skip_special_tokens=True)


@dataclass(frozen=True)
class Accuracy:
    """Interchange-intervention accuracy, trained by cross-entropy on the label's tokens."""

    runner: Runner
    task: CausalTask

    def scores(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        plan = Plan(branches, self.runner.decoder.n_layers, self.task.new_tokens)
        outputs = generate(self.runner, description, [e.tokens for e in examples], plan)
        passes = cache(self.task.checker)
        labels = [str(example.label["raw_output"]) for example in examples]
        verdicts = [
            [not label or passes(output, label) for output in own]
            for own, label in zip(outputs, labels, strict=True)
        ]
        return np.array(verdicts, dtype=np.float64)

    def target(self, example: Example) -> list[int]:
        return [token for tokens in self._target(example) for token in tokens]

    def for_training(self, example: Example) -> tuple[TokenPair, int]:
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

    def _target(self, example: Example) -> Target:
        if example.target is not None:
            return example.target
        written = self.runner.model.encode(str(example.label["raw_output"]))
        return Target(tuple(written[: self.task.new_tokens]))


@dataclass(frozen=True)
class LogitDifference:
    """The logit of the base's answer less that of its rival, each by its first token."""

    runner: Runner
    task: CausalTask

    def tokens(self, example: Example) -> list[int]:
        assert self.task.rivals is not None
        rivals = self.task.rivals(self.task.causal_model.run(example.pair.base))
        return [self.runner.model.encode(text)[0] for text in rivals]

    def of(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        """[examples, branches]."""
        residuals = branches.residuals()
        tokens = torch.tensor(list(map(self.tokens, examples)), device=residuals.device)
        logits = self.runner.decoder.logits_of(
            residuals.flatten(0, 1), tokens.repeat_interleave(residuals.shape[1], 0)
        )
        return (logits[:, 0] - logits[:, 1]).view(residuals.shape[:2])

    def observe(
        self, description: str, examples: Sequence[Example], branches: Sequence[Branch]
    ) -> Floats:
        plan = Plan(branches, self.runner.decoder.n_layers)
        values = self.runner.map(
            description,
            plan,
            [example.tokens for example in examples],
            lambda run, span: self.of(run, examples[span]),
            key=list(map(self.tokens, examples)),
        )
        _require_finite(self.runner, plan, np.isfinite(values))
        return values.astype(np.float64)


@dataclass(frozen=True)
class SquaredError:
    """Of the logit difference, against what the linear model makes of the label."""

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

    def for_training(self, example: Example) -> tuple[TokenPair, int]:
        return example.tokens, 1

    def loss(self, branches: Branches, examples: Sequence[Example]) -> Tensor:
        observed = self.difference.of(branches, examples)
        wanted = observed.new_tensor([self.linear_model(example.label) for example in examples])
        return (observed - wanted[:, None]).square().sum(0)


def _require_finite(runner: Runner, plan: Plan, finite: ArrayLike) -> None:
    """`finite` is [pairs, branches]."""
    for branch, own in zip(plan.branches, np.transpose(finite), strict=True):
        if not own.all():
            patch = f" with a patch at {next(iter(branch))}" if branch else ""
            raise SteelyardError(
                f"The logits of {runner.model.name} are not finite{patch}, in "
                f"{runner.model.dtype_name}. Check the featurizer, or try a wider --dtype."
            )
