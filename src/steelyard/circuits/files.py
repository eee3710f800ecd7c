"""MIB's two circuit formats, JSON and `.pt`, read and written."""

import gc
import io
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steelyard.circuits.circuit import Circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.json_edges import read_edges, read_flag, read_score, write_edges
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import (
    StrPath,
    as_path,
    check_writable,
    decode,
    is_folder,
    read_bytes,
    write_atomically,
)
from steelyard.models.pickles import load_saved

MAX_MB = 1024
MAX_CELLS = 2**27  # sources x receivers, or sources x width; Llama-3.1-70B has 80 million

# A node's field in JSON, and the key, the type and the filler of its tensor in a `.pt` file.
_NODE_FIELDS: dict[str, tuple[str, torch.dtype, float]] = {
    "in_graph": ("nodes_in_graph", torch.bool, False),
    "score": ("nodes_scores", torch.float32, math.nan),
    "neurons": ("neurons_in_graph", torch.bool, False),
    "neurons_scores": ("neurons_scores", torch.float32, math.nan),
}


def load_circuit(path: StrPath) -> Circuit:
    """Read a circuit file. The content decides the format, and nothing in it is executed."""
    file = as_path(path)
    if is_folder(file):
        raise SteelyardError(
            f"{path} is a folder. Name one circuit file in it, or score the folder with "
            "`steelyard circuits evaluate` (in Python, `evaluate_submission`)."
        )
    data = read_bytes(file, limit_mb=MAX_MB)
    text = None if data.startswith((b"PK", b"\x80")) else decode(data, file)[0]
    try:
        if text is None:
            circuit = _from_tensors(load_saved(data, ", or use JSON"))
        else:
            with _no_collection():
                circuit = _from_json(_parse(text))
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error
    return replace(circuit, saved=(os.fspath(path), circuit.hash))


def as_circuit(given: Circuit | StrPath) -> Circuit:
    if isinstance(given, Circuit):
        return given
    if not isinstance(given, str | os.PathLike):
        hint = " Circuit(Graph.of(model), scores) makes one." if hasattr(given, "shape") else ""
        raise SteelyardError(f"Expected a Circuit or its file, not {type(given).__name__}.{hint}")
    return load_circuit(given)


def save_circuit(circuit: Circuit, path: StrPath) -> None:
    """Write a circuit as JSON or `.pt`, as its name says."""
    check_destination(path)
    if Path(path).suffix.lower() == ".json":
        write_atomically(path, _to_json(circuit))
    else:
        buffer = io.BytesIO()
        torch.save(_to_tensors(circuit), buffer)
        write_atomically(path, buffer.getvalue())


def check_destination(path: StrPath) -> None:
    check_writable(path)
    if Path(path).suffix.lower() not in (".json", ".pt"):
        raise SteelyardError(f"Cannot write {path}: a circuit file's name ends in .json or .pt.")


