"""The public functions that run a model: finding a circuit, scoring it, training an ablation."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits import ablations, scoring
from steelyard.circuits.circuit import SCORE_ONE, Circuit, Subgraph
from steelyard.circuits.data import ModelSource, PairSource, RunInputs, TaskRun
from steelyard.circuits.engine.batch import METRICS, PatchSetup, Workload, is_right
from steelyard.circuits.engine.patching import CircuitPlan, prepare, run_circuits
from steelyard.circuits.engine.problem import Problem
from steelyard.circuits.files import as_circuit, check_destination, saved_as
from steelyard.circuits.inspecting import sketch
from steelyard.circuits.methods.registry import METHODS, MethodChoice, choose_method
from steelyard.circuits.options import (
    AblationOptions,
    DiscoverOptions,
    EvaluateOptions,
    Level,
    MembersOptions,
    discovery_limit,
)
from steelyard.circuits.results import (
    AblationTraining,
    Discovery,
    DiscoveryDetails,
    Evaluation,
    EvaluationDetails,
    TaskAccuracy,
)
from steelyard.circuits.scoring import SIZES, Faithfulness
from steelyard.core.errors import SteelyardError, choose, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.intervals import proportion
from steelyard.core.options import DECLARED, accepts
from steelyard.core.progress import Advance, note
from steelyard.models.attention import Packing
from steelyard.models.batching import BatchRunner
from steelyard.tasks.tokens import TokenPair

_ANNOUNCED_PAIRS = 48


@accepts(DiscoverOptions)
def discover(
    model: ModelSource = DECLARED,
    pairs: PairSource = None,
    method: MethodChoice = DECLARED,
    *,
    out: StrPath | None = None,
    options: DiscoverOptions,
    executor: Executor | None = None,
    progress: bool = True,
    announce: bool = False,
) -> Circuit:
    """Score every edge, node or neuron by how much it helps the model do the task.

    Args:
        model: a loaded model, a hub id or a folder.
        pairs: loaded pairs. Without them, the options `task`, `data` and so on name the pairs.
        method: a method's name, a `Method`, or a function from a `Problem` to scores.
        out: a `.json` or `.pt` file to save the circuit to.
        announce: first print how well the model does the task.
    """
    chosen = choose_method(method)
    level, objective = options.level or chosen.levels[0], options.objective
    if chosen.objectives:
        objective = choose("objective", objective or chosen.objectives[0], chosen.objectives)
    chosen.check(level=level, ablation=options.ablation, metric=options.metric, objective=objective)
    check_destination(out)
    if pairs is None:
        options = options.replace(limit=discovery_limit(options.limit, options.data))
    metric, steps = chosen.own_metric or METRICS[options.metric], options.steps or chosen.steps or 1
    used = {
        "method": chosen.name,
        "level": level,
        "ablation": options.ablation if chosen.ablates else None,
        "metric": metric.name if chosen.metrics or chosen.own_metric else None,
        "objective": objective,
        "steps": steps if chosen.steps else None,
    }
    # A user's function may have been edited since, so it always starts again.
    is_built_in = METHODS.built_in.get(chosen.name) is chosen
    key = ["discover", used, options.batch_size if chosen.learns else None] if is_built_in else None
    is_named = METHODS.get(chosen.name) is chosen or ":" in chosen.name
    words = ["discover", "--out", os.fspath(out)] if out and is_named else None

    def work(run: TaskRun) -> Circuit:
        task = _announce(run) if run.announce else None
        notes = [*run.tokens.warnings, *map(warn, _inability(task) if task else ())]
        with run.resumable(key) as runner:
            setup = run.setup(metric, runner) if chosen.ablates else PatchSetup(runner.decoder)
            kept, seed = run.tokens.kept, run.options.seed
            scores = chosen.score(
                Problem(run.model, run.graph, kept, level, steps, objective, seed, setup, runner)
            )
        if is_built_in and not scores.isfinite().all():
            raise SteelyardError(
                "The model gave gradients that are not finite. Try --dtype float32."
            )
        circuit = Circuit.at_level(run.graph, level, scores)
        details: DiscoveryDetails = {
            "n_edges": run.graph.n_edges,
            **sketch(circuit, level),  # type: ignore[typeddict-item]  # mypy misses NotRequired
            "pairs": run.tokens.counts(),
            "warnings": notes,
        }
        record = Discovery(scores={}, details=details, provenance=run.provenance(words, **used))
        if task:
            record.details["task"] = task
        return replace(circuit, discovery=record, found_with=frozenset(run.prompt_keys))

    return saved_as(RunInputs(options, progress, announce).run(pairs, work, executor), out)


@accepts(EvaluateOptions)
def evaluate(
    model: ModelSource = DECLARED,
    pairs: PairSource = None,
    circuit: Circuit | StrPath | None = None,
    *,
    options: EvaluateOptions,
    executor: Executor | None = None,
    progress: bool = True,
    announce: bool = False,
) -> Evaluation:
    """Cut a circuit's scores at ten sizes, by sign and by magnitude, and measure CPR and CMD.

    The circuit's flags are not read, so one that `top_n` or `greedy` has cut is refused; use
    `evaluate_members` for that. The other arguments are those of `discover`.
    """
    loaded, inputs = as_circuit(circuit), RunInputs(options, progress, announce)
    level, selection = check_ranking(loaded, inputs, options), options.selection
    return inputs.run(pairs, lambda run: score_ranking(run, loaded, level, selection), executor)


def check_ranking(circuit: Circuit, inputs: RunInputs, options: EvaluateOptions) -> Level:
    """Refuse a circuit whose scores cannot be cut for this model, and give their level."""
    _check_shape(circuit, inputs)
    circuit.check_uncut()
    level = options.level or circuit.level
    if not circuit.has_ranking(level):
        hint = f"A folder of nine circuits is evaluated by their flags. For one, {SCORE_ONE}"
        if circuit.has_ranking(circuit.level):
            hint = f"It does rank {circuit.level}s: use --level {circuit.level}."
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} gives every {level} the same score or none, so there "
            f"is no ranking to evaluate. {hint}"
        )
    if options.selection != "top-n" and level != "edge":
        raise SteelyardError(f"The {options.selection} selection takes edges, not {level}s.")
    return level


def score_ranking(run: TaskRun, circuit: Circuit, level: Level, selection: str) -> Evaluation:
    """Evaluate a checked circuit on a loaded model."""
    rankings = {name: circuit.cuts(name, level, selection) for name in ("cpr", "cmd")}
    found, details = _run_cuts(run, rankings, circuit.found_with, circuit.hash, [level, selection])
    details["warnings"] += map(warn, _reversed_signs(circuit.scores_at(level), level, found, run))
    words = ["evaluate", circuit.path] if circuit.path else None
    return Evaluation(
        scores=found.scores,
        details={**details, **sketch(circuit, level)},
        provenance=run.provenance(words, level=level),
    )


@accepts(MembersOptions)
def evaluate_members(
    model: ModelSource = DECLARED,
    pairs: PairSource = None,
    circuits: Circuit | StrPath | Sequence[Circuit | StrPath] = (),
    *,
    options: MembersOptions,
    executor: Executor | None = None,
    progress: bool = True,
    announce: bool = False,
) -> Evaluation:
    """Run exactly the edges that are flagged, in one circuit or in MIB's nine.

    One circuit, such as `circuit.top_n(40)`, gets the score `faithfulness`. Nine are run smallest
    first, as the sizes below the full model, and each must fit its size; `cpr` and `cmd` then both
    come from that one curve. The other arguments are those of `discover`.
    """
    if isinstance(circuits, str | os.PathLike) and is_folder(as_path(circuits)):
        raise SteelyardError("Expected circuits or files. `evaluate_submission` reads a folder.")
    if isinstance(circuits, str) or not isinstance(circuits, Sequence):
        circuits = [circuits]
    if len(circuits) not in (1, len(SIZES) - 1):
        raise SteelyardError(f"Expected 9 circuits, not {len(circuits)}; or else one alone.")
    loaded, level = list(map(as_circuit, circuits)), options.level
    loaded.sort(key=lambda circuit: circuit.members(level).weighted_edges)
    inputs, first, is_alone = RunInputs(options, progress, announce), loaded[0], len(loaded) == 1
    members, n_edges = [circuit.members(level) for circuit in loaded], inputs.graph.n_edges
    for circuit, kept, size in zip(loaded, members, SIZES, strict=False):
        _check_shape(circuit, inputs)
        if not is_alone and kept.weighted_edges > size * n_edges:
            raise SteelyardError(
                f"{circuit.path or 'A circuit'} keeps {kept.weighted_edges:,g} edges, and its "
                f"size of {scoring.percent(size)} allows {int(size * n_edges):,}."
            )
    if is_alone and not first.is_cut and not members[0].edges.any():
        raise SteelyardError(
            f"{first.path or 'The circuit'} flags nothing. Cut it first, with `top_n` or "
            "`greedy`, or score its ranking with `evaluate`."
        )
    flags = (tensor.numpy().tobytes() for kept in members for tensor in kept if tensor is not None)
    flags_hash = hashlib.sha256(b"".join(flags)).hexdigest()
    curve = [*members, Subgraph(inputs.graph.real)]
    rankings = {"circuit": curve} if is_alone else {"cpr": curve, "cmd": curve}
    found_with = frozenset[str]().union(*(circuit.found_with for circuit in loaded))
    words = ["evaluate", first.path, "--members"] if is_alone and first.path else None
    level = level or loaded[-1].level

    def work(run: TaskRun) -> Evaluation:
        found, details = _run_cuts(run, rankings, found_with, flags_hash, None)
        if is_alone:
            details["flagged_edges"] = curve[0].weighted_edges
        source = run.provenance(words, level=level)
        return Evaluation(scores=found.scores, details=details, provenance=source)

    return inputs.run(pairs, work, executor)


@dataclass(frozen=True, eq=False)
class OptimalAblation:
    """The trained vectors [sources, d_model], which `ablation_file` takes, and their record."""

    vectors: Tensor = field(repr=False)
    training: AblationTraining


@accepts(AblationOptions)
def train_ablation(
    model: ModelSource = DECLARED,
    pairs: PairSource = None,
    *,
    out: StrPath | None = None,
    options: AblationOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> OptimalAblation:
    """Learn the optimal ablation's vector for each source. `out` is a `.safetensors` file."""
    check_destination(out, "an ablation", [".safetensors"])
    words = None if out is None else ["train-ablation", "--out", os.fspath(out)]
    inputs, steps, seed = RunInputs(options, progress), options.steps, options.seed

    def work(run: TaskRun) -> OptimalAblation:
        with run.resumable(["optimal", steps, run.options.batch_size]) as runner:
            vectors, losses = ablations.train_vectors(run.tokens.kept, runner, steps, seed)
        counts, notes = run.tokens.counts(), run.tokens.warnings
        training = AblationTraining(
            scores={},
            details={"losses": losses, "pairs": counts, "warnings": notes},
            provenance=run.provenance(words),
        )
        return OptimalAblation(vectors, training)

    trained = inputs.run(pairs, work, executor)
    if out is not None:
        ablations.save_vectors(trained.vectors, inputs.graph, out)
    return trained


