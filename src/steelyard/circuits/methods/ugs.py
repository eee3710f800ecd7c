"""Uniform gradient sampling (Li and Janson, 2024): each edge learns a probability of being kept.

A sampled mask is 0 or 1 except within a narrow window around that probability, so the gradient
comes from masks that are nearly all binary.
"""

import torch
from torch import Tensor

from steelyard.circuits.engine.masking import MaskedModel
from steelyard.circuits.graph import Graph
from steelyard.circuits.methods.training import train
from steelyard.circuits.problem import Problem

STEPS = 1900
"""MIB's one pass over 9,500 pairs."""

_PAIRS = 5
_EDGE_PENALTY = 1e-3
_HEAD_PENALTY = 2e-4


def ugs(problem: Problem) -> Tensor:
    graph, device = problem.graph, problem.setup.decoder.device
    real, logits = graph.real.to(device), torch.ones(graph.shape, device=device, requires_grad=True)

    def backward(step: int, masked: MaskedModel, generator: torch.Generator) -> None:
        kept = logits.sigmoid() * real
        uniform = torch.rand(masked.n_pairs, *graph.shape, generator=generator).to(device)
        loss = penalty(graph, kept) - masked(sample(kept, uniform)).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(logits, 5)

    train(problem, torch.optim.Adam([logits], lr=0.01, betas=(0.9, 0.995)), _PAIRS, backward)
    return logits.detach().sigmoid()


def sample(kept: Tensor, uniform: Tensor) -> Tensor:
    """A mask whose slope in `kept` is 1 inside the window and 0 outside it."""
    fixed = kept.detach()
    ramp = 0.5 + (fixed - uniform) / (fixed * (1 - fixed)).clamp(min=1e-12)
    return ramp.clamp(0, 1) + (kept - fixed) * ((ramp > 0) & (ramp < 1))


def penalty(graph: Graph, kept: Tensor) -> Tensor:
    """On the expected number of edges, and once more on a head's first few edges."""
    owners, n_heads = graph.owners.to(kept.device), graph.n_layers * graph.n_heads
    degrees = kept.sum(1).index_add(0, owners[:-1], kept.sum(0)[:-1])
    heads = torch.cat([degrees[span] for span in graph.sublayers[1::2]])
    saturating = torch.tanh(2 * heads / n_heads) * n_heads / 2
    return _EDGE_PENALTY * kept.sum() + _HEAD_PENALTY * saturating.sum()
