import math

import numpy as np
import pytest

from steelyard import SteelyardError, SteelyardWarning
from steelyard.circuits import Circuit, Graph, discover, evaluate
from steelyard.circuits.scoring import area, budgets, score_curves
from steelyard.tasks import Pair
from tests.support import tiny


def score(faithfulness, n=5, rng=None):
    """Scores examples whose metric runs from -2 when empty to 3 when full, plus any noise."""
    metric = np.tile(-2 + 5 * np.array([0, *faithfulness], dtype=float), (n, 1))
    if rng is not None:
        metric += rng.normal(size=(n, 1)) + rng.normal(size=metric.shape)
    return score_curves(metric[:, 0], metric[:, 1:], metric[:, 1:], seed=0)


def found(model, pairs, *method, **options):
    """Scores alone, with no record of the pairs that they were found with."""
    return Circuit(Graph.of(model), discover(model, pairs, *method, **options).scores)


def test_budgets_round_down():
    assert budgets(32_491) == [32, 64, 162, 324, 649, 1624, 3249, 6498, 16_245, 32_491]


def test_the_areas_of_a_perfect_and_of_a_useless_circuit():
    perfect, useless = score([1] * 10).scores, score([0] * 9 + [1]).scores
    assert [s.value for s in perfect.values()] == pytest.approx([0.999, 0, math.log(1000), 0])
    assert (useless["cpr"].value, useless["cmd"].value) == pytest.approx((0.25, 0.749))


def test_overshooting_raises_both_areas():
    scores = score([1] * 8 + [3, 1]).scores  # the 50% circuit has a weight of 0.4
    assert (scores["cpr"].value, scores["cmd"].value) == pytest.approx((0.999 + 0.8, 0.8))


def test_intervals_cover_the_truth_about_95_times_in_100():
    curve, rng = [0, 0.2, 0.5, 1.4, 1.8, 2, 2, 2, 2, 1], np.random.default_rng(0)
    truth, runs = score(curve).scores, [score(curve, 64, rng).scores for _ in range(200)]
    for name in ("cpr", "cmd"):
        covered = [run[name].low <= truth[name].value <= run[name].high for run in runs]
        assert 0.9 <= np.mean(covered) <= 0.99


def test_an_interval_holds_its_estimate_even_at_the_floor_of_cmd():
    noise = np.random.default_rng(0).normal(size=(20, 10))
    metric = 3 + noise - noise.mean(axis=0)
    cmd = score_curves(np.zeros(20), metric, metric, seed=0).scores["cmd"]
    assert cmd.low == cmd.value == pytest.approx(0) != cmd.high


def test_one_example_has_no_interval():
    assert score([1] * 10, n=1).scores["cpr"].model_dump() == {
        "value": pytest.approx(0.999),
        "low": None,
        "high": None,
    }


def test_no_interval_where_a_resample_leaves_faithfulness_undefined():
    metric = np.array([[0.0] * 10, [1.0] * 10])
    assert score_curves(np.zeros(2), metric, metric, seed=0).scores["cpr"].low is None


def test_undefined_scores_are_errors():
    with pytest.raises(SteelyardError, match="undefined"):
        score([0] * 10)
    with pytest.raises(SteelyardError, match="not finite"):
        score([np.nan] + [1] * 9)


def test_reversed_signs_get_a_warning_and_leave_cmd_alone(llama):
    pairs = tiny.task(llama)
    circuit = found(llama, pairs)
    right = evaluate(llama, pairs, circuit)
    with pytest.warns(SteelyardWarning, match="look reversed"):
        wrong = evaluate(llama, pairs, Circuit(circuit.graph, -circuit.scores))
    assert (len(right.details["warnings"]), len(wrong.details["warnings"])) == (0, 1)
    assert wrong.scores["cmd"].value == pytest.approx(right.scores["cmd"].value)


def test_wrong_signs_deep_in_the_model_are_not_called_reversed(llama):
    pairs = tiny.task(llama)
    circuit = discover(llama, pairs)
    scores = -2 * circuit.scores
    scores[:, -1] = circuit.scores[:, -1]
    assert (scores * scores.abs()).sum() < 0
    result = evaluate(llama, pairs, Circuit(circuit.graph, scores))
    assert result.scores["cpr"].value < 0.35
    assert area(result.details["curves"]["cmd"]["faithfulness"]) > 0.6
    assert not result.details["warnings"]


def test_negative_nodes_are_called_reversed_or_wrong(llama):
    pairs = tiny.task(llama)
    nodes = discover(llama, pairs, "nap-ig").scores_at("node")
    with pytest.warns(SteelyardWarning, match="look reversed, or are wrong for nodes"):
        evaluate(llama, pairs, Circuit.at_level(Graph.of(llama), "node", -nodes))


def test_random_scores_are_not_called_reversed(llama):
    pairs = tiny.task(llama)
    for seed in range(10):
        assert not evaluate(llama, pairs, found(llama, pairs, "random", seed=seed)).details[
            "warnings"
        ]


def test_swapped_answers_are_named_and_the_signs_are_not_blamed(llama):
    pairs = [Pair(p.clean, p.counterfactual, p.incorrect, p.correct) for p in tiny.task(llama)]
    with pytest.warns(SteelyardWarning):
        swapped, unable = evaluate(llama, pairs, found(llama, pairs)).details["warnings"]
    assert "not swapped" in swapped
    assert "cannot do this task" in unable


def test_counterfactuals_with_no_clear_effect_get_a_warning(llama):
    pairs = tiny.task(llama, 30)
    mixed = pairs[::2] + [
        Pair(p.clean, p.counterfactual, p.incorrect, p.correct) for p in pairs[1::2]
    ]
    with pytest.warns(SteelyardWarning):
        result = evaluate(llama, mixed, found(llama, pairs))
    assert "do not clearly change" in result.details["warnings"][0]


def test_a_circuit_without_a_ranking_is_refused(llama):
    graph = Graph.of(llama)
    with pytest.raises(SteelyardError, match="every edge the same score"):
        evaluate(llama, tiny.pairs(), Circuit(graph, np.zeros(graph.shape), graph.real))
