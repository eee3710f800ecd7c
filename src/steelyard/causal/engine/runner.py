"""Runs a patch plan over many pairs, in batches that fit in memory and can be resumed."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steelyard.causal.engine.branches import Branches
from steelyard.causal.engine.plan import PatchPair, PatchPlan
from steelyard.causal.engine.traces import TracedBatch, record
from steelyard.causal.featurizers import Intervention, is_built_in
from steelyard.core.checkpoint import Checkpoint
from steelyard.models.batching import BatchRunner, Split
from steelyard.models.decoder import Model
from steelyard.models.memory import batch_budget


class PatchRunner(BatchRunner):
    """A `BatchRunner` that knows how much memory a patch plan takes."""

    def __init__(self, model: Model, batch_size: int | None = None, progress: bool = True) -> None:
        super().__init__(model, batch_size, progress)
        self.budget = batch_budget(model) // 2
        """The bytes for one batch. A cache of traces may take as much again."""

    def patch(
        self,
        description: str,
        plan: PatchPlan,
        pairs: Sequence[PatchPair],
        read: Callable[[Branches, list[int]], Tensor],
        key: object = None,
    ) -> NDArray[Any]:
        """Run every branch on every pair, and gather what `read` gives: [pairs, branches, ...].

        `read` gets one position's branches and the indices of the batch's pairs. `key` holds
        whatever else its result depends on.
        """
        order = np.argsort([index for group in plan.groups.values() for index in group]).tolist()

        @torch.no_grad()
        def work(indices: list[int], report: object) -> Tensor:
            some = [pairs[index] for index in indices]
            batch = TracedBatch(self.decoder, plan, some, record(self.decoder, plan, some))
            groups = [read(Branches(batch, position), indices) for position in plan.groups]
            return torch.cat(groups, 1).cpu()[:, order]

        swaps = [swap for branch in plan.branches for swap in branch.values()]
        key = [description, [list(map(str, b)) for b in plan.branches], plan.new_tokens, key]
        # A user's own code may have changed since a checkpoint was written.
        is_data = all(isinstance(s, Intervention) and is_built_in(s.featurizer) for s in swaps)
        with self.resumable(key if is_data else None, pairs, swaps):
            return self.stack(description, range(len(pairs)), work, self.split(plan, pairs)).numpy()

    def resumable(
        self, key: object, pairs: Sequence[PatchPair], weights: Sequence[object] = ()
    ) -> AbstractContextManager[Checkpoint]:
        """Open the checkpoint of some work on these pairs. With no key, nothing is stored."""
        digest = hashlib.sha256()
        for pair in pairs:
            digest.update(repr((pair.base, pair.source, sorted(pair.places.items()))).encode())
        return self.checkpointed(key and ["causal", digest.hexdigest(), key], weights)

    def split(
        self, plan: PatchPlan, pairs: Sequence[PatchPair], *, training: bool = False
    ) -> Split[int]:
        """Divide indices into `pairs` into batches, by a rough count of each pair's bytes."""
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

        def size_of(index: int) -> int:
            pair = pairs[index]
            length = max(len(pair.base), len(pair.source))
            scores = 3 * decoder.n_heads * length  # attention scores, for each row
            patched = max(
                (len(pair.base) - pair.start(position)) * (per_row[position] + scores * len(group))
                + logits * len(group)
                for position, group in plan.groups.items()
            )
            return (length * (per_token + scores) + patched) * decoder.dtype.itemsize

        return self.consecutive(size_of, self.budget)
