"""Splitting pairs into batches that fit the memory there is."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from steelyard.core.errors import SteelyardError
from steelyard.core.progress import Advance, track
from steelyard.models.layers import wide
from steelyard.models.memory import batch_budget
from steelyard.models.model import Model
from steelyard.models.workers import Checkpoint, default_modes, n_workers, side_by_side
from steelyard.tasks.tokens import TokenPair

T = TypeVar("T")

# With this many rows under way, a CPU's matrix products are near their full rate.
CPU_ROWS = 384
# Roughly how many passes run a token that follows the prefix; a prefix token gets one.
_PASSES = 15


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
    batches = plan_batches(model, pairs, gradient_passes, batch_size)
    workers = min(n_workers(model.decoder.device), len(batches))

    def run(indices: list[int], checkpoint: Checkpoint) -> list[tuple[list[int], T]]:
        batch = [pairs[i] for i in indices]
        shares: list[float] = []

        def step(share: float) -> None:
            checkpoint()
            shares.append(share)
            advance(share * _cost(batch))

        try:
            with default_modes(model.decoder.device):
                return [(indices, work(batch, step))]
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise SteelyardError(
                    f"Not even one pair of {len(batch[0].clean)} tokens fits on "
                    f"{model.decoder.device}. Try --dtype bfloat16 or --device cpu."
                ) from None
        # Outside the handler, whose traceback holds on to the failed attempt's tensors.
        advance(-sum(shares) * _cost(batch))
        half = len(indices) // 2
        return run(indices[:half], checkpoint) + run(indices[half:], checkpoint)

    with track(description, _cost(pairs), show=progress) as advance:
        for results in side_by_side(run, batches, workers):
            yield from results


def plan_batches(
    model: Model, pairs: Sequence[TokenPair], gradient_passes: int, batch_size: int | None
) -> list[list[int]]:
    # Like lengths pad least and like prompts share prefixes; the order of the rows plays no part.
    order = sorted(range(len(pairs)), key=lambda i: (len(pairs[i].clean), pairs[i]))
    if batch_size is not None:
        return [order[i : i + batch_size] for i in range(0, len(order), batch_size)]
    workers = n_workers(model.decoder.device)
    most_bytes = batch_budget(model) / workers
    most_rows = CPU_ROWS / workers if model.decoder.device.type == "cpu" else math.inf

    def fill(share: float) -> list[list[int]]:
        """Start a new batch when one is full, or when those so far have had their share."""
        batches: list[list[int]] = [[]]
        rows = width = spent = 0
        for i in order:
            length = len(pairs[i].clean)
            own = length - pairs[i].start
            rows, width = rows + own, max(width, own)
            need = _bytes(model, len(batches[-1]) + 1, length, rows, width, gradient_passes)
            full = rows > most_rows or need > most_bytes
            cost = _cost([pairs[i]])
            if batches[-1] and (full or spent + cost / 2 > share * len(batches)):
                batches.append([])
                rows = width = own
            batches[-1].append(i)
            spent += cost
        return batches

    # As few batches as will fit, evened out so that no worker is left with the last one alone.
    return fill(_cost(pairs) / (math.ceil(len(fill(math.inf)) / workers) * workers))


def _cost(pairs: Sequence[TokenPair]) -> int:
    return sum(pair.start + _PASSES * (len(pair.clean) - pair.start) for pair in pairs)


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
        if decoder.has_post_norms:
            per_row += sources * layers * (3 * heads + 1)
    return (cache + one_layer + rows * per_row) * wide(decoder.dtype).itemsize
