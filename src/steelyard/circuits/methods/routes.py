"""Information flow routes (Ferrando and Voita, 2024): no counterfactual and no gradient.

A source matters to a receiver by how much nearer to zero, in L1, the receiver's input would be
without it. Each input's shares sum to 1, and are averaged over tokens and then over prompts.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from steelyard.circuits.engine.batch import Workload, centred, project_heads, value_constants
from steelyard.circuits.engine.problem import Problem
from steelyard.circuits.graph import INPUT, LOGITS, Graph
from steelyard.core.progress import Advance
from steelyard.models.attention import Packing
from steelyard.models.decoder import Decoder, Site
from steelyard.models.layers import wide
from steelyard.tasks.tokens import TokenPair


def information_flow_routes(problem: Problem) -> Tensor:
    """Score each edge by its source's share of its receiver's input."""
    work = partial(_shares, problem.setup.decoder, problem.graph)
    runner, load = problem.runner, Workload(skips_prefix=False)
    total = runner.sum("Tracing routes", problem.pairs, work, load.split(runner), load.cost)
    return total / len(problem.pairs)


@torch.no_grad()
def _shares(decoder: Decoder, graph: Graph, pairs: Sequence[TokenPair], advance: Advance) -> Tensor:
    """Sum the shares [sources, receivers] over the prompts."""
    packing, dtype = Packing.of([pair.clean for pair in pairs], decoder.device), wide(decoder.dtype)
    # Prompts share the rows of a common prefix, so a row counts once for each, over its length.
    lengths = packing.positions[: len(pairs), None] + 1
    is_real = torch.arange(packing.grid.shape[1], device=decoder.device) < lengths
    weights = torch.zeros_like(packing.tokens, dtype=dtype)
    weights.index_add_(0, packing.grid.flatten(), (is_real / lengths).flatten().to(dtype))

    outputs = weights.new_empty(packing.n_rows, graph.shape[0], graph.d_model)
    scores, constants = weights.new_zeros(graph.shape), value_constants(decoder)

    def write(sources: slice, x: Tensor) -> None:
        outputs[:, sources] = centred(decoder, x.to(dtype)).transpose(0, 1)

    def read(receivers: slice, x: Tensor) -> None:
        n_sources, x = int(graph.real[:, receivers.start].sum()), centred(decoder, x.to(dtype))
        without = torch.cdist(x[:, None], outputs[:, :n_sources], p=1)[:, 0]
        nearness = (x.abs().sum(-1, keepdim=True) - without).clamp(min=0)
        shares = nearness / nearness.sum(-1, keepdim=True).clamp(min=torch.finfo(dtype).tiny)
        scores[:n_sources, receivers] = (weights @ shares)[:, None]

    def tap(layer: int, site: Site, x: Tensor) -> Tensor:
        if site == "attention_in":
            read(graph.head_receivers(layer), x)
        elif site == "z":
            write(graph.head_sources(layer), project_heads(decoder, layer, x - constants[layer]))
        elif site == "mlp_in":
            read(slice(graph.mlp_receiver(layer), graph.mlp_receiver(layer) + 1), x)
        elif site == "mlp_out":
            write(graph.sublayers[2 * layer + 2], x[None])
            advance(1 / graph.n_layers)
        return x

    embedded = decoder.embed(packing.tokens)
    write(graph.sublayers[INPUT], embedded[None])
    read(slice(LOGITS, None), decoder.forward(decoder.context(packing), embedded, tap=tap))
    return scores