@contextmanager
def _no_collection() -> Iterator[None]:
    """Parsed JSON has no cycles, and searching millions of edges for one costs seconds."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _parse(text: str) -> Any:
    def unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(items)
        if len(record) < len(items):
            ((key, _),) = Counter(key for key, _ in items).most_common(1)
            raise SteelyardError(f"The key {quote(key)} appears twice.")
        return record

    try:
        return json.loads(text, object_pairs_hook=unique)
    except SteelyardError:
        raise
    except json.JSONDecodeError as error:
        rest = text[error.pos : error.pos + 30]
        place = (
            f"line {error.lineno}, column {error.colno}, at {quote(rest) if rest else 'the end'}"
        )
        raise SteelyardError(
            f"The file is truncated or is not valid JSON ({error.msg}: {place})."
        ) from error
    except (ValueError, RecursionError) as error:  # an endless number, or endless nesting
        raise SteelyardError(f"The file is not a circuit ({error}).") from error


def _mapping(value: Any, what: str, *required: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SteelyardError(f"{what} should be a mapping, not {quote(value)}.")
    if missing := [key for key in required if key not in value]:
        raise SteelyardError(f"{what} has no {', '.join(map(repr, missing))}.")
    return value


def _graph(value: Any) -> Graph:
    sizes = ("n_layers", "n_heads", "d_model")
    config = _mapping(value, "The 'cfg'", *sizes)
    for key in sizes:
        if type(config[key]) not in (int, float) or config[key] < 1 or config[key] % 1 != 0:
            raise SteelyardError(f"{key!r} should be a positive integer, not {quote(config[key])}.")
    n_layers, n_heads, d_model = (int(config[key]) for key in sizes)
    parallel = read_flag(config.get("parallel_attn_mlp", False), "'parallel_attn_mlp'")
    graph = Graph(n_layers, n_heads, d_model, parallel)
    if graph.shape[0] * max(graph.shape[1], d_model) > MAX_CELLS:
        raise SteelyardError(f"A graph of {graph} is past the limit of {MAX_CELLS:,} entries.")
    return graph


def _from_json(value: Any) -> Circuit:
    if isinstance(value, dict) and value.keys() >= {"benchmark", "provenance"}:
        raise SteelyardError("This is a saved Result. A circuit is what `discover --out` writes.")
    record = _mapping(value, "The circuit", "cfg")
    # A file of nodes needs no edges, but beside any other key they are likelier to be misspelled.
    if record.keys() != {"cfg", "nodes"}:
        _mapping(record, "The circuit", "edges")
    graph = _graph(record["cfg"])
    scores, flags = read_edges(graph, _mapping(record.get("edges", {}), "'edges'"))
    extras = _nodes_from_json(graph, _mapping(record.get("nodes", {}), "'nodes'"))
    return Circuit(graph, scores, flags, extras=_finite(graph, extras))


def _nodes_from_json(graph: Graph, nodes: dict[str, Any]) -> dict[str, Tensor]:
    sources = {name: index for index, name in enumerate(graph.sources)}
    extras: dict[str, Tensor] = {}
    for name, entry in nodes.items():
        if name == "logits":
            continue
        if name not in sources:
            raise SteelyardError(f"The node {quote(name)} is unknown in a graph of {graph}.")
        # EAP-IG's older files give a node's flag bare.
        node = {"in_graph": entry} if isinstance(entry, bool) else _mapping(entry, name)
        if node and node.keys().isdisjoint(_NODE_FIELDS):
            raise SteelyardError(f"{name} should have a 'score' or 'in_graph', not {quote(node)}.")
        for field in node.keys() & _NODE_FIELDS:
            key, dtype, filler = _NODE_FIELDS[field]
            shape = _node_shape(graph, key)
            if key not in extras:
                extras[key] = torch.full(shape, filler, dtype=dtype)
            what = f"The {field!r} of {name}"
            extras[key][sources[name]] = _node_values(node[field], shape[1:], dtype, what)
    return extras


def _node_values(given: Any, shape: tuple[int, ...], dtype: torch.dtype, what: str) -> Tensor:
    """One value for a node, or one for each of its neurons."""
    if shape and not (isinstance(given, list) and len(given) == shape[0]):
        raise SteelyardError(f"{what} should list {shape[0]} values, not {quote(given)}.")
    read = read_flag if dtype == torch.bool else read_score
    # Most JSON writers spell NaN, which marks what has no score, as null.
    unscored = math.nan if dtype.is_floating_point else None
    values = [read(unscored if x is None else x, what) for x in (given if shape else [given])]
    return torch.tensor(values, dtype=dtype).view(shape)


def _finite(graph: Graph, extras: dict[str, Tensor]) -> dict[str, Tensor]:
    for values in extras.values():
        if len(bad := values.isinf().nonzero()):
            raise SteelyardError(
                f"A score of {graph.sources[int(bad[0, 0])]} is infinite. To keep a node or a "
                "neuron in every circuit, give it NaN."
            )
    return extras


def _from_tensors(value: Any) -> Circuit:
    record = _mapping(value, "The circuit", "cfg", "edges_scores", "edges_in_graph")
    graph = _graph(record["cfg"])
    # MIB never reads the names, but other names would mean that the scores are in another order.
    for key, names in (("src_nodes", graph.sources), ("dst_nodes", graph.receivers)):
        given = record.get(key, names)
        if not isinstance(given, list | tuple | dict) or len(given) != len(names):
            raise SteelyardError(f"{key!r} should list {len(names)} names for a graph of {graph}.")
        for found, name in zip(given, names, strict=True):
            if not isinstance(found, str) or found != name:
                raise SteelyardError(
                    f"{key!r} has the unknown or misplaced node {quote(found)} where "
                    f"{name} belongs."
                )

    def tensor(key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        found = record[key]
        if (
            not isinstance(found, Tensor)
            or found.layout != torch.strided
            or found.is_meta
            or found.is_complex()
            or found.is_quantized
        ):
            raise SteelyardError(f"{key!r} should be a dense tensor of real numbers.")
        if found.shape != shape:
            raise SteelyardError(
                f"{key!r} has shape {list(found.shape)}, and a graph of {graph} needs "
                f"{list(shape)}."
            )
        if dtype == torch.bool and found.dtype != dtype:
            flags = found[graph.real] if key == "edges_in_graph" else found
            if len(soft := flags[(flags != 0) & (flags != 1)]):
                raise SteelyardError(f"{key!r} should be true or false, not {soft[0].item():g}.")
        return found.detach().to(dtype)

    extras = {
        key: tensor(key, _node_shape(graph, key), dtype)
        for key, dtype, _ in _NODE_FIELDS.values()
        if record.get(key) is not None
    }
    scores = tensor("edges_scores", graph.shape, torch.float32)
    flags = tensor("edges_in_graph", graph.shape, torch.bool)
    return Circuit(graph, scores, flags, extras=_finite(graph, extras))


def _node_shape(graph: Graph, key: str) -> tuple[int, ...]:
    return (graph.shape[0], graph.d_model) if key.startswith("neurons") else (graph.shape[0],)


def _to_tensors(circuit: Circuit) -> dict[str, Any]:
    graph, extras = circuit.graph, dict(circuit.extras)
    # MIB runs the flagged edges at every level, so those between flagged nodes are spelled out.
    edges = circuit.in_graph if circuit.in_graph.any() else circuit.members().edges
    if "neurons_scores" in extras:  # MIB cannot rank neurons that have no flags
        extras.setdefault("neurons_in_graph", edges.any(1, keepdim=True).repeat(1, graph.d_model))
    return {
        "cfg": asdict(graph),
        "src_nodes": graph.sources,
        "dst_nodes": graph.receivers,
        "edges_scores": circuit.scores,
        "edges_in_graph": edges,
        "nodes_in_graph": edges.any(1),
        **extras,
    }


def _to_json(circuit: Circuit) -> str:
    graph, tensors = circuit.graph, _to_tensors(circuit)
    fields = {
        field: tensors[key].tolist()
        for field, (key, _, _) in _NODE_FIELDS.items()
        if key in tensors
    }
    nodes = {
        name: {field: values[index] for field, values in fields.items()}
        for index, name in enumerate(graph.sources)
    }
    nodes["logits"] = {"in_graph": True}
    edges = write_edges(graph, tensors["edges_scores"], tensors["edges_in_graph"])
    config = json.dumps(tensors["cfg"])
    return f'{{"cfg": {config}, "nodes": {json.dumps(nodes)}, "edges": {edges}}}'
