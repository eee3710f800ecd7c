"""Working through batches: side by side, with progress, and from where an earlier run stopped."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Workload, plan_batches
from steelyard.core.checkpoint import Checkpoint
from steelyard.core.errors import SteelyardError
from steelyard.core.progress import Advance, track
from steelyard.models.batching import Poll, default_modes, n_workers, side_by_side
from steelyard.models.decoder import Model
from steelyard.tasks.tokens import TokenPair

T = TypeVar("T")

Work = Callable[[list[T], Advance], Tensor]
"""Runs a batch, and reports the share of it that each step finishes."""


@dataclass(frozen=True)
class Runner:
    model: Model
    batch_size: int | None = None
    progress: bool = True
    checkpoint: Checkpoint = field(default_factory=Checkpoint)

    def sum(
        self, pairs: Sequence[TokenPair], work: Work[TokenPair], load: Workload, description: str
    ) -> Tensor:
        """The sum of what `work` gives for each batch, in float64 on the CPU."""
        return self._fold(pairs, work, description, load.cost, self._planner(load), _add)

    def sum_each(
        self, units: Sequence[T], work: Work[T], cost: Callable[[T], float], description: str
    ) -> Tensor:
        """As `sum`, for units that are each a batch's worth of work."""
        return self._fold(
            units, work, description, cost, lambda left: [[i] for i in range(len(left))], _add
        )

    def stack(
        self, pairs: Sequence[TokenPair], work: Work[TokenPair], load: Workload, description: str
    ) -> Tensor:
        """[pairs, columns], from the rows that `work` gives for each batch."""

        def insert(total: Tensor | None, indices: list[int], rows: Tensor) -> Tensor:
            total = rows.new_zeros(len(pairs), rows.shape[1]) if total is None else total
            return total.index_copy(0, torch.tensor(indices), rows)

        return self._fold(pairs, work, description, load.cost, self._planner(load), insert)

    def _planner(self, load: Workload) -> Callable[[list[TokenPair]], list[list[int]]]:
        return lambda pairs: plan_batches(self.model, pairs, load, self.batch_size)

    def _fold(
        self,
        items: Sequence[T],
        work: Work[T],
        description: str,
        cost: Callable[[T], float],
        plan: Callable[[list[T]], list[list[int]]],
        combine: Callable[[Tensor | None, list[int], Tensor], Tensor],
    ) -> Tensor:
        state, keep = self.checkpoint.stage()
        done = state.get("done", np.zeros(len(items), dtype=bool))
        total = torch.from_numpy(state["total"]) if state else None
        left = np.flatnonzero(~done).tolist()
        batches = [[left[i] for i in b] for b in plan([items[i] for i in left])] if left else []
        for indices, part in self._map(items, batches, work, description, cost):
            total, done = combine(total, indices, part.cpu().double()), done.copy()
            done[indices] = True
            keep({"done": done, "total": total.numpy()})
        assert total is not None
        return total

    def _map(
        self,
        items: Sequence[T],
        batches: list[list[int]],
        work: Work[T],
        description: str,
        cost: Callable[[T], float],
    ) -> Iterator[tuple[list[int], Tensor]]:
        """A batch that runs out of GPU memory is tried again in halves."""
        device = self.model.decoder.device

        def run(indices: list[int], poll: Poll) -> list[tuple[list[int], Tensor]]:
            batch = [items[i] for i in indices]
            weight, shares = sum(map(cost, batch)), []

            def step(share: float) -> None:
                poll()
                shares.append(share)
                advance(share * weight)

            try:
                with default_modes(device):
                    return [(indices, work(batch, step))]
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise SteelyardError(
                        f"Not even one pair fits on {device}. Try --dtype bfloat16 or --device cpu."
                    ) from None
            # Outside the handler, whose traceback holds on to the failed attempt's tensors.
            advance(-sum(shares) * weight)
            half = len(indices) // 2
            return run(indices[:half], poll) + run(indices[half:], poll)

        if not batches:
            return
        total = sum(cost(items[i]) for batch in batches for i in batch)
        with track(description, total, show=self.progress) as advance:
            for results in side_by_side(run, batches, min(n_workers(device), len(batches))):
                yield from results


def _add(total: Tensor | None, indices: list[int], part: Tensor) -> Tensor:
    return part if total is None else total + part
