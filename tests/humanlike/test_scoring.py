"""The score, its intervals and what stands beside it, on counts whose answers are known."""

import json

import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import jensenshannon

from steelyard import SteelyardError, SteelyardWarning, humanlike
from steelyard.core.intervals import bootstrap_sum_of_means
from steelyard.humanlike.scoring import effect_size
from steelyard.humanlike.similarity import floors, redrawn, similarity
from tests.support.humanlike import counts, table

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

CODES = {"E1": ("Round", "Spiky", "Other"), "E7": ("1", "0", "Other")}
SIZES = {"E1": 30, "E7": 10}


@pytest.fixture
def sides(tmp_path):
    """The files of a model and of people, and their counts by experiment."""
    rng, files, arrays = np.random.default_rng(0), [], []
    for name in ("model", "human"):
        drawn = {key: rng.integers(1, 30, (n, 3)) for key, n in SIZES.items()}
        rows = [
            (key, cell, code, count)
            for key, array in drawn.items()
            for cell, line in enumerate(array)
            for code, count in zip(CODES[key], line, strict=True)
        ]
        files.append(table(tmp_path / f"{name}.csv", "Experiment,Question_ID,Coding,count", *rows))
        arrays.append(drawn)
    return files, arrays


def by_scipy(arrays, codes=3):
    model, human = ({key: side[key][:, :codes] for key in SIZES} for side in arrays)
    return {key: 1 - jensenshannon(model[key], human[key], base=2, axis=1) for key in SIZES}


@pytest.mark.parametrize(("other", "codes"), [("keep", 3), ("drop", 2)])
def test_scores_are_means_of_one_less_the_distance(sides, other, codes):
    files, arrays = sides
    cells = by_scipy(arrays, codes)
    scores = humanlike.score(*files, other=other).scores
    assert list(scores) == ["overall", "E1", "E7"]
    assert scores["E7"].value == pytest.approx(cells["E7"].mean())
    assert scores["overall"].value == pytest.approx((cells["E1"].mean() + cells["E7"].mean()) / 2)


@pytest.mark.parametrize("settings", [{"overall": "cells"}, {"protocol": "upstream"}])
def test_the_earlier_generation_averages_over_cells(sides, settings):
    files, arrays = sides
    result = humanlike.score(*files, other="drop", **settings)
    pooled = np.concatenate(list(by_scipy(arrays, 2).values()))
    assert result.scores["overall"].value == pytest.approx(pooled.mean())


def test_the_overall_interval_resamples_cells_and_upstream_experiments(sides):
    files, arrays = sides
    cells = by_scipy(arrays)
    ours = humanlike.score(*files).scores["overall"]
    error = np.sqrt(sum(one.var() / len(one) for one in cells.values())) / 2
    assert ours.high - ours.low == pytest.approx(2 * 1.96 * error, rel=0.06)
    theirs = humanlike.score(*files, protocol="upstream").scores["overall"]
    assert [theirs.low, theirs.high] == pytest.approx(sorted(one.mean() for one in cells.values()))


def test_the_order_of_rows_changes_nothing(sides):
    files, _ = sides
    before = humanlike.score(*files)
    for file in files:
        header, *rows = file.read_text().splitlines()
        file.write_text("\n".join([header, *reversed(rows)]))
    assert humanlike.score(*files) == before


def test_equal_distributions_score_one_whatever_the_rounding():
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 1000)
    assert similarity(shares, shares * 3.3) == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize("values", [[0.3], [0.3, 0.3, 0.3]])
def test_values_that_do_not_vary_have_no_interval(values):
    score = bootstrap_sum_of_means([np.array(values)], seed=0)
    assert (score.value, score.low, score.high) == (pytest.approx(0.3), None, None)


def test_missing_cells_are_counted_and_named(tmp_path):
    model = counts(tmp_path / "m.csv", {"1_E1": (5, 5), "2_E1": (0, 0, 9), "3_E1": (1, 9)})
    human = counts(tmp_path / "h.csv", {"1_E1": (5, 5), "2_E1": (5, 5), "4_E1": (1, 9)})
    with pytest.warns(SteelyardWarning, match="1 cell with no reply in .*m.csv: 4_E1"):
        result = humanlike.score(model, human, other="drop")
    assert result.details["missing"] == {
        "model": ["4_E1"],
        "human": ["3_E1"],
        "all_other": ["2_E1"],
    }
    assert result.scores["E1"].value == 1