def _check_shape(circuit: Circuit, inputs: RunInputs) -> None:
    if not circuit.graph.fits(inputs.graph):
        raise SteelyardError(
            f"{circuit.path or 'The circuit'} is for a model of another shape: {circuit.graph}. "
            f"{inputs.model.name} has {inputs.graph}."
        )


def _run_cuts(
    run: TaskRun,
    rankings: Mapping[str, Sequence[Subgraph]],
    found_with: Set[str],
    circuit_hash: str,
    cutting: object,
) -> tuple[Faithfulness, EvaluationDetails]:
    """Run the empty circuit and the cuts of `cpr` and `cmd`, or of one `circuit`, and score them.

    Each ranking ends with the full model. `cutting` says how the cuts were made, for resuming.
    """
    graph, pairs, metric = run.graph, run.tokens.kept, METRICS[run.options.metric]
    cuts = chain([Subgraph(~graph.real)], *rankings.values())
    plans = [CircuitPlan.of(graph, *kept) for kept in cuts]
    if run.announce:
        _announce(run)
    with run.resumable(["evaluate", circuit_hash, cutting]) as runner:
        setup = run.setup(metric, runner)

        def work(some: list[TokenPair], advance: Advance) -> Tensor:
            batch = prepare(setup, some)
            values = metric.sign * run_circuits(batch, plans, advance)
            right = is_right(setup.decoder, some, batch.clean_residual)
            return torch.cat([values, right[:, None]], dim=1).cpu().double()

        load = Workload(setup.constants is None)
        table = runner.stack("Running circuits", pairs, work, load.split(runner), load.cost)

    values, task, seed = table[:, :-1].numpy(), _accuracy(pairs, table[:, -1]), run.options.seed
    signed, absolute = slice(1, 1 + len(SIZES)), slice(1 + len(SIZES), None)
    if "circuit" in rankings:
        found = scoring.score_circuit(values, seed=seed)
    else:
        found = scoring.score_curves(
            values[:, 0], values[:, signed], values[:, absolute], seed=seed
        )
    notes = [*_weak_effect(found, run), *_inability(task)]
    if n_seen := sum(key in found_with for key in run.prompt_keys):
        notes.append(scoring.seen_sentence(n_seen, len(pairs)))
    details: EvaluationDetails = {
        "task": task,
        "metric": {"full": found.full.record(), "empty": found.empty.record()},
        "n_edges": graph.n_edges,
        "pairs": run.tokens.counts(),
        "seen_pairs": n_seen if found_with else None,
        "whole": run.pairs.is_whole,
        "warnings": [*run.tokens.warnings, *map(warn, notes)],
        "per_example": {"full": values[:, -1].tolist(), "empty": values[:, 0].tolist()},
        "circuit_hash": circuit_hash,
        "strongest_edges": [],
    }
    if "circuit" in rankings:
        details["per_example"]["circuit"] = values[:, 1].tolist()
        return found, {"edges": plans[1].n_edges, **details}
    details["per_example"]["cpr"] = values[:, signed].T.tolist()
    details["per_example"]["cmd"] = values[:, absolute].T.tolist()
    for name, columns in (("cpr", signed), ("cmd", absolute)):
        found.curves[name]["edges"] = [plan.n_edges for plan in plans[columns]]
    return found, {"curves": found.curves, **details}


