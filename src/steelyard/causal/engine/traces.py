"""Runs bases and sources unpatched, and keeps the activations that the patched runs will read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from steelyard.causal.engine.plan import PADDING, PatchPair, PatchPlan, Tokens
from steelyard.causal.sites import Site
from steelyard.models.attention import KeysValues, Packing, on_grid
from steelyard.models.decoder import Decoder


class Trace(NamedTuple):
    """Holds one pair's activations. Pairs that were recorded together share the first two."""

    keys_values: Tensor  # [rows, cached layers * 2, kv_heads, d_head], as projected
    stream: Tensor  # [rows, entries, d_model]: the residual that enters each entry layer
    rows: Tensor  # [the base's tokens]
    sources: Mapping[Site, Tensor]  # [the position's tokens, width]


@torch.no_grad()
def record(decoder: Decoder, plan: PatchPlan, pairs: Sequence[PatchPair]) -> list[Trace]:
    """Run a batch's bases and sources once, and return each pair's trace."""
    packing = Packing.of([pair.base for pair in pairs], decoder.device)
    n_planes = 2 * (plan.n_layers - plan.first_cached_layer)
    new = decoder.embedding.new_empty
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

    places = [{name: place.source for name, place in pair.places.items()} for pair in pairs]
    prompts = [pair.source for pair in pairs]
    sources = read_sites(decoder, plan.sites, prompts, places, pairs[0].pad_token)
    return [
        Trace(keys_values, stream, packing.grid[index, : len(pair.base)], sources[index])
        for index, pair in enumerate(pairs)
    ]


@torch.no_grad()
def read_sites(
    decoder: Decoder,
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
    packing = Packing.of([p[:end] for p, end in zip(prompts, ends, strict=True)], decoder.device)
    flat = {position: [i for indices in each for i in indices] for position, each in wanted.items()}
    vectors = _read(decoder, sites, packing, {p: rows_at(packing, wanted[p]) for p in wanted})
    if any(PADDING in indices for indices in flat.values()):
        # In MIB a padding token attends only to itself, and has the position 1.
        alone = Packing.of([[pad_token]], decoder.device)
        alone = replace(alone, positions=alone.positions + 1)
        padding = _read(decoder, sites, alone, dict.fromkeys(wanted, alone.cells))
        for site in sites:
            vectors[site][alone.cells.new_tensor(flat[site.position]) == PADDING] = padding[site]
    parts = [vectors[site].split(list(map(len, wanted[site.position]))) for site in sites]
    return [dict(zip(sites, found, strict=True)) for found in zip(*parts, strict=True)]


def _read(
    decoder: Decoder, sites: Sequence[Site], packing: Packing, rows: Mapping[str, Tensor]
) -> dict[Site, Tensor]:
    found = {}

    def tap(layer: int, name: str, x: Tensor) -> Tensor:
        for site in sites if name in ("residual", "z") else ():
            if site.layer == layer and (name == "residual") == (site.head is None):
                found[site] = (x if site.head is None else x[site.head])[rows[site.position]]
        return x

    decoder.forward(decoder.context(packing), tap=tap, stop=1 + max(site.layer for site in sites))
    return found


def rows_at(packing: Packing, tokens: Sequence[Sequence[int]]) -> Tensor:
    """Find the packed rows of these tokens of each sequence, one sequence after another."""
    sequence = packing.grid.new_tensor([i for i, indices in enumerate(tokens) for _ in indices])
    token = packing.grid.new_tensor([index for indices in tokens for index in indices])
    return packing.grid[sequence, token - packing.starts[sequence]]


class TracedBatch:
    """Joins pairs with their traces, which may have been recorded at different times."""

    def __init__(
        self, decoder: Decoder, plan: PatchPlan, pairs: Sequence[PatchPair], traces: Sequence[Trace]
    ) -> None:
        self.decoder, self.plan, self.pairs, self._traces = decoder, plan, pairs, traces
        self.bases = [pair.base for pair in pairs]
        self._offsets = traces[0].rows.new_tensor([0, *accumulate(map(len, self.bases))])
        self._keys_values = torch.cat([trace.keys_values[trace.rows] for trace in traces])
        self._stream = torch.cat([trace.stream[trace.rows] for trace in traces])

    def source(self, site: Site) -> Tensor:
        """Gather the sources' vectors at a site: [tokens, width]."""
        return torch.cat([trace.sources[site] for trace in self._traces])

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


class TraceCache:
    """Keeps the first traces that fit. Epochs visit all pairs, so evicting gains nothing."""

    def __init__(self, decoder: Decoder, plan: PatchPlan, n_bytes: int) -> None:
        self._decoder, self._plan, self._room = decoder, plan, n_bytes
        self._traces: dict[PatchPair, Trace] = {}

    def batch(self, pairs: Sequence[PatchPair]) -> TracedBatch:
        """Make a batch of these pairs, recording the traces that are not kept."""
        missing = [pair for pair in pairs if pair not in self._traces]
        traces = record(self._decoder, self._plan, missing) if missing else []
        fresh = dict(zip(missing, traces, strict=True))
        size = sum(trace.keys_values.nbytes + trace.stream.nbytes for trace in traces[:1])
        size += sum(part.nbytes for trace in traces for part in trace.sources.values())
        if size <= self._room:
            self._room -= size
            self._traces |= fresh
        found = [fresh.get(pair) or self._traces[pair] for pair in pairs]
        return TracedBatch(self._decoder, self._plan, pairs, found)

    def close(self) -> None:
        """Free the kept traces."""
        self._traces, self._room = {}, 0
