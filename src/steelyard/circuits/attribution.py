"""Edge attribution patching (EAP), and its integrated gradients over the inputs (EAP-IG).

An edge's score is (clean - counterfactual output of its source) . (gradient of the metric at its
receiver's input), summed over tokens. The gradient is averaged over runs whose token embeddings
lie on the line from the counterfactual prompt (0) to the clean one (1).

No pass splits the residual by receiver. Gradients are taken at each head's q, k and v, summed over
the runs at that width, and carried back through the projection and the norm once, a layer at a time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steelyard.circuits.batch import Activations, Batch
from steelyard.circuits.graph import INPUT, LOGITS, Graph
from steelyard.core.progress import Advance
from steelyard.models.decoder import Block, Decoder, Site
from steelyard.models.layers import Norm, head_slices, wide
from steelyard.models.memory import scratch
from steelyard.tasks.tokens import TokenPair

_OUTPUTS: tuple[Site, ...] = ("z", "mlp_out")
_RECEIVERS: tuple[Site, ...] = ("q", "k", "v", "mlp_in")


@torch.no_grad()
def edge_scores(
    decoder: Decoder,
    graph: Graph,
    path: Sequence[float],
    pairs: Sequence[TokenPair],
    advance: Advance,
) -> Tensor:
    """Scores [sources, receivers], summed over the pairs. `path` starts at 0 or at 1."""
    # The first run on the path is one of the two plain runs; the batch is set up on the other.
    batch = Batch.run(decoder, pairs, _OUTPUTS, clean=path[0] == 0)
    advance(1 / (len(path) + 1))
    # The Jacobian of a post-norm differs from run to run, so there the runs cannot be summed first.
    separately = decoder.blocks[0].attention_post_norm is not None
    scores = batch.clean.new_zeros(graph.shape, dtype=wide(decoder.dtype))
    gradients = _Gradients(decoder)
    for step, fraction in enumerate(path):
        run = _run(batch, fraction)
        if step == 0:
            clean, counterfactual = run.activations, batch.activations
            if fraction == 0:
                clean, counterfactual = counterfactual, clean
            change = {
                site: [
                    a.to(scores.dtype) - b
                    for a, b in zip(clean[site], counterfactual[site], strict=True)
                ]
                for site in _OUTPUTS
            }
            del clean, counterfactual
        gradients.add(run)
        totals = run.activations["attention_out"]
        del run
        if separately or step == len(path) - 1:
            scores += _products(graph, _source_changes(batch, graph, change, totals), gradients)
            gradients = _Gradients(decoder)
        advance(1 / (len(path) + 1))
    return scores / len(path)


@dataclass(frozen=True)
class _Run:
    activations: Activations
    gradients: Activations
    logits_gradient: Tensor  # [pairs, d_model]


def _run(batch: Batch, fraction: float) -> _Run:
    decoder = batch.decoder
    activations: Activations = defaultdict(list)

    def record(layer: int, site: Site, x: Tensor) -> Tensor:
        if site in ("k", "v") and len(x) < decoder.n_heads:
            x = x.repeat_interleave(decoder.n_heads // len(x), dim=0)  # one for each query head
        elif site == "mlp_in":
            x = x.view_as(x)  # its gradient is then the MLP's alone, without the skip connection's
        if site in (*_RECEIVERS, *_OUTPUTS, "attention_in") or (
            site == "attention_out" and decoder.blocks[layer].attention_post_norm
        ):
            activations[site].append(x)
        return x

    with torch.enable_grad():
        embedded = batch.counterfactual.lerp(batch.clean, fraction).requires_grad_()
        residual = decoder.forward(batch.context, embedded, tap=record, last_only=True)
        receivers = [x for site in _RECEIVERS for x in activations[site]]
        *found, last = torch.autograd.grad(
            batch.logit_difference(residual).sum(), [*receivers, residual]
        )
    n = decoder.n_layers
    return _Run(
        activations, {site: found[i * n : (i + 1) * n] for i, site in enumerate(_RECEIVERS)}, last
    )


class _HeadGradients:
    """One layer's gradients at the inputs of its heads, summed over runs, in factored form.

    With g the gradient at a q, k or v, W its projection times the norm's gain, n the normalised
    residual and s the norm's divisor, the gradient at the input is W'g/s - n (Wn . g)/(s d),
    centred if the norm centres.
    """

    def __init__(self, block: Block, d_head: int) -> None:
        self.block, self.d_head = block, d_head
        self.scaled: Tensor | None = None  # [3 * heads, rows, d_head]: the sum of g/s
        self.normalised: list[Tensor] = []  # each run's n, [rows, d_model]
        self.along: list[Tensor] = []  # each run's (Wn . g)/(s d), [3 * heads, rows]
        # What each projection gives for n = 0, to be taken off its output to leave Wn.
        dtype = block.q.weight.dtype
        origin = block.attention_norm(block.q.weight.new_zeros(1, block.q.weight.shape[1]))
        self.offsets = [
            linear(origin.to(dtype)).view(-1, 1, d_head) for linear in block.qkv.values()
        ]

    def add(self, residual: Tensor, projected: list[Tensor], gradients: list[Tensor]) -> None:
        norm = self.block.attention_norm
        centred = norm.centre(residual.to(wide(residual.dtype)))
        inverse_scale = norm.inverse_scale(centred)
        scaled = torch.cat(gradients) * inverse_scale
        offsets = torch.cat([_per_query_head(offset, len(projected[0])) for offset in self.offsets])
        products = torch.cat(projected).to(scaled.dtype).sub_(offsets).mul_(scaled)
        self.along.append(products.sum(-1) / residual.shape[-1])
        self.normalised.append(centred * inverse_scale)
        self.scaled = scaled if self.scaled is None else self.scaled.add_(scaled)

    def expand(self, out: Tensor) -> Tensor:
        """The gradients [3 * heads, rows, d_model], written into `out`."""
        assert self.scaled is not None
        norm = self.block.attention_norm
        for linear, scaled, part in zip(
            self.block.qkv.values(), self.scaled.chunk(3), out.chunk(3), strict=True
        ):
            weight = norm.centre(linear.weight.to(out.dtype) * norm.gain)
            torch.bmm(
                scaled, _per_query_head(head_slices(weight, self.d_head), len(scaled)), out=part
            )
        along, normalised = torch.stack(self.along, dim=-1), torch.stack(self.normalised, dim=1)
        out.transpose(0, 1).baddbmm_(along.transpose(0, 1), normalised, alpha=-1)
        return out


class _Gradients:
    """The gradient at every receiver's input, summed over runs."""

    def __init__(self, decoder: Decoder) -> None:
        self.heads = [_HeadGradients(block, decoder.d_head) for block in decoder.blocks]
        self.others: Tensor | None = None  # [each MLP and the logits, rows, d_model]

    def add(self, run: _Run) -> None:
        residuals = run.activations["attention_in"]
        for layer, heads in enumerate(self.heads):
            projected = [run.activations[site][layer] for site in heads.block.qkv]
            heads.add(
                residuals[layer],
                projected,
                [run.gradients[site][layer] for site in heads.block.qkv],
            )
        if self.others is None:
            shape = (len(self.heads) + 1, *residuals[0].shape)
            self.others = residuals[0].new_zeros(shape, dtype=wide(residuals[0].dtype))
        for total, gradient in zip(
            self.others, [*run.gradients["mlp_in"], run.logits_gradient], strict=True
        ):
            total[: len(gradient)] += gradient


