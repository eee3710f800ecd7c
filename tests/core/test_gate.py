"""The gate's rule, on estimates whose truth is known, and by a small simulation."""

import numpy as np
import pytest

from steelyard.core import Estimate, SteelyardError
from steelyard.core.gate import Contest, judge
from steelyard.core.intervals import outcome
from steelyard.core.options import GateOptions
from tests.support import gates


def rate(right, n=1000, cut_off=0):
    """The first `right` of n items are right, and `cut_off` of the others were cut off."""
    estimate = Estimate.of_mean((np.arange(n) < right).astype(float), np.arange(n))
    return estimate.within(right / n, (right + cut_off) / n)


def judged(first, second, tolerance=None, **obstacles):
    options = GateOptions(fail_if_worse=True, tolerance=tolerance)
    return judge([Contest("accuracy", [first], [second])], options, in_points=True, **obstacles)


@pytest.mark.parametrize(
    ("first", "second", "tolerance", "status"),
    [
        (rate(800), rate(700), None, 1),
        (rate(700), rate(800), None, 0),
        (rate(800), rate(700), 0.05, 1),
        (rate(800), rate(700), 0.09, 0),  # the drop is larger, but is not shown to be
        (rate(800), rate(700, cut_off=30), None, 1),  # worse whatever those replies were
        (rate(800), rate(700, cut_off=100), None, 3),
        (rate(700, cut_off=30), rate(700), None, 3),  # a poor baseline buys no pass
        (rate(700), rate(700, cut_off=300), None, 0),  # as good even without them
        (rate(700, cut_off=30), rate(700, cut_off=30), None, 0),
        (rate(700, cut_off=90), rate(700, cut_off=90), None, 3),
        (rate(80_000, 100_000), rate(79_900, 100_000, cut_off=100), None, 0),
        (rate(4, 4), rate(0, 4, cut_off=4), None, 3),
        (rate(1, 1), rate(0, 1), None, 0),
    ],
)
def test_the_exit_status(first, second, tolerance, status):
    assert judged(first, second, tolerance)["exit_status"] == status


def test_a_gap_stops_a_pass_and_other_conditions_stop_any_verdict():
    assert judged(rate(800), rate(800), gaps=["Less."])["verdict"] == "undecided"
    assert judged(rate(800), rate(700), gaps=["Less."])["verdict"] == "failed"
    assert judged(rate(800), rate(700), unlike=["Other."])["verdict"] == "undecided"


def test_a_failed_score_is_always_one_in_which_the_first_is_ahead():
    options, verdicts = GateOptions(fail_if_worse=True), set()
    for lost in range(15):
        sides = [rate(800)], [rate(800 - lost)]
        gate = judge([Contest("accuracy", *sides)] * 5, options)
        verdicts.add((gate["verdict"], outcome(*sides)))
    assert verdicts == {("passed", "tie"), ("passed", "first"), ("failed", "first")}


def test_a_pass_says_what_it_could_have_missed():
    small, large = (judged(rate(n * 8 // 10, n), rate(n * 8 // 10, n)) for n in (100, 10_000))
    assert small["scores"][0]["missed"] > 10 * large["scores"][0]["missed"]
    assert f"missed {100 * small['scores'][0]['missed']:.1f} points overall" in small["message"]
    assert "missed any drop" in judged(rate(2, 2), rate(2, 2))["message"]


def test_a_tolerance_that_would_pass_anything_or_do_nothing_is_refused():
    with pytest.raises(SteelyardError, match=r"write --tolerance 0\.02"):
        judged(rate(800), rate(700), 2)
    with pytest.raises(SteelyardError, match="needs --fail-if-worse"):
        GateOptions(tolerance=0.02)


def test_equal_runs_seldom_fail_although_one_score_or_another_often_leads():
    rng = np.random.default_rng(0)
    runs = (map(gates.record, gates.answers(40, "another model, as good", rng)) for _ in range(60))
    assert sum(gates.score_gate(tuple(both))["verdict"] == "failed" for both in runs) <= 3


def test_the_drop_that_could_be_missed_is_mostly_caught():
    rng, keys, caught = np.random.default_rng(0), np.arange(300), 0

    def runs(drop):
        odds = rng.normal(1, 2, 300) + 0.5 * rng.normal(size=(2, 300))
        odds[1, rng.random(300) < drop / 0.686] = -1  # that share of the items is right
        return [Estimate.of_mean((row > 0).astype(float), keys) for row in odds]

    for _ in range(200):
        caught += judged(*runs(judged(*runs(0))["scores"][0]["missed"]))["verdict"] == "failed"
    assert 145 <= caught <= 185


def test_repeats_cover_the_luck_of_a_circuit_and_still_show_a_drop():
    rng = np.random.default_rng(0)

    def failures(repeats, drop):
        found = (gates.circuit_gate(400, repeats, rng, 0.03, drop) for _ in range(20))
        return sum(gate["verdict"] == "failed" for gate in found)

    assert failures(4, 0) <= 1 < failures(1, 0)
    assert failures(4, 0.2) == 20
