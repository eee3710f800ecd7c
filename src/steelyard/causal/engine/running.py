"""Records pairs for either engine, and runs them in batches that fit in memory and resume."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steelyard.causal.engine.cached import CachedEngine
from steelyard.causal.engine.hooks import HookedEngine
from steelyard.causal.engine.plans import (
    PADDING,
    BaseTrace,
    Branches,
    Engine,
    PatchPair,
    PatchPlan,
    Tokens,
    TracedBatch,
    Vectors,
)
from steelyard.causal.featurizers import Intervention, is_built_in
from steelyard.causal.sites import Site
from steelyard.core.units import Checkpoint
from steelyard.models.batching import BatchRunner, Split, batch_budget
from steelyard.models.decoder import Decoder, Model
from steelyard.models.hooked import HookedModel
from steelyard.models.layers import wide
from steelyard.models.memory import is_out_of_memory, not_even_one


def engine_of(network: Decoder | HookedModel) -> Engine:
    """Choose what runs the patches on a model's network."""
    return HookedEngine(network) if isinstance(network, HookedModel) else CachedEngine(network)


@torch.no_grad()
def read_sites(
    engine: Engine,
    sites: Sequence[Site],
    prompts: Sequence[Tokens],
    places: Sequence[Mapping[str, Tokens]],
    pad_token: int,
) -> list[dict[Site, Tensor]]:
    """Read each prompt's vectors at the sites. No later token or layer is computed."""
    if not sites:
        return [{} for _ in prompts]
    wanted = {site.position: [place[site.position] for place in places] for site in sites}
    ends = [1 + max(map(max, indices)) for indices in zip(*wanted.values(), strict=True)]
    vectors = engine.read(sites, [p[:end] for p, end in zip(prompts, ends, strict=True)], wanted)
    flat = {position: [i for indices in each for i in indices] for position, each in wanted.items()}
    if any(PADDING in indices for indices in flat.values()):
        # In MIB a padding token attends only to itself, and has the position 1.
        padding = engine.read(sites, [(pad_token,)], {position: [(0,)] for position in wanted}, 1)
        for site, found in vectors.items():
            found[torch.tensor(flat[site.position], device=found.device) == PADDING] = padding[site]
    parts = [vectors[site].split(list(map(len, wanted[site.position]))) for site in sites]
    return [dict(zip(sites, found, strict=True)) for found in zip(*parts, strict=True)]


class TraceCache:
    """Keeps the first traces that fit. Epochs visit all pairs, so evicting gains nothing."""

    def __init__(self, engine: Engine, plan: PatchPlan, n_bytes: int) -> None:
        self._engine, self._plan, self._room = engine, plan, n_bytes
        self._traces: dict[PatchPair, tuple[Vectors, list[BaseTrace]]] = {}

    @torch.no_grad()
    def batch(self, pairs: Sequence[PatchPair]) -> TracedBatch:
        """Make a batch of these pairs, running the bases and the sources that are not kept."""
        engine, plan, fresh = self._engine, self._plan, {}
        if missing := [pair for pair in pairs if pair not in self._traces]:
            bases = engine.record(plan, [pair.base for pair in missing])
            places = [{name: at.source for name, at in pair.places.items()} for pair in missing]
            prompts = [pair.source for pair in missing]
            sources = read_sites(engine, plan.sites, prompts, places, pairs[0].pad_token)
            fresh = {pair: (sources[i], bases[i : i + 1]) for i, pair in enumerate(missing)}
            size = sum(trace.keys_values.nbytes + trace.stream.nbytes for trace in bases[:1])
            size += sum(part.nbytes for vectors in sources for part in vectors.values())
            if size <= self._room:
                self._room -= size
                self._traces |= fresh
        found = [fresh.get(pair) or self._traces[pair] for pair in pairs]
        bases = [base for _, kept in found for base in kept]
        return TracedBatch(engine, plan, pairs, [vectors for vectors, _ in found], bases)

    def close(self) -> None:
        self._traces, self._room = {}, 0


class PatchRunner(BatchRunner):
    """A `BatchRunner` that knows how much memory a patch plan takes."""

    def __init__(self, model: Model, batch_size: int | None = None, progress: bool = True) -> None:
        super().__init__(model, batch_size, progress)
        self.engine = engine_of(model.network)
        self.budget = batch_budget(model) // 2
        """The bytes for one batch. A cache of traces may take as much again."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
        """Explain a lack of memory outside the batches, such as for featurizers' weights."""
        is_handled = super().__exit__(kind, error, traceback)
        if isinstance(error, Exception) and is_out_of_memory(error):
            network = self.network
            raise not_even_one("pair", network.device, network.dtype, "fewer --layers") from None
        return is_handled

    def patch(
        self,
        description: str,
        plan: PatchPlan,
        pairs: Sequence[PatchPair],
        read: Callable[[Branches, list[int]], Tensor],
        key: object = None,
    ) -> NDArray[Any]:
        """Run every branch on every pair, and gather what `read` gives: [pairs, branches, ...].

        `read` gets one group's branches and the indices of the batch's pairs. `key` holds
        whatever else its result depends on.
        """

        @torch.no_grad()
        def work(indices: list[int], report: object) -> Tensor:
            batch = TraceCache(self.engine, plan, 0).batch([pairs[index] for index in indices])
            found = {tuple(group): read(run, indices).cpu() for group, run in batch.passes()}
            order = np.argsort([index for group in found for index in group]).tolist()
            return torch.cat([*found.values()], 1)[:, order]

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
        self, plan: PatchPlan, pairs: Sequence[PatchPair], terms: Sequence[int] = ()
    ) -> Split[int]:
        """Divide indices into `pairs` into batches, by a rough count of each pair's bytes.

        For training, `terms` has the number of each pair's tokens whose logits enter the loss.
        """
        network, size_of = self.network, self.engine.sizer(plan, pairs, bool(terms))
        # A cap on the logits makes two more copies. A loss adds the log-probabilities, their
        # gradient and the logits' own, all in full precision.
        itemsize = network.dtype.itemsize + wide(network.dtype).itemsize * bool(terms)
        row = 3 * network.vocabulary * itemsize
        return self.consecutive(
            lambda index: size_of(pairs[index], row * (terms[index] if terms else 1)), self.budget
        )
