"""A circuit method: a baseline that prefers whatever lies late in the model."""

import torch

from steelyard.circuits import Problem


def late_first(problem: Problem) -> torch.Tensor:
    shape = problem.graph.shape_at(problem.level)
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).reshape(shape)
