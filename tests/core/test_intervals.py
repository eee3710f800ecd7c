"""The intervals, by seeded simulation and against SciPy."""

from collections import Counter
from math import comb

import numpy as np
import pytest
from scipy import stats

from benchmarks.interval_coverage import coverage, false_leads
from steelyard.core import intervals
from steelyard.core.intervals import Estimate, difference, item_keys, mean_of, outcome
from steelyard.core.leads import leads
from tests.support.replies import KINDS, equal_rows


def mean(scores, **options):
    return Estimate.of_mean(np.array(scores, float), np.arange(len(scores)), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_the_interval_covers_and_is_not_much_wider_than_students(kind):
    found = [coverage(kind, n, runs=700) for n in (5, 20, 100, 1000)]
    assert min(ours for ours, _, _ in found) >= 0.93
    assert 1 <= max(ratio for _, _, ratio in found) <= 1.3


def test_it_is_students_where_many_items_differ_evenly():
    first, changes = np.linspace(0.3, 0.6, 60), 0.05 + np.linspace(-0.2, 0.2, 60)
    gap = difference(mean(first), mean(first + changes))
    expected = stats.ttest_rel(first + changes, first).confidence_interval()
    assert [gap.low, gap.high] == pytest.approx(expected, abs=1e-6)


def test_one_large_difference_among_small_ones_keeps_the_bound_on_the_width():
    changes = np.zeros(5000)
    changes[:20] = [1, *[0.01] * 19]
    gap = difference(mean(0 * changes), mean(changes))
    low, high = stats.ttest_1samp(changes, 0).confidence_interval()
    assert 1.2 < (gap.high - gap.low) / (high - low) <= 1.3


def test_runs_that_agree_on_every_item_get_the_rule_of_three():
    gap = difference(mean([1, 0] * 50), mean([1, 0] * 50))
    assert [gap.low, gap.high] == pytest.approx([-0.03, 0.03], abs=0.001)


def test_items_that_all_change_alike_leave_room_for_one_that_does_not():
    gap = difference(mean([1] * 100), mean([0.5] * 100))
    assert [gap.low, gap.high] == pytest.approx([-0.5 * 1.03, -0.5 * 0.97], abs=0.002)


@pytest.mark.parametrize("n", [1, 2, 4])
def test_a_few_items_show_no_lead(n):
    assert outcome([mean([0] * n)], [mean([1] * n)]) == "tie"
    assert not leads([mean([0] * n), mean([1] * n)]).any()


def test_a_lead_must_outlast_the_unfinished_replies():
    first, second = mean([1] * 100), mean([0] * 30 + [1] * 70)
    assert outcome([first], [second.within(0.7, 0.75)]) == "first"
    assert outcome([first], [second.within(0.7, 0.75)], higher_wins=False) == "second"
    assert outcome([first], [second.within(0.7, 1)]) == "unfinished"
    assert outcome([first.within(0.75, 1)], [second]) == "unfinished"
    gap = difference(first, second.within(0.7, 1))
    assert gap.low < gap.value < 0 < gap.high


def test_columns_that_share_items_are_not_counted_twice():
    scores = np.random.default_rng(0).random(200)
    one, same, other = (
        Estimate.of_mean(scores[::step], item_keys(names[::step]))
        for names, step in ((range(200), 1), (range(200), -1), (range(200, 400), 1))
    )
    errors = [np.linalg.norm(e.residuals) for e in (mean_of([one, same]), mean_of([one, other]))]
    assert errors == pytest.approx(stats.sem(scores) / np.sqrt([1, 2]))


@pytest.mark.parametrize(
    "names", ["abcd abcd efg", "abcde cdefg bdf"], ids=["apart", "overlapping"]
)
def test_rows_that_are_added_up_together_get_the_sums_of_their_items(names):
    rng, parts = np.random.default_rng(0), list(map(item_keys, names.split()))
    rows = [[Estimate.of_mean(rng.random(len(keys)), keys) for keys in parts] for _ in range(20)]
    weights = rng.random((20, 3))
    stack = intervals.EstimateStack.of_sums(rows, weights)
    for place, (row, score) in enumerate(zip(rows, stack.intervals(), strict=True)):
        expected = Counter()
        for one, weight in zip(row, weights[place], strict=True):
            expected.update(dict(zip(one.keys, weight * one.residuals, strict=True)))
        total = stack.row(place)
        assert total.keys.tolist() == sorted(expected)
        assert total.residuals == pytest.approx([expected[key] for key in total.keys])
        alone = intervals.interval(intervals.weighted_sum(row, weights[place]))
        assert score.record() == pytest.approx(alone.record(), abs=1e-12)


def test_rounding_settles_no_pair_of_nearly_equal_rows(monkeypatch):
    rng = np.random.default_rng(0)
    families = np.repeat(rng.normal(0, 1, (2, 300)), 15, axis=0)
    small = rng.normal(0, 1e-4, (30, 300)) + rng.normal(0, 2e-5, (30, 1))
    rows = [mean(scores, is_rate=False) for scores in families + small]
    monkeypatch.setattr("steelyard.core.leads.ALPHA", intervals.ALPHA * comb(30, 2))
    together = leads(rows)
    assert together.tolist() == [[outcome([a], [b]) == "first" for b in rows] for a in rows]
    assert 0 < together[:15, :15].sum() < comb(15, 2)


@pytest.mark.parametrize("wild", [1e9, 1e30])
def test_a_wild_row_changes_no_verdict(wild, monkeypatch):
    rng = np.random.default_rng(0)
    table = rng.normal(0, 1, (12, 100)) + rng.normal(0, 0.5, (12, 1))
    table[0] = wild * (3 + table[0])
    rows = [mean(scores, is_rate=False) for scores in table]
    monkeypatch.setattr("steelyard.core.leads.ALPHA", intervals.ALPHA * comb(12, 2))
    together = leads(rows)
    assert together.tolist() == [[outcome([a], [b]) == "first" for b in rows] for a in rows]
    assert together[0, 1:].all()
    assert 0 < together[1:, 1:].sum() < comb(11, 2)


def test_a_repeated_item_has_a_key_of_its_own():
    assert len(set(item_keys("aab"))) == 3
    assert set(item_keys("aab")) == set(item_keys("baa"))


@pytest.mark.parametrize("n", [12, 40, 300])
def test_all_pairs_at_once_get_the_outcomes_of_each_pair_alone(n, monkeypatch):
    rng = np.random.default_rng(n)
    base = equal_rows(1, n, rng)[0]
    rows = [mean(np.where(rng.random(n) < share, 0, base)) for share in np.linspace(0, 1, 20)]
    rows[5] = rows[5].within(rows[5].value - 0.05, rows[5].value + 0.1)
    monkeypatch.setattr(
        "steelyard.core.leads.ALPHA", intervals.ALPHA * comb(20, 2)
    )  # undoes the correction
    together = leads(rows)
    assert together.tolist() == [[outcome([a], [b]) == "first" for b in rows] for a in rows]
    assert 0 < together.sum() < comb(20, 2)


@pytest.mark.parametrize("n", [41, 600])
def test_bounds_settle_no_pair_of_skewed_or_seldom_differing_rows_wrongly(n, monkeypatch):
    rng = np.random.default_rng(n)
    changes = rng.lognormal(0, 1.5, (40, n)) * rng.choice([-1, 1], (40, 1))
    changes -= changes.mean(axis=1, keepdims=True) + rng.normal(0, 15 / n**0.5, (40, 1))
    changes[::2, : n * 3 // 4] = 0  # these rows differ only in their last items
    rows = [mean(scores, is_rate=False) for scores in changes]
    monkeypatch.setattr("steelyard.core.leads.ALPHA", intervals.ALPHA * comb(40, 2))
    assert leads(rows).tolist() == [[outcome([a], [b]) == "first" for b in rows] for a in rows]


@pytest.mark.parametrize(("n", "wordings"), [(10, 1), (40, 10), (300, 1)])
def test_fifty_equal_rows_seldom_show_a_lead(n, wordings):
    assert false_leads(n, 200, wordings) <= 0.06


@pytest.mark.parametrize("n", [7, 601])
def test_rates_and_means_get_scipys_intervals(n):
    for successes in (0, 3, n):
        score = intervals.proportion(successes, n)
        expected = stats.binomtest(successes, n).proportion_ci(method="wilson")
        assert [score.low, score.high] == pytest.approx(expected, abs=1e-14)
    values = np.sort(np.random.default_rng(n).random(n))
    [score] = intervals.bootstrap_means(values[:, None], lambda means: means, seed=1)
    found = stats.bootstrap([values], np.mean, n_resamples=2000, method="percentile", rng=1)
    assert [score.low, score.high] == pytest.approx(found.confidence_interval, abs=1e-14)


def test_a_sum_of_means_gets_scipys_bca_interval_whatever_the_order():
    values = np.random.default_rng(0).random(40)
    score = intervals.bootstrap_sum_of_means([values, np.ones(3)], 0)
    expected = stats.bootstrap([values + 1], np.mean, rng=1).confidence_interval
    assert [score.low, score.high] == pytest.approx(expected, abs=0.005)
    assert intervals.bootstrap_sum_of_means([values[::-1], np.ones(3)], 0).low == pytest.approx(
        score.low
    )
    assert intervals.bootstrap_sum_of_means([np.ones(3)], 0).low is None


def test_a_row_of_an_earlier_release_is_judged_by_its_one_score():
    low, high = (mean(np.arange(40) < n) for n in (5, 35))
    assert outcome([low], [high, high]) == "second"
