"""Tells circuits, methods or models apart, by paired differences and by their shared edges."""

import shlex
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from steelyard.circuits.cells import OBJECTIVE_FOLDERS, OBJECTIVES
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.files import load_circuit
from steelyard.circuits.graph import Subgraph
from steelyard.circuits.matching import ComparedSettings, aligned, label_models
from steelyard.circuits.naming import Input, name_inputs, name_models, path_of, read_input
from steelyard.circuits.options import (
    CompareOptions,
)
from steelyard.circuits.records import CircuitDifference
from steelyard.circuits.results import CircuitComparison, over_repeats
from steelyard.circuits.scoring import AREAS, SIZES, repeat_estimates
from steelyard.core import gate
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import as_path
from steelyard.core.intervals import Estimate, Floats, difference, repeated_difference
from steelyard.core.options import GateOptions, accepts, command_line
from steelyard.core.result import Provenance, Result, Score
from steelyard.models.options import MODEL
from steelyard.tasks.mib import shared_provenance

if TYPE_CHECKING:
    from steelyard.circuits.data import ModelSource, PairSource


@accepts(CompareOptions)
@gate.gated("circuits")
def compare(
    circuits: Sequence[Input] | Mapping[str, Input] | Input,
    model: "ModelSource | Sequence[ModelSource] | Mapping[str, ModelSource] | None" = None,
    pairs: "PairSource" = None,
    *,
    options: CompareOptions,
    executor: Executor | None = None,
    progress: bool = True,
    announce: bool = False,
) -> CircuitComparison:
    """Compare two or more circuits, or models of one shape, on the same pairs.

    A circuit that was found with `repeats` counts as the mean over its repeats' own scores, and
    the intervals then cover the choice of the samples as well as that of the pairs.

    Args:
        circuits: Circuits, Results of `evaluate`, or the files of either. A mapping names them.
        model: as for `evaluate`; or a list or a mapping of several, with one circuit for all or one
            for each. It and the pairs are needed, and are loaded, only if some circuits have not
            been evaluated. The same goes for every option but `seed`, `names` and the gate's.
    """
    models = name_models(MODEL if model is None else model, options.revision)
    labels = [one.label for one in models]
    given = name_inputs(circuits, options.names or (), labels)
    gating = options.part(GateOptions)
    gating.check_is_pair(len(given))
    options = options.replace(**dict(GateOptions()))  # so that a gate resumes the same work
    items = {name: read_input(item) for name, item in given.items()}
    saved = {name: item for name, item in items.items() if isinstance(item, Result)}
    fresh = {name: item for name, item in items.items() if isinstance(item, Circuit)}
    for name, circuit in fresh.items():
        circuit.check_uncut(name)
    aligned(saved, label_models(saved, {}))
    paths = [path for item in given.values() if (path := path_of(item))]
    named = [word for name in given for word in ("--name", name)]
    words = ["compare", *paths, *named] if len(paths) == len(given) else None
    declared = dict(zip(fresh, labels, strict=False)) if len(models) > 1 else {}
    if len(models) > 1 and len(fresh) != len(models):
        raise SteelyardError(
            f"{len(models)} models need one circuit file for all of them, or one for each, and "
            f"there are {len(fresh)}. A saved Result has its model already."
        )
    if not fresh:
        command = words and command_line(["circuits", *words], {"seed": options.seed})
        runs, source = saved, shared_provenance(saved.values(), command or None)
        source.seed = options.seed
    elif model is None and options.model_fields_set.isdisjoint(("task", "data")):
        raise SteelyardError(
            f"{next(iter(fresh))} has not been evaluated, so compare needs a model and pairs."
        )
    else:
        from steelyard.circuits.lineup import Lineup  # which takes seconds to load transformers

        lineup = Lineup(fresh, saved, words, executor, progress, announce)
        if declared:
            evaluated, source = lineup.on_each(models, pairs, options)
        else:
            evaluated, source = lineup.on_one(models[0], pairs, options)
        runs = {name: (saved | evaluated)[name] for name in given}

    ranked = {name: dict.fromkeys(OBJECTIVES, circuit) for name, circuit in fresh.items()}
    for name, run in saved.items():
        if origins := _circuits_of(run, path_of(given[name])):
            ranked[name] = origins
    if source.command:
        source.command += command_line([], gating.flags()).removeprefix("steelyard")
    return _comparison(runs, label_models(runs, declared), ranked, saved, source, gating)


