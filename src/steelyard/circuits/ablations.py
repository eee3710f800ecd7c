"""The five ablations by name, and the files that hold the optimal one's vectors."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Constants, Workload, output_sums
from steelyard.circuits.engine.runner import Runner
from steelyard.circuits.graph import Graph
from steelyard.core.errors import SteelyardError, choose, first_line
from steelyard.core.files import StrPath, as_path, check_writable, read_bytes, write_atomically
from steelyard.core.progress import Advance
from steelyard.models.tensor_files import load_pickle
from steelyard.tasks.tokens import TokenPair

ABLATIONS = ("patching", "zero", "mean", "mean-positional", "optimal")
MAX_MB = 1024

Vectors = StrPath | Tensor
"""The optimal ablation: its file, or its vectors [sources, d_model]."""


def choose_ablation(name: str) -> str:
    return choose("ablation", name, ABLATIONS)


def read_vectors(ablation: str, vectors: Vectors | None, graph: Graph) -> Tensor | None:
    """The vectors that the ablation needs, if it needs any."""
    if choose_ablation(ablation) != "optimal":
        if vectors is not None:
            raise SteelyardError("An ablation file is read only with --ablation optimal.")
        return None
    if vectors is None:
        raise SteelyardError(
            "The optimal ablation needs --ablation-file. Make one with "
            "`steelyard circuits train-ablation`."
        )
    if not isinstance(vectors, Tensor | str | os.PathLike):
        raise SteelyardError(
            f"Expected an ablation's file or its `vectors`, not {type(vectors).__name__}."
        )
    name = "The ablation" if isinstance(vectors, Tensor) else os.fspath(vectors)
    found = vectors if isinstance(vectors, Tensor) else _from_file(vectors, graph)
    if found.shape != graph.shape_at("neuron"):
        raise SteelyardError(
            f"{name} has shape {list(found.shape)}, and a graph of {graph} needs "
            f"{list(graph.shape_at('neuron'))}."
        )
    if not found.isfinite().all():
        raise SteelyardError(f"{name} holds NaN or infinite values.")
    return found.detach().to("cpu", torch.float32).contiguous()


def constants_for(
    ablation: str, vectors: Tensor | None, pairs: Sequence[TokenPair], runner: Runner
) -> Constants | None:
    """None for patching. Means are taken over the clean prompts of `pairs`."""
    decoder = runner.model.decoder
    if ablation == "patching":
        return None
    if ablation == "zero":
        return Constants.zero(decoder)
    if vectors is not None:
        return Constants.of_vectors(decoder, Graph.of(runner.model), vectors)
    return mean_constants(pairs, runner, positional=ablation == "mean-positional")


def mean_constants(pairs: Sequence[TokenPair], runner: Runner, *, positional: bool) -> Constants:
    decoder, lengths = runner.model.decoder, torch.tensor([len(pair.clean) for pair in pairs])
    counts = (torch.arange(int(lengths.max()))[:, None] < lengths).sum(1, keepdim=True)
    counts = counts if positional else counts.sum(0, keepdim=True)  # [positions, 1]

    def work(batch: list[TokenPair], advance: Advance) -> Tensor:
        sums = output_sums(decoder, [pair.clean for pair in batch], len(counts))
        advance(1)
        return sums

    total = runner.sum(pairs, work, Workload(skips_prefix=False), "Averaging outputs")
    return Constants.of_means(decoder, total / counts)


def check_destination(path: StrPath) -> None:
    check_writable(path)
    if Path(path).suffix.lower() != ".safetensors":
        raise SteelyardError(f"Cannot write {path}: an ablation file's name ends in .safetensors.")


def save_vectors(vectors: Tensor, graph: Graph, path: StrPath) -> None:
    tensors = {key: vectors[span].clone() for key, span in _keys(graph).items()}
    write_atomically(path, safetensors.torch.save(tensors))


def _keys(graph: Graph) -> dict[str, slice]:
    """MIB's name for each sublayer's output."""
    hooks = ("attn.hook_result", "hook_mlp_out")
    names = [f"blocks.{layer}.{hook}" for layer in range(graph.n_layers) for hook in hooks]
    return dict(zip(["hook_embed", *names], graph.sublayers, strict=True))


def _from_file(path: StrPath, graph: Graph) -> Tensor:
    record, parts = _record(as_path(path)), []
    if f"blocks.{graph.n_layers}.hook_mlp_out" in record:
        raise SteelyardError(f"{path} is for a model of more than {graph.n_layers} layers.")
    for key, span in _keys(graph).items():
        found, shape = record.get(key), (span.stop - span.start, graph.d_model)
        if not isinstance(found, Tensor) or torch.atleast_2d(found).shape != shape:
            has = f"the shape {list(found.shape)}" if isinstance(found, Tensor) else "no tensor"
            raise SteelyardError(
                f"{path} has {has} for {key}, and a graph of {graph} needs {list(shape)}."
            )
        parts.append(torch.atleast_2d(found.detach()).float())
    return torch.cat(parts)


def _record(path: Path) -> Mapping[str, Any]:
    data = read_bytes(path, limit_mb=MAX_MB)
    if data[8:9] == b"{":  # after the length of its header
        try:
            return safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise SteelyardError(f"{path} is damaged: {first_line(error)}.") from error
    record = load_pickle(path)
    if not isinstance(record, Mapping):
        raise SteelyardError(f"{path} should hold a dict of tensors, keyed like hook_embed.")
    return record
