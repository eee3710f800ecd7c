"""The correlations against SciPy, and the closed forms against full enumeration."""

from itertools import combinations, permutations

import numpy as np
import pytest
from scipy import stats

from steelyard.agreement.correlation import coefficient, concordance, correlate, subset_variance
from steelyard.agreement.options import CorrelationOptions
from steelyard.agreement.pairs import agree, agree_both_ways, random_subsets

SCIPY = {"kendall": stats.kendalltau, "pearson": stats.pearsonr, "spearman": stats.spearmanr}
PAIR = np.array([[0, 1]])


def draw(n, rho=0.6, batch=1, ties=False, seed=0):
    x, noise = np.random.default_rng([seed, n]).normal(size=(2, batch, n))
    both = np.stack([x, rho * x + np.sqrt(1 - rho**2) * noise])
    return np.round(both * 1.5) if ties else both


@pytest.mark.parametrize("method", SCIPY)
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("n", [5, 9, 33, 34, 64, 65, 128, 300])
def test_values_and_p_values_are_scipys(method, ties, n):
    x, y = draw(n, batch=4, ties=ties)
    ours = correlate(x, y, method, permute=False)
    theirs = np.array([SCIPY[method](a, b) for a, b in zip(x, y, strict=True)])
    np.testing.assert_allclose(ours.value, theirs[:, 0], atol=1e-12)
    np.testing.assert_allclose(ours.p, theirs[:, 1], rtol=1e-8, atol=1e-20)
    np.testing.assert_array_equal(coefficient(x, y, method), ours.value)


@pytest.mark.parametrize("swaps", [0, 1, 2])
def test_an_almost_perfect_order_of_many_models_has_scipys_p_value(swaps):
    x, y = np.arange(40.0), np.arange(40.0)
    y[: 2 * swaps] = y[: 2 * swaps].reshape(-1, 2)[:, ::-1].ravel()
    p = correlate(x[None], -y[None], "kendall").p
    np.testing.assert_allclose(p, stats.kendalltau(x, -y).pvalue, rtol=1e-9)


@pytest.mark.parametrize("n", [7, 64, 65, 191, 256, 257])
@pytest.mark.parametrize("ties", [False, True])
def test_each_models_partners_are_counted_right(n, ties):
    x, y = draw(n, batch=3, ties=ties)
    a, b = (np.sign(side[:, :, None] - side[:, None]) for side in (x, y))
    for ours, term in zip(concordance(x, y), (a * b, a * a, b * b, (a * b) ** 2), strict=True):
        np.testing.assert_array_equal(ours, term.sum(2))


@pytest.mark.parametrize("method", SCIPY)
def test_a_constant_side_has_no_correlation(method):
    found = correlate(np.full((1, 7), 0.1), np.arange(7.0)[None], method)
    assert np.isnan([found.value, found.p]).all()


@pytest.mark.parametrize("scale", [1e-300, 1e307])
def test_pearson_does_not_depend_on_the_unit(scale):
    x, y = draw(12)
    assert coefficient(x * scale, y, "pearson") == pytest.approx(coefficient(x, y, "pearson"))


@pytest.mark.parametrize("method", ["kendall", "spearman"])
@pytest.mark.parametrize("ties", [False, True])
def test_few_models_get_the_permutation_test(method, ties):
    x, y = draw(6, ties=ties, seed=3)
    shuffled = np.array(list(permutations(y[0])))
    null = coefficient(np.broadcast_to(x, shuffled.shape), shuffled, method)
    found = correlate(x, y, method)
    assert found.p == pytest.approx((np.abs(null) >= abs(found.value) - 1e-12).mean())


def test_ties_among_five_models_do_not_fake_significance():
    x = np.array([[0.0, 0, 1, 1, 1]])
    assert correlate(x, x, "kendall", permute=False).p < 0.05
    assert correlate(x, x, "kendall").p == pytest.approx(1 / 10)


@pytest.mark.parametrize("method", SCIPY)
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("n", [5, 10, 40])
def test_independent_benchmarks_are_significant_one_time_in_twenty(method, ties, n):
    p = correlate(*draw(n, rho=0, batch=4000, ties=ties), method).p
    # Three standard errors of the simulation are 0.010. An exact test falls in steps: its size
    # is 0.047 with ten models and 0.017 with five.
    assert (0.036 if n > 5 else 0) < (p < 0.05).mean() < 0.06


