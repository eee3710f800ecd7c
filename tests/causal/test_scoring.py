"""Aggregation, its intervals, and the choice of a site without the pairs that it is scored on."""

import numpy as np
import pytest

from steelyard.causal.scoring import MethodFigures, ScoredPairs, selected_score, summarise


def two_sets(n_rows):
    return ScoredPairs(np.repeat(np.arange(n_rows), 2), np.tile([0, 1], n_rows))


def test_sets_weigh_the_same_and_a_layer_keeps_its_best_position():
    items = ScoredPairs(np.arange(4), np.array([0, 0, 0, 1]))
    scores = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0.5]])
    found = summarise(items, scores, [0, 0, 1], "iia")
    assert [site.value for site in found.sites] == pytest.approx([1 / 2, 2 / 3, 1 / 4])
    assert found.scores["best"].value == pytest.approx(2 / 3)
    assert found.scores["average"].value == pytest.approx((2 / 3 + 1 / 4) / 2)
    assert summarise(items, scores, [0, 0, 1], "mse").scores["best"].value == 1 / 4


def test_the_pairs_of_a_row_count_as_one():
    rows = (np.random.default_rng(0).random(400) < 0.5).astype(float)
    best = summarise(two_sets(400), np.repeat(rows, 2)[:, None], [0], "iia").scores["best"]
    assert best.high - best.low == pytest.approx(2 * 1.96 * 0.5 / 400**0.5, rel=0.1)


def test_choosing_on_other_pairs_removes_the_winners_luck():
    rng, items, best, honest = np.random.default_rng(0), two_sets(25), [], []
    for seed in range(40):
        scores = (rng.random((50, 12)) < 0.5).astype(float)
        best.append(items.means(scores).max())
        honest.append(selected_score(items, scores, "iia", seed=seed))
        chosen = scores[np.arange(50), items.cross_selected(scores, "iia", seed)]
        assert honest[-1].value == pytest.approx(chosen.mean())
    assert np.mean(best) > 0.6
    assert np.mean([score.value for score in honest]) == pytest.approx(0.5, abs=0.04)
    assert all(score.low < 0.5 < score.high for score in honest)


def test_a_baseline_selects_its_own_site():
    scores = np.tile([1.0, 0.0], (8, 1))
    own, other = (
        MethodFigures.of(two_sets(4), one, one, layers=[0, 1], metric="iia", seed=0)
        for one in (scores, scores[:, ::-1] / 2)
    )
    found = own.beside({"x": other})
    assert {name: score.value for name, score in found.items() if "selected" in name} == {
        "selected": 1,
        "x/selected": 0.5,
        "selected_minus_x": 0.5,
    }
