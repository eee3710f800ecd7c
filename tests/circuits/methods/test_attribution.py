import random
from functools import cache, partial
from itertools import product

import pytest
import torch

import steelyard
from steelyard.circuits import Graph, discover
from tests.support import definitions, reference, tiny

METHODS = {"eap": [1], "eap-ig-inputs": [0, 1 / 3, 2 / 3], "clean-corrupted": [0, 1]}


def all_edges(circuit):
    return circuit.top_n(circuit.graph.n_edges).edges()


@cache
def derivatives(model, fraction, edges):
    """The mean derivative [edges] at one point of the path, which several methods visit."""
    amounts = torch.zeros(len(edges), requires_grad=True)
    by_edge = dict(zip(edges, amounts, strict=True))
    metrics = [reference.nudged(model.module, pair, fraction)(by_edge) for pair in tiny.pairs(6)]
    return torch.autograd.grad(torch.stack(metrics).mean(), amounts)[0]


@pytest.mark.parametrize("method", METHODS)
def test_scores_are_the_mean_derivative_along_each_edge(model, method):
    ours = all_edges(discover(model, tiny.pairs(6), method, steps=3))
    wanted = torch.stack([derivatives(model, at, tuple(ours)) for at in METHODS[method]]).mean(0)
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
        clean = reference.plain_outputs(model.module, pair.clean)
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


@torch.no_grad()
def test_gemmas_head_scores_by_finite_differences(tiny_folder):
    """Upstream leaves the post-attention norm out of these, so its values cannot check them."""
    model = steelyard.load_model(tiny_folder("gemma2"), device="cpu", dtype="float64")
    pairs, step = tiny.pairs()[4:6], torch.tensor(3e-3, dtype=torch.float64)

    @cache
    def slope(edge, fraction):
        metrics = [reference.nudged(model.module, pair, fraction) for pair in pairs]
        rises = [metric({edge: step}) - metric({edge: -step}) for metric in metrics]
        return float(torch.stack(rises).mean() / (2 * step))

    for method, fractions in METHODS.items():
        ours = all_edges(discover(model, pairs, method, steps=3))
        heads = [edge for edge in ours if edge[0] == "a"]
        strongest = sorted(heads, key=lambda edge: -abs(ours[edge]))[:10]
        shuffled = random.Random(0).sample(heads, len(heads))  # in one order, to share slopes
        for edge in strongest + [edge for edge in shuffled if edge not in strongest][:15]:
            wanted = sum(slope(edge, fraction) for fraction in fractions) / len(fractions)
            assert ours[edge] == pytest.approx(wanted, abs=1e-3 * abs(ours[strongest[0]]))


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
