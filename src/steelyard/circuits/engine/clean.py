"""The clean run of a batch, from which other runs branch off at any layer."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Activations, Batch, Setup
from steelyard.circuits.engine.changes import OUTPUTS, Changes
from steelyard.models.decoder import Site, Tap
from steelyard.tasks.tokens import TokenPair


class CleanRun:
    @torch.no_grad()
    def __init__(
        self, setup: Setup, pairs: Sequence[TokenPair], sites: Collection[Site] = ()
    ) -> None:
        self.batch = Batch.run(setup, pairs, OUTPUTS)
        self.changes = Changes(self.batch)
        self.activations: Activations = defaultdict(list)

        def record(layer: int, site: Site, x: Tensor) -> Tensor:
            if site == "attention_in" or site in sites:
                self.activations[site].append(x)
            return self.changes.record(layer, site, x)

        batch = self.batch
        self.residual = setup.decoder.forward(
            batch.context, batch.clean, tap=record, last_only=True
        )


def entry(sublayer: int) -> tuple[int, Site]:
    """The layer and the site at which what a sublayer writes can be changed."""
    if sublayer == 0:
        return 0, "attention_in"
    layer, is_mlp = divmod(sublayer - 1, 2)
    return layer, "mlp_out" if is_mlp else "attention_out"


def shifted(sublayer: int, shift: Tensor, entering: Tensor, then: Tap) -> tuple[Tensor, Tap]:
    """The residual and the tap with which to resume at the sublayer's layer, so that `shift` is
    added to what the sublayer writes. `entering` is the clean residual there."""
    if sublayer == 0:
        return entering + shift.to(entering.dtype), then
    place = entry(sublayer)

    def add(layer: int, site: Site, x: Tensor) -> Tensor:
        return then(layer, site, x + shift[: len(x)].to(x.dtype) if (layer, site) == place else x)

    return entering, add
