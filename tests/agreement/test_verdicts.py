"""Verdicts and ranks, on simulated benchmarks whose true agreement is known."""

import json
import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from steelyard import Result, agreement
from steelyard.agreement import Catalog, Column, ScoreTable, wording
from tests.support.scores import catalog, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

MODELS = 400
PEERS = Catalog(
    "peers",
    tuple(
        simulate({f"peer{i}": noise}, MODELS, seed=i, source=f"source{i}", from_user=False)
        for i, noise in enumerate(np.linspace(0.3, 1.6, 20))
    ),
)


def rows(result):
    return {row["name"]: row for row in result.details["benchmarks"]}


def yours(result):
    return [row for row in result.details["benchmarks"] if row["yours"]]


def trials(noise, models, number=400):
    """Many benchmarks of one quality, each run on its own few models."""
    table = simulate({f"trial{i}": noise for i in range(number)}, MODELS, seed=99)
    order = np.random.default_rng(models).random(table.scores.shape).argsort(0).argsort(0)
    return replace(table, scores=np.where(order < models, table.scores, np.nan))


@pytest.mark.parametrize("correlation", ["kendall", "spearman", "pearson"])
@pytest.mark.parametrize("models", [5, 10, 30])
def test_noise_seldom_agrees_and_a_faithful_benchmark_seldom_disagrees(models, correlation):
    def shares(noise):
        found = yours(agreement.rank(trials(noise, models), catalog=PEERS, correlation=correlation))
        return Counter(row["verdict"] for row in found)

    noise, faithful = shares(1e3), shares(0.45)
    assert noise["agrees"] <= 8
    assert faithful["disagrees"] <= 4
    if models == 30:  # and they are not simply all unclear
        assert min(noise["disagrees"], faithful["agrees"]) > 300


def test_the_raw_correlation_would_call_noise_agreeing():
    result = agreement.rank(trials(1e3, 5), catalog=PEERS)
    assert sum(row["z"] > -1 for row in yours(result)) > 40


def test_a_perfect_order_of_a_few_models_does_not_lead():
    aggregate = agreement.rank(catalog=PEERS).details["aggregate"]["scores"]
    few = list(aggregate.items())[::60]
    scores = np.array([[value] for _, value in few])
    table = ScoreTable(tuple(dict(few)), (Column("mine", "own", from_user=True),), scores)
    result = agreement.rank(table, catalog=PEERS)
    found = result.details["benchmarks"]
    assert result.scores["mine"].value == 1
    assert rows(result)["mine"]["rank"] > 5
    assert [row["rank"] for row in found] == list(range(1, 22))
    assert list(result.scores) == [r["name"] for r in sorted(found, key=lambda r: -r["low"])]
    assert next(iter(agreement.rank(table, catalog=PEERS, protocol="upstream").scores)) == "mine"


def test_the_range_of_a_rank_holds_the_true_one():
    equal = {f"b{i}": 0.7 for i in range(30)}
    tables = [simulate(equal, seed=seed) for seed in range(10)]
    found = [row for table in tables for row in yours(agreement.rank(table, catalog="none"))]
    assert np.mean([(row["best_rank"], row["worst_rank"]) == (1, 30) for row in found]) > 0.95
    ranks = rows(agreement.rank(catalog=PEERS))
    assert ranks["peer0"]["worst_rank"] < 5 < 10 < ranks["peer19"]["best_rank"]


@pytest.mark.parametrize("correlation", ["kendall", "pearson"])
@pytest.mark.parametrize("noise", [0.6, 3])
def test_the_models_that_are_asked_for_settle_most_but_not_all_such_benchmarks(noise, correlation):
    def run(models):
        return yours(agreement.rank(trials(noise, models), catalog=PEERS, correlation=correlation))

    first = sorted(run(8), key=lambda row: row["value"])
    typical = [row["more_models"] for row in first[180:220] if row["verdict"] == "unclear"]
    assert len(typical) > 30
    later = run(8 + int(np.median(typical)))
    assert 0.4 < np.mean([row["verdict"] != "unclear" for row in later]) < 0.8
    assert all(row["more_models"] is None for row in later if row["verdict"] != "unclear")


def test_no_number_of_models_is_promised_for_subsets_without_an_interval():
    result = agreement.rank(simulate({"mine": 0.5}), catalog=catalog(), correlation="spearman", k=2)
    assert [(row["verdict"], row["more_models"]) for row in yours(result)] == [("unclear", None)]


def test_the_top_ten_are_said_to_be_ten():
    table = simulate({"mine": 0.5}, 16)
    result = agreement.rank(table, catalog=catalog(), strategy="top", k=10)
    (row,), (whole,) = yours(result), yours(agreement.rank(table, catalog=catalog()))
    assert (row["models"], row["shared"], row["more_models"]) == (10, 16, None)
    assert row["p"] > whole["p"]
    assert "on the top 10 of 16 models" in wording.verdict_sentence(result, row)


@pytest.mark.parametrize("noises", [(0.2, 0.2, 0.3), (50, 50, 50)])
def test_a_few_benchmarks_get_no_verdict_that_their_correlations_belie(noises):
    table = simulate(dict(zip("abc", noises, strict=True)))
    found = {row["verdict"] for row in yours(agreement.rank(table, catalog="none"))}
    assert ("disagrees" if noises[0] < 1 else "agrees") not in found


def test_sub_scores_are_one_peer_unless_sources_are_few():
    suite = simulate({f"sub{i}": 3 for i in range(30)}, MODELS, source="suite", from_user=False)

    def mean(tables, **settings):
        result = agreement.rank(catalog=Catalog("c", (*tables, suite)), **settings)
        values = {name: score.value for name, score in result.scores.items()}
        by_column = np.mean(list(values.values()))
        by_source = np.mean([np.mean([values.pop(f"sub{i}") for i in range(30)]), *values.values()])
        means = {"column": by_column, "source": by_source}
        return [
            way for way in means if result.details["peers"]["mean"] == pytest.approx(means[way])
        ]

    many, few = PEERS.tables, PEERS.tables[:2]
    assert mean(many) == mean(few, one_vote_per_source=True) == ["source"]
    assert mean(few) == mean(many, one_vote_per_source=False) == ["column"]
    assert mean(many, protocol="upstream") == ["column"]


def test_a_vote_for_each_column_is_in_the_recorded_command(cli, tmp_path):
    path = save(simulate(dict.fromkeys("abcde", 1)), tmp_path / "t.csv")
    flags = ["--catalog", "none", "--no-one-vote-per-source"]
    _, out, _ = cli("agreement", "rank", path, *flags, "--json")
    assert shlex.split(json.loads(out)["provenance"]["command"])[4:] == flags


def test_a_ranking_without_the_newer_details_opens_and_is_shown(tmp_path):
    stored = json.loads(agreement.rank(simulate({"mine": 1}), catalog=catalog()).to_json())
    for key in ("your_models", "matches", "overlaps", "sources", "chat_twins"):
        del stored["details"][key]
    del stored["details"]["peers"]["sources"], stored["details"]["peers"]["benchmarks"]
    for row in stored["details"]["benchmarks"]:
        for key in ("at_least", "at_most", "models", "more_models"):
            del row[key]
        del row["rank"], row["best_rank"], row["worst_rank"]
        row |= {"verdict": "agrees", "firm": False}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    assert Result.load(tmp_path / "old.json").view().title.endswith("but not beyond doubt")
