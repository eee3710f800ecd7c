"""The metric's gradient at the input of every receiver, without splitting the residual stream.

Gradients are taken at each head's q, k and v, summed over runs at that small width, and carried
back through the projection and the norm only once. With g the gradient at a q, k or v, W its
projection times the norm's gain, n the normalised residual, s the norm's divisor and d the width,
the gradient at the receiver's input is

    W'g / s  -  n (Wn . g) / (s d)

centred if the norm centres.
"""

from functools import partial

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.models.decoder import Block, Site, Tap
from steelyard.models.layers import wide


class Gradients:
    """Sums over the runs that have been added."""

    def __init__(self, batch: Batch) -> None:
        self.batch, decoder = batch, batch.decoder
        self.heads = [HeadGradients(block) for block in decoder.blocks]
        shape = (decoder.n_layers + 1, batch.n_rows, decoder.d_model)
        self.others = batch.clean.new_zeros(shape, dtype=wide(decoder.dtype))
        """[each MLP and then the logits, rows, d_model]"""

    def add_run(self, embedded: Tensor, tap: Tap) -> None:
        """Run forward from these token embeddings, showing `tap` each activation, and back."""
        decoder = self.batch.decoder
        earliest: list[Tensor] = []

        def watch(layer: int, site: Site, x: Tensor) -> Tensor:
            tap(layer, site, x.detach())
            if site == "attention_in":
                self.heads[layer].begin_run(x.detach())
            elif site in ("q", "k", "v"):
                x = _per_query_head(x, decoder.n_heads)
                x.register_hook(partial(self.heads[layer].add, site, x.detach()))
                if layer == 0:
                    earliest.append(x)
            elif site == "mlp_in":
                x = x.view_as(x)  # so that its gradient leaves out the skip connection's
                x.register_hook(partial(self._add_other, layer))
            return x

        with torch.enable_grad():
            embedded = embedded.detach().requires_grad_()
            residual = decoder.forward(self.batch.context, embedded, tap=watch, last_only=True)
            residual.register_hook(partial(self._add_other, decoder.n_layers))
            # The hooks collect each gradient as the pass goes by on its way to the first layer.
            torch.autograd.grad(self.batch.logit_difference(residual).sum(), earliest)

    def _add_other(self, index: int, gradient: Tensor) -> None:
        self.others[index, : len(gradient)] += gradient


class HeadGradients:
    """Those of one layer's heads, in factored form."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._normalised: list[Tensor] = []  # each run's n, [rows, d_model]
        self._scaled: dict[Site, Tensor] = {}  # the sum of g / s, [heads, rows, d_head]
        self._along: dict[Site, list[Tensor]] = {}  # each run's (Wn . g) / s, [heads, rows, 1]
        # What a projection gives for n = 0. Taken off its output, it leaves Wn.
        origin = block.attention_norm(torch.zeros_like(block.q.weight[0, :1]))
        self._offsets = {site: project(origin) for site, project in block.qkv.items()}

    def begin_run(self, residual: Tensor) -> None:
        norm = self.block.attention_norm
        centred = norm.centre(residual.to(wide(residual.dtype)))
        self._inverse_scale = norm.inverse_scale(centred)
        self._normalised.append(centred * self._inverse_scale)

    def add(self, site: Site, projected: Tensor, gradient: Tensor) -> None:
        scaled = gradient * self._inverse_scale
        offsets = _per_query_head(self._offsets[site], len(projected))
        along = (projected.to(scaled.dtype) - offsets).mul_(scaled).sum(-1, keepdim=True)
        self._along.setdefault(site, []).append(along)
        self._scaled[site] = self._scaled[site].add_(scaled) if site in self._scaled else scaled

    def expand(self, out: Tensor) -> Tensor:
        """Write the gradients into `out` [3 * heads, rows, d_model]."""
        norm = self.block.attention_norm
        for (site, linear), part in zip(self.block.qkv.items(), out.chunk(3), strict=True):
            weight = norm.centre(linear.weight.to(out.dtype) * norm.gain)
            torch.bmm(self._scaled[site], _per_query_head(weight, len(part)), out=part)
            for along, normalised in zip(self._along[site], self._normalised, strict=True):
                part.addcmul_(along, normalised, value=-1 / out.shape[-1])
        return out


def _per_query_head(x: Tensor, n_heads: int) -> Tensor:
    """Under grouped attention, each query head has a k and a v receiver of its own."""
    return x if len(x) == n_heads else x.repeat_interleave(n_heads // len(x), dim=0)
