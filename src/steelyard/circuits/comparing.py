"""Operations on a named set of circuits: `compare` tells them apart, `ensemble` averages them."""

import math
import os
import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from scipy.stats import rankdata
from torch import Tensor
from typing_extensions import TypedDict

from steelyard.circuits.cells import OBJECTIVE_FOLDERS, OBJECTIVES
from steelyard.circuits.circuit import Circuit, Graph, Subgraph
from steelyard.circuits.files import check_destination, load_circuit, saved_as
from steelyard.circuits.inspecting import node_totals, sketch
from steelyard.circuits.options import (
    CompareOptions,
    EnsembleOptions,
    EvaluateOptions,
    Level,
    Selection,
)
from steelyard.circuits.results import (
    CircuitComparison,
    CircuitDifference,
    EnsembleDiscovery,
    EnsembleMember,
    FaithfulnessCurve,
    PairMetrics,
)
from steelyard.circuits.scoring import AREAS, SIZES, estimates
from steelyard.core.errors import SteelyardError, explain, quote, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path
from steelyard.core.intervals import Floats, difference
from steelyard.core.options import accepts, command_line
from steelyard.core.progress import note
from steelyard.core.result import Provenance, Result
from steelyard.tasks.tokens import UsedPairs

if TYPE_CHECKING:
    from steelyard.circuits.data import ModelSource, PairSource, TaskRun


Input = Circuit | Result | StrPath


@accepts(CompareOptions)
def compare(
    circuits: Sequence[Input] | Mapping[str, Input],
    model: "ModelSource | None" = None,
    pairs: "PairSource" = None,
    *,
    options: CompareOptions,
    executor: Executor | None = None,
    progress: bool = True,
    announce: bool = False,
) -> CircuitComparison:
    """Compare two or more circuits on the same pairs.

    Args:
        circuits: Circuits, Results of `evaluate`, or the files of either. A mapping names them.
        model: as for `evaluate`. It and the pairs are needed, and are loaded, only if some
            circuits have not been evaluated. The same goes for every option but `seed` and `names`.
    """
    given = name_inputs(circuits, options.names or ())
    items = {name: read_input(item) for name, item in given.items()}
    saved = {name: item for name, item in items.items() if isinstance(item, Result)}
    fresh = {name: item for name, item in items.items() if isinstance(item, Circuit)}
    for name, circuit in fresh.items():
        circuit.check_uncut(name)
    _aligned(saved)
    paths = [path for item in given.values() if (path := _path_of(item))]
    named = [word for name in given for word in ("--name", name)]
    words = ["compare", *paths, *named] if len(paths) == len(given) else None
    if not fresh:
        runs, source = saved, _shared_provenance(saved, words, options.seed)
    elif model is None or options.model_fields_set.isdisjoint(("model", "task", "data")):
        raise SteelyardError(
            f"{next(iter(fresh))} has not been evaluated, so compare needs a model and pairs."
        )
    else:
        from steelyard.circuits import data, running  # which take seconds to load transformers

        inputs = data.RunInputs(options.part(EvaluateOptions), progress, announce)
        levels = {name: running.check_ranking(c, inputs, options) for name, c in fresh.items()}
        sources = {name: run.provenance for name, run in saved.items()}
        work = partial(_evaluate_each, fresh, levels, options.selection, sources, words)
        evaluated, source = inputs.run(pairs, work, executor)
        runs = {name: (saved | evaluated)[name] for name in given}

    ranked = {name: dict.fromkeys(OBJECTIVES, circuit) for name, circuit in fresh.items()}
    for name, run in saved.items():
        if origins := _circuits_of(run, _path_of(given[name])):
            ranked[name] = origins
    return _comparison(runs, ranked, saved, source)


