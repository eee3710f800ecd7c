"""Patches on our decoder, which recompute only what follows each patch.

A batch's bases and sources run once. A branch then restarts the base at its patch: later layers
only, from the patched token on. The branches that patch the same positions run as one batch, which
each joins at its own layer.

This is the only part of the track that reads the decoder's blocks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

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
from steelyard.causal.sites import ALL, RESIDUAL, Site
from steelyard.models.attention import Attention, Context, KeysValues, Packing, on_grid
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import Linear, Norm

_TAPS = {"head": "z", "attention": "attention_out", "mlp": "mlp_out", RESIDUAL: "residual"}
"""The decoder's name for each kind of site."""


@dataclass(frozen=True)
class CachedEngine:
    """The `Engine` of a `Decoder`."""

    decoder: Decoder

    def read(
        self, sites: Sequence[Site], prompts: Sequence[Tokens], wanted: Wanted, start: int = 0
    ) -> dict[Site, Tensor]:
        packing, found = Packing.of(prompts, self.decoder.device), {}
        rows = {position: rows_at(packing, tokens) for position, tokens in wanted.items()}

        def tap(layer: int, name: str, x: Tensor) -> Tensor:
            for site in sites:
                if site.layer == layer and _TAPS[site.kind] == name:
                    found[site] = (x if site.head is None else x[site.head])[rows[site.position]]
            return x

        context = self.decoder.context(replace(packing, positions=packing.positions + start))
        stop = 1 + max(site.layer for site in sites)
        _tapped_after_norms(self.decoder).forward(context, tap=tap, stop=stop)
        return found

    def record(self, plan: PatchPlan, bases: Sequence[Tokens]) -> list[BaseTrace]:
        decoder = self.decoder
        packing = Packing.of(bases, decoder.device)
        n_planes = 2 * (plan.n_layers - plan.first_cached_layer)
        new = decoder.like.new_empty
        keys_values = new(packing.n_rows, n_planes, decoder.n_kv_heads, decoder.d_head)
        stream = new(packing.n_rows, len(plan.entries), decoder.d_model)

        def tap(layer: int, site: str, x: Tensor) -> Tensor:
            if site in ("k", "v") and layer >= plan.first_cached_layer:
                plane = 2 * (layer - plan.first_cached_layer) + (site == "v")
                keys_values[:, plane] = x.transpose(0, 1)
            elif site == "attention_in" and layer in plan.entries:
                stream[:, plan.entries.index(layer)] = x
            return x

        # Past the last block only the last token is read, unless teacher forcing reads a few more.
        reads_final = plan.n_layers in plan.entries
        last_only = not reads_final or not plan.sites
        final = decoder.forward(decoder.context(packing), tap=tap, last_only=last_only)
        if reads_final:
            stream[: len(final), -1] = final
        return [
            BaseTrace(keys_values, stream, packing.grid[index, : len(base)])
            for index, base in enumerate(bases)
        ]

    def passes(
        self, batch: TracedBatch, groups: Mapping[Positions, list[int]]
    ) -> Iterator[tuple[list[int], Branches]]:
        cache = BaseCache(self.decoder, batch)
        for positions, group in groups.items():
            yield group, CachedBranches(cache, positions, group)

    def sizer(
        self, plan: PatchPlan, pairs: Sequence[PatchPair], training: bool
    ) -> Callable[[PatchPair, int], int]:
        decoder = self.decoder
        block = 3 * decoder.d_mlp + 8 * decoder.d_model
        cached = 2 * (plan.n_layers - plan.first_cached_layer) * decoder.n_kv_heads * decoder.d_head
        per_token = block + 3 * (cached + len(plan.entries) * decoder.d_model)
        per_token += 2 * decoder.d_model * sum(site.position == ALL for site in plan.sites)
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

        def size_of(pair: PatchPair, logit_bytes: int) -> int:
            length = max(len(pair.base), len(pair.source))
            scores = 3 * decoder.n_heads * length  # attention scores, for each row
            patched = max(
                (len(pair.base) - pair.start(position)) * (per_row[position] + scores * len(group))
                + logit_bytes // decoder.dtype.itemsize * len(group)
                for position, group in plan.groups.items()
            )
            return (length * (per_token + scores) + patched) * decoder.dtype.itemsize

        return size_of


