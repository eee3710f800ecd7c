"""Averages the scores of several circuits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import scipy  # which loads `stats` on first use
import torch
from torch import Tensor

from steelyard.circuits.circuit import Circuit, node_totals
from steelyard.circuits.files import check_destination, saved_as
from steelyard.circuits.graph import Graph
from steelyard.circuits.inspecting import sketch
from steelyard.circuits.naming import name_inputs, read_input
from steelyard.circuits.options import (
    EnsembleOptions,
    Level,
)
from steelyard.circuits.results import EnsembleDiscovery, EnsembleMember
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import StrPath
from steelyard.core.options import accepts
from steelyard.core.result import Provenance, Result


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
    ranks = torch.from_numpy(scipy.stats.rankdata(raw.abs(), axis=1, nan_policy="omit")) * (
        raw != 0
    )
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
