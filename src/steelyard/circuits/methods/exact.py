"""Exact patching: how far the metric falls when one edge, node or neuron alone is ablated."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from steelyard.circuits.engine.patching import SingleAblations
from steelyard.circuits.engine.problem import Problem
from steelyard.core.progress import Advance
from steelyard.tasks.tokens import TokenPair

_Part = tuple[TokenPair, int]
"""A pair, and the layer whose incoming edges are tried or the sublayer whose outputs are."""


def exact(problem: Problem) -> Tensor:
    """Score each edge, node or neuron by ablating it alone."""
    graph, is_edges = problem.graph, problem.level == "edge"
    n_parts = graph.n_layers if is_edges else len(graph.sublayers)

    def cost(unit: _Part) -> float:
        pair, part = unit
        span = graph.head_sources(part) if is_edges else graph.sublayers[part]
        n_copies = span.start if is_edges else span.stop - span.start
        return problem.load().rows(pair) * n_copies * (n_parts - part)

    @torch.no_grad()
    def work(units: Sequence[_Part], advance: Advance) -> Tensor:
        ((pair, part),) = units
        ablations = SingleAblations(problem.setup, graph, problem.level, pair, advance)
        return ablations.edges_into(part) if is_edges else ablations.outputs_of(part)

    units = list(product(sorted(problem.pairs), range(n_parts)))
    description = f"Ablating each {problem.level}"
    total = problem.runner.sum(
        description, units, work, lambda left: [[i] for i in range(len(left))], cost
    )
    return total / len(problem.pairs)
