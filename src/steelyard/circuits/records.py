"""The parts of a Result that discovery and evaluation have in common."""

import math
import shlex
from typing import Any

from steelyard.circuits.circuit import Circuit
from steelyard.circuits.levels import Level
from steelyard.circuits.selection import top_n_order
from steelyard.core.result import ProtocolName, Provenance
from steelyard.models.model import Model
from steelyard.tasks.pairs import Pairs
from steelyard.tasks.tokens import TokenPairs

STRONGEST_EDGES = 40


def strongest(circuit: Circuit, level: Level) -> dict[str, Any]:
    """The strongest edges, or else every node with its score or the sum of its neurons' scores."""
    if level == "edge":
        return {"strongest_edges": strongest_edges(circuit)}
    scores = circuit.scores_at(level).view(circuit.graph.shape[0], -1)
    nodes = zip(circuit.graph.sources, scores.nansum(1).tolist(), strict=True)
    return {
        "strongest_edges": [],
        "nodes": [{"node": name, "score": score} for name, score in nodes if math.isfinite(score)],
    }


def strongest_edges(circuit: Circuit) -> list[dict[str, Any]]:
    graph, scores = circuit.graph, circuit.scores
    edges = top_n_order(graph, scores.abs(), STRONGEST_EDGES).tolist()
    return [
        {"source": graph.sources[u], "receiver": graph.receivers[v], "score": float(scores[u, v])}
        for u, v in (divmod(edge, graph.shape[1]) for edge in edges)
        if scores[u, v] != 0
    ]


def provenance(
    model: Model,
    pairs: Pairs,
    tokens: TokenPairs,
    *,
    words: list[str] | None,
    options: dict[str, Any],
    seed: int,
    protocol: ProtocolName,
) -> Provenance:
    """`words` follow `steelyard circuits` in the command, and `options` are its own flags."""
    device = str(model.decoder.device)
    flags = {
        "model": model.name,
        "revision": model.commit,
        "task": pairs.task,
        "data": pairs.data,
        "split": pairs.split,
        **pairs.options,
        **options,
        "seed": seed,
        "protocol": protocol,
        "dtype": model.dtype_name,
        "device": device,
    }
    command = None
    if words is not None and pairs.reloadable and model.reloadable:
        command = shlex.join(["steelyard", "circuits", *words, *_arguments(flags)])
    return Provenance(
        model=model.name,
        model_commit=model.commit,
        task=pairs.task,
        data=pairs.data,
        data_hash=tokens.hash,
        split=pairs.split,
        protocol=protocol,
        settings=pairs.options | options,
        seed=seed,
        dtype=model.dtype_name,
        device=device,
        command=command,
    )


def _arguments(flags: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if value is not None and value is not False:
            flag = "--" + name.replace("_", "-")
            arguments += [flag] if value is True else [flag, str(value)]
    return arguments
