"""One pass of the decoder over new tokens of many texts, each with a slot in one cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from steelyard.models.attention import Attention, Context, KeysValues, Packing
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import Linear, Norm, Product, prepacked, soft_cap, wide
from steelyard.models.memory import available_memory

# What one more call of the attention kernel costs, in pairs of a query and a key.
_CALL_COST = {"cpu": 400}
_ACCELERATOR_CALL_COST = 200_000
_CPU_TILE_ROWS = 64


@dataclass(frozen=True)
class Chunk:
    """Tokens to add to one slot. A slot's entries may form a tree, so each token has a mask."""

    slot: int
    tokens: Sequence[int]
    positions: NDArray[np.int64]  # [entries]: of the slot's entries, ending with these tokens
    visible: NDArray[np.bool_]  # [tokens, entries]: what each token attends to
    n_read: int
    """How many of the last tokens need their logits."""

    @property
    def start(self) -> int:
        return len(self.positions) - len(self.tokens)


class PrefixCopy(NamedTuple):
    """Copies one slot's first entries to another. They may be computed in the same step."""

    source: int
    target: int
    length: int


def run_step(
    decoder: Decoder, cache: Tensor, chunks: Sequence[Chunk], copies: Sequence[PrefixCopy]
) -> Tensor:
    """Run the chunks, sorted by slot, and return the final residual of the tokens that are read.

    `cache` is [2, layers, slots, kv_heads, entries, d_head]: keys, then values.
    """
    residual = decoder.forward(_CachedContext(decoder, cache, chunks, copies), last_only=True)
    return residual[: sum(chunk.n_read for chunk in chunks)]


