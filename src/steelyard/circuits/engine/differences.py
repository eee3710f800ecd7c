"""How each source's output differs from its ablated output, and what receivers see of it."""

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.circuits.graph import Graph
from steelyard.models.layers import Norm, wide

# Up to this share of kept edges, a CPU is faster adding those than multiplying by the whole mask.
_SPARSE_BELOW = 0.5


def n_slots(graph: Graph, n_sources: int, *, post_norms: bool) -> int:
    """For a circuit that runs so many sources."""
    return 1 + n_sources + graph.n_layers * post_norms


class Differences:
    """Those of one circuit, with the edges `kept` [sources, receivers], on one batch.

    Only the sources that it runs take a slot, in the order they are reached. Slot 0 holds the
    residual to which the differences are added.
    """

    def __init__(self, kept: Tensor, buffer: Tensor, *, post_norms: bool) -> None:
        # [rows, slots, d_model]: one token's slots lie together, and fit a core's cache.
        self._values, self._kept, self._used = buffer, kept.to(buffer), 1
        # [rows, receivers, slots]: what each receiver takes of each slot. Only a post-norm makes
        # that depend on the token.
        n_rows, slots, _ = buffer.shape
        self._weights = buffer.new_ones(n_rows if post_norms else 1, kept.shape[1], slots)

    def add(self, sources: Tensor, differences: Tensor) -> None:
        """Record differences [rows, sources, d_model], on all rows or on the last tokens' only."""
        self._append(differences, self._kept[sources].T)

    def add_normed(self, sources: Tensor, differences: Tensor, total: Tensor, norm: Norm) -> None:
        """Record heads whose sum passes an RMSNorm; `total` is their ablated sum."""
        self._append(*through_post_norm(differences, total, self._kept[sources].T, norm))

    def read(self, receivers: Tensor, residual: Tensor, rows: slice) -> Tensor:
        """What the receivers read, [rows, receivers, d_model], from an ablated residual."""
        values = self._values[rows]
        values[:, 0] = residual[rows]
        by_token = len(self._weights) > 1
        weights = self._weights[rows if by_token else slice(1), receivers, : self._used]
        if (
            values.is_cpu
            and not by_token
            and weights.count_nonzero() < _SPARSE_BELOW * weights.numel()
        ):
            return _sparse_mix(weights[0], values)
        return torch.bmm(weights.expand(len(values), -1, -1), values[:, : self._used])

    def _append(self, values: Tensor, weights: Tensor) -> None:
        n_rows, n_new, _ = values.shape
        slots = slice(self._used, self._used + n_new)
        self._values[:n_rows, slots] = values
        self._values[n_rows:, slots] = 0
        self._weights[: n_rows if weights.dim() == 3 else None, :, slots] = weights
        self._used = slots.stop


def through_post_norm(
    differences: Tensor, total: Tensor, mask: Tensor, norm: Norm
) -> tuple[Tensor, Tensor]:
    """What heads change after the RMSNorm of their sum, as vectors and each receiver's weights.

    Each receiver normalises a sum of its own. That sum is a mix of the same few vectors, so its
    length follows from their Gram matrix, and the norm becomes a weight on each of them.

    From differences [rows, heads, d_model], the ablated sum `total` [rows, d_model] and a mask
    [(rows,) receivers, heads] come [rows, 1 + heads, d_model] and [rows, receivers, 1 + heads].
    """
    n_rows, _, d_model = differences.shape
    parts = torch.cat([total[:n_rows, None], differences], dim=1).to(wide(total.dtype))
    mix = functional.pad(mask, (1, 0), value=1).to(parts.dtype)
    gram = parts @ parts.mT / d_model  # [rows, parts, parts]
    mean_square = ((mix @ gram) * mix).sum(-1, keepdim=True).clamp(min=0)
    weights = mix * torch.rsqrt(mean_square + norm.eps)
    # The residual already holds the ablated sum, normalised.
    weights[..., 0] -= torch.rsqrt(gram[:, :1, 0] + norm.eps)
    return (parts * norm.gain).to(total.dtype), weights


def _sparse_mix(weights: Tensor, values: Tensor) -> Tensor:
    """weights [receivers, first slots] times values [rows, slots, d_model], skipping the zeros."""
    n_rows, n_slots, d_model = values.shape
    receivers, slots = weights.nonzero().T
    row = torch.arange(n_rows, device=values.device)[:, None]
    firsts = torch.searchsorted(
        receivers.contiguous(), torch.arange(len(weights), device=values.device)
    )
    return functional.embedding_bag(
        (row * n_slots + slots).flatten(),
        values.view(-1, d_model),
        (row * len(slots) + firsts).flatten(),
        mode="sum",
        per_sample_weights=weights[receivers, slots].repeat(n_rows),
    ).view(n_rows, len(weights), d_model)