def test_a_model_that_refuses_everything(tmp_path):
    model = counts(tmp_path / "m.csv", {"1_E1": (0, 0, 9), "2_E1": (0, 0, 9)})
    human = counts(tmp_path / "h.csv", {"1_E1": (5, 5), "2_E1": (2, 8)})
    with pytest.warns(SteelyardWarning, match="Every reply .* is coded Other"):
        result = humanlike.score(model, human)
    assert json.loads(result.to_json())["scores"]["overall"]["value"] == pytest.approx(0)
    assert result.details["experiments"]["E1"]["correlation"] is None
    with pytest.raises(SteelyardError, match="--other keep"):
        humanlike.score(model, human, other="drop")


def test_floors_are_the_scores_of_their_strategies():
    human = np.array([[8.0, 1, 1], [2, 8, 0]])
    guesses = {
        "coin_flip": [[1, 1, 0]] * 2,
        "constant": [[0.5, 0.45, 0.05]] * 2,
        "majority": [[1, 0, 0], [0, 1, 0]],
    }
    assert floors(human, keep_other=True) == pytest.approx(
        {name: 1 - jensenshannon(human, q, base=2, axis=1).mean() for name, q in guesses.items()}
    )


def test_the_ceiling_is_the_expected_score_of_a_perfect_model():
    human, n = np.tile([9.0, 3, 0], (20, 1)), np.arange(13)
    outcomes = 1 - jensenshannon(np.c_[n, 12 - n], [[0.75, 0.25]], base=2, axis=1)
    twelve, hundred = np.full(20, 12), np.full(20, 100)
    exact = redrawn(human, human, twelve, None, keep_other=True, seed=0)
    assert exact == pytest.approx(stats.binom.pmf(n, 12, 0.75) @ outcomes, abs=0.003)
    assert redrawn(human, human, twelve, hundred, keep_other=True, seed=0) < exact


def test_an_effect_pairs_the_items_that_are_in_both_conditions():
    rng = np.random.default_rng(0)
    level = rng.uniform(0.1, 0.8, 40)
    higher = level + rng.normal(0.1, 0.02, 40)
    first, second = ({str(i): rate for i, rate in enumerate(one)} for one in (higher, level))
    paired = effect_size(first, second, seed=0)
    apart = effect_size(first, {f"x{i}": rate for i, rate in second.items()}, seed=0)
    assert [paired.value, apart.value] == pytest.approx([(higher - level).mean()] * 2)
    for ours, test in ((paired, stats.ttest_rel), (apart, stats.ttest_ind)):
        low, high = test(higher, level).confidence_interval()
        assert ours.high - ours.low == pytest.approx(high - low, rel=0.1)


def test_effects_correlation_and_other_rates_stand_beside_the_score(tmp_path):
    def side(name, cells):
        rows = [
            (f"{n}_E1", "round" if n < 3 else "SPIKY", code, count)
            for n, line in enumerate(cells, 1)
            for code, count in zip(CODES["E1"], line, strict=True)
        ]
        return table(tmp_path / name, "Question_ID,Condition,Coding,count", *rows)

    model = side("m.csv", [(3, 2, 5), (4, 1, 5), (2, 3, 5), (3, 2, 5)])
    human = side("h.csv", [(9, 1, 0), (7, 3, 0), (2, 8, 0), (4, 6, 0)])
    with pytest.warns(SteelyardWarning, match=r"E1 \(50%, people 0%\)"):
        record = humanlike.score(model, human).details["experiments"]["E1"]
    effect = record["effect"]
    assert effect["conditions"] == ["Round", "Sharp"]
    assert effect["model"]["difference"]["value"] == pytest.approx(0.2)
    assert effect["human"]["difference"]["value"] == pytest.approx(0.5)
    assert record["correlation"]["value"] == pytest.approx(
        stats.pearsonr([0.6, 0.8, 0.4, 0.6], [0.9, 0.7, 0.2, 0.4]).statistic
    )
