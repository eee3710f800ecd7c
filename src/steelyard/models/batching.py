"""Running a model over many items, in batches that fit the device's free memory."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from steelyard.core import units
from steelyard.core.errors import require_at_least
from steelyard.core.progress import Advance, track
from steelyard.core.units import Checkpoint
from steelyard.models.decoder import Decoder, Model, default_modes
from steelyard.models.identity import fingerprint, weights_id
from steelyard.models.memory import (
    free_memory,
    is_out_of_memory,
    not_even_one,
    release_freed_memory,
)

_LEAST_CPU_CAP = 256 * 2**20


def batch_budget(model: Model) -> int:
    """Return the bytes that one batch's activations may use: half of what is free.

    Main memory, which MPS uses too, is shared with the user's other work, so off CUDA the budget
    is also at most one and a half times the size of the weights.
    """
    device = model.network.device
    half = free_memory(device) // 2
    if device.type == "cuda":
        return half
    return min(half, max(model.network.n_bytes * 3 // 2, _LEAST_CPU_CAP))


T = TypeVar("T")
R = TypeVar("R")

Work = Callable[[list[T], Advance], R]
"""Runs one batch. Long work calls its second argument with each share that it finishes."""

Split = Callable[[list[T]], Iterable[Sequence[int]]]
"""Divides items into batches, and gives the positions of each batch's items."""

Poll = Callable[[], None]
"""Raises once nobody is waiting for the result. Long work calls it now and then."""

_TRIM_EVERY_SECONDS = 1


