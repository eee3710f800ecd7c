"""The patched runs of a batch at one position, side by side as copies of each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from steelyard.causal.engine.continuing import Continuation
from steelyard.causal.engine.plan import Branch
from steelyard.causal.engine.traces import Batch, rows_at
from steelyard.causal.sites import Site
from steelyard.models.attention import Packing


class Branches:
    def __init__(self, batch: Batch, position: str | None, group: Sequence[int] = ()) -> None:
        """`group` is some of the position's branches, in the plan's order; by default all."""
        self._batch, self._decoder, self._plan = batch, batch.decoder, batch.plan
        self._branches = [
            batch.plan.branches[index] for index in group or batch.plan.groups[position]
        ]
        starts = [pair.start(position) for pair in batch.pairs]
        self._packing = Packing.of(batch.bases, self._decoder.device, starts)
        self._past = batch.past(max(starts))
        places = [pair.places[position].base if position else () for pair in batch.pairs]
        self._patched = rows_at(self._packing, places)
        self._projected: dict[tuple[int, str], Tensor] = {}

    def residuals(self, counts: Sequence[int] | None = None) -> Tensor:
        """[rows, branches, d_model] before the final norm, at the last tokens of each base.

        `counts` says how many of each; by default one.
        """
        if counts is None or set(counts) == {1}:
            return self._run(last_only=True)
        ends = [len(base) for base in self._batch.bases]
        tokens = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
        return self._run(last_only=False)[rows_at(self._packing, tokens)]

    def generate(self) -> tuple[Tensor, Tensor]:
        """Greedy tokens and their logits, both [pairs, branches, new tokens].

        Later tokens attend to the patched keys and values, so the patch holds for all of them.
        """
        steps = [self._decoder.logits(self.residuals().flatten(0, 1)).max(-1)]
        if self._plan.new_tokens > 1:
            packing = self._packing.repeated(len(self._branches))
            projected = [self._own_keys_values(layer) for layer in range(self._plan.n_layers)]
            continuation = Continuation(self._decoder, packing, projected, self._past)
            while len(steps) < self._plan.new_tokens:
                steps.append(self._decoder.logits(continuation.step(steps[-1].indices)).max(-1))
        logits, tokens = (
            torch.stack(column, -1).unflatten(0, (-1, len(self._branches)))
            for column in zip(*steps, strict=True)
        )
        return tokens, logits

    def _run(self, *, last_only: bool) -> Tensor:
        plan, decoder, n_pairs = self._plan, self._decoder, len(self._batch.pairs)
        # A head's patch addresses all rows, so the last block may not drop any before it.
        trim = last_only and all(s.head is None or s.layer < plan.n_layers - 1 for s in plan.sites)
        entries = sorted(set(map(plan.entry, self._branches)))
        x = decoder.embedding.new_empty(self._packing.n_rows, 0, decoder.d_model)
        for entry, stop in zip(entries, [*entries[1:], plan.n_layers], strict=True):
            stream = self._batch.stream(self._packing, entry)
            joining = [self._enter(b, stream) for b in self._branches if plan.entry(b) == entry]
            x = torch.cat([x, torch.stack(joining, 1)[: len(x)]], 1)  # [rows, copies, d_model]
            if entry < stop:
                context = decoder.context(self._packing.repeated(x.shape[1]), self._past)
                x = decoder.resume(
                    context, x.flatten(0, 1), entry, tap=self._tap, last_only=trim, stop=stop
                ).unflatten(0, (-1, x.shape[1]))
        return x[:n_pairs] if last_only else x

    def _enter(self, branch: Branch, stream: Tensor) -> Tensor:
        for site in branch:
            if site.head is None:
                swapped = self._swap(branch, site, stream[self._patched])
                stream = stream.index_put((self._patched,), swapped)
        return stream

    def _tap(self, layer: int, name: str, x: Tensor) -> Tensor:
        if name in ("k", "v") and self._plan.new_tokens > 1:
            self._projected[layer, name] = x
        if name != "z":
            return x
        heads = [
            (copy, branch, site)
            for copy, branch in enumerate(self._branches)
            for site in branch
            if site.head is not None and site.layer == layer
        ]
        if not heads:
            return x
        z = x.unflatten(1, (self._packing.n_rows, -1))  # [heads, rows, copies, d_head]
        patched = z.clone()
        for copy, branch, site in heads:
            at = (site.head, self._patched, copy)
            patched[at] = self._swap(branch, site, z[at])
        return patched.flatten(1, 2)

    def _swap(self, branch: Branch, site: Site, base: Tensor) -> Tensor:
        shape = base.shape if site.by_token else (len(self._batch.pairs), -1)
        swapped = branch[site](base.reshape(shape), self._batch.source(site).reshape(shape))
        return swapped.reshape(base.shape)

    def _own_keys_values(self, layer: int) -> list[Tensor]:
        """Both [kv_heads, rows * branches, d_head]. Before its entry a branch has the base's."""
        both, n_rows = [], self._packing.n_rows
        for name, plain in zip("kv", self._batch.projected(self._packing, layer), strict=True):
            own = plain[:, :, None].repeat(1, 1, len(self._branches), 1)
            if (run := self._projected.pop((layer, name), None)) is not None:
                own[:, :, : run.shape[1] // n_rows] = run.unflatten(1, (n_rows, -1))
            both.append(own.flatten(1, 2))
        return both
