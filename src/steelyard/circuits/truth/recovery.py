"""How well a circuit's scores recover the true edges, as MIB measures it on InterpBench."""

import hashlib
import math
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits.circuit import Circuit, cut, prune
from steelyard.circuits.files import as_circuit, load_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.scoring import SIZES
from steelyard.circuits.truth.roc import Roc
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath, as_path
from steelyard.core.result import Provenance, Result, choose_protocol
from steelyard.models import names

_CHART_POINTS = 2000


def auroc(
    circuit: Circuit | StrPath,
    truth: Circuit | StrPath | None = None,
    *,
    protocol: str = "corrected",
) -> Result:
    """How well the magnitudes of a circuit's scores tell the true edges from the rest.

    `auroc` is MIB's: the area through ten circuits, each grown greedily and pruned. `rank_auroc`
    is the usual one: the chance that a true edge outranks a false one, ties counting a half.

    Args:
        circuit: a Circuit or its file. Its scores are read, so it must not be cut.
        truth: a Circuit or its file, whose flags mark the true edges. By default InterpBench's.
        protocol: recorded in the Result. Both give the same scores: MIB's pruning, which can stop
            early after top-n, always runs to its end after a greedy search.
    """
    protocol = choose_protocol(protocol)
    circuit = as_circuit(circuit)
    circuit.check_uncut()
    strengths = _strengths(circuit)
    official = truth is None
    if truth is None:
        truth = fetch(names.TRUTH, "name a file of true edges with --truth")
    truth = as_circuit(truth)
    graph, is_true = circuit.graph, _true_edges(truth, circuit)

    budgets = [math.ceil(size * graph.n_edges) for size in SIZES]
    kept = [prune(graph, m.edges) for m in cut(graph, "edge", strengths, budgets, "greedy")]
    counts = [(int((edges & is_true).sum()), int((edges & ~is_true).sum())) for edges in kept]
    curve = Roc(*np.array(counts).T)
    ranking = Roc.of_ranking(strengths[graph.real].numpy(), is_true[graph.real].numpy())

    command = None
    if circuit.path and (official or _is_as_saved(truth)):
        named = [] if official else ["--truth", str(truth.path)]
        words = ["steelyard", "circuits", "auroc", circuit.path, *named, "--protocol", protocol]
        command = shlex.join(words)
    return Result(
        benchmark="circuits",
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
            "warnings": list(map(warn, _doubts(graph, is_true))),
        },
        provenance=Provenance(
            model=names.REPO if official else None,
            task="ioi" if official else None,
            data="official" if official else truth.path,
            data_hash=hashlib.sha256(is_true.numpy().tobytes()).hexdigest(),
            protocol=protocol,
            settings={"level": circuit.level, "selection": "greedy"},
            command=command,
        ),
    )


def _strengths(circuit: Circuit) -> Tensor:
    """[sources, receivers]: the order in which the circuit gains its edges, the highest first."""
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
    """bool [sources, receivers]."""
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
    """A circuit keeps its path when only its flags change, and of a truth they are all we read."""
    if truth.path is None or not as_path(truth.path).is_file():
        return False
    return torch.equal(load_circuit(truth.path).members().edges, truth.members().edges)


def _outline(roc: Roc) -> dict[str, Any]:
    """Few enough points to draw. A large graph has one for each of a million edges."""
    spread = np.linspace(0, 2, _CHART_POINTS)
    points = np.unique(np.searchsorted(roc.tpr + roc.fpr, spread))
    return {"tpr": roc.tpr[points].tolist(), "fpr": roc.fpr[points].tolist()}


def _doubts(graph: Graph, is_true: Tensor) -> Iterator[str]:
    if stranded := int((is_true & ~prune(graph, is_true)).sum()):
        yield (
            f"{stranded:,} of the true edges lie on no true path from the input to the logits. "
            "Pruning drops them until false edges complete a path, which lowers the AUROC."
        )
