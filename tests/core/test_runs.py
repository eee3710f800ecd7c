"""The folder of a run, and the rules for --out."""

from pathlib import Path

import pytest

from steelyard.core import Provenance, Result, SteelyardError
from steelyard.core.runs import RunFolder, check_run_outputs, unanswered

RESULT = Result(benchmark="mine", scores={}, provenance=Provenance(model="first"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_default_folder_keeps_its_name():
    folder = RunFolder.choose(None, "score", "org/a model", "starter")
    assert folder.path == Path("steelyard-runs/score-a-model-starter-5b0725")


def test_a_json_name_gets_a_copy_and_the_run_goes_to_the_default_folder():
    folder = RunFolder.choose("scores.JSON", "score", "first", "starter")
    folder.claim("first", None)
    folder.save(RESULT)
    assert folder.path.parent.name == "steelyard-runs"
    assert Path("scores.JSON").read_text() == folder.result_file.read_text()


def test_a_folder_that_is_named_like_a_file_is_still_the_folder():
    Path("run.json").mkdir()
    assert RunFolder.choose("run.json", "score", "m", "d") == RunFolder(Path("run.json"))


def test_a_folder_is_not_taken_from_another_model_or_benchmark():
    folder = RunFolder(Path("run"))
    folder.claim("first", folder.saved_run("mine"))
    folder.save(RESULT)
    folder.claim("first", folder.saved_run("mine").model)
    with pytest.raises(SteelyardError, match="holds a run of first"):
        folder.claim("second", folder.saved_run("mine").model)
    with pytest.raises(SteelyardError, match="is not this run's"):
        folder.claim("first", folder.saved_run("another"))


def test_a_report_may_go_into_a_folder_that_is_yet_to_be_made():
    check_run_outputs("run", ["run/report.html", None], [object()], ())
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("out", "report", "message"),
    [
        ("scores.csv", None, "this output is a folder"),
        ("rows.json", None, "also reads or writes it"),
        ("run", "run/plan.json", "also reads or writes it"),
        ("run", "run/result.json", "also reads or writes it"),
        ("run", "nowhere/report.html", "there is no folder"),
    ],
)
def test_an_output_that_would_fail_or_overwrite_is_refused(out, report, message):
    Path("run").mkdir()
    with pytest.raises(SteelyardError, match=message):
        check_run_outputs(out, [report], ["rows.json"], ["plan.json"])


def test_only_unanswered_requests_are_a_failure():
    assert unanswered(0) == []
    assert unanswered(1200)[0].startswith("1,200 requests got no response")
