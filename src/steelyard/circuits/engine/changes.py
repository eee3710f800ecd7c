"""Each source's clean output less its ablated output."""

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.models.decoder import Site
from steelyard.models.layers import wide

OUTPUTS: tuple[Site, ...] = ("z", "mlp_out")
"""The sites that a batch must keep for this."""


class Changes:
    """The batch holds one of the two runs, and `record` is the tap for the other."""

    def __init__(self, batch: Batch, *, batch_is_clean: bool = False) -> None:
        self.batch, self.dtype = batch, wide(batch.decoder.dtype)
        self._batch_is_clean = batch_is_clean
        self._changes: dict[tuple[Site, int], Tensor] = {}  # a head's at its own width

    def record(self, layer: int, site: Site, x: Tensor, n_runs: int = 1) -> Tensor:
        """Only the first run that it sees counts, also of several in one pass."""
        if site in OUTPUTS and (site, layer) not in self._changes:
            first = x.detach()[..., ::n_runs, :]
            change = self.batch.activations[site][layer].to(self.dtype).sub_(first)
            self._changes[site, layer] = change if self._batch_is_clean else change.neg_()
        return x

    def of(self, sublayer: int, out: Tensor | None = None) -> Tensor:
        """[the sublayer's sources, rows, d_model], before any post-norm of the heads' sum.

        After the last attention there are only the last tokens' rows; `out` gets zeros below them.
        """
        layer, is_mlp = divmod(sublayer - 1, 2)
        if sublayer == 0:
            changes = (self.batch.clean.to(self.dtype) - self.batch.ablated)[None]
        elif is_mlp:
            changes = self._changes["mlp_out", layer][None]
        else:
            z, weight = self._changes["z", layer], self.batch.decoder.blocks[layer].head_outputs
            room = None if out is None else out[:, : z.shape[1]]
            changes = torch.bmm(z, weight.to(self.dtype), out=room)
            changes = self.batch.less_offsets(layer, changes, slice(None))
        if out is None:
            return changes
        if sublayer == 0 or is_mlp:
            out[:, : changes.shape[1]] = changes
        out[:, changes.shape[1] :] = 0
        return out
