"""A score and a membership flag for each edge of a graph."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from steelyard.circuits.graph import Graph
from steelyard.circuits.selection import Ordering, as_mask, greedy_order, prune, top_n_order
from steelyard.core.errors import SteelyardError
from steelyard.core.result import Result


@dataclass(frozen=True, eq=False, init=False)
class Circuit:
    """Held on the CPU. Entries of edges that are not real are zero."""

    graph: Graph
    scores: Tensor = field(repr=False)
    """float32 [sources, receivers]. A positive score says that the edge helps the task."""
    in_graph: Tensor = field(repr=False)
    """bool [sources, receivers]. Evaluation ranks by `scores` and does not read this."""
    extras: dict[str, Tensor] = field(repr=False)
    """What a file says of nodes and neurons, under the keys of the `.pt` format."""
    saved: tuple[str, str] | None = field(repr=False)
    """The file that it was read from or first saved to, and its hash at that time."""
    discovery: Result | None = field(repr=False)
    """The record of the run that found it."""

    def __init__(
        self,
        graph: Graph,
        scores: Tensor,
        in_graph: Tensor | None = None,
        *,
        extras: dict[str, Tensor] | None = None,
        saved: tuple[str, str] | None = None,
        discovery: Result | None = None,
    ) -> None:
        scores = torch.as_tensor(scores).detach().to("cpu", torch.float32)
        flags = torch.zeros_like(graph.real) if in_graph is None else torch.as_tensor(in_graph)
        for name, tensor in (("scores", scores), ("flags", flags)):
            if tensor.shape != graph.shape:
                raise SteelyardError(
                    f"The edge {name} have shape {list(tensor.shape)}, and a graph of {graph} "
                    f"needs {list(graph.shape)}."
                )
        scores = scores.where(graph.real, 0)
        if len(bad := (~scores.isfinite()).nonzero()):
            raise SteelyardError(
                f"{len(bad):,} of the edge scores are NaN or infinite, the first being that of "
                f"{graph.edge_name(*bad[0].tolist())}."
            )
        vars(self).update(
            graph=graph,
            scores=scores,
            in_graph=flags.to("cpu", torch.bool) & graph.real,
            extras=extras or {},
            saved=saved,
            discovery=discovery,
        )

    @property
    def hash(self) -> str:
        """The SHA-256 of the scores."""
        return hashlib.sha256(self.scores.numpy().tobytes()).hexdigest()

    @property
    def path(self) -> str | None:
        """The file that holds these scores; None once they have been changed."""
        return self.saved[0] if self.saved and self.saved[1] == self.hash else None

    @property
    def nodes_in_graph(self) -> Tensor:
        """bool [sources]."""
        return self.extras.get("nodes_in_graph", self.in_graph.any(1))

    def edges(self) -> dict[str, float]:
        """The names and scores of the edges that are in the graph."""
        names = (self.graph.edge_name(*edge) for edge in self.in_graph.nonzero().tolist())
        return dict(zip(names, self.scores[self.in_graph].tolist(), strict=True))

    def top_n(self, n: int, *, absolute: bool = True, prune: bool = True) -> Self:
        """With the `n` best edges flagged, by magnitude or by signed score. All scores are kept."""
        return self._select(top_n_order, n, absolute, prune)

    def greedy(self, n: int, *, absolute: bool = True, prune: bool = True) -> Self:
        """The circuit grown backwards from the logits, one best edge at a time."""
        return self._select(greedy_order, n, absolute, prune)

    def pruned(self) -> Self:
        """Without the edges that lie on no path from the input to the logits."""
        return self._with_edges(prune(self.graph, self.in_graph))

    def _select(self, ordering: Ordering, n: int, absolute: bool, pruning: bool) -> Self:
        if not 0 <= n <= self.graph.n_edges:
            raise SteelyardError(f"Cannot take {n:,} edges from a graph of {self.graph.n_edges:,}.")
        edges = ordering(self.graph, self.scores.abs() if absolute else self.scores, n)
        circuit = self._with_edges(as_mask(self.graph, edges))
        return circuit.pruned() if pruning else circuit

    def _with_edges(self, in_graph: Tensor) -> Self:
        extras = {key: value for key, value in self.extras.items() if key != "nodes_in_graph"}
        return replace(self, in_graph=in_graph, extras=extras)
