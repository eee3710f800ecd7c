"""Finding a circuit: a score for every edge."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from steelyard.circuits import records
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.engine.batching import map_batches
from steelyard.circuits.files import check_destination, save_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.methods.attribution import edge_scores
from steelyard.core.errors import SteelyardError, choose, require_at_least
from steelyard.core.files import StrPath
from steelyard.core.result import Result, choose_protocol
from steelyard.models.model import Model
from steelyard.tasks.pairs import Pair, Pairs
from steelyard.tasks.tokens import TokenPair, tokenise


@dataclass(frozen=True)
class Settings:
    steps: int
    seed: int
    batch_size: int | None
    progress: bool


Method = Callable[[Model, Sequence[TokenPair], Settings], Tensor]
"""Gives the scores [sources, receivers]."""


def eap(model: Model, pairs: Sequence[TokenPair], settings: Settings) -> Tensor:
    return _attribute(model, pairs, settings, [1.0])


def eap_ig_inputs(model: Model, pairs: Sequence[TokenPair], settings: Settings) -> Tensor:
    return _attribute(model, pairs, settings, [k / settings.steps for k in range(settings.steps)])


def random(model: Model, pairs: Sequence[TokenPair], settings: Settings) -> Tensor:
    generator = torch.Generator().manual_seed(settings.seed)
    return 2 * torch.rand(Graph.of(model).shape, generator=generator) - 1


METHODS: dict[str, Method] = {"eap": eap, "eap-ig-inputs": eap_ig_inputs, "random": random}


def discover(
    model: Model,
    pairs: Iterable[Pair],
    method: str = "eap-ig-inputs",
    *,
    out: StrPath | None = None,
    steps: int = 5,
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    progress: bool = True,
) -> Circuit:
    """Score every edge by how much it helps the model prefer the correct answers.

    Args:
        method: `eap`, `eap-ig-inputs` or `random`.
        out: a `.json` or `.pt` file to save the circuit to.
        steps: of the integral in `eap-ig-inputs`.
        seed: of `random`.
        batch_size: in pairs; by default, what memory allows. It does not change the scores.
        protocol: recorded in `Circuit.discovery`; both give the same scores.
    """
    method, protocol = choose("method", method, METHODS), choose_protocol(protocol)
    require_at_least("number of steps", steps, 1)
    require_at_least("seed", seed, 0)
    require_at_least("batch size", batch_size, 1)
    if out is not None:
        check_destination(out)
    graph, pairs = Graph.of(model), Pairs.of(pairs)
    tokens = tokenise(model, pairs)
    scores = METHODS[method](model, tokens.kept, Settings(steps, seed, batch_size, progress))
    circuit = Circuit(graph, scores)
    options = {
        "method": method,
        "steps": steps if method == "eap-ig-inputs" else None,
        "batch_size": batch_size,
    }
    result = Result(
        benchmark="circuits",
        scores={},
        details={
            "n_edges": circuit.graph.n_edges,
            "strongest_edges": records.strongest_edges(circuit),
            "pairs": tokens.counts(),
            "warnings": tokens.warnings,
        },
        provenance=records.provenance(
            model,
            pairs,
            tokens,
            words=None if out is None else ["discover", "--out", os.fspath(out)],
            options=options,
            seed=seed,
            protocol=protocol,
        ),
    )
    if out is not None:
        save_circuit(circuit, out)
    return replace(
        circuit, discovery=result, saved=None if out is None else (os.fspath(out), circuit.hash)
    )


def _attribute(
    model: Model, pairs: Sequence[TokenPair], settings: Settings, path: Sequence[float]
) -> Tensor:
    graph = Graph.of(model)
    total = torch.zeros(graph.shape, dtype=torch.float64)
    for _, scores in map_batches(
        model,
        pairs,
        partial(edge_scores, model.decoder, graph, path),
        description="Scoring edges",
        gradient_passes=len(path),
        batch_size=settings.batch_size,
        progress=settings.progress,
    ):
        total += scores.cpu()
    if not total.isfinite().all():
        raise SteelyardError("The model gave gradients that are not finite. Try --dtype float32.")
    return total / len(pairs)
