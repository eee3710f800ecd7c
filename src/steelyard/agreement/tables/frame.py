"""Cells under a header, before anything is known of what they mean."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self

from steelyard.agreement.tables.cells import is_missing, is_text
from steelyard.core.pasted import visible
from steelyard.core.rows import Sheet

LEAST_NUMBERS = 0.2
"""With this share of numbers a column holds scores, and its text is a mistake."""
_SAMPLE = 100


@dataclass(frozen=True)
class Frame:
    sheet: Sheet
    names: list[str]
    columns: list[Sequence[str]]
    lines: list[int]
    """Each row's number in the file."""
    say: Callable[[str], None]
    """Takes note of something that was inferred."""

    def place(self, row: int) -> str:
        return self.sheet.place(self.lines[row])

    def texts(self, column: int) -> list[str]:
        """The cells less their markup."""
        seen = {cell: visible(cell) for cell in set(self.columns[column])}
        return [seen[cell] for cell in self.columns[column]]

    def kind(self, column: int) -> str:
        """`numbers`, `text` or `empty`, by the first cells that hold something."""
        cells = (cell for cell in self.columns[column] if cell and not is_missing(cell))
        sample = list(islice(cells, _SAMPLE))
        texts = list(filter(is_text, sample))
        if len(texts) == len(sample):
            return "text" if sample else "empty"
        # One word again and again among numbers is someone's way of writing a gap.
        few = len(texts) <= (1 - LEAST_NUMBERS) * len(sample) or len(set(texts)) <= 2
        return "numbers" if few else "text"

    def keep(self, rows: Sequence[int]) -> Self:
        if len(rows) == len(self.lines):
            return self
        columns: list[Sequence[str]] = [[column[row] for row in rows] for column in self.columns]
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])