def _source_changes(
    batch: Batch, graph: Graph, change: Activations, totals: list[Tensor]
) -> Tensor:
    """Clean minus counterfactual [sources, rows, d_model], as it enters the residual stream."""
    decoder = batch.decoder
    changes = scratch((graph.shape[0], *batch.clean.shape), wide(decoder.dtype), decoder.device)
    changes[INPUT] = batch.clean.to(changes.dtype) - batch.counterfactual
    for layer, block in enumerate(decoder.blocks):
        z, heads, mlp = change["z"][layer], graph.head_sources(layer), graph.mlp_source(layer)
        n_rows = z.shape[1]
        weight = head_slices(block.out.weight.T, decoder.d_head).to(changes.dtype)
        torch.bmm(z, weight, out=changes[heads, :n_rows])
        if block.attention_post_norm is not None:
            _through_norm(changes[heads, :n_rows], block.attention_post_norm, totals[layer])
        changes[mlp, :n_rows] = change["mlp_out"][layer]
        changes[heads.start : mlp + 1, n_rows:] = 0
    return changes


def _through_norm(changes: Tensor, norm: Norm, total: Tensor) -> None:
    """Multiply changes [heads, rows, d_model] in place by an RMSNorm's Jacobian at `total`."""
    inverse_scale = norm.inverse_scale(total)
    normalised = total * inverse_scale
    changes.addcmul_(normalised, (changes * normalised).mean(-1, keepdim=True), value=-1)
    changes.mul_(inverse_scale * norm.gain)


def _products(graph: Graph, changes: Tensor, gradients: _Gradients) -> Tensor:
    """Each source's change times each receiver's gradient, [sources, receivers]."""
    assert gradients.others is not None
    scores = changes.new_zeros(graph.shape)
    flat = changes.flatten(1)
    others = [*map(graph.mlp_receiver, range(graph.n_layers)), LOGITS]
    scores[:, others] = flat @ gradients.others.flatten(1).T
    buffer = scratch((3 * graph.n_heads, *changes.shape[1:]), changes.dtype, changes.device)
    for layer, heads in enumerate(gradients.heads):
        earlier = slice(graph.head_sources(layer).start)
        scores[earlier, graph.head_receivers(layer)] = (
            flat[earlier] @ heads.expand(buffer).flatten(1).T
        )
    return scores.where(graph.real.to(scores.device), 0)


def _per_query_head(x: Tensor, n_heads: int) -> Tensor:
    return x if len(x) == n_heads else x.repeat_interleave(n_heads // len(x), dim=0)