def _announce(run: TaskRun) -> TaskAccuracy:
    """Print the model's accuracy on a sample of the pairs, before the long work begins."""
    decoder, pairs, load = run.model.decoder, run.tokens.kept, Workload(skips_prefix=False)
    places = np.unique(np.linspace(0, len(pairs) - 1, _ANNOUNCED_PAIRS).round().astype(int))
    sample = [pairs[i] for i in places]

    @torch.no_grad()
    def work(batch: list[TokenPair], advance: Advance) -> Tensor:
        context = decoder.context(Packing.of([pair.clean for pair in batch], decoder.device))
        return is_right(decoder, batch, decoder.forward(context, last_only=True))

    with BatchRunner(run.model, run.options.batch_size, progress=False, parallel=True) as runner:
        task = _accuracy(sample, runner.stack("", sample, work, load.split(runner)))
    verdict = " It cannot do this task." if any(_inability(task)) else ""
    note(f"{run.model.name} {_describe_accuracy(task)}.{verdict}")
    run.announce = False
    return task


def _accuracy(pairs: Sequence[TokenPair], right: Tensor) -> TaskAccuracy:
    return {
        "accuracy": proportion(int(right.sum()), len(pairs)).record(),
        "chance": float(np.mean([1 / (1 + (len(pair.rivals) or 1)) for pair in pairs])),
        "pairs": len(pairs),
    }


