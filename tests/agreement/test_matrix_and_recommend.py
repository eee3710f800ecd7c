from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from steelyard import SteelyardError, SteelyardWarning, agreement
from tests.support.scores import catalog, save, simulate


def test_the_matrix_holds_every_pair_on_its_shared_models():
    table = simulate(dict.fromkeys("abcd", 0.7), empty=0.3)
    result = agreement.matrix(table, catalog="none")
    assert len(result.scores) == 6
    for i, j in combinations(range(4), 2):
        x, y = table.scores[:, [i, j]][~np.isnan(table.scores[:, [i, j]]).any(1)].T
        score = result.scores[f"{'abcd'[i]} vs {'abcd'[j]}"]
        assert score.value == pytest.approx(stats.kendalltau(x, y)[0])
        assert score.low < score.value == result.details["value"][j][i] < score.high
        assert result.details["shared"][i][j] == len(x)


def test_the_matrix_does_not_depend_on_order(tmp_path):
    table = simulate(dict.fromkeys("abcd", 0.7), empty=0.1)
    table = replace(table, scores=table.scores.round())
    first, second = (
        agreement.matrix(
            save(table, tmp_path / "t.csv", seed), catalog="none", strategy="top", k=12
        )
        for seed in (1, 2)
    )
    assert first == second


def test_the_matrix_says_what_it_could_not_test():
    table = simulate(dict.fromkeys("abc", 0.7))
    table.scores[4:, 2] = np.nan
    with pytest.warns(SteelyardWarning, match="'c' shares at most 4 models"):
        assert list(agreement.matrix(table, catalog="none").scores) == ["a vs b"]
    with pytest.raises(SteelyardError, match="at most 4 models"):
        agreement.matrix(table, catalog="none", only="a,c")
    with pytest.raises(SteelyardError, match="from 2 to 500 benchmarks, not 501"):
        agreement.matrix(simulate({f"b{i}": 1 for i in range(501)}), catalog="none")


def test_recommended_models_span_the_aggregate_and_reach_the_references():
    references = catalog(models=100, empty=0.4)
    result = agreement.recommend(catalog=references, count=15)
    picked = result.details["models"]
    assert np.bincount([row["tier"] for row in picked]).tolist() == [0, 3, 3, 3, 3, 3]
    chosen = np.isin(references.tables[0].models, list(result.scores))
    shared = np.hstack([(~np.isnan(t.scores[chosen])).sum(0) for t in references.tables])
    assert picked[-1]["references_reached"] == (shared >= 10).sum() == 7


def test_models_already_evaluated_count_and_are_not_recommended():
    own = simulate({"mine": 0.2})
    best = np.argsort(-own.scores[:, 0])[:5]
    own = replace(own, models=tuple(own.models[i] for i in best), scores=own.scores[best])
    result = agreement.recommend(own, catalog=catalog(), count=5)
    assert not set(result.scores) & set(own.models)
    assert all(row["tier"] > 1 for row in result.details["models"])
    assert [row["references_reached"] for row in result.details["models"]] == [0, 0, 0, 0, 7]


def test_only_allowed_models_are_recommended(tmp_path):
    (tmp_path / "allowed.txt").write_bytes("NET_004\r\n\r\n net-017\r\nghost\r\n".encode("utf-16"))
    with pytest.warns(SteelyardWarning, match="'ghost'"):
        result = agreement.recommend(catalog=catalog(), count=2, allowed=tmp_path / "allowed.txt")
    assert sorted(result.scores) == ["net-004", "net-017"]
    with pytest.raises(SteelyardError, match="no model to recommend"):
        agreement.recommend(simulate({"mine": 1}), catalog=catalog())


def test_a_matrix_with_too_few_shared_models_says_which_to_add():
    with pytest.raises(SteelyardError, match=r"at most 3 models .* have not run.*'net-0"):
        agreement.matrix(simulate({"mine": 0.5}, models=3), catalog=catalog())
