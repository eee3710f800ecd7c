"""What is done with one prompt in one slot: writing its replies, or scoring its continuations."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steelyard.models.generation.continuations import Tokens
from steelyard.models.generation.engine.drafts import Drafter
from steelyard.models.generation.engine.step import Piece
from steelyard.models.generation.replies import Reply, Writer
from steelyard.models.generation.requests import Response

T = TypeVar("T")

Path = list[int]
"""The entries of a slot that lead from the end of its prompt to a token."""


class Job(ABC, Generic[T]):
    def __init__(self, prompt: Tokens, n_more: int) -> None:
        self.prompt, self.size = prompt, len(prompt) + n_more
        self.is_done = False
        self._slot = self._n_entries = 0
        self._positions: NDArray[np.int64]  # of each entry in its text

    def begin(self, slot: int, n_shared: int) -> None:
        """In a slot that holds the first `n_shared` tokens of the prompt."""
        self._slot, self._n_entries = slot, n_shared
        self._positions = np.arange(self.size, dtype=np.int64)

    @property
    def is_reading(self) -> bool:
        return self._n_entries < len(self.prompt)

    def read_prompt(self, n_rows: int) -> Piece:
        start = self._n_entries
        self._n_entries = end = min(start + n_rows, len(self.prompt))
        sees = np.tri(end - start, end, start, dtype=np.bool_)
        n_read = int(not self.is_reading)
        return Piece(self._slot, self.prompt[start:end], self._positions[:end], sees, n_read)

    def _extend(self, tokens: Sequence[int], paths: Sequence[Path]) -> Piece:
        """The next entries. Each one's path ends in itself."""
        start, self._n_entries = self._n_entries, self._n_entries + len(tokens)
        sees = np.zeros((len(tokens), self._n_entries), dtype=np.bool_)
        sees[:, : len(self.prompt)] = True
        for row, path in enumerate(paths):
            sees[row, path] = True
            self._positions[start + row] = len(self.prompt) + len(path) - 1
        return Piece(self._slot, tokens, self._positions[: self._n_entries], sees, len(tokens))

    @abstractmethod
    def go_on(self) -> Piece:
        """The tokens to compute next, once the prompt is read."""

    @abstractmethod
    def take(self, logits: Sequence[Tensor]) -> Iterator[T]:
        """Use the logits that the last piece asked for, and give whatever is finished."""


@dataclass
class _Branch:
    """Replies that are the same so far."""

    replies: list[Reply]
    path: Path


class Sampling(Job[tuple[int, Response]]):
    """Replies grow as a tree: each step computes one token for each branch, not for each reply."""

    def __init__(self, replies: list[Reply], writer: Writer) -> None:
        super().__init__(replies[0].context, sum(reply.room - 1 for reply in replies))
        self._writer, self._branches = writer, [_Branch(replies, [])]

    def go_on(self) -> Piece:
        for entry, branch in enumerate(self._branches, self._n_entries):
            branch.path = [*branch.path, entry]
        tokens = [branch.replies[0].tokens[-1] for branch in self._branches]
        return self._extend(tokens, [branch.path for branch in self._branches])

    def take(self, logits: Sequence[Tensor]) -> Iterator[tuple[int, Response]]:
        branches, self._branches = self._branches, []
        for branch, row in zip(branches, logits, strict=True):
            forks: dict[int, list[Reply]] = {}
            responses = self._writer.advance(branch.replies, row)
            for reply, response in zip(branch.replies, responses, strict=True):
                if response:
                    yield reply.index, response
                else:
                    forks.setdefault(reply.tokens[-1], []).append(reply)
            self._branches += [_Branch(replies, branch.path) for replies in forks.values()]
        self.is_done = not self._branches


class Greedy(Job[tuple[int, Response]]):
    """Each step computes the reply's last token and a guess at the next few."""

    def __init__(self, reply: Reply, writer: Writer, drafter: Drafter) -> None:
        super().__init__(reply.context, reply.room - 1)
        self._reply, self._writer, self._drafter = reply, writer, drafter
        self._guess: list[int] = []

    def go_on(self) -> Piece:
        text = self._reply.context
        self._guess = self._drafter.guess(text)[: self.size - len(text)]
        tokens, end = [text[-1], *self._guess], len(text) + len(self._guess)
        sees = np.tri(len(tokens), end, len(text) - 1, dtype=np.bool_)
        return Piece(self._slot, tokens, self._positions[:end], sees, len(tokens))

    def take(self, logits: Sequence[Tensor]) -> Iterator[tuple[int, Response]]:
        reply = self._reply
        for row, guessed in zip(logits, [*self._guess, None], strict=True):
            if response := self._writer.advance([reply], row)[0]:
                self.is_done = True
                self._drafter.remember([*reply.prompt.tokens[-2:], *reply.tokens])
                yield reply.index, response
            if response or reply.tokens[-1] != guessed:
                return


class Scoring(Job[tuple[int, dict[Tokens, Tensor]]]):
    """Gives the logits after every beginning of each continuation. Each is computed once."""

    def __init__(self, index: int, prompt: Tokens, continuations: Sequence[Tokens]) -> None:
        self._index = index
        self._beginnings = sorted({c[: n + 1] for c in continuations for n in range(len(c))})
        self._logits: list[Tensor] = []
        super().__init__(prompt, len(self._beginnings))

    def go_on(self) -> Piece:
        paths: dict[Tokens, Path] = {(): []}
        for entry, tokens in enumerate(self._beginnings, len(self.prompt)):
            paths[tokens] = [*paths[tokens[:-1]], entry]
        return self._extend([tokens[-1] for tokens in self._beginnings], list(paths.values())[1:])

    def take(self, logits: Sequence[Tensor]) -> Iterator[tuple[int, dict[Tokens, Tensor]]]:
        self._logits += [row.clone() for row in logits]  # a view would keep the whole step's
        self.is_done = len(self._logits) > len(self._beginnings)
        if self.is_done:
            found, self._logits = self._logits, []
            yield self._index, dict(zip([(), *self._beginnings], found, strict=True))
