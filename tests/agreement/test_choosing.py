"""Which catalog a table is tested against, and what is said of its models."""

import json
import shlex
import shutil
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from steelyard import SteelyardError, SteelyardWarning, agreement
from steelyard.agreement import Column, ScoreTable, catalogs
from steelyard.agreement.advice import NothingToTest
from steelyard.core.downloads import WebFile
from tests.support.scores import catalog, simulate


@pytest.fixture
def cases(shared, data):
    return shared / "cases"


def table_of(*models):
    scores = np.arange(len(models), dtype=float)[:, None]
    return ScoreTable(models, (Column("mine", "own", from_user=True),), scores)


def test_the_catalog_with_most_models_is_chosen_and_the_first_of_equals():
    small, large = replace(catalog(12), name="small"), replace(catalog(30), name="large")
    result = agreement.rank(simulate({"mine": 1}, 20), catalog=(small, large))
    assert result.details["overlaps"] == {"small": 12, "large": 20}
    assert "large was chosen because its aggregate holds 20" in " ".join(agreement.remarks(result))
    assert result.scores == agreement.rank(simulate({"mine": 1}, 20), catalog=large).scores
    tied = agreement.rank(simulate({"mine": 1}, 12), catalog=(small, large))
    assert tied.provenance.settings["catalog"] == "small"


@pytest.mark.parametrize(("year", "least"), [(2026, 9), (2024, 11)])
def test_names_as_papers_write_them_get_a_result_by_default(cli, cases, year, least):
    code, out, err = cli("agreement", "rank", cases / f"table_paper_names_{year}.csv", "--json")
    result = json.loads(out)
    (mine,) = (row for row in result["details"]["benchmarks"] if row["yours"])
    assert (code, mine["shared"] >= least, mine["p"] < 0.01) == (0, True, True)
    assert "The catalog recent was chosen" in err
    assert result["details"]["matches"].keys() >= set(result["details"]["your_models"]["used"])
    assert [(one["name"], one["licence"]) for one in result["details"]["sources"]] == [
        ("livebench", "CC BY-SA 4.0"),
        ("epoch", "MIT"),
        ("lmarena", "MIT"),
    ]
    assert shlex.split(result["provenance"]["command"])[-2:] == ["--catalog", "recent"]


def test_the_catalog_of_2024_gives_its_numbers_and_accounts_for_every_model(cli, cases):
    path = cases / "table_clean.csv"
    code, out, _ = cli("agreement", "rank", path, "--catalog", "2024-11")
    assert code == 0
    assert "Kendall's tau is 0.85" in out
    assert "16 of your 24 models were used." in out
    listed = [line.split("  ")[0] for line in out.splitlines()]
    assert set(agreement.read_scores(path).models) <= set(listed)


def test_upstream_and_options_that_name_its_benchmarks_keep_the_catalog_of_2024(cases):
    path = cases / "table_clean.csv"
    for result in (
        agreement.rank(),
        agreement.rank(path, protocol="upstream"),
        agreement.rank(path, members="Helm Lite,LMSys Arena", min_members=1),
        agreement.matrix(path, only="LegalQA,HF OpenLLM v2"),
    ):
        assert result.provenance.settings["catalog"] == "2024-11"


def test_a_catalog_that_cannot_be_had_is_named_and_the_other_is_used(
    cases, data, server, monkeypatch, tmp_path
):
    for folder in ("catalog-2024-11", "meta"):
        shutil.copytree(data / folder, tmp_path / "agreement" / folder)
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    monkeypatch.setitem(
        catalogs.FILES, "recent", [WebFile("a.csv", f"{server.url}/a.csv", "0" * 64)]
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with pytest.warns(SteelyardWarning, match="recent could not be tried.*404"):
        result = agreement.rank(cases / "table_clean.csv")
    assert result.provenance.settings["catalog"] == "2024-11"
    assert "recent could not be tried" in result.details["warnings"][0]


def test_livebench_is_one_peer_and_one_vote(data):
    november = agreement.rank(catalog="2024-11")
    first, *_ = rows = november.details["benchmarks"]
    assert first["shared"] >= 20
    peers = {c.peer for t in agreement.load_catalog("2024-11").tables for c in t.columns}
    assert [peer for peer in peers if peer.startswith("livebench")] == ["livebench"]
    assert november.details["peers"]["sources"] < len({row["source"] for row in rows})
    recent = agreement.rank(catalog="recent")
    tasks = [row for row in recent.details["benchmarks"] if row["source"].startswith("livebench")]
    # Each task is tested on the models that other sources know, and not on its sister tasks'.
    assert len(tasks) == 23
    assert all(12 <= row["shared"] < 40 for row in tasks)


def test_the_newest_models_stand_above_those_of_two_years_before(data):
    scores = agreement.rank(catalog="recent").details["aggregate"]["scores"]
    released = agreement.load_catalog("recent").released

    def median(year):
        return np.median(
            [s for m, s in scores.items() if m in released and released[m].year == year]
        )

    assert median(2023) < median(2024) < median(2025) < median(2026)


@pytest.mark.parametrize("name", [None, "recent", "epoch"])
def test_too_few_models_get_advice_from_their_own_era(data, name):
    table = table_of("GPT-5", "Claude Sonnet 4.5", "Grok 4", "our-model")
    with pytest.raises(NothingToTest, match="shares 3 models") as raised:
        agreement.rank(table, catalog=name)
    unmatched, advised = str(raised.value).split("Models that you have not run")
    assert "(1 of your 4): 'our-model'" in unmatched
    released = agreement.load_catalog("recent").released
    days = [day for model, day in released.items() if f"'{model}'" in advised]
    assert len(days) >= 5
    assert min(days) > (date(2024, 6, 1) if name == "epoch" else date(2025, 1, 1))


def test_recommend_keeps_to_the_era_and_still_spans_it(cases):
    released = agreement.load_catalog("recent").released
    for year in (2024, 2026):
        found = agreement.recommend(cases / f"table_paper_names_{year}.csv", count=10).details
        years = {released[row["name"]].year for row in found["models"]}
        assert years <= {year - 1, year, 2025}
        assert len({row["tier"] for row in found["models"]}) >= 3


def test_unknown_names_get_no_advice_on_models(data):
    with pytest.raises(SteelyardError, match=r"0 in recent, 0 in 2024-11.*6 of your 6") as raised:
        agreement.rank(table_of(*(f"ours-{letter}" for letter in "abcdef")))
    assert "have not run" not in str(raised.value)


def test_a_base_model_is_said_to_be_one(cases):
    result = agreement.rank(cases / "table_paper_names_2024.csv")
    assert result.details["chat_twins"]["Llama 3 70B"].casefold().endswith("70b-instruct")
    (line,) = (row for row in result.view().summary[1].rows if row[0] == "Llama 3 70B")
    assert line[1:] == ["used", "Meta-Llama-3-70B, the base model"]


def test_confirming_one_chat_model_changes_no_other_match(cases):
    path, aliases = cases / "table_paper_names_2024.csv", {"Llama 3 70B": "Llama-3-70B-Instruct"}
    before, after = (
        agreement.recommend(path, catalog="recent", aliases=given).details["matches"]
        for given in ({}, aliases)
    )
    assert after == before | {"Llama 3 70B": ["llama-3-70b-instruct"]}
