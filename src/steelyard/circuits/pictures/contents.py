"""What a Result keeps of a circuit, so that it can be drawn without the circuit's file."""

import math
from typing import Any

import torch
from torch import Tensor

from steelyard.circuits.circuit import Circuit, top_n_order
from steelyard.circuits.graph import Graph
from steelyard.circuits.levels import Level
from steelyard.core.defaults import DRAWN_EDGES


def strongest(circuit: Circuit, level: Level) -> dict[str, Any]:
    """The edges of the largest magnitude, if edges are scored, and a score for every node."""
    graph, scores = circuit.graph, circuit.scores_at(level)
    shown = largest(graph, scores.abs(), scores != 0, DRAWN_EDGES) if level == "edge" else None
    return {
        "strongest_edges": [] if shown is None else edge_list(graph, scores, shown),
        "nodes": node_list(graph, level, scores),
    }


def largest(graph: Graph, keys: Tensor, among: Tensor, n: int) -> Tensor:
    """The flat indices of up to `n` of the edges `among`, by falling `keys`."""
    order = top_n_order(graph, keys.where(among, -torch.inf), n)
    return order[among.flatten()[order]]


def edge_list(graph: Graph, scores: Tensor, edges: Tensor) -> list[dict[str, Any]]:
    """`scores` is [sources, receivers], and `edges` holds flat indices into it."""
    return [
        {"source": graph.sources[u], "receiver": graph.receivers[v], "score": float(scores[u, v])}
        for u, v in (divmod(edge, graph.shape[1]) for edge in edges.tolist())
    ]


def node_list(graph: Graph, level: Level, scores: Tensor) -> list[dict[str, Any]]:
    """Each source's strongest edge, or its total of `scores` [sources, ...]; None if not finite."""
    if level == "edge":  # a sum of masks or ranks would only show how many edges a source has
        scores = scores.gather(1, scores.abs().argmax(1, keepdim=True))
    return [
        {"node": node, "score": total if math.isfinite(total) else None}
        for node, total in zip(graph.sources, node_totals(scores).tolist(), strict=True)
    ]


def node_totals(scores: Tensor) -> Tensor:
    """[sources]: the sum of each one's edges or neurons; NaN where none has a score."""
    parts = scores.reshape(len(scores), -1).double()
    return parts.nansum(1).where(~parts.isnan().all(1), torch.nan)
