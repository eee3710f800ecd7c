"""Token sequences packed into rows without padding, and causal attention over those rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from steelyard.models.layers import Norm, Operation, normed, soft_cap, wide


@dataclass(frozen=True)
class Packing:
    """A batch of sequences as a flat list of rows, one for each distinct token position.

    Everything but attention works on the rows, and attention lays them out on `grid`. Row b is the
    last token of sequence b, so `x[:n_sequences]` is where answers are read.
    """

    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    grid: Tensor  # [sequences, width]: the row at each place; padding repeats the last
    cells: Tensor  # [rows]: a place of each row in the flattened grid
    starts: Tensor  # [sequences]: how many earlier tokens each sequence continues from

    @classmethod
    def of(
        cls,
        sequences: Sequence[Sequence[int]],
        device: torch.device,
        starts: Sequence[int] | None = None,
        groups: Sequence[int] | None = None,
    ) -> Self:
        """Pack whole sequences, sharing the rows of common prefixes, or each from its start on.

        Sequences with a start share rows only with those that have the same number in `groups`.
        """
        groups = groups or ([0] * len(sequences) if starts is None else range(len(sequences)))
        starts = [0] * len(sequences) if starts is None else starts
        width = max(len(tokens) - start for tokens, start in zip(sequences, starts, strict=True))
        rows: list[tuple[int, int, int]] = [(0, 0, 0)] * len(sequences)  # token, position, cell
        children: dict[tuple[int, int], int] = {}  # a trie: (row before, token) -> row
        grid = []
        for b, (tokens, start) in enumerate(zip(sequences, starts, strict=True)):
            path: list[int] = []
            for position in range(start, len(tokens) - 1):
                step = (path[-1] if path else -1 - groups[b], tokens[position])
                row = children.setdefault(step, len(rows))
                if row == len(rows):
                    rows.append((tokens[position], position, b * width + len(path)))
                path.append(row)
            rows[b] = (tokens[-1], len(tokens) - 1, b * width + len(path))
            grid.append(path + [b] * (width - len(path)))
        packed, positions, cells = (torch.tensor(c, device=device) for c in zip(*rows, strict=True))
        return cls(packed, positions, packed.new_tensor(grid), cells, packed.new_tensor(starts))

    @property
    def n_rows(self) -> int:
        return len(self.tokens)

    @property
    def n_sequences(self) -> int:
        return len(self.grid)

    def repeated(self, n: int) -> Self:
        """Return the packing with n copies in place of each sequence, and so of each row."""
        copy, width = torch.arange(n, device=self.grid.device), self.grid.shape[1]
        sequence, place = (self.cells // width)[:, None], (self.cells % width)[:, None]
        return type(self)(
            self.tokens.repeat_interleave(n),
            self.positions.repeat_interleave(n),
            (self.grid[:, None] * n + copy[:, None]).flatten(0, 1),
            ((sequence * n + copy) * width + place).flatten(),
            self.starts.repeat_interleave(n),
        )

    def rows_in(self, whole: "Packing") -> Tensor:
        """For each row, find the row of `whole` at the same position of the same sequence."""
        return whole.grid[self.cells // self.grid.shape[1], self.positions]


class KeysValues(NamedTuple):
    """One layer's cache of the tokens before a Packing's rows. The keys are already rotated."""

    keys: Tensor  # [kv_heads, sequences, d_head, length]
    values: Tensor  # [kv_heads, sequences, length, d_head]


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply a [heads, sequences, i, j] by b [groups, sequences, j, k] without repeating b."""
    if a.shape[1] != b.shape[1]:  # the copies of a sequence share its cache
        joined = a.reshape(len(a), b.shape[1], -1, a.shape[3])
        return _grouped_product(joined, b).reshape(*a.shape[:3], -1)
    if len(a) == len(b):
        return a @ b
    return torch.einsum("ghsij,gsjk->ghsik", a.unflatten(0, (len(b), -1)), b).flatten(0, 1)


def _softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1, dtype=wide(scores.dtype)).to(scores.dtype)


@dataclass(frozen=True)
class Rotary:
    """A rotary position embedding, which turns pairs of each query's and key's coordinates."""

    angles: Callable[[Tensor, torch.dtype], tuple[Tensor, Tensor]]
    """Gives the cosines and the sines [rows, pairs] at some positions [rows]."""
    interleaved: bool = False
    """Whether a pair is two neighbours, as in GPT-J. Llama's lie in the two halves."""

    def pairs(self, x: Tensor, n_pairs: int) -> Sequence[Tensor]:
        """View the first and the second coordinates of the pairs, each [..., pairs]."""
        turning = x[..., : 2 * n_pairs]
        return (turning[..., ::2], turning[..., 1::2]) if self.interleaved else turning.chunk(2, -1)