def _evaluate_each(
    circuits: Mapping[str, Circuit],
    levels: Mapping[str, Level],
    selection: str,
    saved: Mapping[str, Provenance],
    words: list[str] | None,
    run: "TaskRun",
) -> tuple[dict[str, Result], Provenance]:
    """Evaluate the circuits, after checking that they can be compared with the saved runs."""
    from steelyard.circuits.running import score_ranking

    source, done = run.provenance(words), dict[str, Result]()
    _check_comparable({**saved, next(iter(circuits)): source})
    key = ["compare", [(c.path, c.hash) for c in circuits.values()], source.model_dump()]
    # An evaluation resumes the circuit that it was stopped in, and this keeps those before it.
    with run.resumable(key) as runner:
        for number, (name, circuit) in enumerate(circuits.items(), 1):
            kept, keep = runner.checkpoint.stage()
            if kept:
                done[name] = Result.model_validate_json(kept["result"].tobytes())
                continue
            if run.progress:
                note(f"Evaluating {name} ({number} of {len(circuits)})")
            done[name] = score_ranking(run, circuit, levels[name], selection)
            keep({"result": np.frombuffer(done[name].to_json().encode(), np.uint8)})
    return done, source


def _comparison(
    runs: Mapping[str, Result],
    ranked: Mapping[str, Mapping[str, Circuit]],
    saved: Mapping[str, Result],
    source: Provenance,
) -> CircuitComparison:
    """Take the difference of every two runs. `ranked` holds the circuits that could be found."""
    by_pair = {name: estimates(t, np.arange(len(t))) for name, t in _aligned(runs).items()}
    cuts = {name: _cuts(circuits, runs[name]) for name, circuits in ranked.items()}
    scores = {f"{name}/{key}": run.scores[key] for name, run in runs.items() for key in AREAS}
    differences: list[CircuitDifference] = []
    for first, second in combinations(runs, 2):
        found = map(difference, by_pair[first], by_pair[second])  # the areas, then both curves
        scores |= {f"{second} - {first}/{key}": next(found) for key in AREAS}
        points = {r: [next(found).record() for _ in SIZES] for r in OBJECTIVES}
        overlap = None
        if first in cuts and second in cuts:
            n_edges = ranked[first]["cpr"].graph.n_edges
            overlap = {r: _overlap(cuts[first][r], cuts[second][r], n_edges) for r in OBJECTIVES}
        differences.append(
            {"first": first, "second": second, "faithfulness": points, "overlap": overlap}
        )
    return CircuitComparison(
        scores=scores,
        details={
            "runs": {name: run.model_dump() for name, run in runs.items()},
            "differences": differences,
            "warnings": [
                *_run_warnings(runs, saved),
                *map(warn, _comparison_warnings(runs, ranked)),
            ],
        },
        provenance=source,
    )


def _run_warnings(runs: Mapping[str, Result], saved: Mapping[str, Result]) -> Iterator[str]:
    """Repeat the runs' warnings once each, naming the runs unless all of them gave it."""
    holders: dict[str, list[str]] = {}
    for name, run in runs.items():
        for text in dict.fromkeys(run.details.get("warnings", ())):
            holders.setdefault(text, []).append(name)
    for text, names in holders.items():
        named = text if len(names) == len(runs) else f"{', '.join(names)}: {text}"
        yield warn(named) if saved.keys() >= set(names) else named  # `evaluate` gave the others


def _comparison_warnings(runs: Mapping[str, Result], known: Container[str]) -> Iterator[str]:
    if lost := [name for name in runs if name not in known]:
        yield (
            f"There is no overlap for {', '.join(lost)}: it needs the file of scores that was "
            "evaluated, unchanged, at its old path or beside the Result."
        )
    if len({run.provenance.dtype for run in runs.values()}) > 1:
        yield "The runs differ in dtype, so a part of each difference is rounding."
    if len({run.provenance.settings["level"] for run in runs.values()}) > 1:
        yield "The circuits differ in level. Each one's sizes are shares of its own kind of item."


