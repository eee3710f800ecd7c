"""Every ablation, level and metric against its definition, worked out one edge at a time."""

import random
from functools import cache

import pytest
import torch

from steelyard import SteelyardError
from steelyard.circuits import Circuit, Graph, discover, evaluate, evaluate_members
from tests.support import definitions, tiny

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")  # no task is done

ABLATIONS = ["patching", "zero", "mean", "mean-positional", "optimal"]
PAIRS = [tiny.pairs()[i] for i in (0, 2, 5)]


def noise(shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@cache
@torch.no_grad()
def ends(model, ablation):
    """The metric [pairs] of the empty circuit and of the full model, which no circuit changes."""
    slow = Ablated(model, ablation)
    return slow(lambda *_: 0), slow(lambda *_: 1)


class Ablated:
    """The options that ask for an ablation, and the slow way to the same numbers."""

    def __init__(self, model, ablation, metric="logit-difference"):
        self.module, self.graph, self.metric = model.module, Graph.of(model), metric
        vectors = noise(self.graph.shape_at("neuron"))
        self.options = {"ablation": ablation, "metric": metric}
        if ablation == "optimal":
            self.options["ablation_file"] = vectors
        named = dict(zip(self.graph.sources, vectors, strict=True))
        self.replacements = definitions.replacements(model.module, PAIRS, ablation, named)

    def __call__(self, weight):
        """[pairs], under a mask for each pair or one function for all."""
        metrics = []
        for index, (pair, ablated) in enumerate(zip(PAIRS, self.replacements, strict=True)):
            of_pair = weight if callable(weight) else definitions.by_name(self.graph, weight[index])
            metrics.append(definitions.masked(self.module, pair, ablated, of_pair, self.metric))
        return torch.stack(metrics)


def assert_near(ours, wanted):
    torch.testing.assert_close(
        torch.as_tensor(ours), wanted, atol=3e-5 * wanted.abs().max().item(), rtol=0
    )


@pytest.mark.parametrize("ablation", ABLATIONS)
@pytest.mark.parametrize("level", ["edge", "node", "neuron"])
@torch.no_grad()
def test_a_circuit_at_half_size(model, level, ablation):
    slow, graph = Ablated(model, ablation), Graph.of(model)
    scores = noise(graph.shape_at(level))
    scores[0] += 2  # without the input, nothing is left
    circuit = Circuit.at_level(graph, level, scores)
    found = evaluate(model, PAIRS, circuit, **slow.options).details["per_example"]
    size = graph.n_edges if level == "edge" else scores.numel()
    kept = circuit.top_n(size // 2, absolute=False).members()

    def weight(source, receiver):
        edge = graph.edge_index(f"{source}->{receiver}")
        return kept.edges[edge] * (1 if kept.neurons is None else kept.neurons[edge[0]])

    empty, full = ends(model, ablation)
    wanted = torch.stack([empty, slow(weight), full])
    assert (wanted.diff(dim=0).abs().amax(1) > 0.01).all()
    assert_near([found["empty"], found["cpr"][8], found["full"]], wanted)


@pytest.mark.parametrize("metric", ["probability-difference", "kl"])
@torch.no_grad()
def test_other_metrics(model, metric):
    slow, graph = Ablated(model, "patching", metric), Graph.of(model)
    circuit = Circuit(graph, noise(graph.shape))
    result = evaluate(model, PAIRS, circuit, metric=metric)
    kept = circuit.top_n(graph.n_edges // 2).in_graph
    empty, half, full = (slow(m.expand(3, -1, -1)) for m in (kept * 0, kept, graph.real))
    assert_near(result.details["per_example"]["cmd"][8], half)
    assert result.details["curves"]["cmd"]["faithfulness"][8] == pytest.approx(
        float((half - empty).mean() / (full - empty).mean()), abs=1e-3
    )


@pytest.mark.parametrize(
    ("ablation", "metric"),
    [*((a, "logit-difference") for a in ABLATIONS), ("patching", "probability-difference")],
)
def test_eap_is_the_slope_in_each_edges_weight(model, ablation, metric):
    slow = Ablated(model, ablation, metric)
    mask = torch.ones(slow.graph.shape, requires_grad=True)
    (wanted,) = torch.autograd.grad(slow(mask.expand(3, -1, -1)).mean(), mask)
    assert_near(discover(model, PAIRS, "eap", **slow.options).scores, wanted)


@pytest.mark.parametrize(
    ("ablation", "metric"),
    [("patching", "logit-difference"), ("patching", "kl"), ("optimal", "logit-difference")],
)
def test_a_soft_mask_for_each_pair_and_its_gradient(model, ablation, metric):
    slow, sign = Ablated(model, ablation, metric), -1 if metric == "kl" else 1
    mask = noise((3, *slow.graph.shape)).sigmoid().requires_grad_()
    wanted = sign * slow(mask)

    def method(problem):
        found = problem.masked(problem.pairs)(mask)
        assert_near(found, wanted)
        gradients = (torch.autograd.grad(m.sum(), mask)[0] for m in (found, wanted))
        assert_near(*gradients)
        return mask[0]

    assert discover(model, PAIRS, method, **slow.options).has_ranking("edge")


@pytest.mark.parametrize(
    ("level", "ablation"),
    [("edge", "patching"), ("edge", "mean"), ("node", "zero"), ("neuron", "patching")],
)
@torch.no_grad()
def test_exact_is_the_fall_without_one_item(model, level, ablation):
    slow, graph = Ablated(model, ablation), Graph.of(model)
    ours = discover(model, PAIRS, "exact", level=level, **slow.options).scores_at(level)
    exists = graph.real if level == "edge" else torch.ones_like(ours)
    items = [tuple(i) for i in random.Random(0).sample(exists.nonzero().tolist(), 6)]

    def without(item):
        mask = torch.ones_like(ours)
        mask[item] = 0
        if level == "edge":
            return definitions.by_name(graph, mask)
        return lambda source, receiver: mask[graph.sources.index(source)]

    full = ends(model, ablation)[1].mean()
    wanted = torch.stack([full - slow(without(item)).mean() for item in items])
    assert wanted.abs().max() > 1e-3
    torch.testing.assert_close(torch.stack([ours[i] for i in items]), wanted, atol=1e-5, rtol=0)


@torch.no_grad()
def test_one_circuit_gets_the_faithfulness_of_its_edges(llama):
    graph = Graph.of(llama)
    scored = Circuit(graph, noise(graph.shape))
    cut, slow = scored.greedy(200), Ablated(llama, "patching")
    kept = cut.in_graph
    empty, some, full = (slow(m.expand(3, -1, -1)) for m in (kept * 0, kept, cut.graph.real))
    result = evaluate_members(llama, PAIRS, cut)
    wanted = float((some - empty).mean() / (full - empty).mean())
    assert result.scores["faithfulness"].value == pytest.approx(wanted, abs=1e-3)
    assert result.details["edges"] == int(kept.sum())
    with pytest.raises(SteelyardError, match="flags nothing"):
        evaluate_members(llama, PAIRS, scored)
