"""Adding tables to the catalog `recent`. Every score and every `future-` model here is made up."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from steelyard import Result, SteelyardError, agreement
from steelyard.agreement import additions, catalogs
from steelyard.agreement.joining import join_tables
from steelyard.core.tables import to_csv

FUTURE = [f"future-{letter}" for letter in "abcdefghijkl"]


@pytest.fixture(autouse=True)
def _own_folder(monkeypatch, tmp_path):
    """A small catalog in the real sources' layouts stands in for the pinned one."""
    old = [f"old-{letter}" for letter in "abcdefghijklmnopqrst"]
    files = {
        "categories.json": '{"Maths": ["sums", "proofs"]}',
        "table.csv": to_csv([["model", "sums", "proofs"], *([m, i, i] for i, m in enumerate(old))]),
        "result.csv": to_csv([["", *old], ["20250101", *range(1000, 1020)]]),
        "model_versions.csv": "id,Version release date\nold-a,2024-01-01\n",
        "external_benchmark_weirdml.csv": to_csv(
            [["Model version", "Accuracy"], *([m, i] for i, m in enumerate(old))]
        ),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(catalogs, "fetch_all", lambda *_: [tmp_path / name for name in files])
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    (tmp_path / "new").mkdir()
    monkeypatch.chdir(tmp_path / "new")


def write(name, header, models):
    with Path(name).open("w") as file:
        file.write(to_csv([header, *([m, *[i] * (len(header) - 1)] for i, m in enumerate(models))]))
    return name


def old(letters):
    return [f"old-{letter}" for letter in letters]


def benchmarks():
    table = join_tables([], agreement.load_catalog("recent")).table
    return dict(zip(table.benchmarks, np.isfinite(table.scores).sum(0).tolist(), strict=True))


def test_one_command_makes_next_years_models_known(cli):
    mine = write("mine.csv", ["model", "mine"], FUTURE)
    assert cli("agreement", "rank", mine, "--catalog", "recent")[0] == 2
    newer = write("table.csv", ["model", "sums", "riddles"], [*old("opqrst"), *FUTURE])
    code, out, err = cli("agreement", "add", "LiveBench", newer, "--date", "2027-03-01")
    assert (code, "livebench (added)   2027-03-01" in out) == (0, True)
    assert "2 benchmarks and 18 models. livebench_2027-03-01 shares 6 models" in err
    code, out, err = cli("agreement", "rank", mine, "--catalog", "recent", "--json")
    result = json.loads(out)
    assert (code, result["scores"]["mine"]["value"]) == (0, 1)
    assert list(result["details"]["aggregate"]["scores"])[:12] == FUTURE[::-1]
    assert result["details"]["sources"][-1]["added"]
    assert "the tables that you added: livebench of 2027-03-01" in err
    kept = {"sums": 18, "riddles": 18, "sums (2026-07-01)": 20, "proofs": 20}
    assert benchmarks() == kept | {"LMArena": 20, "weirdml": 20}
    assert cli("agreement", "remove", "livebench")[0] == 0
    assert cli("agreement", "rank", mine, "--catalog", "recent")[0] == 2


def test_a_table_with_every_model_of_the_older_one_replaces_it():
    everyone = [*old("abcdefghijklmnopqrst"), *FUTURE]
    agreement.add("livebench", write("t.csv", ["model", "Sums"], everyone))
    agreement.add("helm", write("t.csv", ["model", "proofs"], everyone[10:]))
    found = {"Sums": 32, "proofs": 20, "proofs (helm)": 22, "LMArena": 20, "weirdml": 20}
    assert benchmarks() == found


def arena_json():
    ratings = {m: {"rating": 1000 + i} for i, m in enumerate([*old("pqrst"), *FUTURE])}
    with Path("leaderboard-text.json").open("w") as file:
        json.dump({"chinese": {}, "full": ratings}, file)
    return file.name


def arena_history():
    days = [["20270102", *range(1, 18), 0], ["20270101", *[5] * 18]]
    with Path("result.csv").open("w") as file:
        file.write(to_csv([["", *old("pqrst"), *FUTURE, "retired"], *days]))
    return file.name


def epoch_file(name="weirdml_external.csv"):
    return write(name, ["Model version", "Accuracy", "Fluency"], [*old("pqrst"), *FUTURE])


def epoch_archive():
    index = "benchmark,source_file,score_column\nweirdml,w.csv,Accuracy\nAbsent,none.csv,Score\n"
    with zipfile.ZipFile("benchmark_data.zip", "w") as archive:
        archive.writestr("data/benchmark_metadata.csv", index)
        archive.write(epoch_file("w.csv"), "data/w.csv")
    return archive.filename


@pytest.mark.parametrize(
    ("source", "file", "name"),
    [
        ("lmarena", arena_json, "LMArena"),
        ("lmarena", arena_history, "LMArena"),
        ("Arena", lambda: write("t.csv", ["Model", "Elo"], [*old("pqrst"), *FUTURE]), "LMArena"),
        ("epoch", epoch_file, "weirdml"),
        ("epoch", epoch_archive, "weirdml"),
    ],
)
def test_each_source_is_read_as_it_is_published(source, file, name):
    agreement.add(source, file())
    found = benchmarks()
    assert (found[name], len(found)) == (17, 5)


def test_tables_of_one_day_add_up_and_none_loses_a_score():
    agreement.add("ours", write("t.csv", ["model", "x"], old("abcdefg")))
    agreement.add("ours", write("t.csv", ["model", "y"], old("abcdef")))
    with pytest.raises(SteelyardError, match=r"already has 'x'.*'old-g'.*--date"):
        agreement.add("ours", write("t.csv", ["model", "x"], old("abcdef")))
    assert (benchmarks()["x"], benchmarks()["y"]) == (7, 6)


def test_no_table_may_be_left_without_a_link():
    with pytest.raises(SteelyardError, match="would share 4 models"):
        agreement.add("first", write("t.csv", ["model", "x"], [*old("abcd"), *FUTURE]))
    assert not additions.folder().exists()
    agreement.add("first", write("t.csv", ["model", "x"], [*old("abcde"), *FUTURE]))
    agreement.add("second", write("t.csv", ["model", "y"], FUTURE))
    with pytest.raises(SteelyardError, match=r"second.* would share 0 models"):
        agreement.remove("first")
    agreement.sources().save("sources.json")
    assert list(Result.load("sources.json").to_frame("sources")["added"]) == [0, 0, 0, 1, 1]


def test_a_damaged_table_is_named_and_can_be_removed():
    agreement.add("ours", write("t.csv", ["model", "x"], old("abcde")), date="2027-01-01")
    (path,) = additions.folder().iterdir()
    path.write_text(path.read_text().replace("2027-01-01", "soon"))
    with pytest.raises(SteelyardError, match=r"ours_2027-01-01\.json"):
        agreement.load_catalog("recent")
    agreement.remove("ours", date="2027-01-01")
    assert len(benchmarks()) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "../x", "t.csv"], "up to 40 letters and digits"),
        (["add", "ours", "absent.csv"], "absent.csv"),
        (["add", "ours", "t.csv", "--date", "March"], "March"),
        (["add", "epoch", "t.zip"], "lacks 'benchmark_metadata.csv'"),
        (["remove", "livebench"], "No table of 'livebench' was added"),
    ],
)
def test_a_mistake_gets_one_message(cli, arguments, message):
    write("t.csv", ["model", "x"], old("abcde"))
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write("t.csv")
    code, out, err = cli("agreement", *arguments)
    assert (code, out, message in err) == (2, "", True)


def test_a_table_has_the_day_in_its_name_so_an_older_one_stays_older():
    agreement.add(
        "livebench", write("table_2025_05_30.csv", ["model", "sums"], old("abcde") + FUTURE)
    )
    assert (benchmarks()["sums"], benchmarks()["sums (2025-05-30)"]) == (20, 17)


def test_a_short_name_in_an_added_table_hides_no_pinned_entry(tmp_path):
    efforts = ["gpt-5-2025-08-07_high", "gpt-5-2025-08-07_low"]
    pinned = tmp_path / "external_benchmark_weirdml.csv"
    write(pinned, ["Model version", "Accuracy"], [*old("abcde"), *efforts])
    agreement.add("ours", write("t.csv", ["model", "x"], [*old("abcde"), "GPT-5"]))
    mine = write("mine.csv", ["model", "mine"], [*old("abcde"), "GPT-5"])
    assert agreement.matrix(mine, catalog="recent").details["matches"]["GPT-5"] == efforts