@dataclass(frozen=True)
class Attention:
    """The settings of one layer's attention."""

    scale: float
    cap: float | None = None
    window: int | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    """Both act on each head's coordinates, before the rotary embedding unless `norms_last`."""
    norms_last: bool = False
    rotary: Rotary | None = None
    slopes: Tensor | None = None
    """ALiBi: how far each head's score falls for each token of distance, [heads]."""
    sinks: Tensor | None = None
    """Each head's score for attending to nothing, [heads]."""
    query_key: Operation = _grouped_product
    softmax: Operation = _softmax
    pattern_value: Operation = _grouped_product

    def select(self, heads: Tensor) -> Self:
        """Keep the settings of only these heads."""
        slopes, sinks = (None if x is None else x[heads] for x in (self.slopes, self.sinks))
        return replace(self, slopes=slopes, sinks=sinks)

    def pattern(self, scores: Tensor, sinks: Tensor | None) -> Tensor:
        """Turn masked scores [..., keys] into weights. `sinks` is broadcast to [..., 1]."""
        if sinks is None:
            return self.softmax(scores)
        sinks = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
        return self.softmax(torch.cat([scores, sinks], dim=-1))[..., :-1]


class Context:
    """The masks, rotary angles and cache that attention needs for one batch."""

    def __init__(self, packing: Packing, past: list[KeysValues] | None = None) -> None:
        self.packing = packing
        self.past = past
        self._angles: dict[Rotary, tuple[Tensor, Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}

    def prepare(self, x: Tensor, attention: Attention, norm: Norm | None) -> Tensor:
        """Apply the norm and the rotary embedding to queries or keys [heads, rows, d_head]."""
        if (rotary := attention.rotary) is None:
            return normed(norm, x)
        if rotary not in self._angles:
            self._angles[rotary] = rotary.angles(self.packing.positions, x.dtype)
        if attention.norms_last:
            return normed(norm, self.turn(x, rotary, *self._angles[rotary]))
        return self.turn(normed(norm, x), rotary, *self._angles[rotary])

    def turn(self, x: Tensor, rotary: Rotary, cos: Tensor, sin: Tensor) -> Tensor:
        """Turn each pair of coordinates by its angle."""
        first, second = rotary.pairs(x, cos.shape[1])
        turned = [first * cos - second * sin, second * cos + first * sin]
        if rotary.interleaved:
            turned = [torch.stack(turned, dim=-1).flatten(-2)]
        rest = x[..., 2 * cos.shape[1] :]
        return torch.cat([*turned, rest] if rest.numel() else turned, dim=-1)

    def keys(self, k: Tensor, attention: Attention, grid: Tensor) -> Tensor:
        """Lay keys out as `KeysValues` does. Small products are three times faster that way."""
        return on_grid(self.prepare(k, attention, attention.k_norm), grid).mT.contiguous()

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        """Compute the attention-weighted values [heads, rows, d_head] from q, k and v.

        k, v and `past` may each have fewer heads than q, one for each group of queries.
        """
        grid = self.packing.grid
        q = on_grid(self.prepare(q, attention, attention.q_norm) * attention.scale, grid)
        parts = [KeysValues(self.keys(k, attention, grid), on_grid(v, grid))]
        if past is not None:
            parts.insert(0, past)
        # The scores are joined, not the keys: that would copy the whole cache on every pass.
        scores = torch.cat([attention.query_key(q, part.keys) for part in parts], dim=-1)
        scores = soft_cap(scores, attention.cap)  # [heads, sequences, queries, keys]
        if attention.slopes is not None:
            scores = scores - (attention.slopes.view(-1, 1, 1, 1) * self._distances).to(q.dtype)
        scores = scores.masked_fill(self._hidden(attention.window), -torch.inf)
        sinks = None if attention.sinks is None else attention.sinks.view(-1, 1, 1, 1)
        shares = attention.pattern(scores, sinks).split([p.values.shape[2] for p in parts], dim=-1)
        z = attention.pattern_value(shares[-1], parts[-1].values)
        if past is not None:
            z = z + attention.pattern_value(shares[0], past.values)
        return z.flatten(1, 2).index_select(1, self.packing.cells)

    def _hidden(self, window: int | None) -> Tensor:
        """Return the mask [sequences, queries, cached + new keys]: true where a key is hidden."""
        if window not in self._masks:
            hidden = self._distances < 0
            self._masks[window] = hidden if window is None else hidden | (self._distances >= window)
        return self._masks[window]

    @cached_property
    def _distances(self) -> Tensor:
        """How many tokens each key lies before each query, [sequences, queries, keys]."""
        starts = self.packing.starts[:, None]
        n_cached = self.past[0].values.shape[2] if self.past else 0
        new = starts + torch.arange(self.packing.grid.shape[1], device=starts.device)
        cached = torch.arange(n_cached, device=starts.device)
        # The cache's padding is given a position after every query's.
        cached = torch.where(cached < starts, cached, new[:, -1:] + 1)
        return new.int()[:, :, None] - torch.cat([cached, new], dim=1).int()[:, None, :]


def on_grid(x: Tensor, grid: Tensor) -> Tensor:
    """Lay x [heads, rows, d_head] out as [heads, sequences, width, d_head]."""
    return x.index_select(1, grid.flatten()).unflatten(1, grid.shape)
