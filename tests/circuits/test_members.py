import pytest
import torch

from steelyard import SteelyardError
from steelyard.circuits import Circuit, discover, evaluate, evaluate_members
from steelyard.circuits.scoring import budgets
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The model cannot do this task")


@pytest.fixture
def scored(llama):
    return discover(llama, tiny.task(llama))


@pytest.fixture
def nine(scored):
    cuts = [scored.top_n(n, prune=False) for n in budgets(scored.graph.n_edges)[:9]]
    return [Circuit(c.graph, torch.zeros_like(c.scores), c.in_graph) for c in cuts]


def test_nine_circuits_in_any_order_score_as_the_ranking_they_were_cut_from(llama, scored, nine):
    pairs = tiny.task(llama)
    ranked, flagged = evaluate(llama, pairs, scored), evaluate_members(llama, pairs, nine[::-1])
    assert flagged.scores["cmd"] == ranked.scores["cmd"]
    curves = flagged.details["curves"]
    assert curves["cpr"]["faithfulness"] == ranked.details["curves"]["cmd"]["faithfulness"]


def test_one_edge_too_many_is_refused(llama, scored, nine):
    nine[7] = scored.top_n(int(nine[7].in_graph.sum()) + 1, prune=False)
    with pytest.raises(SteelyardError, match="keeps 53 edges, and its size of 20% allows 52"):
        evaluate_members(llama, tiny.task(llama), nine)
    with pytest.raises(SteelyardError, match="Expected 9 circuits, not 8"):
        evaluate_members(llama, tiny.task(llama), nine[:8])
