import random
from functools import partial
from itertools import product

import pytest
import torch

import steelyard
from steelyard.circuits import Graph, discover
from tests.support import definitions, reference, tiny

METHODS = {"eap": [1], "eap-ig-inputs": [0, 1 / 3, 2 / 3], "clean-corrupted": [0, 1]}


def all_edges(circuit):
    return circuit.top_n(circuit.graph.n_edges).edges()


@pytest.mark.parametrize("method", METHODS)
def test_scores_are_the_mean_derivative_along_each_edge(model, method):
    pairs = tiny.pairs(6)
    ours = all_edges(discover(model, pairs, method, steps=3))
    amounts = torch.zeros(len(ours), requires_grad=True)
    metrics = [
        reference.nudged(model.module, pair, fraction)(dict(zip(ours, amounts, strict=True)))
        for pair in pairs
        for fraction in METHODS[method]
    ]
    (wanted,) = torch.autograd.grad(torch.stack(metrics).mean(), amounts)
    torch.testing.assert_close(
        torch.tensor(list(ours.values())), wanted, atol=1e-5 * wanted.abs().max(), rtol=0
    )


def test_eap_ig_activations_credits_each_sublayers_runs_to_its_own_edges(model):
    pairs, graph = tiny.pairs()[4:6], Graph.of(model)
    amounts = torch.zeros(graph.shape, requires_grad=True)
    total = 0
    for pair, ablated in zip(
        pairs, definitions.replacements(model.module, pairs, "patching"), strict=True
    ):
        with torch.no_grad():
            clean = reference.run(model.module, pair.clean)[0]
        for span, fraction in product(graph.sublayers, (0.5, 1)):
            moved = partial(_moved, graph, graph.sources[span], fraction, amounts, clean, ablated)
            logits = reference.run(model.module, pair.clean, moved)[1]
            total += (logits[pair.correct] - logits[pair.incorrect]) / 4
    (wanted,) = torch.autograd.grad(total, amounts)
    ours = discover(model, pairs, "eap-ig-activations", steps=2).scores
    torch.testing.assert_close(ours, wanted, atol=1e-5 * wanted.abs().max(), rtol=0)


def _moved(graph, sources, fraction, amounts, clean, ablated, source, receiver, output):
    if source not in sources:
        return output
    amount = fraction + amounts[graph.edge_index(f"{source}->{receiver}")]
    return ablated[source] + amount * (clean[source] - ablated[source])


def test_a_nodes_score_is_the_sum_of_its_edges_and_of_its_neurons(model):
    edges, nodes, neurons = (
        discover(model, tiny.pairs(), "eap", level=level).scores_at(level)
        for level in ("edge", "node", "neuron")
    )
    torch.testing.assert_close(edges.sum(1), nodes)
    torch.testing.assert_close(neurons.sum(1), nodes)
    assert nodes.abs().min() > 1e-5


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_gemmas_head_scores_by_finite_differences(tiny_folder, method):
    """Upstream leaves the post-attention norm out of these, so its values cannot check them."""
    model = steelyard.load_model(tiny_folder("gemma2"), device="cpu", dtype="float64")
    pairs, step = tiny.pairs()[4:6], 3e-3
    ours = all_edges(discover(model, pairs, method, steps=3))
    metrics = [reference.nudged(model.module, p, at) for p in pairs for at in METHODS[method]]
    heads = sorted((edge for edge in ours if edge[0] == "a"), key=lambda edge: -abs(ours[edge]))
    for edge in heads[:10] + random.Random(0).sample(heads[10:], 15):
        slopes = [(metric({edge: step}) - metric({edge: -step})) / (2 * step) for metric in metrics]
        assert ours[edge] == pytest.approx(
            torch.stack(slopes).mean().item(), abs=1e-3 * abs(ours[heads[0]])
        )


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("batch_size", [None, 100])
def test_the_callers_torch_mode_changes_nothing(llama, mode, batch_size):
    wanted = discover(llama, tiny.pairs(), batch_size=batch_size).scores
    with mode():
        found = discover(
            steelyard.load_model(llama.name, device="cpu"), tiny.pairs(), batch_size=batch_size
        ).scores
    assert torch.equal(found, wanted)
    assert all(parameter.grad is None for parameter in llama.module.parameters())


def test_random_scores_follow_the_seed(llama):
    first, again, other = (discover(llama, tiny.pairs(), "random", seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first.scores, again.scores)
    assert not torch.equal(first.scores, other.scores)
    assert -1 <= first.scores.min() < -0.9 < 0.9 < first.scores.max() <= 1
