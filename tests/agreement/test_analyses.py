"""The paper's analyses, against their definitions."""

from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from steelyard.agreement import analyses
from steelyard.agreement.correlation import coefficient
from tests.support.scores import simulate


def test_the_simulated_top_is_what_normal_scores_give():
    best = -np.sort(np.random.default_rng(0).normal(size=(4000, 60)))
    noise = np.random.default_rng(1).normal(size=best.shape)
    runs = [analyses.top_models(best[0] + noise[0] / 2, best[0], seed) for seed in range(10)]
    found, means = runs[0], np.mean([run["expected"] for run in runs], axis=0)
    rho = np.sin(np.pi / 2 * stats.kendalltau(best[0] + noise[0] / 2, best[0])[0])
    others = rho * best + np.sqrt(1 - rho**2) * noise
    for k, expected in zip(found["sizes"], means, strict=True):
        taus = coefficient(others[:, :k], best[:, :k], "kendall")
        assert expected == pytest.approx(taus.mean(), abs=3 * taus.std() * np.sqrt(2 / 4000))
    assert found["tau"][0] == pytest.approx(
        stats.kendalltau((best + noise / 2)[0, :5], best[0, :5])[0]
    )


def test_granularity_holds_the_pairs_fixed():
    scores = simulate(dict.fromkeys("abc", 0.5), models=22).scores.T
    scores[2, 12:] = np.nan
    found = analyses.granularity(scores)
    assert (found["pairs"], found["sizes"][-1]) == (1, 20)
    assert found["random"] == pytest.approx(stats.kendalltau(*scores[:2])[0])
    assert found["adjacent"][0] < found["adjacent"][-1] < found["random"]
    assert found["random_sd"] == sorted(found["random_sd"], reverse=True)


def test_the_ablation_pools_every_choice():
    scores = simulate(dict.fromkeys("abc", 0.8), models=10).scores.T
    aggregates = (scores.sum(0) - scores) / 2

    def tau(x, y):
        return (np.sign(x[:, None] - x) * np.sign(y[:, None] - y)).sum() / (len(x) * (len(x) - 1))

    def pooled(choices):
        values = np.concatenate(choices)
        weights = np.concatenate([np.full(len(c), 1 / len(c)) for c in choices])
        return np.sqrt(np.cov(values, aweights=weights, bias=True))

    def ordered(x, y):
        x, y = x[np.argsort(-y)], -np.sort(-y)
        for k in range(5, 11):
            for measure in (tau, lambda a, b: np.corrcoef(a, b)[0, 1]):
                values = [measure(x[i : i + k], y[i : i + k]) for i in range(11 - k)]
                yield from (values, values[:1], [values[5 - k // 2]], values[-1:])

    def at_random(x, y):
        return [[tau(x[[*s]], y[[*s]]) for s in combinations(range(10), k)] for k in range(5, 11)]

    found = analyses.ablation(scores, aggregates, seed=0)
    baseline = [
        pooled([c for j in range(3) if j != i for c in ordered(scores[i], scores[j])])
        for i in range(3)
    ]
    remedied = [pooled(at_random(x, y)) for x, y in zip(scores, aggregates, strict=True)]
    assert found["baseline"] == pytest.approx(np.mean(baseline))
    assert found["all_three"] == pytest.approx(np.mean(remedied))