def _shared_provenance(
    runs: Mapping[str, Result], words: list[str] | None, seed: int
) -> Provenance:
    first, *others = (run.provenance for run in runs.values())
    settings = {
        key: value
        for key, value in first.settings.items()
        if all(other.settings.get(key) == value for other in others)
    }
    command = words and command_line(["circuits", *words], {"seed": seed})
    return first.model_copy(update={"settings": settings, "seed": seed, "command": command})


def name_inputs(
    inputs: Sequence[Input] | Mapping[str, Input], names: Sequence[str] = ()
) -> dict[str, Input]:
    """Name circuits by the mapping's keys, by `names`, or else after their files."""
    if isinstance(inputs, str) or not isinstance(inputs, Sequence | Mapping):
        raise SteelyardError(f"Expected a list of circuits first, not {type(inputs).__name__}.")
    if len(inputs) < 2:
        raise SteelyardError("Give at least two circuits.")
    if isinstance(inputs, Mapping):
        names, inputs = list(map(str, inputs)), list(inputs.values())
    if wrong := [i for i in inputs if not isinstance(i, Circuit | Result | str | os.PathLike)]:
        raise SteelyardError(f"Expected a circuit or its file, not {quote(wrong[0])}.")
    if names and not len(names) == len(set(filter(str.strip, names))) == len(inputs):
        raise SteelyardError(
            f"{len(inputs)} circuits need {len(inputs)} different names, not {quote(list(names))}."
        )
    return dict(zip(names or _short_names(inputs), inputs, strict=True))


def read_input(item: Input) -> Circuit | Result:
    """Load a file as whichever it holds, a circuit or a saved Result."""
    if isinstance(item, Circuit | Result):
        return item
    return Result.load(item) if _holds_result(as_path(item)) else load_circuit(item)


def _path_of(item: Input) -> str | None:
    if isinstance(item, Result):
        return None
    return item.path if isinstance(item, Circuit) else os.fspath(item)


def _holds_result(path: Path) -> bool:
    """Look only at the start, since a circuit's file may be large. Its reader explains errors."""
    with suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                start = file.read(4096).replace(b"\0", b"")  # UTF-16 pads ASCII with zeros
            return b'"benchmark"' in start and b'"cfg"' not in start
    return False


def _short_names(inputs: Sequence[Input]) -> list[str]:
    paths = [Path(_path_of(item) or _label(item, n)) for n, item in enumerate(inputs, 1)]
    # MIB calls every file importances.json, and tells them apart by their folders.
    shared = set.intersection(*(set(path.parts) for path in paths))
    for names in (
        [path.stem for path in paths],
        ["/".join(part for part in path.parts if part not in shared) for path in paths],
    ):
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"{path.stem} ({n})" for n, path in enumerate(paths, 1)]


def _label(item: Input, number: int) -> str:
    record = item.discovery if isinstance(item, Circuit) else None
    return str((record and record.provenance.settings.get("method")) or f"circuit {number}")


class _ComparedDetails(TypedDict):
    curves: dict[str, FaithfulnessCurve]
    per_example: PairMetrics
    pairs: UsedPairs


class _ComparedSettings(BaseModel):
    level: Level
    ablation: str
    metric: str
    selection: Selection = "top-n"


class _ComparedRun(BaseModel):
    """What a Result, which may come from any file, must hold in order to be compared."""

    details: _ComparedDetails
    settings: _ComparedSettings


def _aligned(runs: Mapping[str, Result]) -> dict[str, Floats]:
    """Check the runs, and give each one's metric [pairs, 2 + 2 x sizes] in a common order."""
    values = {name: _per_example(name, run) for name, run in runs.items()}
    if len(runs) > 1:
        _check_comparable({name: run.provenance for name, run in runs.items()})
        dtypes = {run.provenance.dtype for run in runs.values()}
        _check_ends(values, is_precise=dtypes <= {"float32", "float64"})
    return values


