"""Edge attribution patching (EAP), and its integrated gradients over the inputs (EAP-IG).

An edge's score is (clean - counterfactual output of its source) . (gradient of the metric at its
receiver's input), summed over tokens. The gradient is averaged over runs whose token embeddings
lie on the line from the counterfactual prompt (0) to the clean one (1).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Batch
from steelyard.circuits.engine.gradients import Gradients
from steelyard.circuits.graph import INPUT, LOGITS, Graph
from steelyard.core.progress import Advance
from steelyard.models.decoder import Decoder, Site
from steelyard.models.layers import Norm, wide
from steelyard.models.memory import release_freed_memory, scratch
from steelyard.tasks.tokens import TokenPair

_OUTPUTS: tuple[Site, ...] = ("z", "mlp_out")


@torch.no_grad()
def edge_scores(
    decoder: Decoder,
    graph: Graph,
    path: Sequence[float],
    pairs: Sequence[TokenPair],
    advance: Advance,
) -> Tensor:
    """Scores [sources, receivers], summed over the pairs. `path` starts at 0 or at 1."""
    # The first run on the path is one of the two plain runs, so the batch is set up on the other.
    from_clean = path[0] == 1
    batch = Batch.run(decoder, pairs, _OUTPUTS, clean=not from_clean)
    advance(1 / (len(path) + 1))
    changes = _Changes(batch, graph, from_clean=from_clean)
    # A post-norm's Jacobian differs from run to run, so there the runs cannot be summed first.
    groups = [[fraction] for fraction in path] if decoder.has_post_norms else [list(path)]
    scores = batch.clean.new_zeros(graph.shape, dtype=wide(decoder.dtype))
    for group in groups:
        gradients = Gradients(batch)
        for fraction in group:
            gradients.add_run(batch.counterfactual.lerp(batch.clean, fraction), changes.record)
            advance(1 / (len(path) + 1))
        if batch.clean.is_cpu and len(group) > 1:
            # Repeated runs fragment the heap, and the expanded changes would come on top of it.
            release_freed_memory()
        scores += _products(graph, changes.expand(), gradients)
    return scores / len(path)


class _Changes:
    """Each source's clean less its counterfactual output; a head's is kept at its own width."""

    def __init__(self, batch: Batch, graph: Graph, *, from_clean: bool) -> None:
        self.batch, self.graph, self.from_clean = batch, graph, from_clean
        self.dtype = wide(batch.decoder.dtype)
        self._changes: dict[tuple[Site, int], Tensor] = {}
        self._head_sums: dict[int, Tensor] = {}  # of the latest run

    def record(self, layer: int, site: Site, x: Tensor) -> Tensor:
        if site in _OUTPUTS and (site, layer) not in self._changes:
            change = self.batch.activations[site][layer].to(self.dtype).sub_(x)
            self._changes[site, layer] = change.neg_() if self.from_clean else change
        elif site == "attention_out" and self.batch.decoder.has_post_norms:
            self._head_sums[layer] = x
        return x

    def expand(self) -> Tensor:
        """[sources, rows, d_model], as they enter the residual stream."""
        batch, graph, decoder = self.batch, self.graph, self.batch.decoder
        changes = scratch((graph.shape[0], *batch.clean.shape), self.dtype, decoder.device)
        changes[INPUT] = batch.clean.to(self.dtype) - batch.counterfactual
        for layer, block in enumerate(decoder.blocks):
            z, heads = self._changes["z", layer], graph.head_sources(layer)
            n_rows = z.shape[1]  # fewer in the last layer
            weight = block.head_outputs.to(self.dtype)
            outputs = torch.bmm(z, weight, out=changes[heads, :n_rows])
            if block.attention_post_norm is not None:
                _through_norm(outputs, block.attention_post_norm, self._head_sums[layer])
            changes[graph.mlp_source(layer), :n_rows] = self._changes["mlp_out", layer]
            changes[heads.start : graph.mlp_source(layer) + 1, n_rows:] = 0
        return changes


def _through_norm(changes: Tensor, norm: Norm, total: Tensor) -> None:
    """Multiply changes [heads, rows, d_model] in place by an RMSNorm's Jacobian at `total`."""
    inverse_scale = norm.inverse_scale(total)
    normalised = total * inverse_scale
    changes.addcmul_(normalised, (changes * normalised).mean(-1, keepdim=True), value=-1)
    changes.mul_(inverse_scale * norm.gain)


def _products(graph: Graph, changes: Tensor, gradients: Gradients) -> Tensor:
    """Each source's change times each receiver's gradient, [sources, receivers]."""
    scores = changes.new_zeros(graph.shape)
    flat = changes.flatten(1)
    others = [*map(graph.mlp_receiver, range(graph.n_layers)), LOGITS]
    scores[:, others] = flat @ gradients.others.flatten(1).T
    buffer = scratch((3 * graph.n_heads, *changes.shape[1:]), changes.dtype, changes.device)
    for layer, heads in enumerate(gradients.heads):
        earlier = slice(graph.head_sources(layer).start)
        expanded = heads.expand(buffer).flatten(1)
        scores[earlier, graph.head_receivers(layer)] = flat[earlier] @ expanded.T
    return scores.where(graph.real.to(scores.device), 0)
