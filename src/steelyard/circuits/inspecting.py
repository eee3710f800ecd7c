"""What a circuit's scores show without running a model: its strongest edges, and its AUROC."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits.circuit import Circuit, Graph, as_mask, cut, prune, top_n_order
from steelyard.circuits.files import as_circuit, load_circuit
from steelyard.circuits.options import DRAWN_EDGES, AurocOptions, DrawOptions, Level
from steelyard.circuits.results import (
    CircuitSketch,
    Drawing,
    Recovery,
    RocRates,
    ScoredEdge,
    ScoredNode,
)
from steelyard.circuits.scoring import SIZES, RocCurve
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath, as_path
from steelyard.core.options import DECLARED, accepts
from steelyard.core.result import Provenance
from steelyard.models import names

_CHART_POINTS = 2000


@accepts(DrawOptions)
def draw(circuit: Circuit | StrPath, *, options: DrawOptions) -> Drawing:
    """List a circuit's strongest edges and a score for each node. The Result's view draws them.

    If the circuit flags any edges, only those are drawn.
    """
    circuit, top = as_circuit(circuit), options.top
    name, level = circuit.path or "The circuit", circuit.level
    is_ranked, (kept, neurons) = circuit.has_ranking(level), circuit.members()
    n_flagged = int(kept.sum())
    if not is_ranked and not n_flagged:
        raise SteelyardError(f"{name} ranks nothing and flags nothing, so it has no picture.")

    notes = []
    if level == "edge" and not is_ranked and n_flagged > top:
        notes.append(f"{name} flags {n_flagged:,} edges and ranks none. The first {top} are drawn.")
    if level != "edge" and any(map(options.is_changed, DrawOptions.model_fields)):
        notes.append(f"{name} is a circuit of {level}s, so the options for edges change nothing.")
    shares = kept.any(1) if neurons is None else neurons.float().mean(1)  # [sources]
    scores = circuit.scores_at(level) if is_ranked else shares[:, None].float()
    words = ["circuits", "draw", circuit.path] if circuit.path else None
    return Drawing(
        scores={},
        details={
            "file": circuit.path,
            "graph": str(circuit.graph),
            "circuit_hash": circuit.hash,
            "ranked": is_ranked,
            "n_flagged": n_flagged,
            "strongest_edges": _drawn_edges(circuit, options) if level == "edge" else [],
            "nodes": _node_list(circuit.graph, level, scores),
            "warnings": list(map(warn, notes)),
        },
        provenance=Provenance.of(words, options, settings={"level": level}),
    )


def sketch(circuit: Circuit, level: Level) -> CircuitSketch:
    """List the edges of the largest magnitude, if edges are scored, and a score for every node."""
    graph, scores = circuit.graph, circuit.scores_at(level)
    shown = _largest(graph, scores.abs(), scores != 0, DRAWN_EDGES) if level == "edge" else None
    return {
        "strongest_edges": [] if shown is None else _edge_list(graph, scores, shown),
        "nodes": _node_list(graph, level, scores),
    }


def node_totals(scores: Tensor) -> Tensor:
    """Sum each source's edges or neurons into [sources], with NaN where none has a score."""
    parts = scores.reshape(len(scores), -1).double()
    return parts.nansum(1).where(~parts.isnan().all(1), torch.nan)


def _drawn_edges(circuit: Circuit, options: DrawOptions) -> list[ScoredEdge]:
    graph, scores = circuit.graph, circuit.scores * circuit.has_ranking("edge")
    among = circuit.in_graph if circuit.in_graph.any() else scores != 0
    shown = _largest(graph, scores if options.signed else scores.abs(), among, options.top)
    if options.pruned:
        shown = shown[prune(graph, as_mask(graph, shown)).flatten()[shown]]
    if not len(shown):
        raise SteelyardError(
            f"No path leads from the input to the logits among the first {options.top} edges. "
            "Raise --top, or leave out --pruned."
        )
    return _edge_list(graph, scores, shown)


def _largest(graph: Graph, keys: Tensor, among: Tensor, n: int) -> Tensor:
    """Find the flat indices of up to `n` of the edges `among`, by falling `keys`."""
    order = top_n_order(graph, keys.where(among, -torch.inf), n)
    return order[among.flatten()[order]]


def _edge_list(graph: Graph, scores: Tensor, edges: Tensor) -> list[ScoredEdge]:
    """Name the edges at these flat indices of `scores` [sources, receivers]."""
    return [
        {"source": graph.sources[u], "receiver": graph.receivers[v], "score": float(scores[u, v])}
        for u, v in (divmod(edge, graph.shape[1]) for edge in edges.tolist())
    ]


def _node_list(graph: Graph, level: Level, scores: Tensor) -> list[ScoredNode]:
    """Score each node by its strongest edge, or by its total of `scores` [sources, ...]."""
    if level == "edge":  # a sum of masks or ranks would only show how many edges a source has
        scores = scores.gather(1, scores.abs().argmax(1, keepdim=True))
    return [
        {"node": node, "score": total if math.isfinite(total) else None}
        for node, total in zip(graph.sources, node_totals(scores).tolist(), strict=True)
    ]