def _check_comparable(sources: Mapping[str, Provenance]) -> None:
    """Refuse runs that differ in anything but their circuits."""
    (first_name, first), *others = sources.items()
    for name, other in others:
        pairs = zip(_conditions(first).items(), _conditions(other).values(), strict=True)
        reasons = [
            f"the {what} ({quote(a_shown, 120)} and {quote(b_shown, 120)})"
            for (what, (a, a_shown)), (b, b_shown) in pairs
            if a != b
        ]
        if reasons:
            raise SteelyardError(
                f"Cannot compare {first_name} with {name}: they differ in {' and '.join(reasons)}. "
                "Pass the circuit files, and they are evaluated alike."
            )


def _per_example(name: str, run: Result) -> Floats:
    refusal = f"{name} is not a whole Result of `steelyard circuits evaluate`"
    try:
        record = {"details": run.details, "settings": run.provenance.settings}
        details = _ComparedRun.model_validate(record).details
    except ValidationError as error:
        raise SteelyardError(f"{refusal} ({explain(error)}).") from error
    values, n = details["per_example"], details["pairs"]["kept"]
    if missing := [r for r in OBJECTIVES if r not in values or r not in details["curves"]]:
        raise SteelyardError(f"{refusal}: it has no curve for {missing[0].upper()}.")
    columns = [values["empty"], values["full"], *values["cpr"], *values["cmd"]]
    order = details["pairs"].get("hash_order", [])
    if not n or {len(column) for column in columns} != {n} or sorted(order) != list(range(n)):
        raise SteelyardError(f"{refusal}: it does not list one value for each of {n:,} pairs.")
    if missing := [score for score in AREAS if score not in run.scores]:
        raise SteelyardError(f"{refusal}: it has no score {missing[0]}.")
    if np.mean(values["full"]) == np.mean(values["empty"]):
        raise SteelyardError(f"{refusal}: its full model and its empty circuit are the same.")
    return np.array(columns).T[order]


def _conditions(source: Provenance) -> dict[str, tuple[Any, Any]]:
    """Give each condition of a run as the value that must match and the text to show."""
    model, commit, settings = source.model or "", source.model_commit, source.settings
    data = (source.task, source.data, source.split, f"hash {str(source.data_hash)[:8]}")
    vectors = settings.get("ablation_hash")
    ablation = settings["ablation"] + (f", hash {str(vectors)[:8]}" if vectors else "")
    return {
        # A commit names a hub model however it was spelled.
        "model": (commit or os.path.realpath(model), f"{model}@{commit[:7]}" if commit else model),
        "data": (source.data_hash, ", ".join(filter(None, data))),
        "protocol": (source.protocol, source.protocol),
        "metric": (settings["metric"], settings["metric"]),
        "ablation": (ablation, ablation),
    }


def _check_ends(values: Mapping[str, Floats], is_precise: bool) -> None:
    """Require the same full model and empty circuit, which do not depend on the circuit."""
    (first_name, first), *others = ((name, table[:, :2]) for name, table in values.items())
    tolerance = (0.01 if is_precise else 0.25) * np.linalg.norm(first)
    for name, other in others:
        if other.shape != first.shape or np.linalg.norm(other - first) > tolerance:
            raise SteelyardError(
                f"Cannot compare {first_name} with {name}: pair by pair, their full models or "
                "empty circuits give different values. The weights may have changed. Evaluate "
                "both again."
            )


def _circuits_of(run: Result, saved_at: str | None) -> dict[str, Circuit] | None:
    """Find the circuit file behind each ranking of a saved Result, if both are unchanged."""
    recorded = run.details.get("circuit_hash")
    hashes = recorded if isinstance(recorded, dict) else dict.fromkeys(OBJECTIVES, recorded)
    found: dict[str, Circuit] = {}
    for path in dict.fromkeys(_likely_circuit_files(run, saved_at)):
        with suppress(SteelyardError, OSError):
            if path.is_file():
                circuit = load_circuit(path)
                found |= {name: circuit for name in OBJECTIVES if hashes.get(name) == circuit.hash}
        if len(found) == len(OBJECTIVES):
            return found
    return None


