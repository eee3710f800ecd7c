"""The ways in which tables and options may be given in Python."""

import json
import shlex

import pandas as pd
import pytest

from steelyard import SteelyardError, agreement
from tests.support.scores import catalog, save, simulate

SUITE = dict.fromkeys("abcde", 0.5)


@pytest.fixture
def path(tmp_path):
    return save(simulate(SUITE, empty=0.1), tmp_path / "scores.csv")


@pytest.mark.parametrize("command", [agreement.rank, agreement.matrix, agreement.recommend])
def test_a_dataframe_gives_the_scores_of_its_csv(path, command):
    frame, options = pd.read_csv(path), {"catalog": "none", "lower_is_better": "a"}
    expected = command(path, **options)
    for found in (
        command(frame, **options),
        command([frame.set_index("model")], **options),
        command(data=frame.melt("model", var_name="benchmark", value_name="score"), **options),
    ):
        assert found.scores == expected.scores
        assert found.provenance.data_hash == expected.provenance.data_hash
        assert (found.provenance.data, found.provenance.command) == ("DataFrame", None)


def test_a_mistake_in_a_dataframe_names_its_cell(path):
    frame = pd.read_csv(path).astype({"b": object})
    frame.loc[2, "b"] = "high"
    with pytest.raises(SteelyardError, match=r"DataFrame.*'net-002'.*'b': 'high' is not a number"):
        agreement.read_scores(frame)


def test_aliases_may_be_a_dataframe():
    table = pd.DataFrame({"model": [f"run {i}" for i in range(12)], "mine": range(12)})
    aliases = pd.DataFrame({"alias": table.model, "model": [f"net-{i:03}" for i in range(12)]})
    result = agreement.rank(table, catalog=catalog(), aliases=aliases)
    assert len(result.details["your_models"]["used"]) == 12


def test_one_set_of_settings_serves_every_command(path):
    settings = {"catalog": "none", "members": "a,b,c", "correlation": "Spearman"}
    commands = [
        command(path, **settings).provenance.command.partition(" --catalog none ")[2]
        for command in (agreement.matrix, agreement.recommend)
    ]
    assert commands == ["--correlation spearman", "--members a,b,c"]
    shared = agreement.Settings(**settings)
    assert agreement.matrix(path, options=shared) == agreement.matrix(path, **settings)
    with pytest.raises(SteelyardError, match="Did you mean 'correlation'"):
        agreement.matrix(path, corelation="pearson")


def test_benchbenchs_spellings_are_accepted():
    settings = agreement.Settings(strategy="Somewhere-Aggregate", aggregate="MWR", decimal=",")
    assert settings == agreement.Settings(
        strategy="adjacent", aggregate="mean-win-rate", decimal="comma"
    )


WIDE = pd.DataFrame({"model": [*"xyz"], "Quiz": [0.1, 0.2, 0.3], "Exam": [0.6, 0.5, 0.4]})
LONG = WIDE.melt("model", var_name="benchmark", value_name="score")
RESHAPED = {
    "pivoted": LONG.pivot(index="model", columns="benchmark"),
    "pivoted to models": LONG.pivot(index="benchmark", columns="model", values="score"),
    "pivoted to two levels": LONG.pivot(index="benchmark", columns="model"),
    "transposed": WIDE.set_index("model").T,
    "grouped": WIDE.groupby("model").apply(lambda rows: rows),
}


@pytest.mark.parametrize("shape", RESHAPED)
def test_a_reshaped_dataframe_keeps_its_models_apart_from_its_benchmarks(shape):
    table = agreement.read_scores(RESHAPED[shape])
    assert table.models == ("x", "y", "z")
    scores = dict(zip(table.benchmarks, table.scores.T.tolist(), strict=True))
    assert scores == WIDE.drop(columns="model").to_dict("list")


def test_a_series_is_refused_in_plain_words():
    with pytest.raises(SteelyardError, match="should be a path or a DataFrame"):
        agreement.read_scores(WIDE["Quiz"])


def test_names_that_begin_with_a_hyphen_survive_the_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(simulate(SUITE), tmp_path / "plain.csv")
    pd.read_csv("plain.csv").rename(columns={"a": "-h"}).to_csv("-scores.csv", index=False)
    result = agreement.rank("-scores.csv", catalog="none", lower_is_better="-h")
    recorded = shlex.split(result.provenance.command)[1:]
    apart = [part for word in recorded for part in word.split("=")]  # as 0.1.0 recorded it
    for words in (recorded, apart):
        code, out, _ = cli(*words, "--json")
        assert (code, json.loads(out)["scores"]) == (0, result.model_dump()["scores"])