@dataclass(frozen=True, kw_only=True)
class _NormedLinear(Linear):
    norm: Norm

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(super().__call__(x))


def _tapped_after_norms(decoder: Decoder) -> Decoder:
    """Make `attention_out` what is added to the residual stream, also where a norm comes last."""

    def folded(block: Block) -> Block:
        if block.attention_post_norm is None:
            return block
        out = _NormedLinear(block.out.weight, block.out.bias, norm=block.attention_post_norm)
        return replace(block, out=out, attention_post_norm=None)

    return replace(decoder, blocks=list(map(folded, decoder.blocks)))


def rows_at(packing: Packing, tokens: Sequence[Sequence[int]]) -> Tensor:
    """Find the packed rows of these tokens of each sequence, one sequence after another."""
    sequence = packing.grid.new_tensor([i for i, indices in enumerate(tokens) for _ in indices])
    token = packing.grid.new_tensor([index for indices in tokens for index in indices])
    return packing.grid[sequence, token - packing.starts[sequence]]


class BaseCache:
    """Holds the unpatched activations of one batch's bases, token after token."""

    def __init__(self, decoder: Decoder, batch: TracedBatch) -> None:
        self.decoder, self.batch, self.plan = decoder, batch, batch.plan
        self.bases, traces = [pair.base for pair in batch.pairs], batch.bases
        self._offsets = traces[0].rows.new_tensor([0, *accumulate(map(len, self.bases))])
        self._keys_values = torch.cat([trace.keys_values[trace.rows] for trace in traces])
        self._stream = torch.cat([trace.stream[trace.rows] for trace in traces])

    def stream(self, packing: Packing, layer: int) -> Tensor:
        """Gather the unpatched residual that enters the layer: [rows, d_model]."""
        return self._stream[self._tokens(packing), self.plan.entries.index(layer)]

    def projected(self, packing: Packing, layer: int) -> list[Tensor]:
        """Gather the unpatched keys and values, both [kv_heads, rows, d_head]."""
        plane, tokens = 2 * (layer - self.plan.first_cached_layer), self._tokens(packing)
        return [self._keys_values[tokens, plane + i].transpose(0, 1) for i in (0, 1)]

    def past(self, length: int) -> list[KeysValues] | None:
        """Build the cache of each base's first `length` tokens. Unused layers get a stand-in."""
        first, decoder = self.plan.first_cached_layer, self.decoder
        if length == 0 or first == decoder.n_layers:
            return None
        starts = [base[:length] for base in self.bases]
        packing = Packing.of(starts, decoder.device, [0] * len(starts))
        context, past = decoder.context(packing), []
        for layer in range(first, decoder.n_layers):
            keys, values = self.projected(packing, layer)
            ready = context.keys(keys, decoder.blocks[layer].attention, packing.grid)
            past.append(KeysValues(ready, on_grid(values, packing.grid)))
        return [past[0]] * first + past

    def _tokens(self, packing: Packing) -> Tensor:
        return self._offsets[packing.cells // packing.grid.shape[1]] + packing.positions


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
        super().__init__(packing, past)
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


class CachedBranches(Branches):
    """Runs a group of the branches that patch these positions, as copies of each base."""

    def __init__(self, cache: BaseCache, positions: Positions, group: Sequence[int]) -> None:
        batch = cache.batch
        self._cache, self._batch, self._plan = cache, batch, batch.plan
        self._decoder = _tapped_after_norms(cache.decoder)
        self._branches = [self._plan.branches[index] for index in group]
        starts = [pair.start(positions) for pair in batch.pairs]
        self._packing = Packing.of(cache.bases, self._decoder.device, starts)
        self._past = cache.past(max(starts))
        self._patched = {
            name: rows_at(self._packing, [pair.places[name].base for pair in batch.pairs])
            for name in positions
        }
        self._tapped: dict[tuple[int, str], list[tuple[int, Site]]] = {}
        """The copy and the site of each patch that is made after its branch has entered."""
        for copy, branch in enumerate(self._branches):
            for site in branch:
                if site.layer >= self._plan.entry(branch):
                    self._tapped.setdefault((site.layer, _TAPS[site.kind]), []).append((copy, site))
        self._projected: dict[tuple[int, str], Tensor] = {}

    def logits(self, counts: Sequence[int] | None = None) -> Tensor:
        residuals = self._residuals(counts)
        return self._decoder.logits(residuals.flatten(0, 1)).unflatten(0, residuals.shape[:2])

    def logits_of(self, tokens: Tensor) -> Tensor:
        n_branches, residuals = len(self._branches), self._residuals().flatten(0, 1)
        logits = self._decoder.logits_of(residuals, tokens.repeat_interleave(n_branches, 0))
        return logits.unflatten(0, (-1, n_branches))

    def generate(self) -> tuple[Tensor, Tensor]:
        """Later tokens attend to the patched keys and values."""
        steps = [self.logits().flatten(0, 1).max(-1)]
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

    def _residuals(self, counts: Sequence[int] | None = None) -> Tensor:
        """Compute the residuals before the final norm: [rows, branches, d_model]."""
        if counts is None or set(counts) == {1}:
            return self._run(last_only=True)
        ends = [len(base) for base in self._cache.bases]
        tokens = [range(end - count, end) for end, count in zip(ends, counts, strict=True)]
        return self._run(last_only=False)[rows_at(self._packing, tokens)]

    def _run(self, *, last_only: bool) -> Tensor:
        plan, decoder, n_pairs = self._plan, self._decoder, len(self._batch.pairs)
        # A patch addresses all rows, so the last block may not drop any before it.
        trim = last_only and all(layer < plan.n_layers - 1 for layer, _ in self._tapped)
        entries = sorted(set(map(plan.entry, self._branches)))
        x = decoder.like.new_empty(self._packing.n_rows, 0, decoder.d_model)
        for entry, stop in zip(entries, [*entries[1:], plan.n_layers], strict=True):
            stream = self._cache.stream(self._packing, entry)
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
            if site.layer < self._plan.entry(branch):
                rows = self._patched[site.position]
                stream = stream.index_put((rows,), self._batch.swap(branch, site, stream[rows]))
        return stream

    def _tap(self, layer: int, name: str, x: Tensor) -> Tensor:
        if name in ("k", "v") and self._plan.new_tokens > 1:
            self._projected[layer, name] = x
        if (layer, name) not in self._tapped:
            return x
        patched = x.unflatten(-2, (self._packing.n_rows, -1)).clone()  # [..., rows, copies, width]
        for copy, site in self._tapped[layer, name]:
            at = (... if site.head is None else site.head, self._patched[site.position], copy)
            patched[*at, :] = self._batch.swap(self._branches[copy], site, patched[*at, :])
        return patched.flatten(-3, -2)

    def _keys_values(self, layer: int) -> list[Tensor]:
        """Return both as [kv_heads, rows * branches, d_head]: the base's until a branch enters."""
        both, n_rows = [], self._packing.n_rows
        for name, plain in zip("kv", self._cache.projected(self._packing, layer), strict=True):
            copies = plain[:, :, None].repeat(1, 1, len(self._branches), 1)
            if (run := self._projected.pop((layer, name), None)) is not None:
                copies[:, :, : run.shape[1] // n_rows] = run.unflatten(1, (n_rows, -1))
            both.append(copies.flatten(1, 2))
        return both