def _comparison(
    runs: Mapping[str, Result],
    models: Mapping[str, str],
    ranked: Mapping[str, Mapping[str, Circuit]],
    saved: Mapping[str, Result],
    source: Provenance,
    gating: GateOptions,
) -> CircuitComparison:
    """Take the difference of every two runs. `ranked` holds the circuits that could be found."""
    tables = aligned(runs, models)
    by_score = {name: repeat_estimates(each) for name, each in tables.items()}
    samples = {name: run.details.get("repeats", {}).get("samples") for name, run in runs.items()}
    cuts = {name: _cuts(circuits, runs[name]) for name, circuits in ranked.items()}
    scores = {f"{n}/{key}": over_repeats(r).scores[key] for n, r in runs.items() for key in AREAS}
    differences: list[CircuitDifference] = []
    for first, second in combinations(runs, 2):
        subtract = partial(repeated_difference, paired=samples[first] == samples[second])
        found = map(subtract, by_score[first], by_score[second])  # the areas, then both curves
        scores |= {f"{second} - {first}/{key}": next(found) for key in AREAS}
        points = {r: [next(found).record() for _ in SIZES] for r in OBJECTIVES}
        overlap = None
        if first in cuts and second in cuts:
            n_edges = ranked[first]["cpr"].graph.n_edges
            overlap = {r: _overlap(cuts[first][r], cuts[second][r], n_edges) for r in OBJECTIVES}
        differences.append(
            {"first": first, "second": second, "faithfulness": points, "overlap": overlap}
        )
    result = CircuitComparison(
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
    if len(set(models.values())) > 1:
        result.details["models"] = dict(models)
        result.scores |= _model_scores(runs, {name: t[0][:, 1] for name, t in tables.items()})
    if gating.fail_if_worse:
        result.details["gate"] = _judged(runs, by_score, ranked, gating)
    return result


def _judged(
    runs: Mapping[str, Result],
    by_score: Mapping[str, Sequence[Sequence[Estimate]]],
    ranked: Mapping[str, Mapping[str, Circuit]],
    options: GateOptions,
) -> gate.Gate:
    """Test the second run's CPR and CMD against the first's."""
    first, second = (run.details.get("repeats", {}).get("samples") for run in runs.values())
    before, after = (dict(zip(AREAS, estimates, strict=False)) for estimates in by_score.values())
    contests = [
        gate.Contest(
            name.upper(),
            before[name],
            after[name],
            higher_wins=name == "cpr",
            paired=first == second,
        )
        for name in OBJECTIVES
    ]
    conditions = (
        {
            "dtype": run.provenance.dtype,
            "level": run.provenance.settings["level"],
            "how many of the pairs they were found with": run.details.get("seen_pairs") or 0,
        }
        for run in runs.values()
    )
    unlike = [f"{reason}." for reason in gate.unlike_conditions(*conditions).values()]
    note = ""
    if not (first and second):
        note = "Without --repeats this is about these circuits, and not their methods."
        # One method's circuits from two samples would fail far more often than is promised.
        if len({circuits["cpr"].found_with for circuits in ranked.values()} - {frozenset()}) > 1:
            unlike.append(
                "The circuits were found with different pairs, so a drop could be the luck of the "
                "sample. Find both with the same pairs, or both with --repeats."
            )
    return gate.judge(contests, options, unlike=unlike, note=note)


def _model_scores(runs: Mapping[str, Result], full: Mapping[str, Floats]) -> dict[str, Score]:
    """Give each whole model's own metric and accuracy, and the differences of the metric."""
    scores = {}
    for name, run in runs.items():
        scores[f"{name}/metric"] = Score(**run.details["metric"]["full"])
        scores[f"{name}/accuracy"] = Score(**run.details["task"]["accuracy"])
    means = {n: Estimate.of_mean(v, np.arange(len(v)), is_rate=False) for n, v in full.items()}
    for first, second in combinations(runs, 2):
        scores[f"{second} - {first}/metric"] = difference(means[first], means[second])
    return scores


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
    used = ComparedSettings(**run.provenance.settings)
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
