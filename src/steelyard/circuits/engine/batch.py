"""A batch of pairs, cut down to the tokens that patching can change.

Attention is causal, so before a pair's first differing token every activation is the same in the
clean run, the counterfactual run and any mix of the two. That prefix is run once, and all other
passes continue from its keys and values.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from steelyard.models.attention import Context, KeysValues, on_grid
from steelyard.models.decoder import Decoder, Site
from steelyard.models.packing import Packing
from steelyard.tasks.tokens import TokenPair

Activations = dict[Site, list[Tensor]]
"""By site and layer, on a batch's rows; after the last block's attention, on its last rows."""


@dataclass(frozen=True)
class Batch:
    decoder: Decoder
    context: Context
    clean: Tensor  # [rows, d_model]: the token embeddings
    counterfactual: Tensor  # [rows, d_model]
    answers: Tensor  # [pairs, 2]: correct, incorrect
    activations: Activations
    """Of the run that gave the prefixes."""
    residual: Tensor  # [pairs, d_model]: where that run ended

    @classmethod
    @torch.no_grad()
    def run(
        cls, decoder: Decoder, pairs: Sequence[TokenPair], sites: Collection[Site], *, clean: bool
    ) -> Self:
        """Run the clean or the counterfactual prompts whole, and keep `sites` past the prefixes."""
        starts = [pair.start for pair in pairs]
        prompts = [pair.clean for pair in pairs], [pair.counterfactual for pair in pairs]
        whole = Packing.of(prompts[0 if clean else 1], decoder.device)
        # Each side has the same rows, with its own tokens.
        ends = [Packing.of(side, decoder.device, starts) for side in prompts]
        rows, prefixes = ends[0].rows_in(whole), whole.grid[:, : max(starts)]
        context = decoder.context(whole)
        activations: Activations = defaultdict(list)
        cache: Activations = defaultdict(list)

        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            if site in ("k", "v"):
                norm = decoder.blocks[layer].attention.k_norm
                cache[site].append(
                    on_grid(context.prepare(x, norm) if site == "k" else x, prefixes)
                )
            if site in sites:
                activations[site].append(
                    x.index_select(-2, rows) if x.shape[-2] == whole.n_rows else x
                )
            return x

        residual = decoder.forward(context, tap=record, last_only=True)
        return cls(
            decoder,
            decoder.context(ends[0], list(map(KeysValues, cache["k"], cache["v"]))),
            decoder.embed(ends[0].tokens),
            decoder.embed(ends[1].tokens),
            whole.tokens.new_tensor([(pair.correct, pair.incorrect) for pair in pairs]),
            activations,
            residual,
        )

    @property
    def n_pairs(self) -> int:
        return self.context.packing.n_sequences

    @property
    def n_rows(self) -> int:
        return self.context.packing.n_rows

    def logit_difference(self, residual: Tensor) -> Tensor:
        """The metric [pairs], from the last residual [pairs, d_model]."""
        logits = self.decoder.logits_of(residual, self.answers)
        return logits[:, 0] - logits[:, 1]
