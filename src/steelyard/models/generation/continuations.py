"""The exact probability that a local model's reply begins in a given way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Continuations:
    """Several beginnings of the reply to one prompt. Probabilities are natural logarithms."""

    tokens: list[Tokens]
    """Two texts may come to the same tokens. Count those once in a sum."""
    log_probability: NDArray[np.float64]  # [continuations]
    following: NDArray[np.float32]  # [continuations, vocabulary]
    """The distribution of the token after each."""
    as_word: NDArray[np.float64]  # [continuations]
    """That of the continuation and then the end of the reply or of a word: no letter or digit."""

    @classmethod
    def of(
        cls,
        tokens: Sequence[Tokens],
        after: dict[Tokens, NDArray[np.float32]],
        ends_word: NDArray[np.bool_],
    ) -> Self:
        """From the next token's distribution `after` each beginning of each continuation."""
        own = np.array(
            [sum(float(after[one[:i]][token]) for i, token in enumerate(one)) for one in tokens],
            dtype=np.float64,
        )
        following = np.stack([after[one] for one in tokens])
        ending = np.exp(following[:, : len(ends_word)]) @ ends_word.astype(np.float32)
        with np.errstate(divide="ignore"):
            return cls(list(tokens), own, following, own + np.log(ending.clip(max=1)))
