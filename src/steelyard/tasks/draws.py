"""The words of the starter data, and random draws that are the same on every machine."""

import random
import tomllib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import TypeVar

T = TypeVar("T")

STARTER = tomllib.loads(files("steelyard.tasks").joinpath("starter.toml").read_text("utf-8"))
"""Each task's templates and word lists, most of them by split."""


class Draws:
    """A seeded generator built on `random()`, the one method that is stable across Pythons."""

    def __init__(self, seed: str, secret: int | None = None) -> None:
        self._random = random.Random(seed if secret is None else f"{seed}/{secret}").random

    def one(self, items: Sequence[T]) -> T:
        """Draw one item."""
        return items[int(self._random() * len(items))]

    def several(self, items: Iterable[T], count: int) -> list[T]:
        """Draw `count` different items."""
        return sorted(items, key=lambda _: self._random())[:count]
