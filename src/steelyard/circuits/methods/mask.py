"""A ranking of the edges, learned so that its cut at every size does well.

Each pair of a step draws a budget, keeps about that many of the best edges, and sends the gradient
of the objective back to the edges near the cut. One set of scores under random budgets is MAttr's
idea. Here training starts from integrated gradients, and small budgets get their share of it.
"""

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.circuits.engine.masking import MaskedModel
from steelyard.circuits.methods.attribution import eap_ig_activations, eap_ig_inputs
from steelyard.circuits.methods.training import train
from steelyard.circuits.problem import Problem

STEPS = 400

_PAIRS, _STARTING_PAIRS = 8, 100
# Shares of the edges. Budgets are log-uniform between these two, and uniform above.
_SMALLEST, _MIDDLE = 0.0007, 0.05
# An error below this share of the ablation's whole effect is squared, and a larger one is not.
_TOLERANCE = 0.035


@dataclass(frozen=True)
class Recipe:
    trust: float
    """Scores start at this many times minus the log of an edge's rank."""
    rate: float
    width: float
    """Of the sigmoid at the cut."""
    binary: bool
    """Whether the model sees only zeros and ones, and the sigmoid gives just the gradient."""
    dropout: float
    """The share of the kept edges that each run loses, against overfitting."""
    small: float
    """The share of the budgets that lie below the middle."""
    largest: float


RECIPES = {
    # The edges that overshoot most are not those that attribution finds, so scores must move far.
    "cpr": Recipe(0.1, rate=0.25, width=0.5, binary=False, dropout=0.04, small=0.25, largest=1.0),
    # Attribution is nearly right already, and a soft mask would err by more than is left to gain.
    "cmd": Recipe(1.0, rate=0.03, width=0.4, binary=True, dropout=0.0, small=0.5, largest=0.6),
}


def mask(problem: Problem) -> Tensor:
    real = problem.graph.real.to(problem.setup.decoder.device)
    recipe, is_cmd = RECIPES[problem.objective or "cpr"], problem.objective == "cmd"
    start = _attribution(problem).to(real.device)[real]
    ranks = (start.abs() if is_cmd else start).argsort(descending=True, stable=True).argsort() + 1
    scores = (-recipe.trust * ranks.log()).requires_grad_()
    adam = torch.optim.Adam([scores], betas=(0.9, 0.99))

    def backward(step: int, masked: MaskedModel, generator: torch.Generator) -> None:
        adam.param_groups[0]["lr"] = recipe.rate * min(1, 2 * (1 - step / problem.steps))
        shares = draw_shares(recipe, masked.n_pairs, generator).to(real.device)
        kept = keep_best(scores, (shares * len(scores)).clamp(1, len(scores) - 1), recipe)
        lost = torch.rand(kept.shape, generator=generator) < recipe.dropout
        kept = kept - kept.detach() * lost.to(real.device)
        metric = masked(kept.new_zeros(len(kept), *real.shape).masked_scatter(real, kept))
        (_distance(metric, masked) if is_cmd else -metric.mean()).backward()

    train(problem, adam, _PAIRS, backward)
    learned = scores.detach() - scores.detach().min()  # so that magnitude ranks as the sign does
    return learned.new_zeros(real.shape).masked_scatter(real, learned)


def _attribution(problem: Problem) -> Tensor:
    """From a sample of the pairs, so that the time does not grow with their number."""
    pairs = sorted(problem.pairs)
    sample = random.Random(problem.seed).sample(pairs, min(len(pairs), _STARTING_PAIRS))
    attribute = eap_ig_inputs if problem.setup.constants is None else eap_ig_activations
    return attribute(replace(problem, pairs=sample, steps=5))


def draw_shares(recipe: Recipe, n: int, generator: torch.Generator) -> Tensor:
    """[n] shares of the edges, one from each nth of their distribution."""
    u = (torch.randperm(n, generator=generator) + torch.rand(n, generator=generator)) / n
    small = _SMALLEST * (_MIDDLE / _SMALLEST) ** (u / recipe.small)
    large = _MIDDLE + (recipe.largest - _MIDDLE) * (u - recipe.small) / (1 - recipe.small)
    return torch.where(u < recipe.small, small, large)


def keep_best(scores: Tensor, budgets: Tensor, recipe: Recipe) -> Tensor:
    """[budgets, edges]: a sigmoid of each score's height above the cut that spends the budget."""
    x = scores / recipe.width
    fixed = x.detach()
    low, high = (end.expand(len(budgets), 1) for end in (fixed.min() - 20, fixed.max() + 20))
    for _ in range(20):
        cut = (low + high) / 2
        too_many = (fixed - cut).sigmoid().sum(1, keepdim=True) > budgets[:, None]
        low, high = cut.where(too_many, low), high.where(too_many, cut)
    # The cut rises with the scores near it, so that one edge gains only what others lose.
    nearness = (functional.logsigmoid(fixed - cut) + functional.logsigmoid(cut - fixed)).softmax(1)
    soft = (x - cut - (nearness * (x - fixed)).sum(1, keepdim=True)).sigmoid()
    return soft + (soft.round() - soft).detach() if recipe.binary else soft


def _distance(metric: Tensor, masked: MaskedModel) -> Tensor:
    """From the whole model's metric, pair by pair: matching only the mean would not generalise."""
    tolerance = _TOLERANCE * float((masked.full - masked.empty).abs().mean())
    return functional.smooth_l1_loss(metric, masked.full, beta=tolerance)
