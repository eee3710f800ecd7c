"""The `edges` of a JSON circuit. There can be millions, so they are handled column by column."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steelyard.circuits.graph import LOGITS, Graph
from steelyard.core.errors import SteelyardError, quote


def read_flag(value: Any, what: str) -> bool:
    if type(value) not in (bool, int, float) or value not in (0, 1):
        raise SteelyardError(f"{what} should be true or false, not {quote(value)}.")
    return bool(value)


def read_score(value: Any, what: str) -> float:
    if type(value) is not float and (type(value) is not int or abs(value) > 1e300):
        raise SteelyardError(f"{what} should be a number, not {quote(value)}.")
    return float(value)


def check_fields(name: str, entry: dict[str, Any], known: Collection[str]) -> None:
    if unknown := [key for key in entry if key not in known]:
        raise SteelyardError(
            f"{name} has the unknown key {quote(unknown[0])}. Rename it to one of "
            f"{', '.join(map(repr, known))}, or remove it."
        )


def read_edges(graph: Graph, edges: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The scores and the flags, [sources, receivers]. An omitted edge has 0 and is not flagged."""
    places = _places(graph, list(edges))
    if all(isinstance(entry, dict) and entry.get("score", 0) is None for entry in edges.values()):
        # EAP-IG's older files spell a circuit of flags alone so.
        edges = {name: entry | {"score": 0.0} for name, entry in edges.items()}
    if not _is_plain(list(edges.values())):
        for name, entry in edges.items():
            _check_entry(name, entry)
    scores, flags = np.zeros(graph.shape), np.zeros(graph.shape, dtype=bool)
    scores.flat[places] = np.array([entry.get("score", 0) for entry in edges.values()], float)
    flags.flat[places] = np.array([entry.get("in_graph", False) for entry in edges.values()], bool)
    return torch.from_numpy(scores), torch.from_numpy(flags)


def write_edges(graph: Graph, scores: Tensor, flags: Tensor) -> str:
    """The text that `json.dumps` would give, in MIB's order. No name needs escaping."""
    n_earlier, words, rows = graph.real.sum(0).tolist(), ("false", "true"), []
    for receivers in _written_groups(graph):
        names = [graph.receivers[receiver] for receiver in receivers]
        block = slice(n_earlier[receivers[0]]), receivers
        for source, row_scores, row_flags in zip(
            graph.sources, scores[block].tolist(), flags[block].tolist(), strict=False
        ):
            entries = [
                f'"{source}->{name}": {{"score": {score!r}, "in_graph": {words[flag]}}}'
                for name, score, flag in zip(names, row_scores, row_flags, strict=True)
            ]
            rows.append(", ".join(entries))
    return f"{{{', '.join(rows)}}}"


def _places(graph: Graph, names: list[str]) -> NDArray[np.int64]:
    """The flat index of each edge."""
    n_receivers, real = graph.shape[1], graph.real.numpy().ravel()
    unknown = -len(real)  # negative whatever the other end adds
    rows = {name: index * n_receivers for index, name in enumerate(graph.sources)}
    columns = {name: index for index, name in enumerate(graph.receivers)}
    ends = (name.partition("->") for name in names)
    places = np.array(
        [
            rows.get(source, unknown) + columns.get(receiver, unknown)
            for source, _, receiver in ends
        ],
        np.int64,
    )
    # The graph reads a name that is spaced otherwise, or says what is wrong with it.
    for index in np.flatnonzero((places < 0) | ~real[places.clip(0)]):
        source, receiver = graph.edge_index(names[index])
        places[index] = source * n_receivers + receiver
    if len(twice := np.flatnonzero(np.bincount(places) > 1)):
        name = graph.edge_name(*divmod(int(twice[0]), n_receivers))
        raise SteelyardError(f"The edge {name} appears twice.")
    return places


def _is_plain(entries: list[Any]) -> bool:
    """Whether all are as a program writes them, so that none needs a closer look."""
    if set(map(type, entries)) != {dict}:
        return False
    scores = {type(entry.get("score", ...)) for entry in entries}
    flags = {type(entry.get("in_graph", ...)) for entry in entries}
    absent = {type(...)}
    plain = (({float}, {bool}, {2}), ({float}, absent, {1}), (absent, {bool}, {1}))
    return (scores, flags, set(map(len, entries))) in plain


def _check_entry(name: str, entry: Any) -> None:
    if not isinstance(entry, dict) or entry.keys().isdisjoint(("score", "in_graph")):
        raise SteelyardError(f"{name} should have a 'score' or 'in_graph', not {quote(entry)}.")
    check_fields(name, entry, ("score", "in_graph"))
    read_score(entry.get("score", 0.0), f"The score of {name}")
    read_flag(entry.get("in_graph", False), f"'in_graph' of {name}")


def _written_groups(graph: Graph) -> Iterator[list[int]]:
    """MIB writes each group of receivers source by source."""
    for layer in range(graph.n_layers):
        first, n = graph.head_receivers(layer).start, graph.n_heads
        heads = [first + letter * n + head for head in range(n) for letter in range(3)]
        mlp = [graph.mlp_receiver(layer)]
        yield from [heads + mlp] if graph.parallel_attn_mlp else [heads, mlp]
    yield [LOGITS]