@accepts(AurocOptions)
def auroc(
    circuit: Circuit | StrPath, truth: Circuit | StrPath | None = DECLARED, *, options: AurocOptions
) -> Recovery:
    """Measure how well the magnitudes of a circuit's scores tell the true edges from the rest.

    `auroc` is MIB's score: the area through ten circuits, each grown greedily and pruned.
    `rank_auroc` is the usual one: the chance that a true edge outranks a false one.

    Both protocols give the same scores. MIB's pruning can stop early after top-n, but it always
    runs to its end after a greedy search.
    """
    circuit = as_circuit(circuit)
    circuit.check_uncut()
    strengths, official = _strengths(circuit), truth is None
    if truth is None:
        truth = fetch(names.TRUTH, "name a file of true edges with --truth")
    truth = as_circuit(truth)
    graph, is_true = circuit.graph, _true_edges(truth, circuit)

    budgets = [math.ceil(size * graph.n_edges) for size in SIZES]
    kept = [prune(graph, m.edges) for m in cut(graph, "edge", strengths, budgets, "greedy")]
    counts = [(int((edges & is_true).sum()), int((edges & ~is_true).sum())) for edges in kept]
    curve = RocCurve(*np.array(counts).T)
    ranking = RocCurve.of_ranking(strengths[graph.real].numpy(), is_true[graph.real].numpy())
    is_repeatable = circuit.path and (official or _is_as_saved(truth))
    return Recovery(
        scores={"auroc": curve.area(), "rank_auroc": ranking.area()},
        details={
            "roc": {
                "sizes": list(SIZES),
                "edges": (curve.true + curve.false).tolist(),
                "tpr": curve.tpr.tolist(),
                "fpr": curve.fpr.tolist(),
                "precision": curve.precision,
                "recall": curve.tpr.tolist(),
            },
            "rank_roc": _outline(ranking),
            "n_edges": graph.n_edges,
            "n_true_edges": int(is_true.sum()),
            "circuit_hash": circuit.hash,
            "warnings": list(map(warn, _stranded_edges(graph, is_true))),
        },
        provenance=Provenance.of(
            ["circuits", "auroc", str(circuit.path)] if is_repeatable else None,
            options,
            truth=None if official else truth.path,
            model=names.REPO if official else None,
            task="ioi" if official else None,
            data="official" if official else truth.path,
            data_hash=hashlib.sha256(is_true.numpy().tobytes()).hexdigest(),
            settings={"level": circuit.level, "selection": "greedy"},
        ),
    )


def _strengths(circuit: Circuit) -> Tensor:
    """Give each edge a priority [sources, receivers], at whatever level the circuit is scored."""
    level = circuit.level
    if not circuit.has_ranking(level):
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} gives every {level} the same score, so there is no "
            "ranking to compare with the truth."
        )
    scores = circuit.scores_at(level).abs()
    if level == "edge":
        return scores
    # A node comes in with its best neuron, and an edge with the later of its two ends.
    nodes = scores.where(~scores.isnan(), torch.inf).reshape(len(scores), -1).amax(1)
    ends = torch.cat([nodes, nodes.new_full((1,), torch.inf)])[circuit.graph.owners]
    return torch.minimum(nodes[:, None], ends)


def _true_edges(truth: Circuit, circuit: Circuit) -> Tensor:
    """Check the truth against the circuit, and give its flags [sources, receivers]."""
    name, graph = truth.path or "The truth", circuit.graph
    if replace(truth.graph, d_model=graph.d_model) != graph:  # the width changes no edge
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} is for a model of {graph}, and the truth for one "
            f"of {truth.graph}."
        )
    edges = truth.members().edges
    if not edges.any():
        raise SteelyardError(f"{name} marks no edge as 'in_graph', so there is nothing to find.")
    if torch.equal(edges, graph.real):
        raise SteelyardError(f"{name} marks every edge as 'in_graph', so no edge can be false.")
    return edges


def _is_as_saved(truth: Circuit) -> bool:
    """Tell whether the truth's file still holds its flags, which its hash does not cover."""
    if truth.path is None or not as_path(truth.path).is_file():
        return False
    return torch.equal(load_circuit(truth.path).members().edges, truth.members().edges)


def _outline(roc: RocCurve) -> RocRates:
    """Thin a curve to few enough points to draw. A large graph has a million of them."""
    spread = np.linspace(0, 2, _CHART_POINTS)
    points = np.unique(np.searchsorted(roc.tpr + roc.fpr, spread))
    return {"tpr": roc.tpr[points].tolist(), "fpr": roc.fpr[points].tolist()}


def _stranded_edges(graph: Graph, is_true: Tensor) -> Iterator[str]:
    if stranded := int((is_true & ~prune(graph, is_true)).sum()):
        yield (
            f"{stranded:,} of the true edges lie on no true path from the input to the logits. "
            "Pruning drops them until false edges complete a path, which lowers the AUROC."
        )
