"""From scores to circuits: which edges a budget buys."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steelyard.circuits.graph import INPUT, Graph
from steelyard.circuits.levels import Level
from steelyard.core.errors import SteelyardError


class Members(NamedTuple):
    """What one circuit keeps."""

    edges: Tensor  # bool [sources, receivers]
    neurons: Tensor | None = None  # bool [sources, d_model]: what those edges carry; None for all

    @classmethod
    def of(cls, edges: Tensor, neurons: Tensor | None) -> "Members":
        """Without the edges that carry no neuron, and the neurons that no edge carries."""
        if neurons is None:
            return cls(edges)
        return cls(edges & neurons.any(1, keepdim=True), neurons & edges.any(1, keepdim=True))

    @property
    def weighted_edges(self) -> float:
        """The number of edges, each counted by the share of its source's neurons that are kept."""
        if self.neurons is None:
            return int(self.edges.sum())
        return int((self.edges.sum(1) * self.neurons.sum(1)).sum()) / self.neurons.shape[1]


Ordering = Callable[[Graph, Tensor, int], Tensor]
"""From scores [sources, receivers], the flat indices of the first n edges to take.

A smaller budget takes a prefix of the same order. Ties go to the lower source, then receiver.
"""


def top_n_order(graph: Graph, scores: Tensor, n: int) -> Tensor:
    edges = graph.real.flatten().nonzero()[:, 0]
    return edges[scores.flatten()[edges].argsort(descending=True, stable=True)[:n]]


def greedy_order(graph: Graph, scores: Tensor, n: int) -> Tensor:
    """Grow backwards from the logits, always by the best edge into a node already reached."""
    n_sources, n_receivers = graph.shape
    ranked = top_n_order(graph, scores, graph.n_edges)
    sources, targets = (ranked // n_receivers).tolist(), graph.owners[ranked % n_receivers].tolist()
    waiting: dict[int, list[int]] = {}  # node not yet reached -> the ranks of its incoming edges
    for rank, target in enumerate(targets):
        waiting.setdefault(target, []).append(rank)
    candidates, taken = waiting.pop(n_sources), []
    for _ in range(n):
        taken.append(heapq.heappop(candidates))
        for rank in waiting.pop(sources[taken[-1]], ()):
            heapq.heappush(candidates, rank)
    return ranked[torch.tensor(taken, dtype=torch.long)]


ORDERINGS: dict[str, Ordering] = {"top-n": top_n_order, "greedy": greedy_order}


def n_scored(graph: Graph, level: Level, scores: Tensor) -> int:
    """How many items a budget is a share of."""
    return graph.n_edges if level == "edge" else int((~scores.isnan()).sum())


def cut(
    graph: Graph, level: Level, scores: Tensor, budgets: Sequence[int], selection: str = "top-n"
) -> list[Members]:
    """What each budget buys, before pruning. Nodes and neurons without a score come free."""
    total = n_scored(graph, level, scores)
    if wrong := [n for n in budgets if not 0 <= n <= total]:
        raise SteelyardError(f"Cannot take {wrong[0]:,} {level}s from a graph of {total:,}.")
    if level == "edge":
        order = ORDERINGS[selection](graph, scores, max(budgets))
        return [Members(as_mask(graph, order[:n])) for n in budgets]
    if selection != "top-n":
        raise SteelyardError(f"The {selection} selection takes edges, not {level}s.")
    order = scores.flatten().argsort(descending=True, stable=True)  # NaN sorts first
    circuits = []
    for n in budgets:
        kept = torch.zeros(scores.numel(), dtype=torch.bool)
        kept = kept.index_fill(0, order[: len(order) - total + n], True).view(len(scores), -1)
        circuits.append(Members.of(graph.between(kept.any(1)), kept if level == "neuron" else None))
    return circuits


def as_mask(graph: Graph, edges: Tensor) -> Tensor:
    return torch.zeros_like(graph.real).flatten().index_fill(0, edges, True).view(graph.shape)


def prune(graph: Graph, kept: Tensor) -> Tensor:
    """Drop, until nothing changes, the edges of nodes that read nothing or that nothing reads."""
    kept = kept & graph.real
    while True:
        # One entry a source, and a last one for the logits.
        alive = kept.new_zeros(graph.shape[0] + 1)
        alive[graph.owners[kept.any(0)]] = True
        alive[INPUT] = True
        alive[:-1] &= kept.any(1)
        pruned = kept & alive[:-1, None] & alive[graph.owners]
        if torch.equal(pruned, kept):
            return pruned
        kept = pruned