class BatchRunner(ExitStack):
    """Runs batches with a progress bar and checkpoints, and halves those that run out of memory.

    Inside its `with` block, the caller's autocast and inference mode are off. Checkpoints are
    deleted when the block ends without an error.

    Args:
        batch_size: the user's number of items per batch; None for as many as fit.
        parallel: on a CPU, run two batches at once. The work must then be thread-safe.
    """

    def __init__(
        self,
        model: Model,
        batch_size: int | None = None,
        progress: bool = True,
        *,
        parallel: bool = False,
    ) -> None:
        super().__init__()
        require_at_least("batch size", batch_size, 1)
        self.model, self.network = model, model.network
        self.batch_size, self.progress, self._parallel = batch_size, progress, parallel
        self.checkpoint = Checkpoint()
        """Where `sum` and `stack` keep their state. It stores nothing outside `checkpointed`."""
        self._weights_id = cache(partial(weights_id, model))
        self._started = self._trimmed = time.monotonic()
        self._most_in_a_step: int | None = None

    @property
    def decoder(self) -> Decoder:
        return self.model.decoder

    def __enter__(self) -> Self:
        self.enter_context(default_modes(self.network.device))
        return self

    @contextmanager
    def checkpointed(self, key: object, weights: Sequence[object] = ()) -> Iterator[Checkpoint]:
        """Make the work in this block resumable.

        Args:
            key: as JSON, all that the work depends on apart from the model. None stores nothing.
            weights: any further tensors that it depends on, such as a featurizer's.
        """
        outer, self.checkpoint = self.checkpoint, Checkpoint()
        try:
            if key is not None:
                self.checkpoint = self.enter_context(
                    units.checkpointed(
                        [self.model.name, self.model.dtype_name, key],
                        lambda: self._weights_id() + fingerprint(weights),
                    )
                )
            yield self.checkpoint
            if time.monotonic() - self._started >= units.SAVE_EVERY_SECONDS:
                self.checkpoint.flush()  # a long run may consist of stages that are each short
        finally:
            self.checkpoint = outer

    def consecutive(self, size_of: Callable[[T], float], budget: float) -> Split[T]:
        """Return a split that keeps the items' order and fills each batch up to `budget` bytes."""

        def split(items: list[T]) -> Iterator[range]:
            start, used = 0, 0.0
            for index, item in enumerate(items):
                share = 1 / self.batch_size if self.batch_size else size_of(item) / budget
                if used + share > 1 + 1e-9 and index > start:
                    yield range(start, index)
                    start, used = index, 0.0
                used += share
            if items:
                yield range(start, len(items))

        return split

    def map(
        self,
        description: str,
        items: Sequence[T],
        work: Work[T, R],
        split: Split[T],
        cost: Callable[[T], float] = lambda item: 1,
    ) -> Iterator[tuple[Sequence[int], R]]:
        """Yield each batch's positions and result, in order. `cost` weights the progress bar."""
        device = self.network.device

        def run(positions: Sequence[int], poll: Poll) -> list[tuple[Sequence[int], R]]:
            batch = [items[position] for position in positions]
            weight, shares = sum(map(cost, batch)), []

            def report(share: float) -> None:
                poll()
                shares.append(share)
                advance(share * weight)

            try:
                with default_modes(device):
                    result = work(batch, report)
            except Exception as error:
                self._require_halving_helps(error, batch)
            else:
                advance(max(1 - sum(shares), 0) * weight)
                return [(positions, result)]
            # Retry outside the handler, whose traceback holds the failed attempt's tensors.
            advance(-sum(shares) * weight)
            half = len(positions) // 2
            return run(positions[:half], poll) + run(positions[half:], poll)

        if not items:
            return
        batches = list(split(list(items)))
        workers = min(n_workers(device), len(batches)) if self._parallel else 1
        with track(description, sum(map(cost, items)), show=self.progress) as advance:
            for results in side_by_side(run, batches, workers):
                yield from results
                self._trim_heap()

    def sum(
        self,
        description: str,
        items: Sequence[T],
        work: Work[T, Tensor],
        split: Split[T],
        cost: Callable[[T], float] = lambda item: 1,
    ) -> Tensor:
        """Add up the batches' results, in float64 on the CPU. The arguments are those of `map`."""

        def add(total: Tensor | None, positions: list[int], part: Tensor) -> Tensor:
            return part.double() if total is None else total + part.double()

        return self._fold(items, lambda left: self.map(description, left, work, split, cost), add)

    def stack(
        self,
        description: str,
        items: Sequence[T],
        work: Work[T, Tensor],
        split: Split[T],
        cost: Callable[[T], float] = lambda item: 1,
    ) -> Tensor:
        """Gather the batches' rows as [items, ...] on the CPU. The arguments are those of `map`."""

        def put(total: Tensor | None, positions: list[int], rows: Tensor) -> Tensor:
            total = rows.new_zeros(len(items), *rows.shape[1:]) if total is None else total
            # In place, which is safe: no checkpoint so far counts these rows as done.
            return total.index_copy_(0, torch.tensor(positions), rows)

        return self._fold(items, lambda left: self.map(description, left, work, split, cost), put)

    def accumulate(
        self,
        items: Sequence[T],
        work: Callable[[list[T]], R],
        split: Split[T],
        reset: Callable[[], None],
    ) -> list[R]:
        """Run the batches of one optimiser step, whose gradients add up, and return their results.

        If memory runs out, `reset` must discard the gradients so far. The step then starts again
        with all of its items in smaller batches, so it makes the same update.
        """
        has_reset = False
        while True:
            results: list[R] = []
            batch: list[T] = []
            try:
                for positions in split(list(items)):
                    size = self._most_in_a_step or len(positions)
                    for start in range(0, len(positions), size):
                        batch = [items[position] for position in positions[start : start + size]]
                        results.append(work(batch))
                        self._trim_heap()
                return results
            except Exception as error:
                # One item gets a second try, since `reset` may free all that was in its way.
                if not (is_out_of_memory(error) and len(batch) == 1 and not has_reset):
                    self._require_halving_helps(error, batch)
                self._most_in_a_step, has_reset = max(len(batch) // 2, 1), True
            reset()

    def _fold(
        self,
        items: Sequence[T],
        run: Callable[[list[T]], Iterator[tuple[Sequence[int], Tensor]]],
        combine: Callable[[Tensor | None, list[int], Tensor], Tensor],
    ) -> Tensor:
        """Combine the results of the items that the checkpoint lacks with those that it has."""
        state, keep = self.checkpoint.stage()
        done = state.get("done", np.zeros(len(items), dtype=bool))
        total = torch.from_numpy(state["total"]) if state else None
        left = np.flatnonzero(~done).tolist()
        for among_left, part in run([items[position] for position in left]):
            positions = [left[index] for index in among_left]
            total, done = combine(total, positions, part.cpu()), done.copy()
            done[positions] = True
            keep({"done": done, "total": total.numpy()})
        assert total is not None
        return total

    def _require_halving_helps(self, error: Exception, batch: Sequence[object]) -> None:
        if not (batch and is_out_of_memory(error)):
            raise error
        if len(batch) == 1:
            raise not_even_one("pair", self.network.device, self.network.dtype) from None

    def _trim_heap(self) -> None:
        """Batches of changing sizes leave holes in the heap, which would grow with the run.

        A parallel run is left alone, since its other batch is reusing those holes.
        """
        if not self._parallel and time.monotonic() - self._trimmed >= _TRIM_EVERY_SECONDS:
            release_freed_memory()
            self._trimmed = time.monotonic()


def n_workers(device: torch.device) -> int:
    """Return how many batches a parallel runner has under way at once.

    A pass is thousands of small operations. When all of a CPU's threads share each one, they wait
    for each other and for Python in between. Two batches with half the threads each do not.
    """
    return 2 if device.type == "cpu" and torch.get_num_threads() % 2 == 0 else 1


def side_by_side(work: Callable[[T, Poll], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """Map `work` over the items in order, with torch's threads shared out among the workers."""
    if workers == 1:
        yield from (work(item, lambda: None) for item in items)
        return
    threads = torch.get_num_threads()
    started, abandoned = threading.Barrier(workers), threading.Event()

    def take_share() -> None:
        torch.get_num_threads()  # torch sets a new thread's count on first use, so use it first
        torch.set_num_threads(threads // workers)
        started.wait()

    def poll() -> None:
        if abandoned.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(workers)
    try:
        wait([pool.submit(take_share) for _ in range(workers)])
        torch.set_num_threads(threads)  # the workers' calls also set the default for new threads
        futures: deque[Future[R]] = deque(pool.submit(work, item, poll) for item in items)
        while futures:
            yield futures.popleft().result()
    finally:
        abandoned.set()
        started.abort()
        pool.shutdown(cancel_futures=True)