class _Tile(NamedTuple):
    """Some consecutive tokens of a chunk."""

    chunk: Chunk
    rows: slice
    row: int
    """The place of its first token among all the step's tokens."""

    @property
    def width(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def n_keys(self) -> int:
        return self.chunk.start + self.rows.stop


class _AttentionCall:
    """One call of the attention kernel: tiles of nearby slots, padded to a common shape."""

    def __init__(self, tile: _Tile) -> None:
        self.tiles, self.width, self.n_keys = [tile], tile.width, tile.n_keys
        self.first, self.n_slots = tile.chunk.slot, 1

    def absorb(self, tile: _Tile, call_cost: int) -> bool:
        """Add the tile if the padding costs less than a separate call, and say whether it did."""
        n_slots = tile.chunk.slot - self.first + 1
        width, n_keys = max(self.width, tile.width), max(self.n_keys, tile.n_keys)
        apart = _cost(self.n_slots, self.width, self.n_keys) + _cost(1, tile.width, tile.n_keys)
        if n_slots == self.n_slots or _cost(n_slots, width, n_keys) > apart + call_cost:
            return False
        self.tiles.append(tile)
        self.n_slots, self.width, self.n_keys = n_slots, width, n_keys
        return True

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        """Return the mask [slots, width, keys]. Padding sees every key, to keep softmax finite."""
        visible = np.ones((self.n_slots, self.width, self.n_keys), dtype=np.bool_)
        for tile in self.tiles:
            chunk, rows = tile.chunk, visible[tile.chunk.slot - self.first, : tile.width]
            rows[:, : tile.n_keys], rows[:, tile.n_keys :] = (
                chunk.visible[tile.rows, : tile.n_keys],
                0,
            )
            if window is not None:
                distance = chunk.positions[chunk.start :][tile.rows, None] - chunk.positions
                rows[:, : tile.n_keys] &= distance[:, : tile.n_keys] < window
        return visible


def _cost(n_slots: int, width: int, n_keys: int) -> int:
    return n_slots * (width + 4) * n_keys  # fetching a key costs about as much as four uses of it


def _calls(chunks: Sequence[Chunk], device: torch.device) -> list[_AttentionCall]:
    call_cost = _CALL_COST.get(device.type, _ACCELERATOR_CALL_COST)
    calls: list[_AttentionCall] = []
    row = 0
    for chunk in chunks:
        # Early rows of a prompt see few keys, and a CPU's kernel would go through all of them.
        length = len(chunk.tokens)
        size = _CPU_TILE_ROWS if device.type == "cpu" else length
        for start in range(0, length, size):
            tile = _Tile(chunk, slice(start, min(start + size, length)), row + start)
            if not calls or not calls[-1].absorb(tile, call_cost):
                calls.append(_AttentionCall(tile))
        row += length
    return calls


class _CachedContext(Context):
    """Attention that writes each layer's keys and values to the cache, and reads them there."""

    def __init__(
        self, decoder: Decoder, cache: Tensor, chunks: Sequence[Chunk], copies: Sequence[PrefixCopy]
    ) -> None:
        self._calls, self._copies = _calls(chunks, decoder.device), copies
        self._cache, self._layers = cache, iter(range(decoder.n_layers))
        self._group = decoder.n_heads // decoder.n_kv_heads
        self._biases: dict[int | None, list[Tensor]] = {}

        # A Packing's rows begin with those that are read.
        is_read = [i >= len(p.tokens) - p.n_read for p in chunks for i in range(len(p.tokens))]
        order = np.argsort(np.logical_not(is_read), kind="stable")
        sizes = [call.n_slots * call.width for call in self._calls]
        cells = np.zeros_like(order)  # each token's place among the calls' padded queries
        for call, start in zip(self._calls, accumulate([0, *sizes]), strict=False):
            for tile in call.tiles:
                first = start + (tile.chunk.slot - call.first) * call.width
                cells[tile.row : tile.row + tile.width] = range(first, first + tile.width)
        columns = [
            [token for chunk in chunks for token in chunk.tokens],
            np.concatenate([chunk.positions[chunk.start :] for chunk in chunks]),
            [chunk.slot for chunk in chunks for _ in chunk.tokens],
            [entry for chunk in chunks for entry in range(chunk.start, len(chunk.positions))],
            cells,
        ]
        table = torch.from_numpy(np.array(columns)[:, order].copy()).to(decoder.device)
        tokens, positions, self._slots, self._entries, self._cells = table
        read = torch.arange(max(sum(is_read), 1), device=decoder.device)
        packing = Packing(tokens, positions, read[:, None], self._cells, positions[read])
        super().__init__(packing, angles := decoder.angles(positions))
        self._turn = angles and [both_halves.chunk(2, dim=1)[0] for both_halves in angles]

        # A group's heads count as further queries, so that their keys are fetched once.
        heads = (decoder.n_kv_heads, decoder.d_head)
        self._queries = cache.new_zeros(sum(sizes), self._group, *heads)
        self._operands = [
            (
                queries.view(call.n_slots, -1, *heads).transpose(1, 2),
                *(
                    half[:, call.first : call.first + call.n_slots, :, : call.n_keys].unbind()
                    for half in cache
                ),
            )
            for call, queries in zip(self._calls, self._queries.split(sizes), strict=True)
        ]

    def prepare(self, x: Tensor, norm: Norm | None) -> Tensor:
        """Rotate in place, which halves the passes over memory, since no gradient is needed."""
        x = norm(x) if norm else x
        if self._turn is not None:
            cos, sin = self._turn
            first, second = x[..., : 2 * cos.shape[1]].chunk(2, dim=-1)
            carried = first * sin
            first.mul_(cos).addcmul_(second, sin, value=-1)
            torch.addcmul(carried, second, cos, out=second)
        return x

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        layer = next(self._layers)
        cache = self._cache[:, layer]  # [2, slots, kv_heads, entries, d_head]
        for half, new in zip(cache, (self.prepare(k, attention.k_norm), v), strict=True):
            half[self._slots, :, self._entries] = new.transpose(0, 1)
        for source, target, length in self._copies:
            cache[:, target, :, :length] = cache[:, source, :, :length]
        grouped = self.prepare(q, attention.q_norm).unflatten(0, (-1, self._group))
        self._queries[self._cells] = grouped.permute(2, 1, 0, 3)
        parts = [
            _attend(attention, queries, keys[layer], values[layer], bias)
            .transpose(1, 2)
            .flatten(0, 1)
            for (queries, keys, values), bias in zip(
                self._operands, self._bias(attention.window), strict=True
            )
        ]
        z = torch.cat(parts).view_as(self._queries).transpose(1, 2).index_select(0, self._cells)
        return z.flatten(1, 2).transpose(0, 1)

    def _bias(self, window: int | None) -> list[Tensor]:
        """For each call, [slots, 1, width * group, keys]: minus infinity where it may not look."""
        if window not in self._biases:
            self._biases[window] = []
            for call in self._calls:
                visible = torch.from_numpy(call.visible(window)).to(self._cache.device)
                bias = torch.where(visible, 0.0, -torch.inf).to(self._cache.dtype)
                self._biases[window].append(bias.repeat_interleave(self._group, dim=1)[:, None])
        return self._biases[window]


def _attend(attention: Attention, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    if attention.cap is None:
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=attention.scale)
    scores = soft_cap(q @ k.mT * attention.scale, attention.cap) + bias
    return scores.softmax(-1, dtype=wide(q.dtype)).to(q.dtype) @ v


@dataclass(frozen=True)
class _PackedLinear(Linear):
    product: Product = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def packed(decoder: Decoder) -> Decoder:
    """Copy the weights into the CPU kernel's layout, if there is one and memory allows."""
    if decoder.n_bytes > available_memory() // 3:
        return decoder
    return replace(
        decoder,
        blocks=[_packed_block(block) for block in decoder.blocks],
        unembedding=_packed_linear(decoder.unembedding),
    )


def _packed_linear(part: Linear) -> Linear:
    product = prepacked(part.weight, part.bias)
    return _PackedLinear(part.weight, part.bias, product=product) if product else part


def _packed_block(block: Block) -> Block:
    parts, mlp = list(block.qkv.values()), block.mlp
    biases = [part.bias for part in parts if part.bias is not None]
    weight = torch.cat([part.weight for part in parts])  # [heads of q, k and v, d_head, d_model]
    product = prepacked(weight.flatten(0, 1), torch.cat(biases).flatten() if biases else None)
    if product is None:
        return block
    n_heads, d_head = [len(part.weight) for part in parts], weight.shape[1]
    return replace(
        block,
        fused_qkv=lambda x: product(x).view(len(x), -1, d_head).transpose(0, 1).split(n_heads),
        out=_packed_linear(block.out),
        mlp=replace(
            mlp,
            up=_packed_linear(mlp.up),
            down=_packed_linear(mlp.down),
            gate=mlp.gate and _packed_linear(mlp.gate),
        ),
    )
