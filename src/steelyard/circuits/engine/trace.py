"""The activations and gradients of a batch of pairs by name, for a user's method to read.

The engine's rows are laid out as [pairs, tokens], and no prefix is skipped.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import (
    Activations,
    PairBatch,
    PatchSetup,
    centred,
    output_site,
    shifted,
    value_constants,
)
from steelyard.circuits.engine.gradients import (
    ReceiverGradients,
    SourceGradients,
    StackedRuns,
    refuse_kl,
)
from steelyard.circuits.engine.metrics import Readout
from steelyard.circuits.graph import Graph
from steelyard.core.errors import SteelyardError, quote, suggest
from steelyard.models.attention import Packing
from steelyard.models.decoder import Site, Tap, no_tap
from steelyard.models.layers import wide
from steelyard.tasks.tokens import TokenPair

Names = str | Sequence[str] | None
"""One name, a list of them, or None for all in the graph's order."""

_KEPT: tuple[Site, ...] = ("attention_in", "z", "attention_out", "mlp_in", "mlp_out", "residual")


class Trace:
    """Some pairs' clean run, their ablated run, and the metric's gradients on the clean one.

    One name gives [pairs, tokens, d_model], and a list or None puts an axis of names in front.
    Token t is position t of the prompt. If answers have several tokens, the last token of each of
    `pair.branches` follows the prompt. Zeros pad the shorter pairs at the end.
    """

    def __init__(self, setup: PatchSetup, graph: Graph, pairs: Sequence[TokenPair]) -> None:
        self.pairs, self.graph = list(pairs), graph
        decoder, readout = setup.decoder, Readout(setup.decoder, pairs)
        owners = [owner for owner, _ in readout.reads]
        packing, other = (
            Packing.of(readout.sequences(clean=clean), decoder.device, [0] * len(owners), owners)
            for clean in (True, False)
        )
        context, embedded = decoder.context(packing), decoder.embed(packing.tokens)
        self._constants = setup.constants and setup.constants.at(packing.positions)
        ablated = self._constants.input if self._constants else decoder.embed(other.tokens)
        self._batch = PairBatch(setup, context, embedded, ablated, readout, {}, embedded[:0])
        self._width = max(len(pair.clean) + len(pair.branches) for pair in pairs)
        self._places = _places(readout, packing, self._width)
        self._runs: dict[bool, Activations] = {}
        self._latest: tuple[Any, Tensor] = (None, embedded)

    @property
    def metric(self) -> Tensor:
        """The metric [pairs] of the clean run, signed so that higher is better."""
        return self._batch.metric(self._run(False)["residual"][-1][: self._batch.n_reads])

    def outputs(self, sources: Names = None, *, ablated: bool = False) -> Tensor:
        """Read what sources write in the clean run, or what the ablation puts in its place."""
        return self._read("source", sources, Trace._outputs, ablated)

    def inputs(self, receivers: Names = None, *, ablated: bool = False) -> Tensor:
        """Read what receivers get before their norm, in the clean run or with all edges ablated."""
        return self._read("receiver", receivers, Trace._inputs, ablated)

    def changes(self, sources: Names = None) -> Tensor:
        """Read clean less ablated outputs as receivers get them: through a post-norm's Jacobian."""
        return self._read("source", sources, Trace._changes)

    def output_gradients(self, sources: Names = None) -> Tensor:
        """Read the metric's gradient at sources' outputs."""
        return self._read("source", sources, Trace._output_gradients, summed=True)

    def input_gradients(self, receivers: Names = None) -> Tensor:
        """Read the metric's gradient at receivers' inputs, each through that receiver alone."""
        return self._read("receiver", receivers, Trace._input_gradients, summed=True)

    def metric_with(self, source: str, shift: Tensor) -> Tensor:
        """Compute the metric [pairs] with `shift` [pairs, tokens, d_model] added to an output."""
        batch, shape = self._batch, [len(self.pairs), self._width, self.graph.d_model]
        if list(shift.shape) != shape:
            raise SteelyardError(f"A shift has the shape {shape}, not {list(shift.shape)}.")
        ((sublayer, _),) = self._find("source", [source])
        layer, rows = output_site(sublayer)[0], shift.to(batch.clean).flatten(0, 1)[self._places]
        x, tap = shifted(sublayer, rows, self._run(False)["attention_in"][layer], no_tap)
        return batch.metric(batch.decoder.resume(batch.context, x, layer, tap=tap, last_only=True))

    @torch.no_grad()
    def _read(
        self, kind: str, names: Names, read: Callable[..., Tensor], *more: Any, summed: bool = False
    ) -> Tensor:
        """Gather names from `read`, which gives a whole sublayer's [members, rows, d_model]."""
        found = self._find(kind, [names] if isinstance(names, str) else names)
        shape = (len(found), len(self.pairs), self._width, self.graph.d_model)
        out = self._batch.clean.new_zeros(shape, dtype=wide(self._batch.decoder.dtype))
        for (sublayer, member), grid in zip(found, out.flatten(1, 2), strict=True):
            if self._latest[0] != (key := (read, sublayer, more)):
                self._latest = key, read(self, sublayer, *more)
            rows = self._latest[1][member].to(out.dtype)
            # A token that is read and also leads on has two rows, each with part of its gradient.
            grid.index_put_((self._places[: len(rows)],), rows, accumulate=summed)
        return out[0] if isinstance(names, str) else out

    def _find(self, kind: str, names: Sequence[str] | None) -> list[tuple[int, int]]:
        """Give each name's sublayer, and its place in it. The logits are one past the last."""
        graph = self.graph
        known = graph.sources if kind == "source" else graph.receivers
        sizes = [graph.n_heads * (1 if kind == "source" else 3), 1] * graph.n_layers
        sizes = [1, *sizes] if kind == "source" else [0, *sizes, 1]
        places = [(sublayer, i) for sublayer, size in enumerate(sizes) for i in range(size)]
        by_name = dict(zip(known, places, strict=True))
        for name in names or ():
            if name not in by_name:
                raise SteelyardError(
                    f"There is no {kind} {quote(name)} in a graph of {graph}."
                    f"{suggest(str(name), known)} `graph.{kind}s` lists them."
                )
        return places if names is None else [by_name[name] for name in names]

    @torch.no_grad()
    def _run(self, ablated: bool) -> Activations:
        if ablated not in self._runs:
            batch, kept = self._batch, defaultdict[Site, list[Tensor]](list)

            def record(layer: int, site: Site, x: Tensor) -> Tensor:
                if site in _KEPT:
                    kept[site].append(x)
                return x

            tap = self._constants.tap(record) if ablated and self._constants else record
            batch.decoder.forward(batch.context, batch.ablated if ablated else batch.clean, tap=tap)
            self._runs[ablated] = kept
        return self._runs[ablated]

    def _outputs(self, sublayer: int, ablated: bool) -> Tensor:
        batch, decoder, (layer, site) = self._batch, self._batch.decoder, output_site(sublayer)
        if sublayer == 0:
            outputs = (batch.ablated if ablated else batch.clean)[None]
        elif site == "mlp_out":
            outputs = self._run(ablated)[site][layer][None]
        else:
            z = self._run(ablated)["z"][layer] - self._value_constants[layer]
            outputs = decoder.blocks[layer].write_each(z)
            if ablated and self._constants and self._constants.offsets is not None:
                outputs += self._constants.offsets[layer, :, None]
        return centred(decoder, outputs.to(wide(outputs.dtype)))

    def _changes(self, sublayer: int) -> Tensor:
        changes = self._outputs(sublayer, False) - self._outputs(sublayer, True)
        layer, site = output_site(sublayer)
        norm = self._batch.decoder.blocks[layer].attention_post_norm
        if site == "attention_out" and norm is not None:
            norm.push_forward(self._run(False)[site][layer], changes)
        return changes

    def _inputs(self, sublayer: int, ablated: bool) -> Tensor:
        run, (layer, is_mlp) = self._run(ablated), divmod(sublayer - 1, 2)
        if layer == self.graph.n_layers:
            x = run["residual"][-1]
        else:
            x = run["mlp_in" if is_mlp else "attention_in"][layer]
        x = centred(self._batch.decoder, x.to(wide(x.dtype)))
        return x.expand(3 * self.graph.n_heads, -1, -1)

    def _output_gradients(self, sublayer: int) -> Tensor:
        return self._at_sources.of(sublayer).expand(self.graph.n_heads, -1, -1)

    def _input_gradients(self, sublayer: int) -> Tensor:
        return self._at_receivers.of(sublayer)

    @cached_property
    def _value_constants(self) -> Tensor:
        return value_constants(self._batch.decoder)

    @cached_property
    def _at_sources(self) -> SourceGradients:
        gradients = SourceGradients(self._batch, self.graph)
        gradients.add(self._clean_pass())
        return gradients

    @cached_property
    def _at_receivers(self) -> ReceiverGradients:
        gradients = ReceiverGradients(self._batch, self.graph)
        gradients.add(self._clean_pass())
        return gradients

    def _clean_pass(self) -> StackedRuns:
        batch = self._batch
        refuse_kl(batch.setup.metric)

        def call(tap: Tap) -> Tensor:
            embedded = batch.clean.detach().requires_grad_()
            return batch.decoder.forward(batch.context, embedded, tap=tap, last_only=True)

        return StackedRuns(1, call)


def _places(readout: Readout, packing: Packing, width: int) -> Tensor:
    """Find the place of each row [rows] in a flattened [pairs, width]."""
    grid = []
    for owner, branch in readout.reads:
        length, branches = len(readout.pairs[owner].clean), readout.pairs[owner].branches
        beyond = (length + branches.index(branch[: n + 1]) for n in range(len(branch)))
        places = [owner * width + token for token in (*range(length), *beyond)]
        grid += places + [0] * (packing.grid.shape[1] - len(places))
    return packing.tokens.new_tensor(grid)[packing.cells]
