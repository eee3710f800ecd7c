"""From BenchBench's files to the values that BenchBench computed on them."""

import numpy as np
import pandas as pd
import pytest

from steelyard import agreement
from steelyard.agreement.aggregates import Aggregator
from steelyard.agreement.correlation import concordance, subset_variance
from steelyard.agreement.options import CorrelationOptions
from steelyard.agreement.pairs import agree

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

FOLDERS = ["2024-07", "2024-11", "small"]


@pytest.fixture
def values(shared, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    return lambda name: pd.read_csv(shared / "expected" / "agreement" / f"{name}.csv")


@pytest.fixture
def run(shared, values):
    inputs = {
        "2024-07": {"catalog": "2024-07"},
        "2024-11": {"table": shared / "data/agreement/examples/my_bench.csv"},
        "small": {
            "table": shared / "expected/agreement/small/scores.csv",
            "catalog": "none",
            "members": "alpha,beta,gamma,delta",
            "min_members": 3,
        },
    }

    def run_(folder, command=agreement.rank, **settings):
        return command(**{**inputs[folder], "protocol": "upstream", **settings})

    return run_


def rows(result):
    return pd.DataFrame(result.details["benchmarks"]).set_index("name")


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_aggregate(run, values, folder):
    ours = list(run(folder).details["aggregate"]["scores"].values())
    np.testing.assert_allclose(ours, values(f"{folder}/aggregate").score, rtol=0, atol=1e-12)


@pytest.mark.parametrize("method", ["kendall", "pearson"])
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_leaderboard(run, values, folder, method):
    theirs = values(f"{folder}/vs_aggregate").set_index("scenario")
    ours = rows(run(folder, correlation=method))
    assert sorted(ours.index) == sorted(theirs.index)
    ours = ours.loc[theirs.index]
    assert ours.shared.tolist() == theirs.n_shared.tolist()
    np.testing.assert_allclose(ours.value, theirs[method], rtol=0, atol=1e-9)
    np.testing.assert_allclose(ours.z, theirs[f"{method}_z"], rtol=0, atol=1e-9)
    np.testing.assert_allclose(ours.p, theirs[f"{method}_p"], rtol=1e-6)


@pytest.mark.parametrize(("strategy", "k"), [("top", 5), ("top", 10), ("middle", 5), ("bottom", 5)])
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_tiers(run, values, folder, strategy, k):
    theirs = values(f"{folder}/vs_aggregate").set_index("scenario")
    theirs = theirs[theirs[f"{strategy}{k}_edge_tie"] != 1][f"{strategy}{k}"]
    ours = rows(run(folder, strategy=f"{strategy}_aggregate", k=k)).value.reindex(theirs.index)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)


@pytest.mark.parametrize("folder", FOLDERS[:2])
def test_the_prepared_scores_as_a_table_of_ones_own(run, values, shared, folder):
    settings = run(folder)
    result = agreement.rank(
        shared / "expected" / "agreement" / folder / "scores.csv",
        catalog="none",
        protocol="upstream",
        members=settings.details["aggregate"]["members"],
        min_members=settings.provenance.settings["min_members"],
    )
    theirs = values(f"{folder}/vs_aggregate").set_index("scenario").kendall
    ours = {name: score.value for name, score in result.scores.items()}
    assert ours == pytest.approx(theirs.to_dict(), abs=1e-9)


def test_the_exact_value_is_the_mean_of_the_apps_random_runs(run, values):
    theirs = values("2024-07/leaderboard_random").set_index("scenario")
    ours = rows(run("2024-07", strategy="random", k=5)).value.loc[theirs.index]
    assert (abs(ours - theirs.corr_mean) <= 4 * theirs.corr_sd / np.sqrt(20) + 0.005).all()


@pytest.mark.parametrize(
    ("name", "method", "value", "p"),
    [
        ("2024-11/all_pairs_kendall", "kendall", "correlation", "p_value"),
        ("small/all_pairs", "kendall", "kendall", "kendall_p"),
        ("small/all_pairs", "pearson", "pearson", "pearson_p"),
    ],
)
def test_all_against_all(run, values, name, method, value, p):
    theirs = values(name).query("scenario != 'aggregate' and ref_scenario != 'aggregate'")
    result = run(name.partition("/")[0], agreement.matrix, correlation=method)
    place = {row["name"]: i for i, row in enumerate(result.details["benchmarks"])}
    cells = theirs.scenario.map(place), theirs.ref_scenario.map(place)
    ours, tests = (np.array(result.details[key], dtype=float)[cells] for key in ("value", "p"))
    np.testing.assert_allclose(ours, theirs[value], rtol=0, atol=1e-9)
    np.testing.assert_allclose(tests, theirs[p], rtol=1e-6, atol=1e-15)
    assert len(result.scores) == theirs[value].count()


def test_leaving_a_member_out(values):
    theirs = values("2024-11/leave_one_out")
    wide = values("2024-11/scores").pivot(index="scenario", columns="model", values="score")
    scores = wide.loc[theirs.scenario].to_numpy()
    members = Aggregator(scores, least=2, tie=0)
    references = [members.aggregate("mean-win-rate", without=i) for i in range(len(scores))]
    ours = agree(
        np.vstack([scores, references]), np.arange(12).reshape(2, 6).T, CorrelationOptions()
    )
    assert ours.shared.tolist() == theirs.n_shared.tolist()
    np.testing.assert_allclose(ours.value, theirs.kendall, rtol=0, atol=1e-9)


def test_every_subset_and_every_window(values):
    wide = values("small/scores")
    for row in values("small/subsets").itertuples():
        scores = wide[[row.scenario, row.ref_scenario]].dropna().to_numpy().T
        at_random, adjacent = (
            agree(scores, np.array([[0, 1]]), CorrelationOptions(strategy=strategy, k=row.k))
            for strategy in ("random", "adjacent")
        )
        assert adjacent.value == pytest.approx(row.window_mean, abs=1e-9)
        assert at_random.value == pytest.approx(row.kendall_all, abs=1e-9)
        if not row.has_ties:
            assert at_random.value == pytest.approx(row.subset_mean, abs=1e-9)
            sd = np.sqrt(subset_variance(concordance(*scores), row.k))
            assert sd == pytest.approx(row.subset_sd, abs=1e-9)


@pytest.mark.parametrize(("folder", "catalog"), [("2024-07", "holistic"), ("2024-11", "2024-11")])
def test_the_recommended_models(values, folder, catalog):
    result = agreement.recommend(catalog=catalog, count=40, protocol="upstream")
    key, theirs = (
        agreement.load_catalog(catalog).upstream_key,
        values(f"{folder}/recommended_models"),
    )
    ours = {key(name): score.value for name, score in result.scores.items()}
    assert list(ours.values()) == theirs.n_scenarios.tolist()
    above_the_cut = theirs[theirs.n_scenarios > theirs.n_scenarios.min()]
    assert ours.items() >= set(zip(above_the_cut.model, above_the_cut.n_scenarios, strict=True))


def test_bradley_terry_predicts_a_sparse_catalog_better(values):
    usual, win_rate = (
        agreement.rank(catalog="epoch", aggregate=kind) for kind in ("auto", "mean-win-rate")
    )
    gains = rows(usual).value - rows(win_rate).value
    assert usual.provenance.settings["aggregate"] == "bradley-terry"
    assert gains.mean() > 0.08
    assert (gains > 0).mean() > 0.7