def _describe_accuracy(task: TaskAccuracy) -> str:
    return (
        f"ranks the correct answer first in {task['accuracy']['value']:.0%} of "
        f"{task['pairs']:,} pairs, where guessing gives {task['chance']:.0%}"
    )


def _inability(task: TaskAccuracy) -> Iterator[str]:
    """Warn if the accuracy is less than a third of the way from guessing to being always right."""
    if task["accuracy"]["value"] < task["chance"] + (1 - task["chance"]) / 3:
        yield (
            f"The model cannot do this task: it {_describe_accuracy(task)}. A circuit then "
            "explains its logits, but not how the task is solved."
        )


def _weak_effect(found: Faithfulness, run: TaskRun) -> Iterator[str]:
    """Warn if ablating every edge does not clearly hurt the task."""
    metric, ablation = METRICS[run.options.metric], run.options.ablation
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
    scores: Tensor, level: Level, found: Faithfulness, run: TaskRun
) -> Iterator[str]:
    """Warn if the scores do well by magnitude but not by sign, and seem to have been negated."""
    cpr, by_magnitude = found.scores["cpr"].value, scoring.area(found.curves["cmd"]["faithfulness"])
    effect = METRICS[run.options.metric].sign * found.effect.value
    # Random scores are at chance too, but they are no better by magnitude.
    if effect <= 0 or cpr >= min(scoring.CHANCE_CPR + 0.1, by_magnitude - 0.25):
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
