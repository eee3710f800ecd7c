"""One circuit from several: the mean of their scores on a common scale."""

import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import torch
from scipy.stats import rankdata
from torch import Tensor

from steelyard.circuits.circuit import Circuit
from steelyard.circuits.files import check_destination, save_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.inputs import name_inputs, read_input
from steelyard.circuits.levels import Level, choose_level
from steelyard.circuits.pictures.contents import node_totals, strongest
from steelyard.core.errors import SteelyardError, choose, quote, warn
from steelyard.core.files import StrPath
from steelyard.core.result import Provenance, Result

SCALES = ("magnitude", "rank", "none")


def ensemble(
    circuits: Sequence[Circuit | StrPath] | Mapping[str, Circuit | StrPath],
    *,
    scale: str = "magnitude",
    weights: Sequence[float] | None = None,
    level: str | None = None,
    out: StrPath | None = None,
) -> Circuit:
    """Average the scores of two or more circuits of one graph.

    Args:
        scale: `magnitude` divides each circuit's scores by their mean magnitude, and `none`
            takes the plain mean. `rank` averages the ranks of the magnitudes, and takes the signs
            that `magnitude` gives.
        weights: one for each circuit; by default all count the same.
        level: by default the circuits' own, which must then agree. At `node`, a circuit of
            edges or neurons gives each node the sum of its own.
        out: a `.json` or `.pt` file to save the circuit to.
    """
    scale = choose("scale", scale, SCALES, {"plain": "none", "ranks": "rank"})
    named = name_inputs(circuits)
    shares = _shares(weights, len(named))
    if out is not None:
        check_destination(out)
    members = {name: _circuit(name, read_input(item)) for name, item in named.items()}
    graph = _common_graph(members)
    level = _common_level(members, level)

    exists = graph.real if level == "edge" else torch.ones(graph.shape_at(level), dtype=torch.bool)
    raw = torch.stack([_scores(name, c, level)[exists] for name, c in members.items()])
    mean = _mean(raw, shares, scale).float()
    circuit = Circuit.at_level(graph, level, torch.zeros(exists.shape).masked_scatter(exists, mean))
    found_with = frozenset[str]().union(*(member.found_with for member in members.values()))
    circuit = replace(circuit, found_with=found_with)
    if not circuit.has_ranking(level):
        raise SteelyardError("These circuits' scores cancel, so their mean ranks nothing.")

    listed = [
        {"name": name, "hash": member.hash, "weight": share, "mean_magnitude": magnitude}
        for (name, member), share, magnitude in zip(
            members.items(), shares.tolist(), raw.abs().nanmean(1).tolist(), strict=True
        )
    ]
    notes = list(map(warn, _doubts(list(members), raw.nan_to_num(), scale)))
    paths = [member.path for member in members.values() if member.path]
    command = None
    if out is not None and len(paths) == len(members):
        flags = ["--scale", scale, "--level", level, "--out", os.fspath(out)]
        flags += [word for weight in weights or () for word in ("--weight", str(weight))]
        command = shlex.join(["steelyard", "circuits", "ensemble", *paths, *flags])
    record = Result(
        benchmark="circuits",
        scores={},
        details={
            "graph": str(graph),
            "members": listed,
            **strongest(circuit, level),
            "warnings": notes,
        },
        provenance=Provenance(
            settings={"method": "ensemble", "level": level, "scale": scale}, command=command
        ),
    )
    if out is None:
        return replace(circuit, discovery=record)
    save_circuit(circuit, out)
    return replace(circuit, discovery=record, saved=(os.fspath(out), circuit.hash))


def _mean(raw: Tensor, shares: Tensor, scale: str) -> Tensor:
    """[items], from `raw` [members, items]. An item that no member scores stays NaN."""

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


def _circuit(name: str, item: Circuit | Result) -> Circuit:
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


def _common_level(members: Mapping[str, Circuit], wanted: str | None) -> Level:
    first_name, first = next(iter(members.items()))
    level = first.level if wanted is None else choose_level(wanted)
    for name, member in members.items():
        if wanted is None and member.level != level and member.has_ranking(member.level):
            raise SteelyardError(
                f"{first_name} scores {level}s and {name} scores {member.level}s. An ensemble is "
                "of one level; --level node sums edges and neurons to nodes."
            )
    return level


def _scores(name: str, member: Circuit, level: Level) -> Tensor:
    scores = member.scores_at(level).double()
    if not member.has_ranking(level):
        if level != "node" or not member.has_ranking(member.level):
            raise SteelyardError(f"{name} ranks no {level}s, so it has no scores to average.")
        scores = node_totals(member.scores_at(member.level))
    if scores.isinf().any() or not scores.nan_to_num().any():
        raise SteelyardError(f"The {level} scores of {name} are infinite or all 0.")
    return scores


def _doubts(names: Sequence[str], raw: Tensor, scale: str) -> Iterator[str]:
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
