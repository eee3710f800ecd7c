"""One pass of the decoder over new tokens of many texts, each with a slot in one cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from steelyard.models.attention import Attention, Context, KeysValues, Packing, Rotary
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import MLP, Linear, Product, prepacked, soft_cap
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


@contextmanager
def stepping(device: torch.device) -> Iterator[None]:
    """Set torch's modes for a step of generation.

    cuDNN's attention is left out, since it makes a plan for each shape and the keys keep growing.
    """
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    choice = sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(), torch.autocast(device.type, enabled=False), choice:
        yield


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
        return visible if window is None else visible & (self.distances() < window)

    def distances(self) -> NDArray[np.int32]:
        """Return how many tokens each key lies before each query, [slots, width, keys]."""
        distances = np.zeros((self.n_slots, self.width, self.n_keys), dtype=np.int32)
        for tile in self.tiles:
            positions, start = tile.chunk.positions, tile.chunk.start
            rows = distances[tile.chunk.slot - self.first, : tile.width, : tile.n_keys]
            rows[:] = positions[start:][tile.rows, None] - positions[: tile.n_keys]
        return distances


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
        self._biases: dict[tuple[int | None, bool], list[Tensor]] = {}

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
        super().__init__(packing)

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

    def turn(self, x: Tensor, rotary: Rotary, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate in place, which halves the passes over memory, since no gradient is needed."""
        first, second = rotary.pairs(x, cos.shape[1])
        carried = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        torch.addcmul(carried, second, cos, out=second)
        return x

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        layer = next(self._layers)
        cache = self._cache[:, layer]  # [2, slots, kv_heads, entries, d_head]
        for half, new in zip(cache, (self.prepare(k, attention, attention.k_norm), v), strict=True):
            half[self._slots, :, self._entries] = new.transpose(0, 1)
        for source, target, length in self._copies:
            cache[:, target, :, :length] = cache[:, source, :, :length]
        grouped = self.prepare(q, attention, attention.q_norm).unflatten(0, (-1, self._group))
        self._queries[self._cells] = grouped.permute(2, 1, 0, 3)
        parts = [
            _attend(attention, queries, keys[layer], values[layer], bias)
            .transpose(1, 2)
            .flatten(0, 1)
            for (queries, keys, values), bias in zip(
                self._operands, self._bias(attention), strict=True
            )
        ]
        z = torch.cat(parts).view_as(self._queries).transpose(1, 2).index_select(0, self._cells)
        return z.flatten(1, 2).transpose(0, 1)

    def _bias(self, attention: Attention) -> list[Tensor]:
        """For each call, what its scores gain: [slots, kv_heads or 1, width * group, keys]."""
        key, device = (attention.window, attention.slopes is None), self._cache.device
        if key not in self._biases:
            self._biases[key] = []
            for call in self._calls:
                visible = torch.from_numpy(call.visible(attention.window)).to(device)
                bias = torch.where(visible, 0.0, -torch.inf)[:, None, :, None]
                if attention.slopes is not None:
                    distances = torch.from_numpy(call.distances()).to(device)[:, None, :, None]
                    bias = bias - attention.slopes.view(-1, 1, self._group, 1) * distances
                bias = bias.to(self._cache.dtype).expand(-1, -1, -1, self._group, -1)
                self._biases[key].append(bias.flatten(2, 3))
        return self._biases[key]


def _attend(attention: Attention, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Attend with q [slots, kv_heads, width * group, d_head], a group's heads side by side."""
    if attention.cap is None and attention.sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=attention.scale)
    scores = soft_cap(q @ k.mT * attention.scale, attention.cap) + bias
    if (sinks := attention.sinks) is not None:
        sinks = sinks.view(q.shape[1], -1, 1)  # [kv_heads, group, 1]
        sinks = sinks.repeat(1, q.shape[2] // sinks.shape[1], 1)
    return attention.pattern(scores, sinks) @ v


@dataclass(frozen=True)
class _PackedLinear(Linear):
    product: Product = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        return self.product(x)


def packed(decoder: Decoder) -> Decoder:
    """Copy the weights into the CPU kernel's layout, if there is one and memory allows."""
    if decoder.device.type != "cpu" or decoder.n_bytes > available_memory() // 3:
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
    block = replace(block, out=_packed_linear(block.out))
    if isinstance(mlp := block.mlp, MLP):
        up, down = _packed_linear(mlp.up), _packed_linear(mlp.down)
        gate = mlp.gate and _packed_linear(mlp.gate)
        block = replace(block, mlp=replace(mlp, up=up, down=down, gate=gate))
    parts = list(block.qkv.values())
    biases = [p.weight.new_zeros(p.weight.shape[:2]) if p.bias is None else p.bias for p in parts]
    bias = None if all(part.bias is None for part in parts) else torch.cat(biases).flatten()
    weight = torch.cat([part.weight for part in parts])  # [heads of q, k and v, d_head, d_model]
    if (product := prepacked(weight.flatten(0, 1), bias)) is None:
        return block
    n_heads, d_head = [len(part.weight) for part in parts], weight.shape[1]

    def project(x: Tensor) -> list[Tensor]:
        results = product(x).view(len(x), -1, d_head).transpose(0, 1).split(n_heads)
        return [part.finish(result) for part, result in zip(parts, results, strict=True)]

    return replace(block, fused_qkv=project)
