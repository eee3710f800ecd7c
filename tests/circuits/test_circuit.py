from itertools import pairwise

import pytest
import torch

from steelyard import SteelyardError
from steelyard.circuits import Circuit, Graph

GRAPH = Graph(n_layers=2, n_heads=2, d_model=4)


def circuit_of(scores, graph=GRAPH):
    tensor = torch.zeros(graph.shape)
    for name, score in scores.items():
        tensor[graph.edge_index(name)] = score
    return Circuit(graph, tensor, tensor != 0)


@pytest.mark.parametrize(
    ("layers", "heads", "shape", "edges"),
    [
        (12, 12, (157, 445), 32_491),
        (24, 14, (361, 1033), 179_749),
        (26, 8, (235, 651), 74_218),
        (32, 32, (1057, 3105), 1_592_881),
        (6, 4, (31, 79), 1108),
    ],
)
def test_the_published_sizes(layers, heads, shape, edges):
    graph = Graph(layers, heads, 64)
    assert (graph.shape, graph.n_edges) == (shape, edges)


def test_names_are_in_mibs_order():
    assert GRAPH.sources == ["input", "a0.h0", "a0.h1", "m0", "a1.h0", "a1.h1", "m1"]
    assert " ".join(GRAPH.receivers[:8]) == (
        "a0.h0<q> a0.h1<q> a0.h0<k> a0.h1<k> a0.h0<v> a0.h1<v> m0 a1.h0<q>"
    )


def test_a_parallel_mlp_does_not_read_its_own_layer():
    assert GRAPH.edge_index("a0.h1->m0") == (2, 6)
    with pytest.raises(SteelyardError, match="does not come before"):
        Graph(2, 2, 4, parallel_attn_mlp=True).edge_index("a0.h1->m0")


def test_top_n_by_sign_and_by_magnitude():
    circuit = circuit_of({"input->logits": 2, "input->m0": -5, "m0->logits": -4, "m1->logits": 1})
    assert circuit.top_n(2).edges() == {"input->m0": -5, "m0->logits": -4}
    assert circuit.top_n(2, absolute=False).edges() == {"input->logits": 2}
    assert set(circuit.top_n(2, absolute=False, prune=False).edges()) == {
        "input->logits",
        "m1->logits",
    }


def test_ties_go_to_the_lower_source_and_then_the_lower_receiver():
    tied = Circuit(GRAPH, torch.ones(GRAPH.shape))
    assert list(tied.top_n(2, prune=False).edges()) == ["input->a0.h0<q>", "input->a0.h1<q>"]


def test_edges_that_do_not_exist_are_never_chosen():
    scores = torch.full(GRAPH.shape, -1.0).where(GRAPH.real, torch.nan)
    assert torch.equal(
        Circuit(GRAPH, scores).top_n(GRAPH.n_edges, absolute=False).in_graph, GRAPH.real
    )


def test_greedy_takes_only_edges_into_nodes_it_has_reached():
    circuit = circuit_of(
        {"input->m0": 9, "a1.h0->logits": 3, "input->a1.h0<v>": 5, "m0->logits": 2}
    )
    steps = [set(circuit.greedy(n, prune=False).edges()) for n in range(5)]
    assert [(after - before).pop() for before, after in pairwise(steps)] == [
        "a1.h0->logits",
        "input->a1.h0<v>",
        "m0->logits",
        "input->m0",
    ]


def test_pruning_goes_on_until_nothing_changes():
    unfed = {"a0.h0->m0": 1, "m0->a1.h0<k>": 1, "a1.h0->m1": 1, "m1->logits": 1}
    unread = {"input->a0.h1<v>": 1, "a0.h1->a1.h1<q>": 1}
    assert circuit_of(unfed | unread).pruned().edges() == {}
    whole = unfed | {"input->a0.h0<q>": 1}
    assert circuit_of(whole | unread).pruned().edges() == whole


def test_bad_budgets_and_shapes():
    with pytest.raises(SteelyardError, match="Cannot take 47 edges from a graph of 46"):
        circuit_of({}).top_n(47)
    with pytest.raises(SteelyardError, match=r"needs \[7, 15\]"):
        Circuit(GRAPH, torch.zeros(15, 7))
