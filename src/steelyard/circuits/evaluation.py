"""Scoring a circuit: MIB's two faithfulness curves and their areas, from one run."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch

from steelyard.circuits import records
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.engine.batching import map_batches
from steelyard.circuits.engine.patching import Plan, run_circuits
from steelyard.circuits.files import load_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.scoring import CHANCE_CPR, SIZES, Curves, area, budgets, score_curves
from steelyard.circuits.selection import ORDERINGS, as_mask
from steelyard.core.errors import SteelyardError, choose, require_at_least, warn
from steelyard.core.files import StrPath
from steelyard.core.result import Result, choose_protocol
from steelyard.models.model import Model
from steelyard.tasks.pairs import Pair, Pairs
from steelyard.tasks.tokens import tokenise


def evaluate(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit | StrPath,
    *,
    selection: str = "top-n",
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    progress: bool = True,
) -> Result:
    """Cut a circuit's scores at ten sizes, by sign and by magnitude, and run each under patching.

    Args:
        circuit: a Circuit or its file. Its scores are read, and its flags are not.
        selection: `top-n`, as on the leaderboard, or `greedy`.
        seed: of the resampling behind the intervals.
        batch_size: in pairs; by default, what memory allows. It does not change the scores.
        protocol: recorded in the Result; both give the same scores.
    """
    selection, protocol = choose("selection", selection, ORDERINGS), choose_protocol(protocol)
    require_at_least("seed", seed, 0)
    require_at_least("batch size", batch_size, 1)
    graph = Graph.of(model)
    circuit = circuit if isinstance(circuit, Circuit) else load_circuit(circuit)
    check_circuit(circuit, graph, model.name)
    pairs = Pairs.of(pairs)
    tokens = tokenise(model, pairs)

    plans = [Plan.of(graph, torch.zeros_like(graph.real))]
    for scores in (circuit.scores, circuit.scores.abs()):
        order = ORDERINGS[selection](graph, scores, graph.n_edges)
        plans += [Plan.of(graph, as_mask(graph, order[:n])) for n in budgets(graph.n_edges)]
    metric = np.empty((len(tokens.kept), len(plans)))
    for indices, values in map_batches(
        model,
        tokens.kept,
        partial(run_circuits, model.decoder, plans),
        description="Running circuits",
        batch_size=batch_size,
        progress=progress,
    ):
        metric[indices] = values.cpu().numpy()

    rankings = {"cpr": slice(1, 1 + len(SIZES)), "cmd": slice(1 + len(SIZES), None)}
    found = score_curves(metric[:, 0], *(metric[:, s] for s in rankings.values()), seed=seed)
    for name, columns in rankings.items():
        found.curves[name]["edges"] = [plan.n_edges for plan in plans[columns]]
    return Result(
        benchmark="circuits",
        scores=found.scores,
        details={
            "curves": found.curves,
            "logit_difference": {
                "full": found.full.model_dump(),
                "empty": found.empty.model_dump(),
            },
            "n_edges": graph.n_edges,
            "circuit_hash": circuit.hash,
            "strongest_edges": records.strongest_edges(circuit),
            "pairs": tokens.counts(),
            "warnings": [*tokens.warnings, *map(warn, _doubts(circuit, found))],
            "per_example": {
                "full": metric[:, -1].tolist(),
                "empty": metric[:, 0].tolist(),
                **{name: metric[:, columns].T.tolist() for name, columns in rankings.items()},
            },
        },
        provenance=records.provenance(
            model,
            pairs,
            tokens,
            words=None if circuit.path is None else ["evaluate", circuit.path],
            options={"selection": selection, "batch_size": batch_size},
            seed=seed,
            protocol=protocol,
        ),
    )


def check_circuit(circuit: Circuit, graph: Graph, model_name: str) -> None:
    name = circuit.path or "The circuit"
    if circuit.graph != graph:
        raise SteelyardError(
            f"{name} is for a model of another shape: {circuit.graph}. {model_name} has {graph}."
        )
    scores = circuit.scores[graph.real]
    if scores.min() == scores.max():
        others = (
            " Scores of nodes and neurons cannot be evaluated."
            if circuit.extras.keys() - {"nodes_in_graph"}
            else ""
        )
        raise SteelyardError(
            f"{name} gives every edge the same score, so there is no ranking to evaluate.{others}"
        )


def _doubts(circuit: Circuit, found: Curves) -> Iterator[str]:
    effect = found.effect
    if effect.low is not None and effect.high is not None and effect.low <= 0 <= effect.high:
        yield (
            "The counterfactuals do not clearly change the model's logit difference. Faithfulness "
            "divides by that change, so the scores and their intervals are unreliable."
        )
    elif effect.value < 0:
        yield (
            "The model favours the correct answers more on the counterfactuals than on the clean "
            "prompts. Check that the answers, or the prompts, are not swapped."
        )
    cpr, by_magnitude = found.scores["cpr"].value, area(found.curves["cmd"]["faithfulness"])
    # Random scores are at chance too, but they are no better by magnitude.
    at_chance_by_sign_alone = cpr < CHANCE_CPR + 0.1 and by_magnitude > cpr + 0.25
    mostly_negative = (circuit.scores.double() * circuit.scores.abs()).sum() < 0
    if effect.value > 0 and at_chance_by_sign_alone and mostly_negative:
        yield (
            f"The signs of the scores look reversed: ranked by sign they do no better than chance "
            f"(CPR {cpr:.2f}), yet ranked by magnitude the same area is {by_magnitude:.2f}. An "
            "edge that helps should have a positive score. CMD is not affected."
        )