@pytest.mark.parametrize("method", SCIPY)
@pytest.mark.parametrize("rho", [0, 0.7, 0.95])
@pytest.mark.parametrize("n", [5, 12, 50])
def test_intervals_cover_the_true_correlation(method, rho, n):
    truth = {
        "kendall": 2 / np.pi * np.arcsin(rho),
        "pearson": rho,
        "spearman": 6 / np.pi * np.arcsin(rho / 2),
    }[method]
    found = correlate(*draw(n, rho, batch=3000), method)
    covered = ((found.low <= truth) & (truth <= found.high)).mean()
    assert 0.938 < covered <= (0.98 if n == 50 else 1)
    assert (found.at_least > truth).mean() < 0.065
    # A sample's rho is a little below the true one, which shows where that is near 1.
    assert (found.at_most < truth).mean() < (0.08 if method == "spearman" else 0.065)
    assert (found.low <= found.at_least).all()


def test_five_models_in_the_same_order_leave_doubt():
    x = np.arange(5.0)[None]
    found = correlate(x, x, "kendall")
    assert found.low < 0.5
    assert found.value == found.high == 1


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("k", [2, 3, 4, 7, 10])
def test_the_closed_forms_equal_every_subset(ties, k):
    x, y = draw(10, ties=ties)
    agreeing = np.sign(x.T - x) * np.sign(y.T - y)
    taus = [agreeing[np.ix_(s, s)].sum() / (k * (k - 1)) for s in combinations(range(10), k)]
    assert subset_variance(concordance(x, y), k) == pytest.approx(np.var(taus), abs=1e-14)
    if not ties:
        found = agree(np.vstack([x, y]), PAIR, CorrelationOptions(k=k))
        assert found.value == pytest.approx(np.mean(taus), abs=1e-14)


@pytest.mark.parametrize("method", SCIPY)
@pytest.mark.parametrize("k", [4, 5])
def test_each_strategy_takes_its_models_from_the_reference(method, k):
    scores = draw(13)[:, 0]
    scores[0, 2] = scores[1, 7] = np.nan
    shared = scores[:, ~np.isnan(scores).any(0)]
    x, y = shared[:, np.argsort(-shared[1])]
    windows = [SCIPY[method](x[i : i + k], y[i : i + k])[0] for i in range(12 - k)]
    wanted = {
        "top": windows[0],
        "middle": windows[3],
        "bottom": windows[-1],
        "adjacent": np.mean(windows),
    }
    for strategy, value in wanted.items():
        found = agree(scores, PAIR, CorrelationOptions(correlation=method, strategy=strategy, k=k))
        assert found.value == pytest.approx(value), strategy
        at = {"top": 0, "middle": 3, "bottom": 11 - k}.get(strategy)
        used = slice(None) if at is None else slice(at, at + k)
        assert found.p == pytest.approx(correlate(x[None, used], y[None, used], method).p)
        assert found.low <= found.value <= found.high


def test_with_no_reference_the_two_orders_are_averaged():
    scores, measure = draw(20)[:, 0], CorrelationOptions(strategy="top", k=8)
    one, other = agree(scores, np.array([[0, 1], [1, 0]]), measure).value
    assert one != other
    assert agree_both_ways(scores, PAIR, measure).value == pytest.approx((one + other) / 2)
    assert agree_both_ways(scores, PAIR, measure).p == pytest.approx(SCIPY["kendall"](*scores)[1])


@pytest.mark.parametrize("method", ["pearson", "spearman"])
def test_subsets_are_enumerated_when_few_and_drawn_when_many(method):
    for n in (9, 22):
        x, y = draw(n)
        every = np.array(list(combinations(range(n), 5)))
        exact = coefficient(x[0, every], y[0, every], method).mean()
        found = agree(np.vstack([x, y]), PAIR, CorrelationOptions(correlation=method, k=5))
        assert np.isnan(found.sampling_error) == (n == 9)
        assert abs(found.value - exact) < (1e-12 if n == 9 else 4 * found.sampling_error)


def test_drawn_subsets_are_uniform():
    drawn = np.sort(random_subsets(8, 3, seed=1, draws=55), axis=1)
    assert (np.diff(drawn) > 0).all()
    many = np.concatenate([random_subsets(8, 3, seed, draws=55) for seed in range(200)])
    _, counts = np.unique(np.sort(many, axis=1), axis=0, return_counts=True)
    assert len(counts) == 56
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(("method", "strategy"), [("kendall", "adjacent"), ("pearson", "random")])
def test_the_interval_of_a_mean_over_subsets_covers(method, strategy):
    scores = draw(10, 0.8, batch=500).reshape(1000, 10)
    found = agree(
        scores,
        np.arange(1000).reshape(2, -1).T,
        CorrelationOptions(correlation=method, strategy=strategy, k=5),
    )
    truth = found.value.mean()
    assert ((found.low <= truth) & (truth <= found.high)).mean() > 0.93


def test_a_pair_with_too_few_models_says_how_many():
    scores = draw(7)[:, 0]
    scores[0, :3] = np.nan
    found = agree(scores, PAIR, CorrelationOptions())
    assert found.shared == 4
    assert np.isnan(found[1:]).all()
