"""A ranking of the edges, learned so that its cut at every size does well.

Each pair of a step draws a budget, keeps about that many of the best edges, and sends the gradient
of the objective back to the edges near the cut. One set of scores under random budgets is MAttr's
idea; here training starts from integrated gradients.
"""

from dataclasses import replace

import torch
from torch import Tensor

from steelyard.circuits.engine.masking import MaskedModel
from steelyard.circuits.methods.attribution import eap_ig_activations, eap_ig_inputs
from steelyard.circuits.methods.training import train
from steelyard.circuits.problem import Problem

STEPS = 500

_PAIRS = 8
_RATE = 0.1
_WIDTH = 0.3
_SMALLEST, _LARGEST = 0.0007, 0.6


def mask(problem: Problem) -> Tensor:
    real = problem.graph.real.to(problem.setup.decoder.device)
    attribute = eap_ig_inputs if problem.setup.constants is None else eap_ig_activations
    start = attribute(replace(problem, steps=5)).to(real.device)[real]
    start = start.abs() if problem.objective == "cmd" else start
    ranks = start.argsort(descending=True, stable=True).argsort() + 1
    scores = (-ranks.log()).requires_grad_()
    adam = torch.optim.Adam([scores], lr=_RATE, betas=(0.9, 0.99))

    def backward(step: int, masked: MaskedModel, generator: torch.Generator) -> None:
        adam.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / problem.steps))
        n = masked.n_pairs
        draws = (torch.randperm(n, generator=generator) + torch.rand(n, generator=generator)) / n
        budgets = (len(scores) * _SMALLEST * (_LARGEST / _SMALLEST) ** draws).long()
        cuts = scores.detach().sort(descending=True).values[budgets.to(real.device), None]
        soft = ((scores - cuts) / _WIDTH).sigmoid()
        metric = masked(soft.new_zeros(n, *real.shape).masked_scatter(real, soft))
        loss = (metric - masked.full).abs() if problem.objective == "cmd" else -metric
        loss.mean().backward()

    train(problem, adam, _PAIRS, backward)
    learned = scores.detach() - scores.detach().min()
    return learned.new_zeros(real.shape).masked_scatter(real, learned)
