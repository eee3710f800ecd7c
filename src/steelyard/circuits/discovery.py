"""Finding a circuit: a score for every edge, node or neuron."""

import os
from collections.abc import Iterable
from dataclasses import replace

from steelyard.circuits import accuracy
from steelyard.circuits.ablations import Vectors, choose_ablation
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.engine.batch import PatchSetup, choose_metric
from steelyard.circuits.engine.problem import Problem
from steelyard.circuits.files import check_destination, save_circuit
from steelyard.circuits.levels import choose_level
from steelyard.circuits.methods.registry import METHODS, Method, Scorer, choose_method
from steelyard.circuits.pictures.contents import strongest
from steelyard.circuits.trial import Trial
from steelyard.core.errors import SteelyardError, choose, require_at_least, warn
from steelyard.core.files import StrPath
from steelyard.core.result import Result
from steelyard.models.decoder import Model
from steelyard.tasks.pairs import Pair


def discover(
    model: Model,
    pairs: Iterable[Pair],
    method: str | Method | Scorer = "eap-ig-inputs",
    *,
    out: StrPath | None = None,
    level: str | None = None,
    ablation: str = "patching",
    ablation_file: Vectors | None = None,
    metric: str = "logit-difference",
    objective: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    protocol: str = "corrected",
    progress: bool = True,
    announce: bool = False,
    resume: bool = True,
) -> Circuit:
    """Score every edge, node or neuron by how much it helps the model do the task.

    Args:
        method: a built-in method's name, or a function from a `Problem` to scores.
        out: a `.json` or `.pt` file to save the circuit to.
        level: `edge`, `node` or `neuron`; by default the method's own.
        ablation: `patching`, `zero`, `mean`, `mean-positional` or `optimal`.
        ablation_file: for `optimal`, its file or its vectors.
        metric: `logit-difference`, `probability-difference` or `kl`.
        objective: for `mask`, `cpr` (the default) or `cmd`.
        steps: of an integral or of training; by default the method's own.
        batch_size: in pairs; by default, what memory allows. It changes only learned masks.
        protocol: recorded in `Circuit.discovery`; both give the same scores.
        announce: first say how well the model does the task.
        resume: keep what is finished if the run is stopped, and carry on from there.
    """
    chosen = choose_method(method)
    chosen.check(level=level, ablation=ablation, metric=metric, objective=objective)
    require_at_least("number of steps", steps, 1)
    if out is not None:
        check_destination(out)
    level, ablation = choose_level(level or chosen.levels[0]), choose_ablation(ablation)
    measure, steps = chosen.own_metric or choose_metric(metric), steps or chosen.steps or 1
    if chosen.objectives:
        objective = choose("objective", objective or chosen.objectives[0], chosen.objectives)
    trial = Trial(
        model,
        pairs,
        ablation=ablation,
        vectors=ablation_file,
        seed=seed,
        batch_size=batch_size,
        protocol=protocol,
        progress=progress,
    )
    tokens, details = trial.tokens, {}
    warnings = list(tokens.warnings)
    if announce:
        details["task"] = accuracy.announce(tokens.kept, trial.runner)
        warnings += map(warn, accuracy.doubts(details["task"]))

    options = {
        "method": chosen.name,
        "level": level,
        "ablation": ablation if chosen.ablates else None,
        "metric": measure.name if chosen.metrics or chosen.own_metric else None,
        "objective": objective,
        "steps": steps if chosen.steps else None,
    }
    # A user's own function may have been edited since, so it always starts again.
    is_known = METHODS.built_in.get(chosen.name) is chosen
    work = ["discover", options, seed, batch_size if chosen.learns else None]
    with trial.running(work if resume and is_known else None) as runner:
        setup = trial.setup(measure, runner) if chosen.ablates else PatchSetup(model.decoder)
        scores = chosen.score(
            Problem(model, trial.graph, tokens.kept, level, steps, objective, seed, setup, runner)
        )
    if is_known and not scores.isfinite().all():
        raise SteelyardError("The model gave gradients that are not finite. Try --dtype float32.")
    circuit = replace(
        Circuit.at_level(trial.graph, level, scores), found_with=frozenset(trial.keys)
    )

    is_named = out is not None and (METHODS.get(chosen.name) is chosen or ":" in chosen.name)
    result = Result(
        benchmark="circuits",
        scores={},
        details={
            **details,
            "n_edges": circuit.graph.n_edges,
            **strongest(circuit, level),
            "pairs": tokens.counts(),
            "warnings": warnings,
        },
        provenance=trial.provenance(
            ["discover", "--out", os.fspath(out)] if out and is_named else None, options
        ),
    )
    if out is not None:
        save_circuit(circuit, out)
    return replace(
        circuit, discovery=result, saved=None if out is None else (os.fspath(out), circuit.hash)
    )
