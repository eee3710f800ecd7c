"""From scores to circuits: which edges a budget buys."""

import heapq
from collections.abc import Callable

import torch
from torch import Tensor

from steelyard.circuits.graph import INPUT, Graph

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
