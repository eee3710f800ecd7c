"""One pass of the decoder over new tokens of many texts, each with a slot in one cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from steelyard.models.attention import Attention, Context, KeysValues, Packing, Rotary
from steelyard.models.decoder import Decoder
from steelyard.models.kernels import calls
from steelyard.models.layers import soft_cap

# What one more call of the attention kernel costs, in pairs of a query and a key.
_CALL_COST = {"cpu": 400}
_ACCELERATOR_CALL_COST = 200_000
_CPU_TILE_ROWS = 32
# With slopes each head has its own bias, and a whole step's would be too large for one call.
_MOST_SLOPED_ROWS = 12

_Kernel = Callable[[Attention, int], Tensor]
"""Attends in a layer, and gives a result for each query: [cells, kv_heads, group, d_head]."""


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


def sent(numbers: NDArray[Any], device: torch.device) -> Tensor:
    """Copy numbers to a device. CUDA takes them at once, without finishing its work first."""
    return torch.from_numpy(numbers).to(device, non_blocking=device.type == "cuda")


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


def _tiles(chunks: Sequence[Chunk], device: torch.device) -> Iterator[_Tile]:
    row = 0
    for chunk in chunks:
        # Early rows of a prompt see few keys, and a CPU's kernel would go through all of them.
        length = len(chunk.tokens)
        size = _CPU_TILE_ROWS if device.type == "cpu" else length
        for start in range(0, length, size):
            yield _Tile(chunk, slice(start, min(start + size, length)), row + start)
        row += length


class _Call(ABC):
    """Attention for some tiles at once. Their queries lie in `n_cells` cells, some of them padding.

    A group's heads count as further queries, so that their keys are fetched once.
    """

    tiles: dict[int, _Tile]  # by the cell of their first token
    n_cells: int
    n_keys: int

    @abstractmethod
    def kernel(
        self, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> _Kernel:
        """Prepare for all layers with this window and these slopes.

        `queries` is [cells, kv_heads, group, d_head], and each layer fills it anew. The keys and
        the values are [layers, slots, kv_heads, entries, d_head].
        """

    def _bias(self, attention: Attention, like: Tensor) -> Tensor:
        """Return what the scores gain, [cells, kv_heads or 1, group or 1, keys]."""
        visible = np.ones((self.n_cells, self.n_keys), dtype=np.bool_)  # keeps padding finite
        for cell, tile in self.tiles.items():
            rows = visible[cell : cell + tile.width]
            rows[:, : tile.n_keys] = tile.chunk.visible[tile.rows, : tile.n_keys]
            rows[:, tile.n_keys :] = False
        if attention.window is not None:
            visible &= self._distances() < attention.window
        bias = torch.where(sent(visible, like.device), 0.0, -torch.inf)
        bias = bias[:, None, None]
        if attention.slopes is not None:
            distances = sent(self._distances(), like.device)[:, None, None]
            bias = bias - attention.slopes.view(*like.shape[1:3], 1) * distances
        return bias.to(like.dtype)

    def _distances(self) -> NDArray[np.int32]:
        """Return how many tokens each key lies before each query, [cells, keys]."""
        distances = np.zeros((self.n_cells, self.n_keys), dtype=np.int32)
        for cell, tile in self.tiles.items():
            positions, start = tile.chunk.positions, tile.chunk.start
            rows = distances[cell : cell + tile.width, : tile.n_keys]
            rows[:] = positions[start:][tile.rows, None] - positions[: tile.n_keys]
        return distances


class _MatrixCall(_Call):
    """Tiles of nearby slots, padded to a common shape."""

    def __init__(self, tiles: Sequence[_Tile]) -> None:
        self._slots = slice(tiles[0].chunk.slot, tiles[-1].chunk.slot + 1)
        self._width = max(tile.width for tile in tiles)
        self.tiles = {(t.chunk.slot - self._slots.start) * self._width: t for t in tiles}
        self.n_cells, self.n_keys = max(self.tiles) + self._width, max(t.n_keys for t in tiles)

    def kernel(
        self, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> _Kernel:
        def by_slot(x: Tensor) -> Tensor:  # to [slots, kv_heads, width, group, ...]
            return x.unflatten(0, (-1, self._width)).transpose(1, 2)

        rows = (self._width, queries.shape[2])
        bias = by_slot(self._bias(attention, queries))
        mask = bias.expand(-1, -1, *rows, -1).flatten(2, 3)
        ks, vs = (half[:, self._slots, :, : self.n_keys].unbind() for half in (keys, values))
        queries = by_slot(queries)

        def attend(attention: Attention, layer: int) -> Tensor:
            q, k, v = queries.flatten(2, 3), ks[layer], vs[layer]
            if attention.cap is None and attention.sinks is None:
                z = functional.scaled_dot_product_attention(q, k, v, mask, scale=attention.scale)
            else:
                z = _pattern(attention, (q @ k.mT).unflatten(2, rows), bias).flatten(2, 3) @ v
            return z.unflatten(2, rows).transpose(1, 2).flatten(0, 1)

        return attend


def _matrix_calls(tiles: Iterable[_Tile], device: torch.device) -> list[_Call]:
    """Let a tile join the one before it if the padding costs less than a separate call."""
    call_cost = _CALL_COST.get(device.type, _ACCELERATOR_CALL_COST)
    groups: list[list[_Tile]] = []
    shape = (0, 0, 0)  # of the last call: slots, width and keys
    for tile in tiles:
        alone = (1, tile.width, tile.n_keys)
        n_slots = tile.chunk.slot - groups[-1][0].chunk.slot + 1 if groups else 0
        joined = (n_slots, max(shape[1], tile.width), max(shape[2], tile.n_keys))
        if n_slots == shape[0] or _cost(*joined) > _cost(*shape) + _cost(*alone) + call_cost:
            groups.append([])
            joined = alone
        groups[-1].append(tile)
        shape = joined
    return [_MatrixCall(group) for group in groups]


def _cost(n_slots: int, width: int, n_keys: int) -> int:
    return n_slots * (width + 4) * n_keys  # fetching a key costs about as much as four uses of it


class _CompiledCall(_Call):
    """Tiles of any slots, with no padding, for the compiled kernel."""

    def __init__(self, tiles: Sequence[_Tile]) -> None:
        *cells, self.n_cells = accumulate([0, *(tile.width for tile in tiles)])
        self.tiles = dict(zip(cells, tiles, strict=True))
        self.n_keys = max(tile.n_keys for tile in tiles)

    def kernel(
        self, attention: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> _Kernel:
        tiles = [calls.Tile(t.chunk.slot, at, t.width, t.n_keys) for at, t in self.tiles.items()]
        bias = self._bias(attention, queries).flatten(1, 2)
        attend = calls.attention(tiles, queries, keys, values, bias)
        return lambda attention, layer: attend(
            layer, attention.scale, attention.cap, attention.sinks
        )


def _calls(decoder: Decoder, cache: Tensor, chunks: Sequence[Chunk]) -> list[_Call]:
    """Share a step's tiles between the compiled kernel and torch's."""
    tiles, most_rows = list(_tiles(chunks, decoder.device)), 0
    if calls.takes(cache):
        has_slopes = any(block.attention.slopes is not None for block in decoder.blocks)
        most_rows = _MOST_SLOPED_ROWS if has_slopes else _CPU_TILE_ROWS
    planned = _matrix_calls((tile for tile in tiles if tile.width > most_rows), decoder.device)
    if narrow := [tile for tile in tiles if tile.width <= most_rows]:
        planned.append(_CompiledCall(narrow))
    return planned


def _pattern(attention: Attention, products: Tensor, bias: Tensor) -> Tensor:
    """Turn the products of queries and keys [..., kv_heads, cells, group, keys] into weights."""
    if attention.cap is None:
        scores = torch.add(bias, products, alpha=attention.scale, out=products)
    else:
        scores = soft_cap(products * attention.scale, attention.cap) + bias
    sinks = attention.sinks
    return attention.pattern(
        scores, sinks if sinks is None else sinks.view(-1, 1, scores.shape[-2], 1)
    )


class _CachedContext(Context):
    """Attention that writes each layer's keys and values to the cache, and reads them there."""

    def __init__(
        self, decoder: Decoder, cache: Tensor, chunks: Sequence[Chunk], copies: Sequence[PrefixCopy]
    ) -> None:
        self._keys, self._values = cache
        self._calls = _calls(decoder, cache, chunks)
        self._kernels: dict[tuple[int | None, bool], list[_Kernel]] = {}
        self._turns: dict[Rotary, Tensor] = {}
        self._copies, self._layers = copies, iter(range(decoder.n_layers))

        # A Packing's rows begin with those that are read.
        is_read = [i >= len(p.tokens) - p.n_read for p in chunks for i in range(len(p.tokens))]
        order = np.argsort(np.logical_not(is_read), kind="stable")
        self._sizes = [call.n_cells for call in self._calls]
        cells = np.zeros_like(order)  # each token's place among the calls' padded queries
        for call, start in zip(self._calls, accumulate([0, *self._sizes]), strict=False):
            for cell, tile in call.tiles.items():
                cells[tile.row : tile.row + tile.width] = np.arange(tile.width) + start + cell
        columns = [
            [token for chunk in chunks for token in chunk.tokens],
            np.concatenate([chunk.positions[chunk.start :] for chunk in chunks]),
            [chunk.slot for chunk in chunks for _ in chunk.tokens],
            [entry for chunk in chunks for entry in range(chunk.start, len(chunk.positions))],
            cells,
        ]
        table = sent(np.array(columns)[:, order].copy(), decoder.device)
        tokens, positions, self._slots, self._entries, self._cells = table
        read = torch.arange(max(sum(is_read), 1), device=decoder.device)
        packing = Packing(tokens, positions, read[:, None], self._cells, positions[read])
        super().__init__(packing)
        self._queries = cache.new_zeros(sum(self._sizes), decoder.n_heads, decoder.d_head)

    def turn(self, x: Tensor, rotary: Rotary, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate in place, which halves the passes over memory, since no gradient is needed."""
        if rotary.interleaved and x.is_cpu and x.dtype == torch.float32 and x.shape[-1] % 2 == 0:
            if rotary not in self._turns:
                self._turns[rotary] = torch.complex(cos, sin)
            x[..., : 2 * cos.shape[1]].view(torch.complex64).mul_(self._turns[rotary])
            return x
        first, second = rotary.pairs(x, cos.shape[1])
        carried = first * sin
        first.mul_(cos).addcmul_(second, sin, value=-1)
        torch.addcmul(carried, second, cos, out=second)
        return x

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        layer = next(self._layers)
        k = self.prepare(k, attention, attention.k_norm)
        for half, new in ((self._keys[layer], k), (self._values[layer], v)):
            half[self._slots, :, self._entries] = new.transpose(0, 1)
            for source, target, length in self._copies:
                half[target, :, :length] = half[source, :, :length]
        q = self.prepare(q, attention, attention.q_norm)
        self._queries.index_copy_(0, self._cells, q.transpose(0, 1))
        if (kind := (attention.window, attention.slopes is None)) not in self._kernels:
            shares = self._queries.unflatten(1, (len(k), -1)).split(self._sizes)
            self._kernels[kind] = [
                call.kernel(attention, queries, self._keys, self._values)
                for call, queries in zip(self._calls, shares, strict=True)
            ]
        parts = [kernel(attention, layer) for kernel in self._kernels[kind]]
        z = parts[0] if len(parts) == 1 else torch.cat(parts)
        return z.index_select(0, self._cells).flatten(1, 2).transpose(0, 1)
