"""Continuous batching: deciding which tokens of which replies each step of the decoder computes.

The key-value cache has a fixed number of slots, each holding one prompt and what follows it. A job
fills a slot: a greedy reply, a prompt's samples, or continuations to score. A step advances the
jobs that are under way, and fills its remaining rows with the prompts of new ones.

Jobs start in the sorted order of their prompts. Any prefix that a prompt shares with an earlier one
is then shared with the one just before it, and is copied from that one's slot.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.decoder import Decoder
from steelyard.models.generation.backend import UNDER_WAY, Response, Tokens
from steelyard.models.generation.packing import packed
from steelyard.models.generation.sampling import Reply, Writer, choose
from steelyard.models.generation.step import Chunk, PrefixCopy, run_step, stepping
from steelyard.models.memory import is_out_of_memory, not_even_one, zeros

CPU_ROWS, ACCELERATOR_ROWS = 512, 2048  # tokens in one step
_CPU_SLOTS, _ACCELERATOR_SLOTS = 64, 256
_LOGIT_ROWS = 128  # rows whose logits are held at once
_TREE_ENTRIES = 8192  # every branch's attention goes through the whole tree
_SIZE_SPREAD = 4  # slots are all one size, so jobs of very different sizes run apart

_SHORTEST_MATCH = 3
_LONGEST_DRAFT = 12
_REMEMBERED_TOKENS = 20_000

SHORTER = "a lower limit of new tokens"  # advice when memory is short

T = TypeVar("T")
Item = TypeVar("Item")

EntryPath = list[int]
"""The entries of a slot that lead from the end of its prompt to a token."""


class Reading(NamedTuple):
    """The logits after one token, and the next token that each of their readers chose."""

    logits: Tensor
    tokens: list[int]


class SlotJob(ABC, Generic[T]):
    """The work on one prompt, which occupies one slot of the cache until it is done."""

    def __init__(self, prompt: Tokens, n_more: int) -> None:
        self.prompt, self.size = prompt, len(prompt) + n_more
        self.is_done = False
        self._slot = self._n_entries = self._n_shared = 0
        self._positions: NDArray[np.int64]  # each entry's position in its text

    def begin(self, slot: int, n_shared: int) -> None:
        """Start in a slot that already holds the first `n_shared` tokens of the prompt."""
        self._slot, self._n_entries, self._n_shared = slot, n_shared, n_shared
        self._positions = np.arange(self.size, dtype=np.int64)

    @property
    def is_reading(self) -> bool:
        return self._n_entries < len(self.prompt)

    @property
    def unfinished(self) -> Sequence[Reply]:
        """The replies that it is still writing."""
        return ()

    def shares_done(self) -> float:
        """Sum, over the unfinished replies, the share of their tokens that has been computed."""
        if not (replies := self.unfinished):
            return 0
        read, to_read = (
            (n - self._n_shared) / len(replies)
            for n in (min(self._n_entries, len(self.prompt)), len(self.prompt))
        )
        return sum((read + len(r.tokens)) / (to_read + r.round_end) for r in replies)

    def read_prompt(self, n_rows: int) -> Chunk:
        """Return the prompt's next tokens to compute, at most `n_rows` of them."""
        start = self._n_entries
        self._n_entries = end = min(start + n_rows, len(self.prompt))
        visible = np.tri(end - start, end, start, dtype=np.bool_)
        n_read = int(not self.is_reading)
        return Chunk(self._slot, self.prompt[start:end], self._positions[:end], visible, n_read)

    def _extend(self, tokens: Sequence[int], paths: Sequence[EntryPath]) -> Chunk:
        """Append tokens to the slot. Each one's path ends with its own entry."""
        start, self._n_entries = self._n_entries, self._n_entries + len(tokens)
        visible = np.zeros((len(tokens), self._n_entries), dtype=np.bool_)
        visible[:, : len(self.prompt)] = True
        for row, path in enumerate(paths):
            visible[row, path] = True
            self._positions[start + row] = len(self.prompt) + len(path) - 1
        return Chunk(self._slot, tokens, self._positions[: self._n_entries], visible, len(tokens))

    @abstractmethod
    def next_chunk(self, n_rows: int) -> Chunk:
        """Return the next tokens to compute after the prompt, within `n_rows` if it can."""

    def readers(self, n_read: int) -> Sequence[Sequence[Reply]]:
        """For each row of logits that the last chunk asked for, list the replies that read it."""
        return [[]] * n_read

    @abstractmethod
    def take(self, readings: Sequence[Reading]) -> Iterator[T]:
        """Use the logits that the last chunk asked for, and yield whatever is finished."""


