"""From files in InterpBench's layout to AUROC, on a model whose circuit is known."""

import pytest
import torch

from steelyard import load_model
from steelyard.circuits import Circuit, Graph, discover, evaluate
from steelyard.circuits.auroc import auroc
from tests.support import induction, lens

PAIRS = induction.pairs(4)


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = lens.save(tmp_path_factory.mktemp("known"), induction.CONFIG, induction.weights())
    return load_model(folder, device="cpu")


@pytest.fixture(scope="module")
def truth(known):
    graph = Graph.of(known)
    flags = torch.zeros_like(graph.real)
    for name in induction.TRUE_EDGES:
        flags[graph.edge_index(name)] = True
    return Circuit(graph, flags.float(), flags)


def test_the_model_does_the_task_and_its_distractors_are_alive():
    weights, distractions = induction.weights(), []
    for pair in PAIRS:
        logits = lens.logits(induction.CONFIG, weights, weights["embed.W_E"][list(pair.clean)])[-1]
        assert logits.argmax() == pair.correct
        distractions.append(logits[1])
    assert torch.stack(distractions).std() > 0.01


def test_exact_patching_finds_the_true_edges_and_no_other(known, truth):
    circuit = discover(known, PAIRS, "exact", progress=False)
    assert circuit.top_n(6).edges().keys() == induction.TRUE_EDGES
    assert circuit.scores[truth.in_graph].min() > 1
    assert circuit.scores[~truth.in_graph].abs().max() < 1e-4
    assert [score.value for score in auroc(circuit, truth).scores.values()] == [1, 1]


def test_the_true_edges_alone_do_the_whole_task(known, truth):
    curve = evaluate(known, PAIRS, truth, progress=False).details["curves"]["cpr"]
    # The budgets begin 1, 2, 5 and 11 edges.
    assert curve["faithfulness"] == pytest.approx([0] * 3 + [1] * 7, abs=1e-4)


def test_attribution_blames_no_distractor(known, truth):
    circuit = discover(known, PAIRS, "eap-ig-inputs", progress=False)
    assert circuit.scores[truth.in_graph].max() > 1
    assert circuit.scores[~truth.in_graph].abs().max() < 1e-4
