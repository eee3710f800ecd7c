"""Batches that fit in memory, with progress, and checkpoints that last until the whole run ends."""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steelyard.causal.engine.branches import Branches
from steelyard.causal.engine.plan import PatchPlan, TokenPair
from steelyard.causal.engine.traces import TracedBatch, record
from steelyard.causal.featurizers import Intervention, is_built_in
from steelyard.core import checkpoint
from steelyard.core.checkpoint import Checkpoint, checkpointed
from steelyard.core.errors import require_at_least
from steelyard.core.progress import track
from steelyard.models.decoder import Model
from steelyard.models.identity import fingerprint
from steelyard.models.memory import batch_budget, release_freed_memory

_TIDY_SECONDS = 1


class Runner(ExitStack):
    def __init__(self, model: Model, batch_size: int | None = None, progress: bool = True) -> None:
        super().__init__()
        require_at_least("batch size", batch_size, 1)
        self.model, self.decoder, self.progress = model, model.decoder, progress
        self.budget = batch_budget(model) // 2
        """Bytes for one batch. A cache of traces may take as much again."""
        self._batch_size, self._began = batch_size, time.monotonic()
        self._tidied = self._began
        self._weights = cache(partial(fingerprint, model.decoder))

    def batches(
        self, plan: PatchPlan, pairs: Sequence[TokenPair], *, training: bool = False
    ) -> Iterator[slice]:
        """Consecutive pairs, as many as the budget or the caller's batch size allows."""
        cost, start, used = self._cost(plan, training), 0, 0.0
        for index, pair in enumerate(pairs):
            share = 1 / self._batch_size if self._batch_size else cost(pair) / self.budget
            if used + share > 1 + 1e-9 and index > start:
                yield slice(start, index)
                self._tidy()
                start, used = index, 0.0
            used += share
        if pairs:
            yield slice(start, len(pairs))
            self._tidy()

    @torch.no_grad()
    def map(
        self,
        description: str,
        plan: PatchPlan,
        pairs: Sequence[TokenPair],
        read: Callable[[Branches, slice], Tensor],
        key: object = None,
    ) -> NDArray[Any]:
        """`read` of every pair and branch, [pairs, branches, ...]. `key` says what it reads."""
        sites = [list(map(str, branch)) for branch in plan.branches]
        swaps = [swap for branch in plan.branches for swap in branch.values()]
        order = np.argsort([index for group in plan.groups.values() for index in group])
        key = [description, sites, plan.new_tokens, key]
        with self.stage(key, pairs, swaps, keep=all(map(_is_data, swaps))) as stored:
            state, update = stored.stage()
            parts = [state["values"]] if state else []
            done = sum(map(len, parts))
            with track(description, len(pairs) - done, show=self.progress) as advance:
                for rest in self.batches(plan, pairs[done:]):
                    span = slice(done + rest.start, done + rest.stop)
                    own = pairs[span]
                    batch = TracedBatch(self.decoder, plan, own, record(self.decoder, plan, own))
                    groups = [read(Branches(batch, position), span) for position in plan.groups]
                    parts.append(torch.cat(groups, 1).cpu().numpy()[:, order])
                    if stored.is_due or span.stop == len(pairs):
                        update({"values": np.concatenate(parts)})
                    advance(len(own))
        return np.concatenate(parts)

    @contextmanager
    def stage(
        self, key: object, pairs: Sequence[TokenPair], weights: Sequence[object] = (), *, keep: bool
    ) -> Iterator[Checkpoint]:
        """The checkpoint of one stage, known by its key, its pairs and any weights that it uses."""
        if not keep:
            yield Checkpoint()
            return
        digest = hashlib.sha256()
        for pair in pairs:
            digest.update(repr((pair.base, pair.source, sorted(pair.places.items()))).encode())
        stored = self.enter_context(
            checkpointed(
                ["causal", self.model.name, self.model.dtype_name, digest.hexdigest(), key],
                lambda: self._weights() + fingerprint(weights),
            )
        )
        yield stored
        if time.monotonic() - self._began >= checkpoint.SAVE_EVERY_SECONDS:
            stored.flush()

    def _tidy(self) -> None:
        """Batches of changing sizes leave holes in the heap, which would grow with the run."""
        if time.monotonic() - self._tidied >= _TIDY_SECONDS:
            release_freed_memory()
            self._tidied = time.monotonic()

    def _cost(self, plan: PatchPlan, training: bool) -> Callable[[TokenPair], int]:
        """Roughly, the bytes that a pair adds to a batch."""
        decoder = self.decoder
        block = 3 * len(decoder.blocks[0].mlp.up.weight) + 8 * decoder.d_model
        cached = 2 * (plan.n_layers - plan.first_cached_layer) * decoder.n_kv_heads * decoder.d_head
        per_token = block + 3 * (cached + len(plan.entries) * decoder.d_model)
        logits = len(decoder.unembedding.weight) * (6 if training else 1)
        per_row = {
            position: sum(
                # A backward pass keeps every layer's activations, and generation their keys.
                block * (1 + plan.n_layers - plan.entry(plan.branches[index]))
                if training
                else block + 2 * cached * (plan.new_tokens > 1)
                for index in group
            )
            for position, group in plan.groups.items()
        }

        def cost(pair: TokenPair) -> int:
            length = max(len(pair.base), len(pair.source))
            scores = 3 * decoder.n_heads * length  # of attention, for each row
            patched = max(
                (len(pair.base) - pair.start(position)) * (per_row[position] + scores * len(group))
                + logits * len(group)
                for position, group in plan.groups.items()
            )
            return (length * (per_token + scores) + patched) * decoder.dtype.itemsize

        return cost


def _is_data(swap: object) -> bool:
    """False for a user's own code, which may have changed since a checkpoint was written."""
    return isinstance(swap, Intervention) and is_built_in(swap.featurizer)