@dataclass
class _Branch:
    """Replies that are the same so far."""

    replies: list[Reply]
    path: EntryPath


class SamplingJob(SlotJob[tuple[int, Response]]):
    """A prompt's samples, which grow as a tree: a step computes one token for each branch."""

    def __init__(self, replies: list[Reply], writer: Writer) -> None:
        super().__init__(replies[0].context, sum(reply.room - 1 for reply in replies))
        self._writer, self._branches = writer, [_Branch(replies, [])]

    @property
    def unfinished(self) -> Sequence[Reply]:
        return [reply for branch in self._branches for reply in branch.replies]

    def next_chunk(self, n_rows: int) -> Chunk:
        for entry, branch in enumerate(self._branches, self._n_entries):
            branch.path = [*branch.path, entry]
        tokens = [branch.replies[0].tokens[-1] for branch in self._branches]
        return self._extend(tokens, [branch.path for branch in self._branches])

    def readers(self, n_read: int) -> Sequence[Sequence[Reply]]:
        return [branch.replies for branch in self._branches[:n_read]]

    def take(self, readings: Sequence[Reading]) -> Iterator[tuple[int, Response]]:
        branches, self._branches = self._branches, []
        for branch, reading in zip(branches, readings, strict=True):
            forks: dict[int, list[Reply]] = {}
            responses = self._writer.add(branch.replies, reading.tokens)
            for reply, response in zip(branch.replies, responses, strict=True):
                if response:
                    yield reply.index, response
                else:
                    forks.setdefault(reply.tokens[-1], []).append(reply)
            self._branches += [_Branch(replies, branch.path) for replies in forks.values()]
        self.is_done = not self._branches


