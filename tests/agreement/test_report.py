"""The paper's analyses, and the reports in a real browser."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from steelyard import Result, agreement
from steelyard.agreement import analyses
from steelyard.agreement.stats.correlation import coefficient
from steelyard.core import write_report
from tests.support.scores import catalog, save, simulate

MARKUP = '=1+"</script><img src=x>&amp;%{x}'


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


def test_the_report_is_drawn_from_a_saved_result_and_keeps_names_as_text(open_report, tmp_path):
    table = simulate({MARKUP: 0.5})
    table.scores[0] = -9
    table = replace(table, models=(MARKUP, *table.models[1:]))
    references = catalog()
    result = agreement.rank(table, catalog=references, aliases={MARKUP: "net-000"}, analyses=True)
    result.save(tmp_path / "result.json")
    write_report(agreement.view(Result.load(tmp_path / "result.json")), tmp_path / "report.html")
    page = open_report(tmp_path / "report.html")
    charts = {chart.get_attribute("aria-label"): chart for chart in page.locator(".chart").all()}
    assert len(charts) == 8
    assert page.inner_text("h1").startswith(MARKUP)
    assert f"{MARKUP} (yours)" in page.locator("tr.marked").inner_text()
    assert (
        MARKUP in charts["Agreement with the aggregate"].locator(".yaxislayer-above").text_content()
    )
    assert charts["Shared models"].evaluate("c => c.data[0].z") == [[30] * 8] * 8
    assert page.locator("img, a").count() == 0

    scatter = charts["Rank against rank"]
    assert scatter.locator(".point").count() == 30
    scatter.locator(".updatemenu-header").click()
    scatter.locator(".updatemenu-dropdown-button", has_text="essay").click()
    essay = next(row for row in result.details["benchmarks"] if row["name"] == "essay")
    assert scatter.evaluate("c => c.data[1].y") == essay["ranks"]["own"]


@pytest.mark.parametrize(("command", "charts"), [("rank", 8), ("matrix", 2), ("recommend", 0)])
def test_each_command_writes_its_report(cli, tmp_path, command, charts):
    path = save(simulate({f"b{i}": 0.5 for i in range(9)}, models=22), tmp_path / "t.csv")
    code, _, _ = cli(
        "agreement", command, path, "--catalog", "none", "--report", tmp_path / "r.html"
    )
    assert code == 0
    assert (tmp_path / "r.html").read_text().count('<div class="chart"') == charts
