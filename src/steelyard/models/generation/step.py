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
from steelyard.models.layers import Linear, Norm, soft_cap, wide
from steelyard.models.matmul import Product, prepacked
from steelyard.models.memory import available_memory

# What one more call of the attention kernel costs, in pairs of a query and a key.
_CALL_COST = {"cpu": 400}
_ACCELERATOR_CALL_COST = 200_000
_CPU_TILE_ROWS = 64


@dataclass(frozen=True)
class Piece:
    """Tokens to be added to a slot. A slot's entries may form a tree, so each says what it sees."""

    slot: int
    tokens: Sequence[int]
    positions: NDArray[np.int64]  # [entries]: in the text, of the slot's entries, these last
    sees: NDArray[np.bool_]  # [tokens, entries]
    n_read: int
    """How many of the last tokens have logits that are wanted."""

    @property
    def start(self) -> int:
        return len(self.positions) - len(self.tokens)


class Copy(NamedTuple):
    """The first entries of one slot, given to another. They may be computed in the same step."""

    source: int
    target: int
    length: int


class _Tile(NamedTuple):
    """Some rows of a piece."""

    piece: Piece
    rows: slice
    row: int
    """Of the first among all the step's tokens."""

    @property
    def width(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def n_keys(self) -> int:
        return self.piece.start + self.rows.stop


class _Call:
    """Tiles of nearby slots that attend together, padded to the widest and the longest."""

    def __init__(self, tile: _Tile) -> None:
        self.tiles, self.width, self.n_keys = [tile], tile.width, tile.n_keys
        self.first, self.n_slots = tile.piece.slot, 1

    def absorb(self, tile: _Tile, call_cost: int) -> bool:
        """Take the tile in if the padding costs less than a call of its own."""
        n_slots = tile.piece.slot - self.first + 1
        width, n_keys = max(self.width, tile.width), max(self.n_keys, tile.n_keys)
        apart = _cost(self.n_slots, self.width, self.n_keys) + _cost(1, tile.width, tile.n_keys)
        if n_slots == self.n_slots or _cost(n_slots, width, n_keys) > apart + call_cost:
            return False
        self.tiles.append(tile)
        self.n_slots, self.width, self.n_keys = n_slots, width, n_keys
        return True

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        """[slots, width, keys]. Padding sees every key, so that its softmax is finite."""
        visible = np.ones((self.n_slots, self.width, self.n_keys), dtype=np.bool_)
        for tile in self.tiles:
            piece, own = tile.piece, visible[tile.piece.slot - self.first, : tile.width]
            own[:, : tile.n_keys], own[:, tile.n_keys :] = piece.sees[tile.rows, : tile.n_keys], 0
            if window is not None:
                distance = piece.positions[piece.start :][tile.rows, None] - piece.positions
                own[:, : tile.n_keys] &= distance[:, : tile.n_keys] < window
        return visible


def _cost(n_slots: int, width: int, n_keys: int) -> int:
    return n_slots * (width + 4) * n_keys  # fetching a key costs about as much as four uses of it


def _calls(pieces: Sequence[Piece], device: torch.device) -> list[_Call]:
    call_cost = _CALL_COST.get(device.type, _ACCELERATOR_CALL_COST)
    calls: list[_Call] = []
    row = 0
    for piece in pieces:
        # Early rows of a prompt see few keys, and a CPU's kernel would go through all of them.
        length = len(piece.tokens)
        size = _CPU_TILE_ROWS if device.type == "cpu" else length
        for start in range(0, length, size):
            tile = _Tile(piece, slice(start, min(start + size, length)), row + start)
            if not calls or not calls[-1].absorb(tile, call_cost):
                calls.append(_Call(tile))
        row += length
    return calls


class _Step(Context):
    """Attention that writes each layer's keys and values to the cache, and reads them there."""

    def __init__(
        self, decoder: Decoder, cache: Tensor, pieces: Sequence[Piece], copies: Sequence[Copy]
    ) -> None:
        self._calls, self._copies = _calls(pieces, decoder.device), copies
        self._cache, self._layers = cache, iter(range(decoder.n_layers))
        self._group = decoder.n_heads // decoder.n_kv_heads
        self._biases: dict[int | None, list[Tensor]] = {}

        # A Packing's rows begin with those that are read.
        is_read = [i >= len(p.tokens) - p.n_read for p in pieces for i in range(len(p.tokens))]
        order = np.argsort(np.logical_not(is_read), kind="stable")
        sizes = [call.n_slots * call.width for call in self._calls]
        cells = np.zeros_like(order)  # each token's place among the calls' padded queries
        for call, start in zip(self._calls, accumulate([0, *sizes]), strict=False):
            for tile in call.tiles:
                first = start + (tile.piece.slot - call.first) * call.width
                cells[tile.row : tile.row + tile.width] = range(first, first + tile.width)
        columns = [
            [token for piece in pieces for token in piece.tokens],
            np.concatenate([piece.positions[piece.start :] for piece in pieces]),
            [piece.slot for piece in pieces for _ in piece.tokens],
            [entry for piece in pieces for entry in range(piece.start, len(piece.positions))],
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
        """Turns in place, with half the passes over memory, since no gradient is wanted."""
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


def run_step(
    decoder: Decoder, cache: Tensor, pieces: Sequence[Piece], copies: Sequence[Copy]
) -> Tensor:
    """The final residual of the tokens that are read. The pieces are in the order of their slots.

    `cache` is [2, layers, slots, kv_heads, entries, d_head]: keys, then values.
    """
    residual = decoder.forward(_Step(decoder, cache, pieces, copies), last_only=True)
    return residual[: sum(piece.n_read for piece in pieces)]


@dataclass(frozen=True)
class _Packed(Linear):
    product: Product = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def packed(decoder: Decoder) -> Decoder:
    """The decoder as it is where there is no such layout, or no memory to spare for a copy."""
    if decoder.n_bytes > available_memory() // 3:
        return decoder
    return replace(
        decoder,
        blocks=[_block(block) for block in decoder.blocks],
        unembedding=_linear(decoder.unembedding),
    )


def _linear(part: Linear) -> Linear:
    product = prepacked(part.weight, part.bias)
    return _Packed(part.weight, part.bias, product=product) if product else part


def _block(block: Block) -> Block:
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
        out=_linear(block.out),
        mlp=replace(
            mlp, up=_linear(mlp.up), down=_linear(mlp.down), gate=mlp.gate and _linear(mlp.gate)
        ),
    )
