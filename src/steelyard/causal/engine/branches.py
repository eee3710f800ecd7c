"""Runs a batch's patches at one position side by side, as copies of each sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.causal.engine.plan import Branch
from steelyard.causal.engine.traces import TracedBatch, rows_at
from steelyard.causal.sites import Site
from steelyard.models.attention import Attention, Context, KeysValues, Packing
from steelyard.models.decoder import Decoder


class PatchedContinuation(Context):
    """Generates from sequences whose last few tokens have patched keys and values.

    The copies of a pair go on sharing `past`, the cache from before the patch. The few rows after
    it stay rows, with their keys and values in `projected` [layer][k or v][kv_heads, rows, d_head].
    """

    def __init__(
        self,
        decoder: Decoder,
        packing: Packing,
        projected: list[list[Tensor]],
        past: list[KeysValues] | None,
    ) -> None:
        super().__init__(packing, None, past)
        self._decoder, self._projected, self._layer = decoder, projected, 0
        self._all = decoder.context(packing, past)

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence, and return its final residual [sequences, d_model]."""
        longer = _extended(self._all.packing, tokens)
        rows = torch.arange(len(tokens), device=tokens.device)
        positions = longer.positions[rows]
        self.packing = Packing(tokens, positions, rows[:, None], rows, positions)
        self._all, self._layer = self._decoder.context(longer, self.past), 0
        return self._decoder.forward(self)

    def attend(
        self, attention: Attention, q: Tensor, k: Tensor, v: Tensor, past: KeysValues | None
    ) -> Tensor:
        kept = self._projected[self._layer]
        kept[:] = [torch.cat(both, 1) for both in zip((k, v), kept, strict=True)]
        self._layer += 1
        queries = functional.pad(q, (0, 0, 0, kept[0].shape[1] - q.shape[1]))
        return self._all.attend(attention, queries, kept[0], kept[1], past)[:, : q.shape[1]]


def _extended(packing: Packing, tokens: Tensor) -> Packing:
    """Add a token to each sequence. The new rows come first, as last tokens always do."""
    n, width = packing.grid.shape
    rows, positions = torch.arange(n, device=tokens.device), packing.positions[:n] + 1
    lengths = positions - packing.starts
    is_old = torch.arange(width + 1, device=tokens.device) < lengths[:, None]
    grid = torch.where(is_old, functional.pad(packing.grid, (0, 1)) + n, rows[:, None])
    return Packing(
        torch.cat([tokens, packing.tokens]),
        torch.cat([positions, packing.positions]),
        grid,
        torch.cat([rows * (width + 1) + lengths, packing.cells + packing.cells // width]),
        packing.starts,
    )


class Branches:
    """Runs the branches of one position: all of them, or those in `group`, in the plan's order."""

    def __init__(self, batch: TracedBatch, position: str | None, group: Sequence[int] = ()) -> None:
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
        """Compute the residuals before the final norm: [rows, branches, d_model].

        `counts` says how many of each base's last tokens to return; by default one.
        """
        if counts is None or set(counts) == {1}:
            return self._run(last_only=True)
        ends = [len(base) for base in self._batch.bases]
        tokens = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
        return self._run(last_only=False)[rows_at(self._packing, tokens)]

    def generate(self) -> tuple[Tensor, Tensor]:
        """Return the greedy tokens and their logits, both [pairs, branches, new tokens].

        Later tokens attend to the patched keys and values, so the patch holds for all of them.
        """
        steps = [self._decoder.logits(self.residuals().flatten(0, 1)).max(-1)]
        if self._plan.new_tokens > 1:
            packing = self._packing.repeated(len(self._branches))
            projected = [self._keys_values(layer) for layer in range(self._plan.n_layers)]
            continuation = PatchedContinuation(self._decoder, packing, projected, self._past)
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

    def _keys_values(self, layer: int) -> list[Tensor]:
        """Return both as [kv_heads, rows * branches, d_head]: the base's until a branch enters."""
        both, n_rows = [], self._packing.n_rows
        for name, plain in zip("kv", self._batch.projected(self._packing, layer), strict=True):
            copies = plain[:, :, None].repeat(1, 1, len(self._branches), 1)
            if (run := self._projected.pop((layer, name), None)) is not None:
                copies[:, :, : run.shape[1] // n_rows] = run.unflatten(1, (n_rows, -1))
            both.append(copies.flatten(1, 2))
        return both
