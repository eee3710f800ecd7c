"""`rank`, on simulated tables."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from steelyard import Result, SteelyardError, SteelyardWarning, agreement
from tests.support.scores import catalog, save, simulate

SUITE = {"a": 0.3, "b": 0.4, "c": 0.5, "d": 0.5, "e": 0.6, "noise": 50}


def rows(result):
    return {row["name"]: row for row in result.details["benchmarks"]}


def test_a_benchmark_of_noise_disagrees():
    result = agreement.rank(simulate(SUITE, models=60), catalog="none")
    found = rows(result)
    assert [name for name, row in found.items() if row["verdict"] == "disagrees"] == ["noise"]
    assert found["a"]["firm"]
    assert found["a"]["p"] < 1e-9 < 0.01 < found["noise"]["p"]
    values = [score.value for score in result.scores.values()]
    assert [row["z"] for row in found.values()] == pytest.approx(stats.zscore(values, ddof=1))
    assert Result(**json.loads(result.to_json())) == result


@pytest.mark.parametrize("aggregate", ["mean-win-rate", "bradley-terry"])
def test_a_member_is_tested_as_if_it_were_none(aggregate):
    table, settings = simulate(SUITE, empty=0.2), {"catalog": "none", "aggregate": aggregate}
    member = agreement.rank(table, min_members=3, **settings)
    outsider = agreement.rank(table, min_members=3, members="b,c,d,e,noise", **settings)
    assert member.scores["a"] == outsider.scores["a"]
    assert (rows(member)["a"]["member"], rows(outsider)["a"]["member"]) == (True, False)


def test_p_values_hold_only_when_the_member_is_left_out():
    def significant(protocol):
        tables = (simulate(dict.fromkeys("abcde", 1e3), 15, seed=seed) for seed in range(50))
        results = [agreement.rank(table, catalog="none", protocol=protocol) for table in tables]
        return np.mean([row["p"] < 0.05 for result in results for row in rows(result).values()])

    assert significant("corrected") < 0.08 < 0.2 < significant("upstream")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"protocol": "upstream", "strategy": "top_aggregate"},
        {"aggregate": "bradley-terry", "strategy": "adjacent", "k": 6},
        {"correlation": "pearson", "k": 5},
        {"correlation": "spearman", "strategy": "middle", "k": 9},
    ],
)
def test_the_order_of_rows_and_columns_changes_nothing(tmp_path, settings):
    table = simulate(SUITE, empty=0.1)
    table = replace(table, scores=(2 * table.scores).round())
    first, second = (
        agreement.rank(save(table, tmp_path / "t.csv", seed), catalog="none", **settings)
        for seed in (1, 2)
    )
    assert first == second


def test_bradley_terry_is_the_default_where_most_cells_are_empty():
    def kind(empty, **settings):
        result = agreement.rank(simulate(SUITE, 200, empty), catalog="none", **settings)
        return result.provenance.settings["aggregate"]

    assert kind(0.4) == kind(0.65, protocol="upstream") == "mean-win-rate"
    assert kind(0.65) == "bradley-terry"


@pytest.mark.parametrize("name", ["mine", "Quiz"])
def test_an_upload_leaves_the_others_correlations_alone(name):
    before = agreement.rank(catalog=catalog())
    after = agreement.rank(simulate({name: 5}), catalog=catalog())
    assert [row["name"] for row in rows(after).values() if row["yours"]] == [name]
    assert after.details["aggregate"]["scores"] == pytest.approx(
        before.details["aggregate"]["scores"]
    )
    assert after.scores["essay"] == before.scores["essay"]
    assert after.scores[name].value < 0.4


def test_a_column_named_like_a_member_is_not_tested_against_that_member():
    ours = agreement.rank(simulate({"quiz": 1}), catalog=catalog())
    renamed = agreement.rank(simulate({"mine": 1}), catalog=catalog(), members=["essay", "chat"])
    assert ours.scores["quiz"] == renamed.scores["mine"]


def test_all_means_the_catalogs_benchmarks():
    result = agreement.rank(simulate({"mine": 1}), catalog=catalog(), members="all")
    assert set(result.details["aggregate"]["members"]) == set(result.scores) - {"mine"}


def test_lower_is_better_turns_a_benchmark_round(tmp_path):
    table = simulate({"errors, per 100": 0.5, **SUITE})
    turned = replace(table, scores=table.scores * [-1, *[1] * 6])
    path = save(turned, tmp_path / "t.csv")
    result = agreement.rank(path, catalog="none", lower_is_better="errors, per 100")
    assert result.scores == agreement.rank(table, catalog="none").scores


def test_the_model_that_was_moved_disagrees_most():
    table = simulate({"mine": 0.2})
    worst = table.scores.argmin()
    table.scores[worst] = 9
    first = rows(agreement.rank(table, catalog=catalog()))["mine"]["disagreements"][0]
    assert (first["model"], first["score"], first["rank"]) == (table.models[worst], 9, 1)
    assert first["aggregate_rank"] > 26


def test_separability_needs_standard_errors():
    table = simulate(SUITE)
    errors = np.full(table.scores.shape, np.nan)
    errors[:, :2] = 1e-6, 100
    found = agreement.rank(replace(table, errors=errors), catalog="none").details["separability"]
    assert {name: row["value"] for name, row in found.items()} == {"a": 1, "b": 0}


def test_too_few_shared_models_are_counted_and_the_advice_works():
    whole = simulate({"mine": 0.5})
    few = replace(whole, models=whole.models[:3], scores=whole.scores[:3])
    with pytest.raises(SteelyardError, match=r"'mine' shares 3 models .* 5 are needed") as error:
        agreement.rank(few, catalog=catalog())
    kept = [i for i, model in enumerate(whole.models) if i < 3 or model in str(error.value)]
    more = replace(whole, models=tuple(whole.models[i] for i in kept), scores=whole.scores[kept])
    assert rows(agreement.rank(more, catalog=catalog()))["mine"]["shared"] == 10


def test_misspelt_models_are_pointed_out_and_aliases_mend_them():
    table = simulate({"mine": 0.5})
    names = {f"{model}-fp8": model for model in table.models}
    table = replace(table, models=tuple(names))
    with pytest.raises(SteelyardError, match=r"shares 0 models.*'net-000-fp8' may be 'net-000'"):
        agreement.rank(table, catalog=catalog())
    assert rows(agreement.rank(table, catalog=catalog(), aliases=names))["mine"]["shared"] == 30


def test_a_constant_column_is_reported_and_changes_nothing_else():
    table = simulate({**SUITE, "flat": 0}, empty=0.1)
    table.scores[:, -1] = 7
    with pytest.warns(SteelyardWarning, match="'flat' is constant"):
        result = agreement.rank(table, catalog="none")
    assert result.scores == agreement.rank(table.select(range(6)), catalog="none").scores
    for others, references in (([], catalog()), ([0], "none"), ([], "none")):
        with pytest.raises(SteelyardError, match="'flat' is constant"):
            agreement.rank(table.select([*others, 6]), catalog=references)


def test_two_columns_have_a_correlation_but_no_z_score():
    with pytest.warns(SteelyardWarning, match="no z-scores"):
        result = agreement.rank(simulate({"a": 1, "b": 1}), catalog="none", analyses=True)
    assert result.scores["a"].value == result.scores["b"].value
    assert rows(result)["a"]["z"] is None
    assert agreement.view(result).summary[0].rows[0][3:5] == ["-", "-"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--members", "a,nois"], "Unknown benchmark 'nois'. Did you mean 'noise'?"),
        (["--lower-is-better", "z"], "Unknown benchmark 'z'"),
        (["--correlation", "kendal"], "Did you mean 'kendall'?"),
        (["--strategy", "best"], "Unknown strategy"),
        (["--k", "1"], "k must be from 2"),
        (["--k", "31"], "shares 30 models with the aggregate, and 31 are needed"),
        (["--column", "a"], "no other benchmark"),
        (["--aggregate", "bt", "--protocol", "upstream"], "no Bradley-Terry"),
        (["--aliases", "t.json", "--out", "t.json"], "also reads"),
    ],
)
def test_a_mistake_gets_one_message(cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    save(simulate(SUITE), tmp_path / "t.csv")
    (tmp_path / "t.json").write_text("{}")
    code, out, err = cli("agreement", "rank", "t.csv", "--catalog", "none", *options)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    "arguments",
    [
        ["rank", "--members", "a,b", "--members", "c", "--k", "7", "--one-vote-per-source"],
        ["rank", "--strategy", "top", "--protocol", "upstream", "--min-members", "0"],
        ["matrix", "--only", "a,b,c", "--correlation", "pearson", "--k", "5", "--seed", "3"],
        ["recommend", "--count", "4", "--lower-is-better", "noise"],
    ],
)
def test_the_recorded_command_repeats_the_result(cli, tmp_path, arguments):
    path = save(simulate(SUITE), tmp_path / "it's mine.csv")
    code, out, _ = cli("agreement", *arguments, path, "--catalog", "none", "--json")
    command = shlex.split(json.loads(out)["provenance"]["command"])
    assert (code, out) == cli(*command[1:], "--json")[:2] == (0, out)


def test_the_example_runs_offline_and_says_that_it_is_simulated(cli):
    code, out, _ = cli("agreement", "rank", "--data", "starter")
    assert code == 0
    assert "simulated" in out
    assert [line.split()[0] for line in out.splitlines() if "  disagrees" in line] == ["Puns"]


def test_the_command_loads_nothing_heavy():
    script = (
        "import sys; from steelyard.cli.main import parse\n"
        "parse(['agreement', 'rank', 'starter'])()\n"
        "print(*{'torch', 'scipy', 'pandas', 'plotly'} & set(sys.modules), 'only')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.splitlines()[-1] == b"only"
