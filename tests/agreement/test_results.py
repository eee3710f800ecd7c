"""Each kind of Result: its type, its frames and its way through a file."""

import json

import pytest

from steelyard import Result, SteelyardError, agreement

KINDS = {
    "rank": agreement.BenchmarkRanking,
    "matrix": agreement.AgreementMatrix,
    "recommend": agreement.Recommendation,
    "clean": agreement.CleanedTable,
}


@pytest.fixture(scope="module")
def results():
    return {command: getattr(agreement, command)("starter") for command in KINDS}


@pytest.mark.parametrize("command", KINDS)
def test_a_saved_result_comes_back_as_its_kind(results, tmp_path, command):
    results[command].save(tmp_path / "result.json")
    loaded = Result.load(tmp_path / "result.json")
    assert type(loaded) is type(results[command]) is KINDS[command]
    assert loaded.to_json() == results[command].to_json()
    assert "<table" in loaded._repr_html_()
    for name in loaded.tables():
        cells = loaded.to_frame(name).to_numpy().ravel()
        assert not any(isinstance(cell, list | dict) for cell in cells)


def test_the_frames_of_a_ranking(results):
    result = results["rank"]
    benchmarks = result.to_frame("benchmarks").set_index("name")
    assert benchmarks.value.to_dict() == {name: s.value for name, s in result.scores.items()}
    assert benchmarks.verdict["Puns"] == "disagrees"
    ranks = result.to_frame("ranks").query("benchmark == 'Puns'")
    tau = ranks["rank"].corr(ranks.aggregate_rank, "kendall")
    assert tau == pytest.approx(result.scores["Puns"].value)
    assert len(result.to_frame("disagreements").merge(ranks)) == 5
    assert result.to_frame("aggregate").value.is_monotonic_decreasing


def test_the_frame_of_a_matrix_has_each_pair_once(results):
    pairs = results["matrix"].to_frame("pairs")
    values = dict(zip(pairs["first"] + " vs " + pairs["second"], pairs.value, strict=True))
    assert values == {name: score.value for name, score in results["matrix"].scores.items()}


def test_the_frame_of_a_cleaned_table_reads_back_as_that_table(results):
    frame = results["clean"].to_frame()
    again = agreement.clean(frame).to_frame()
    assert sorted(again.to_csv(index=False).splitlines()) == sorted(
        frame.to_csv(index=False).splitlines()
    )


def test_damaged_details_are_refused(results, tmp_path):
    stored = json.loads(results["rank"].to_json())
    del stored["details"]["benchmarks"][0]["z"]
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(SteelyardError, match="damaged"):
        Result.load(tmp_path / "result.json")
