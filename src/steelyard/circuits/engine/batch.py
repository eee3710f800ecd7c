"""A batch of pairs with every source ablated, cut down to the tokens that a circuit can change.

Attention is causal, so under patching every activation before a pair's first differing token is
the same in the clean run, the counterfactual run and any mix of the two. That prefix is run once,
and all other passes continue from its keys and values. The other ablations reach every token.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from steelyard.circuits.engine.constants import Constants
from steelyard.circuits.engine.metrics import LOGIT_DIFFERENCE, Metric
from steelyard.models.attention import Context, KeysValues, Packing, on_grid
from steelyard.models.decoder import Decoder, Site
from steelyard.models.layers import wide
from steelyard.tasks.tokens import TokenPair

Activations = dict[Site, list[Tensor]]
"""By site and layer, on a batch's rows; after the last block's attention, on its last rows."""


class Setup(NamedTuple):
    """What all the batches of a run have in common."""

    decoder: Decoder
    constants: Constants | None = None
    """None for patching."""
    metric: Metric = LOGIT_DIFFERENCE


@dataclass(frozen=True)
class Batch:
    setup: Setup
    context: Context
    clean: Tensor  # [rows, d_model]: the token embeddings
    ablated: Tensor  # [rows, d_model]: what stands in for them
    answers: Tensor  # [pairs, 2]: correct, incorrect
    activations: Activations
    """Of the run that set the batch up."""
    residual: Tensor  # [pairs, d_model]: where that run ended

    @classmethod
    @torch.no_grad()
    def run(
        cls,
        setup: Setup,
        pairs: Sequence[TokenPair],
        sites: Collection[Site],
        *,
        clean: bool = False,
    ) -> Self:
        """Run the empty circuit, or under patching the clean prompts instead, and keep `sites`."""
        decoder, device = setup.decoder, setup.decoder.device
        prompts = [pair.clean for pair in pairs], [pair.counterfactual for pair in pairs]
        starts = [0 if setup.constants else pair.start for pair in pairs]
        # Each side has the same rows, with its own tokens.
        own = Packing.of(prompts[0], device, starts)
        whole = own if setup.constants else Packing.of(prompts[0 if clean else 1], device)
        rows, prefixes = own.rows_in(whole), whole.grid[:, : max(starts)]
        context = decoder.context(whole)
        activations: Activations = defaultdict(list)
        cache: Activations = defaultdict(list)

        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "k" and max(starts):
                cache[site].append(context.keys(x, decoder.blocks[layer].attention, prefixes))
            elif site == "v" and max(starts):
                cache[site].append(on_grid(x, prefixes))
            if site in sites:
                kept = x.index_select(-2, rows) if x.shape[-2] == whole.n_rows else x.clone()
                activations[site].append(kept)
            return x

        if setup.constants:
            constants = setup.constants.at(own.positions)
            ablated = constants.input
            residual = decoder.forward(context, ablated, tap=constants.tap(record), last_only=True)
        else:
            ablated = decoder.embed(Packing.of(prompts[1], device, starts).tokens)
            residual = decoder.forward(context, tap=record, last_only=True)
        return cls(
            setup,
            decoder.context(own, list(map(KeysValues, cache["k"], cache["v"]))),
            decoder.embed(own.tokens),
            ablated,
            own.tokens.new_tensor([(pair.correct, pair.incorrect) for pair in pairs]),
            activations,
            residual,
        )

    @property
    def decoder(self) -> Decoder:
        return self.setup.decoder

    @property
    def n_pairs(self) -> int:
        return self.context.packing.n_sequences

    @property
    def n_rows(self) -> int:
        return self.context.packing.n_rows

    def stacked(self, n: int) -> Context:
        """For n runs as one pass, in which run r of row i is row i * n + r."""
        return self.decoder.context(self.context.packing.repeated(n), self.context.past)

    @cached_property
    def clean_residual(self) -> Tensor:
        """[pairs, d_model]: where the full model ends."""
        with torch.no_grad():
            return self.decoder.forward(self.context, self.clean, last_only=True)

    @cached_property
    def clean_log_probabilities(self) -> Tensor:
        return self.log_probabilities(self.clean_residual)

    def log_probabilities(self, residual: Tensor) -> Tensor:
        """[pairs, vocabulary]."""
        return self.decoder.logits(residual).log_softmax(-1, dtype=wide(residual.dtype))

    def metric(self, residual: Tensor) -> Tensor:
        """[pairs], from the last residual [pairs, d_model], and signed so that higher is better."""
        return self.setup.metric.sign * self.setup.metric.measure(self, residual)

    def less_offsets(self, layer: int, outputs: Tensor, heads: Tensor | slice) -> Tensor:
        """Finish the heads' changes [heads, rows, d_model] that were worked out from z alone."""
        if self.setup.constants is None or self.setup.constants.offsets is None:
            return outputs
        return outputs.sub_(self.setup.constants.offsets[layer, heads, None])
