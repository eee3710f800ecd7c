"""Random draws that give the same starter rows on every machine."""

import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Draws:
    """Built on `random()` alone, the one method promised to stay the same across Pythons."""

    def __init__(self, seed: str, secret: int | None = None) -> None:
        self._random = random.Random(seed if secret is None else f"{seed}/{secret}").random

    def one(self, items: Sequence[T]) -> T:
        return items[int(self._random() * len(items))]

    def several(self, items: Iterable[T], count: int) -> list[T]:
        return sorted(items, key=lambda _: self._random())[:count]
