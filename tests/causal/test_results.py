"""Each kind of Result: its type, its frames and its views, before and after it is saved."""

import json

import pytest

import steelyard
from steelyard import SteelyardError, causal
from steelyard.causal.board import BOARD
from tests.support import featurizers as f

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
QUIET = {"progress": False}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    chooser, mine = f.Chooser.save(folder), folder / "mine"
    given = {"task": "mcqa", "variable": "answer_pointer", "data": chooser.rows, **QUIET}
    given |= {"positions": ["last_token"], "mib_results": folder / "mib"}
    trained = causal.train(chooser.model, epochs=1, out=mine, **given).result
    return {
        "CausalResult": trained,
        "RedactedCausalResult": BOARD.redact(trained),
        "CausalVerdict": causal.verify_submission(mine, **QUIET),
        "CausalSubmissionResult": causal.evaluate_submission(mine, data=chooser.rows, **QUIET),
        "CausalAggregate": causal.aggregate_upstream_results(folder / "mib"),
        "PublishedCausalResult": BOARD.read(folder / "mib")[0].results[0],
    }


def test_each_kind_loads_as_itself_with_its_tables_and_its_view(results, tmp_path):
    for kind, result in results.items():
        result.save(tmp_path / "result.json")
        loaded = steelyard.Result.load(tmp_path / "result.json")
        assert (type(loaded).__name__, loaded.to_json()) == (kind, result.to_json())
        assert "<table" in loaded._repr_html_()
        for name, rows in loaded.tables().items():
            assert len(loaded.to_frame(name)) == len(rows)
            assert not any(isinstance(cell, list | dict) for row in rows for cell in row.values())


def test_a_verdict_prints_as_what_it_says(results):
    assert repr(results["CausalVerdict"]).endswith("mine, valid>")


def test_frames_hold_cross_validated_scores_and_name_their_sets(results):
    result = results["CausalResult"]
    details, pairs = result.details, result.to_frame("pairs")
    assert list(result.to_frame("sites")["value"]) == [run["value"] for run in details["unseen"]]
    assert pairs.groupby("set")["selected"].mean().mean() == pytest.approx(
        result.scores["selected"].value
    )
    assert set(pairs["set"]) == set(details["sets"])
    assert result.to_frame("losses")["step"].max() == details["training"]["steps"]
    assert set(results["CausalSubmissionResult"].to_frame("sites")["cell"]) == {
        "mcqa/answer_pointer"
    }


def test_damage_inside_a_cell_is_found_on_loading(results, tmp_path):
    record = json.loads(results["CausalSubmissionResult"].to_json())
    del record["details"]["cells"]["mcqa/answer_pointer"]["details"]["sites"][0]["value"]
    (tmp_path / "result.json").write_text(json.dumps(record))
    with pytest.raises(SteelyardError, match=r"result\.json.*sites\.0\.value"):
        steelyard.Result.load(tmp_path / "result.json")
