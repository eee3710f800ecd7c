"""Which tokens each step computes.

Jobs are taken in the order of their prompts' tokens. That is a walk through the prompts' prefix
tree: all that a prompt shares with any earlier one, it shares with the one just before, and gets
from that one's slot. A step carries the replies under way and fills up with new prompts.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Generic, TypeVar

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.decoder import Decoder
from steelyard.models.generation.continuations import Tokens
from steelyard.models.generation.engine.drafts import Drafter
from steelyard.models.generation.engine.jobs import Greedy, Job, Sampling, Scoring
from steelyard.models.generation.engine.step import Copy, Piece, run_step
from steelyard.models.generation.engine.weights import packed
from steelyard.models.generation.replies import Reply, Writer
from steelyard.models.generation.requests import Response
from steelyard.models.memory import zeros

T = TypeVar("T")

CPU_ROWS, ACCELERATOR_ROWS = 512, 2048
_CPU_SLOTS, _ACCELERATOR_SLOTS = 64, 256
_LOGIT_ROWS = 128
_TREE_ENTRIES = 8192  # every branch's attention goes through the whole tree
_SIZE_SPREAD = 4  # slots are all one size, so jobs of very different sizes run apart


class Engine:
    """Its cache holds `cache_bytes`, or up to `most_bytes` for one text that needs more."""

    def __init__(self, decoder: Decoder, writer: Writer, cache_bytes: int, most_bytes: int) -> None:
        self._decoder, self._writer = packed(decoder), writer
        per_entry = 2 * decoder.n_layers * decoder.n_kv_heads * decoder.d_head
        self._entry_bytes = per_entry * decoder.dtype.itemsize
        self._n_entries = cache_bytes // self._entry_bytes
        self._most_entries = most_bytes // self._entry_bytes

    def write(self, replies: Sequence[Reply]) -> Iterator[tuple[int, Response]]:
        drafter = Drafter()
        jobs: list[Job[tuple[int, Response]]] = [
            Greedy(reply, self._writer, drafter) for reply in replies if reply.request.is_greedy
        ]
        alike: dict[object, list[Reply]] = {}
        for reply in replies:
            if not (request := reply.request).is_greedy:
                sampling = (request.temperature, request.top_p, request.top_k)
                alike.setdefault((reply.prompt.tokens, *reply.tokens, sampling), []).append(reply)
        for samples in alike.values():
            entries = min(_TREE_ENTRIES, self._n_entries - len(samples[0].context))
            n = max(entries // max(reply.room for reply in samples), 1)
            jobs += [Sampling(samples[i : i + n], self._writer) for i in range(0, len(samples), n)]
        return self._run(jobs)

    def logits_after(
        self, queries: Sequence[tuple[Tokens, Sequence[Tokens]]]
    ) -> Iterator[tuple[int, dict[Tokens, Tensor]]]:
        """For each prompt, the logits after every beginning of each of its continuations."""
        return self._run([Scoring(index, *query) for index, query in enumerate(queries)])

    def _run(self, jobs: Sequence[Job[T]]) -> Iterator[T]:
        while jobs:
            size = max(job.size for job in jobs)
            wave = [job for job in jobs if job.size * _SIZE_SPREAD >= size]
            jobs = [job for job in jobs if job.size * _SIZE_SPREAD < size]
            yield from _Wave(self._decoder, self._cache(len(wave), size), wave).run()

    def _cache(self, n_jobs: int, size: int) -> Tensor:
        decoder = self._decoder
        if size > self._most_entries:
            raise SteelyardError(
                f"A prompt and its reply come to {size:,} tokens, more than the cache holds. "
                f"Give --cache-mb at least {size * self._entry_bytes // 2**20 + 1}."
            )
        most = _CPU_SLOTS if decoder.device.type == "cpu" else _ACCELERATOR_SLOTS
        n_slots = min(n_jobs, max(self._n_entries // size, 1), most)
        shape = (2, decoder.n_layers, n_slots, decoder.n_kv_heads, size, decoder.d_head)
        return zeros(shape, decoder.dtype, decoder.device)


class _Wave(Generic[T]):
    """Jobs that take turns in the slots of one cache."""

    def __init__(self, decoder: Decoder, cache: Tensor, jobs: Sequence[Job[T]]) -> None:
        self._decoder, self._cache = decoder, cache
        self._waiting = deque(sorted(jobs, key=lambda job: job.prompt))
        self._running: dict[int, Job[T]] = {}  # by slot, oldest first
        self._last_prompt: Tokens = ()
        self._last_slot = 0

    def run(self) -> Iterator[T]:
        while self._waiting or self._running:
            pieces, copies = self._plan()
            pieces.sort(key=lambda piece: piece.slot)
            with torch.inference_mode(), torch.autocast(self._decoder.device.type, enabled=False):
                finished = list(self._step(pieces, copies))
            yield from finished

    def _step(self, pieces: Sequence[Piece], copies: Sequence[Copy]) -> Iterator[T]:
        residual = run_step(self._decoder, self._cache, pieces, copies)
        logits = (row for rows in residual.split(_LOGIT_ROWS) for row in self._decoder.logits(rows))
        for piece in pieces:
            job = self._running[piece.slot]
            if piece.n_read:
                yield from job.take(list(islice(logits, piece.n_read)))
            if job.is_done:
                del self._running[piece.slot]

    def _plan(self) -> tuple[list[Piece], list[Copy]]:
        """Only the newest job can be part of the way through its prompt."""
        n_rows = CPU_ROWS if self._decoder.device.type == "cpu" else ACCELERATOR_ROWS
        pieces: list[Piece] = []
        copies: list[Copy] = []
        under_way = deque(self._running.values())
        while n_rows > 0 and (job := under_way.popleft() if under_way else self._admit(copies)):
            pieces.append(job.read_prompt(n_rows) if job.is_reading else job.go_on())
            n_rows -= len(pieces[-1].tokens)
        return pieces, copies

    def _admit(self, copies: list[Copy]) -> Job[T] | None:
        # The last job's slot comes first: it needs no copy, and so is never written while read.
        slots = (self._last_slot, *range(self._cache.shape[2]))
        slot = next((slot for slot in slots if slot not in self._running), None)
        if slot is None or not self._waiting:
            return None
        job = self._running[slot] = self._waiting.popleft()
        # The last token is always computed, for its logits.
        n_shared = _n_common(self._last_prompt, job.prompt[:-1])
        if n_shared and slot != self._last_slot:
            copies.append(Copy(self._last_slot, slot, n_shared))
        job.begin(slot, n_shared)
        self._last_prompt, self._last_slot = job.prompt, slot
        return job


def _n_common(a: Tokens, b: Tokens) -> int:
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))