def _likely_circuit_files(run: Result, saved_at: str | None) -> Iterator[Path]:
    result = as_path(saved_at).absolute() if saved_at else None
    with suppress(ValueError, IndexError):
        named = as_path(shlex.split(run.provenance.command or "")[3])  # steelyard circuits evaluate
        beside = result.parent if result else Path()
        for place in (named, beside / named, beside / named.name):
            yield place
            yield from place.glob("importances.*")  # one cell's folder
    if result and result.parent.parent.name == "results":  # a run's results/<method>/<cell>.json
        method = result.parents[2] / result.parent.name
        for parent in ("", *OBJECTIVE_FOLDERS.values()):
            yield method / parent / result.stem / "importances.pt"


def _cuts(circuits: Mapping[str, Circuit], run: Result) -> dict[str, list[Subgraph]]:
    """Repeat the cuts that a run took from each ranking's circuit."""
    used = _ComparedSettings(**run.provenance.settings)
    return {name: c.cuts(name, used.level, used.selection) for name, c in circuits.items()}


def _overlap(first: Sequence[Subgraph], second: Sequence[Subgraph], n_edges: int) -> dict[str, Any]:
    """Measure the overlap at each size. A share is None where a circuit has no edge."""
    lists: dict[str, list[float | None]] = {"edges": [], "share": [], "chance": [], "jaccard": []}
    for one, other in zip(first, second, strict=True):
        masks = [kept.neurons for kept in (one, other) if kept.neurons is not None]
        both = Subgraph(one.edges & other.edges, masks[0] & masks[-1] if masks else None)
        shared = both.weighted_edges
        smaller, larger = sorted((one.weighted_edges, other.weighted_edges))
        lists["edges"].append(shared)
        lists["share"].append(shared / smaller if smaller else None)
        # Any edge of the smaller is in an unrelated circuit as often as edges in general are.
        lists["chance"].append(larger / n_edges if smaller else None)
        lists["jaccard"].append(shared / (smaller + larger - shared) if smaller else None)
    return lists


@accepts(EnsembleOptions)
def ensemble(
    circuits: Sequence[Circuit | StrPath] | Mapping[str, Circuit | StrPath],
    *,
    out: StrPath | None = None,
    options: EnsembleOptions,
) -> Circuit:
    """Average the scores of two or more circuits of one graph, and save them to `out` if given.

    The circuits must share a level, unless `level="node"` sums each one's edges or neurons. The
    scale `rank` averages the ranks of the magnitudes, and takes the signs that `magnitude` gives.
    """
    named = name_inputs(circuits)
    shares = _shares(options.weights, len(named))
    check_destination(out)
    members = {name: _member(name, read_input(item)) for name, item in named.items()}
    graph, level = _common_graph(members), _common_level(members, options.level)

    exists = graph.real if level == "edge" else torch.ones(graph.shape_at(level), dtype=torch.bool)
    raw = torch.stack([_member_scores(name, c, level)[exists] for name, c in members.items()])
    mean = _mean(raw, shares, options.scale).float()
    circuit = Circuit.at_level(graph, level, torch.zeros(exists.shape).masked_scatter(exists, mean))
    if not circuit.has_ranking(level):
        raise SteelyardError("These circuits' scores cancel, so their mean ranks nothing.")

    listed: list[EnsembleMember] = [
        {"name": name, "hash": member.hash, "weight": share, "mean_magnitude": magnitude}
        for (name, member), share, magnitude in zip(
            members.items(), shares.tolist(), raw.abs().nanmean(1).tolist(), strict=True
        )
    ]
    notes = list(map(warn, _ensemble_warnings(list(members), raw.nan_to_num(), options.scale)))
    paths = [member.path for member in members.values() if member.path]
    is_repeatable = len(paths) == len(members)
    words = ["circuits", "ensemble", *paths, "--out", out] if out and is_repeatable else None
    record = EnsembleDiscovery(
        scores={},
        details={
            "graph": str(graph),
            "members": listed,
            **sketch(circuit, level),
            "warnings": notes,
        },
        provenance=Provenance.of(words, options, level=level, settings={"method": "ensemble"}),
    )
    found_with = frozenset[str]().union(*(member.found_with for member in members.values()))
    return saved_as(replace(circuit, discovery=record, found_with=found_with), out)