class Drafter:
    """Guesses a greedy reply's next tokens, so that one step can confirm several.

    Replies quote their prompts, repeat themselves, and resemble the replies to other wordings of
    the question. A guess is what followed the longest earlier occurrence of the reply's last
    tokens. The model still chooses every token, so a wrong guess only costs time. Tokens are held
    as characters, so that `str.rfind` can search them.
    """

    def __init__(self) -> None:
        self._replies = ""

    def remember(self, tokens: Sequence[int]) -> None:
        """Add a finished reply to the text that guesses come from."""
        self._replies = (self._replies + _text(tokens))[-_REMEMBERED_TOKENS:]

    def guess(self, tokens: Sequence[int]) -> list[int]:
        """Guess what follows `tokens`: half as many tokens as matched an earlier text."""
        text = self._replies + _text(tokens)
        matched, end = 0, len(text) - 1
        for length in range(_SHORTEST_MATCH, min(2 * _LONGEST_DRAFT, len(tokens)) + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        # A match that runs into the present is a loop, and goes round again.
        following = text[end : end + _LONGEST_DRAFT] * _LONGEST_DRAFT
        return [ord(character) for character in following[: matched // 2]]


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class GreedyJob(SlotJob[tuple[int, Response]]):
    """A greedy reply. Each step computes its last token and a guess at the next few."""

    def __init__(self, reply: Reply, writer: Writer, drafter: Drafter) -> None:
        super().__init__(reply.context, reply.room - 1)
        self._reply, self._writer, self._drafter = reply, writer, drafter
        self._guess: list[int] = []

    @property
    def unfinished(self) -> Sequence[Reply]:
        return [self._reply]

    def next_chunk(self, n_rows: int) -> Chunk:
        text = self._reply.context
        self._guess = self._drafter.guess(text)[: min(self.size - len(text), n_rows - 1)]
        tokens, end = [text[-1], *self._guess], len(text) + len(self._guess)
        visible = np.tri(len(tokens), end, len(text) - 1, dtype=np.bool_)
        return Chunk(self._slot, tokens, self._positions[:end], visible, len(tokens))

    def readers(self, n_read: int) -> Sequence[Sequence[Reply]]:
        return [[self._reply]] * n_read

    def take(self, readings: Sequence[Reading]) -> Iterator[tuple[int, Response]]:
        reply = self._reply
        for reading, guessed in zip(readings, [*self._guess, None], strict=True):
            if response := self._writer.add([reply], reading.tokens)[0]:
                self.is_done = True
                self._drafter.remember([*reply.prompt.tokens[-2:], *reply.tokens])
                yield reply.index, response
            if response or reply.tokens[-1] != guessed:
                return


class ScoringJob(SlotJob[tuple[int, dict[Tokens, Tensor]]]):
    """Computes the logits after every prefix of a prompt's continuations, each prefix once."""

    def __init__(self, index: int, prompt: Tokens, continuations: Sequence[Tokens]) -> None:
        self._index = index
        self._prefixes = sorted({c[: n + 1] for c in continuations for n in range(len(c))})
        self._logits: list[Tensor] = []
        super().__init__(prompt, len(self._prefixes))

    def next_chunk(self, n_rows: int) -> Chunk:
        paths: dict[Tokens, EntryPath] = {(): []}
        for entry, tokens in enumerate(self._prefixes, len(self.prompt)):
            paths[tokens] = [*paths[tokens[:-1]], entry]
        due = self._prefixes[self._n_entries - len(self.prompt) :][:n_rows]
        return self._extend([tokens[-1] for tokens in due], [paths[tokens] for tokens in due])

    def take(self, readings: Sequence[Reading]) -> Iterator[tuple[int, dict[Tokens, Tensor]]]:
        self._logits += [row.clone() for row, _ in readings]  # a view would keep the whole step's
        self.is_done = len(self._logits) > len(self._prefixes)
        if self.is_done:
            found, self._logits = self._logits, []
            yield self._index, dict(zip([(), *self._prefixes], found, strict=True))


class _Limits(NamedTuple):
    """What is halved when memory runs out."""

    entries: int  # in all slots together, unless one text needs more
    rows: int  # in one step


class BatchingEngine:
    """Runs jobs on our decoder, in a cache of `cache_bytes`, or `most_bytes` for one long text."""

    def __init__(self, decoder: Decoder, writer: Writer, cache_bytes: int, most_bytes: int) -> None:
        self._decoder, self._writer = packed(decoder), writer
        per_entry = 2 * decoder.n_layers * decoder.n_kv_heads * decoder.d_head
        self._entry_bytes = per_entry * decoder.dtype.itemsize
        self._n_entries = cache_bytes // self._entry_bytes
        self._most_entries = most_bytes // self._entry_bytes

    def write(self, replies: Sequence[Reply]) -> Iterator[tuple[int, Response]]:
        """Yield each reply's index and response as soon as its round ends."""
        return self._run({reply.index: reply for reply in replies}, self._writing_jobs)

    def logits_after(
        self, queries: Sequence[tuple[Tokens, Sequence[Tokens]]]
    ) -> Iterator[tuple[int, dict[Tokens, Tensor]]]:
        """For each prompt, yield the logits after every prefix of each of its continuations."""
        return self._run(
            dict(enumerate(queries)),
            lambda left, _: [ScoringJob(index, *query) for index, query in left.items()],
        )

    def _writing_jobs(
        self, replies: dict[int, Reply], limits: _Limits
    ) -> list[SlotJob[tuple[int, Response]]]:
        drafter = Drafter()
        jobs: list[SlotJob[tuple[int, Response]]] = []
        alike: dict[object, list[Reply]] = {}
        for reply in replies.values():
            if (sampling := reply.sampling) is None:
                jobs.append(GreedyJob(reply, self._writer, drafter))
            else:
                alike.setdefault((reply.prompt.tokens, *reply.tokens, sampling), []).append(reply)
        for samples in alike.values():
            entries = min(_TREE_ENTRIES, limits.entries - len(samples[0].context))
            n = min(max(entries // max(reply.room for reply in samples), 1), limits.rows)
            jobs += [
                SamplingJob(samples[i : i + n], self._writer) for i in range(0, len(samples), n)
            ]
        return jobs

    def _run(
        self,
        left: dict[int, Item],
        jobs_of: Callable[[dict[int, Item], _Limits], Sequence[SlotJob[tuple[int, T]]]],
    ) -> Iterator[tuple[int, T]]:
        """Yield each item's result. After memory runs out, replies go on from where they are."""
        decoder = self._decoder
        limits = _Limits(
            self._n_entries, CPU_ROWS if decoder.device.type == "cpu" else ACCELERATOR_ROWS
        )
        jobs = jobs_of(left, limits)
        while jobs:
            size = max(job.size for job in jobs)
            similar = [job for job in jobs if job.size * _SIZE_SPREAD >= size]
            jobs = [job for job in jobs if job.size * _SIZE_SPREAD < size]
            n_fitting = max(limits.entries // size, 1)
            n_slots = min(len(similar), n_fitting, most_slots(decoder.device))
            cache = None  # frees the last one first
            try:
                cache = self._cache(n_slots, size)
                for index, result in _Scheduler(decoder, cache, similar, limits.rows).run():
                    del left[index]
                    yield index, result
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                rows = limits.rows if cache is None else max(limits.rows // 2, 1)
                halved = _Limits(min(limits.entries, n_slots * size) // 2, rows)
                if halved == limits:
                    raise not_even_one("request", decoder.device, decoder.dtype, SHORTER) from None
                limits, jobs = halved, jobs_of(left, halved)

    def _cache(self, n_slots: int, size: int) -> Tensor:
        decoder = self._decoder
        if size > self._most_entries:
            raise SteelyardError(
                f"A prompt and its reply come to {size:,} tokens, more than the cache holds. "
                f"Give --cache-mb at least {size * self._entry_bytes // 2**20 + 1}, or {SHORTER}."
            )
        slot = (decoder.n_kv_heads, size, decoder.d_head)
        shape = (2, decoder.n_layers, n_slots, *slot)
        return zeros(shape, decoder.dtype, decoder.device)


def most_slots(device: torch.device) -> int:
    """Return how many texts may be under way at once."""
    return _CPU_SLOTS if device.type == "cpu" else _ACCELERATOR_SLOTS


class _Scheduler(Generic[T]):
    """Runs jobs of similar size in turn through the slots of one cache."""

    def __init__(
        self, decoder: Decoder, cache: Tensor, jobs: Sequence[SlotJob[T]], n_rows: int
    ) -> None:
        self._decoder, self._cache, self._n_rows = decoder, cache, n_rows
        self._waiting = deque(sorted(jobs, key=lambda job: job.prompt))
        self._running: dict[int, SlotJob[T]] = {}  # by slot, oldest first
        self._last_prompt: Tokens = ()
        self._last_slot = 0

    def run(self) -> Iterator[T]:
        while self._waiting or self._running:
            chunks, copies = self._plan()
            chunks.sort(key=lambda chunk: chunk.slot)
            finished: list[T] = []
            try:
                with stepping(self._cache.device):
                    self._step(chunks, copies, finished)
            finally:  # memory may run out when some replies of the step have already ended
                UNDER_WAY.get()(sum(job.shares_done() for job in self._running.values()))
                yield from finished

    def _step(
        self, chunks: Sequence[Chunk], copies: Sequence[PrefixCopy], finished: list[T]
    ) -> None:
        residual = run_step(self._decoder, self._cache, chunks, copies)
        readers = [r for chunk in chunks for r in self._running[chunk.slot].readers(chunk.n_read)]
        readings = self._readings(residual, readers)
        for chunk in chunks:
            job = self._running[chunk.slot]
            if chunk.n_read:
                finished.extend(job.take(list(islice(readings, chunk.n_read))))
            if job.is_done:
                del self._running[chunk.slot]

    def _readings(self, residual: Tensor, readers: Sequence[Sequence[Reply]]) -> Iterator[Reading]:
        for start in range(0, len(readers), _LOGIT_ROWS):
            rows = slice(start, start + _LOGIT_ROWS)
            logits = self._decoder.logits(residual[rows])
            yield from map(Reading, logits, choose(logits, readers[rows]))

    def _plan(self) -> tuple[list[Chunk], list[PrefixCopy]]:
        """Choose the next step's tokens. Only the newest job can be midway through its prompt."""
        n_rows = self._n_rows
        chunks: list[Chunk] = []
        copies: list[PrefixCopy] = []
        under_way = deque(self._running.values())
        while n_rows > 0 and (job := under_way.popleft() if under_way else self._admit(copies)):
            chunks.append(job.read_prompt(n_rows) if job.is_reading else job.next_chunk(n_rows))
            n_rows -= len(chunks[-1].tokens)
        return chunks, copies

    def _admit(self, copies: list[PrefixCopy]) -> SlotJob[T] | None:
        # The last job's slot comes first: it needs no copy, and so is never written while read.
        slots = (self._last_slot, *range(self._cache.shape[2]))
        slot = next((slot for slot in slots if slot not in self._running), None)
        if slot is None or not self._waiting:
            return None
        job = self._running[slot] = self._waiting.popleft()
        # The last token is always computed, for its logits.
        n_shared = _n_common(self._last_prompt, job.prompt[:-1])
        if n_shared and slot != self._last_slot:
            copies.append(PrefixCopy(self._last_slot, slot, n_shared))
        job.begin(slot, n_shared)
        self._last_prompt, self._last_slot = job.prompt, slot
        return job


def _n_common(a: Tokens, b: Tokens) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
