"""What a circuit holds, as a Result that can be drawn. No model is needed."""

import shlex
from typing import Any

from steelyard.circuits.circuit import Circuit, as_mask, prune
from steelyard.circuits.files import as_circuit
from steelyard.circuits.pictures.contents import edge_list, largest, node_list
from steelyard.core.defaults import DRAWN_EDGES
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import StrPath
from steelyard.core.result import Provenance, Result

MAX_EDGES = 500


def draw(
    circuit: Circuit | StrPath,
    *,
    top: int = DRAWN_EDGES,
    signed: bool = False,
    pruned: bool = False,
) -> Result:
    """List a circuit's strongest edges and a score for each node, which `view` then draws.

    Args:
        circuit: a Circuit or its file. If it flags any edges, only those are drawn.
        top: how many edges at most.
        signed: take the highest scores, as CPR does, rather than the largest magnitudes.
        pruned: then leave out the edges that lie on no path from the input to the logits.
    """
    if not 1 <= top <= MAX_EDGES:
        raise SteelyardError(f"A picture holds 1 to {MAX_EDGES} edges, not {top:,}.")
    circuit = as_circuit(circuit)
    name, level = circuit.path or "The circuit", circuit.level
    is_ranked, (kept, neurons) = circuit.has_ranking(level), circuit.members()
    n_flagged = int(kept.sum())
    if not is_ranked and not n_flagged:
        raise SteelyardError(f"{name} ranks nothing and flags nothing, so it has no picture.")

    notes = []
    if level == "edge" and not is_ranked and n_flagged > top:
        notes.append(f"{name} flags {n_flagged:,} edges and ranks none. The first {top} are drawn.")
    if level != "edge" and (signed or pruned or top != DRAWN_EDGES):
        notes.append(f"{name} is a circuit of {level}s, so the options for edges change nothing.")
    shares = kept.any(1) if neurons is None else neurons.float().mean(1)  # [sources]
    scores = circuit.scores_at(level) if is_ranked else shares[:, None].float()
    flags = ["--top", str(top), *["--signed"] * signed, *["--pruned"] * pruned]
    return Result(
        benchmark="circuits",
        scores={},
        details={
            "file": circuit.path,
            "graph": str(circuit.graph),
            "circuit_hash": circuit.hash,
            "ranked": is_ranked,
            "n_flagged": n_flagged,
            "strongest_edges": _edges(circuit, top, signed, pruned) if level == "edge" else [],
            "nodes": node_list(circuit.graph, level, scores),
            "warnings": list(map(warn, notes)),
        },
        provenance=Provenance(
            settings={"level": level, "top": top, "signed": signed, "pruned": pruned},
            command=circuit.path
            and shlex.join(["steelyard", "circuits", "draw", circuit.path, *flags]),
        ),
    )


def _edges(circuit: Circuit, top: int, signed: bool, pruned: bool) -> list[dict[str, Any]]:
    graph, scores = circuit.graph, circuit.scores * circuit.has_ranking("edge")
    among = circuit.in_graph if circuit.in_graph.any() else scores != 0
    shown = largest(graph, scores if signed else scores.abs(), among, top)
    if pruned:
        shown = shown[prune(graph, as_mask(graph, shown)).flatten()[shown]]
    if not len(shown):
        raise SteelyardError(
            f"No path leads from the input to the logits among the first {top} edges. "
            "Raise --top, or leave out --pruned."
        )
    return edge_list(graph, scores, shown)