def _mean(raw: Tensor, shares: Tensor, scale: str) -> Tensor:
    """Average `raw` [members, items] over the members. An item that no member scores stays NaN."""

    def over_members(scores: Tensor) -> Tensor:
        return shares @ scores.nan_to_num() / (shares @ (~raw.isnan()).double())

    if scale == "none":
        return over_members(raw)
    mean = over_members(raw / raw.abs().nanmean(1, keepdim=True))
    if scale == "magnitude":
        return mean
    # Signed ranks would cancel on a strong edge whose sign is in dispute, and lose it.
    ranks = torch.from_numpy(rankdata(raw.abs(), axis=1, nan_policy="omit")) * (raw != 0)
    return mean.sign() * over_members(ranks / (~raw.isnan()).sum(1, keepdim=True))


def _shares(weights: Sequence[float] | None, n: int) -> Tensor:
    weights = [1.0] * n if weights is None else list(weights)
    if len(weights) != n or not all(0 < weight < math.inf for weight in weights):
        raise SteelyardError(f"{n} circuits need {n} positive weights, not {quote(weights)}.")
    shares = torch.tensor(weights, dtype=torch.float64) / max(weights)
    return shares / shares.sum()


def _member(name: str, item: Circuit | Result) -> Circuit:
    if isinstance(item, Result):
        raise SteelyardError(f"{name} is a saved Result. An ensemble is made of circuit files.")
    item.check_uncut(name)
    return item


def _common_graph(members: Mapping[str, Circuit]) -> Graph:
    widest = max(members, key=lambda name: members[name].graph.d_model)  # a file may not give one
    graph = members[widest].graph
    for name, member in members.items():
        if not member.graph.fits(graph):
            raise SteelyardError(
                f"{widest} is for a model of {graph}, and {name} for one of {member.graph}."
            )
    return graph


def _common_level(members: Mapping[str, Circuit], wanted: Level | None) -> Level:
    first_name, first = next(iter(members.items()))
    level = wanted or first.level
    for name, member in members.items():
        if wanted is None and member.level != level and member.has_ranking(member.level):
            raise SteelyardError(
                f"{first_name} scores {level}s and {name} scores {member.level}s. An ensemble is "
                "of one level; --level node sums edges and neurons to nodes."
            )
    return level


def _member_scores(name: str, member: Circuit, level: Level) -> Tensor:
    scores = member.scores_at(level).double()
    if not member.has_ranking(level):
        if level != "node" or not member.has_ranking(member.level):
            raise SteelyardError(f"{name} ranks no {level}s, so it has no scores to average.")
        scores = node_totals(member.scores_at(member.level))
    if scores.isinf().any() or not scores.nan_to_num().any():
        raise SteelyardError(f"The {level} scores of {name} are infinite or all 0.")
    return scores


def _ensemble_warnings(names: Sequence[str], raw: Tensor, scale: str) -> Iterator[str]:
    unsigned = [name for name, scores in zip(names, raw, strict=True) if scores.min() >= 0]
    if 0 < len(unsigned) < len(names) and scale != "rank":
        yield (
            f"There is no negative score in {', '.join(unsigned)}, as there is in the others. "
            "Magnitudes and signed scores cancel on what hurts the task, which can spoil CMD; "
            "--scale rank keeps them from it."
        )
    for (one, a), (other, b) in combinations(zip(names, raw, strict=True), 2):
        cosine = float(a @ b / (a.norm() * b.norm()))
        if cosine < -0.5:
            yield (
                f"The scores of {one} and {other} mostly cancel (cosine {cosine:.2f}). One may "
                "have its signs reversed: what helps should have a positive score."
            )
