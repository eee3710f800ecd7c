"""Scoring a circuit: MIB's two faithfulness curves and their areas, from one run."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from steelyard.circuits import accuracy
from steelyard.circuits.ablations import Vectors, choose_ablation
from steelyard.circuits.circuit import ORDERINGS, SCORE_ONE, Circuit, Subgraph, cut, n_scored
from steelyard.circuits.engine.batch import TaskMetric, Workload, choose_metric
from steelyard.circuits.engine.patching import CircuitPlan, prepare, run_circuits
from steelyard.circuits.files import as_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.levels import Level, choose_level
from steelyard.circuits.pictures.contents import strongest
from steelyard.circuits.scoring import (
    CHANCE_CPR,
    SIZES,
    Curves,
    area,
    budgets,
    score_circuit,
    score_curves,
    seen_sentence,
)
from steelyard.circuits.trial import Trial
from steelyard.core.errors import SteelyardError, choose, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.progress import Advance
from steelyard.core.result import Result
from steelyard.models.decoder import Model
from steelyard.tasks.pairs import Pair
from steelyard.tasks.tokens import TokenPair


def evaluate(
    model: Model,
    pairs: Iterable[Pair],
    circuit: Circuit | StrPath,
    *,
    level: str | None = None,
    ablation: str = "patching",
    ablation_file: Vectors | None = None,
    metric: str = "logit-difference",
    selection: str = "top-n",
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    progress: bool = True,
    announce: bool = False,
    resume: bool = True,
) -> Result:
    """Cut a circuit's scores at ten sizes, by sign and by magnitude, and run each cut.

    Args:
        circuit: a Circuit or its file. Its scores are read, and its flags are not, so one that
            `top_n` or `greedy` has cut is refused: `evaluate_members` scores that.
        level: `edge`, `node` or `neuron`; by default the circuit's own.
        ablation: `patching`, as on the leaderboard, `zero`, `mean`, `mean-positional` or `optimal`.
        ablation_file: for `optimal`, its file or its vectors.
        metric: `logit-difference`, as on the leaderboard, `probability-difference` or `kl`.
        selection: `top-n`, as on the leaderboard, or `greedy`.
        seed: of the resampling behind the intervals.
        batch_size: in pairs; by default, what memory allows. It does not change the scores.
        protocol: recorded in the Result; both give the same scores.
        announce: first say how well the model does the task.
        resume: keep what is finished if the run is stopped, and carry on from there.
    """
    selection, measure = choose("selection", selection, ORDERINGS), choose_metric(metric)
    graph = Graph.of(model)
    circuit = as_circuit(circuit)
    level = check_circuit(circuit, graph, model.name, level, selection)
    scores = circuit.scores_at(level)
    sizes = budgets(n_scored(graph, level, scores))
    signed, absolute = (cut(graph, level, s, sizes, selection) for s in (scores, scores.abs()))
    trial = Trial(
        model,
        pairs,
        ablation=choose_ablation(ablation),
        vectors=ablation_file,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        progress=progress,
    )
    options = {"level": level, "selection": selection}
    rankings = {"cpr": signed, "cmd": absolute}
    found, details = _score(
        trial, rankings, circuit.found_with, measure, [circuit.hash, options], announce, resume
    )
    details["warnings"] += map(warn, _reversed_signs(scores, level, found, measure))
    return Result(
        benchmark="circuits",
        scores=found.scores,
        details=details | {"circuit_hash": circuit.hash} | strongest(circuit, level),
        provenance=trial.provenance(
            None if circuit.path is None else ["evaluate", circuit.path],
            options | {"ablation": trial.ablation, "metric": measure.name},
        ),
    )


def evaluate_members(
    model: Model,
    pairs: Iterable[Pair],
    circuits: Circuit | StrPath | Sequence[Circuit | StrPath],
    *,
    level: str | None = None,
    ablation: str = "patching",
    ablation_file: Vectors | None = None,
    metric: str = "logit-difference",
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    progress: bool = True,
    announce: bool = False,
    resume: bool = True,
) -> Result:
    """Run exactly what the flags keep, of one circuit or of MIB's nine.

    One circuit, such as `circuit.top_n(40)`, gets the score `faithfulness`. Nine are run smallest
    first, as the sizes below the full model, and each must fit its size; `cpr` and `cmd` then both
    come from that one curve. The options are those of `evaluate`.
    """
    graph, measure = Graph.of(model), choose_metric(metric)
    if isinstance(circuits, str | os.PathLike) and is_folder(as_path(circuits)):
        raise SteelyardError("Expected circuits or files. `evaluate_submission` reads a folder.")
    if isinstance(circuits, str) or not isinstance(circuits, Sequence):
        circuits = [circuits]
    if len(circuits) not in (1, len(SIZES) - 1):
        raise SteelyardError(f"Expected 9 circuits, not {len(circuits)}; or else one alone.")
    loaded, is_alone = [as_circuit(c) for c in circuits], len(circuits) == 1
    level = None if level is None else choose_level(level)
    for circuit in loaded:
        _check_shape(circuit, graph, model.name)
    if is_alone:
        check_members(loaded[0], graph, model.name, level)
    loaded.sort(key=lambda circuit: circuit.members(level).weighted_edges)
    members, digest = [circuit.members(level) for circuit in loaded], hashlib.sha256()
    for circuit, kept, size in zip(loaded, members, SIZES, strict=False):
        if not is_alone and kept.weighted_edges > size * graph.n_edges:
            raise SteelyardError(
                f"{circuit.path or 'A circuit'} keeps {kept.weighted_edges:,g} edges, and its "
                f"size of {100 * size:g}% allows {int(size * graph.n_edges):,}."
            )
        for flags in kept:
            digest.update(b"" if flags is None else flags.numpy().tobytes())
    trial = Trial(
        model,
        pairs,
        ablation=choose_ablation(ablation),
        vectors=ablation_file,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        progress=progress,
    )
    curve = [*members, Subgraph(graph.real)]
    rankings = {"circuit": curve} if is_alone else {"cpr": curve, "cmd": curve}
    keys = frozenset[str]().union(*(circuit.found_with for circuit in loaded))
    found, details = _score(trial, rankings, keys, measure, digest.hexdigest(), announce, resume)
    words = None
    if is_alone:
        details["flagged_edges"] = members[0].weighted_edges
        words = ["evaluate", loaded[0].path, "--members"] if loaded[0].path else None
    options = {"level": level or loaded[-1].level, "ablation": trial.ablation}
    return Result(
        benchmark="circuits",
        scores=found.scores,
        details=details | {"circuit_hash": digest.hexdigest(), "strongest_edges": []},
        provenance=trial.provenance(words, options | {"metric": measure.name}),
    )


def check_circuit(
    circuit: Circuit,
    graph: Graph,
    model_name: str,
    level: str | None = None,
    selection: str = "top-n",
) -> Level:
    """Refuse a circuit whose scores cannot be cut for this model, and give their level."""
    _check_shape(circuit, graph, model_name)
    circuit.check_uncut()
    level = choose_level(level or circuit.level)
    if not circuit.has_ranking(level):
        hint = f"A folder of nine circuits is evaluated by their flags. For one, {SCORE_ONE}"
        if circuit.has_ranking(circuit.level):
            hint = f"It does rank {circuit.level}s: use --level {circuit.level}."
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} gives every {level} the same score or none, so there "
            f"is no ranking to evaluate. {hint}"
        )
    if selection != "top-n" and level != "edge":
        raise SteelyardError(f"The {selection} selection takes edges, not {level}s.")
    return level


def check_members(circuit: Circuit, graph: Graph, model_name: str, level: str | None) -> None:
    """Refuse a circuit that cannot be run alone by its flags."""
    _check_shape(circuit, graph, model_name)
    if not circuit.is_cut and not circuit.members(level).edges.any():
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} flags nothing. Cut it first, with `top_n` or "
            "`greedy`, or score its ranking with `evaluate`."
        )


def _check_shape(circuit: Circuit, graph: Graph, model_name: str) -> None:
    if not circuit.graph.fits(graph):
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} is for a model of another shape: {circuit.graph}. "
            f"{model_name} has {graph}."
        )


def _score(
    trial: Trial,
    rankings: Mapping[str, Sequence[Subgraph]],
    found_with: Set[str],
    metric: TaskMetric,
    identity: object,
    announce: bool,
    resume: bool,
) -> tuple[Curves, dict[str, Any]]:
    """Run the circuits, and give the scores and the details of a Result.

    `rankings` holds the curves `cpr` and `cmd`, or one `circuit`. Each ends with the full model.
    """
    graph, pairs = trial.graph, trial.tokens.kept
    plans = [
        CircuitPlan.of(graph, *kept) for kept in chain([Subgraph(~graph.real)], *rankings.values())
    ]
    if announce:
        accuracy.announce(pairs, trial.runner)
    with trial.running(["evaluate", identity, metric.name] if resume else None) as runner:
        setup = trial.setup(metric, runner)

        def work(some: list[TokenPair], advance: Advance) -> Tensor:
            batch = prepare(setup, some)
            values = run_circuits(batch, plans, advance)
            right = accuracy.is_right(setup.decoder, some, batch.clean_residual)
            return torch.cat([metric.sign * values, right[:, None]], dim=1)

        table = runner.stack(pairs, work, Workload(setup.constants is None), "Running circuits")

    values, task = table[:, :-1].numpy(), accuracy.summary(pairs, table[:, -1])
    spans: dict[str, slice | int]
    if "circuit" in rankings:
        found, spans = score_circuit(values, seed=trial.seed), {"circuit": 1}
        shown: dict[str, Any] = {"edges": plans[1].n_edges}
    else:
        curves = {"cpr": slice(1, 1 + len(SIZES)), "cmd": slice(1 + len(SIZES), None)}
        found = score_curves(
            values[:, 0], *(values[:, s] for s in curves.values()), seed=trial.seed
        )
        for name, columns in curves.items():
            found.curves[name]["edges"] = [plan.n_edges for plan in plans[columns]]
        shown, spans = {"curves": found.curves}, {**curves}
    doubts = [*_weak_effect(found, metric, trial.ablation), *accuracy.doubts(task)]
    if n_seen := sum(key in found_with for key in trial.keys):
        doubts.append(seen_sentence(n_seen, len(pairs)))
    return found, {
        **shown,
        "task": task,
        "metric": {"full": found.full.model_dump(), "empty": found.empty.model_dump()},
        "n_edges": graph.n_edges,
        "pairs": trial.tokens.counts(),
        "seen_pairs": n_seen if found_with else None,
        "whole": trial.pairs.is_whole,
        "warnings": [*trial.tokens.warnings, *map(warn, doubts)],
        "per_example": {
            "full": values[:, -1].tolist(),
            "empty": values[:, 0].tolist(),
            **{name: values[:, columns].T.tolist() for name, columns in spans.items()},
        },
    }


def _weak_effect(found: Curves, metric: TaskMetric, ablation: str) -> Iterator[str]:
    effect, is_patching = found.effect, ablation == "patching"
    if effect.low is not None and effect.high is not None and effect.low <= 0 <= effect.high:
        cause = "The counterfactuals do" if is_patching else f"The {ablation} ablation does"
        yield (
            f"{cause} not clearly change the model's {metric.name.replace('-', ' ')}. Faithfulness "
            "divides by that change, so the scores and their intervals are unreliable."
        )
    elif metric.sign * effect.value < 0:
        where = "on the counterfactuals" if is_patching else "with every edge ablated"
        yield (
            f"The model favours the correct answers more {where} than on the clean prompts. "
            "Check that the answers, or the prompts, are not swapped."
        )


def _reversed_signs(
    scores: Tensor, level: Level, found: Curves, metric: TaskMetric
) -> Iterator[str]:
    cpr, by_magnitude = found.scores["cpr"].value, area(found.curves["cmd"]["faithfulness"])
    # Random scores are at chance too, but they are no better by magnitude.
    if metric.sign * found.effect.value <= 0 or cpr >= min(CHANCE_CPR + 0.1, by_magnitude - 0.25):
        return
    if level == "edge":
        # The whole effect passes through the edges into the logits, so together they help. Even a
        # method that mistakes the signs of deeper edges gets these right.
        last = scores[:, -1].double()
        is_suspect, verdict = last.sum() < -0.15 * last.abs().sum(), "look reversed"
    else:
        # Nodes have no such sum, and honest gradients often give the largest a negative score.
        is_suspect = (scores.double() * scores.abs()).nansum() < 0
        verdict = f"look reversed, or are wrong for {level}s that matter"
    if is_suspect:
        yield (
            f"The signs of the scores {verdict}: ranked by sign they do about as well as chance "
            f"(CPR {cpr:.2f}), yet ranked by magnitude the same area is {by_magnitude:.2f}. What "
            "helps should have a positive score. CMD is not affected."
        )
