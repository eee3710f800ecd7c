"""Splitting pairs into batches that fit the memory there is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from steelyard.models.batching import n_workers
from steelyard.models.decoder import Decoder, Model
from steelyard.models.layers import wide
from steelyard.models.memory import batch_budget
from steelyard.tasks.tokens import TokenPair

# With this many rows under way, a CPU's matrix products are near their full rate.
CPU_ROWS = 340
# Roughly how many passes run a token that follows the prefix; a prefix token gets one.
_PASSES = 15


def runs_in_a_pass(decoder: Decoder) -> int:
    """How many runs of a batch go through the model together.

    A CPU's batches are small, and its products are faster with more rows. A post-norm needs each
    run's gradient apart.
    """
    return 2 if decoder.device.type == "cpu" and not decoder.has_post_norms else 1


def circuits_at_once(decoder: Decoder) -> int:
    """How many circuits of the largest size are run in step, for the same reason."""
    return 2 if decoder.device.type == "cpu" else 1


@dataclass(frozen=True)
class Load:
    """What a kind of work asks of each pair."""

    skips_prefix: bool = True
    gradient_passes: int = 0

    def rows(self, pair: TokenPair) -> int:
        return len(pair.clean) - pair.start * self.skips_prefix

    def cost(self, pair: TokenPair) -> int:
        return len(pair.clean) + (_PASSES - 1) * self.rows(pair)


def plan_batches(
    model: Model, pairs: Sequence[TokenPair], load: Load, batch_size: int | None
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
            length, own, cost = len(pairs[i].clean), load.rows(pairs[i]), load.cost(pairs[i])
            rows, width = rows + own, max(width, own)
            need = _bytes(model, len(batches[-1]) + 1, length, rows, width, load.gradient_passes)
            full = rows > most_rows or need > most_bytes
            if batches[-1] and (full or spent + cost / 2 > share * len(batches)):
                batches.append([])
                rows = width = own
            batches[-1].append(i)
            spent += cost
        return batches

    # As few batches as will fit, evened out so that no worker is left with the last one alone.
    n_batches = math.ceil(len(fill(math.inf)) / workers) * workers
    return fill(sum(map(load.cost, pairs)) / n_batches)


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
    cache += 4 * pairs * len(decoder.unembedding.weight)  # for the metrics that need all logits
    per_row = (sources + 6 * heads) * d_model
    if gradient_passes:
        runs = min(gradient_passes, runs_in_a_pass(decoder))
        n_saved = 1 if decoder.blocks[0].mlp.gate is None else 3
        # What the backward pass needs is freed before the sources' changes are expanded.
        per_row = max(per_row, runs * layers * (n_saved * d_mlp + 3 * d_heads + 2 * d_model))
        per_row += layers * (4 * d_heads + (2 + gradient_passes) * d_model)
        cache += runs * pairs * width * layers * (3 * d_heads + 2 * heads * length)
    else:
        circuits = circuits_at_once(decoder)
        per_row += (circuits - 1) * sources * d_model + layers * (3 * d_model + 4 * d_heads)
        if decoder.has_post_norms:
            per_row += circuits * sources * layers * (3 * heads + 1)
    return (cache + one_layer + rows * per_row) * wide(decoder.dtype).itemsize
