"""Token sequences packed into rows without padding, and causal attention over those rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from steelyard.models.layers import Norm, soft_cap, wide


@dataclass(frozen=True)
class Packing:
    """Everything but attention works on the rows; attention lays them out on `grid`.

    Row b is the last token of sequence b, so `x[:n_sequences]` is where answers are read.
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
    ) -> Self:
        """Pack whole sequences, sharing the rows of common prefixes, or each from its start on."""
        share = starts is None
        starts = [0] * len(sequences) if starts is None else starts
        width = max(len(tokens) - start for tokens, start in zip(sequences, starts, strict=True))
        rows: list[tuple[int, int, int]] = [(0, 0, 0)] * len(sequences)  # token, position, cell
        children: dict[tuple[int, int], int] = {}  # a trie: (row before, token) -> row
        grid = []
        for b, (tokens, start) in enumerate(zip(sequences, starts, strict=True)):
            path: list[int] = []
            for position in range(start, len(tokens) - 1):
                step = (path[-1] if path else -1, tokens[position])
                row = children.setdefault(step, len(rows)) if share else len(rows)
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
        """With n copies in place of each sequence, and so of each row."""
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
        """For each row, the row of `whole` that is at the same position of the same sequence."""
        return whole.grid[self.cells // self.grid.shape[1], self.positions]


class KeysValues(NamedTuple):
    """One layer's cache of the tokens before a Packing's rows. The keys are ready to use."""

    keys: Tensor  # [kv_heads, sequences, d_head, length]
    values: Tensor  # [kv_heads, sequences, length, d_head]


@dataclass(frozen=True)
class Attention:
    scale: float
    cap: float | None = None
    window: int | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    """Both act on each head's own coordinates, before the rotary embedding."""


class Context:
    """What attention needs to know about a batch: who sees whom, and at which angle."""

    def __init__(
        self,
        packing: Packing,
        angles: tuple[Tensor, Tensor] | None,
        past: list[KeysValues] | None = None,
    ) -> None:
        self.packing = packing
        self.past = past
        self._angles = angles  # cos and sin, [rows, the leading coordinates of a head that turn]
        self._masks: dict[int | None, Tensor] = {}

    def prepare(self, x: Tensor, norm: Norm | None) -> Tensor:
        """Queries or keys [heads, rows, d_head] after their norm and the rotary embedding."""
        x = norm(x) if norm else x
        if self._angles is None:
            return x
        cos, sin = self._angles
        turning, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
        first, second = turning.chunk(2, dim=-1)
        turned = turning * cos + torch.cat([-second, first], dim=-1) * sin
        return torch.cat([turned, rest], dim=-1) if rest.numel() else turned

    def keys(self, k: Tensor, attention: Attention, grid: Tensor) -> Tensor:
        """As `KeysValues` holds them. Small products are three times faster in that order."""
        return on_grid(self.prepare(k, attention.k_norm), grid).mT.contiguous()

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        """Attention-weighted values [heads, rows, d_head] from q, k and v as projected.

        k, v and `past` may each have fewer heads than q, one for each group of queries.
        """
        grid = self.packing.grid
        q = on_grid(self.prepare(q, attention.q_norm) * attention.scale, grid)
        parts = [KeysValues(self.keys(k, attention, grid), on_grid(v, grid))]
        if past is not None:
            parts.insert(0, past)
        # The scores are joined, not the keys: that would copy the whole cache on every pass.
        scores = torch.cat([_grouped_product(q, part.keys) for part in parts], dim=-1)
        scores = soft_cap(scores, attention.cap).masked_fill(
            self._hidden(attention.window), -torch.inf
        )
        pattern = scores.softmax(-1, dtype=wide(q.dtype)).to(q.dtype)
        shares = pattern.split([part.values.shape[2] for part in parts], dim=-1)
        z = _grouped_product(shares[-1], parts[-1].values)
        if past is not None:
            z = z + _grouped_product(shares[0], past.values)
        return z.flatten(1, 2).index_select(1, self.packing.cells)

    def _hidden(self, window: int | None) -> Tensor:
        """[sequences, queries, cached + own keys]: true where a query may not look."""
        if window not in self._masks:
            starts = self.packing.starts[:, None]
            n_cached = self.past[0].values.shape[2] if self.past else 0
            own = starts + torch.arange(self.packing.grid.shape[1], device=starts.device)
            cached = torch.arange(n_cached, device=starts.device)
            # The cache's padding is given a position after every query's.
            cached = torch.where(cached < starts, cached, own[:, -1:] + 1)
            distance = own[:, :, None] - torch.cat([cached, own], dim=1)[:, None, :]
            hidden = distance < 0
            self._masks[window] = hidden if window is None else hidden | (distance >= window)
        return self._masks[window]


def on_grid(x: Tensor, grid: Tensor) -> Tensor:
    """x [heads, rows, d_head] laid out as [heads, sequences, width, d_head]."""
    return x.index_select(1, grid.flatten()).unflatten(1, grid.shape)


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """a [heads, sequences, i, j] times b [groups, sequences, j, k], without repeating b."""
    if a.shape[1] != b.shape[1]:  # the copies of a sequence share its cache
        joined = a.reshape(len(a), b.shape[1], -1, a.shape[3])
        return _grouped_product(joined, b).reshape(*a.shape[:3], -1)
    if len(a) == len(b):
        return a @ b
    return torch.einsum("ghsij,gsjk->ghsik", a.unflatten(0, (len(b), -1)), b).flatten(0, 1)
