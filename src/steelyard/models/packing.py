"""A batch of token sequences as rows without padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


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
