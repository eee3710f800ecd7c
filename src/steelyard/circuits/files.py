"""MIB's two circuit formats, JSON and `.pt`, read and written."""

import io
import json
import math
import os
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steelyard.circuits.circuit import Circuit
from steelyard.circuits.graph import LOGITS, Graph
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import (
    StrPath,
    as_path,
    check_writable,
    decode,
    read_bytes,
    write_atomically,
)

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
    data = read_bytes(file, limit_mb=MAX_MB)
    text = None if data.startswith((b"PK", b"\x80")) else decode(data, file)[0]
    try:
        circuit = _from_tensors(_unpickle(data)) if text is None else _from_json(_parse(text))
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error
    return replace(circuit, saved=(os.fspath(path), circuit.hash))


def save_circuit(circuit: Circuit, path: StrPath) -> None:
    """Write a circuit as JSON or `.pt`, as its name says."""
    check_destination(path)
    if Path(path).suffix.lower() == ".json":
        write_atomically(path, json.dumps(_to_json(circuit)))
    else:
        buffer = io.BytesIO()
        torch.save(_to_tensors(circuit), buffer)
        write_atomically(path, buffer.getvalue())


def check_destination(path: StrPath) -> None:
    check_writable(path)
    if Path(path).suffix.lower() not in (".json", ".pt"):
        raise SteelyardError(f"Cannot write {path}: a circuit file's name ends in .json or .pt.")


def _parse(text: str) -> Any:
    def unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for key, value in items:
            if key in record:
                raise SteelyardError(f"The key {quote(key)} appears twice.")
            record[key] = value
        return record

    try:
        return json.loads(text, object_pairs_hook=unique)
    except SteelyardError:
        raise
    except (ValueError, RecursionError) as error:
        raise SteelyardError(f"The file is truncated or is not valid JSON ({error}).") from error


def _unpickle(data: bytes) -> Any:
    try:
        if data.startswith(b"PK"):
            members = zipfile.ZipFile(io.BytesIO(data)).infolist()
            if sum(member.file_size for member in members) > MAX_MB * 2**20:
                raise SteelyardError(f"The file unpacks to more than the limit of {MAX_MB} MB.")
        with warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except SteelyardError:
        raise
    except pickle.UnpicklingError as error:
        raise SteelyardError(
            "The file is a pickle of more than plain tensors, and opening it could run code. "
            "Save a dict of tensors with torch.save, or use JSON."
        ) from error
    except Exception as error:  # damage shows as almost any kind of error
        raise SteelyardError("The file is truncated or is not a .pt file.") from error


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
    parallel = _flag(config.get("parallel_attn_mlp", False), "'parallel_attn_mlp'")
    graph = Graph(n_layers, n_heads, d_model, parallel)
    if graph.shape[0] * max(graph.shape[1], d_model) > MAX_CELLS:
        raise SteelyardError(f"A graph of {graph} is past the limit of {MAX_CELLS:,} entries.")
    return graph


def _flag(value: Any, what: str) -> bool:
    if type(value) not in (bool, int, float) or value not in (0, 1):
        raise SteelyardError(f"{what} should be true or false, not {quote(value)}.")
    return bool(value)


def _from_json(value: Any) -> Circuit:
    record = _mapping(value, "The circuit", "cfg", "edges")
    graph = _graph(record["cfg"])
    edges: dict[tuple[int, int], tuple[float, bool]] = {}
    for name, entry in _mapping(record["edges"], "'edges'").items():
        index = graph.edge_index(name)
        if index in edges:
            raise SteelyardError(f"The edge {graph.edge_name(*index)} appears twice.")
        if not isinstance(entry, dict) or entry.keys().isdisjoint(("score", "in_graph")):
            raise SteelyardError(f"{name} should have a 'score' or 'in_graph', not {quote(entry)}.")
        score = entry.get("score", 0.0)
        if type(score) is not float and (type(score) is not int or abs(score) > 1e300):
            raise SteelyardError(f"The score of {name} should be a number, not {quote(score)}.")
        edges[index] = score, _flag(entry.get("in_graph", False), f"'in_graph' of {name}")
    places = torch.tensor(list(edges), dtype=torch.long).view(-1, 2)
    values = torch.zeros(*graph.shape, 2)
    values[places[:, 0], places[:, 1]] = torch.tensor(
        list(edges.values()), dtype=values.dtype
    ).view(-1, 2)
    extras = _nodes_from_json(graph, _mapping(record.get("nodes", {}), "'nodes'"))
    return Circuit(graph, values[..., 0], values[..., 1], extras=extras)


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
        for field in node.keys() & _NODE_FIELDS:
            key, dtype, filler = _NODE_FIELDS[field]
            shape = _node_shape(graph, key)
            if key not in extras:
                extras[key] = torch.full(shape, filler, dtype=dtype)
            try:
                extras[key][sources[name]] = torch.tensor(node[field], dtype=dtype).view(shape[1:])
            except (TypeError, ValueError, RuntimeError, OverflowError) as error:
                raise SteelyardError(
                    f"The {field!r} of {name} cannot be {quote(node[field])}."
                ) from error
    return extras


def _from_tensors(value: Any) -> Circuit:
    record = _mapping(value, "The circuit", "cfg", "edges_scores", "edges_in_graph")
    graph = _graph(record["cfg"])
    # MIB never reads the names, but other names would mean that the scores are in another order.
    for key, names in (("src_nodes", graph.sources), ("dst_nodes", graph.receivers)):
        given = record.get(key, names)
        if not isinstance(given, list | tuple) or len(given) != len(names):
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
        return found.detach().to(dtype)

    extras = {
        key: tensor(key, _node_shape(graph, key), dtype)
        for key, dtype, _ in _NODE_FIELDS.values()
        if record.get(key) is not None
    }
    scores = tensor("edges_scores", graph.shape, torch.float32)
    return Circuit(graph, scores, tensor("edges_in_graph", graph.shape, torch.bool), extras=extras)


def _node_shape(graph: Graph, key: str) -> tuple[int, ...]:
    return (graph.shape[0], graph.d_model) if key.startswith("neurons") else (graph.shape[0],)


def _to_tensors(circuit: Circuit) -> dict[str, Any]:
    return {
        "cfg": asdict(circuit.graph),
        "src_nodes": circuit.graph.sources,
        "dst_nodes": circuit.graph.receivers,
        "edges_scores": circuit.scores,
        "edges_in_graph": circuit.in_graph,
        "nodes_in_graph": circuit.nodes_in_graph,
        **circuit.extras,
    }


def _to_json(circuit: Circuit) -> dict[str, Any]:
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
    scores, flags = circuit.scores.tolist(), circuit.in_graph.tolist()
    edges = {
        graph.edge_name(u, v): {"score": scores[u][v], "in_graph": flags[u][v]}
        for u, v in _written_order(graph)
    }
    return {"cfg": tensors["cfg"], "nodes": nodes | {"logits": {"in_graph": True}}, "edges": edges}


def _written_order(graph: Graph) -> Iterator[tuple[int, int]]:
    """The edges in the order in which MIB writes them."""
    n_earlier = graph.real.sum(0).tolist()
    groups = []
    for layer in range(graph.n_layers):
        first, n = graph.head_receivers(layer).start, graph.n_heads
        heads = [first + letter * n + head for head in range(n) for letter in range(3)]
        mlp = [graph.mlp_receiver(layer)]
        groups += [heads + mlp] if graph.parallel_attn_mlp else [heads, mlp]
    for receivers in [*groups, [LOGITS]]:
        yield from ((u, v) for u in range(n_earlier[receivers[0]]) for v in receivers)
