"""The five ablations: their constants, and the files and training of the optimal one.

The optimal ablation (Li and Janson, 2024) is the constants that hurt the model least. As in MIB,
each sublayer's vectors are trained with the rest of the model intact, on next-token cross-entropy
over the clean prompts, starting from the mean outputs.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Constants, Workload, ablated_losses, output_sums
from steelyard.circuits.graph import Graph
from steelyard.circuits.methods.learned import ResumableOptimiser, as_one
from steelyard.circuits.results import SublayerLoss
from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.files import StrPath, as_path, read_bytes, write_atomically
from steelyard.core.progress import Advance, track
from steelyard.models.batching import BatchRunner, Split
from steelyard.models.tensor_files import load_pickle
from steelyard.tasks.tokens import TokenPair

MAX_MB = 1024
_CHECK_EVERY, _PATIENCE = 100, 3
_PROMPTS, _CHECKED_PROMPTS = 8, 32


def constants_for(
    ablation: str, vectors: Tensor | None, pairs: Sequence[TokenPair], runner: BatchRunner
) -> Constants | None:
    """Make an ablation's constants, or None for patching. Means are over the clean prompts."""
    decoder = runner.decoder
    if ablation == "patching":
        return None
    if ablation == "zero":
        return Constants.zero(decoder)
    if vectors is not None:
        return Constants.of_vectors(decoder, Graph.of(runner.model), vectors)
    return _mean_constants(pairs, runner, positional=ablation == "mean-positional")


def _mean_constants(
    pairs: Sequence[TokenPair], runner: BatchRunner, *, positional: bool
) -> Constants:
    decoder, lengths = runner.decoder, torch.tensor([len(pair.clean) for pair in pairs])
    counts = (torch.arange(int(lengths.max()))[:, None] < lengths).sum(1, keepdim=True)
    counts = counts if positional else counts.sum(0, keepdim=True)  # [positions, 1]

    def work(batch: list[TokenPair], advance: Advance) -> Tensor:
        return output_sums(decoder, [pair.clean for pair in batch], len(counts))

    load = Workload(skips_prefix=False)
    total = runner.sum("Averaging outputs", pairs, work, load.split(runner), load.cost)
    return Constants.of_means(decoder, total / counts)


def train_vectors(
    pairs: Sequence[TokenPair], runner: BatchRunner, steps: int, seed: int
) -> tuple[Tensor, list[SublayerLoss]]:
    """Train the optimal ablation's vectors [sources, d_model], one sublayer at a time."""
    prompts = sorted(pair.clean for pair in pairs if len(pair.clean) > 1)
    if not prompts:
        raise SteelyardError("The prompts have one token each, so there is nothing to predict.")
    graph = Graph.of(runner.model)
    vectors = _mean_constants(pairs, runner, positional=False).vectors(runner.decoder).float()
    losses: list[SublayerLoss] = []
    total = steps * len(graph.sublayers)
    with track("Training the ablation", total, show=runner.progress) as advance:
        for sublayer, span in enumerate(graph.sublayers):
            vectors[span], start, end = _train(
                runner, prompts, sublayer, vectors[span], steps, seed, advance
            )
            name = graph.sources[span.start].partition(".")[0]
            losses.append({"sublayer": name, "mean": start, "optimal": end})
    return vectors.cpu(), losses


def _train(
    runner: BatchRunner,
    prompts: Sequence[Sequence[int]],
    sublayer: int,
    means: Tensor,
    steps: int,
    seed: int,
    advance: Advance,
) -> tuple[Tensor, float, float]:
    """Train one sublayer. Return its best vectors, and the loss before and after."""
    decoder, size = runner.decoder, runner.batch_size or _PROMPTS
    vectors = means.clone().requires_grad_()
    adam = torch.optim.Adam([vectors], lr=1e-3)
    optimiser = ResumableOptimiser(adam, seed, runner.checkpoint)
    places = np.random.default_rng(seed).permutation(len(prompts))[:_CHECKED_PROMPTS]
    checked = [prompts[i] for i in places]

    def losses_on(part: list[Sequence[int]]) -> Tensor:
        return ablated_losses(decoder, part, sublayer, vectors)

    @torch.no_grad()
    def check() -> Tensor:
        split: Split[Sequence[int]] = runner.consecutive(lambda prompt: 1, size)
        return torch.cat(runner.accumulate(checked, losses_on, split, adam.zero_grad)).mean()

    def backward(chosen: list[Sequence[int]]) -> None:
        n_tokens = sum(len(prompt) - 1 for prompt in chosen)

        def add_gradient(part: list[Sequence[int]]) -> None:
            (losses_on(part).sum() / n_tokens).backward()

        runner.accumulate(chosen, add_gradient, as_one, adam.zero_grad)

    notes = optimiser.notes
    if not notes:
        notes.update(best=means, losses=check()[None].cpu())
    advance(optimiser.done)
    while optimiser.done < steps and len(notes["losses"]) - notes["losses"].argmin() <= _PATIENCE:
        with optimiser.step() as generator:
            backward([prompts[i] for i in torch.randperm(len(prompts), generator=generator)[:size]])
        if optimiser.done % _CHECK_EVERY == 0 or optimiser.done == steps:
            losses = torch.cat([notes["losses"], check()[None].cpu()])
            is_best = losses.argmin() == len(losses) - 1
            notes.update(best=vectors.detach().clone() if is_best else notes["best"], losses=losses)
        optimiser.keep()
        advance(1)
    advance(steps - optimiser.done)
    return notes["best"], float(notes["losses"][0]), float(notes["losses"].min())


def read_vectors(ablation: str, vectors: StrPath | Tensor | None, graph: Graph) -> Tensor | None:
    """Read and check the vectors [sources, d_model] of the optimal ablation; None for others."""
    if ablation != "optimal":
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


def save_vectors(vectors: Tensor, graph: Graph, path: StrPath) -> None:
    """Write the optimal ablation's vectors under MIB's keys."""
    tensors = {key: vectors[span].clone() for key, span in _keys(graph).items()}
    write_atomically(path, safetensors.torch.save(tensors))


def _keys(graph: Graph) -> dict[str, slice]:
    """Map MIB's name for each sublayer's output to its sources."""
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
