"""The aggregates and the measures of a suite, against their definitions."""

from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import optimize, special, stats

from steelyard.agreement.aggregates import Aggregator
from steelyard.agreement.analyses import diversity, separability
from steelyard.agreement.scoring import peers


def table(members=5, models=14, empty=0.35, seed=0):
    generator = np.random.default_rng(seed)
    scores = np.round(2 * generator.normal(size=models) + generator.normal(size=(members, models)))
    return np.where(generator.random(scores.shape) < empty, np.nan, scores)


def games(scores, least, tie):
    """Every ordered pair within a member: the two models, the first's credit, and the weight."""
    kept = (~np.isnan(scores)).sum(0) >= min(least, len(scores))
    for member in scores:
        models = np.flatnonzero(kept & ~np.isnan(member))
        for i, j in permutations(models, 2):
            credit = tie if member[i] == member[j] else float(member[i] > member[j])
            yield i, j, credit, 1 / (len(models) - 1)


@pytest.mark.parametrize("tie", [0, 0.5])
@pytest.mark.parametrize("least", [1, 3, 5])
@pytest.mark.parametrize("without", [None, 0, 2, 4])
def test_mean_win_rate_is_its_definition(tie, least, without):
    scores = table()
    rest = scores if without is None else np.delete(scores, without, axis=0)
    won, played = np.zeros((2, 14))
    for i, _, credit, weight in games(rest, least, tie):
        won[i] += credit * weight
        played[i] += weight
    found = Aggregator(scores, least, tie).aggregate("mean-win-rate", without)
    np.testing.assert_allclose(found, won / np.where(played > 0, played, np.nan), atol=1e-12)


@pytest.mark.parametrize("without", [None, 1])
def test_bradley_terry_maximises_the_likelihood_of_the_games(without):
    scores = table()
    rest = scores if without is None else np.delete(scores, without, axis=0)
    i, j, credit, weight = map(np.array, zip(*games(rest, 2, 0.5), strict=True))

    def loss(strengths):
        fit = weight * credit * special.log_expit(strengths[i] - strengths[j])
        return 0.01 / 2 * strengths @ strengths - fit.sum()

    best = optimize.minimize(loss, np.zeros(14), tol=1e-10).x
    best[np.setdiff1d(range(14), i)] = np.nan
    found = Aggregator(scores, 2).aggregate("bradley-terry", without)
    np.testing.assert_allclose(found, best, atol=1e-4)


@pytest.mark.parametrize("kind", ["mean-win-rate", "bradley-terry"])
def test_copies_that_share_a_vote_count_as_one_member_and_leave_together(kind):
    scores = table()
    copied = np.vstack([scores, scores[:1], scores[:1]])
    votes = np.array([1 / 3, *[1] * (len(scores) - 1), 1 / 3, 1 / 3])
    one, three = Aggregator(scores), Aggregator(copied, votes=votes)
    for without, copies in ((None, None), (1, 1), (0, [0, len(scores), len(scores) + 1])):
        found = three.aggregate(kind, copies)
        np.testing.assert_allclose(found, one.aggregate(kind, without), atol=1e-6)


def test_generations_that_meet_in_a_few_models_are_put_on_one_scale():
    generator = np.random.default_rng(0)
    ability = np.linspace(0, 10, 300)
    scores = np.full((12, 300), np.nan)
    for row, start in enumerate([*range(0, 150, 15), 0]):
        scores[row, start : start + 90] = 0
    scores[-1, [*range(205, 225, 3), *range(225, 300)]] = 0  # the newest has one source
    scores += ability + generator.normal(0, 0.5, scores.shape)

    def tau(**how):
        found = Aggregator(scores, **how).aggregate("bradley-terry")
        return stats.kendalltau(found[150:], ability[150:]).statistic

    assert tau() < 0.6 < 0.75 < tau(spans_years=True)


@pytest.mark.parametrize("empty", [0, 0.9])
def test_the_fit_for_many_models_equals_the_plain_one(monkeypatch, empty):
    scores = table(members=30, models=300, empty=empty)
    plain = Aggregator(scores).aggregate("bradley-terry", 3)
    monkeypatch.setattr("steelyard.agreement.aggregates.FEW_MODELS", 0)
    np.testing.assert_allclose(Aggregator(scores).aggregate("bradley-terry", 3), plain, atol=1e-8)


def test_bradley_terry_is_not_fooled_by_weak_rivals():
    # Twelve models in their true order; each member saw six neighbours.
    scores = np.full((3, 12), np.nan)
    for member, first in enumerate((0, 3, 6)):
        scores[member, first : first + 6] = range(6)
    members = Aggregator(scores)
    taus = [
        stats.kendalltau(members.aggregate(kind), range(12))[0]
        for kind in ("mean-win-rate", "bradley-terry")
    ]
    assert taus[0] < 0.8 < 0.95 < taus[1]


@pytest.mark.parametrize("kind", ["mean-win-rate", "bradley-terry"])
def test_models_with_equal_records_tie_exactly(kind):
    scores = np.array([np.roll(np.arange(11.0), shift) for shift in range(11)] + [np.arange(11.0)])
    assert len(set(Aggregator(scores).aggregate(kind, without=11))) == 1


def test_a_member_with_one_model_does_not_count():
    scores = np.array([[1, 2, 3, np.nan], [np.nan, np.nan, np.nan, 9]])
    members = Aggregator(scores)
    assert members.counted.tolist() == [True, False]
    np.testing.assert_array_equal(members.aggregate("mean-win-rate"), [0, 0.5, 1, np.nan])
    assert np.isnan(members.aggregate("bradley-terry", without=0)).all()


def test_z_scores_need_two_different_values():
    assert peers(np.array([0.3])) is None
    assert peers(np.array([0.3, 0.3])) is None
    values = np.array([0.1, 0.5, 0.6, 0.9])
    group = peers(values)
    assert (0.1 - group["mean"]) / group["sd"] == pytest.approx(stats.zscore(values, ddof=1)[0])


def test_diversity_is_one_less_kendalls_w():
    scores = table(empty=0)
    w = stats.friedmanchisquare(*scores.T).statistic / (5 * 13)
    assert diversity(scores).value == pytest.approx(1 - w)
    assert diversity(np.tile(scores[0], (3, 1))).value == 0
    assert diversity(np.ones((3, 6))) is None


def test_separability_counts_intervals_that_do_not_overlap():
    scores, errors = table(1, 20, 0)[0], np.linspace(0.1, 1, 20)
    apart = [
        abs(scores[i] - scores[j]) > 1.96 * (errors[i] + errors[j])
        for i, j in combinations(range(20), 2)
    ]
    assert separability(scores, errors).value == pytest.approx(np.mean(apart))
    assert separability(scores, errors * 100).high > 0


def test_the_intervals_of_a_suite_cover():
    generator = np.random.default_rng(0)

    def measure(n):
        scores = generator.normal(size=n) + 0.6 * generator.normal(size=(4, n))
        return diversity(scores), separability(scores[0], np.full(n, 0.2))

    runs = [measure(25) for _ in range(300)]
    for truth, found in zip(measure(20_000), zip(*runs, strict=True), strict=True):
        assert np.mean([score.low <= truth.value <= score.high for score in found]) > 0.91
