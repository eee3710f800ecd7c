"""BenchBench's Python interface: its walk-through, its leaderboard's calls, and its faults."""

import random

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from steelyard import SteelyardWarning
from steelyard.bat import Benchmark, Config, Reporter, Tester
from steelyard.bat.utils import get_holistic_benchmark
from tests.support.scores import save, simulate


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def upstream(shared, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    return lambda name: pd.read_csv(shared / "expected" / "agreement" / "2024-07" / f"{name}.csv")


def frame(*names, seed=0):
    table = simulate(dict.fromkeys(names, 0.6), models=12, seed=seed)
    return pd.DataFrame(table.scores, columns=names).assign(Model=table.models)


def test_the_six_steps(shared, upstream, tmp_path):
    tester = Tester(
        cfg=Config(
            exp_to_run="example",
            n_models_taken_list=[0],
            model_select_strategy_list=["random"],
            n_exps=10,
        )
    )
    models = tester.fetch_reference_models_names(
        reference_benchmark=get_holistic_benchmark(), n_models=20
    )
    counts = upstream("recommended_models").set_index("model").n_scenarios
    assert counts[models].tolist() == counts[:20].tolist()

    example = pd.read_csv(shared / "data/agreement/examples/fakebench.csv")
    own = Benchmark(example, data_source="fakebench")
    own.add_aggregate(new_col_name="fakebench_mwr")
    within = tester.all_vs_all_agreement_testing(own)
    reporter = Reporter()
    assert not list(tmp_path.iterdir())
    assert "fakebench_mwr" in reporter.draw_agreements(within).read_text()
    assert len(within) == (example.scenario.nunique() + 1) * example.scenario.nunique()

    joined = own.extend(get_holistic_benchmark())
    joined.clear_repeated_scenarios(source_to_keep="fakebench")
    across = tester.all_vs_all_agreement_testing(joined)
    assert "arena_elo" in reporter.draw_agreements(across).read_text()
    wide = joined.df.pivot(index="model", columns="scenario", values="score")
    tau = stats.kendalltau(*wide[["fakebench_mwr", "arena_elo"]].dropna().to_numpy().T)[0]
    ours = across.query("scenario == 'fakebench_mwr' and ref_scenario == 'arena_elo'")
    assert ours.correlation.item() == pytest.approx(tau)


@pytest.mark.parametrize(
    ("correlation", "strategy", "k", "column"),
    [
        ("kendall", "random", 5, "kendall"),
        ("pearson", "random", 0, "pearson"),
        ("kendall", "top_aggregate", 5, "top5"),
    ],
)
def test_the_leaderboards_calls(upstream, correlation, strategy, k, column):
    members = get_holistic_benchmark().get_scenarios().tolist()
    holistic, rest = Benchmark(), Benchmark()
    holistic.load_local_catalog()
    holistic.df = holistic.df[holistic.df.scenario.isin(members)]
    holistic.clear_repeated_scenarios()
    holistic.add_aggragete(
        new_col_name="aggregate",
        agg_source_name="holistic",
        scenario_blacklist=[],
        min_scenario_for_models_to_appear_in_agg=5,
    )
    aggregate = holistic.df.query("scenario == 'aggregate'").set_index("model").score.to_dict()
    assert aggregate == pytest.approx(dict(upstream("aggregate").to_numpy()), abs=1e-12)

    rest.load_local_catalog()
    assert {"holistic", "code", "agent"} < set(rest.df.tag)
    rest.df = rest.df.drop(columns=["tag"])
    rest.clear_repeated_scenarios()
    rest.df = rest.df[~rest.df.scenario.isin(members)]
    config = Config("example", [k], [strategy], corr_types=[correlation])
    agreements = Tester(cfg=config).all_vs_all_agreement_testing(
        rest.extend(Benchmark()).extend(holistic), single_source_scenario="aggregate"
    )
    ours = Reporter().get_all_z_scores(agreements=agreements, aggragate_name="aggregate")
    assert ours.z_score.is_monotonic_increasing
    theirs = upstream("vs_aggregate").dropna(subset=column).set_index("scenario").sort_index()
    ours = ours.set_index("scenario").sort_index()
    assert ours.source.to_dict() == theirs.source.to_dict()
    assert ours.n_models_of_corr_with_agg.tolist() == theirs.n_shared.tolist()
    np.testing.assert_allclose(ours.corr_with_agg, theirs[column], atol=1e-9)
    np.testing.assert_allclose(ours.z_score, stats.zscore(theirs[column], ddof=1), atol=1e-9)
    np.testing.assert_allclose(ours.p_value_of_corr_with_agg, theirs[f"{correlation}_p"], rtol=1e-6)


def test_settings_are_kept_apart_and_the_callers_state_is_left_alone():
    given = frame("Humanity's Last Exam", "b", "c")
    before, state = given.copy(), random.getstate()
    benchmark = Benchmark()
    benchmark.assign_df(given, data_source="Uploaded Benchmark")
    benchmark.add_aggregate("all", scenario_whitelist=["B", "c"])
    config = Config("", [6], ["random", "somewhere_aggregate"], corr_types=["kendall", "pearson"])
    agreements = Tester(config).all_vs_all_agreement_testing(benchmark)
    z_scores = Reporter.get_all_z_scores(agreements, aggregate_name="all")
    spreads = z_scores.groupby(["corr_type", "model_select_strategy"]).z_score.std()
    assert spreads.tolist() == pytest.approx([1] * 4)
    with pytest.raises(ValueError, match="mix settings"):
        Reporter.get_z_score(agreements, "b", "all")
    assert given.equals(before)
    assert random.getstate() == state


def test_one_z_score_against_chosen_sources():
    benchmark = Benchmark(frame("a", "b", "c"), "old")
    benchmark.add_aggregate("aggregate")
    benchmark.extend(Benchmark(frame("d", seed=1), "new"))
    agreements = Tester(Config("")).all_vs_all_agreement_testing(benchmark)
    taus = agreements.query("ref_scenario == 'aggregate'").set_index("scenario").correlation
    z, tau, _ = Reporter.get_z_score(agreements, "d", blacklist_sources=["new"])
    old = taus[["a", "b", "c"]]
    assert (z, tau) == pytest.approx(((taus["d"] - old.mean()) / old.std(), taus["d"]))
    pages = [
        Reporter.draw_agreements_for_one_source(agreements, "new"),
        Reporter.draw_agreement_matrix(agreements),
        benchmark.show_overlapping_model_counts(),
    ]
    assert all('"ticktext": [' in page.read_text() for page in pages)


@pytest.mark.parametrize(("wanted", "kept"), [(None, "cat2"), ("cat", "cat")])
def test_repeats_must_be_cleared_and_the_named_source_stays(wanted, kept):
    benchmark = Benchmark(frame("a")[:8], "cat").extend(Benchmark(frame("a", "b"), "cat2"))
    with pytest.raises(ValueError, match="clear_repeated_scenarios"):
        Tester(Config("")).all_vs_all_agreement_testing(benchmark)
    benchmark.clear_repeated_scenarios(source_to_keep=wanted)
    assert set(benchmark.df.query("scenario == 'a'").source) == {kept}


def test_a_long_frame_as_people_have_it():
    given = pd.DataFrame(
        {
            "Unnamed: 0": range(4),
            "model": ["A 1", "a-1", "b", "c"],
            "scenario": "GSM-8K",
            "score": ["6", "1", "-", "5"],
        }
    )
    benchmark = Benchmark()
    with pytest.warns(SteelyardWarning, match="'A 1', 'a-1'"):
        benchmark.assign_df(given, "mine", lower_is_better=True)
    assert benchmark.df.iloc[:, :3].to_numpy().tolist() == [["a_1", "gsm8k", 1], ["c", "gsm8k", 0]]
    assert not Benchmark().extend(benchmark).is_empty


def test_a_mean_of_raw_scores_and_a_folder_as_the_catalog(tmp_path):
    table = simulate({"a": 1, "b": 1})
    save(table, tmp_path / "mine.csv")
    benchmark = Benchmark()
    benchmark.load_local_catalog(tmp_path)
    benchmark.add_aggragete("mean", [], "mean")
    np.testing.assert_allclose(benchmark.df.query("scenario == 'mean'").score, table.scores.mean(1))
    assert benchmark.get_scenario_appearences_count() == {"a": 30, "b": 30, "mean": 30}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Config("", [2.5]), "integers"),
        (lambda: Config("", [5], ["best"]), "strategy"),
        (lambda: Config("").update_or_add_fields(corr_types=["cosine"]), "correlation"),
        (lambda: Benchmark(frame("a")), "data_source"),
        (lambda: Benchmark(frame("a").drop(columns="Model"), "s"), "no column named model"),
        (lambda: Benchmark(frame("a").assign(a="high"), "s"), "'net-000' on 'a' must be numeric"),
        (lambda: Benchmark(frame("a"), "s").add_aggregate("m", ["a"], ["a"]), "not both"),
        (lambda: Benchmark().get_models(), "no scores"),
    ],
)
def test_a_mistake_is_a_value_error_that_names_it(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
