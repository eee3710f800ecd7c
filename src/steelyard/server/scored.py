"""A Result with all that its board makes of it."""

from collections.abc import Sequence

from pydantic import BaseModel

from steelyard.core.board import Board, Measure
from steelyard.core.result import Result

VERSION = 2
"""Grows when boards measure a Result in another way, so that stored measures are redone."""


class Scored(BaseModel, frozen=True):
    whole: Result
    redacted: Result | None
    """Of a Result on private items."""
    measures: Sequence[Measure]
    conditions: str
    version: int = 1

    @classmethod
    def of(cls, board: Board, result: Result, *, private: bool) -> "Scored":
        return cls(
            whole=result,
            redacted=board.redact(result) if private else None,
            measures=board.measures(result),
            conditions=board.conditions(result),
            version=VERSION,
        )

    @property
    def public(self) -> Result:
        return self.redacted or self.whole
