"""How many edges two circuits share at each size."""

from collections.abc import Mapping, Sequence
from typing import Any

from steelyard.circuits.circuit import ORDERINGS, Circuit, Subgraph, cut, n_scored
from steelyard.circuits.scoring import budgets
from steelyard.core.errors import choose


def cuts(circuits: Mapping[str, Circuit], settings: Mapping[str, Any]) -> dict[str, list[Subgraph]]:
    """What each ranking took from its circuit at each size, before pruning, with these settings."""
    level = settings["level"]
    selection = choose("selection", str(settings.get("selection")), ORDERINGS)
    taken = {}
    for ranking, circuit in circuits.items():
        graph, scores = circuit.graph, circuit.scores_at(level)
        scores = scores.abs() if ranking == "cmd" else scores
        taken[ranking] = cut(
            graph, level, scores, budgets(n_scored(graph, level, scores)), selection
        )
    return taken


def overlap(first: Sequence[Subgraph], second: Sequence[Subgraph], n_edges: int) -> dict[str, Any]:
    """Lists with an entry for each size. A share is None where a circuit has no edge."""
    points = [_overlap(one, other, n_edges) for one, other in zip(first, second, strict=True)]
    return {key: [point[key] for point in points] for key in points[0]}


def _overlap(first: Subgraph, second: Subgraph, n_edges: int) -> dict[str, float | None]:
    masks = [members.neurons for members in (first, second) if members.neurons is not None]
    both = Subgraph(first.edges & second.edges, masks[0] & masks[-1] if masks else None)
    shared = both.weighted_edges
    smaller, larger = sorted((first.weighted_edges, second.weighted_edges))
    return {
        "edges": shared,
        "share": shared / smaller if smaller else None,
        # Any edge of the smaller is in an unrelated circuit as often as edges in general are.
        "chance": larger / n_edges if smaller else None,
        "jaccard": shared / (smaller + larger - shared) if smaller else None,
    }
