"""The public functions that run a model: finding a circuit, scoring it, training an ablation."""

import hashlib
import os
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits import ablations, sampling, scoring
from steelyard.circuits.cells import OBJECTIVES
from steelyard.circuits.circuit import SCORE_ONE, Circuit
from steelyard.circuits.data import ModelSource, PairSource, RunInputs, TaskRun
from steelyard.circuits.diagnosing import (
    ALL_ZERO,
    announce_accuracy,
    inability,
    reversed_signs,
    review,
    spread_sample,
)
from steelyard.circuits.engine.batch import PatchSetup
from steelyard.circuits.engine.problem import Problem
from steelyard.circuits.files import as_circuit, check_destination, saved_as
from steelyard.circuits.graph import Subgraph, as_mask, check_selection, n_scored
from steelyard.circuits.inspecting import picture_record, sketch, strongest_edges
from steelyard.circuits.methods.registry import MethodChoice, choose_method
from steelyard.circuits.options import (
    AblationOptions,
    DiscoverOptions,
    EvaluateOptions,
    Level,
    MembersOptions,
    RankingOptions,
    discovery_limit,
)
from steelyard.circuits.records import PictureRecord
from steelyard.circuits.results import (
    AblationTraining,
    Discovery,
    DiscoveryDetails,
    Evaluation,
    EvaluationDetails,
)
from steelyard.circuits.scoring import RANDOM, REPEATED, SIZES, Faithfulness
from steelyard.core.errors import SteelyardError, choose, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.options import DECLARED, accepts
from steelyard.core.result import Score
from steelyard.core.units import Checkpoint, State

