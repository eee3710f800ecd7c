"""Patches on a model that only transformers can run, by hooks on its residual stream.

Such a layer may carry any state from token to token, or hand one to a later layer. So nothing of a
base is kept: each branch, and each token that it generates, is a whole pass.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.causal.engine.plans import (
    BaseTrace,
    Branch,
    Branches,
    PatchPair,
    PatchPlan,
    Positions,
    Tokens,
    TracedBatch,
    Wanted,
)
from steelyard.causal.sites import Site
from steelyard.models.hooked import Cells, HookedModel


@dataclass(frozen=True)
class HookedEngine:
    """The `Engine` of a `HookedModel`."""

    network: HookedModel

    def read(
        self, sites: Sequence[Site], prompts: Sequence[Tokens], wanted: Wanted, start: int = 0
    ) -> dict[Site, Tensor]:
        at = {position: _cells(self.network, tokens) for position, tokens in wanted.items()}
        found = {}

        def tap(layer: int, x: Tensor) -> Tensor:
            found.update({site: x[at[site.position]] for site in sites if site.layer == layer})
            return x

        stop = 1 + max(site.layer for site in sites)
        self.network.read(self.network.padded(prompts), tap, stop, start)
        return found

    def record(self, plan: PatchPlan, bases: Sequence[Tokens]) -> list[BaseTrace]:
        return []

    def passes(
        self, batch: TracedBatch, groups: Mapping[Positions, list[int]]
    ) -> Iterator[tuple[list[int], Branches]]:
        for index in (index for group in groups.values() for index in group):
            yield [index], HookedBranch(self.network, batch, batch.plan.branches[index])

    def sizer(
        self, plan: PatchPlan, pairs: Sequence[PatchPair], training: bool
    ) -> Callable[[PatchPair, int], int]:
        # Any pair may be padded to the longest.
        length = max(max(len(p.base) + plan.new_tokens - 1, len(p.source)) for p in pairs)
        one_pass = self.network.peak_bytes(length, training=training)

        def size_of(pair: PatchPair, logit_bytes: int) -> int:
            n_vectors = sum(len(pair.places[site.position].source) for site in plan.sites)
            return one_pass + logit_bytes + 4 * n_vectors * self.network.d_model

        return size_of


@dataclass(frozen=True)
class HookedBranch(Branches):
    """Runs one branch."""

    network: HookedModel
    batch: TracedBatch
    branch: Branch

    def logits(self, counts: Sequence[int] | None = None) -> Tensor:
        return self._run([pair.base for pair in self.batch.pairs], counts)[:, None]

    def generate(self) -> tuple[Tensor, Tensor]:
        texts, steps = [pair.base for pair in self.batch.pairs], []
        for _ in range(self.batch.plan.new_tokens):
            steps.append(best := self._run(texts).max(-1))
            texts = [(*text, new) for text, new in zip(texts, best.indices.tolist(), strict=True)]
        logits, tokens = (torch.stack(column, -1)[:, None] for column in zip(*steps, strict=True))
        return tokens, logits

    def _run(self, texts: Sequence[Tokens], counts: Sequence[int] | None = None) -> Tensor:
        """Compute the logits [rows, vocabulary] of texts that begin with the bases."""
        network, batch = self.network, self.batch

        def tap(layer: int, x: Tensor) -> Tensor:
            for site in self.branch:
                if site.layer == layer:
                    at = _cells(network, [pair.places[site.position].base for pair in batch.pairs])
                    x = x.index_put(at, batch.swap(self.branch, site, x[at]))
            return x

        ends = zip(map(len, texts), counts or [1] * len(texts), strict=True)
        last = _cells(network, [range(end - count, end) for end, count in ends])
        return network.logits(network.padded(texts), last, tap)


def _cells(network: HookedModel, tokens: Sequence[Sequence[int]]) -> Cells:
    """Index these tokens of each sequence, one sequence after another."""
    cells = [(sequence, index) for sequence, indices in enumerate(tokens) for index in indices]
    sequences, positions = torch.tensor(cells, device=network.device).T
    return sequences, positions
