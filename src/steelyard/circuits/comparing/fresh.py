"""Evaluating the circuits of a comparison that have no Result yet."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from steelyard.circuits.ablations import Vectors, choose_ablation, read_vectors
from steelyard.circuits.circuit import ORDERINGS, Circuit
from steelyard.circuits.comparing.checks import check_comparable
from steelyard.circuits.engine.batch import choose_metric
from steelyard.circuits.evaluation import check_circuit, evaluate
from steelyard.circuits.graph import Graph
from steelyard.circuits.jobs import with_model
from steelyard.circuits.levels import choose_level
from steelyard.circuits.trial import Trial
from steelyard.core.errors import SteelyardWarning, choose
from steelyard.core.executor import Executor
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result, choose_protocol
from steelyard.models.decoder import Model
from steelyard.models.loading import ModelSpec
from steelyard.tasks.pairs import Pair, Pairs


def evaluate_all(
    circuits: Mapping[str, Circuit],
    saved: Mapping[str, Result],
    model: Model | ModelSpec,
    pairs: Iterable[Pair] | Callable[[], Pairs],
    words: list[str] | None,
    *,
    level: str | None,
    ablation: str,
    ablation_file: Vectors | None,
    metric: str,
    selection: str,
    executor: Executor | None,
    announce: bool,
    resume: bool,
    **running: Any,
) -> tuple[dict[str, Result], Provenance]:
    """Whatever would spoil the comparison with `saved` is refused before the first circuit runs.

    `words` follow `steelyard circuits` in the command, and `running` is for the Trial.
    """
    ablation, selection = choose_ablation(ablation), choose("selection", selection, ORDERINGS)
    level, metric = level and choose_level(level), choose_metric(metric).name
    choose_protocol(running["protocol"])
    graph = Graph.from_config(model.check()) if isinstance(model, ModelSpec) else Graph.of(model)
    read_vectors(ablation, ablation_file, graph)
    for circuit in circuits.values():
        check_circuit(circuit, graph, model.name, level, selection)

    work = partial(
        _evaluate_each,
        circuits=circuits,
        sources={name: run.provenance for name, run in saved.items()},
        pairs=Pairs.of(pairs() if callable(pairs) else pairs),
        words=words,
        scoring={"level": level, "selection": selection, "ablation": ablation, "metric": metric},
        ablation_file=ablation_file,
        announce=announce,
        resume=resume,
        **running,
    )
    return with_model(model, work, executor, {"ablation_file": ablation_file})


def _evaluate_each(
    model: Model,
    circuits: Mapping[str, Circuit],
    sources: dict[str, Provenance],
    pairs: Pairs,
    words: list[str] | None,
    scoring: dict[str, Any],
    ablation_file: Vectors | None,
    announce: bool,
    resume: bool,
    **running: Any,
) -> tuple[dict[str, Result], Provenance]:
    with warnings.catch_warnings(action="ignore", category=SteelyardWarning):  # `evaluate` warns
        trial = Trial(model, pairs, ablation=scoring["ablation"], vectors=ablation_file, **running)
    source = trial.provenance(words, scoring)
    check_comparable(sources | {next(iter(circuits)): source})

    options: dict[str, Any] = scoring | running | {"ablation_file": ablation_file, "resume": resume}
    work = ["compare", [(c.path, c.hash) for c in circuits.values()], source.model_dump()]
    runs = {}
    # `evaluate` keeps the circuit that it is stopped in, and this keeps those before it.
    with trial.running(work if resume else None) as runner:
        for number, (name, circuit) in enumerate(circuits.items(), 1):
            kept, keep = runner.checkpoint.stage()
            if kept:
                runs[name] = Result.model_validate_json(kept["result"].tobytes())
                continue
            if runner.progress:
                note(f"Evaluating {name} ({number} of {len(circuits)})")
            runs[name] = evaluate(model, pairs, circuit, announce=announce and not runs, **options)
            keep({"result": np.frombuffer(runs[name].to_json().encode(), np.uint8)})
    return runs, source