_N_CUTS = len(OBJECTIVES) * len(SIZES)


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
        announce: first print how well the model does the task, and afterwards measure the
            faithfulness of the edges in the circuit's picture. Both take a sample of the pairs.
    """
    chosen = choose_method(method)
    level, objective = options.level or chosen.levels[0], options.objective
    if chosen.objectives:
        objective = choose("objective", objective or chosen.objectives[0], chosen.objectives)
    chosen.check(level=level, ablation=options.ablation, metric=options.metric, objective=objective)
    check_destination(out)
    if pairs is None:
        options = options.replace(limit=discovery_limit(options.limit, options.data))
    steps, own = options.steps or chosen.steps or 1, chosen.own_metric
    used = {
        "method": chosen.name,
        "level": level,
        "ablation": options.ablation if chosen.ablates else None,
        "metric": own.name if own else options.metric if chosen.metrics else None,
        "objective": objective,
        "steps": steps if chosen.steps else None,
    }
    is_built_in = chosen.is_built_in
    key = ["discover", chosen.name, level, objective, steps, chosen.learns and options.batch_size]
    words = ["discover", "--out", os.fspath(out)] if out and chosen.is_named else None

    if (repeats := options.repeats or 1) > 1:
        options, loaded = sampling.load_early(options, pairs)
    inputs = RunInputs(options, progress, announce)
    if repeats > 1:
        pairs = sampling.pool_for(repeats, loaded, inputs.graph, level)

    def find(run: TaskRun, seed: int) -> Tensor:
        with run.resumable([*key, seed] if is_built_in else None) as runner:
            setup = run.setup(runner, own) if chosen.ablates else PatchSetup(runner.decoder)
            kept = run.tokens.kept
            scores = Problem(
                run.model, run.graph, kept, level, steps, objective, seed, setup, runner
            ).scored_by(chosen.score)
        if is_built_in and not scores.isfinite().all():
            raise SteelyardError(
                "The model gave gradients that are not finite. Try --dtype float32."
            )
        return scores

    def work(run: TaskRun) -> Circuit:
        task = announce_accuracy(run) if run.announce else None
        notes = [*run.tokens.warnings, *map(warn, inability(task) if task else ())]
        if repeats > 1:
            circuit = sampling.find_repeatedly(
                inputs, run, find, repeats, level, key if is_built_in else None
            )
        else:
            circuit = Circuit.at_level(run.graph, level, find(run, run.options.seed))
        circuit = replace(circuit, found_with=frozenset(run.prompt_keys))
        if is_built_in and not circuit.scores_at(level).any():
            notes.append(warn(ALL_ZERO))
        picture = _measure_picture(run, circuit) if announce and circuit.scores.any() else None
        details: DiscoveryDetails = {
            "n_edges": run.graph.n_edges,
            **sketch(circuit, level),  # type: ignore[typeddict-item]  # mypy misses NotRequired
            "pairs": run.tokens.counts(),
            "warnings": notes,
        }
        record = Discovery(scores={}, details=details, provenance=run.provenance(words, **used))
        if task:
            record.details["task"] = task
        if picture:
            record.details["picture"] = picture
        if circuit.repeats:
            record.details["repeats"] = circuit.repeats.record(run.graph)
            record.details["warnings"] += sampling.shortfall(circuit.repeats, loaded)
        return replace(circuit, discovery=record, picture=picture)

    return saved_as(inputs.run(pairs, work, executor), out)


def _measure_picture(run: TaskRun, circuit: Circuit) -> PictureRecord | None:
    """Measure the default picture's edges on a sample. Give None if faithfulness is undefined."""
    edges = Subgraph(as_mask(run.graph, strongest_edges(circuit)))
    values = run.circuits([edges], edges.hash, pairs=spread_sample(run))["metric"]
    return picture_record(run, circuit, edges, values) if scoring.is_defined(values) else None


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
    `evaluate_members` for that. If it was found with `repeats`, `cpr` and `cmd` are still those of
    its own ranking, and `repeats/cpr` and so on are the means over the repeats' rankings.
    The other arguments are those of `discover`.
    """
    loaded, inputs = as_circuit(circuit), RunInputs(options, progress, announce)
    level, selection = check_ranking(loaded, inputs, options), options.selection
    scores = loaded.scores_at(level)
    counts = options.counts(n_scored(loaded.graph, level, scores), level)

    def work(run: TaskRun) -> Evaluation:
        key = ["random", loaded.hash, level, selection, options.random] if options.random else None
        with run.resumable(key) as runner:  # which keeps the baseline until the rest is done
            baseline = _random_baseline(run, scores, level, options, runner.checkpoint)
            result = score_ranking(run, loaded, level, selection, counts)
        result.scores |= baseline
        return result

    return inputs.run(pairs, work, executor)


def check_ranking(circuit: Circuit, inputs: RunInputs, options: RankingOptions) -> Level:
    """Refuse a circuit whose scores cannot be cut for this model, and give their level."""
    circuit.check_fits(inputs.graph, inputs.model.name)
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
    check_selection(options.selection, level)
    return level


def score_ranking(
    run: TaskRun, circuit: Circuit, level: Level, selection: str, counts: Sequence[int] = ()
) -> Evaluation:
    """Evaluate a checked circuit on a loaded model, with its repeats, and at further `counts`."""
    repeats = circuit.repeats if circuit.is_repeated else None
    measure, scores = partial(_run_ranking, run, level, selection), circuit.scores_at(level)
    extra = [c for name in OBJECTIVES for c in circuit.cuts(name, level, selection, counts)]
    drawn = Subgraph(as_mask(run.graph, strongest_edges(circuit)))
    own = partial(measure, scores, [*extra, drawn] if level == "edge" else extra)
    if repeats and repeats.level == level:
        measured, *each = sampling.measure_repeats(run, own, measure, repeats, [selection, counts])
    else:
        measured, each = own(), []

    found, details = _score_cuts(run, _first(measured, _N_CUTS), circuit.found_with, circuit.hash)
    details["warnings"] += map(warn, reversed_signs(scores, level, found, run))
    if repeats and each:
        means, details["repeats"] = sampling.score_repeats(run.graph, repeats, each)
        found.scores.update(means)
    details.update(sketch(circuit, level))  # type: ignore[typeddict-item]  # NotRequired
    empty, *columns, full = measured["metric"].T
    if level == "edge":
        details["picture"] = picture_record(run, circuit, drawn, np.c_[empty, columns.pop(), full])
    if counts:
        points = scoring.score_each(np.c_[empty, *columns[_N_CUTS:], full], seed=run.options.seed)
        places = zip(product(OBJECTIVES, counts), measured["edges"][_N_CUTS:], points, strict=False)
        details["sizes"] = [
            {"ranking": name, "count": count, "edges": edges.item(), **point.record()}
            for (name, count), edges, point in places
        ]
    words = ["evaluate", circuit.path] if circuit.path else None
    source = run.provenance(words, level=level)
    return Evaluation(scores=found.scores, details=details, provenance=source)


def _run_ranking(
    run: TaskRun, level: Level, selection: str, scores: Tensor, extra: Sequence[Subgraph] = ()
) -> State:
    """Run the cuts of `cpr` and `cmd`, and any `extra` circuits before the full model."""
    one = Circuit.at_level(run.graph, level, scores)
    cuts = [kept for name in OBJECTIVES for kept in one.cuts(name, level, selection)]
    key = [one.hash, level, selection, [kept.hash for kept in extra]]
    measured = _run_cuts(run, [*cuts, *extra], key)
    return measured if extra else _first(measured, _N_CUTS)


def _random_baseline(
    run: TaskRun, like: Tensor, level: Level, options: EvaluateOptions, checkpoint: Checkpoint
) -> dict[str, Score]:
    """Average the areas of random rankings of the items that `like` scores, if any are wanted."""
    n, selection = options.random, options.selection
    if not n:
        return {}
    generator = torch.Generator().manual_seed(run.options.seed)
    draws = (2 * torch.rand(like.shape, generator=generator) - 1 + 0 * like for _ in range(n))
    calls = {
        f"Random ranking {number} of {n}": partial(_run_ranking, run, level, selection, scores)
        for number, scores in enumerate(draws, 1)
    }
    measured = sampling.in_turn(calls, checkpoint, run.progress)
    scores, _ = scoring.score_repeats(sampling.repeat_tables(measured))
    return {RANDOM + name.removeprefix(REPEATED): score for name, score in scores.items()}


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
        circuit.check_fits(inputs.graph, inputs.model.name)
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
    found_with = frozenset[str]().union(*(circuit.found_with for circuit in loaded))
    words = ["evaluate", first.path, "--members"] if is_alone and first.path else None
    level = level or loaded[-1].level

    def work(run: TaskRun) -> Evaluation:
        cuts = curve if is_alone else curve * 2
        measured = _first(_run_cuts(run, cuts, flags_hash), len(cuts))
        found, details = _score_cuts(run, measured, found_with, flags_hash)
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


def _run_cuts(run: TaskRun, cuts: Sequence[Subgraph], key: object) -> State:
    """Run `cuts` between the empty circuit and the full model, as `TaskRun.circuits` does."""
    if run.announce:
        announce_accuracy(run)
    return run.circuits(cuts, ["evaluate", key])


def _first(measured: State, n_cuts: int) -> State:
    """Keep the empty circuit and the first cuts, of which the last is the full model."""
    metric, edges = measured["metric"][:, : 1 + n_cuts], measured["edges"][:n_cuts]
    return {"metric": metric, "edges": edges, "right": measured["right"]}


def _score_cuts(
    run: TaskRun, measured: State, found_with: Set[str], circuit_hash: str
) -> tuple[Faithfulness, EvaluationDetails]:
    """Score the cuts of `cpr` and `cmd`, or one circuit, each ending with the full model."""
    values, edges, seed = measured["metric"], measured["edges"], run.options.seed
    is_alone = len(edges) < len(SIZES)
    if is_alone:
        found = scoring.score_circuit(values, seed=seed)
    else:
        signed, absolute = np.split(values[:, 1:], 2, axis=1)
        found = scoring.score_curves(values[:, 0], signed, absolute, seed=seed)
    details: EvaluationDetails = {
        **review(run, found, measured, found_with),  # type: ignore[typeddict-item]  # NotRequired
        "circuit_hash": circuit_hash,
        "strongest_edges": [],
    }
    if is_alone:
        details["per_example"]["circuit"] = values[:, 1].tolist()
        return found, {"edges": edges[0].item(), **details}
    details["per_example"]["cpr"] = signed.T.tolist()
    details["per_example"]["cmd"] = absolute.T.tolist()
    for name, counts in zip(OBJECTIVES, np.split(edges, 2), strict=True):
        found.curves[name]["edges"] = counts.tolist()
    return found, {"curves": found.curves, **details}
