"""Splitting pairs into batches that fit the memory there is."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from steelyard.core.errors import SteelyardError
from steelyard.core.progress import Advance, track
from steelyard.models.layers import wide
from steelyard.models.memory import batch_budget
from steelyard.models.model import Model
from steelyard.tasks.tokens import TokenPair

T = TypeVar("T")

# Matrix products on a CPU are near their full rate by here; more rows only cost memory.
CPU_ROWS = 384


def map_batches(
    model: Model,
    pairs: Sequence[TokenPair],
    work: Callable[[list[TokenPair], Advance], T],
    *,
    description: str,
    gradient_passes: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Iterator[tuple[list[int], T]]:
    """Yield the indices of each batch and what `work` makes of it.

    `work` reports the share of its batch that each step finishes. A batch that runs out of GPU
    memory is tried again in halves.
    """
    rows = [len(pair.clean) - pair.start for pair in pairs]
    pending = plan_batches(model, pairs, gradient_passes, batch_size)[::-1]
    with track(description, sum(rows), show=progress) as advance:
        while pending:
            indices = pending.pop()
            size, done = sum(rows[i] for i in indices), 0.0

            def step(share: float, size: int = size) -> None:
                nonlocal done
                done += share * size
                advance(share * size)

            try:
                result = work([pairs[i] for i in indices], step)
            except torch.OutOfMemoryError:
                if len(indices) == 1:
                    raise SteelyardError(
                        f"Not even one pair of {len(pairs[indices[0]].clean)} tokens fits on "
                        f"{model.decoder.device}. Try --dtype bfloat16 or --device cpu."
                    ) from None
                advance(-done)
                pending += [indices[len(indices) // 2 :], indices[: len(indices) // 2]]
            else:
                yield indices, result


def plan_batches(
    model: Model, pairs: Sequence[TokenPair], gradient_passes: int, batch_size: int | None
) -> list[list[int]]:
    # Like lengths pad least and like prompts share prefixes; the order of the rows plays no part.
    order = sorted(range(len(pairs)), key=lambda i: (len(pairs[i].clean), pairs[i]))
    if batch_size is not None:
        return [order[i : i + batch_size] for i in range(0, len(order), batch_size)]
    budget = batch_budget(model)
    most_rows = CPU_ROWS if model.decoder.device.type == "cpu" else float("inf")
    batches: list[list[int]] = [[]]
    rows = width = 0
    for i in order:
        length = len(pairs[i].clean)
        own = length - pairs[i].start
        rows, width = rows + own, max(width, own)
        need = _bytes(model, len(batches[-1]) + 1, length, rows, width, gradient_passes)
        if batches[-1] and (rows > most_rows or need > budget):
            batches.append([])
            rows = width = own
        batches[-1].append(i)
    return batches


def _bytes(
    model: Model, pairs: int, length: int, rows: int, width: int, gradient_passes: int
) -> int:
    """A high estimate for prompts of up to `length` tokens, `width` of them past the prefix."""
    decoder = model.decoder
    layers, heads, d_model = decoder.n_layers, decoder.n_heads, decoder.d_model
    d_heads, d_mlp = heads * decoder.d_head, len(decoder.blocks[0].mlp.up.weight)
    sources = 1 + layers * (heads + 2)

    cache = pairs * length * layers * 2 * decoder.n_kv_heads * decoder.d_head
    one_layer = pairs * length * (3 * d_mlp + 4 * d_heads + 4 * heads * length)
    per_row = (sources + 6 * heads) * d_model
    if gradient_passes:
        per_row += layers * (2 * d_mlp + 5 * d_heads + (4 + gradient_passes) * d_model)
        cache += pairs * width * layers * (3 * d_heads + 2 * heads * length)
    else:
        per_row += layers * (3 * d_model + 4 * d_heads)
        if decoder.blocks[0].attention_post_norm:
            per_row += sources * layers * (3 * heads + 1)
    return (cache + one_layer + rows * per_row) * wide(decoder.dtype).itemsize
